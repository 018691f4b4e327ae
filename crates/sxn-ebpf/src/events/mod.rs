//! Accounts for every hit: it becomes a record, a repeat of one, or a counted loss.

pub mod process;

use sxn_common::NO_USER;
use sxn_common::budget::{self, Budget};
use sxn_common::control::{Counter, Word};
use sxn_common::hash::mix;
use sxn_common::limits::{BUDGETS, RING_BYTES, TALLIES, TEXT_BYTES};
use sxn_common::record::{Header, PARTS, Part, Tally, TallyKey, VERSION};

use crate::kernel::maps::{Hash, RingBuffer, TaskStorage};
use crate::kernel::memory::{assign, at_most, copy, copy_from_user, fetch_add};
use crate::kernel::task::Task;
use crate::kernel::text::Bytes;
use crate::{control, policy};

map! {
    static EVENTS_V1: RingBuffer<RING_BYTES>;
}

map! {
    static TALLIES_V1: Hash<TallyKey, Tally, TALLIES>;
}

map! {
    /// By the accounts of culprit and victim, so nobody spends a budget by acting as a victim.
    static BUDGETS_V1: Hash<u64, Budget, BUDGETS>;
}

map! {
    static DRAFTS: TaskStorage<Draft>;
}

/// A hit to report. Its texts stay where they are until a record needs them.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Hit {
    pub header: Header,
    /// The same for hits that differ only in their time and process.
    pub identity: u64,
    pub texts: [Bytes; PARTS - 1],
}

#[repr(C)]
struct Draft {
    header: Header,
    texts: [u8; PARTS * TEXT_BYTES],
}

global! {
    pub fn report(hit: &mut Hit;) -> u32 {
        control::count(Counter::Hits);
        let now = hit.header.time;
        let epoch = control::word(Word::Epoch) as u32;
        let culprit = account(hit.header.culprit);
        let budget = budget(u64::from(culprit) << 32 | u64::from(account(hit.header.euid)));
        if let Some(budget) = budget {
            let process = if budget.is_tight(now) { 0 } else { hit.header.pid };
            let repeats = TallyKey { epoch, lost: 0, subject: mix(hit.identity, process.into()) };
            if add_to(repeats, now) {
                control::count(Counter::Folded);
                return 0;
            }
            if budget.spend(now, EVENTS_V1.state()) && send(hit) != 0 {
                TALLIES_V1
                    .add(repeats, &Tally { sequence: hit.header.sequence, count: 0, time: now });
                return 0;
            }
        }
        lose(epoch, culprit, now)
    }
}

global! {
    fn account(; uid: u32) -> u32 {
        budget::account(uid, !policy::is_known(uid))
    }
}

#[inline(always)]
fn budget(accounts: u64) -> Option<&'static mut Budget> {
    BUDGETS_V1.get_cold(accounts).or_else(|| {
        BUDGETS_V1.add(accounts, &Budget::default());
        // The daemon makes the shared budget ahead.
        BUDGETS_V1.get_cold(accounts).or_else(|| BUDGETS_V1.get_cold(u64::MAX))
    })
}

#[inline(always)]
fn add_to(key: TallyKey, now: u64) -> bool {
    TALLIES_V1.get_cold(key).is_some_and(|tally| {
        fetch_add(&mut tally.count, 1);
        tally.time = now;
        true
    })
}

global! {
    fn lose(; epoch: u32, account: u32, now: u64) -> u32 {
        control::count(Counter::Lost);
        let key = TallyKey::losses(epoch, account);
        TALLIES_V1.add(key, &Tally::default());
        u32::from(add_to(key, now) || add_to(TallyKey::losses(epoch, NO_USER), now))
    }
}

global! {
    fn send(hit: &mut Hit;) -> u32 {
        let task = Task::current();
        let Some(draft) = DRAFTS.make(task) else { return 0 };
        hit.header.version = VERSION;
        hit.header.sequence = control::next_sequence();
        hit.header.cut = 0;
        assign(&mut draft.header, &hit.header);
        let mut used = 0;
        for (part, text) in hit.texts.iter().enumerate() {
            copy(draft.room(used, text.length), text.address);
            draft.header.lengths[part] = text.length;
            draft.header.cut |= text.cut << part;
            used += text.length;
        }
        let memory = task.untyped().memory();
        let part = Part::Arguments as usize;
        let start = memory.arguments_start();
        let whole = memory.arguments_end().wrapping_sub(start);
        let length = whole.min(TEXT_BYTES as u64) as u32;
        let length = if copy_from_user(draft.room(used, length), start) { length } else { 0 };
        draft.header.lengths[part] = length;
        draft.header.cut |= u32::from(whole > length.into()) << part;
        u32::from(EVENTS_V1.send(draft, size_of::<Header>() as u32 + used + length))
    }
}

impl Draft {
    #[inline(always)]
    fn room(&mut self, used: u32, length: u32) -> &mut [u8] {
        let start = at_most(used, (PARTS - 1) * TEXT_BYTES);
        &mut self.texts[start..][..at_most(length, TEXT_BYTES)]
    }
}
