//! Tells the name memory who puts what where, and judges `plant`. These hooks come after the
//! kernel's permission checks, so a user who cannot write a directory leaves no trace.

use sxn_common::NO_USER;
use sxn_common::permission::is_shared;
use sxn_common::races::names::{MISSING, Visit, step};
use sxn_common::races::{Operation, Rule};
use sxn_common::verdict::Action;

use crate::kernel::fs::{DIRECTORY, Dentry, FILE_TYPE, Inode, LINK, Path, Place};
use crate::kernel::memory::number;
use crate::kernel::program::{ALLOW, Arguments};
use crate::kernel::task::Task;
use crate::races::judge::{Attempt, via};
use crate::races::scratch::{self, Outcome};
use crate::races::walks::Walker;
use crate::races::{moves, names};

/// The key of a new name, unless only root could be making it there.
#[inline(always)]
fn key_if_shared(directory: Inode<true>, entry: Dentry<true>) -> Option<u64> {
    let shared = is_shared(directory.uid(), directory.mode(), 0)
        || Task::current().distrusted().acting().fs_uid() != 0;
    shared.then(|| names::key(directory.distrusted(), entry.distrusted().name()))
}

/// For hooks whose first arguments are the directory and the name of a new object.
#[inline(always)]
fn made(arguments: Arguments) -> i32 {
    if let Some(key) = key_if_shared(Inode(arguments.get::<0>()), Dentry(arguments.get::<1>())) {
        names::place(key, 0);
    }
    ALLOW
}

#[inline(always)]
fn moved(source: u64, directory: u64, entry: u64) -> i32 {
    if let Some(key) = key_if_shared(Inode(directory), Dentry(entry)) {
        let source = Dentry::<true>(source).untyped();
        let inode = source.inode();
        let actor = Task::current().distrusted().acting().author();
        match inode.mode() & FILE_TYPE {
            LINK => _ = moves::note_moved_link(inode.0, actor),
            DIRECTORY if actor != 0 => {
                moves::note_moved_directory(source.0, number(directory), actor);
            }
            _ => {}
        }
        names::place(key, u32::from(actor != 0 && actor != inode.uid()));
    }
    ALLOW
}

program! {
    /// During an open the file may yet turn out to exist, so `file_open` tells instead.
    lsm lsm_inode_create(arguments) {
        if Task::current().distrusted().walk().is_null() { made(arguments) } else { ALLOW }
    }
}

program! {
    lsm lsm_inode_mknod(arguments) {
        made(arguments)
    }
}

program! {
    lsm lsm_inode_mkdir(arguments) {
        made(arguments)
    }
}

program! {
    lsm lsm_inode_link(arguments) {
        moved(arguments.get::<0>(), arguments.get::<1>(), arguments.get::<2>())
    }
}

program! {
    /// An exchange comes here once for each direction.
    lsm lsm_inode_rename(arguments) {
        moved(arguments.get::<1>(), arguments.get::<2>(), arguments.get::<3>())
    }
}

/// Keeps the mount of a link that may be a plant, since `inode_symlink` gets none.
#[inline(always)]
pub fn expect_link(directory: Path<true>, entry: Dentry<true>) {
    if Task::current().distrusted().acting().fs_uid() == 0 {
        return;
    }
    let directory = directory.distrusted();
    let key = names::key(directory.dentry().inode(), entry.distrusted().name());
    if watcher(key) as u32 != NO_USER
        && let Some(walker) = Walker::needed()
    {
        walker.new_link = Place::new(entry, directory.mount());
    }
}

global! {
    /// The pid, over the uid, of another user's process that has just seen a name missing.
    fn watcher(; key: u64) -> u64 {
        let mut visit = Visit::new(key, step::USE, MISSING, NO_USER);
        names::consult(&mut visit);
        u64::from(visit.watcher_pid) << 32 | u64::from(visit.watcher_uid)
    }
}

program! {
    lsm lsm_inode_symlink(arguments) {
        let entry = Dentry::<true>(arguments.get::<1>());
        let Some(key) = key_if_shared(Inode(arguments.get::<0>()), entry) else { return ALLOW };
        let mut outcome = Outcome::PASSED;
        if let Some(walker) = Walker::existing() && walker.new_link.dentry == entry.untyped() {
            outcome = Outcome(judge_plant(walker, key, number(arguments.get::<2>())));
        }
        if outcome.result() == ALLOW {
            names::place(key, 0);
        }
        outcome.result()
    }
}

global! {
    fn judge_plant(walker: &mut Walker; key: u64, target: u64) -> u32 {
        walker.attempt = Attempt::new(Operation::Symlink, 0, walker.new_link, via::LAST_WALK);
        walker.new_link.dentry = Dentry(0);
        let watcher = watcher(key);
        if watcher as u32 == NO_USER {
            return 0;
        }
        let Some(scratch) = scratch::open(&mut walker.attempt) else { return 0 };
        scratch.hit.header.victim_pid = (watcher >> 32) as u32;
        scratch.hit.header.victim_uid = watcher as u32;
        let text = walker.free_text();
        let span = text.string(target);
        scratch.name_target(text.bytes(span));
        scratch::add_finding(
            scratch,
            Rule::Plant as u32,
            Task::current().distrusted().acting().fs_uid(),
            Action::Kill as u32,
        );
        scratch::close(0)
    }
}
