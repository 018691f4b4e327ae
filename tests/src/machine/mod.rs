//! The package on a machine with an ext4 root and systemd as init. Each suite is one boot of the
//! same disk, and the first leaves sxn installed and enforcing for the others.

mod boot;
mod containers;
mod package;
mod profiles;
mod secrets;
mod servers;
mod service;
mod stock;
mod system;
mod tools;
mod transactions;
mod twins;
mod upkeep;

use std::process::ExitCode;

use libtest_mimic::Arguments;

pub fn run(suite: &str, arguments: &Arguments) -> ExitCode {
    let trials = match suite {
        "machine" => vec![
            package::installation(),
            upkeep::trials(),
            tools::trials(),
            servers::trials(),
            containers::trials(),
            transactions::trials(),
            profiles::trials(),
            service::trials(),
            twins::trials(),
            stock::trials(),
            // Their policies stay, for the reboot.
            secrets::trials(),
        ],
        "machine-off" => vec![boot::switched_off()],
        "machine-audit" => vec![boot::auditing()],
        "machine-reboot" => {
            vec![
                boot::ordinary(),
                transactions::after_power_cuts(),
                secrets::after_reboot(),
                package::removal(),
            ]
        }
        "machine-no-lsm" => vec![package::without_lsm()],
        _ => panic!("the boots are machine, and machine-off, -audit, -reboot and -no-lsm"),
    };
    let trials = trials.into_iter().flatten().collect();
    if arguments.list {
        return libtest_mimic::run(arguments, trials).exit_code();
    }
    system::refuse_other_machines();
    let is_first = suite == "machine";
    if is_first {
        system::add_users();
    }
    let conclusion = libtest_mimic::run(arguments, trials);
    if is_first {
        boot::prepare();
    }
    if ["machine-off", "machine-audit"].contains(&suite) && !conclusion.has_failed() {
        transactions::cut_the_power(suite, suite == "machine-off");
    }
    conclusion.exit_code()
}
