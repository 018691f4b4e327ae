//! All five protections at once: each pair, and a soak. As in the tests of secrets, the suite must
//! stay clean.

mod calls;
mod hooks;
mod races;
mod secrets;
mod soak;

use nix::sys::signal::Signal;
use sxn_api::methods::{ClearSecret, Mode};

use crate::calls::subject::ballast;
use crate::harness::prelude::*;
use crate::secrets::PATHS;

const TX: &str = "sxnctl tx run --";
macro_rules! sandbox {
    ($engine:literal) => {
        concat!(
            "sxnctl sandbox run --engine ",
            $engine,
            " --exec /usr --read /etc --write . --connect tcp://192.0.2.2:9000 --connect udp://192.0.2.2:9000 --"
        )
    };
}
const VIEW: &str = sandbox!("view");
const DELEGATE: &str = sandbox!("delegate");

pub fn trials() -> Vec<Trial> {
    let own = || trials![with_all_on: top_shows_transactions_and_every_protections_cost];
    [races::trials, secrets::trials, calls::trials, hooks::trials, own, soak::trials]
        .into_iter()
        .flat_map(|trials| trials())
        .collect()
}

fn with_all_on(test: fn()) {
    _ = fs::remove_dir_all(sxnd::POLICIES);
    fs::create_dir_all(sxnd::POLICIES).unwrap();
    write_policy("ballast", ballast());
    write_policy("keep", &format!("[secrets]\n{PATHS}\ntrusted_programs = ['/usr/bin/mv']"));
    if sxnd::is_running() {
        sxnd::signal(Signal::SIGCONT)
    } else {
        sxnd::start()
    }
    sxnd::call(ClearSecret { path: None, pid: Some(std::process::id()) });
    sxnd::configure("[tx]\nusers = ['mallory']");
    sxnd::set_mode(Mode::Enforce);
    crate::secrets::staying_clean(test);
}

/// As a configuration tool would: whole, and with no word to the daemon.
fn write_policy(name: &str, text: &str) {
    let [draft, file] =
        [".draft".into(), format!("{name}.toml")].map(|name| format!("{}/{name}", sxnd::POLICIES));
    fs::write(&draft, text).and_then(|()| fs::rename(draft, file)).unwrap();
}

/// `attack` gives whether it did harm, as it must in audit mode and must not otherwise. Each try
/// has a new stage.
#[track_caller]
fn is_stopped(rule: &str, what: &str, attack: impl Fn() -> bool) {
    sxnd::set_mode(Mode::Audit);
    enter(crate::harness::guest::EXT4);
    assert!(attack(), "no harm even in audit mode: {what}");
    sxnd::set_mode(Mode::Enforce);
    enter(crate::harness::guest::EXT4);
    let events = Events::from_now();
    assert!(!attack(), "harm: {what}: {:#?}", events.all());
    assert!(
        events.of_rule(rule).iter().any(|event| event.prevented),
        "{what}: {:#?}",
        events.all()
    );
}

fn top_shows_transactions_and_every_protections_cost() {
    sxnctl("tx begin watched").exits(0);
    let top = sxnctl("top --interval 1s");
    sxnctl("tx abort watched").exits(0);
    ["watched", "MiB  races", "MiB  calls", "MiB  tx", "MiB  secrets"]
        .into_iter()
        .fold(top.exits(0), sxnd::Run::says);
}
