//! One waiting call: its registers, and the way to its caller's memory and descriptors.

use std::cell::Cell;
use std::io::{IoSlice, IoSliceMut};
use std::os::fd::OwnedFd;

use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use sxn_proc::Fields;

use super::retrace::Trail;
use super::{Agent, Brief};
use crate::journal::Need;
use crate::plan::protections::Protections;
use crate::plan::rules::Rules;

const PAGE: u64 = 4096;
const PATH_BYTES: usize = 4096;

pub enum Reply {
    Value(i64),
    /// With whether it closes at `execve`.
    File(OwnedFd, bool),
    /// The same, at this number if that can be.
    FileAt(OwnedFd, bool, i32),
    /// The kernel is to run the call. No verdict on the caller's memory may lead to this.
    Run,
}

pub const DONE: Reply = Reply::Value(0);

pub enum Failure {
    Plain(Errno),
    /// The policy lacks something, and the caller gets this error.
    Refused(Need, Errno),
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self::Plain(errno)
    }
}

impl From<nix::Error> for Failure {
    fn from(errno: nix::Error) -> Self {
        Self::Plain(Errno::from_raw_os_error(errno as i32))
    }
}

pub type Result<T, E = Failure> = std::result::Result<T, E>;

pub fn fail<T>(errno: Errno) -> Result<T> {
    Err(errno.into())
}

pub fn done(result: Result<(), impl Into<Failure>>) -> Result<Reply> {
    result.map(|()| DONE).map_err(Into::into)
}

/// The `N` bytes at an offset of a structure.
pub fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes.get(at..).and_then(<[u8]>::first_chunk).copied().unwrap_or([0; N])
}

pub fn open_process(pid: i32, flags: u32) -> Result<OwnedFd, Errno> {
    let pid = Pid::from_raw(pid.max(0)).ok_or(Errno::SRCH)?;
    pidfd_open(pid, PidfdFlags::from_bits_retain(flags))
}

pub struct Notification<'a> {
    pub agent: &'a Agent,
    pub id: u64,
    pub thread: i32,
    pub number: libc::c_long,
    pub arguments: [u64; 6],
    pub trail: Trail,
    /// Whether its names are judged by [`Self::folded`].
    pub ignores_case: Cell<bool>,
}

