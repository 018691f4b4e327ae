//! The space that a file has on the disk: what `fallocate` adds, and the holes that it punches.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{FallocateFlags, OFlags, fallocate};

use crate::content::extents;
use crate::node::Node;
use crate::sys::ioctls;

const PAGE: u64 = 4096;

/// They are sorted, and do not overlap.
type Ranges = Vec<Range<u64>>;

fn without(ranges: &[Range<u64>], gaps: &[Range<u64>]) -> Ranges {
    let mut rest = Vec::new();
    for range in ranges {
        let mut start = range.start;
        let first = gaps.partition_point(|gap| gap.end <= start);
        for gap in gaps[first..].iter().take_while(|gap| gap.start < range.end) {
            rest.push(start..gap.start);
            start = gap.end;
        }
        rest.push(start..range.end);
    }
    rest.retain(|range| !range.is_empty());
    rest
}

struct Space {
    all: Ranges,
    unwritten: Ranges,
    /// Some is missing from both. tmpfs tells how much a file has, but not where.
    is_partial: bool,
}

impl Space {
    fn of(file: &File) -> io::Result<Self> {
        if let Some(extents) = ioctls::allocated(file)? {
            let unwritten = extents.iter().filter(|(_, is_unwritten)| *is_unwritten);
            let unwritten = unwritten.map(|(range, _)| range.clone()).collect();
            let all = extents.into_iter().map(|(range, _)| range).collect();
            return Ok(Self { all, unwritten, is_partial: false });
        }
        let metadata = file.metadata()?;
        let bytes = 512 * metadata.blocks();
        let mut data = extents(file)?;
        data.iter_mut().for_each(|range| range.end = range.end.next_multiple_of(PAGE));
        if bytes < metadata.len() {
            let is_partial = data.iter().map(|range| range.end - range.start).sum::<u64>() < bytes;
            return Ok(Self { all: data, unwritten: Vec::new(), is_partial });
        }
        let all: Ranges = std::iter::once(0..bytes).collect();
        Ok(Self { unwritten: without(&all, &data), all, is_partial: false })
    }
}

/// The ranges that hold data. Unwritten space can look like that once it has been read.
pub fn written(file: &File) -> io::Result<Ranges> {
    let data = extents(file)?;
    if data.is_empty() {
        return Ok(data);
    }
    // Data that waits for the disk can lie in an extent that is unwritten as yet.
    let mut empty = Vec::new();
    for range in without(&data, &without(&data, &Space::of(file)?.unwritten)) {
        if crate::content::is_zeros(file, range.clone())? {
            empty.push(range);
        }
    }
    Ok(without(&data, &empty))
}

#[derive(PartialEq)]
pub enum Comparison {
    Same,
    /// The copy has space that the original lacks, or a hole where that has data.
    Differs,
    /// The copy has space in places that the filesystem does not tell.
    Unknown,
}

/// For a regular file and overlayfs's copy of it, which gets none of its unwritten space.
pub fn compare(original: &Node, copy: &Node) -> io::Result<Comparison> {
    if original.stat.stx_blocks == 0 && copy.stat.stx_blocks == 0 {
        return Ok(Comparison::Same);
    }
    let original = original.open(OFlags::RDONLY | OFlags::NONBLOCK)?;
    let copy = copy.open(OFlags::RDONLY)?;
    let old = Space::of(&original)?;
    let new = Space::of(&copy)?;
    if new.is_partial {
        return Ok(Comparison::Unknown);
    }
    // A copy fills some holes with zeros, which count as unwritten until they reach the disk.
    let data = extents(&copy)?;
    let added = without(&without(&new.unwritten, &old.all), &data);
    let punched = without(&without(&extents(&original)?, &old.unwritten), &data);
    Ok(if added.is_empty() && punched.is_empty() { Comparison::Same } else { Comparison::Differs })
}

/// Gives `to` the unwritten space of `from`.
pub fn carry(from: &File, to: &File) -> io::Result<()> {
    let unwritten = Space::of(from)?.unwritten;
    if unwritten.is_empty() {
        return Ok(());
    }
    for range in without(&unwritten, &Space::of(to)?.all) {
        fallocate(to, FallocateFlags::KEEP_SIZE, range.start, range.end - range.start)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn ranges(bits: u32) -> Ranges {
        let mut ranges = Ranges::new();
        for at in (0..32).filter(|at| bits >> at & 1 != 0) {
            match ranges.last_mut() {
                Some(last) if last.end == at => last.end += 1,
                _ => ranges.push(at..at + 1),
            }
        }
        ranges
    }

    proptest! {
        #[test]
        fn gaps_are_taken_out(all: u32, gaps: u32) {
            prop_assert_eq!(without(&ranges(all), &ranges(gaps)), ranges(all & !gaps));
        }
    }
}
