//! Notes where a view can show something else than the real filesystem would. The keeper then
//! makes up for that, or refuses the commit.

use sxn_common::tx::aspect;
use sxn_common::tx::note::Kind;

use super::notes::{self, Subject};
use super::read_set::add;
use super::table::{real_key, slot};
use super::{PASS, fence};
use crate::kernel::clock::now;
use crate::kernel::fs::{File, Inode};
use crate::kernel::memory::{load, probe};
use crate::kernel::task::Task;

/// So many notes about extended attributes fit into a keeper's ring, whatever their paths.
const UNANSWERED: u64 = 48;

global! {
    /// `chattr` is about to be used on an inode of the view.
    pub fn set_flags(; index: u32, inode: u64) -> u32 {
        let inode = Inode::<false>(inode);
        let lower = inode.lower();
        if lower.is_null() {
            return PASS;
        }
        let key = real_key(lower.0);
        let is_first = add(index, key, aspect::FLAGGED, 0) & aspect::FLAGGED == 0;
        if is_first && !inode.upper().is_null() {
            add(index, key, aspect::FLAGGED_COPY, 0);
        }
        PASS
    }
}

global! {
    /// A file of the view is about to be mapped, shared and for reading. overlayfs maps the file
    /// that it opened with it, even if there is a copy by now.
    pub fn map_shared(; index: u32, file: u64) -> u32 {
        let file = File::<false>(file);
        let lower = file.inode().lower();
        if lower.is_null() {
            return PASS;
        }
        if file.inode().upper().is_null() {
            add(index, real_key(lower.0), aspect::MAPPED, 0);
            return PASS;
        }
        // Its private data is that file, or since Linux 6.13 starts with a pointer to it.
        let is_real = |opened| File::<false>(opened).inode() == lower.inode();
        if is_real(file.private()) || is_real(probe(file.private())) {
            add(index, real_key(lower.0), aspect::STALE_MAPPING, 0);
        }
        PASS
    }
}

global! {
    /// Extended attributes of an inode of the view are about to be read. overlayfs hides those
    /// that are named like its own, and which only root could have seen.
    pub fn read_xattrs(; index: u32, inode: u64) -> u32 {
        let lower = Inode::<false>(inode).lower();
        let Some(slot) = slot(index) else { return PASS };
        if lower.is_null() || Task::current_untyped().own().effective_uid() != 0 {
            return PASS;
        }
        if load(&slot.asked) > load(&slot.answered) + UNANSWERED && now() < slot.asked_until {
            return fence::wait();
        }
        if add(index, real_key(lower.0), aspect::XATTRS, 0) & aspect::XATTRS == 0 {
            notes::ask(slot);
            notes::send(&mut Subject::new(Kind::Xattrs, lower.0, 0), index);
        }
        PASS
    }
}
