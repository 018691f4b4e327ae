//! What the tests are written with.

pub mod attacker;
pub mod btf;
pub mod far;
pub mod faults;
pub mod guest;
pub mod memory;
pub mod pins;
pub mod rival;
pub mod screen;
pub mod stage;
pub mod sxnd;
#[allow(unsafe_code)]
pub mod sys;
pub mod tracer;
pub mod tree;

use std::thread::sleep;
use std::time::{Duration, Instant};

use libtest_mimic::Trial;

/// What every test file wants.
pub mod prelude {
    pub use std::fs::{self, File};
    pub use std::io;

    pub use libtest_mimic::Trial;

    pub use super::attacker::Attacker;
    pub use super::eventually;
    pub use super::guest::{ADMIN, MALLORY, PEER, ROOT, SERVICE};
    pub use super::stage::*;
    pub use super::sxnd::{self, Events, attached_links, sxnctl};
}

/// Makes trials of functions. Each is run by the function before the colon, or else by
/// [`with_defaults`].
macro_rules! trials {
    ($runner:path: $($test:ident),* $(,)?) => {
        vec![$($crate::harness::trial(module_path!(), stringify!($test), || $runner($test))),*]
    };
    ($($test:ident),* $(,)?) => { trials![$crate::harness::with_defaults: $($test),*] };
}

/// Makes a trial of each function for each engine of the sandbox. The caller has `start` and `Engine`.
macro_rules! in_both_engines {
    ($($test:ident),* $(,)?) => {
        [$(["view", "delegate"].map(|engine| {
            let name = format!("{}::{engine}", stringify!($test));
            $crate::harness::trial(module_path!(), &name, move || {
                start();
                $test(Engine(engine));
            })
        })),*].into_iter().flatten().collect::<Vec<_>>()
    };
}

/// On a new stage, with sxnd running its defaults.
pub fn with_defaults(test: fn()) {
    sxnd::reset();
    stage::enter(guest::EXT4);
    test();
}

pub fn trial_name(module: &str, function: &str) -> String {
    format!("{}::{function}", module.trim_start_matches("suite::"))
}

/// A test also fails when it makes the kernel warn. A name that starts with `slow_` needs `--full`.
pub fn trial(module: &str, function: &str, test: impl FnOnce() + Send + 'static) -> Trial {
    let is_about_addresses = module.contains("::calls") || module.contains("::profiles");
    let trial = Trial::test(trial_name(module, function), move || {
        guest::randomise_addresses(is_about_addresses);
        let taint = guest::kernel_taint();
        test();
        assert_eq!(guest::kernel_taint(), taint, "the kernel has warned; see its console");
        Ok(())
    });
    trial.with_ignored_flag(function.starts_with("slow_"))
}

/// Waits for something that must happen. The deadline only turns a hang into a failure.
#[track_caller]
pub fn eventually(what: &str, mut happened: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(180);
    while !happened() {
        assert!(Instant::now() < deadline, "this never happened: {what}");
        sleep(Duration::from_millis(100));
    }
}
