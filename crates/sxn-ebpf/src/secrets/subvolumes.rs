//! Labels on Btrfs. Each subvolume has its own, and a file that has none inherits one when it is
//! opened: that of its original if it is in a snapshot, or one that is for its whole filesystem, as
//! those are that were made without the module's layout.
//!
//! The original may have gone, and left a relic. It may also be in a snapshot itself.

use sxn_common::btrfs::{Layout, Origin, TOP_INODE};
use sxn_common::limits::{SNAPSHOT_DEPTH, SNAPSHOTS};
use sxn_common::secrets::{Deed, Identity, Word};

use super::marks::{LABELS_V1, add_label, filesystem_identity, key, word};
use super::scratch::Scratch;
use super::{outflow, steps};
use crate::control::SEED;
use crate::kernel::btrfs::Subvolume;
use crate::kernel::fs::Inode;
use crate::kernel::magic;
use crate::kernel::maps::Cache;
use crate::kernel::program::repeat;

/// In place of a key: the file had no label when the snapshot was taken.
const CLEAN: u64 = 1;

map! {
    /// By the snapshot's folded UUID.
    static ORIGINS_V1: Cache<u64, Origin, SNAPSHOTS>;
}

#[inline(always)]
fn subvolume(inode: Inode) -> Option<Subvolume> {
    let layout = Layout(word(Word::BtrfsLayout));
    layout.is_known().then(|| Subvolume::of(inode, layout))
}

global! {
    /// For an inode on Btrfs. Zero if it is not known.
    pub fn subvolume_uuid(; inode: u64) -> u64 {
        subvolume(Inode(inode)).map_or(0, Subvolume::folded_uuid)
    }
}

global! {
    /// The generation of the latest snapshot that may hold an inode, or zero.
    pub fn last_snapshot(; inode: u64) -> u32 {
        let inode = Inode::<false>(inode);
        if inode.filesystem().magic() != magic::BTRFS {
            return 0;
        }
        subvolume(inode).map_or(0, Subvolume::last_snapshot) as u32
    }
}

/// Whether a directory is the top of a subvolume.
#[inline(always)]
pub fn is_top(inode: Inode<true>) -> bool {
    inode.number() == TOP_INODE && inode.filesystem().magic() == magic::BTRFS
}

global! {
    /// The top of a subvolume is leaving memory. The files of a deleted one go past every hook.
    pub fn release(; inode: u64) -> u32 {
        if let Some(subvolume) = subvolume(Inode(inode))
            && subvolume.is_deleted()
        {
            let filesystem = subvolume.folded_uuid();
            let generation = subvolume.last_snapshot() as u32;
            let identity = Identity { filesystem, generation, ..Identity::default() };
            steps::tell_briefly(identity, Deed::Destroyed);
        }
        0
    }
}

global! {
    /// Remembers the origin of an inode's subvolume.
    pub fn trace(; inode: u64) -> u32 {
        let Some(subvolume) = subvolume(Inode(inode)) else { return 0 };
        let origin = subvolume.origin();
        let filesystem = subvolume.folded_uuid();
        if origin.original != 0 && ORIGINS_V1.get_cold(filesystem).is_none() {
            ORIGINS_V1.set(filesystem, &origin);
            steps::tell_briefly(Identity { filesystem, ..Identity::default() }, Deed::Traced);
        }
        0
    }
}

global! {
    /// The file is about to lose its label. Leaves a relic if a snapshot can hold that data, or if
    /// the file `stays` and would inherit the label again.
    pub fn preserve(; inode: u64, stays: u32) -> u32 {
        let inode = Inode::<false>(inode);
        if inode.filesystem().magic() != magic::BTRFS {
            return 0;
        }
        let Some(subvolume) = subvolume(inode) else { return 0 };
        let last_snapshot = subvolume.last_snapshot();
        let has_copies = last_snapshot >= inode.generation().into();
        let would_inherit = stays != 0 && subvolume.origin().holds(inode.generation());
        if !has_copies && !would_inherit {
            return 0;
        }
        let Some(label) = LABELS_V1.get_cold(key(inode)) else { return 0 };
        let identity = label.identity.relic();
        let key = identity.key(SEED.load());
        add_label(key, label);
        let Some(relic) = LABELS_V1.get_cold(key) else { return outflow::unfollowed() };
        relic.identity = identity;
        relic.last_snapshot = last_snapshot as u32;
        // The file may have left one before.
        relic.merge(label);
        steps::tell_briefly(identity, Deed::Preserved);
        0
    }
}

global! {
    /// The key of the label that `scratch.thing` had in `scratch.origin`; or [`CLEAN`], or zero.
    fn label_in_original(scratch: &mut Scratch;) -> u64 {
        let Origin { original, taken } = scratch.origin;
        let identity = Identity { filesystem: original, ..scratch.thing.identity };
        let relic_key = identity.relic().key(SEED.load());
        let relic = LABELS_V1.get_cold(relic_key);
        let has_relic = relic.is_some();
        let is_earlier = relic.is_some_and(|relic| taken <= relic.last_snapshot.into());
        let key = if is_earlier { relic_key } else { identity.key(SEED.load()) };
        match LABELS_V1.get_cold(key) {
            Some(label) if label.own != 0 || label.was_derived_at(taken) => key,
            Some(_) => CLEAN,
            None if has_relic => CLEAN,
            None => 0,
        }
    }
}

global! {
    /// The key of the label that `scratch.thing` is to inherit, or zero.
    fn source_of_label(scratch: &mut Scratch;) -> u64 {
        let inode = Inode::<false>(scratch.thing.inner);
        if inode.filesystem().magic() != magic::BTRFS || LABELS_V1.get(scratch.thing.key).is_some() {
            return 0;
        }
        let Some(subvolume) = subvolume(inode) else { return 0 };
        if LABELS_V1.get_cold(scratch.thing.identity.relic().key(SEED.load())).is_some() {
            return 0;
        }
        scratch.origin = subvolume.origin();
        scratch.bits = 0;
        let again = &mut *scratch;
        repeat(SNAPSHOT_DEPTH, move |_| {
            let original = again.origin.original;
            if !again.origin.holds(again.thing.identity.generation) {
                return false;
            }
            again.bits = label_in_original(again);
            if again.bits != 0 {
                return false;
            }
            again.origin = ORIGINS_V1.get_cold(original).map_or(Origin::default(), |next| *next);
            true
        });
        if scratch.bits > CLEAN { scratch.bits } else { filesystem_identity(inode).key(SEED.load()) }
    }
}

#[inline(always)]
pub fn inherit(scratch: &mut Scratch) {
    let key = source_of_label(scratch);
    if key != 0 {
        inherit_label(scratch, key);
    }
}

global! {
    fn inherit_label(scratch: &mut Scratch; key: u64) -> u32 {
        let Some(source) = LABELS_V1.get(key) else { return 0 };
        let Some(label) = outflow::label_of(scratch, source.account) else {
            return outflow::unfollowed();
        };
        // `secret clear` has to know that this is a snapshot.
        trace(scratch.thing.inner);
        label.own = source.own;
        if source.was_derived_at(scratch.origin.taken) {
            label.derived = source.derived;
        }
        outflow::alert_mappers(scratch);
        scratch.from.secret = key;
        steps::tell(scratch, Deed::Inherited as u32);
        0
    }
}
