//! Follows the lives of the files and working directories that hold marks.

use super::open::settle_creation;
use super::spare::once;
use crate::kernel::fs::{File, Path, Request};
use crate::kernel::program::{ALLOW, Arguments};
use crate::kernel::task::{CLONE_THREAD, Task};
use crate::races::held::{self, WORKING_DIRECTORY};
use crate::races::judge::{Attempt, examine, mark_to_keep, via, walker_for};
use crate::races::walks::Walker;

program! {
    lsm lsm_file_free_security(arguments) {
        if held::any_file() {
            held::unmark_file(File::<true>(arguments.get::<0>()).untyped());
        }
        // A failed open frees its file. Unlike an fexit, this hook is never skipped.
        if held::may_have_state(Task::current()) {
            settle_creation();
        }
        ALLOW
    }
}

with_spare!(fentry fentry_set_fs_pwd, fentry_spare_set_fs_pwd: change_directory);

#[inline(always)]
fn change_directory<const IS_SPARE: bool>(arguments: Arguments) -> i32 {
    let task = Task::current();
    if !held::may_concern(task) {
        return ALLOW;
    }
    let place = Path::<true>(arguments.get::<1>()).place();
    once::<IS_SPARE>(task, place.dentry.0, || {
        let attempt = Attempt::keeping(place, via::WALK_OR_DESCRIPTOR);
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
    })
}

program! {
    lsm lsm_task_alloc(arguments) {
        let inherits = arguments.get::<1>() & CLONE_THREAD == 0 && held::may_have_state(Task::current().leader());
        if inherits && let Some(mark) = held::mark_at(WORKING_DIRECTORY) {
            held::mark_working_directory(Task(arguments.get::<0>()), mark);
        }
        ALLOW
    }
}

program! {
    lsm lsm_task_free(arguments) {
        held::RACE_TASKS_V1.forget(Task(arguments.get::<0>()));
        ALLOW
    }
}

with_spare!(fentry fentry_io_fsetxattr, fentry_spare_io_fsetxattr: note_requested_file);

/// io_uring has no descriptor in a register, so its file is recorded as a walk's result is.
#[inline(always)]
fn note_requested_file<const IS_SPARE: bool>(arguments: Arguments) -> i32 {
    let file = Request::<true>(arguments.get::<0>()).file().untyped();
    once::<IS_SPARE>(Task::current(), file.0, || {
        let origin = if held::mark_at(file.0).is_some() { file.0 } else { 0 };
        if let Some(walker) = if origin != 0 { Walker::needed() } else { Walker::existing() } {
            walker.walking().inherit(origin);
            walker.finish(Some(file.place()));
        }
    })
}
