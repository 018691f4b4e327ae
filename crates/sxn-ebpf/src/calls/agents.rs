//! Calls that a sandbox's agent makes for a process. seccomp hands them over before `sys_enter`,
//! and they meet no hook in their own thread. So they are judged ahead of seccomp, and a doomed one
//! is stopped when the agent reaches for its arguments.

use sxn_common::control::Word;

use super::backstop;
use super::enter::enter;
use super::state::{PROCESSES_V1, Process, THREADS_V2, Thread, doom};
use crate::control::{self, INSTANCE};
use crate::kernel::program::{ALLOW, REFUSE};
use crate::kernel::task::Task;

program! { fentry fentry___secure_computing(_arguments) { judge_early() } }
program! { fentry fentry___seccomp_permit_syscall(_arguments) { judge_early() } }

#[inline(always)]
fn judge_early() -> i32 {
    let task = Task::current();
    if let Some(process) = Process::current()
        && task.untyped().has_agent()
        && control::holds(Word::Judge)
    {
        enter(task, process, task.registers(), task.registers().call() as u32);
        if process.count != 0
            && let Some(thread) = Thread::needed(task)
        {
            thread.early = task.call_signature();
        }
    }
    ALLOW
}

global! {
    /// Whether the current call has been judged already.
    pub fn was_judged(;) -> u32 {
        let task = Task::current();
        THREADS_V2
            .of(task)
            .is_some_and(|thread| {
                thread.early != 0 && core::mem::take(&mut thread.early) == task.call_signature()
            })
            .into()
    }
}

program! {
    lsm lsm_ptrace_access_check(arguments) {
        let other = Task::<true>(arguments.get::<0>());
        if other.storage() == 0 || !Task::current().is_reaching() {
            return ALLOW;
        }
        if backstop::has_missed(other) && other.is_in_call() && other.untyped().has_agent() {
            let Some(process) = PROCESSES_V1.of(other.leader()) else { return ALLOW };
            let refuses = control::holds(Word::Judge) && backstop::refuses_foreign(other, process);
            return if refuses { REFUSE } else { ALLOW };
        }
        match THREADS_V2.of(other) {
            Some(thread) if thread.early != 0 && thread.armed_by == INSTANCE.load() && thread.call.doom != 0 => {
                thread.call.doom = doom::AT_HOOK;
                REFUSE
            }
            _ => ALLOW,
        }
    }
}
