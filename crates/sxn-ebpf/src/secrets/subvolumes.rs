//! Labels on Btrfs. Each subvolume has its own, and a file that has none inherits one when it is
//! opened: that of its original if it is in a snapshot, or one that is for its whole filesystem, as
//! those are that were made without the module's layout.

use sxn_common::btrfs::Layout;
use sxn_common::secrets::{Deed, Identity, Word};

use super::marks::{LABELS_V1, filesystem_identity, word};
use super::scratch::Scratch;
use super::{outflow, steps};
use crate::control::SEED;
use crate::kernel::btrfs::Subvolume;
use crate::kernel::fs::Inode;
use crate::kernel::magic;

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
    /// The key of the label that `scratch.thing` is to inherit, or zero.
    fn source_of_label(scratch: &mut Scratch;) -> u64 {
        let inode = Inode::<false>(scratch.thing.inner);
        if inode.filesystem().magic() != magic::BTRFS || LABELS_V1.get(scratch.thing.key).is_some() {
            return 0;
        }
        let Some(subvolume) = subvolume(inode) else { return 0 };
        let filesystem = subvolume.folded_parent_uuid();
        let original = Identity { filesystem, ..scratch.thing.identity }.key(SEED.load());
        let is_copy = filesystem != 0 && subvolume.began_with(inode.generation());
        if is_copy && LABELS_V1.get(original).is_some() {
            return original;
        }
        filesystem_identity(inode).key(SEED.load())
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
        label.own = source.own;
        label.derived = source.derived;
        outflow::alert_mappers(scratch);
        scratch.from.secret = key;
        steps::tell(scratch, Deed::Inherited as u32);
        0
    }
}
