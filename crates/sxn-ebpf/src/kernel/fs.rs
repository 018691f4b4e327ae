//! Files, names and mounts.

use sxn_common::hash::mix;
use sxn_common::layout::Field;
use sxn_common::limits::NAME_BYTES;
use sxn_common::tx::keys;

use super::magic;
use super::memory::{at_most, has, has_prefix, offset, probe, read, read_at};
use super::program::{Arguments, repeat};

pub const FILE_TYPE: u32 = 0o170000;
pub const FIFO: u32 = 0o010000;
pub const CHARACTER_DEVICE: u32 = 0o020000;
pub const DIRECTORY: u32 = 0o040000;
pub const BLOCK_DEVICE: u32 = 0o060000;
pub const REGULAR: u32 = 0o100000;
pub const LINK: u32 = 0o120000;
pub const SOCKET: u32 = 0o140000;

/// In place of a namespace, for a mount that the kernel keeps for itself.
pub const INTERNAL_MOUNT: u64 = -22i64 as u64;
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

pub mod flag {
    pub const ACCESS_MODE: u32 = 3;
    /// `__FMODE_EXEC`: execve opens the file.
    pub const EXECUTE: u32 = 0x20;
    pub const CREATE: u32 = 0x40;
    pub const TRUNCATE: u32 = 0x200;
    pub const APPEND: u32 = 0x400;
    pub const PATH: u32 = 0x20_0000;
}

pub const ENOENT: i32 = -2;
/// The kernel repeats a walk that ends in one of these two.
pub const ECHILD: i32 = -10;
pub const ESTALE: i32 = -116;

structure! {
    Inode {
        short_mode: InodeMode as u16,
        /// As the filesystem has it; see [`super::idmap::IdMap`].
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
    /// A `vfsmount`.
    Mount {
        root: MountRoot => Dentry,
        filesystem: MountFilesystem => Filesystem,
    }
}

structure! {
    Path {
        mount: PathMount => Mount,
        dentry: PathDentry => Dentry,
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

distrustable!(Inode: InodeType, Dentry: DentryType, Path: PathType, File: FileType);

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

impl Mount {
    #[inline(always)]
    pub fn id(self) -> u32 {
        read::<_, false>(self.0 - offset(Field::MountPublic), Field::MountId)
    }

    #[inline(always)]
    pub fn namespace(self) -> u64 {
        read::<_, false>(self.0 - offset(Field::MountPublic), Field::MountNamespace)
    }

    /// Whether it is in a mount namespace that only root can have arranged.
    #[inline(always)]
    pub fn is_roots(self) -> bool {
        let namespace = self.namespace();
        let owner = read::<u64, false>(namespace, Field::NamespaceOfMountsOwner);
        namespace != INTERNAL_MOUNT
            && owner != 0
            && read::<u32, false>(owner, Field::NamespaceLevel) == 0
    }
}

structure! {
    /// An `io_kiocb`.
    Request {
        file: RequestFile => File,
    }
}

/// One component of a path, in kernel memory.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Name {
    pub address: u64,
    pub length: u32,
}

impl Name {
    /// As [`keys::name`] gives it.
    #[inline(always)]
    pub fn hash(self, directory: u64) -> u64 {
        let mut key = directory;
        repeat(at_most(self.length, NAME_BYTES - 1).div_ceil(8) as u32, |round| {
            let done = 8 * round;
            key = keys::name_step(
                key,
                probe(self.address + u64::from(done)),
                self.length.wrapping_sub(done),
            );
            true
        });
        key
    }

    /// `text` has at most eight bytes.
    #[inline(always)]
    pub fn starts_with(self, text: &[u8]) -> bool {
        self.length as usize >= text.len() && has_prefix(self.address, text)
    }

    /// `text` has at most eight bytes.
    #[inline(always)]
    pub fn is(self, text: &[u8]) -> bool {
        self.length as usize == text.len() && has_prefix(self.address, text)
    }

    /// Whether at most a slash follows it.
    #[inline(always)]
    pub fn ends_path(self) -> bool {
        let after = probe::<u16>(self.address + u64::from(self.length));
        after as u8 == 0 || after == u16::from(b'/')
    }

    /// Whether nothing follows it in the path or link that it comes from.
    #[inline(always)]
    pub fn is_final(self) -> bool {
        probe::<u8>(self.address + u64::from(self.length)) == 0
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

/// A dentry as seen through a mount, which may be unknown.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Place {
    pub dentry: Dentry,
    pub mount: Mount,
}

pub enum Above {
    Parent(Dentry),
    /// The place is the root of a mount, which covers this.
    MountPoint(Place),
    Nothing,
}

impl Place {
    pub const NOWHERE: Self = Self { dentry: Dentry(0), mount: Mount(0) };

    #[inline(always)]
    pub fn new(dentry: Dentry<true>, mount: Mount<true>) -> Self {
        Self { dentry: dentry.untyped(), mount: mount.untyped() }
    }

    /// For hooks that get no mount.
    #[inline(always)]
    pub fn bare(dentry: Dentry<true>) -> Self {
        Self { dentry: dentry.untyped(), mount: Mount(0) }
    }

    #[inline(always)]
    pub fn above(self) -> Above {
        if !self.mount.is_null() && self.dentry == self.mount.root() {
            let private = self.mount.0 - offset(Field::MountPublic);
            let parent = read::<u64, false>(private, Field::MountParent);
            if parent == private {
                return Above::Nothing;
            }
            let dentry = Dentry(read::<u64, false>(private, Field::MountPoint));
            let mount = Mount(parent + offset(Field::MountPublic));
            return Above::MountPoint(Self { dentry, mount });
        }
        let parent = self.dentry.parent();
        if parent == self.dentry { Above::Nothing } else { Above::Parent(parent) }
    }
}

impl Path<true> {
    #[inline(always)]
    pub fn place(self) -> Place {
        let path = self.distrusted();
        Place::new(path.dentry(), path.mount())
    }
}

impl<const TYPED: bool> File<TYPED> {
    #[inline(always)]
    pub fn place(self) -> Place {
        Place { dentry: self.dentry().untyped(), mount: self.mount().untyped() }
    }
}
