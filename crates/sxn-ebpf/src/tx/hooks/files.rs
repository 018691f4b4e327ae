//! Files' data, attributes and locks.

use sxn_common::tx::aspect;

use super::effects;
use crate::kernel::fs::{
    Attributes, DIRECTORY, Dentry, FIFO, FILE_TYPE, File, Inode, LINK, MAP_SHARED, Path, REGULAR,
    SOCKET, change, may, sets_flags,
};
use crate::kernel::program::Arguments;
use crate::tx::table::{Side, object_key, slot};
use crate::tx::{PASS, fence, members, or_else, outside, read_set};

#[inline(always)]
fn read_outside(inode: Inode<true>) -> u32 {
    fence::read(|| object_key(inode), fence::OUTSIDER)
}

failing! {
    /// A directory's size and times are not held, or no two transactions could work in one
    /// directory.
    lsm_inode_getattr(arguments) {
        let Some(inode) = Path::<true>(arguments.get::<0>()).dentry().positive() else { return PASS };
        let note_read = |index| match inode.mode() & FILE_TYPE {
            REGULAR | LINK => read_set::content(index, inode.untyped().0, 0),
            _ => PASS,
        };
        Side::of(inode).judge(note_read, || read_outside(inode))
    }
}

failing! {
    lsm_inode_copy_up(arguments) {
        let Some(inode) = Dentry::<true>(arguments.get::<0>()).positive() else { return PASS };
        let note_read = |index| match inode.mode() & FILE_TYPE {
            DIRECTORY => PASS,
            _ => read_set::content(index, inode.untyped().0, aspect::OPENED | aspect::COPIED),
        };
        Side::of(inode).judge(note_read, || PASS)
    }
}

failing! {
    lsm_file_open(arguments) {
        let file = File::<true>(arguments.get::<0>());
        let inode = file.inode();
        let note_read = |index| match inode.mode() & FILE_TYPE {
            REGULAR => read_set::content(index, inode.untyped().0, aspect::OPENED),
            _ => PASS,
        };
        let is_write = || file.is_for_writing() && !file.was_created();
        let announce = || if is_write() { outside::object(inode, aspect::COPIED, file.dentry(), || PASS) } else { PASS };
        or_else(Side::of(inode).judge(note_read, announce), || effects::opens(file))
    }
}

failing! {
    /// Every read, write and listing comes here.
    lsm_file_permission(arguments) {
        let file = File::<true>(arguments.get::<0>());
        let writes = arguments.get::<1>() & may::WRITE != 0;
        let inode = file.inode();
        let kind = inode.mode() & FILE_TYPE;
        if matches!(kind, FIFO | SOCKET) && !writes {
            members::reads(inode.untyped());
        }
        if !matches!(kind, REGULAR | DIRECTORY) {
            return PASS;
        }
        let note_read = |index| if kind == DIRECTORY { read_set::content(index, inode.untyped().0, 0) } else { PASS };
        Side::of(inode).judge(note_read, || if writes { write_outside(file) } else { read_outside(inode) })
    }
}

#[inline(always)]
fn write_outside(file: File<true>) -> u32 {
    outside::object(file.inode(), aspect::CONTENT, file.dentry(), || effects::writes(file))
}

failing! {
    /// No hook sees a store, so a mapping that allows one counts as one.
    lsm_mmap_file(arguments) {
        let file = File::<true>(arguments.get::<0>());
        if file.is_null() {
            return PASS;
        }
        let can_write = arguments.get::<3>() & MAP_SHARED != 0 && file.is_for_writing();
        let note = |index| {
            if let Some(slot) = slot(index) && can_write {
                slot.has_mapped = 1;
            }
            PASS
        };
        Side::of(file.inode()).judge(note, || if can_write { write_outside(file) } else { PASS })
    }
}

failing! {
    lsm_file_lock(arguments) {
        let file = File::<true>(arguments.get::<0>());
        let inode = file.inode();
        let aspects = match arguments.get::<1>() as u32 {
            0 => aspect::SHARED_LOCK,
            1 => aspect::EXCLUSIVE_LOCK,
            _ => return PASS,
        };
        let note_read = |index| read_set::lock(index, inode.untyped().0, aspects);
        Side::of(inode).judge(note_read, || outside::object(inode, aspect::LOCKS, file.dentry(), || PASS))
    }
}

/// The view holds a file's rights from the time that it looked it up.
#[inline(always)]
fn set(dentry: Dentry<true>, aspects: u64) -> u32 {
    let Some(inode) = dentry.positive() else { return PASS };
    Side::of(inode).judge(|_| PASS, || outside::object(inode, aspects, dentry, effects::changes))
}

failing! {
    lsm_inode_setattr(arguments) {
        let (attributes, dentry) = Attributes::and_dentry(arguments);
        let (valid, Some(inode)) = (attributes.valid(), dentry.positive()) else { return PASS };
        let differs = |what, new: u32, old: u32| u32::from(valid & what != 0) * (new ^ old);
        let rights = differs(change::MODE, attributes.mode().into(), inode.mode())
            | differs(change::UID, attributes.uid(), inode.uid())
            | differs(change::GID, attributes.gid(), inode.gid());
        let content = valid & (change::SIZE | change::TIMES) != 0 && inode.mode() & FILE_TYPE != DIRECTORY;
        set(dentry, (u64::from(rights != 0) * aspect::RIGHTS) | (u64::from(content) * aspect::CONTENT))
    }
}

#[inline(always)]
fn set_rights(arguments: Arguments) -> u32 {
    set(Dentry(arguments.get::<1>()), aspect::RIGHTS)
}

failing! { lsm_inode_setxattr(arguments) { set_rights(arguments) } }
failing! { lsm_inode_removexattr(arguments) { set_rights(arguments) } }
failing! { lsm_inode_set_acl(arguments) { set_rights(arguments) } }
failing! { lsm_inode_remove_acl(arguments) { set_rights(arguments) } }

#[inline(always)]
fn ioctl(arguments: Arguments) -> u32 {
    if !sets_flags(arguments.get::<1>()) {
        return PASS;
    }
    set(File::<true>(arguments.get::<0>()).dentry(), aspect::RIGHTS)
}

failing! { lsm_file_ioctl(arguments) { ioctl(arguments) } }
failing! { lsm_file_ioctl_compat(arguments) { ioctl(arguments) } }

failing! { lsm_inode_file_setattr(arguments) { set(Dentry(arguments.get::<0>()), aspect::RIGHTS) } }
