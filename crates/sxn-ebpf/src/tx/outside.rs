//! Judges a change to a real file or name against every open transaction.

use sxn_common::limits::RECENT_CHANGES;
use sxn_common::tx::note::Kind;
use sxn_common::tx::state::{Phase, Verdict, Writer};
use sxn_common::tx::{aspect, keys};

use super::notes::{self, Subject};
use super::table::{find, for_slots, held, name_key, object_key, slot, state, table};
use super::{EBUSY, EINTR, PASS, fence, members, or_else, stores};
use crate::kernel::clock::{now, ticks};
use crate::kernel::fs::{Dentry, Inode};
use crate::kernel::memory::{at_most, compare_and_swap, exchange, fetch_or};
use crate::kernel::task::Task;

/// Tells the keeper of a change to `key`. Of those that last, one for each key is enough.
#[inline(always)]
fn report_change(index: u32, key: u64, aspects: u64, dentry: u64, kind: u32) {
    let Some(held) = held(index, key) else { return };
    let mut subject = Subject { found: key, ..Subject::new(Kind::Changed, dentry, aspects as u32) };
    if kind == Kind::Changed as u32 {
        if fetch_or(&mut held.aspects, aspect::CHANGED) & aspect::CHANGED != 0 {
            return;
        }
    } else {
        fetch_or(&mut held.aspects, aspect::STIRRED);
        subject.kind = match kind {
            _ if kind == Kind::Came as u32 => Kind::Came,
            _ if kind == Kind::Went as u32 => Kind::Went,
            _ => Kind::Overwritten,
        };
    }
    notes::send(&mut subject, index);
}

global! {
    /// A lock, or an open for writing, changes nothing yet. But what follows it would wait with a
    /// lock in the transaction's way, or on a file that the commit replaces.
    fn meet_early(; index: u32) -> u32 {
        let Some(slot) = slot(index) else { return PASS };
        let old = state(slot);
        let pid = u64::from(Task::current_untyped().pid());
        let (verdict, next) = old.meet(Writer::Patient, now(), slot.patience);
        let is_member = members::current() == Some(index);
        if verdict != Verdict::Wait || is_member || find(|slot| slot.keeper == pid).is_some() {
            return PASS;
        }
        compare_and_swap(&mut slot.state, old.0, next.0);
        fence::wait()
    }
}

global! {
    /// The `aspects` of `key` are about to change, and the transaction in a slot holds them.
    fn meet(; index: u32, key: u64, aspects: u64, dentry: u64, kind: u32) -> u32 {
        let task = Task::current_untyped();
        let now = now();
        let Some(slot) = slot(index) else { return PASS };
        let Some(held) = held(index, key) else { return PASS };
        let old = state(slot);
        let is_member = members::current() == Some(index);
        // Its own output, in a file that it has only read.
        if is_member && held.aspects & aspect::COPIED == 0 && aspects == aspect::CONTENT {
            return PASS;
        }
        let writer = match () {
            () if is_member || task.is_unstoppable() => Writer::Unstoppable,
            () if Task::current().in_io_uring() => Writer::Interruptible,
            () => Writer::Patient,
        };
        let (mut verdict, mut next) = old.meet(writer, now, slot.patience);
        // One that has lost may still commit a part, for which its keeper must know every change.
        if verdict == Verdict::Doom || old.is(Phase::Doomed) {
            // A name that the transaction has not met can go again.
            let may_go = kind != Kind::Changed as u32 && held.found == 0 && !old.is(Phase::Guarded);
            let kind = if may_go { kind } else { Kind::Changed as u32 };
            report_change(index, key, aspects, dentry, kind);
            if may_go {
                verdict = Verdict::Pass;
                next = old;
            }
        }
        if !compare_and_swap(&mut slot.state, old.0, next.0) && !state(slot).has_lost() {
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
    /// `dentry` names the change in a conflict, and `kind` is that of its note.
    fn change(; key: u64, aspects: u64, dentry: u64, kind: u32) -> u32 {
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
        for_slots(|index| {
            if held(index, key).is_some_and(|held| held.aspects & aspects != 0) {
                let is_early = aspects == aspect::LOCKS || aspects == aspect::COPIED;
                error = if is_early { meet_early(index) } else { meet(index, key, aspects, dentry, kind) };
            }
            error == PASS
        });
        error
    }
}

global! {
    /// This task is opening a real file, or reading its times. What it makes of the old content
    /// must not look newer than what a commit then brings.
    pub fn see(; key: u64) -> u32 {
        let task = Task::current_untyped();
        for_slots(|index| {
            if let Some(held) = held(index, key)
                && held.aspects & aspect::SEEN_OUTSIDE == 0
                && !task.acts_for_another()
                && !task.own().is_keepers()
            {
                fetch_or(&mut held.aspects, aspect::SEEN_OUTSIDE);
            }
            true
        });
        PASS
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
        Some(PASS) => change(key, aspects, dentry, Kind::Changed as u32),
        error => error.unwrap_or(PASS),
    }
}

/// The same for a name. `kind` is [`Kind::Went`] if it goes, and [`Kind::Came`] otherwise.
#[inline(always)]
pub fn name(
    directory: Inode<true>,
    dentry: Dentry<true>,
    kind: Kind,
    effect: impl FnOnce() -> u32,
) -> u32 {
    let directory = object_key(directory);
    let dentry = dentry.untyped().0;
    let error = members::screen(effect);
    if error != Some(PASS) {
        return error.unwrap_or(PASS);
    }
    let error = stores::protect(dentry);
    if error != PASS {
        return error;
    }
    let name = Dentry::<false>(dentry).name();
    let is_replaced = kind == Kind::Came && !Dentry::<false>(dentry).inode().is_null();
    let kind = if is_replaced { Kind::Overwritten } else { kind } as u32;
    match name_key(directory, name.address, name.length) {
        0 => PASS,
        name => or_else(change(name, aspect::NAME, dentry, kind), || {
            change(directory, aspect::CONTENT, dentry, kind)
        }),
    }
}
