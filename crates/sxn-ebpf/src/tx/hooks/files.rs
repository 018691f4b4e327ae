//! Files' data, attributes and locks.

use sxn_common::tx::aspect;

use super::effects;
use crate::kernel::fs::{
    Attributes, DIRECTORY, Dentry, FIFO, FILE_TYPE, File, Inode, LINK, MAP_SHARED, Path, REGULAR,
    SOCKET, change, may, sets_flags,
};
use crate::kernel::memory::has_prefix;
use crate::kernel::program::Arguments;
use crate::tx::table::{Side, object_key, slot};
use crate::tx::{PASS, fence, members, mirages, or_else, outside, read_set, stores};

#[inline(always)]
fn read_outside(inode: Inode<true>) -> u32 {
    fence::read(|| object_key(inode), fence::OUTSIDER)
}

failing! {
    /// A directory's size and times are not held, or no two transactions could work in one
    /// directory.
    lsm_inode_getattr(arguments) {
        let Some(inode) = Path::<true>(arguments.get::<0>()).distrusted().dentry().positive() else { return PASS };
        let note_read = |index| match inode.mode() & FILE_TYPE {
            REGULAR | LINK => read_set::content(index, inode.untyped().0, 0),
            _ => PASS,
        };
        let look_outside = || {
            if inode.mode() & FILE_TYPE == REGULAR {
                outside::see(object_key(inode));
            }
            read_outside(inode)
        };
        Side::of(inode).judge(note_read, look_outside)
    }
}

failing! {
    lsm_inode_copy_up(arguments) {
        let Some(inode) = Dentry::<true>(arguments.get::<0>()).distrusted().positive() else { return PASS };
        let note_read = |index| match inode.mode() & FILE_TYPE {
            DIRECTORY => PASS,
            _ => read_set::content(index, inode.untyped().0, aspect::OPENED | aspect::COPIED),
        };
        Side::of(inode).judge(note_read, || PASS)
    }
}

failing! {
    lsm_file_open(arguments) {
        let file = File::<true>(arguments.get::<0>()).distrusted();
        let inode = file.inode();
        let note_read = |index| match inode.mode() & FILE_TYPE {
            REGULAR => read_set::content(index, inode.untyped().0, aspect::OPENED),
            _ => PASS,
        };
        let announce = || {
            if file.was_created() {
                return PASS;
            }
            if !file.is_for_writing() {
                return outside::see(object_key(inode));
            }
            match stores::protect(file.dentry().untyped().0) {
                PASS => outside::object(inode, aspect::COPIED, file.dentry(), || PASS),
                error => error,
            }
        };
        or_else(Side::of(inode).judge(note_read, announce), || effects::opens(file))
    }
}

failing! {
    /// Every read, write and listing comes here.
    lsm_file_permission(arguments) {
        let file = File::<true>(arguments.get::<0>()).distrusted();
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
        let file = File::<true>(arguments.get::<0>()).distrusted();
        if file.is_null() {
            return PASS;
        }
        let is_shared = arguments.get::<3>() & MAP_SHARED != 0;
        let can_write = is_shared && file.is_for_writing();
        let note = |index| {
            if let Some(slot) = slot(index) && can_write {
                slot.has_mapped = 1;
            } else if is_shared {
                mirages::map_shared(index, file.untyped().0);
            }
            PASS
        };
        Side::of(file.inode()).judge(note, || if can_write { write_outside(file) } else { PASS })
    }
}

failing! {
    lsm_file_lock(arguments) {
        let file = File::<true>(arguments.get::<0>()).distrusted();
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
    let Some(inode) = dentry.distrusted().positive() else { return PASS };
    Side::of(inode).judge(
        |_| PASS,
        #[inline(always)]
        || set_outside(inode, dentry, aspects),
    )
}

#[inline(always)]
fn set_outside(inode: Inode<true>, dentry: Dentry<true>, aspects: u64) -> u32 {
    match stores::protect(dentry.untyped().0) {
        PASS => outside::object(inode, aspects, dentry, effects::changes),
        error => error,
    }
}

#[inline(always)]
fn set_flags(dentry: Dentry<true>) -> u32 {
    let Some(inode) = dentry.distrusted().positive() else { return PASS };
    Side::of(inode).judge(
        |index| mirages::set_flags(index, inode.untyped().0),
        #[inline(always)]
        || set_outside(inode, dentry, aspect::RIGHTS),
    )
}

failing! {
    lsm_inode_setattr(arguments) {
        let (attributes, dentry) = Attributes::and_dentry(arguments);
        let (valid, Some(inode)) = (attributes.valid(), dentry.distrusted().positive()) else { return PASS };
        let differs = |what, new: u32, old: u32| u32::from(valid & what != 0) * (new ^ old);
        let rights = differs(change::MODE, attributes.mode().into(), inode.mode())
            | differs(change::UID, attributes.uid(), inode.uid())
            | differs(change::GID, attributes.gid(), inode.gid());
        // dpkg opens its lock so, even where it then finds that taken.
        let empties_nothing = valid & change::OPEN != 0 && inode.size() == 0;
        let content = valid & (change::SIZE | change::TIMES) != 0
            && inode.mode() & FILE_TYPE != DIRECTORY
            && !empties_nothing;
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
    set_flags(File::<true>(arguments.get::<0>()).distrusted().dentry())
}

failing! { lsm_file_ioctl(arguments) { ioctl(arguments) } }
failing! { lsm_file_ioctl_compat(arguments) { ioctl(arguments) } }

failing! { lsm_inode_file_setattr(arguments) { set_flags(Dentry(arguments.get::<0>())) } }

#[inline(always)]
fn read_xattrs(dentry: Dentry<true>, may_be_hidden: impl FnOnce() -> bool) -> u32 {
    let Some(inode) = dentry.distrusted().positive() else { return PASS };
    match Side::of(inode) {
        Side::View(index) if may_be_hidden() => mirages::read_xattrs(index, inode.untyped().0),
        _ => PASS,
    }
}

failing! { lsm_inode_listxattr(arguments) { read_xattrs(Dentry(arguments.get::<0>()), || true) } }

failing! {
    lsm_inode_getxattr(arguments) {
        let name = arguments.get::<1>();
        let is_hidden = || has_prefix(name, b"trusted.") && has_prefix(name + 8, b"overlay.");
        read_xattrs(Dentry(arguments.get::<0>()), is_hidden)
    }
}
