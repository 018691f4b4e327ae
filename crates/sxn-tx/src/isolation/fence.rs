//! Holds others back from what a commit changes. Only the holder of the lock on all transactions
//! has one.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{getpriority_process, setpriority_process};
use rustix::thread::{MembarrierCommand, membarrier};
use sxn_common::tx::state::{Phase, State};
use sxn_common::tx::{Held, keys};
use sxn_host::clock;

use super::claim::after;
use super::{Claim, Isolation, advance, name, state};

pub struct Fence<'a> {
    claim: &'a Claim,
    objects: &'a [u64],
    niceness: i32,
}

/// Gives calls that passed their hooks before now the time to get further: one grace period of RCU,
/// which no walk through cached names outlasts.
fn drain() {
    if membarrier(MembarrierCommand::Global).is_err() {
        std::thread::sleep(Duration::from_millis(10));
    }
}

impl<'a> Fence<'a> {
    /// At first only other transactions wait, so that none comes to hold what the commit changes.
    pub fn raise(claim: &'a Claim, objects: &'a [u64], span: Duration) -> Result<Self> {
        let fence = Self { claim, objects, niceness: getpriority_process(None)? };
        let Isolation { table, keys, .. } = &*claim.isolation;
        for object in objects {
            let marked = keys.borrow_mut().insert(
                keys::fenced(*object, claim.id),
                [0; size_of::<Held>()],
                0,
            );
            marked.context("it changes more than the kernel can fence")?;
        }
        // Those who wait use the CPU meanwhile.
        _ = setpriority_process(None, -20);
        table.committer.store(std::process::id().into(), SeqCst);
        table.fenced_for.store(claim.id, SeqCst);
        table.members_until.store(after(span), SeqCst);
        if claim.isolation.slots().count() > 1 {
            drain();
        }
        Ok(fence)
    }

    /// `drains` is for steps between which a call that is already under way could see a gap.
    pub fn stop_readers(&self, span: Duration, drains: bool) {
        self.claim.isolation.table.readers_until.store(after(span), SeqCst);
        if drains {
            drain();
        }
    }

    /// Gives whether readers were held back until now. `late` runs first if other transactions were
    /// not.
    pub fn release_readers(&self, late: impl FnOnce()) -> bool {
        let table = &self.claim.isolation.table;
        let now = clock::now();
        if now >= table.members_until.load(SeqCst) {
            late();
        }
        table.members_until.store(0, SeqCst);
        now < table.readers_until.swap(0, SeqCst)
    }
}

impl Drop for Fence<'_> {
    fn drop(&mut self) {
        let isolation = &self.claim.isolation;
        isolation.lower_fence();
        for object in self.objects {
            _ = isolation.keys.borrow_mut().remove(&keys::fenced(*object, self.claim.id));
        }
        _ = setpriority_process(None, self.niceness);
    }
}

impl Isolation {
    pub(super) fn lower_fence(&self) {
        let table = &*self.table;
        for word in
            [&table.readers_until, &table.members_until, &table.committer, &table.fenced_for]
        {
            word.store(0, SeqCst);
        }
    }

    /// Finishes the commit of a keeper that has gone, behind what is left of its fence. Also gives
    /// whether that has expired.
    pub(crate) fn take_over<T>(&self, id: &str, finish: impl FnOnce() -> T) -> (T, bool) {
        let Some(id) = self.slots().map(|slot| slot.id.load(SeqCst)).find(|own| name(*own) == id)
        else {
            return (finish(), false);
        };
        self.table.committer.store(std::process::id().into(), SeqCst);
        let outcome = finish();
        self.table.committer.store(0, SeqCst);
        let is_own = self.table.fenced_for.load(SeqCst) == id;
        let now = clock::now();
        let [members, readers] = [&self.table.members_until, &self.table.readers_until]
            .map(|until| is_own && now < until.load(SeqCst));
        // Any other transaction may have seen a part of it.
        if !members {
            for slot in self.slots() {
                if !state(slot).is_guarded(now) {
                    slot.is_beyond_repair.store(1, SeqCst);
                    advance(slot, |old| old.can_lose().then(|| State::new(Phase::Doomed, 0)));
                }
            }
        }
        (outcome, !readers)
    }
}
