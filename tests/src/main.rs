//! `suite NAME [libtest options]`: drives the real programs on a real kernel. `cargo xtask vm-test`
//! runs it in guests; anywhere else it only lists its tests.

#[macro_use]
mod harness;

mod calls;
mod daemon;
mod demo;
mod kernels;
mod machine;
mod races;
mod run;
mod sandbox;
mod secrets;
mod together;
mod tx;

use std::process::ExitCode;

use libtest_mimic::Arguments;

fn main() -> ExitCode {
    let suite = std::env::args().nth(1).unwrap_or_default();
    if suite == "demo" {
        harness::guest::prepare();
        demo::run();
        return ExitCode::SUCCESS;
    }
    if suite == "demo-shell" {
        harness::guest::prepare();
        return demo::shell();
    }
    if suite == "scramble" {
        return tx::scramble::main();
    }
    let mut arguments = Arguments::from_iter(std::env::args().skip(1));
    // Tests fork, change directory and share one daemon.
    arguments.test_threads = Some(1);
    if suite.starts_with("machine") {
        return machine::run(&suite, &arguments);
    }
    let trials = match suite.as_str() {
        "main" => [
            races::trials(),
            races::hinted_trials(),
            races::flaw_trials(),
            kernels::gaps::trials(),
            daemon::trials(),
        ]
        .into_iter()
        .flatten()
        .collect(),
        "calls" => calls::trials(),
        "tx" => tx::trials(),
        "secrets" => secrets::trials(),
        "twins" => secrets::twins::trials(),
        "sandbox" => sandbox::trials(),
        "run" => run::trials(),
        "workstation" => run::workstation::trials(),
        "together" => together::trials(),
        "no-lsm" => daemon::start::without_lsm(),
        "no-ima" => kernels::gaps::without_ima(),
        "core" => kernels::core(),
        "backstop" => kernels::backstop(),
        "newest" => kernels::newest(),
        "upgrade" => kernels::upgrade::trials(),
        _ => panic!("there is no suite {suite}; see docs/development.md"),
    };
    if !arguments.list && suite == "workstation" {
        run::workstation::enter_disk();
    } else if !arguments.list {
        harness::guest::prepare();
        if suite == "backstop" {
            harness::btf::hide(kernels::HINTS);
        }
        races::play_unprotected(|name| {
            let runs = |trial| !arguments.is_filtered_out(trial) && !arguments.is_ignored(trial);
            trials.iter().any(|trial| trial.name() == name && runs(trial))
        });
    }
    libtest_mimic::run(&arguments, trials).exit_code()
}
