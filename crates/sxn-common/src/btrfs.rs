//! Where Btrfs keeps an inode's subvolume.
//!
//! Its module is often loaded after sxn's programs, so these offsets come in a word of a map, and
//! not as those of [`crate::layout`] do.

/// Zero while the kernel has no Btrfs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Layout(pub u64);

/// Offsets in a `btrfs_root_item`, which is a format of the disk.
pub mod item {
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
