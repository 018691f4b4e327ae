//! Where Btrfs keeps an inode's subvolume.
//!
//! Its module is often loaded after sxn's programs, so these offsets come in a word of a map, and
//! not as those of [`crate::layout`] do.

use bytemuck::{Pod, Zeroable};

/// The inode number of each subvolume's top directory.
pub const TOP_INODE: u64 = 256;

/// Where a snapshot comes from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Origin {
    /// The folded UUID of its original.
    pub original: u64,
    /// The generation in which it was taken.
    pub taken: u64,
}

impl Origin {
    /// Whether it is a snapshot, and began with the files of this generation. A later file can have
    /// the number of another in the original.
    #[inline(always)]
    pub const fn holds(&self, generation: u32) -> bool {
        self.original != 0 && generation as u64 <= self.taken
    }
}

/// Zero while the kernel has no Btrfs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Layout(pub u64);

/// Offsets in a `btrfs_root_item`, which is a format of the disk.
pub mod item {
    /// The generation in which its latest snapshot was taken, or in which it was itself.
    pub const LAST_SNAPSHOT: u64 = 200;
    /// Half a word, which is zero once it has been deleted.
    pub const REFERENCES: u64 = 216;
    pub const UUID: u64 = 247;
    /// For a snapshot, the UUID of its original.
    pub const PARENT_UUID: u64 = 263;
    /// The generation in which the subvolume was made.
    pub const CREATED: u64 = 303;
}

impl Layout {
    pub const fn new(root_distance: u16, id: u16, item: u16) -> Self {
        Self(root_distance as u64 | (id as u64) << 16 | (item as u64) << 32)
    }

    #[inline(always)]
    pub const fn is_known(self) -> bool {
        self.0 != 0
    }

    /// How far before an inode the pointer to its `btrfs_root` lies.
    #[inline(always)]
    pub const fn root_distance(self) -> u64 {
        self.0 & 0xffff
    }

    /// The offset of the subvolume's number in that.
    #[inline(always)]
    pub const fn id(self) -> u64 {
        self.0 >> 16 & 0xffff
    }

    /// The offset of its `btrfs_root_item`.
    #[inline(always)]
    pub const fn item(self) -> u64 {
        self.0 >> 32
    }
}
