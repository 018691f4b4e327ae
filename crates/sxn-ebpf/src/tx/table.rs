//! The open transactions, their views, and the keys of real files.

use sxn_common::btrfs::Layout;
use sxn_common::limits::{HELD, OVERLAYS, TRANSACTIONS};
use sxn_common::tx::state::{Phase, State};
use sxn_common::tx::{self, Held, Overlay, STORES, keys};

use super::{ECANCELED, ESTALE, PASS};
use crate::kernel::btrfs::Subvolume;
use crate::kernel::fs::{Dentry, Inode, Name};
use crate::kernel::magic::{BTRFS, EXT4, OVERLAYFS, TMPFS, XFS};
use crate::kernel::maps::{Hash, MappableArray};
use crate::kernel::memory::{at_most, compare_and_swap, load};
use crate::kernel::program::repeat;

pub type TransactionTable = tx::TransactionTable<u64>;
pub type Slot = tx::Slot<u64>;

map! {
    static BOARD: MappableArray<TransactionTable>;
}

map! {
    pub static KEYS: Hash<u64, Held, HELD>;
}

map! {
    pub static VIEWS: Hash<u32, Overlay, OVERLAYS>;
}

#[inline(always)]
pub fn table() -> Option<&'static mut TransactionTable> {
    BOARD.get(0)
}

#[inline(always)]
pub fn slot(index: u32) -> Option<&'static mut Slot> {
    Some(&mut table()?.slots[at_most(index, TRANSACTIONS - 1)])
}

#[inline(always)]
pub fn state(slot: &Slot) -> State {
    State(load(&slot.state))
}

/// The index of the first open transaction for which `test` holds.
#[inline(always)]
pub fn find(test: impl Fn(&Slot) -> bool) -> Option<u32> {
    let mut found = u32::MAX;
    repeat(at_most(table()?.top as u32, TRANSACTIONS) as u32, |index| {
        if slot(index).is_some_and(|slot| slot.id != 0 && test(slot)) {
            found = index;
        }
        found == u32::MAX
    });
    Some(found).filter(|found| *found != u32::MAX)
}

/// What the transaction in a slot holds of a key.
#[inline(always)]
pub fn held(index: u32, key: u64) -> Option<&'static mut Held> {
    match slot(index)?.id {
        0 => None,
        id => KEYS.get(keys::held(key, id)),
    }
}

/// Calls `visit` with the index of each slot that may be in use, for as long as it gives true.
#[inline(always)]
pub fn for_slots(visit: impl FnMut(u32) -> bool) {
    let top = table().map_or(0, |table| table.top);
    repeat(at_most(top as u32, TRANSACTIONS) as u32, visit);
}

/// For good, unless it is past its commit point.
#[inline(always)]
pub fn doom(slot: &mut Slot, phase: Phase) {
    slot.is_beyond_repair = 1;
    let mut attempt = || {
        let old = state(slot);
        let may = old.can_lose() || old.is(Phase::Doomed);
        !may || compare_and_swap(&mut slot.state, old.0, State::new(phase, 0).0)
    };
    // Meanwhile it can get a deadline, or be doomed.
    _ = attempt() || attempt() || attempt();
}

pub enum Side {
    /// The view of the transaction in this slot, which can be used.
    View(u32),
    /// One that cannot, and the error that says so.
    Closed(u32),
    /// A filesystem that a view can cover.
    Real,
    Other,
}

impl Side {
    #[inline(always)]
    pub fn of(inode: Inode<true>) -> Self {
        let filesystem = inode.filesystem();
        match filesystem.magic() {
            EXT4 | XFS | BTRFS | TMPFS => Self::Real,
            OVERLAYFS => Self::of_overlay(filesystem.device()).unwrap_or(Self::Other),
            _ => Self::Other,
        }
    }

    #[inline(always)]
    fn of_overlay(device: u32) -> Option<Self> {
        let Overlay { id, slot: index, .. } = *VIEWS.get(device)?;
        let slot = slot(index)?;
        Some(if slot.id != id || slot.is_sealed != 0 {
            Self::Closed(ESTALE)
        } else if state(slot).is(Phase::Broken) {
            Self::Closed(ECANCELED)
        } else {
            Self::View(index)
        })
    }

    #[inline(always)]
    pub fn judge(self, inside: impl FnOnce(u32) -> u32, outside: impl FnOnce() -> u32) -> u32 {
        match self {
            Self::View(index) => inside(index),
            Self::Closed(error) => error,
            Self::Real => outside(),
            Self::Other => PASS,
        }
    }
}

global! {
    /// For an inode on Btrfs.
    fn subvolume_key(; inode: u64) -> u32 {
        let inode = Inode::<false>(inode);
        let layout = Layout(table().map_or(0, |table| table.btrfs_layout));
        if layout.is_known() { Subvolume::of(inode, layout).id() as u32 } else { inode.generation() }
    }
}

#[inline(always)]
pub fn object_key<const TYPED: bool>(inode: Inode<TYPED>) -> u64 {
    let filesystem = inode.filesystem();
    let subvolume = if filesystem.magic() == BTRFS { subvolume_key(inode.untyped().0) } else { 0 };
    let seed = table().map_or(0, |table| table.seed);
    keys::object(seed, filesystem.device(), subvolume, inode.number())
}

global! {
    /// The key of the real file that a dentry has.
    pub fn real_key(; dentry: u64) -> u64 {
        object_key(Dentry::<false>(dentry).inode())
    }
}

global! {
    /// The key of a name in `directory`, or zero for the name that keepers have for themselves.
    pub fn name_key(; directory: u64, address: u64, length: u32) -> u64 {
        let name = Name { address, length };
        if name.is(STORES.as_bytes()) {
            return 0;
        }
        name.hash(directory)
    }
}
