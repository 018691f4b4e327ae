//! Mappings of files, through which data moves with no call. A private one too shows later writes
//! to its file.
//!
//! When a process is tainted, it labels the mapped files that it can write. When any mapped file is
//! labelled, every process looks at its own before its next output.

use sxn_common::areas::{Step, Walk};
use sxn_common::control::Counter;
use sxn_common::secrets::{Label, Mark, Word};

use super::marks::{key, may_be_labelled, word};
use super::scratch::{self, Scratch};
use super::{intake, outflow, twins};
use crate::control;
use crate::kernel::code::Area;
use crate::kernel::fs::{FILE_TYPE, REGULAR};
use crate::kernel::maps::TaskStorage;
use crate::kernel::program::{PASS, repeat};
use crate::kernel::task::{Memory, Task};

/// Of an area: it was mapped as shared, and from a file that is open for writing.
const MAY_SHARE: u64 = 0x80;
const SHARED: u64 = 0x8;
/// The most that `bpf_loop` takes, which is enough for a million areas.
const STEPS: u32 = 1 << 23;
/// In place of an area: the walk is over, and has met all areas or may have missed some.
const END: u64 = 1;
const LOST: u64 = 2;

map! {
    /// The [`Word::MappingEpoch`] at which no mapped file had a label that the process lacked. At
    /// its first thread.
    static SEEN_EPOCHS: TaskStorage<u64>;
}

map! {
    static AREA_WALKS: TaskStorage<Walk>;
}

#[inline(always)]
fn seen_epoch() -> u64 {
    let leader = Task::current().leader();
    if leader.storage() == 0 { 0 } else { SEEN_EPOCHS.of(leader).map_or(0, |epoch| *epoch) }
}

/// Without storage the process only looks again.
#[inline(always)]
fn set_seen_epoch(leader: Task<true>, epoch: u64) {
    if let Some(seen) = SEEN_EPOCHS.make(leader) {
        *seen = epoch;
    }
}

#[inline(always)]
pub fn inherit(child: Task<true>) {
    if word(Word::MappingEpoch) == 0 {
        return;
    }
    let seen = seen_epoch();
    if seen != 0 {
        set_seen_epoch(child, seen);
    }
}

global! {
    /// Takes one step. Gives an area that maps a regular file, or zero, [`END`] or [`LOST`].
    fn next_mapping(walk: &mut Walk;) -> u64 {
        let memory = Memory::current();
        if memory.is_null() {
            return END;
        }
        match walk.step(&memory) {
            Step::Area(area) => {
                let file = Area::<false>(area).file();
                let is_mapping = !file.is_null() && file.inode().mode() & FILE_TYPE == REGULAR;
                if is_mapping { area } else { 0 }
            }
            Step::Nothing => 0,
            Step::End => END,
            Step::Lost => {
                control::count(Counter::Unfollowed);
                LOST
            }
        }
    }
}

/// Goes on for as long as `visit` gives true. Sets `scratch.has_met_all`.
#[inline(always)]
fn each_mapping(scratch: &mut Scratch, mut visit: impl FnMut(&mut Scratch, Area) -> bool) {
    scratch.has_met_all = 0;
    let Some(walk) = AREA_WALKS.make(Task::current()) else {
        return control::count(Counter::Unfollowed);
    };
    walk.begin();
    repeat(STEPS, move |_| match next_mapping(walk) {
        0 => true,
        END => {
            scratch.has_met_all = 1;
            false
        }
        LOST => false,
        area => visit(scratch, Area(area)),
    });
}

global! {
    /// Adds a finding if `scratch.mark` must not go to one of the files that the process can write.
    pub fn examine_all(scratch: &mut Scratch;) -> u32 {
        each_mapping(scratch, |scratch, area| {
            if area.flags() & SHARED != 0 {
                scratch.take_up_file(area.file());
                outflow::examine(scratch);
            }
            scratch.rule == 0
        });
        0
    }
}

global! {
    pub fn label_all(scratch: &mut Scratch;) -> u32 {
        each_mapping(scratch, |scratch, area| {
            if area.flags() & SHARED == 0 {
                return true;
            }
            scratch.take_up_file(area.file());
            let was_bare = !intake::is_labelled(scratch.thing.key);
            outflow::has_written(scratch);
            if was_bare && scratch.path.length == 0 {
                twins::note_area(scratch.thing.key);
            }
            true
        });
        0
    }
}

/// A twin inherits private mappings, so it too sees what a tainted process writes to their files.
#[inline(always)]
fn unseen(area: Area) -> Option<&'static Label> {
    let inode = area.file().inode();
    if !may_be_labelled(inode) {
        return None;
    }
    let key = key(inode);
    if area.flags() & MAY_SHARE != 0 {
        return intake::news(key);
    }
    intake::notable(key).filter(|label| label.derived.policies != 0 || intake::news(key).is_some())
}

global! {
    /// Gathers in `scratch.label` what the mapped files have that may taint the process, and takes
    /// up the last of those.
    fn survey(scratch: &mut Scratch;) -> u32 {
        scratch.label.own = 0;
        scratch.label.derived = Mark::default();
        scratch::describe(scratch);
        each_mapping(scratch, |scratch, area| {
            if let Some(label) = unseen(area)
                && scratch.process().may_take(label.derived.by)
            {
                scratch.label.derived.absorb(&label.derived, !label.own);
                scratch.label.own |= label.own;
                scratch.take_up_file(area.file());
            }
            true
        });
        0
    }
}

/// Taints the process with what it can see in its mappings. That comes before any output.
#[inline(always)]
pub fn catch_up() -> u32 {
    let epoch = word(Word::MappingEpoch);
    if epoch == 0 || seen_epoch() == epoch {
        return PASS;
    }
    scratch::with(|scratch| {
        survey(scratch);
        let has_met_all = scratch.has_met_all != 0;
        let Label { own, derived, .. } = scratch.label;
        intake::has_read(scratch, own, &derived);
        // No ticket is good for as long as the twin may see it too.
        if has_met_all && (derived.policies == 0 || twins::own_pair().is_none()) {
            set_seen_epoch(Task::current().leader(), epoch);
        }
        PASS
    })
}
