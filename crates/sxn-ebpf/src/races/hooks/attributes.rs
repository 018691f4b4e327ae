//! Judges operations on an object itself: its attributes, mounts on it, and connections to it.

use sxn_common::permission::{OWN, READ, WRITE};
use sxn_common::races::Operation;

use super::holders::note_requested_file;
use crate::kernel::fs::{Attributes, Dentry, File, Mount, Path, Place, change, sets_flags};
use crate::kernel::memory::{number, probe};
use crate::kernel::net::{Sock, Socket};
use crate::kernel::program::{ALLOW, Arguments, has_backstop};
use crate::kernel::task::Task;
use crate::races::judge::{Attempt, any_marked_file, examine, guard, guard_both, via};
use crate::races::scratch::{self, Outcome};
use crate::races::walks::{NO_TRAIL, Walker, find_trail};
use crate::races::{backstop, held, sources};

#[inline(always)]
fn guard_dentry(dentry: u64, what: impl FnOnce() -> (Operation, u32)) -> i32 {
    let attempt = || {
        let (operation, need) = what();
        Attempt::new(operation, need, Place::bare(Dentry(dentry)), via::LAST_WALK)
    };
    guard(attempt, false).result()
}

#[inline(always)]
fn guard_place(operation: Operation, need: u32, place: impl FnOnce() -> Place) -> i32 {
    guard(|| Attempt::new(operation, need, place(), via::LAST_WALK), false).result()
}

#[inline(always)]
fn guard_path(operation: Operation, need: u32, path: u64) -> i32 {
    guard_place(operation, need, || Path::<true>(path).place())
}

program! {
    lsm lsm_inode_setattr(arguments) {
        let (attributes, Dentry(dentry)) = Attributes::and_dentry(arguments);
        let valid = attributes.valid();
        if valid & change::ALREADY_JUDGED != 0 {
            return ALLOW;
        }
        guard_dentry(dentry, || match valid {
            _ if valid & change::SIZE != 0 => (Operation::Truncate, WRITE),
            _ if valid & (change::UID | change::GID) != 0 => (Operation::Chown, OWN),
            _ if valid & change::MODE != 0 => (Operation::Chmod, OWN),
            _ if valid & change::CHOSEN_TIMES != 0 => (Operation::Utimes, OWN),
            _ => (Operation::Utimes, WRITE),
        })
    }
}

/// Only `user.*` attributes follow a file's read and write permissions.
#[inline(always)]
fn is_user_attribute(name: u64) -> bool {
    probe::<u32>(number(name)) == u32::from_ne_bytes(*b"user")
}

#[inline(always)]
fn guard_attribute(operation: Operation, arguments: Arguments) -> i32 {
    guard_dentry(arguments.get::<1>(), || {
        (operation, if is_user_attribute(arguments.get::<2>()) { WRITE } else { OWN })
    })
}

program! {
    lsm lsm_inode_setxattr(arguments) {
        if has_backstop() && held::any_file() && Task::current().in_io_uring() {
            find_requested_file(number(arguments.get::<1>()));
        }
        guard_attribute(Operation::Setxattr, arguments)
    }
}

global! {
    /// Where no hint has named the file of an io_uring request, looks for a descriptor that it may
    /// be.
    fn find_requested_file(; dentry: u64) -> u32 {
        if let Some(walker) = Walker::existing() {
            walker.attempt =
                Attempt::keeping(Place { dentry: Dentry(dentry), mount: Mount(0) }, via::LAST_WALK);
            if backstop::is_due(Task::current()) || find_trail(walker) != NO_TRAIL {
                return 0;
            }
        }
        match any_marked_file(dentry) {
            0 => 0,
            file => note_requested_file(file),
        }
    }
}

program! {
    lsm lsm_inode_removexattr(arguments) {
        guard_attribute(Operation::Removexattr, arguments)
    }
}

program! {
    lsm lsm_inode_set_acl(arguments) {
        guard_dentry(arguments.get::<1>(), || (Operation::Setxattr, OWN))
    }
}

program! {
    lsm lsm_inode_remove_acl(arguments) {
        guard_dentry(arguments.get::<1>(), || (Operation::Removexattr, OWN))
    }
}