impl Notification<'_> {
    pub fn int(&self, at: usize) -> i32 {
        self.arguments[at] as i32
    }

    /// Sockets and programs are judged by their real paths, which a view need not show.
    pub fn rules(&self) -> &Rules {
        let brief = &self.agent.brief;
        let is_for_real_path = matches!(self.number, libc::SYS_execve | libc::SYS_execveat)
            || super::net::handler(self.number, &brief.duties).is_some();
        let (rules, view_rules) = match self.folded() {
            Some(folded) => (&folded.rules, &folded.view_rules),
            None => (&brief.rules, &brief.view_rules),
        };
        view_rules.as_ref().filter(|_| !is_for_real_path).unwrap_or(rules)
    }

    pub fn protections(&self) -> &Protections {
        self.folded().map_or(&self.agent.brief.protections, |folded| &folded.protections)
    }

    /// Whatever has been learned through the thread's id was the caller's, if this succeeds
    /// afterwards.
    pub fn confirm(&self) -> Result<()> {
        Ok(self.agent.listener.is_waiting(self.id)?)
    }

    fn fetch(&self, from: &[RemoteIoVec], into: &mut [u8]) -> Result<()> {
        let length = into.len();
        let thread = nix::unistd::Pid::from_raw(self.thread);
        if length == 0 || process_vm_readv(thread, &mut [IoSliceMut::new(into)], from)? == length {
            Ok(())
        } else {
            fail(Errno::FAULT)
        }
    }

    /// Call rules refuse a call when its agent reaches into the caller, so some calls do only that.
    pub fn knock(&self) -> Result<(), Errno> {
        match self.fetch(&[RemoteIoVec { base: 0, len: 1 }], &mut [0]) {
            Err(Failure::Plain(Errno::PERM)) => Err(Errno::PERM),
            _ => Ok(()),
        }
    }

    pub fn gather(&self, from: &[RemoteIoVec]) -> Result<Vec<u8>> {
        let mut bytes = vec![0; from.iter().map(|piece| piece.len).sum()];
        self.fetch(from, &mut bytes)?;
        self.confirm().map(|()| bytes)
    }

    /// The caller bounds `length`.
    pub fn read(&self, address: u64, length: usize) -> Result<Vec<u8>> {
        self.gather(&[RemoteIoVec { base: address as usize, len: length }])
    }

    /// The string that an argument points to.
    pub fn text(&self, at: usize) -> Result<Vec<u8>> {
        self.unconfirmed_text(at).and_then(|text| self.confirm().map(|()| text))
    }

    /// If the caller has died, it may be another process's.
    pub fn unconfirmed_text(&self, at: usize) -> Result<Vec<u8>> {
        let mut text = Vec::new();
        while text.len() < PATH_BYTES {
            // The next page may be missing, and most paths are short.
            let start = text.len();
            let address = self.arguments[at].wrapping_add(text.len() as u64);
            let most = if start == 0 { 256 } else { PATH_BYTES - start };
            let len = most.min((PAGE - address % PAGE) as usize);
            text.resize(start + len, 0);
            self.fetch(&[RemoteIoVec { base: address as usize, len }], &mut text[start..])?;
            if let Some(end) = text[start..].iter().position(|byte| *byte == 0) {
                text.truncate(start + end);
                return Ok(text);
            }
        }
        fail(Errno::NAMETOOLONG)
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.confirm()?;
        let to = [RemoteIoVec { base: address as usize, len: bytes.len() }];
        let thread = nix::unistd::Pid::from_raw(self.thread);
        if bytes.is_empty()
            || process_vm_writev(thread, &[IoSlice::new(bytes)], &to)? == bytes.len()
        {
            Ok(())
        } else {
            fail(Errno::FAULT)
        }
    }

    fn status(&self, name: &str, radix: u32) -> Result<i32> {
        let number = Fields::status(self.thread).and_then(|status| status.mask(name, radix));
        Ok(number.map_err(|_| Errno::SRCH)? as i32)
    }

    /// The caller's process id.
    pub fn process(&self) -> Result<i32> {
        match crate::sys::process::signal_thread(self.thread, self.thread, 0) {
            Ok(()) => Ok(self.thread),
            Err(_) => self.status("Tgid", 10),
        }
    }

    /// The ids of the caller's process and thread, as the /proc in which the agent opens has them.
    pub fn ids_in_proc(&self) -> Result<[i32; 2]> {
        if !self.rules().is_in_view {
            return Ok([self.process()?, self.thread]);
        }
        let status = Fields::status(self.thread).map_err(|_| Errno::SRCH)?;
        let innermost = |name| {
            let ids = status.ids(name).map_err(|_| Errno::SRCH)?;
            ids.last().map(|id| *id as i32).ok_or(Errno::SRCH)
        };
        Ok([innermost("NStgid")?, innermost("NSpid")?])
    }

    /// A copy of one of the caller's descriptors, which no other thread can swap.
    pub fn descriptor(&self, number: i32) -> Result<OwnedFd> {
        // Before 6.9 only a process's first thread has a pidfd.
        let process = match open_process(self.thread, libc::PIDFD_THREAD) {
            Ok(thread) => thread,
            Err(_) => match self.process()? {
                first if first == self.thread => open_process(first, 0)?,
                first => self.knock().and_then(|()| open_process(first, 0))?,
            },
        };
        self.confirm()?;
        Ok(pidfd_getfd(process, number, PidfdGetfdFlags::empty())?)
    }

    /// Each of the agent's threads has a umask of its own.
    pub fn adopt_umask(&self) -> Result<()> {
        let mask = match self.agent.umasks.common() {
            Some(common) => common,
            None => Mode::from_bits_truncate(self.status("Umask", 8)? as u32),
        };
        rustix::process::umask(mask);
        Ok(())
    }

    /// For a mode that a file is about to get.
    pub fn note_mode(&self, mode: u32) {
        if mode & (libc::S_ISUID | libc::S_ISGID) != 0 {
            self.agent.brief.journal.made_set_id();
        }
    }

    pub fn used(&self, need: impl FnOnce() -> Need) {
        self.agent.brief.journal.used(need, false);
    }

    /// Keeps a refusal for the user, and gives the error for the caller.
    pub fn note(&self, failure: Failure) -> Errno {
        match failure {
            Failure::Plain(errno) => errno,
            Failure::Refused(need, errno) => {
                let call = sxn_syscalls::by_number(self.number as u64).map_or("", |call| call.name);
                let Brief { journal, plan, .. } = &*self.agent.brief;
                let limit = self
                    .folded()
                    .and_then(|folded| need.limit(&plan.given, &folded.rules, &folded.protections));
                journal.refused_by(limit, need, call, self.thread);
                errno
            }
        }
    }
}
