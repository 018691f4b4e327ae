//! Judges a change to a real file or name against every open transaction.

use sxn_common::limits::{RECENT_CHANGES, TRANSACTIONS};
use sxn_common::tx::note::Kind;
use sxn_common::tx::state::{Verdict, Writer};
use sxn_common::tx::{aspect, keys};

use super::notes::{self, Subject};
use super::table::{KEYS, find, name_key, object_key, slot, state, table};
use super::{EBUSY, EINTR, PASS, fence, members, or_else};
use crate::kernel::fs::{Dentry, Inode};
use crate::kernel::memory::{at_most, compare_and_swap, exchange};
use crate::kernel::program::repeat;
use crate::kernel::task::{Task, now, ticks};

global! {
    /// `held` is what the transaction holds of the thing whose `aspects` are about to change.
    fn meet(; index: u32, held: u64, aspects: u64, dentry: u64) -> u32 {
        let (task, now, Some(slot)) = (Task::current_untyped(), now(), slot(index)) else {
            return PASS;
        };
        let old = state(slot);
        let is_member = members::current() == Some(index);
        // A lock, or an open for writing, changes nothing yet. But what follows it would wait with
        // a lock in the transaction's way, or on a file that the commit replaces.
        if aspects == aspect::LOCKS || aspects == aspect::COPIED {
            let pid = u64::from(task.pid());
            let (verdict, next) = old.meet(Writer::Patient, now, slot.patience);
            if verdict != Verdict::Wait || is_member || find(|slot| slot.keeper == pid).is_some() {
                return PASS;
            }
            compare_and_swap(&mut slot.state, old.0, next.0);
            return fence::wait();
        }
        // Its own output, in a file that it has only read.
        if is_member && held & aspect::COPIED == 0 && aspects == aspect::CONTENT {
            return PASS;
        }
        let writer = match () {
            () if is_member || task.is_unstoppable() => Writer::Unstoppable,
            () if Task::current().in_io_uring() => Writer::Interruptible,
            () => Writer::Patient,
        };
        let (verdict, next) = old.meet(writer, now, slot.patience);
        if verdict == Verdict::Doom {
            notes::send(&mut Subject::new(Kind::Changed, dentry, 0), index);
        }
        if next != old
            && !compare_and_swap(&mut slot.state, old.0, next.0)
            && !state(slot).has_lost()
        {
            // It has just been prepared, or got its deadline.
            if writer == Writer::Patient {
                return fence::wait();
            }
            slot.was_breached = 1;
        }
        match verdict {
            Verdict::Wait => fence::wait(),
            Verdict::Interrupt => EINTR,
            // Root takes an ordinary user's steps by their names, so no user may change those
            // meanwhile.
            Verdict::Breach
                if aspects == aspect::NAME && slot.uid != 0 && task.own().effective_uid() != 0 =>
            {
                EBUSY
            }
            Verdict::Breach => {
                slot.was_breached = 1;
                PASS
            }
            Verdict::Pass | Verdict::Doom => PASS,
        }
    }
}

global! {
    /// `dentry` names the change in a conflict.
    pub fn change(; key: u64, aspects: u64, dentry: u64) -> u32 {
        let Some(table) = table() else { return PASS };
        if table.committer != 0 && table.committer == u64::from(Task::current_untyped().pid()) {
            return PASS;
        }
        // Before the look at what is held, as a transaction holds before it looks here.
        exchange(
            &mut table.recent[at_most(keys::bucket(key), RECENT_CHANGES - 1)],
            keys::stamp(key, ticks()),
        );
        let mut error = PASS;
        repeat(at_most(table.top as u32, TRANSACTIONS) as u32, |index| {
            let held = slot(index)
                .filter(|slot| slot.id != 0)
                .and_then(|slot| KEYS.get(keys::held(key, slot.id)));
            if let Some(held) = held.map(|held| held.aspects).filter(|held| held & aspects != 0) {
                error = meet(index, held, aspects, dentry);
            }
            error == PASS
        });
        error
    }
}

/// `effect` judges it if a member is doing this itself.
#[inline(always)]
pub fn object(
    inode: Inode<true>,
    aspects: u64,
    dentry: Dentry<true>,
    effect: impl FnOnce() -> u32,
) -> u32 {
    let key = object_key(inode);
    let dentry = dentry.untyped().0;
    match members::screen(effect) {
        Some(PASS) => change(key, aspects, dentry),
        error => error.unwrap_or(PASS),
    }
}

/// The same when a name comes, goes, or leads elsewhere.
#[inline(always)]
pub fn name(directory: Inode<true>, dentry: Dentry<true>, effect: impl FnOnce() -> u32) -> u32 {
    let directory = object_key(directory);
    let dentry = dentry.untyped().0;
    let error = members::screen(effect);
    if error != Some(PASS) {
        return error.unwrap_or(PASS);
    }
    let name = Dentry::<false>(dentry).name();
    match name_key(directory, name.address, name.length) {
        0 => PASS,
        name => or_else(change(name, aspect::NAME, dentry), || {
            change(directory, aspect::CONTENT, dentry)
        }),
    }
}
