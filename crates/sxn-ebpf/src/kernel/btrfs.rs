//! The subvolumes of Btrfs.

use sxn_common::btrfs::{Layout, item};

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

    /// That of its original; zero unless it is a snapshot.
    #[inline(always)]
    pub fn folded_parent_uuid(self) -> u64 {
        self.word(item::PARENT_UUID) ^ self.word(item::PARENT_UUID + 8)
    }

    /// Whether a file of this generation was there when it was made.
    #[inline(always)]
    pub fn began_with(self, generation: u32) -> bool {
        u64::from(generation) <= self.word(item::CREATED)
    }
}
