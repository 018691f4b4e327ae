//! The numbers by which kinds of filesystem are known.

pub const BTRFS: u64 = 0x9123_683e;
pub const CGROUP: u64 = 0x27_e0eb;
pub const CGROUP2: u64 = 0x6367_7270;
pub const EXT4: u64 = 0xef53;
pub const F2FS: u64 = 0xf2f5_2010;
pub const FUSE: u64 = 0x6573_5546;
pub const HUGETLBFS: u64 = 0x9584_58f6;
pub const OVERLAYFS: u64 = 0x794c_7630;
pub const PIPEFS: u64 = 0x5049_5045;
pub const PROC: u64 = 0x9fa0;
pub const RAMFS: u64 = 0x8584_58f6;
pub const SYSFS: u64 = 0x6265_6572;
pub const TMPFS: u64 = 0x0102_1994;
pub const XFS: u64 = 0x5846_5342;
pub const ZFS: u64 = 0x2fc1_2fc1;

/// Whether the files of such a filesystem are settings of the kernel's, as only some in `/proc`
/// are.
#[inline(always)]
pub const fn holds_settings(magic: u64) -> bool {
    matches!(magic, SYSFS | CGROUP | CGROUP2)
}

/// Whether the kernel makes up what its files hold.
#[inline(always)]
pub const fn is_kernels(magic: u64) -> bool {
    magic == PROC || holds_settings(magic)
}
