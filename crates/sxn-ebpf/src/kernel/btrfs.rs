//! The subvolumes of Btrfs.

use sxn_common::btrfs::{Layout, Origin, item};

use super::fs::Inode;
use super::memory::probe;

#[derive(Clone, Copy)]
pub struct Subvolume {
    root: u64,
    layout: Layout,
}

impl Subvolume {
    /// `inode` is on Btrfs, whose layout is known.
    #[inline(always)]
    pub fn of(inode: Inode, layout: Layout) -> Self {
        Self { root: probe(inode.0 - layout.root_distance()), layout }
    }

    #[inline(always)]
    pub fn id(self) -> u64 {
        probe(self.root + self.layout.id())
    }

    #[inline(always)]
    fn word(self, offset: u64) -> u64 {
        probe(self.root + self.layout.item() + offset)
    }

    /// Zero for the top level of an old filesystem.
    #[inline(always)]
    pub fn folded_uuid(self) -> u64 {
        self.word(item::UUID) ^ self.word(item::UUID + 8)
    }

    /// Its original is zero unless it is a snapshot.
    #[inline(always)]
    pub fn origin(self) -> Origin {
        Origin {
            original: self.word(item::PARENT_UUID) ^ self.word(item::PARENT_UUID + 8),
            taken: self.word(item::CREATED),
        }
    }

    #[inline(always)]
    pub fn is_deleted(self) -> bool {
        self.word(item::REFERENCES) as u32 == 0
    }

    /// The generation of its latest snapshot, or zero.
    #[inline(always)]
    pub fn last_snapshot(self) -> u64 {
        let origin = self.origin();
        let last = self.word(item::LAST_SNAPSHOT);
        if origin.original != 0 && last == origin.taken { 0 } else { last }
    }
}
