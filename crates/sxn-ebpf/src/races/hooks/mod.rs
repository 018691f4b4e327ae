//! The programs of the race rules. Those on hot paths leave after a few loads unless the directory
//! is shared or the task has met something foreign.

mod attributes;
mod ends;
mod entries;
mod holders;
mod open;
mod placing;
mod searches;
mod walk;

use sxn_common::permission::is_shared;

use crate::kernel::fs::Walk;
use crate::kernel::task::Task;

/// Whether a foreign user may be able to write the directory of the walk's last component.
#[inline(always)]
fn in_shared_directory(walk: Walk<true>, task: Task<true>) -> bool {
    let owner = walk.directory_owner();
    let mode = walk.directory_mode().into();
    is_shared(owner, mode, 0) && is_shared(owner, mode, task.own().principal())
}
