//! What cannot be committed is found first, and then nothing changes.

use nix::sys::signal::Signal;

use super::disks::Disk;
use super::*;
use crate::harness::tree::Tree;

pub fn trials() -> Vec<Trial> {
    trials![
        a_hung_mount_that_it_does_not_use_is_none,
        a_logout_is_none,
        a_full_disk,
        immutable_and_mounted_targets,
        a_running_program,
        a_directory_that_is_swapped_for_a_link,
        a_user_who_takes_the_stores_name,
        records_that_cannot_be_read_or_removed_are_reported,
    ]
}

/// The transaction also changes `tmp`, which must not show either.
#[track_caller]
pub fn refused(inside: &str, outside: &str, code: i32, cause: &str) {
    begin_with(&format!("touch tmp/first; {inside}"));
    must(outside);
    let before = Tree::of("etc");
    sxnctl("tx commit t").exits(code).says(cause);
    Tree::of("etc").assert_is(&before, cause);
    assert!(!exists("tmp/first"), "{inside}");
    assert_eq!(open(), [], "{inside}");
}

fn a_full_disk() {
    for kind in ["ext4", "tmpfs"] {
        let _disk = Disk::new(kind, "disk");
        must("echo old > disk/file");
        refused(
            "head -c 3M /dev/zero >> disk/file",
            "cat /dev/zero > disk/filler || true",
            1,
            "No space",
        );
        assert!(holds("disk/file", "old\n") && !exists("disk/.sxn-tx"));
    }
}

fn immutable_and_mounted_targets() {
    for change in
        ["echo new > etc/config", "sed -i s/e/a/ etc/config", "rm -r etc", "mv etc/config moved"]
    {
        refused(change, "chattr +i etc/config", 1, "etc/config is immutable");
        must("chattr -i etc/config");
        refused(change, "mount --bind vault/key etc/config", 1, "mount point");
        must("umount etc/config");
    }
    refused("touch etc/new", "chattr +i etc", 1, "etc is immutable");
    must("chattr -i etc");
    refused("chattr +i etc/config", "true", 1, "cannot be committed");
}

fn a_running_program() {
    must("cp /bin/sleep etc/tool");
    let mut running = command("etc/tool").arg("600").spawn().unwrap();
    refused("cat /bin/true > etc/tool", "true", 1, "in use as a program");
    tx("run", "chmod 700 etc/tool; install /bin/true etc/tool").exits(0);
    running.kill().and_then(|()| running.wait()).unwrap();
    must("etc/tool");
}

fn a_directory_that_is_swapped_for_a_link() {
    must_as(MALLORY, "mkdir home/cache");
    sxnd::set_mode(sxn_api::methods::Mode::Audit);
    begin_with("echo harm > home/cache/config");
    plant("etc", "home/cache");
    sxnctl("tx commit t").exits(75);
    assert!(!config_changed());
    must("echo harm > home/cache/config");
    assert!(config_changed());
}

fn a_user_who_takes_the_stores_name() {
    let _disk = Disk::new("tmpfs", "disk");
    must("chmod 1777 disk");
    plant("vault", "disk/.sxn-tx");
    let before = Tree::of("vault");
    begin_with("touch disk/new");
    Tree::of("vault").assert_is(&before, "the link's target");
    sxnctl("tx commit t").exits(0);
    assert!(exists("disk/new"));
}

fn records_that_cannot_be_read_or_removed_are_reported() {
    let [later, stuck] = ["0000000000aa", "0000000000bb"].map(|id| format!("/var/lib/sxn/tx/{id}"));
    let transaction =
        sxn_api::tx::Transaction { state: sxn_api::tx::State::Aborted, ..Default::default() };
    let ended = serde_json::json!({
        "version": 1, "transaction": transaction, "no_sync": false, "roots": [], "ended": true,
    });
    let events = Events::from_now();
    sxnd::signal(Signal::SIGSTOP);
    must(&format!("mkdir -p {later} {stuck}; mount -t tmpfs none {stuck}"));
    fs::write(format!("{later}/record"), r#"{"version":99}"#).unwrap();
    fs::write(format!("{stuck}/record"), ended.to_string()).unwrap();
    must(&format!("mount -o remount,ro {stuck}"));
    sxnd::signal(Signal::SIGCONT);
    // Each of these has the daemon read the records again.
    (0..3).for_each(|_| _ = sxnctl("tx list"));
    let status = sxnctl("status");
    let raised = events.all().len();
    must(&format!("umount {stuck}; rm -rf {later} {stuck}"));
    status.exits(4).says("transaction 0000000000aa").says("cannot remove the record");
    assert_eq!(raised, 1);
    eventually("the problems have gone", || sxnd::status().problems.is_empty());
}

fn a_hung_mount_that_it_does_not_use_is_none() {
    let mount = crate::harness::faults::RemoteMount::new("vault", "far");
    assert_eq!(tx("run", "cat far/key").exits(0).out, SECRET);
    mount.hang();
    must("timeout -s KILL 120 sxnctl tx run -- cp etc/config etc/copy");
    assert!(holds("etc/copy", CONFIG));
}

fn a_logout_is_none() {
    must(
        "mkdir -p /run/user/plain; for user in 1001 1002; do mkdir -p /run/user/$user; mount -t tmpfs session /run/user/$user; done",
    );
    let logout = "umount --lazy /run/user/1001; rmdir /run/user/1001";
    let inside = "cp etc/config etc/copy; echo new | tee /run/user/1002/file > /run/user/plain/file; echo up; cat > /dev/null";
    must(&format!(
        "mkfifo tmp/up; (read _ < tmp/up; {logout}) | sxnctl tx run -- sh -ec '{inside}' > tmp/up"
    ));
    assert!(holds("etc/copy", CONFIG) && holds("/run/user/1002/file", "new\n"));
    assert!(holds("/run/user/plain/file", "new\n"));
    must("umount /run/user/1002; rm -r /run/user/1002 /run/user/plain");
}
