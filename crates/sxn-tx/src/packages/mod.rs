//! What a package manager needs in a transaction: its locks hold outside too, its service actions
//! wait for the commit, and its logs are corrected after an abort.

mod actions;
pub mod logs;
mod proxy;
pub mod rescue;
mod systemctl;
mod unit_names;
mod units;

use std::fs::File;

use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use rustix::fs::OFlags;

pub use self::actions::{Actions, Call, Effects, Inverse, Snapshot};
use self::logs::Mark;
use crate::node::Node;

/// How the paths of the package managers' locks end.
const LOCKS: [&str; 5] =
    ["/dpkg/lock", "/dpkg/lock-frontend", "/apt/lists/lock", "/apt/archives/lock", "/.rpm.lock"];
/// Whoever holds one of these is the only one to write dpkg's and apt's logs.
const LOGGING_LOCKS: [&str; 2] = ["/var/lib/dpkg/lock", "/var/lib/dpkg/lock-frontend"];

#[derive(Default)]
pub struct Packages {
    /// The real files that the keeper has locked, and for each its path and what holds the lock.
    pub locked: Vec<Node>,
    locks: Vec<(String, File)>,
    /// Where the logs ended when dpkg's lock was taken.
    pub marks: Vec<Mark>,
    pub actions: Actions,
    /// The size of the logs that it has removed.
    pub rescued_bytes: u64,
}

impl Packages {
    pub fn has_lock(&self, path: &str) -> bool {
        self.locks.iter().any(|(locked, _)| locked == path)
    }

    /// A member is locking a file. If that is a package manager's lock, takes it on the real file
    /// until the transaction ends. Gives false if someone else has it there.
    pub fn lock(&mut self, path: &str, real: Node) -> bool {
        let is_packages = LOCKS.iter().any(|end| path.ends_with(end));
        if !is_packages || !real.is_file() || self.has_lock(path) {
            return true;
        }
        // The commit then finds any lock that is in its way.
        let Ok(file) = real.open(OFlags::RDWR | OFlags::NONBLOCK) else { return true };
        let l_type = libc::F_WRLCK as i16;
        let whole = libc::flock { l_type, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };
        // A process's own lock would end when the keeper closes any descriptor of the file.
        if fcntl(&file, FcntlArg::F_OFD_SETLK(&whole)).is_err() {
            return false;
        }
        self.locks.push((path.to_owned(), file));
        self.locked.push(real);
        if self.marks.is_empty() && LOGGING_LOCKS.contains(&path) {
            self.marks = logs::mark();
        }
        true
    }

    pub fn unlock(&mut self) {
        self.locks.clear();
        self.locked.clear();
    }
}
