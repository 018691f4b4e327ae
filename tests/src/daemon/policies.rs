//! Loading, replacing and removing policies.

use nix::sys::signal::Signal;

use crate::harness::prelude::*;
use crate::harness::sxnd::{POLICIES, sxnctl_as};

pub fn trials() -> Vec<Trial> {
    trials![
        load_keeps_a_file_and_remove_deletes_it,
        invalid_policy_changes_nothing,
        reload_applies_all_or_nothing,
        file_that_has_become_invalid_keeps_its_last_good_version,
        timed_policy_ends_without_the_daemon,
        overrides_survive_a_restart,
        replacement_has_no_gap,
        slow_programs_are_attached_only_while_a_policy_uses_them,
    ]
}

const LENIENT: &str = "[[except]]\nculprits = ['mallory']\n";

fn in_directory(name: &str) -> String {
    format!("{POLICIES}/{name}")
}

fn load_keeps_a_file_and_remove_deletes_it() {
    let text = format!("\u{feff}{}", LENIENT.replace('\n', "\r\n"));
    fs::write("lenient.toml", &text).unwrap();
    let events = Events::from_now();
    sxnctl_as(PEER, "policy check lenient.toml").exits(0);
    sxnctl("policy load lenient.toml").exits(0);
    assert!(holds(&in_directory("lenient.toml"), &text) && simple_attack());
    sxnctl("policy remove lenient").exits(0);
    assert!(!exists(&in_directory("lenient.toml")) && !simple_attack());
    assert_eq!(events.of_rule("policy").len(), 2);
    sxnctl("policy remove default").exits(1).says("built in");
}

fn invalid_policy_changes_nothing() {
    fs::write("good.toml", LENIENT).unwrap();
    fs::write("bad.toml", "[races]\nsymlnk = 'allow'\n").unwrap();
    sxnctl("policy load good.toml bad.toml")
        .exits(2)
        .says("bad.toml:2:1")
        .says("did you mean `symlink`?");
    fs::write("many.toml", LENIENT.repeat(600)).unwrap();
    must("cp many.toml more.toml");
    sxnctl("policy load many.toml more.toml").exits(2).says("the limit is 1024");
    sxnctl("policy load /dev/zero").exits(2).says("larger than the limit");
    assert!(fs::read_dir(POLICIES).unwrap().count() == 0 && !simple_attack());
}

fn reload_applies_all_or_nothing() {
    fs::write(in_directory("good.toml"), LENIENT).unwrap();
    fs::write(in_directory("bad.toml"), "mode = 'enforc'").unwrap();
    sxnctl("policy reload").exits(2).says("bad.toml:1:8");
    fs::rename(in_directory("bad.toml"), in_directory("bad.txt")).unwrap();
    sxnctl("policy reload --dry-run").exits(0).says("policy good added").says("bad.txt is ignored");
    assert!(!simple_attack());
    sxnd::signal(Signal::SIGHUP);
    eventually("the signal reloads", simple_attack);
}

fn file_that_has_become_invalid_keeps_its_last_good_version() {
    sxnd::load("lenient", LENIENT);
    fs::write(in_directory("lenient.toml"), "[[except").unwrap();
    nix::unistd::mkfifo(in_directory("pipe.toml").as_str(), nix::sys::stat::Mode::S_IRWXU).unwrap();
    sxnd::restart();
    sxnctl("status").exits(4).says("last good version is in force").says("not a regular file");
    sxnctl("doctor").exits(4);
    assert!(simple_attack());
    sxnctl("policy remove pipe").exits(0);
    sxnd::load("lenient", "[[except]]\nculprits = ['peer']");
    sxnctl("status").exits(0);
    assert!(!simple_attack());
}

fn timed_policy_ends_without_the_daemon() {
    fs::write("default.toml", "[races]\nsymlink = 'audit'").unwrap();
    sxnctl("policy load default.toml --for 1h").exits(0);
    sxnctl("status").says("timed policy default");
    assert!(simple_attack());
    let events = Events::from_now();
    sxnctl("policy load default.toml --for 2s").exits(0);
    sxnd::stop(Signal::SIGKILL);
    eventually("the built-in policy is back", || !simple_attack());
    sxnd::start();
    assert!(sxnd::status().overrides.is_empty());
    assert!(events.of_rule("policy").last().unwrap().message.contains("has ended"));
}

fn overrides_survive_a_restart() {
    sxnctl("policy mode default audit").exits(0);
    sxnd::restart();
    sxnctl("status").exits(0).says("policy default in audit mode, until reboot");
    assert!(simple_attack());
    sxnctl("policy mode default enforce").exits(0);
    assert!(!simple_attack());
}

/// Both versions refuse, but each by other rows of the table.
fn replacement_has_no_gap() {
    let attacker = Attacker::start();
    for round in 0..20 {
        let scope = if round % 2 == 0 { "users = ['root']" } else { "cgroups = ['/']" };
        let filler = "[[except]]\nculprits = [7]\n".repeat(round);
        sxnd::load("default", &format!("[scope]\n{scope}\n[races]\n{filler}"));
    }
    attacker.finish();
}

fn slow_programs_are_attached_only_while_a_policy_uses_them() {
    assert!(attached_links() > 0);
    sxnd::load("default", "");
    sxnd::load("containers", "");
    sxnctl("status").exits(0).says("not attached, since no policy uses it");
    assert!(attached_links() == 0 && simple_attack());
    sxnctl("policy remove default").exits(0).says("the built-in one is back");
    assert!(!simple_attack());
}
