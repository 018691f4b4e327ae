//! Signals from a transaction to outsiders, which are sent when it has committed.

use std::os::fd::OwnedFd;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::libc;
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;
use rustix::process::{self, PidfdFlags, WaitOptions, pidfd_open};
use sxn_common::tx::note::Note;
use sxn_proc::Fields;

use crate::sys;

const DEFERRED: usize = 1024;
const SIGNAL_TIMEOUT: Duration = Duration::from_secs(5);
const CALLS: [i64; 6] = [
    libc::SYS_kill,
    libc::SYS_tkill,
    libc::SYS_tgkill,
    libc::SYS_rt_sigqueueinfo,
    libc::SYS_rt_tgsigqueueinfo,
    libc::SYS_pidfd_send_signal,
];
/// `-ERESTARTNOINTR`.
const RESTARTING: i64 = -513;

struct Deferred {
    target: OwnedFd,
    pid: u32,
    signal: i32,
}

#[derive(Default)]
pub struct Signals(Vec<Deferred>);

impl Signals {
    pub(super) fn defer(&mut self, note: &Note) {
        let pid = note.inode as u32;
        let signal = note.value as i32;
        let is_new = self.0.iter().all(|other| (other.pid, other.signal) != (pid, signal));
        let target = if is_new && self.0.len() < DEFERRED {
            process::Pid::from_raw(pid as i32)
        } else {
            None
        };
        let target = target.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        self.0.extend(target.map(|target| Deferred { target, pid, signal }));
    }

    /// Only those that `owner` could send now.
    pub fn send(&mut self, owner: u32) {
        for Deferred { target, pid, signal } in self.0.drain(..) {
            let uids = Fields::status(pid).and_then(|status| status.ids("Uid")).unwrap_or_default();
            if owner == 0 || [uids.first(), uids.get(2)].contains(&Some(&owner)) {
                sys::send_signal(&target, signal);
            }
        }
    }
}

/// Makes the call that a thread keeps restarting return zero. `done` learns whether that worked,
/// and runs before the thread does.
pub(super) fn complete_call(thread: u32, done: impl FnOnce(bool)) {
    let thread = Pid::from_raw(thread as i32);
    let start = Instant::now();
    if ptrace::seize(thread, Options::empty()).is_err() {
        return done(false);
    }
    let options = WaitOptions::NOHANG | WaitOptions::from_bits_retain(libc::__WALL as u32);
    loop {
        _ = ptrace::interrupt(thread);
        let status = loop {
            match process::waitpid(process::Pid::from_raw(thread.as_raw()), options) {
                Ok(None) if start.elapsed() < 2 * SIGNAL_TIMEOUT => {
                    sleep(Duration::from_micros(200))
                }
                found => break found.ok().flatten().map(|(_, status)| status),
            }
        };
        let Some((signal, status)) =
            status.and_then(|status| Some((status.stopping_signal()?, status)))
        else {
            return done(false);
        };
        // A stop with an event's number is for no signal.
        let signal = if status.as_raw() >> 16 == 0 { signal } else { 0 };
        let waiting = ptrace::getregs(thread).ok();
        let waiting = waiting
            .filter(|at| at.rax as i64 == RESTARTING && CALLS.contains(&(at.orig_rax as i64)));
        if waiting.is_some() || start.elapsed() >= SIGNAL_TIMEOUT {
            done(waiting.is_some_and(|at| {
                ptrace::setregs(thread, libc::user_regs_struct { rax: 0, ..at }).is_ok()
            }));
            return sys::resume(thread, signal, true);
        }
        sys::resume(thread, signal, false);
        sleep(Duration::from_millis(1));
    }
}
