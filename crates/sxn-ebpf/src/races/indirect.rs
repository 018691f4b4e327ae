//! Finds the suspects of a walk that has followed no link of theirs.

use sxn_common::hash::mix;
use sxn_common::limits::DEPTH;

use super::{held, moves, names, resolved, resolving};
use crate::control::SEED;
use crate::kernel::fs::{Above, Filename, Inode, Name, Place};
use crate::kernel::memory::probe;
use crate::kernel::program::repeat;
use crate::kernel::task::Task;

/// How a walk has ended.
pub mod ending {
    /// At an object that is not opened.
    pub const FOUND: u32 = 0;
    pub const MISSING: u32 = 1;
    /// At a name that is opened, made or removed.
    pub const USED: u32 = 2;
}

/// A name in a directory, whether or not anything is there.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Spot {
    pub directory: Place,
    /// Its hash. Zero for the root, which is its own directory.
    pub name: u64,
    /// Null if that is not known.
    pub object: Inode,
}

impl Spot {
    #[inline(always)]
    pub fn named(directory: Place, name: Name) -> Self {
        Self { directory, name: names::hash(name), object: Inode(0) }
    }

    #[inline(always)]
    pub fn of(object: Place) -> Self {
        let mut spot = Self { directory: object, name: 0, object: Inode(0) };
        step_out(&mut spot);
        spot
    }

    #[inline(always)]
    pub fn key(&self) -> u64 {
        mix(self.directory.dentry.inode().hash(SEED.load()), self.name)
    }
}

global! {
    /// Moves a spot to that of its directory.
    pub fn step_out(spot: &mut Spot;) -> u32 {
        const STACKED_MOUNTS: usize = 4;
        spot.object = spot.directory.dentry.inode();
        spot.name = 0;
        for _ in 0..STACKED_MOUNTS {
            if leave_mount(&mut spot.directory) == 0 {
                break;
            }
        }
        if let Above::Parent(parent) = spot.directory.above() {
            spot.name = names::hash(spot.directory.dentry.name());
            spot.directory.dentry = parent;
        }
        0
    }
}

global! {
    /// Gives zero unless the place was the root of a mount.
    fn leave_mount(place: &mut Place;) -> u32 {
        let Above::MountPoint(covered) = place.above() else { return 0 };
        *place = covered;
        1
    }
}

global! {
    /// The same several times, but no further than the root.
    pub fn step_out_by(spot: &mut Spot; steps: u32) -> u32 {
        repeat(steps.min(DEPTH), move |_| step_out(spot) == 0 && spot.name != 0);
        0
    }
}

/// Comes at the end of a walk that has arrived, before its trail is finished.
#[inline(always)]
pub fn check_climb(descriptor: u32, filename: u64) {
    if held::has_moves() {
        moves::suspect_climb(descriptor, filename);
    }
}

/// The same for any walk. `spot` is asked for only if that matters.
#[inline(always)]
pub fn end_walk(how: u32, filename: u64, spot: impl FnOnce() -> Spot) {
    let task = Task::current();
    if !resolving::is_under_way(task) && resolved::has_any() == 0 {
        return;
    }
    let mut spot = spot();
    let is_absolute = u32::from(probe::<u8>(Filename::<false>(filename).text()) == b'/');
    resolving::note_look(&mut spot, how, filename, is_absolute);
    if how != ending::MISSING {
        resolved::suspect_resolved(&mut spot, is_absolute);
    }
}
