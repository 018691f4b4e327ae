//! Execs, forks, exits and signals.

use sxn_common::calls::trace::{Kind, LIVE_THREADS, LOST};
use sxn_common::limits::TEXT_BYTES;

use super::backups::{is_due, step};
use super::calls::finish;
use super::targets::joins_at_exec;
use super::{FOLLOWED, calling, count, follow, note, recorded, send_note, send_with_file};
use crate::kernel::code::Launch;
use crate::kernel::program::{ALLOW, Arguments};
use crate::kernel::signals::Handler;
use crate::kernel::task::{CLONE_THREAD, Task};
use crate::kernel::text::read_string;

program! {
    /// The old program's memory is gone, and the new one's is not mapped yet.
    lsm lsm_bprm_committed_creds(arguments) {
        let task = Task::current();
        if joins_at_exec(task) {
            follow(task);
        }
        let Some(followed) = calling() else { return ALLOW };
        let call = &mut followed.call;
        if call.trace.kind != 0 {
            followed.is_mid_call = 1;
            let name = Launch::<true>(arguments.get::<0>()).untyped().name();
            let length = read_string::<TEXT_BYTES>(&mut call.texts, name);
            call.trace.lengths[0] = length as u16;
            finish(call, length);
        }
        if let Some(notes) = note(Kind::Program, task) {
            send_with_file(notes, task.untyped().memory().program());
        }
        ALLOW
    }
}

program! {
    /// The child has no pid yet, so it is announced later.
    lsm lsm_task_alloc(arguments) {
        let parent = Task::current();
        let Some(followed) = (if parent.storage() == 0 { None } else { FOLLOWED.of(parent) }) else { return ALLOW };
        if followed.recorded | followed.is_unannounced != 0 || arguments.get::<1>() & CLONE_THREAD == 0 {
            match FOLLOWED.make(Task(arguments.get::<0>())) {
                Some(child) => child.is_unannounced = 1,
                None => count(LOST, 1),
            }
        }
        ALLOW
    }
}

#[inline(always)]
fn announce_child(arguments: Arguments) -> i32 {
    let child = Task::<true>(arguments.get::<1>());
    let Some(followed) = (if child.storage() == 0 { None } else { FOLLOWED.of(child) }) else {
        return ALLOW;
    };
    if core::mem::take(&mut followed.is_unannounced) != 0
        && follow(child)
        && let Some(notes) = note(Kind::Fork, Task::current())
    {
        notes.message.trace.values[0] = child.pid().into();
        notes.message.trace.values[1] = child.tid().into();
        send_note(notes, 0, 0);
    }
    ALLOW
}

#[inline(always)]
fn announce_exit() -> i32 {
    let task = Task::current();
    let Some(followed) = recorded(task).filter(|followed| followed.is_live != 0) else {
        return ALLOW;
    };
    if followed.call.trace.kind != 0 {
        followed.call.trace.kind = Kind::Unfinished as u16;
        finish(&mut followed.call, 0);
    }
    if let Some(notes) = note(Kind::Exit, task) {
        send_note(notes, 0, 0);
    }
    followed.is_live = 0;
    count(LIVE_THREADS, u64::MAX);
    ALLOW
}

program! { tp_btf trace_sched_process_fork(arguments) { announce_child(arguments) } }
program! { tp_btf trace_backup_sched_process_fork(arguments) { announce_child(arguments) } }
program! { tp_btf trace_sched_process_exit(_arguments) { announce_exit() } }
program! { tp_btf trace_backup_sched_process_exit(_arguments) { announce_exit() } }

program! {
    /// Lets the recording end even if the hint of a task's exit is missing.
    lsm lsm_task_free(arguments) {
        let task = Task::<true>(arguments.get::<0>());
        if recorded(task).is_some_and(|followed| followed.is_live != 0) {
            count(LOST, 1);
            count(LIVE_THREADS, u64::MAX);
        }
        ALLOW
    }
}

#[inline(always)]
fn announce_signal(arguments: Arguments, is_backup: bool) -> i32 {
    let signal = u64::from(arguments.get::<0>() as u32);
    if is_due(step::SIGNAL, is_backup)
        && Handler::<true>(arguments.get::<2>()).address() > 1
        && recorded(Task::current()).is_some()
        && let Some(notes) = note(Kind::Signal, Task::current())
    {
        notes.message.trace.values[0] = signal;
        send_note(notes, 0, 0);
    }
    ALLOW
}

program! { tp_btf trace_signal_deliver(arguments) { announce_signal(arguments, false) } }
program! { tp_btf trace_backup_signal_deliver(arguments) { announce_signal(arguments, true) } }
