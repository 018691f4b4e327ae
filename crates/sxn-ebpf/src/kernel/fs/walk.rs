//! A path walk under way.

use super::{Dentry, Inode, Mount, Name};
use crate::kernel::memory::probe;

pub const ENOENT: i32 = -2;
/// The kernel repeats a walk that ends in one of these two.
pub const ECHILD: i32 = -10;
pub const ESTALE: i32 = -116;

structure! {
    /// A `qstr`.
    Component {
        text: ComponentText as u64,
        length: ComponentLength as u32,
    }
}

structure! {
    Filename {
        text: FilenameText as u64,
    }
}

structure! {
    /// A `nameidata`: a path walk under way.
    Walk {
        mount: WalkMount => Mount,
        dentry: WalkDentry => Dentry,
        /// Outlasts `dentry`: after a failed walk it is the directory that lacked the name.
        inode: WalkInode => Inode,
        last_address: WalkLastName as u64,
        last_hash: WalkLastHash as u32,
        last_length: WalkLastLength as u32,
        last_type: WalkLastType as u32,
        state: WalkState as u32,
        depth: WalkDepth as u32,
        links_followed: WalkLinks as u32,
        /// The address of the links that it is in the middle of.
        stack: WalkStack as u64,
        filename: WalkName => Filename,
        outer: WalkOuter => Walk,
        descriptor: WalkDescriptor as u32,
        /// Of the last component's directory, as the mount shows it.
        directory_owner: WalkDirectoryOwner as u32,
        directory_mode: WalkDirectoryMode as u16,
    }
}

impl Walk<true> {
    /// The component that the walk is at, unless that is `/`, `.` or `..`.
    #[inline(always)]
    pub fn last(self) -> Option<Name> {
        (self.last_type() == 0).then(|| self.last_of_any_type())
    }

    /// A failed walk keeps its last component, but not that component's type.
    #[inline(always)]
    pub fn last_of_any_type(self) -> Name {
        Name { address: self.pointer(self.last_address()), length: self.last_length() }
    }

    /// Whether the kernel walks for itself, as overlayfs does in its layers.
    #[inline(always)]
    pub fn is_internal(self) -> bool {
        const ROOT_PRESET: u32 = 1;
        !self.outer().is_null() || self.state() & ROOT_PRESET != 0
    }

    /// While it asks to search a directory: whether that is its first.
    #[inline(always)]
    pub fn is_starting(self) -> bool {
        const NO_COMPONENT_YET: u32 = 1;
        self.last_type() == NO_COMPONENT_YET && self.depth() == 0
    }
}

impl Filename {
    #[inline(always)]
    pub fn is_absolute(self) -> bool {
        probe::<u8>(self.text()) == b'/'
    }
}
