//! Judges making, removing and renaming names.

use sxn_common::permission::{EXECUTE, READ, WRITE};
use sxn_common::races::Operation;

use super::open::creation_walker;
use super::placing::expect_link;
use crate::kernel::fs::{Dentry, Path, Place};
use crate::kernel::program::{ALLOW, Arguments};
use crate::kernel::task::Task;
use crate::races::held;
use crate::races::judge::{Attempt, examine, guard, guard_both, via};
use crate::races::scratch::{self, Outcome};

#[inline(always)]
fn entry(operation: Operation, directory: u64, entry: u64, via: u32) -> Attempt {
    let attempt = Attempt::new(operation, WRITE | EXECUTE, Path::<true>(directory).place(), via);
    Attempt { entry: Dentry::<true>(entry).untyped(), ..attempt }
}

/// For hooks whose first arguments are the directory and the name.
#[inline(always)]
fn guard_entry(operation: Operation, arguments: Arguments) -> Outcome {
    guard(|| entry(operation, arguments.get::<0>(), arguments.get::<1>(), via::LAST_WALK), false)
}

program! {
    /// Also the creation by an open, which comes before `file_open`, and the binding of a socket.
    lsm lsm_path_mknod(arguments) {
        let task = Task::current().distrusted();
        if task.walk().is_null() {
            return guard_entry(Operation::Mknod, arguments).result();
        }
        if !held::may_concern(task) || task.walk().is_internal() {
            return ALLOW;
        }
        let directory = Path::<true>(arguments.get::<0>());
        let name = Dentry::<true>(arguments.get::<1>());
        let Some(walker) = creation_walker(directory.place(), name.untyped()) else { return ALLOW };
        if examine::<true>(walker) == 0 {
            return ALLOW;
        }
        if name.hashed() != 0 {
            return Outcome(scratch::close(0)).result();
        }
        // The kernel asks before it looks the name up, and ignores a refusal if a file is there.
        walker.undecided = 1;
        scratch::pending_outcome().result()
    }
}

program! {
    lsm lsm_path_mkdir(arguments) {
        guard_entry(Operation::Mkdir, arguments).result()
    }
}

program! {
    lsm lsm_path_symlink(arguments) {
        expect_link(Path(arguments.get::<0>()), Dentry(arguments.get::<1>()));
        guard_entry(Operation::Symlink, arguments).result()
    }
}

program! {
    lsm lsm_path_unlink(arguments) {
        guard_entry(Operation::Unlink, arguments).result()
    }
}

program! {
    lsm lsm_path_rmdir(arguments) {
        guard_entry(Operation::Rmdir, arguments).result()
    }
}

program! {
    lsm lsm_path_rename(arguments) {
        guard_both(
            || entry(Operation::Rename, arguments.get::<0>(), arguments.get::<1>(), via::FIRST_WALK),
            || entry(Operation::Rename, arguments.get::<2>(), arguments.get::<3>(), via::LAST_WALK),
        )
    }
}

program! {
    lsm lsm_path_link(arguments) {
        let source = || {
            let place = Place::new(Dentry(arguments.get::<0>()), Path::<true>(arguments.get::<1>()).distrusted().mount());
            Attempt::new(Operation::Link, READ | WRITE, place, via::FIRST_WALK)
        };
        guard_both(source, || entry(Operation::Link, arguments.get::<1>(), arguments.get::<2>(), via::LAST_WALK))
    }
}
