//! From a name to what has it, and to nothing that merely answers to it. A [lookalike] is refused
//! where a directory could take it for the name that a rule is about.
//!
//! [lookalike]: crate::plan::lookalikes

use std::os::fd::OwnedFd;

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};

use super::call::Notification;
use super::retrace::is_same_file;
use crate::locked;
use crate::plan::{case, names};

impl Notification<'_> {
    /// Holds the directory of `host`, unless one of its last `depth` parts may stand for another
    /// spelling. Each step starts from the directory that was tried, so none can be swapped.
    fn walk_as_spelled(&self, host: &[u8], depth: usize) -> Result<OwnedFd> {
        let start = names::directories(host).rev().take(depth).last().unwrap_or_default();
        let mut parts = names::parts(&host[start.len()..]).peekable();
        let _moving = locked(&self.agent.moving);
        let mut directory = names::open(start, OFlags::DIRECTORY, Mode::empty())?;
        while let Some(part) = parts.next() {
            if case::may_respell(&directory, part) {
                return Err(Errno::ACCESS);
            }
            if parts.peek().is_some() {
                directory = names::open_in(&directory, part, OFlags::DIRECTORY, Mode::empty())?;
            }
        }
        Ok(directory)
    }

    fn directory_of_lookalike(&self, host: &[u8], depth: usize) -> Result<OwnedFd> {
        let directory = self.trail.directory_of(host)?;
        let tried = self.walk_as_spelled(host, depth)?;
        if is_same_file(&directory, &tried)? { Ok(directory) } else { Err(Errno::ACCESS) }
    }

    /// Holds the directory of the name that the caller's path has led to.
    pub fn directory_of(&self, name: &[u8]) -> Result<OwnedFd> {
        let host = self.rules().host(name);
        match self.agent.brief.lookalikes.depth(name) {
            Some(depth) => self.directory_of_lookalike(&host, depth),
            None => self.trail.directory_of(&host),
        }
    }

    /// Opens the name that the caller's path has led to.
    pub fn open(&self, name: &[u8], flags: OFlags, mode: Mode) -> Result<OwnedFd> {
        let host = self.rules().host(name);
        let Some(depth) = self.agent.brief.lookalikes.depth(name) else {
            return self.trail.open(&host, flags, mode);
        };
        let directory = self.directory_of_lookalike(&host, depth)?;
        self.trail.open_in(&directory, names::split(&host).1, flags, mode)
    }

    /// Holds what has a name that is not from the caller's path.
    pub fn pin(&self, name: &[u8]) -> Result<OwnedFd> {
        let host = self.rules().host(name);
        let how = OFlags::PATH | OFlags::NOFOLLOW;
        let Some(depth) = self.agent.brief.lookalikes.depth(name) else {
            return names::open(&host, how, Mode::empty());
        };
        let directory = self.walk_as_spelled(&host, depth)?;
        names::open_in(&directory, names::split(&host).1, how, Mode::empty())
    }
}
