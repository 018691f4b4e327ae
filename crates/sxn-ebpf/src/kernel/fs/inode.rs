//! Inodes, their attributes and their filesystems.

use sxn_common::hash::mix;
use sxn_common::layout::Field;

use super::Dentry;
use crate::kernel::magic;
use crate::kernel::memory::{has, offset, probe, read, read_at};
use crate::kernel::program::Arguments;

pub const FILE_TYPE: u32 = 0o170000;
pub const FIFO: u32 = 0o010000;
pub const CHARACTER_DEVICE: u32 = 0o020000;
pub const DIRECTORY: u32 = 0o040000;
pub const BLOCK_DEVICE: u32 = 0o060000;
pub const REGULAR: u32 = 0o100000;
pub const LINK: u32 = 0o120000;
pub const SOCKET: u32 = 0o140000;

/// Bits of what `inode_setattr` is to change.
pub mod change {
    pub const MODE: u32 = 1 << 0;
    pub const UID: u32 = 1 << 1;
    pub const GID: u32 = 1 << 2;
    pub const SIZE: u32 = 1 << 3;
    pub const TIMES: u32 = 1 << 4 | 1 << 5;
    /// By an open with `O_TRUNC`.
    pub const OPEN: u32 = 1 << 15;
    pub const CHOSEN_TIMES: u32 = 1 << 16;
    /// `ATTR_FORCE`, as when a write drops setuid, and `ATTR_FILE`, for a file open for writing.
    pub const ALREADY_JUDGED: u32 = 1 << 9 | 1 << 13;
}

structure! {
    Inode {
        short_mode: InodeMode as u16,
        /// As the filesystem has it; see [`crate::kernel::idmap::IdMap`].
        uid: InodeUid as u32,
        gid: InodeGid as u32,
        links: InodeLinks as u32,
        number: InodeNumber as u64,
        generation: InodeGeneration as u32,
        filesystem: InodeFilesystem => Filesystem,
        size: InodeSize as u64,
        /// Negative while the file is being run.
        writers: InodeWriters as u32,
        device: InodeDevice as u32,
        pages: InodePages => Pages,
        /// For a FIFO: null while nobody has it open.
        pipe: InodePipe as u64,
        /// For a symbolic link: its text, if the filesystem keeps that with the inode.
        link_text: InodeLinkText as u64,
        changed: InodeChanged as u64,
        changed_fraction: InodeChangedFraction as u32,
        modified: InodeModified as u64,
        modified_fraction: InodeModifiedFraction as u32,
    }
}

structure! {
    /// An `address_space`.
    Pages {
        /// Shared mappings that can be written, or made so.
        writable_mappings: PagesWritable as u32,
        /// Null while nobody has the file mapped.
        mappings: PagesMappings as u64,
    }
}

structure! {
    Filesystem {
        device: FilesystemDevice as u32,
        magic: FilesystemMagic as u64,
        namespace: FilesystemNamespace as u64,
    }
}

impl<const TYPED: bool> Filesystem<TYPED> {
    /// Zero if it has none.
    #[inline(always)]
    pub fn folded_uuid(self) -> u64 {
        let half = |at| read_at::<u64, TYPED>(self.0, offset(Field::FilesystemUuid) + at);
        half(0) ^ half(8)
    }
}

impl<const TYPED: bool> Inode<TYPED> {
    /// Survives the inode's eviction from memory, and tells reuses of its number apart.
    #[inline(always)]
    pub fn hash(self, seed: u64) -> u64 {
        let instance = u64::from(self.filesystem().device()) << 32 | u64::from(self.generation());
        mix(mix(seed, self.number()), instance)
    }

    #[inline(always)]
    pub fn mode(self) -> u32 {
        self.short_mode().into()
    }

    #[inline(always)]
    pub fn is_procfs(self) -> bool {
        self.filesystem().magic() == magic::PROC
    }

    /// For a character device: terminals, and null, zero, full, the random devices and the kernel's
    /// log.
    #[inline(always)]
    pub fn is_harmless_device(self) -> bool {
        let device = self.device();
        matches!(
            (device >> 20, device & 0xf_ffff),
            (1, 3 | 5 | 7..=9 | 11) | (4 | 5 | 136 | 229, _)
        )
    }
}

impl Inode {
    /// For a directory, which has only one.
    #[inline(always)]
    pub fn only_dentry(self) -> Dentry {
        let alias = read::<u64, false>(self.0, Field::InodeAliases);
        Dentry(alias.wrapping_sub(offset(Field::DentryAlias)))
    }

    /// `None` also when the kernel has not read the ACL yet, or does not keep it.
    #[inline(always)]
    pub fn acl(self) -> Option<Acl> {
        let acl =
            if has(Field::InodeAcl) { read::<u64, false>(self.0, Field::InodeAcl) } else { 0 };
        // The kernel's markers for "not cached" are odd.
        (acl != 0 && acl & 1 == 0).then_some(Acl(acl))
    }
}

structure! {
    Acl {
        count: AclCount as u32,
    }
}

impl Acl {
    /// The tag, permissions and id of an entry.
    #[inline(always)]
    pub fn entry(self, index: u32) -> (u32, u32, u32) {
        let entry: u64 = probe(self.0 + offset(Field::AclEntries) + 8 * u64::from(index));
        (u32::from(entry as u16), u32::from((entry >> 16) as u16), (entry >> 32) as u32)
    }
}

structure! {
    /// An `iattr`.
    Attributes {
        valid: AttributesValid as u32,
        mode: AttributesMode as u16,
        uid: AttributesUid as u32,
        gid: AttributesGid as u32,
        size: AttributesSize as u64,
    }
}

impl Attributes<true> {
    /// The arguments of `inode_setattr`.
    #[inline(always)]
    pub fn and_dentry(arguments: Arguments) -> (Self, Dentry<true>) {
        if offset(Field::SetattrDentry) == 0 {
            (Self(arguments.get::<1>()), Dentry(arguments.get::<0>()))
        } else {
            (Self(arguments.get::<2>()), Dentry(arguments.get::<1>()))
        }
    }
}
