//! The LSM programs of the backstop.

use sxn_common::permission::is_shared;

use super::holders::change_directory;
use crate::kernel::fs::{Dentry, Inode, Mount, Path, Place, may};
use crate::kernel::program::ALLOW;
use crate::kernel::task::Task;
use crate::races::judge::{Attempt, via};
use crate::races::{backstop, held};

program! {
    /// Every step of every path comes here.
    lsm lsm_inode_permission(arguments) {
        let inode = Inode::<true>(arguments.get::<0>());
        let mask = arguments.get::<1>() & 0xff;
        let task = Task::current();
        let walk = task.walk();
        if walk.is_null() {
            if mask & may::ACCESS != 0 && backstop::is_due(task) {
                backstop::replay_access(inode.untyped().0);
            }
            if mask & may::CHDIR != 0 && task.in_chdir_call() && !task.acts_for_another() {
                change_directory(|| Place { dentry: inode.untyped().only_dentry(), mount: Mount(0) });
            }
            return ALLOW;
        }
        let is_shared_with = |user| is_shared(inode.uid(), inode.mode(), user);
        let is_shared = is_shared_with(0) && is_shared_with(task.own().principal());
        let is_starting = walk.is_starting();
        if !is_shared && task.storage() == 0 && !(is_starting && held::may_concern(task)) {
            return ALLOW;
        }
        // Filesystems ask too, as overlayfs does about its layers.
        if mask & !may::NOT_BLOCK != may::EXECUTE || inode != walk.inode() || walk.is_internal() {
            return ALLOW;
        }
        if is_starting {
            backstop::start_walk(task, mask & may::NOT_BLOCK != 0);
        }
        backstop::search(task, walk, inode, is_shared && !inode.is_procfs());
        ALLOW
    }
}

/// A call that only looks has found an object.
#[inline(always)]
fn found(object: impl FnOnce() -> Place) -> i32 {
    let task = Task::current();
    if backstop::is_due(task) && task.walk().is_null() {
        backstop::replay(task, &mut Attempt::keeping(object(), via::LAST_WALK));
    }
    ALLOW
}

program! {
    lsm lsm_inode_getattr(arguments) {
        found(|| Path::<true>(arguments.get::<0>()).place())
    }
}

program! {
    lsm lsm_inode_readlink(arguments) {
        found(|| Place::bare(Dentry(arguments.get::<0>())))
    }
}
