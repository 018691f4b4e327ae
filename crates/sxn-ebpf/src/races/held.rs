//! Marks that outlive their walk, on open files and on the working directory.

use sxn_common::budget::account;
use sxn_common::control::Counter;
use sxn_common::hash::mix;
use sxn_common::limits::{MARKED_FILES, MARKED_FILES_PER_USER};

use super::mark::LinkMark;
use super::sweep;
use super::walks::Walker;
use crate::control::{self, SEED};
use crate::kernel::filter::TaskFilter;
use crate::kernel::fs::{File, Filename};
use crate::kernel::maps::{Array, Hash, TaskStorage};
use crate::kernel::memory::{assign, compare_and_swap, fetch_add, fetch_or, load};
use crate::kernel::task::Task;

map! {
    /// By the file's address, so a mark travels with the file through dup, fork and sockets.
    pub static FILE_MARKS_V1: Hash<u64, LinkMark, { 2 * MARKED_FILES as usize }>;
}

map! {
    /// Counts the entries of `FILE_MARKS_V1`, and changes its version with it.
    static MARK_COUNTS_V1: Array<u64, SHARES>;
}

map! {
    /// Kept with the first thread, since threads share their working directory.
    static CWD_MARKS_V1: TaskStorage<LinkMark>;
}

map! {
    /// Of the tasks with a walker, a marked working directory or resolved links. It changes its version with
    /// `CWD_MARKS_V1`.
    pub static RACE_TASKS_V1: TaskFilter;
}

const SHARES: usize = 1024;
const ALL: u32 = 0;
const ROOT: u32 = 1;
const ALL_BUT_ROOT: u32 = 2;

/// The origin that stands for the working directory. Any other is a file's address.
pub const WORKING_DIRECTORY: u64 = 1;
pub const AT_FDCWD: u32 = -100i32 as u32;

/// In the count of all marks: a walk that climbs may leave a directory that has been moved. It is
/// kept there since every walk reads that count anyway.
const HAS_MOVES: u64 = 1 << 62;

/// Also true for a while after a directory has been moved under a walker.
#[inline(always)]
pub fn any_file() -> bool {
    MARK_COUNTS_V1.get(ALL).is_some_and(|count| *count != 0)
}

#[inline(always)]
pub fn has_moves() -> bool {
    MARK_COUNTS_V1.get(ALL).is_some_and(|count| *count & HAS_MOVES != 0)
}

#[inline(always)]
pub fn note_moves() {
    if let Some(count) = MARK_COUNTS_V1.get_cold(ALL) {
        fetch_or(count, HAS_MOVES);
    }
}

/// If another CPU is in the way, a later walk does it.
#[inline(always)]
pub fn forget_moves() {
    if let Some(count) = MARK_COUNTS_V1.get_cold(ALL) {
        let old = load(count);
        compare_and_swap(count, old, old & !HAS_MOVES);
    }
}

#[inline(always)]
pub fn may_have_state(task: Task<true>) -> bool {
    RACE_TASKS_V1.passes(task)
}

#[inline(always)]
pub fn process_may_have_state(task: Task<true>) -> bool {
    // The verifier is slow at this load, and meets it only once before the branches.
    let leader = task.leader();
    may_have_state(task) || may_have_state(leader)
}

/// False for the common task, whose walks neither carry nor inherit a mark.
#[inline(always)]
pub fn may_concern(task: Task<true>) -> bool {
    process_may_have_state(task) || any_file()
}

/// The process's own mark. The verifier is slow to accept the way to its first thread, so most
/// programs use the copy that [`origin_of`] has made.
#[inline(always)]
pub fn working_directory() -> Option<&'static mut LinkMark> {
    CWD_MARKS_V1.of(Task::current().leader()).filter(|mark| mark.count != 0)
}

#[inline(always)]
pub fn mark_at(origin: u64) -> Option<&'static mut LinkMark> {
    match origin {
        0 => None,
        WORKING_DIRECTORY => {
            let mark = &mut Walker::existing()?.working_directory;
            (mark.count != 0).then_some(mark)
        }
        file => FILE_MARKS_V1.get_cold(file),
    }
}

global! {
    /// The origin for an open file, or zero when it has no mark.
    pub fn origin_of_file(; file: u64) -> u64 {
        let has_mark = FILE_MARKS_V1.get_cold(file).is_some_and(|mark| sweep::can_hold(File(file), mark));
        if has_mark { file } else { 0 }
    }
}

