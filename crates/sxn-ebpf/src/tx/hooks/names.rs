//! Names: looked up, made, removed and moved.

use sxn_common::tx::aspect;
use sxn_common::tx::note::Kind;

use crate::kernel::fs::{DIRECTORY, Dentry, FILE_TYPE, Filesystem, Inode, Name, may};
use crate::kernel::lookahead::{ahead, next_name};
use crate::kernel::magic::OVERLAYFS;
use crate::kernel::program::{ALLOW, Arguments, has_backstop};
use crate::kernel::task::Task;
use crate::tx::table::{Side, VIEWS, object_key, real_key};
use crate::tx::{PASS, fence, members, outside, read_set};

program! {
    lsm lsm_sb_delete(arguments) {
        let filesystem = Filesystem::<true>(arguments.get::<0>());
        if filesystem.magic() == OVERLAYFS {
            VIEWS.remove(filesystem.device());
        }
        ALLOW
    }
}

#[inline(always)]
fn looked_up(dentry: Dentry<true>, inode: u64) -> i32 {
    // One that is hashed has been looked up, and is now being created.
    if dentry.hashed() == 0
        && let Side::View(index) = Side::of(dentry.distrusted().parent().inode())
    {
        read_set::looked_up(index, dentry.untyped().0, inode);
    }
    ALLOW
}

program! {
    lsm lsm_d_instantiate(arguments) {
        looked_up(Dentry(arguments.get::<0>()), Inode::<true>(arguments.get::<1>()).untyped().0)
    }
}

program! {
    /// No LSM hook sees a name that is missing.
    fentry fentry_d_splice_alias(arguments) {
        let is_missing = Inode::<true>(arguments.get::<0>()).untyped().is_null();
        if is_missing { looked_up(Dentry(arguments.get::<1>()), 0) } else { ALLOW }
    }
}

/// Holds the name that a walk is about to look up in a view, while it asks to search `inode`.
#[inline(always)]
fn expect_lookup(inode: Inode<true>, mask: u64) {
    let walk = Task::current().walk();
    if walk.is_null() || mask & 0xff & !may::NOT_BLOCK != may::EXECUTE {
        return;
    }
    let directory = walk.inode();
    let Side::View(index) = Side::of(directory) else { return };
    let mut name = Name::default();
    if inode == directory {
        // A name that is to be made or removed is looked up after its walk has ended.
        if walk.depth() == 0 && next_name(&mut name) != ahead::UNKNOWN && name.ends_path() {
            read_set::expect_lookup(&mut name, index, directory.untyped().0, 0);
        }
    } else if let Some(mut last) = walk.last() {
        // overlayfs asks about the real directory before it looks there, but also before any
        // search.
        let is_search = mask & may::NOT_BLOCK != 0 || walk.last_hash() == walk.dentry().name_hash();
        if !is_search && inode.untyped() == directory.untyped().lower().inode() {
            read_set::expect_lookup(&mut last, index, directory.untyped().0, 1);
        }
    }
}

failing! {
    /// Every step of every path comes here.
    lsm_inode_permission(arguments) {
        let inode = Inode::<true>(arguments.get::<0>());
        if has_backstop() {
            expect_lookup(inode, arguments.get::<1>());
        }
        if !fence::is_up() {
            return PASS;
        }
        let inode = inode.distrusted();
        if inode.mode() & FILE_TYPE != DIRECTORY && arguments.get::<1>() & (may::OPEN | may::ACCESS) == 0 {
            return PASS;
        }
        match Side::of(inode) {
            Side::View(index) => fence::read(|| real_key(inode.untyped().lower().0), index),
            Side::Real => fence::read(|| object_key(inode), fence::OUTSIDER),
            _ => PASS,
        }
    }
}

failing! {
    /// A link in a broken view may not be what was checked, and may lead out of the view.
    lsm_inode_follow_link(arguments) {
        let inode = Inode::<true>(arguments.get::<1>()).distrusted();
        if inode.is_procfs() {
            return super::effects::follows_in_proc(Dentry(arguments.get::<0>()));
        }
        Side::of(inode).judge(|_| PASS, || PASS)
    }
}

#[inline(always)]
fn change_outside(directory: Inode<true>, dentry: Dentry<true>, kind: Kind) -> u32 {
    outside::name(directory, dentry, kind, super::effects::changes)
}

/// The view holds a name from the time that it looked it up. Closures are inlined here, since the
/// verifier allows no more calls.
#[inline(always)]
fn changed(directory: u64, dentry: u64, kind: Kind) -> u32 {
    let directory = Inode(directory).distrusted();
    Side::of(directory).judge(
        |_| PASS,
        #[inline(always)]
        || change_outside(directory, Dentry(dentry), kind),
    )
}

/// The same where a file that has the name loses it.
#[inline(always)]
fn taken(directory: u64, dentry: u64, kind: Kind) -> u32 {
    let directory = Inode(directory).distrusted();
    let dentry = Dentry::<true>(dentry).distrusted();
    let note_read = |index| {
        dentry
            .positive()
            .map_or(PASS, |inode| read_set::content(index, inode.untyped().0, aspect::COPIED))
    };
    Side::of(directory).judge(
        note_read,
        #[inline(always)]
        || change_outside(directory, dentry, kind),
    )
}

#[inline(always)]
fn made(arguments: Arguments) -> u32 {
    changed(arguments.get::<0>(), arguments.get::<1>(), Kind::Came)
}

#[inline(always)]
fn removed(arguments: Arguments) -> u32 {
    if let Side::Real = Side::of(Inode(arguments.get::<0>()).distrusted()) {
        let error = members::removes(Dentry::<true>(arguments.get::<1>()).untyped().0);
        if error != PASS {
            return error;
        }
    }
    taken(arguments.get::<0>(), arguments.get::<1>(), Kind::Went)
}

failing! { lsm_inode_create(arguments) { made(arguments) } }
failing! { lsm_inode_mknod(arguments) { made(arguments) } }
failing! { lsm_inode_mkdir(arguments) { made(arguments) } }
failing! { lsm_inode_symlink(arguments) { made(arguments) } }
failing! { lsm_inode_unlink(arguments) { removed(arguments) } }
failing! { lsm_inode_rmdir(arguments) { removed(arguments) } }

failing! {
    lsm_inode_link(arguments) { changed(arguments.get::<1>(), arguments.get::<2>(), Kind::Came) }
}

failing! {
    lsm_inode_rename(arguments) {
        let error = changed(arguments.get::<0>(), arguments.get::<1>(), Kind::Went);
        if error != PASS {
            return error;
        }
        taken(arguments.get::<2>(), arguments.get::<3>(), Kind::Came)
    }
}
