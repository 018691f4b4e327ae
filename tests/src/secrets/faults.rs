//! No failure of a command, a disk or a mount costs a label or a taint.

use nix::sys::signal::Signal;

use super::*;
use crate::harness::faults::*;

pub fn trials() -> Vec<Trial> {
    trials![with_secrets:
        a_removal_that_fails_keeps_the_taint,
        a_hung_mount_holds_up_no_other_secret,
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
