//! Things that go wrong with a machine. Each is put right when its value is dropped.

use std::fs;
use std::process::Child;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::eventually;
use super::guest::ROOT;
use super::stage::{command, full, must, sh};
use super::sxnd;

/// Runs a script when the test ends, however it ends.
pub struct Afterwards(pub String);

impl Drop for Afterwards {
    fn drop(&mut self) {
        sh(ROOT, &self.0);
    }
}

pub fn afterwards(script: impl Into<String>) -> Afterwards {
    Afterwards(script.into())
}

/// The clock is set right again when the result is dropped.
pub fn move_clock(minutes: i32) -> Afterwards {
    must(&format!("date -s 'now {minutes:+} minutes'"));
    afterwards(format!("date -s 'now {:+} minutes'", -minutes))
}

/// Not even root can replace or remove the file.
pub fn immutable(path: &str) -> Afterwards {
    must(&format!("chattr +i {path}"));
    afterwards(format!("chattr -i {path}"))
}

/// Fills the filesystem that has `directory`.
pub fn full_disk(directory: &str) -> Afterwards {
    let filler = format!("{}/filler", full(directory));
    assert!(!sh(ROOT, &format!("cat /dev/zero > {filler}")));
    afterwards(format!("rm {filler}"))
}

/// Has sxnd keep its state in `state` on the stage, which is a small disk of its own.
pub fn start_on_small_disk() {
    must("mountpoint -q state || { mkdir state; mount -t tmpfs -o size=4m,mode=700 none state; }");
    sxnd::stop(Signal::SIGTERM);
    sxnd::start_with(command("sxnd").args(["--state-dir", &full("state")]));
}

/// A FUSE mount that can stop answering, as sshfs does when its link drops.
pub struct RemoteMount {
    server: Child,
    path: String,
}

impl RemoteMount {
    /// Shows the directory `source` at `path`.
    pub fn new(source: &str, path: &str) -> Self {
        let path = full(path);
        must(&format!("grep -qw fuse /proc/filesystems || modprobe fuse; mkdir -p {path}"));
        let options = "attr_timeout=0,entry_timeout=0";
        let server = command("bindfs").args(["-f", "-o", options, source, &path]).spawn().unwrap();
        eventually("it is mounted", || sh(ROOT, &format!("mountpoint -q {path}")));
        Self { server, path }
    }

    fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.server.id() as i32), signal).unwrap();
    }

    pub fn hang(&self) {
        self.signal(Signal::SIGSTOP);
        assert!(!sh(ROOT, &format!("timeout -s KILL 1 ls {}", self.path)));
    }

    pub fn resume(&self) {
        self.signal(Signal::SIGCONT);
    }
}

impl Drop for RemoteMount {
    fn drop(&mut self) {
        self.signal(Signal::SIGKILL);
        self.server.wait().unwrap();
        sh(ROOT, &format!("umount --lazy --no-canonicalize {}", self.path));
    }
}

/// Whoever looks a group up waits, as for a directory server that is down.
pub fn hung_name_service() -> Afterwards {
    fs::copy("/etc/group", "/etc/group.real").unwrap();
    must("mkfifo /etc/group.pipe; ln /etc/group.pipe /etc/group.new; mv /etc/group.new /etc/group");
    assert!(!sh(ROOT, "timeout -s KILL 1 getent group root"));
    afterwards("mv /etc/group.real /etc/group; : <> /etc/group.pipe; rm /etc/group.pipe")
}

/// Mounts two new subvolumes of one Btrfs at `a` and `b`, and all of it at `disk`. Their first files
/// get the same inode numbers.
pub fn two_subvolumes() -> Afterwards {
    must(
        "[ -e /dev/loop0 ] || modprobe loop; mkdir disk a b; image=$(mktemp -p /dev/shm)
         truncate -s 120M $image; mkfs.btrfs -q $image; mount -o loop $image disk; rm $image
         for name in a b; do btrfs -q subvolume create disk/$name; mount --bind disk/$name $name; done; sync",
    );
    afterwards(format!("cd {}; umount -l a b disk", full("")))
}
