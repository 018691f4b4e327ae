//! The calls that name another process, for a sandbox without a PID namespace.

#![allow(non_upper_case_globals)]

use libc::*;
use rustix::io::Errno;
use sxn_proc::Fields;

use super::call::{Notification, Reply, Result, done, fail, open_process};
use super::{Agent, Duties, Handler};
use crate::sys::process::{may_trace, signal, signal_pidfd, signal_thread};

/// `which` for one process, in `ioprio_set`.
const IOPRIO_PROCESS: c_int = 1;

impl Agent {
    /// Landlock lets the agent trace just the processes of its own domain and of those nested in
    /// it.
    pub fn is_inside(&self, thread: i32) -> bool {
        let is_agent = || signal_thread(std::process::id() as i32, thread, 0).is_ok();
        thread > 0 && thread != self.reaper && may_trace(thread) && !is_agent()
    }

    fn members(&self) -> impl Iterator<Item = i32> {
        sxn_proc::pids().filter(|pid| self.is_inside(*pid))
    }

    /// The pidfd comes first, so a number that has been reused leads nowhere.
    fn signal(&self, pid: i32, number: i32) -> Result<(), Errno> {
        let process = open_process(pid, 0).map_err(|_| Errno::SRCH)?;
        if self.is_inside(pid) { signal_pidfd(process, number, None) } else { Err(Errno::PERM) }
    }
}

fn group_of(pid: i32) -> Option<i32> {
    nix::unistd::getpgid(Some(nix::unistd::Pid::from_raw(pid))).ok().map(nix::unistd::Pid::as_raw)
}

fn kill(call: &Notification) -> Result<Reply> {
    let agent = call.agent;
    let target = call.int(0);
    let number = call.int(1);
    let own = call.process()?;
    match target {
        // Its own number cannot pass to another process while it waits.
        _ if target == own => Ok(Reply::Run),
        1.. => done(agent.signal(target, number)),
        -1 => {
            let others = agent.members().filter(|pid| *pid != own);
            let reached = others.filter(|pid| agent.signal(*pid, number).is_ok()).count();
            done(if reached == 0 { Err(Errno::SRCH) } else { Ok(()) })
        }
        // A group lies within one session, and no session has processes on both sides.
        _ if agent.members().any(|pid| group_of(pid) == target.checked_neg()) => {
            done(signal(target, number))
        }
        _ => fail(Errno::SRCH),
    }
}

fn own_process_only(call: &Notification) -> Result<Reply> {
    if call.int(0) == call.process()? { Ok(Reply::Run) } else { fail(Errno::PERM) }
}

fn signal_one_thread(call: &Notification, process: i32, thread: i32, number: i32) -> Result<Reply> {
    if call.agent.is_inside(process) {
        done(signal_thread(process, thread, number))
    } else {
        fail(Errno::PERM)
    }
}

fn signal_through_pidfd(call: &Notification) -> Result<Reply> {
    let process = call.descriptor(call.int(0))?;
    match Fields::of_descriptor(&process)
        .and_then(|info| info.number("Pid"))
        .map_err(|_| Errno::BADF)?
    {
        -1 => fail(Errno::SRCH),
        pid if call.agent.is_inside(pid) => done(signal_pidfd(process, call.int(1), None)),
        _ => fail(Errno::PERM),
    }
}

/// For calls that tune a process. The verdict is on a register.
fn inside_only(call: &Notification, at: usize, names_a_process: bool) -> Result<Reply> {
    let is_inside = call.int(at) == 0 || call.agent.is_inside(call.int(at));
    if names_a_process && is_inside { Ok(Reply::Run) } else { fail(Errno::PERM) }
}

pub fn handler(number: c_long, duties: &Duties) -> Option<Handler> {
    Some(match number {
        SYS_prlimit64
        | SYS_sched_setaffinity
        | SYS_sched_setparam
        | SYS_sched_setscheduler
        | SYS_sched_setattr => |call| inside_only(call, 0, true),
        SYS_setpriority => |call| inside_only(call, 1, call.int(0) == PRIO_PROCESS as c_int),
        SYS_ioprio_set => |call| inside_only(call, 1, call.int(0) == IOPRIO_PROCESS),
        _ if !duties.signals => return None,
        SYS_kill => kill,
        SYS_tgkill => |call| {
            own_process_only(call)
                .or_else(|_| signal_one_thread(call, call.int(0), call.int(1), call.int(2)))
        },
        SYS_tkill => |call| signal_one_thread(call, call.process()?, call.int(0), call.int(1)),
        SYS_rt_tgsigqueueinfo => own_process_only,
        SYS_rt_sigqueueinfo => |call| {
            let process = open_process(call.int(0), 0)?;
            let details = call.read(call.arguments[2], 128)?;
            if call.agent.is_inside(call.int(0)) {
                done(signal_pidfd(process, call.int(1), details.first_chunk()))
            } else {
                fail(Errno::PERM)
            }
        },
        SYS_pidfd_send_signal => signal_through_pidfd,
        // F_SETOWN, which says who gets SIGIO.
        SYS_fcntl => |call| {
            if [0, call.process()?, call.thread].contains(&call.int(2)) {
                Ok(Reply::Run)
            } else {
                fail(Errno::PERM)
            }
        },
        _ => return None,
    })
}
