//! Compares and copies files' data, and leaves their holes alone.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, FileType, OFlags, SeekFrom, fallocate, seek};
use rustix::io::Errno;

use crate::node::Node;

const BLOCK: u64 = 128 << 10;

fn extents(file: &File) -> io::Result<Vec<Range<u64>>> {
    let mut extents: Vec<Range<u64>> = Vec::new();
    loop {
        let start = match seek(file, SeekFrom::Data(extents.last().map_or(0, |last| last.end))) {
            Err(Errno::NXIO) => return Ok(extents),
            start => start?,
        };
        extents.push(start..seek(file, SeekFrom::Hole(start))?);
    }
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

/// Writes over `to`, which a reader so never finds empty. It can be done again after a crash.
pub fn overwrite(to: &Node, from: &Node) -> io::Result<()> {
    let mut source = from.open(OFlags::RDONLY)?;
    let mut sink = to.open(OFlags::WRONLY)?;
    let size = from.stat.stx_size;
    let mut done = 0;
    let old = extents(&sink)?;
    for extent in extents(&source)?.into_iter().chain(std::iter::once(size..size)) {
        // Space that is allocated and unwritten looks like a hole, and has to stay.
        let stale = old[old.partition_point(|old| old.end <= done)..].iter();
        for old in stale.take_while(|old| old.start.max(done) < extent.start) {
            let start = old.start.max(done);
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            fallocate(&sink, punch, start, old.end.min(extent.start) - start)?;
        }
        source.seek(io::SeekFrom::Start(extent.start))?;
        sink.seek(io::SeekFrom::Start(extent.start))?;
        io::copy(&mut (&source).take(extent.end - extent.start), &mut sink)?;
        done = extent.end;
    }
    sink.set_len(size)
}
