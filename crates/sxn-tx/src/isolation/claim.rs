//! One transaction's slot on the transaction table.

use std::io::ErrorKind;
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytemuck::cast;
use rustix::fs::OFlags;
use sxn_api::tx::Transaction;
use sxn_common::limits::HELD;
use sxn_common::tx::state::{Phase, Rank, State};
use sxn_common::tx::{Held, Overlay, aspect, keys};
use sxn_host::clock;
use sxn_host::hashes::put;

use super::{Isolation, Slot, Writes, advance, name, state};
use crate::layout::Layer;
use crate::node::Node;
use crate::protocol::Terms;
use crate::{sys, users};

#[derive(Clone)]
pub struct Claim {
    pub(super) isolation: Rc<Isolation>,
    pub(super) index: u32,
    pub(super) id: u64,
}

pub(super) fn rank(slot: &Slot) -> Rank {
    let [uid, priority, born] =
        [&slot.uid, &slot.priority, &slot.born].map(|word| word.load(SeqCst));
    Rank { uid: uid as u32, priority: priority as i64, born }
}

pub(super) fn after(span: Duration) -> u64 {
    clock::now() + span.as_nanos() as u64
}

impl Claim {
    /// The caller holds the lock on all transactions.
    pub fn new(isolation: Rc<Isolation>, transaction: &Transaction, terms: Terms) -> Result<Self> {
        let id = u64::from_str_radix(&transaction.id, 16)?;
        let uid = transaction.uid;
        if uid != 0 {
            let views = isolation.views.borrow();
            let own =
                views.iter().flatten().filter(|(_, view)| cast::<_, Overlay>(*view).uid == uid);
            ensure!(
                own.count() < users::OVERLAYS,
                "too many files of earlier transactions are still open"
            );
        }
        let table = &*isolation.table;
        let index = table.slots.iter().position(|slot| slot.id.load(SeqCst) == 0);
        let index = index.context("too many transactions are open")?;
        let slot = &table.slots[index];
        let zero = [
            &slot.entrance,
            &slot.last_key,
            &slot.keys,
            &slot.asked,
            &slot.answered,
            &slot.refused,
            &slot.effects,
            &slot.took_input,
            &slot.has_mapped,
            &slot.was_breached,
            &slot.is_beyond_repair,
            &slot.watches_removals,
        ];
        let words = [
            (&slot.is_sealed, 1),
            (&slot.keeper, transaction.keeper_pid.into()),
            (&slot.uid, uid.into()),
            (&slot.priority, i64::from(transaction.priority) as u64),
            (&slot.born, terms.born),
            (&slot.patience, terms.wait_seconds * 1_000_000_000),
            (&slot.is_strict, terms.is_strict.into()),
            (&slot.quota, if uid == 0 { HELD as u64 } else { users::KEYS }),
            (&slot.state, State::new(Phase::Open, 0).0),
            (&slot.id, id),
        ];
        zero.map(|word| (word, 0))
            .iter()
            .chain(&words)
            .for_each(|(word, value)| word.store(*value, SeqCst));
        table.top.fetch_max(index as u64 + 1, SeqCst);
        Ok(Self { isolation, index: index as u32, id })
    }

    pub(super) fn slot(&self) -> &Slot {
        &self.isolation.table.slots[self.index as usize]
    }

    pub fn name(&self) -> String {
        name(self.id)
    }

    pub fn rank(&self) -> Rank {
        rank(self.slot())
    }

    pub fn state(&self) -> State {
        state(self.slot())
    }

    /// Of a real file in `layer`.
    pub fn key(&self, layer: &Layer, node: &Node) -> Result<u64> {
        let table = &self.isolation.table;
        let mut subvolume = 0;
        if layer.mount.kind == "btrfs" {
            let handle = sys::BtrfsHandle::of(node)?;
            let has_layout = table.btrfs_layout.load(SeqCst) != 0;
            subvolume = if has_layout { handle.subvolume } else { handle.generation };
        }
        Ok(keys::object(table.seed.load(SeqCst), layer.mount.superblock(), subvolume, node.inode()))
    }

    /// Has the kernel watch an overlay. No lookup leads to its root, whose rights are held from
    /// here.
    pub fn cover(&self, layer: &Layer, overlay: &Node) -> Result<()> {
        let btrfs_layout = &self.isolation.table.btrfs_layout;
        if layer.mount.kind == "btrfs" && btrfs_layout.load(SeqCst) == 0 {
            // Without one, a change in another subvolume can count as a conflict.
            btrfs_layout.store(sxn_host::btf::btrfs_layout().unwrap_or_default().0, SeqCst);
        }
        let view = Overlay { id: self.id, slot: self.index, uid: self.rank().uid };
        let views = &mut *self.isolation.views.borrow_mut();
        let listed = put(views, sxn_proc::kernel_device(overlay.device()), cast(view));
        listed.context("too many files of earlier transactions are still open")?;
        self.add_to_read_set(self.key(layer, &layer.store)?, aspect::STORE)?;
        self.add_to_read_set(self.key(layer, &layer.root)?, aspect::RIGHTS)
    }