program! {
    /// Other attributes are metadata, which `ls` reads as it does a file's size.
    lsm lsm_inode_getxattr(arguments) {
        if !is_user_attribute(arguments.get::<1>()) {
            return ALLOW;
        }
        guard_dentry(arguments.get::<0>(), || (Operation::Getxattr, READ))
    }
}

#[inline(always)]
fn guard_ioctl(arguments: Arguments) -> i32 {
    if !sets_flags(arguments.get::<1>()) {
        return ALLOW;
    }
    guard_dentry(File::<true>(arguments.get::<0>()).distrusted().dentry().0, || {
        (Operation::Chattr, OWN)
    })
}

program! {
    lsm lsm_file_ioctl(arguments) {
        guard_ioctl(arguments)
    }
}

program! {
    lsm lsm_file_ioctl_compat(arguments) {
        guard_ioctl(arguments)
    }
}

program! {
    /// `file_setattr` does the same with no ioctl. An ioctl comes here too, and has been judged.
    lsm lsm_inode_file_setattr(arguments) {
        const FILE_SETATTR: u64 = 469;
        if Task::current().registers().call() != FILE_SETATTR {
            return ALLOW;
        }
        guard_dentry(arguments.get::<0>(), || (Operation::Chattr, OWN))
    }
}

/// `recall` finds the source of a bind mount, if that has suspects.
#[inline(always)]
fn guard_source(recall: impl FnOnce() -> u32) -> i32 {
    if !held::may_concern(Task::current().distrusted()) || recall() == 0 {
        return ALLOW;
    }
    match Walker::existing().map(examine::<true>) {
        None | Some(0) => ALLOW,
        Some(_) => Outcome(scratch::close(0)).result(),
    }
}

program! {
    lsm lsm_sb_mount(arguments) {
        let result = guard_path(Operation::Mount, OWN, arguments.get::<1>());
        if result != ALLOW || !Task::current().mounts_a_path() {
            return result;
        }
        guard_source(|| sources::recall_source(number(arguments.get::<0>())))
    }
}

/// A mount is moved from the first path to the second. Later kernels walk them in the other order.
#[inline(always)]
fn guard_move(from: u64, to: u64) -> i32 {
    let attempt =
        |path: u64, via| Attempt::new(Operation::Mount, OWN, Path::<true>(path).place(), via);
    guard_both(|| attempt(from, via::FIRST_WALK), || attempt(to, via::LAST_WALK))
}

program! {
    lsm lsm_move_mount(arguments) {
        let result = guard_move(arguments.get::<0>(), arguments.get::<1>());
        if result != ALLOW {
            return result;
        }
        let root = Path::<true>(arguments.get::<0>()).untyped().dentry();
        let result = guard_source(|| sources::recall_cloned(root.0));
        if result == ALLOW {
            sources::forget_cloned(root);
        }
        result
    }
}

program! {
    lsm lsm_sb_pivotroot(arguments) {
        guard_move(arguments.get::<1>(), arguments.get::<0>())
    }
}

program! {
    lsm lsm_sb_umount(arguments) {
        let mount = Mount::<true>(arguments.get::<0>()).untyped();
        guard_place(Operation::Umount, OWN, || Place { dentry: mount.root(), mount })
    }
}

program! {
    lsm lsm_path_chroot(arguments) {
        guard_path(Operation::Chroot, OWN, arguments.get::<0>())
    }
}

program! {
    lsm lsm_path_notify(arguments) {
        guard_path(Operation::Watch, READ, arguments.get::<0>())
    }
}

#[inline(always)]
fn guard_socket(peer: Sock<true>) -> i32 {
    if !held::may_have_state(Task::current().distrusted()) && !backstop::is_due(Task::current()) {
        return ALLOW;
    }
    let Some(place) = peer.place() else { return ALLOW };
    guard_place(Operation::Connect, WRITE, || place)
}

program! {
    lsm lsm_unix_stream_connect(arguments) {
        guard_socket(Sock(arguments.get::<1>()))
    }
}

program! {
    lsm lsm_unix_may_send(arguments) {
        guard_socket(Socket::<true>(arguments.get::<1>()).inner())
    }
}
