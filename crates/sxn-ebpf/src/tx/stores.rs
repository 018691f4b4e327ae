//! Keeps cleaners and other outsiders from changing what an open transaction has written.

use sxn_common::limits::TX_DEPTH;
use sxn_common::tx::{STORES, aspect};

use super::table::{for_slots, held, real_key};
use super::{EPERM, PASS};
use crate::kernel::fs::Dentry;
use crate::kernel::program::repeat;
use crate::kernel::task::Task;

global! {
    /// The store in which a real dentry lies, or zero.
    fn store_of(; dentry: u64) -> u64 {
        // The store itself, and its upper half.
        const OWN_LEVELS: usize = 2;
        let mut below = Dentry::<false>(dentry);
        let mut store = 0;
        repeat((TX_DEPTH + OWN_LEVELS + 1) as u32, |_| {
            let parent = below.parent();
            if parent == below {
                return false;
            }
            if parent.name().is(STORES.as_bytes()) {
                store = below.0;
            }
            below = parent;
            true
        });
        store
    }
}

global! {
    /// Comes before a change to a real dentry.
    pub fn protect(; dentry: u64) -> u32 {
        let task = Task::current_untyped();
        // overlayfs works there with credentials of its own.
        if task.acts_for_another() || task.own().is_keepers() {
            return PASS;
        }
        let store = store_of(dentry);
        if store == 0 {
            return PASS;
        }
        let key = real_key(store);
        let mut error = PASS;
        for_slots(|index| {
            if held(index, key).is_some_and(|held| held.aspects & aspect::STORE != 0) {
                error = EPERM;
            }
            error == PASS
        });
        error
    }
}