    /// Those that the transaction holds of a key.
    pub fn aspects(&self, key: u64) -> u64 {
        self.isolation.held(keys::held(key, self.id)).map_or(0, |held| held.aspects)
    }

    /// Adds to what the transaction holds of an object. No member may be running.
    pub fn add_to_read_set(&self, object: u64, aspects: u64) -> Result<()> {
        let key = keys::held(object, self.id);
        let mut held = self.isolation.held(key).unwrap_or_else(|| Held {
            aspects: 0,
            found: 0,
            previous: self.slot().last_key.swap(key, SeqCst),
        });
        held.aspects |= aspects;
        Ok(put(&mut self.isolation.keys.borrow_mut(), key, cast(held))?)
    }

    /// Makes a lock or a delegation of what the commit touches wait, as a write would.
    pub fn add_locks_to_read_set(&self, writes: &Writes) -> Result<()> {
        for touched in writes.touched.values() {
            self.add_to_read_set(touched.key, aspect::LOCKS)
                .context("it changes more than can be held")?;
        }
        Ok(())
    }

    /// Opens the view for use, once the kernel has proved that it refuses a sealed one.
    pub fn unseal(&self, overlay: &Node) -> Result<()> {
        let refusal = overlay.open(OFlags::RDONLY).err().map(|error| error.kind());
        ensure!(
            refusal == Some(ErrorKind::StaleNetworkFileHandle),
            "the programs that isolate it are attached but do not run; see `sxnctl doctor`"
        );
        self.slot().is_sealed.store(0, SeqCst);
        Ok(())
    }

    /// A thread that makes `root` its own is a member from then on.
    pub fn admit_at(&self, root: &Node) {
        self.slot().entrance.store(root.stat.stx_mnt_id, SeqCst);
    }

    /// Revokes every descriptor into the view.
    pub fn seal(&self) {
        self.slot().entrance.store(0, SeqCst);
        self.slot().is_sealed.store(1, SeqCst);
    }

    /// Meanwhile no member waits for the keeper to watch a file.
    pub fn expect_no_answers(&self, is_away: bool) {
        // As many answers are given ahead as there could be questions.
        const AHEAD: u64 = 1 << 32;
        self.slot().answered.fetch_add(if is_away { AHEAD } else { AHEAD.wrapping_neg() }, SeqCst);
    }

    pub fn watch_removals(&self) {
        self.slot().watches_removals.store(1, SeqCst);
    }

    pub fn has_mapped(&self) -> bool {
        self.slot().has_mapped.load(SeqCst) != 0
    }

    pub fn was_breached(&self) -> bool {
        self.slot().was_breached.load(SeqCst) != 0
    }

    /// Stops the view from being used, for a cause of the keeper's own.
    pub fn break_off(&self) {
        self.slot().is_beyond_repair.store(1, SeqCst);
        self.slot().state.store(State::new(Phase::Broken, 0).0, SeqCst);
    }

    /// It has lost a conflict that the kernel has left to the keeper.
    pub fn concede(&self) {
        advance(self.slot(), |old| old.is(Phase::Open).then(|| State::new(Phase::Doomed, 0)));
    }

    /// Takes back a loss, for a commit that leaves out what that was about.
    pub fn revive(&self) {
        advance(self.slot(), |old| old.is(Phase::Doomed).then(|| State::new(Phase::Open, 0)));
    }

    /// Whether ordinary users together hold more than their share of the keys, and this transaction
    /// the most of them.
    pub fn crowds_others_out(&self) -> bool {
        let of_users = || self.isolation.slots().filter(|slot| slot.uid.load(SeqCst) != 0);
        let keys = |slot: &Slot| slot.keys.load(SeqCst);
        of_users().map(keys).sum::<u64>() > users::KEYS_OF_ALL
            && of_users().all(|other| keys(other) <= keys(self.slot()))
    }

    /// Lets the member go on that waits for the oldest answer, or has its call fail.
    pub fn answer(&self, refused_thread: Option<u32>) {
        if let Some(thread) = refused_thread {
            self.slot().refused.store(thread.into(), SeqCst);
        }
        self.slot().answered.fetch_add(1, SeqCst);
    }

    /// Has the members that wait for an answer go on waiting for `span`.
    pub fn delay_answer(&self, span: Duration) {
        self.slot().asked_until.store(after(span), SeqCst);
    }

    /// Enters `phase`, in which outside writers wait for `span`. Fails if it has lost.
    pub fn block_writers(&self, phase: Phase, span: Duration) -> bool {
        advance(self.slot(), |old| (!old.has_lost()).then(|| State::new(phase, after(span))))
    }

    pub fn release_writers(&self) {
        self.isolation.forget(self.slot());
    }

    /// The caller holds the lock on all transactions.
    pub fn free(&self) {
        self.isolation.free(self.slot());
    }
}