global! {
    /// The same for a descriptor.
    pub fn origin_of_descriptor(; descriptor: u32) -> u64 {
        if any_file() { origin_of_file(Task::current().file(descriptor).0) } else { 0 }
    }
}

global! {
    /// The same for a descriptor or `AT_FDCWD`, from which this thread's walk starts.
    pub fn origin_of(; descriptor: u32) -> u64 {
        if descriptor != AT_FDCWD {
            return origin_of_descriptor(descriptor);
        }
        if !may_have_state(Task::current().distrusted().leader()) {
            return 0;
        }
        let Some(mark) = working_directory() else { return 0 };
        let Some(walker) = Walker::needed() else { return 0 };
        assign(&mut walker.working_directory, mark);
        WORKING_DIRECTORY
    }
}

global! {
    /// The origin of a walk from a descriptor, or `AT_FDCWD`, along a `filename`.
    pub fn origin_of_path(; descriptor: u32, filename: u64) -> u64 {
        // With RESOLVE_IN_ROOT an absolute path starts from the descriptor too.
        let from_root = descriptor == AT_FDCWD && Filename::<false>(filename).is_absolute();
        if from_root { 0 } else { origin_of(descriptor) }
    }
}

/// The descriptor that a name in `/proc/self/fd` stands for.
#[inline(always)]
pub fn descriptor_named(text: [u8; 8]) -> u32 {
    let digits = text.iter().take_while(|byte| byte.is_ascii_digit());
    digits.fold(0u32, |number, digit| number.wrapping_mul(10).wrapping_add(u32::from(digit & 0xf)))
}

/// The origin that the walk under way starts from.
#[inline(always)]
pub fn origin_of_walk() -> u64 {
    let walk = Task::current().distrusted().walk();
    origin_of_path(walk.descriptor(), walk.filename().untyped().0)
}

global! {
    /// Changes the counts that include `share`. Gives zero when one is then past its limit.
    fn count_file(; share: u32, change: u64) -> u32 {
        let add = |index: u32| {
            MARK_COUNTS_V1
                .get_cold(index)
                .map_or(0, |count| fetch_add(count, change).wrapping_add(change))
        };
        add(ALL);
        let own = add(share);
        u32::from(if share == ROOT {
            own <= MARKED_FILES
        } else {
            add(ALL_BUT_ROOT) <= MARKED_FILES && own <= MARKED_FILES_PER_USER
        })
    }
}

global! {
    /// Whose quota the current process's marks use.
    fn own_share(;) -> u32 {
        let acting = Task::current().distrusted().acting();
        match account(acting.fs_uid(), acting.namespace().level() != 0) {
            0 => ROOT,
            user => 3 + (mix(SEED.load(), user.into()) % (SHARES as u64 - 3)) as u32,
        }
    }
}

/// Inline, since 6.1 copies a value into a map only when it sees that it comes from one.
#[inline(always)]
pub fn mark_file(mark: &LinkMark, file: u64) {
    let share = own_share();
    sweep::prepare_mark(u32::from(count_file(share, 1) == 0));
    let added = count_file(share, 0) != 0 && FILE_MARKS_V1.add(file, mark);
    match FILE_MARKS_V1.get_cold(file) {
        Some(stored) if added => stored.share = share,
        stored => {
            count_file(share, u64::MAX);
            // During an upgrade the other set of programs may have been first.
            if stored.is_none() {
                control::count(Counter::MarksFull);
            }
        }
    }
}

global! {
    pub fn unmark_file(; file: u64) -> u32 {
        let Some(share) = FILE_MARKS_V1.get_cold(file).map(|mark| mark.share) else { return 0 };
        if FILE_MARKS_V1.remove(file) {
            count_file(share, u64::MAX);
        }
        0
    }
}

/// Gives the process that `leader` leads a marked working directory.
#[inline(always)]
pub fn mark_working_directory(leader: Task<true>, mark: &LinkMark) {
    match CWD_MARKS_V1.make(leader) {
        Some(stored) => {
            assign(stored, mark);
            RACE_TASKS_V1.note(leader);
        }
        None => control::count(Counter::NoStorage),
    }
}

#[inline(always)]
pub fn unmark_working_directory() {
    if let Some(mark) = working_directory() {
        mark.count = 0;
    }
    if let Some(copy) = mark_at(WORKING_DIRECTORY) {
        copy.count = 0;
    }
}
