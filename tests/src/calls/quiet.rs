//! What must raise no alarm.

use std::collections::BTreeSet;

use nix::sys::signal::{Signal, kill};

use super::subject::*;
use crate::harness::prelude::*;

pub fn trials() -> Vec<Trial> {
    trials![super::with_subject:
        signals_vfork_the_vdso_and_dlopen,
        the_same_under_an_analysed_profile,
        a_thread_that_loops_on_mmap,
        a_restarted_call,
        slow_a_hundred_launches_at_random_addresses,
    ]
}

fn all_is_well() {
    let steps = HONEST.replace("made", "again");
    let expected = vec!["ok"; steps.split_whitespace().count()].join(" ");
    assert_eq!(quietly(|| run(&steps)), expected);
    refused("anonymous:mkdir:harm", "EPERM", "site");
}

fn signals_vfork_the_vdso_and_dlopen() {
    sxnd::load("subject", &learn("", HONEST));
    all_is_well();
}

fn the_same_under_an_analysed_profile() {
    must(
        "sxnctl profile analyze /usr/bin/subject --library /usr/lib/x86_64-linux-gnu/libz.so.1 -o subject.toml
         sxnctl policy load subject.toml",
    );
    all_is_well();
}

fn a_thread_that_loops_on_mmap() {
    hold_to_profile();
    assert_eq!(quietly(|| run("churn:20000")), "ok");
    assert_eq!(sxnd::status().blind_spots["site_busy"], 0);
}

fn a_restarted_call() {
    hold_to_profile();
    let mut child = subject("sleep:600000").spawn().unwrap();
    let pid = nix::unistd::Pid::from_raw(child.id() as i32);
    let file = |name| fs::read_to_string(format!("/proc/{}/{name}", child.id())).unwrap();
    quietly(|| {
        eventually("it sleeps in poll", || file("syscall").starts_with("7 0x0 "));
        for _ in 0..2 {
            kill(pid, Signal::SIGSTOP).unwrap();
            eventually("it stops", || file("status").contains("T (stopped)"));
            kill(pid, Signal::SIGCONT).unwrap();
            let restarted = || file("syscall").starts_with("219 ");
            eventually("the sleep goes on", || {
                file("status").contains("S (sleeping)") && restarted()
            });
        }
    });
    child.kill().and_then(|()| child.wait()).unwrap();
}

fn slow_a_hundred_launches_at_random_addresses() {
    must(
        "cp /usr/bin/head .; sxnctl profile analyze head -o head.toml; sxnctl policy load head.toml",
    );
    let starts = quietly(|| must("for _ in $(seq 100); do ./head -n 1 /proc/self/maps; done"));
    assert!(starts.lines().count() == 100 && starts.lines().collect::<BTreeSet<_>>().len() > 90);
    must("sed -i '/call = \"write\"/d' head.toml; sxnctl policy load head.toml");
    assert!(!watch(|| sh(ROOT, "./head etc/config")).1.is_empty(), "the profile was in force");
}
