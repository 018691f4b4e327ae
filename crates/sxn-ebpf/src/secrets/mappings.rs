//! Mappings of files, through which data moves with no call. A private one too shows later writes
//! to its file.
//!
//! Each process remembers where it has made some. When it is tainted, it labels those that it can
//! write. When any mapped file is labelled, every process looks at its own again before its next
//! output.

use sxn_common::control::Counter;
use sxn_common::limits::MAPPINGS;
use sxn_common::secrets::{Label, Mark, Word};

use super::marks::{key, word};
use super::scratch::{self, Scratch};
use super::{intake, outflow, twins};
use crate::control;
use crate::kernel::code::{Area, find_area};
use crate::kernel::fs::{FILE_TYPE, File, MAP_SHARED, REGULAR};
use crate::kernel::maps::TaskStorage;
use crate::kernel::memory::{assign, at_most};
use crate::kernel::program::{PASS, errno, repeat};
use crate::kernel::task::{RESTART, Task, prepare_restart};

/// Of an area: it was mapped as shared, and from a file that is open for writing.
const MAY_SHARE: u64 = 0x80;
const SHARED: u64 = 0x8;
const MAP_ANONYMOUS: u64 = 0x20;
/// The kinds of mapping. Each has its own places, so that none crowds out another.
const WRITABLE: u32 = 0;
const READABLE: u32 = 1;
const PRIVATE: u32 = 2;
const KINDS: usize = 3;
const PLACES: usize = KINDS * MAPPINGS;
/// In place of a file: another thread is changing the areas.
const BUSY: u64 = 1;

map! {
    /// At the process's first thread.
    static MAPPINGS_V1: TaskStorage<Mappings>;
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Mappings {
    /// The [`Word::MappingEpoch`] at which none of them had a label that the process lacked.
    seen: u64,
    /// How many it has made of each kind.
    counts: [u32; KINDS.next_multiple_of(2)],
    addresses: [u64; PLACES],
}

#[inline(always)]
fn own() -> Option<&'static mut Mappings> {
    let leader = Task::current().leader();
    if leader.storage() == 0 { None } else { MAPPINGS_V1.of(leader) }
}

/// Whether the current call maps data. Loaders mark what they map with `MAP_DENYWRITE`.
#[inline(always)]
pub fn is_mapping_data() -> bool {
    const MMAP: u64 = 9;
    /// Of 32-bit programs. The 64-bit call of this number maps nothing.
    const MMAP2: u64 = 192;
    const MAP_DENYWRITE: u64 = 0x800;
    let registers = Task::current().registers();
    let flags = match registers.call() {
        MMAP => registers.arguments(false)[3],
        MMAP2 => registers.arguments(true)[3],
        _ => return false,
    };
    flags & (MAP_ANONYMOUS | MAP_DENYWRITE) == 0
}

/// A private area counts only if it `is_data`, or a process's libraries would take all the places.
#[inline(always)]
pub fn note(leader: Task<true>, area: Area<true>, is_data: bool) {
    let flags = area.flags();
    let start = area.start();
    let is_private = flags & MAY_SHARE == 0;
    if is_private && !is_data || area.file().untyped().inode().mode() & FILE_TYPE != REGULAR {
        return;
    }
    let Some(mappings) = MAPPINGS_V1.make(leader) else {
        return control::count(Counter::Unfollowed);
    };
    let kind = if flags & SHARED != 0 { WRITABLE } else { READABLE };
    remember(mappings, start, if is_private { PRIVATE } else { kind });
}

/// The same as [`note`] for the area that the current call is about to make at `start`.
#[inline(always)]
pub fn expect(start: u64) {
    const SHMAT: u64 = 30;
    const SHM_RDONLY: u64 = 0o10000;
    let task = Task::current();
    let [_, _, third, flags, descriptor, _] = task.registers().arguments(task.in_32_bit_call());
    let kind = if task.registers().call() == SHMAT && !task.in_32_bit_call() {
        if third & SHM_RDONLY == 0 { WRITABLE } else { READABLE }
    } else if !task.in_mmap_call() || flags & MAP_SHARED == 0 && !is_mapping_data() {
        return;
    } else if flags & MAP_ANONYMOUS != 0 {
        WRITABLE
    } else {
        let file = task.file(descriptor as u32);
        match () {
            () if file.inode().mode() & FILE_TYPE != REGULAR => return,
            () if flags & MAP_SHARED == 0 => PRIVATE,
            () if file.is_for_writing() => WRITABLE,
            () => READABLE,
        }
    };
    match MAPPINGS_V1.make(task.leader()) {
        Some(mappings) => _ = remember(mappings, start, kind),
        None => control::count(Counter::Unfollowed),
    }
}

/// If the current call is `mremap`, its area is about to be at `start`.
#[inline(always)]
pub fn follow_move(start: u64) {
    const DONTUNMAP: u64 = 4;
    let task = Task::current();
    let is_narrow = task.in_32_bit_call();
    let mremap = if is_narrow { 163 } else { 25 };
    if task.registers().call() != mremap {
        return;
    }
    let [old, old_length, _, flags, ..] = task.registers().arguments(is_narrow);
    let old_stays = old_length == 0 || flags & DONTUNMAP != 0;
    if let Some(mappings) = own() {
        move_address(mappings, old, start, old_stays.into());
    }
}

