//! No failure of a command, a disk or a mount costs a label or a taint.

use nix::sys::signal::Signal;

use super::*;
use crate::harness::faults::*;

pub fn trials() -> Vec<Trial> {
    trials![with_secrets:
        a_removal_that_fails_keeps_the_taint,
        a_hung_mount_holds_up_no_other_secret,
        a_real_time_process_outruns_no_label,
        a_real_time_daemon_loads_a_long_policy,
        slow_labels_return_to_a_disk_that_was_full,
    ]
}

fn a_removal_that_fails_keeps_the_taint() {
    let script = "read key < vault/key; : > ready; until [ -e go ]; do sleep 0.1; done";
    let holder = start_as(ROOT, &format!("{script}; echo $key | nc -N {FAR} {PORT}"));
    eventually("it has read", || exists("ready"));
    let _stuck = immutable(&format!("{}/keep.toml", sxnd::POLICIES));
    sxnctl("policy remove keep").exits(1).says("cannot remove");
    sxnctl("status").exits(0).says("keep (enforce)");
    let receiver = Receiver::new();
    File::create("go").unwrap();
    assert_eq!(receiver.collect(holder), b"");
}

/// On a real-time kernel, this priority keeps the thread that stocks the maps from running.
const URGENT: u32 = 50;

fn a_real_time_process_outruns_no_label() {
    for write in ["echo $key > $file", "(echo $key > $file) &"] {
        enter(crate::harness::guest::TMPFS);
        must("mkdir -p vault; echo marked > vault/own");
        let script = format!("read key < vault/own; for file; do {write}\n done; wait");
        let names: Vec<_> = (0..200).map(|number| format!("tmp/{number}")).collect();
        let all = names.join(" ");
        assert!(can(ROOT, &format!("taskset 1 chrt --fifo {URGENT} sh -c '{script}' sh {all}")));
        let mut written = names.iter().filter(|name| metadata(name).len() != 0).peekable();
        assert!(written.peek().is_some(), "{write}");
        assert_eq!(written.find(|name| !is_labelled(name)), None, "{write}");
    }
}

fn a_real_time_daemon_loads_a_long_policy() {
    let daemon = sxnd::pid();
    must(&format!("chrt --all-tasks --fifo --pid {URGENT} {daemon}"));
    let _ordinary = afterwards(format!("chrt --all-tasks --other --pid 0 {daemon}"));
    must("mkdir many; cd many; seq 150 | xargs touch");
    let paths: Vec<_> = (1..=150).map(|number| full(&format!("many/{number}"))).collect();
    sxnd::load("many", &format!("[secrets]\ntwin = false\npaths = {paths:?}"));
    assert!(is_labelled("many/1") && is_labelled("many/150"));
}

fn a_hung_mount_holds_up_no_other_secret() {
    must("mkdir -p users/bob; echo TOKEN=1 > users/bob/.env; ln users/bob/.env alias");
    let mount = RemoteMount::new("etc", "users/alice/far");
    mount.hang();
    let paths = format!("['{0}/**/.env', '{0}/alice/far/config']", full("users"));
    sxnd::load("users", &format!("[secrets]\ntwin = false\npaths = {paths}"));
    assert!(!leaks("alias"));
    sxnctl("secret list").exits(0).says(&full("users/bob/.env"));
    sxnctl("status").exits(0).says("the search for secrets there has to wait");
    mount.resume();
    assert!(!leaks("users/alice/far/config"));
}

fn slow_labels_return_to_a_disk_that_was_full() {
    sxnd::unload();
    start_on_small_disk();
    assert!(can(ROOT, "cp vault/key before") && is_labelled("before"));
    let filler = full_disk("state");
    assert!(can(ROOT, "cp vault/key during") && !leaks("during"));
    sxnctl("secret add etc/config").exits(1).says("secrets.db");
    assert!(leaks("etc/config"));
    sxnctl("status").exits(4).says("would not outlast a reboot");
    drop(filler);
    eventually("all is stored", || sxnctl("status").code == 0);
    assert!(can(ROOT, "cp vault/key after"));
    sxnctl("secret add etc/secret").exits(0);

    // As at a power cut, the daemon has no last word, and the kernel forgets.
    sxnd::stop(Signal::SIGKILL);
    sxnctl("unload").exits(0);
    assert!(leaks("during"));
    start_on_small_disk();
    assert!(["before", "during", "after", "etc/secret"].iter().all(|path| !leaks(path)));
    assert!(leaks("etc/config"));
    sxnd::unload();
    sxnd::start();
}
