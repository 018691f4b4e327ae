//! Protections that use the same hooks do not disturb each other.

use super::*;
use crate::secrets::leaks;

pub fn trials() -> Vec<Trial> {
    trials![with_all_on:
        an_open_transaction_outlasts_its_pins_and_the_daemon,
        slow_protections_come_and_go_without_disturbing_each_other,
    ]
}

fn an_open_transaction_outlasts_its_pins_and_the_daemon() {
    sxnctl("tx begin open").exits(0);
    sxnctl("tx exec open -- cp etc/config etc/copy").exits(0);
    let pins = must("echo /sys/fs/bpf/sxn/tx-*/links");
    must(&format!("mv {} /sys/fs/bpf/aside", pins.trim()));
    sxnd::restart();
    let read = sxnctl("tx exec open -- cat etc/secret");
    must("echo more >> etc/secret");
    must(&format!("mv /sys/fs/bpf/aside {}", pins.trim()));
    read.exits(0);
    sxnctl("tx commit open").exits(75).says("etc/secret was changed outside");
}

fn slow_protections_come_and_go_without_disturbing_each_other() {
    let attacker = Attacker::start();
    sxnctl("policy remove keep").exits(0);
    sxnctl("policy remove ballast").exits(0);
    assert!(leaks("vault/key"));
    sxnd::load("keep", &format!("[secrets]\n{PATHS}"));
    attacker.finish();

    enter(crate::harness::guest::EXT4);
    sxnd::load("default", "");
    sxnd::load("containers", "");
    assert!(simple_attack() && !leaks("vault/key"));
    sxnctl("policy remove default").exits(0);
    assert!(!simple_attack() && !leaks("vault/key"));
}