global! {
    fn move_address(mappings: &mut Mappings; old: u64, new: u64, old_stays: u32) -> u32 {
        repeat(PLACES as u32, move |index| {
            let address = &mut mappings.addresses[at_most(index, PLACES - 1)];
            if *address == old && old_stays == 0 {
                *address = new;
            } else if *address == old {
                remember(mappings, new, index / MAPPINGS as u32);
            }
            true
        });
        0
    }
}

global! {
    fn remember(mappings: &mut Mappings; start: u64, kind: u32) -> u32 {
        let first = kind * MAPPINGS as u32;
        let count = mappings.counts[at_most(kind, KINDS - 1)];
        let addresses = &mappings.addresses;
        let is_known = repeat(count.min(MAPPINGS as u32) + 1, move |index| {
            index >= count
                || addresses[at_most(first + index % MAPPINGS as u32, PLACES - 1)] != start
        });
        if !is_known {
            mappings.addresses[at_most(first + count % MAPPINGS as u32, PLACES - 1)] = start;
            mappings.counts[at_most(kind, KINDS - 1)] = count.wrapping_add(1);
        }
        0
    }
}

#[inline(always)]
pub fn inherit(child: Task<true>) {
    if let Some(own) = own() {
        MAPPINGS_V1
            .make(child)
            .map_or_else(|| control::count(Counter::Unfollowed), |copy| assign(copy, own));
    }
}

global! {
    /// The file of a remembered mapping that is still there, or zero, or [`BUSY`].
    fn mapped_file(; index: u32) -> u64 {
        let Some(address) =
            own().map(|own| own.addresses[at_most(index, PLACES - 1)]).filter(|at| *at != 0)
        else {
            return 0;
        };
        let needed = if index < MAPPINGS as u32 { SHARED } else { u64::MAX };
        let mut file = 0;
        let has_looked = find_area(address, |area| {
            file = area.file().0 & u64::from(area.flags() & needed != 0).wrapping_neg()
        });
        if has_looked { file } else { BUSY }
    }
}

#[inline(always)]
fn try_again() -> u32 {
    if !Task::current().in_io_uring() && prepare_restart() { RESTART } else { errno::EINTR }
}

global! {
    /// Adds a finding if `scratch.mark` must not go to one of the files that the process can write.
    pub fn examine_all(scratch: &mut Scratch;) -> u32 {
        scratch.bits = 0;
        let again = &mut *scratch;
        repeat(own().map_or(0, |own| own.counts[0].min(MAPPINGS as u32)), move |index| {
            match mapped_file(index) {
                0 => {}
                BUSY => again.bits = BUSY,
                file => {
                    again.take_up_file(File(file));
                    outflow::examine(again);
                }
            }
            again.rule == 0
        });
        if scratch.bits == BUSY && scratch.rule == 0 { try_again() } else { PASS }
    }
}

global! {
    pub fn label_all(scratch: &mut Scratch;) -> u32 {
        repeat(own().map_or(0, |own| own.counts[0].min(MAPPINGS as u32)), move |index| {
            match mapped_file(index) {
                0 => {}
                BUSY => control::count(Counter::Unfollowed),
                file => {
                    scratch.take_up_file(File(file));
                    let was_bare = !intake::is_labelled(scratch.thing.key);
                    outflow::has_written(scratch);
                    if was_bare && scratch.path.length == 0 {
                        twins::note_area(scratch.thing.key);
                    }
                }
            }
            true
        });
        0
    }
}

/// A twin inherits private mappings, so it too sees what a tainted process writes to their files.
#[inline(always)]
fn unseen(key: u64, index: u32) -> Option<&'static Label> {
    if index < PRIVATE * MAPPINGS as u32 {
        return intake::news(key);
    }
    intake::notable(key).filter(|label| label.derived.policies != 0 || intake::news(key).is_some())
}

global! {
    /// Gathers in `scratch.label` what the mapped files have that may taint the process, and takes
    /// up the last of those. Gives [`BUSY`], or zero.
    fn survey(scratch: &mut Scratch;) -> u64 {
        scratch.bits = 0;
        scratch.label.own = 0;
        scratch.label.derived = Mark::default();
        scratch::describe(scratch);
        let again = &mut *scratch;
        repeat(PLACES as u32, move |index| {
            let file = File::<false>(mapped_file(index));
            again.bits |= u64::from(file.0 == BUSY);
            if file.0 > BUSY
                && let Some(label) = unseen(key(file.inode()), index)
                && again.process().may_take(label.derived.by)
            {
                again.label.derived.absorb(&label.derived, !label.own);
                again.label.own |= label.own;
                again.take_up_file(file);
            }
            true
        });
        scratch.bits
    }
}

/// Taints the process with what it can see in its mappings. That comes before any output.
#[inline(always)]
pub fn catch_up() -> u32 {
    let epoch = word(Word::MappingEpoch);
    let Some(own) = (epoch != 0).then(own).flatten().filter(|own| own.seen != epoch) else {
        return PASS;
    };
    scratch::with(|scratch| {
        if survey(scratch) == BUSY {
            return try_again();
        }
        let Label { own: named, derived, .. } = scratch.label;
        intake::has_read(scratch, named, &derived);
        // No ticket is good for as long as the twin may see it too.
        if derived.policies == 0 || twins::own_pair().is_none() {
            own.seen = epoch;
        }
        PASS
    })
}
