//! A filesystem that is frozen or cannot be covered stops only the transactions that write to it,
//! and `--timeout` ends those.

use super::disks::Disk;
use super::*;
use crate::harness::faults::afterwards;

pub fn trials() -> Vec<Trial> {
    trials![
        one_that_overlayfs_refuses_stops_no_other,
        a_frozen_filesystem_stops_no_other,
        slow_a_timeout_ends_one_that_it_stops
    ]
}

fn one_that_overlayfs_refuses_stops_no_other() {
    must(
        "[ -e /dev/loop0 ] || modprobe loop; truncate -s 16M image; mkfs.ext4 -q -O casefold image
         mkdir disk; mount -o loop image disk; mkdir disk/folded",
    );
    let _unmount = afterwards(format!("umount {}", full("disk")));
    // Later kernels take it.
    let write = tx("run", "touch disk/new");
    if !exists("disk/new") {
        write.exits(1).says("were read-only in the transaction").says(&full("disk"));
    }
    tx("run", "ls disk/folded; touch etc/new").exits(0);
    assert!(exists("etc/new") && !has_store("disk"));
    sxnctl("tx undo").exits(0);
    assert!(!exists("etc/new"));
}

fn a_frozen_filesystem_stops_no_other() {
    let _disk = Disk::new("ext4", "disk");
    sxnd::configure("[tx]\nusers = ['mallory']");
    begin_with("touch etc/earlier");
    must("fsfreeze -f disk");
    let thaw = afterwards(format!("fsfreeze -u {}", full("disk")));
    let limited = "timeout -s KILL 120 sxnctl tx";
    must_as(MALLORY, &format!("{limited} run -- touch home/later"));
    must(&format!("{limited} commit t; {limited} run -- touch etc/undone; {limited} undo"));
    assert!(exists("etc/earlier") && exists("home/later") && !exists("etc/undone"));
    // The kernel has a writer wait for the thaw before it tells that the mount is read-only.
    let mut writer = start("run", "trap 'touch disk/never' EXIT");
    assert_eq!(open()[0].read_only.iter().filter(|path| **path == full("disk")).count(), 1);
    writer.stdin.take().unwrap().write_all(b"\n").unwrap();
    drop(thaw);
    assert!(!writer.wait().unwrap().success() && !exists("disk/never"));
    eventually("it can be written again", || tx("run", "touch disk/now").code == 0);
    assert!(!has_store("disk"));
}

fn slow_a_timeout_ends_one_that_it_stops() {
    let _disk = Disk::new("ext4", "disk");
    // The first stops in its command, and the second in its commit.
    for script in ["read _; touch disk/file", "touch disk/file; echo; read _"] {
        let script = format!("touch etc/made; echo; {script}");
        let mut sxnctl = tx_command("run --timeout 5s", &script);
        let mut running = sxnctl.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = vec![0; script.matches("echo").count()];
        io::Read::read_exact(running.stdout.as_mut().unwrap(), &mut lines).unwrap();
        must("fsfreeze -f disk");
        let thaw = afterwards(format!("fsfreeze -u {}", full("disk")));
        assert_eq!(finish(running), Some(124));
        must("timeout -s KILL 120 sxnctl tx run -- touch etc/other");
        drop(thaw);
        eventually("it has ended", || open().is_empty());
        assert!(!exists("etc/made") && !exists("disk/file"));
    }
}
