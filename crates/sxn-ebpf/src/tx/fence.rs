//! Makes readers wait while a commit changes what they are about to see.

use sxn_common::tx::keys;

use super::PASS;
use super::table::{KEYS, slot, table};
use crate::kernel::clock::now;
use crate::kernel::memory::load;
use crate::kernel::signals::{RESTART, prepare_restart};
use crate::kernel::task::Task;

/// In place of a slot.
pub const OUTSIDER: u32 = u32::MAX;

#[inline(always)]
pub fn is_up() -> bool {
    table().is_some_and(|table| load(&table.members_until) != 0)
}

global! {
    /// Whether the fence holds a real file back from the transaction in a slot, or from an
    /// outsider.
    pub fn holds_back(; key: u64, index: u32) -> u32 {
        let (Some(table), Some(slot)) = (table(), slot(index)) else { return 0 };
        let (until, is_own) = match index {
            OUTSIDER => (load(&table.readers_until), false),
            _ => (load(&table.members_until), slot.id == table.fenced_for),
        };
        let is_fenced = !is_own && KEYS.get(keys::fenced(key, table.fenced_for)).is_some();
        u32::from(
            is_fenced
                && now() < until
                && u64::from(Task::current_untyped().pid()) != table.committer,
        )
    }
}

global! {
    /// Has the call made again, if it can be.
    pub fn wait(;) -> u32 {
        if !Task::current().in_io_uring() && prepare_restart() { RESTART } else { PASS }
    }
}

#[inline(always)]
pub fn read(key: impl FnOnce() -> u64, index: u32) -> u32 {
    if is_up() && holds_back(key(), index) != 0 { wait() } else { PASS }
}
