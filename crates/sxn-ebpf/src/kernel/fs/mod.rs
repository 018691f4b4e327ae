//! Open files and dentries. What those lead to is in the submodules.

mod inode;
mod name;
mod place;
mod walk;

use sxn_common::layout::Field;

pub use self::inode::*;
pub use self::name::Name;
pub use self::place::*;
pub use self::walk::*;
use super::memory::{has, read};

pub const MAP_SHARED: u64 = 1;

/// Whether an `ioctl` is one of those that `chattr` makes, in a 64-bit or a 32-bit program.
#[inline(always)]
pub const fn sets_flags(command: u64) -> bool {
    matches!(command as u32, 0x4008_6602 | 0x4004_6602 | 0x401c_5820)
}

/// Bits of what `inode_permission` and `file_permission` are asked for.
pub mod may {
    pub const EXECUTE: u64 = 1;
    pub const WRITE: u64 = 2;
    pub const ACCESS: u64 = 0x10;
    pub const OPEN: u64 = 0x20;
    pub const CHDIR: u64 = 0x40;
    /// The walk holds no locks, as at its first try.
    pub const NOT_BLOCK: u64 = 0x80;
}

pub mod flag {
    pub const ACCESS_MODE: u32 = 3;
    /// `__FMODE_EXEC`: execve opens the file.
    pub const EXECUTE: u32 = 0x20;
    pub const CREATE: u32 = 0x40;
    pub const TRUNCATE: u32 = 0x200;
    pub const APPEND: u32 = 0x400;
    pub const PATH: u32 = 0x20_0000;
}

structure! {
    /// A `kiocb`.
    Transfer {
        file: TransferFile => File,
    }
}

structure! {
    /// A `coredump_params`.
    Core {
        file: CoreFile => File,
    }
}

structure! {
    Dentry {
        parent: DentryParent => Dentry,
        inode: DentryInode => Inode,
        filesystem: DentryFilesystem => Filesystem,
        name_address: DentryName as u64,
        name_length: DentryNameLength as u32,
        /// A hash of the name and of the parent's address.
        name_hash: DentryNameHash as u32,
        /// Zero until the filesystem has been asked about the name.
        hashed: DentryHashed as u64,
    }
}

structure! {
    File {
        mount: FileMount => Mount,
        dentry: FileDentry => Dentry,
        inode: FileInode => Inode,
        flags: FileFlags as u32,
        mode: FileMode as u32,
        /// For a socket, its `socket`.
        private: FilePrivate as u64,
    }
}

distrustable!(Inode: InodeType, Dentry: DentryType, Path: PathType, File: FileType);

structure! {
    /// An `io_kiocb`.
    Request {
        file: RequestFile => File,
    }
}

impl<const TYPED: bool> Dentry<TYPED> {
    #[inline(always)]
    pub fn name(self) -> Name {
        Name { address: self.pointer(self.name_address()), length: self.name_length() }
    }
}

impl Dentry<true> {
    /// Later verifiers want to see this check.
    #[inline(always)]
    pub fn positive(self) -> Option<Inode<true>> {
        Some(self.inode()).filter(|inode| !inode.is_null())
    }
}

impl<const TYPED: bool> File<TYPED> {
    #[inline(always)]
    pub fn is_for_reading(self) -> bool {
        self.mode() & 1 != 0
    }

    #[inline(always)]
    pub fn is_for_writing(self) -> bool {
        self.mode() & 2 != 0
    }

    #[inline(always)]
    pub fn was_created(self) -> bool {
        self.mode() & 1 << 20 != 0
    }
}

impl File {
    /// False once its last user has let go of it.
    #[inline(always)]
    pub fn has_references(self) -> bool {
        let count = read::<u64, false>(self.0, Field::FileReferences) as i64;
        // Linux 6.13 and later count from zero.
        if has(Field::FileCount) { count > 0 } else { count >= 0 }
    }
}
