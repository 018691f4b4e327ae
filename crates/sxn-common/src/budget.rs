//! How many distinct events one culprit may raise, so that a flood hides nobody else's.

use bytemuck::{Pod, Zeroable};

use crate::limits::{BUDGET_BURST, BUDGET_RATE, BUDGET_WHEN_CROWDED, RING_BYTES};

const INTERVAL: u64 = 1_000_000_000 / BUDGET_RATE;

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Budget {
    /// When everything spent so far will have been earned back.
    paid_at: u64,
    /// The daemon's position in the ring when `crowded_events` began to count.
    crowded_at: u64,
    crowded_events: u64,
}

/// The state of the event ring.
#[derive(Clone, Copy, Debug)]
pub struct Ring {
    pub waiting_bytes: u64,
    pub read_position: u64,
}

impl Budget {
    /// Whether so much is spent that repeats by different processes should fold together.
    #[inline(always)]
    pub fn is_tight(&self, now: u64) -> bool {
        self.paid_at > now + BUDGET_BURST / 8 * INTERVAL
    }

    /// Pays for one event, if the budget allows it.
    #[inline(always)]
    pub fn spend(&mut self, now: u64, ring: Ring) -> bool {
        if self.paid_at >= now + BUDGET_BURST * INTERVAL {
            return false;
        }
        if ring.waiting_bytes > RING_BYTES as u64 / 2 {
            if self.crowded_at != ring.read_position {
                self.crowded_at = ring.read_position;
                self.crowded_events = 0;
            }
            if self.crowded_events >= BUDGET_WHEN_CROWDED {
                return false;
            }
            self.crowded_events += 1;
        }
        self.paid_at = self.paid_at.max(now) + INTERVAL;
        true
    }
}

/// The account that pays for `uid`. One person controls a whole range of subordinate ids, so an
/// id that may be one is charged to its block of 65,536.
#[inline(always)]
pub const fn account(uid: u32, maybe_subordinate: bool) -> u32 {
    if maybe_subordinate && uid > 0xffff { uid | 0xffff } else { uid }
}
