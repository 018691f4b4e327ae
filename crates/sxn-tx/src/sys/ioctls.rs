//! What only an `ioctl` tells of a file.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use bytemuck::{Pod, Zeroable};
use nix::errno::Errno;
use nix::libc;

/// `number` is without the argument's size, which the kernel then takes from `T`.
fn call<T: Pod>(file: &File, number: u64, argument: &mut T) -> Result<(), Errno> {
    let request = number | (size_of::<T>() as u64) << 16;
    // SAFETY: the request has the argument's size, and any bytes are a `T`.
    Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), request, &raw mut *argument) }).map(drop)
}

/// A range of a file that has space on the disk, and whether it is yet to be written.
type Allocated = (Range<u64>, bool);

/// `None` where the filesystem does not tell.
pub fn allocated(file: &File) -> io::Result<Option<Vec<Allocated>>> {
    const FIEMAP: u64 = 0xc020_660b;
    const UNWRITTEN: u32 = 0x800;
    const BATCH: usize = 32;

    #[derive(Clone, Copy, Pod, Zeroable)]
    #[repr(C)]
    struct Extent {
        start: u64,
        physical: u64,
        length: u64,
        reserved: [u64; 2],
        flags: u32,
        padding: [u32; 3],
    }

    #[derive(Clone, Copy, Pod, Zeroable)]
    #[repr(C)]
    struct Request {
        start: u64,
        length: u64,
        flags: u32,
        found: u32,
        room: u32,
        reserved: u32,
        extents: [Extent; BATCH],
    }

    let mut all: Vec<Allocated> = Vec::new();
    loop {
        let start = all.last().map_or(0, |(range, _)| range.end);
        let length = u64::MAX - start;
        let mut request = Request { start, length, room: BATCH as u32, ..Request::zeroed() };
        // SAFETY: the kernel writes at most `room` extents after the header.
        match Errno::result(unsafe { libc::ioctl(file.as_raw_fd(), FIEMAP, &raw mut request) }) {
            Err(Errno::EOPNOTSUPP) => return Ok(None),
            called => called?,
        };
        for extent in request.extents.iter().take(request.found as usize) {
            all.push((extent.start..extent.start + extent.length, extent.flags & UNWRITTEN != 0));
        }
        if (request.found as usize) < BATCH {
            return Ok(Some(all));
        }
    }
}

/// A file's project and its hints for the size of extents, where the filesystem has those.
pub fn project_and_hints(file: &File) -> Option<[u32; 3]> {
    const FSGETXATTR: u64 = 0x8000_581f;
    let mut words = [0u32; 7];
    call(file, FSGETXATTR, &mut words).ok()?;
    let [_flags, extent_size, _extents, project, copied_extent_size, ..] = words;
    Some([project, extent_size, copied_extent_size])
}

/// For the top of a Btrfs subvolume.
pub fn is_read_only_subvolume(top: &File) -> io::Result<bool> {
    const SUBVOL_GETFLAGS: u64 = 0x8000_9419;
    const READ_ONLY: u64 = 1 << 1;
    let mut flags = 0u64;
    call(top, SUBVOL_GETFLAGS, &mut flags)?;
    Ok(flags & READ_ONLY != 0)
}

/// The Btrfs subvolumes that lie directly in the one of `directory`, by their paths beneath that.
pub fn subvolumes(directory: &File) -> io::Result<Vec<PathBuf>> {
    const GET_SUBVOL_ROOTREF: u64 = 0xc000_943d;
    const INO_LOOKUP_USER: u64 = 0xc000_943e;

    #[derive(Clone, Copy, Pod, Zeroable)]
    #[repr(C)]
    struct References {
        /// The kernel moves this on.
        least_id: u64,
        /// The id of each subvolume, and the inode number of the directory that holds it.
        items: [[u64; 2]; 255],
        count: u8,
        padding: [u8; 7],
    }

    #[derive(Clone, Copy, Pod, Zeroable)]
    #[repr(C)]
    struct Lookup {
        directory: u64,
        subvolume: u64,
        name: [u8; 256],
        path: [u8; 3824],
    }

    fn text(bytes: &[u8]) -> &Path {
        OsStr::from_bytes(CStr::from_bytes_until_nul(bytes).map_or(&[], CStr::to_bytes)).as_ref()
    }

    let mut paths = Vec::new();
    let mut references = References::zeroed();
    loop {
        let has_more = match call(directory, GET_SUBVOL_ROOTREF, &mut references) {
            Err(Errno::EOVERFLOW) => true,
            called => called.map(|()| false)?,
        };
        for &[subvolume, holder] in &references.items[..references.count.into()] {
            let mut lookup = Lookup { directory: holder, subvolume, ..Lookup::zeroed() };
            // This fails for one that lies elsewhere than beneath `directory`, or has gone.
            if call(directory, INO_LOOKUP_USER, &mut lookup).is_ok() {
                paths.push(text(&lookup.path).join(text(&lookup.name)));
            }
        }
        if !has_more {
            return Ok(paths);
        }
    }
}
