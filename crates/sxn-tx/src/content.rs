//! Compares and copies files' data, and leaves their holes alone.

use std::fs::File;
use std::hash::Hasher;
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, FileType, OFlags, SeekFrom, fallocate, seek};
use rustix::io::Errno;
use twox_hash::XxHash3_64;

use crate::allocation;
use crate::node::Node;

const BLOCK: u64 = 128 << 10;
const PART: u64 = 8 << 20;

/// The ranges that are no holes.
pub fn extents(file: &File) -> io::Result<Vec<Range<u64>>> {
    let mut extents: Vec<Range<u64>> = Vec::new();
    loop {
        let start = match seek(file, SeekFrom::Data(extents.last().map_or(0, |last| last.end))) {
            Err(Errno::NXIO) => return Ok(extents),
            start => start?,
        };
        extents.push(start..seek(file, SeekFrom::Hole(start))?);
    }
}

pub fn is_zeros(file: &File, range: Range<u64>) -> io::Result<bool> {
    for start in range.clone().step_by(BLOCK as usize) {
        let mut block = vec![0; BLOCK.min(range.end - start) as usize];
        file.read_exact_at(&mut block, start)?;
        if block.iter().any(|byte| *byte != 0) {
            return Ok(false);
        }
    }
    Ok(true)
}

pub fn target(link: &Node) -> io::Result<Vec<u8>> {
    Ok(rustix::fs::readlinkat(link, "", Vec::new())?.into_bytes())
}

/// For two files of one kind.
pub fn differs(one: &Node, other: &Node) -> io::Result<bool> {
    let device = |node: &Node| (node.stat.stx_rdev_major, node.stat.stx_rdev_minor);
    match one.kind() {
        FileType::Symlink => return Ok(target(one)? != target(other)?),
        FileType::RegularFile if one.stat.stx_size != other.stat.stx_size => return Ok(true),
        FileType::RegularFile => {}
        _ => return Ok(device(one) != device(other)),
    }
    let [one, other] = [one.open(OFlags::RDONLY)?, other.open(OFlags::RDONLY)?];
    let mut ranges = extents(&one)?;
    ranges.extend(Some(extents(&other)?).filter(|others| *others != ranges).unwrap_or_default());
    for range in ranges {
        for start in range.clone().step_by(BLOCK as usize) {
            let read = |file: &File| {
                let mut block = vec![0; BLOCK.min(range.end - start) as usize];
                file.read_exact_at(&mut block, start).map(|()| block)
            };
            if read(&one)? != read(&other)? {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// Changes with a file's data, a link's target or a device's number, but not with holes.
pub fn digest(node: &Node) -> io::Result<u64> {
    let stat = &node.stat;
    match node.kind() {
        FileType::RegularFile => {}
        FileType::Symlink => return Ok(XxHash3_64::oneshot(&target(node)?)),
        _ => return Ok(u64::from(stat.stx_rdev_major) << 32 | u64::from(stat.stx_rdev_minor)),
    }
    if stat.stx_size == 0 {
        return Ok(0);
    }
    let opened;
    let file = match node.reader() {
        Some(file) => file,
        None => {
            opened = node.open(OFlags::RDONLY | OFlags::NONBLOCK)?;
            &opened
        }
    };
    let mut block = vec![0; BLOCK.min(stat.stx_size) as usize];
    if stat.stx_size <= BLOCK {
        file.read_exact_at(&mut block, 0)?;
        return Ok(XxHash3_64::oneshot(&block));
    }
    let mut hasher = XxHash3_64::with_seed(stat.stx_size);
    let mut next = 0;
    for extent in extents(file)? {
        next = next.max(extent.start / BLOCK * BLOCK);
        while next < extent.end.min(stat.stx_size) {
            let block = &mut block[..BLOCK.min(stat.stx_size - next) as usize];
            file.read_exact_at(block, next)?;
            if block.iter().any(|byte| *byte != 0) {
                hasher.write_u64(next);
                hasher.write(block);
            }
            next += BLOCK;
        }
    }
    Ok(hasher.finish())
}

/// Writes over `to`, which a reader so never finds empty. It can be done again after a crash.
pub fn overwrite(to: &Node, from: &Node) -> io::Result<()> {
    overwrite_in_parts(to, from, || Ok(()))
}

/// `mark` is called first, and again whenever much has been written.
pub fn overwrite_in_parts(
    to: &Node,
    from: &Node,
    mark: impl Fn() -> io::Result<()>,
) -> io::Result<()> {
    mark()?;
    let mut unmarked = 0;
    let mut source = from.open(OFlags::RDONLY | OFlags::NONBLOCK)?;
    let mut sink = to.open(OFlags::RDWR)?;
    let size = from.stat.stx_size;
    let mut done = 0;
    // Space that is allocated and unwritten has to stay.
    let old = allocation::written(&sink)?;
    for extent in extents(&source)?.into_iter().chain(std::iter::once(size..size)) {
        let stale = old[old.partition_point(|old| old.end <= done)..].iter();
        for old in stale.take_while(|old| old.start.max(done) < extent.start) {
            let start = old.start.max(done);
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            fallocate(&sink, punch, start, old.end.min(extent.start) - start)?;
        }
        source.seek(io::SeekFrom::Start(extent.start))?;
        sink.seek(io::SeekFrom::Start(extent.start))?;
        for start in extent.clone().step_by(PART as usize) {
            unmarked += io::copy(&mut (&source).take(PART.min(extent.end - start)), &mut sink)?;
            if unmarked >= PART {
                mark()?;
                unmarked = 0;
            }
        }
        done = extent.end;
    }
    // Even to the same length, this would free what is allocated past the end.
    if sink.metadata()?.len() != size {
        sink.set_len(size)?;
    }
    allocation::carry(&source, &sink)
}
