//! Labels in a transaction. They go on the real files behind its overlays, which a commit renames
//! into place. Its keeper is never tainted, and has the label carried for each file that it
//! rewrites.

use sxn_common::layout::Field;
use sxn_common::secrets::PROBED;

use super::marks::{LABELS_V1, key};
use super::{naming, outflow, scratch};
use crate::kernel::fs::{FILE_TYPE, File, Inode, Mount, Place, REGULAR};
use crate::kernel::magic;
use crate::kernel::memory::has;
use crate::kernel::program::PASS;
use crate::kernel::task::Task;

pub const SENDFILE: u64 = 40;

#[inline(always)]
pub fn is_overlaid<const TYPED: bool>(inode: Inode<TYPED>) -> bool {
    has(Field::OverlayUpper) && inode.filesystem().magic() == magic::OVERLAYFS
}

/// The inode that has a file's label.
#[inline(always)]
pub fn real(inode: Inode, mount: Mount) -> Inode {
    if !is_overlaid(inode) || inode.mode() & FILE_TYPE != REGULAR || !mount.is_view() {
        return inode;
    }
    Some(inode.upper()).filter(|upper| !upper.is_null()).unwrap_or_else(|| inode.lower()).inode()
}

/// Where a file is for its process, if overlayfs has opened it behind one of a view's.
#[inline(always)]
pub fn place_in_view(file: File) -> Option<Place> {
    Some(file.visible_place()).filter(|place| has(Field::OverlayUpper) && place.mount.is_view())
}

global! {
    pub fn real_key(; file: u64) -> u64 {
        let file = File::<false>(file);
        key(real(file.inode(), file.mount()))
    }
}

/// Whether overlayfs is filling a file's copy, which is root's and has no name until it is whole.
#[inline(always)]
pub fn is_being_copied(inode: Inode) -> bool {
    let task = Task::current_untyped();
    has(Field::OverlayUpper) && inode.links() == 0 && task.acts_for_another()
}

global! {
    /// A file of an overlay is being opened. If it is a copy, it gets the label of its original.
    pub fn inherit(; file: u64) -> u32 {
        let file = File::<false>(file);
        let upper = file.inode().upper();
        let lower = file.inode().lower();
        if upper.is_null() || lower.is_null() {
            return PASS;
        }
        let Some(label) = LABELS_V1.get(key(lower.inode())) else { return PASS };
        scratch::with(|scratch| {
            scratch::take_up(scratch, file.dentry().0, file.mount().0, upper.inode().0);
            naming::claim(scratch, label.own);
            scratch.mark = label.derived;
            outflow::has_written(scratch);
            PASS
        })
    }
}

global! {
    /// A keeper reads the labelled file `key`. By a `sendfile` of nothing it asks for the label
    /// to go to the call's other file too, and learns that there is a label.
    pub fn carry(; key: u64) -> u32 {
        let task = Task::current();
        if task.registers().call() != SENDFILE || task.registers().r10() != 0 {
            return PASS;
        }
        let target = task.file(task.registers().di() as u32);
        let Some(label) = LABELS_V1.get(key) else { return PASS };
        if target.is_null() {
            return PASS;
        }
        scratch::with(|scratch| {
            scratch.take_up_file(target);
            naming::claim(scratch, label.own);
            scratch.mark = label.derived;
            outflow::has_written(scratch);
            PROBED
        })
    }
}
