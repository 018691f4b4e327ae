//! Follows the lives of the files and working directories that hold marks.

use super::open::settle_creation;
use crate::kernel::fs::{File, Path, Place, Request};
use crate::kernel::memory::number;
use crate::kernel::program::ALLOW;
use crate::kernel::task::{CLONE_THREAD, Task};
use crate::races::held::{self, WORKING_DIRECTORY};
use crate::races::judge::{Attempt, examine, mark_to_keep, via, walker_for};
use crate::races::walks::Walker;
use crate::races::{backstop, resolved, sweep};

program! {
    /// Only the backstop has this.
    lsm lsm_file_free_security(arguments) {
        // A failed open frees its file. Unlike an fexit, this hook is never skipped.
        let task = Task::current();
        if held::may_have_state(task) {
            settle_creation();
            // Others may act on what it has seen, and it may have no further hook before it ends.
            backstop::settle_earlier_call(task);
        }
        // Not before, since the open that has just been settled may have started from this file.
        if held::any_file() {
            held::unmark_file(number(arguments.get::<0>()));
        }
        ALLOW
    }
}

program! {
    /// The files of `open_tree` and `fsmount` come from here, and pass no other program.
    fexit fexit_dentry_open(arguments) {
        if held::any_file() {
            sweep::note_new_file(number(arguments.get::<3>()));
        }
        ALLOW
    }
}

program! {
    fentry fentry_set_fs_pwd(arguments) {
        change_directory(|| Path::<true>(arguments.get::<1>()).place());
        ALLOW
    }
}

/// The backstop does this too, just before. A second time changes nothing.
#[inline(always)]
pub fn change_directory(place: impl FnOnce() -> Place) {
    let task = Task::current();
    let is_due = backstop::is_due(task);
    if !is_due && !held::may_concern(task.distrusted()) {
        return;
    }
    let mut attempt = Attempt::keeping(place(), via::LAST_WALK);
    if is_due {
        backstop::make_up_for(&mut attempt);
    }
    if let Some(walker) = walker_for(&attempt) {
        walker.attempt = attempt;
        examine::<false>(walker);
        if walker.attempt.keep == WORKING_DIRECTORY {
            return;
        }
        if let Some(mark) = mark_to_keep(walker) {
            return held::mark_working_directory(Task::current().leader(), mark);
        }
    }
    held::unmark_working_directory();
}

program! {
    lsm lsm_task_alloc(arguments) {
        backstop::settle_earlier_call(Task::current());
        if arguments.get::<1>() & CLONE_THREAD != 0 || !held::may_have_state(Task::current().distrusted().leader()) {
            return ALLOW;
        }
        let child = Task(arguments.get::<0>());
        if let Some(mark) = held::working_directory() {
            held::mark_working_directory(child, mark);
        }
        resolved::hand_down(child);
        ALLOW
    }
}

program! {
    lsm lsm_task_free(arguments) {
        held::RACE_TASKS_V1.forget(Task(arguments.get::<0>()));
        ALLOW
    }
}

program! {
    fentry fentry_io_fsetxattr(arguments) {
        note_requested_file(Request::<true>(arguments.get::<0>()).file().untyped().0);
        ALLOW
    }
}

global! {
    /// io_uring has no descriptor in a register, so its file is recorded as a walk's result is.
    pub fn note_requested_file(; file: u64) -> u32 {
        let origin = held::origin_of_file(file);
        if let Some(walker) = if origin != 0 { Walker::needed() } else { Walker::existing() } {
            walker.walking().inherit(origin);
            walker.finish(Some(File::<false>(file).place()));
        }
        0
    }
}
