//! The flags that `chattr` sets.

use std::fs::File;
use std::io;

use nix::libc::BTRFS_SUPER_MAGIC;
use rustix::fs::{IFlags, Mode, OFlags, fstatfs, ioctl_getflags, ioctl_setflags, openat};

use crate::node::Node;

const SECURE_DELETION: u32 = 0x1;
const UNDELETABLE: u32 = 0x2;
const COMPRESSED: u32 = 0x4;
const SYNCHRONOUS: u32 = 0x8;
const NO_DUMP: u32 = 0x40;
const NO_ATIME: u32 = 0x80;
const NOT_COMPRESSED: u32 = 0x400;
const JOURNALLED: u32 = 0x4000;
const NO_TAIL: u32 = 0x8000;
const SYNCHRONOUS_DIRECTORY: u32 = 0x1_0000;
const TOP_DIRECTORY: u32 = 0x2_0000;
pub const NO_COPY_ON_WRITE: u32 = 0x80_0000;
const DIRECT_ACCESS: u32 = 0x200_0000;
pub const PROJECT: u32 = 0x2000_0000;
const CASE_FOLDED: u32 = 0x4000_0000;

/// Those that a new file gets from its directory, and those that a new directory gets.
pub const FOR_FILES: u32 = SECURE_DELETION
    | UNDELETABLE
    | COMPRESSED
    | SYNCHRONOUS
    | NO_DUMP
    | NO_ATIME
    | NOT_COMPRESSED
    | NO_TAIL
    | NO_COPY_ON_WRITE;
const FOR_DIRECTORIES: u32 = FOR_FILES | SYNCHRONOUS_DIRECTORY;
/// Those that a commit changes on an existing file, and those for which that could fail.
pub const CARRIED: u32 = FOR_DIRECTORIES | TOP_DIRECTORY;
pub const NOT_CARRIED: u32 = JOURNALLED | DIRECT_ACCESS | PROJECT | CASE_FOLDED;
/// Those that overlayfs does not give to a copy.
pub const NOT_COPIED: u32 = CARRIED & !(SYNCHRONOUS | NO_ATIME);

fn open(node: &Node) -> io::Result<File> {
    node.open(OFlags::RDONLY | OFlags::NONBLOCK)
}

/// Those that a new directory gets from this one.
pub fn inherited(directory: &Node) -> io::Result<u32> {
    let is_btrfs = fstatfs(directory)?.f_type == BTRFS_SUPER_MAGIC;
    Ok(if is_btrfs { COMPRESSED | NOT_COMPRESSED | NO_COPY_ON_WRITE } else { FOR_DIRECTORIES })
}

/// Zero for what has none.
pub fn of(node: &Node) -> io::Result<u32> {
    if !node.is_file() && !node.is_directory() {
        return Ok(0);
    }
    Ok(ioctl_getflags(open(node)?).map_or(0, |flags| flags.bits()))
}

/// Sets those that are [`CARRIED`].
pub fn set(node: &Node, flags: u32) -> io::Result<()> {
    let present = of(node)?;
    let wanted = present & !CARRIED | flags & CARRIED;
    if wanted != present {
        ioctl_setflags(open(node)?, IFlags::from_bits_retain(wanted))?;
    }
    Ok(())
}

/// Adds flags to something new in `store`.
pub fn add(node: &Node, flags: u32, store: &Node) -> io::Result<()> {
    let present = of(node)?;
    if flags & !present & NO_COPY_ON_WRITE == 0 || !node.is_file() || node.stat.stx_size == 0 {
        return set(node, present | flags);
    }
    // Btrfs takes this flag only while a file is empty.
    let attributes = crate::attributes::Attributes::of(node)?;
    let spare = openat(store, ".", OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC, Mode::RUSR)?;
    let spare = Node::new(spare)?;
    crate::content::overwrite(&spare, node)?;
    node.open(OFlags::WRONLY)?.set_len(0)?;
    set(node, present | flags)?;
    crate::content::overwrite(node, &spare.again()?)?;
    attributes.give(&node.again()?)
}
