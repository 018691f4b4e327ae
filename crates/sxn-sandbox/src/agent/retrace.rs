//! Keeps the race rules in force for what the agent opens. It follows links itself, so the kernel
//! would not see whose they are. After another user's link it therefore has the kernel walk the
//! caller's path too, and works through the descriptor from that walk, which carries the kernel's
//! suspicion.

use std::cell::{Cell, RefCell};
use std::os::fd::OwnedFd;

use rustix::fs::{self, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result, fcntl_dupfd_cloexec};
use sxn_proc::link_to;

use crate::plan::names;

/// How the path at hand has led to its name.
#[derive(Default)]
pub struct Trail {
    /// The path from the first link on that is another user's.
    suspect: RefCell<Option<Vec<u8>>>,
    was_refused: Cell<bool>,
    /// The name's directory, if it has been looked for already.
    directory: RefCell<Option<Result<OwnedFd>>>,
}

pub fn is_same_file(one: &OwnedFd, other: &OwnedFd) -> Result<bool> {
    let identity = |file| fs::fstat(file).map(|status| (status.st_dev, status.st_ino));
    Ok(identity(one)? == identity(other)?)
}

/// What `path` leads to, which has to be `wanted`.
fn retrace(path: &[u8], wanted: &OwnedFd, how: OFlags) -> Result<OwnedFd> {
    // A relative path starts at the root of a view.
    let root = if path.starts_with(b".") { ResolveFlags::IN_ROOT } else { ResolveFlags::empty() };
    let how = how | OFlags::PATH | OFlags::CLOEXEC;
    let found = fs::openat2(fs::CWD, names::path(path), how, Mode::empty(), root)?;
    if is_same_file(&found, wanted)? { Ok(found) } else { Err(Errno::ACCESS) }
}

impl Trail {
    pub fn forget(&self) {
        self.suspect.take();
        self.was_refused.set(false);
    }

    /// The walk follows `link`, which is the host's name, and has the parts `left` to go.
    pub fn follows(&self, link: &[u8], left: &[Vec<u8>]) {
        let is_foreign = |uid| uid != 0 && uid != rustix::process::geteuid().as_raw();
        let mut suspect = self.suspect.borrow_mut();
        if suspect.is_none() && fs::lstat(link).map_or(true, |status| is_foreign(status.st_uid)) {
            *suspect = Some(
                left.iter().rfold(link.to_vec(), |path, part| [&path, &b"/"[..], part].concat()),
            );
        }
    }

    /// Whether the kernel has refused an open. A second look would count as a new check of the
    /// name.
    pub fn was_refused(&self) -> bool {
        self.was_refused.get()
    }

    /// With a `directory`, the name is looked for there and not by its path.
    pub fn ends_in(&self, directory: Option<Result<OwnedFd>>) {
        self.directory.replace(directory);
    }

    /// As [`names::open`], with no regard to the links on the way.
    pub fn open_directly(&self, name: &[u8], flags: OFlags, mode: Mode) -> Result<OwnedFd> {
        match &*self.directory.borrow() {
            None => names::open(name, flags, mode),
            Some(Ok(directory)) => names::open_in(directory, names::split(name).1, flags, mode),
            Some(Err(errno)) => Err(*errno),
        }
    }

    /// Holds the directory of `name`. That cannot be retraced if the path ends in a link.
    pub fn directory_of(&self, name: &[u8]) -> Result<OwnedFd> {
        let (directory, last) = names::split(name);
        let pinned = match &*self.directory.borrow() {
            None => names::pin(directory)?,
            Some(Ok(held)) => fcntl_dupfd_cloexec(held, 0)?,
            Some(Err(errno)) => return Err(*errno),
        };
        let Some(path) = &*self.suspect.borrow() else { return Ok(pinned) };
        match names::split(path) {
            (above, named) if named == last => retrace(above, &pinned, OFlags::empty()),
            _ => Err(Errno::ACCESS),
        }
    }

    /// As [`names::open`].
    pub fn open(&self, name: &[u8], flags: OFlags, mode: Mode) -> Result<OwnedFd> {
        let opened = match &*self.suspect.borrow() {
            None => self.open_directly(name, flags, mode),
            Some(path) => self.open_suspect(path, name, flags | OFlags::CLOEXEC, mode),
        };
        opened.inspect_err(|errno| self.was_refused.set(*errno == Errno::ACCESS))
    }

    fn open_suspect(&self, path: &[u8], name: &[u8], flags: OFlags, mode: Mode) -> Result<OwnedFd> {
        let is_exclusive = flags.contains(OFlags::CREATE | OFlags::EXCL);
        let how = flags & (OFlags::NOFOLLOW | OFlags::DIRECTORY);
        match self.open_directly(name, how | OFlags::PATH, Mode::empty()) {
            Ok(wanted) if flags.contains(OFlags::PATH) => retrace(path, &wanted, how),
            Ok(wanted) if !is_exclusive => {
                fs::open(link_to(&retrace(path, &wanted, how)?), flags - OFlags::NOFOLLOW, mode)
            }
            Err(errno)
                if !is_exclusive && (errno != Errno::NOENT || !flags.contains(OFlags::CREATE)) =>
            {
                Err(errno)
            }
            _ => names::open_in(&self.directory_of(name)?, names::split(name).1, flags, mode),
        }
    }
}
