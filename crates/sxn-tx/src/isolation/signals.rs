//! Signals from a transaction to outsiders, which are sent when it has committed.

use std::os::fd::OwnedFd;

use nix::libc;
use rustix::process::{self, PidfdFlags, pidfd_open};
use sxn_common::tx::note::Note;
use sxn_proc::Fields;

use crate::sys;

const DEFERRED: usize = 1024;
const CALLS: [i64; 6] = [
    libc::SYS_kill,
    libc::SYS_tkill,
    libc::SYS_tgkill,
    libc::SYS_rt_sigqueueinfo,
    libc::SYS_rt_tgsigqueueinfo,
    libc::SYS_pidfd_send_signal,
];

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

/// Makes the call with which a thread sends a signal return zero.
pub(super) fn complete_call(thread: u32, done: impl FnOnce(bool)) {
    let succeed = |at: libc::user_regs_struct| {
        CALLS.contains(&(at.orig_rax as i64)).then_some(libc::user_regs_struct { rax: 0, ..at })
    };
    crate::steering::steer(thread, succeed, done);
}
