//! Drops the marks of files that have been closed.
//!
//! A program at every close would cost as much as the one at every open. So a mark outlasts its
//! file, until another file is opened at that address, or a sweep finds that the file has gone.
//! The backstop has such a program anyway, and needs no sweep.

use super::held::{self, FILE_MARKS_V1};
use super::mark::LinkMark;
use crate::kernel::clock::{TICKS_PER_SECOND, ticks};
use crate::kernel::fs::{File, INTERNAL_MOUNT};
use crate::kernel::maps::Array;
use crate::kernel::memory::{compare_and_swap, load, publish};
use crate::kernel::program::{has_backstop, repeat};

/// Sweeps get rarer for as long as no file is marked.
const MOST_PER_SECOND: u32 = 10;
const LONGEST_PAUSE_SECONDS: u32 = 5;
/// Enough rounds of waiting for the longest sweep.
const WAIT_ROUNDS: u32 = 1 << 22;

map! {
    static SWEEPS_V1: Array<Sweeps, 1>;
}

#[repr(C)]
struct Sweeps {
    /// Odd while a sweep is under way.
    sequence: u64,
    /// The ticks of the latest sweep, and of the latest mark.
    swept: u32,
    marked: u32,
}

/// Whether a file that is open can be the one that got `mark`. No hook sees a pipe, a socket or the
/// like take the address of a closed file, but those have no place in any namespace.
#[inline(always)]
pub fn can_hold(file: File, mark: &LinkMark) -> bool {
    file.dentry() == mark.base || file.mount().namespace() != INTERNAL_MOUNT
}

#[inline(always)]
fn has_gone(file: File, mark: &LinkMark) -> bool {
    // Its memory may hold anything by now.
    let is_file = !file.inode().is_null() && file.inode() == file.dentry().inode();
    !is_file || !file.has_references() || !can_hold(file, mark)
}

global! {
    /// Waits for a sweep on another CPU. That may have seen this address before it had its file.
    fn await_sweep(;) -> u32 {
        let Some(sweeps) = SWEEPS_V1.get_cold(0) else { return 0 };
        let sequence = load(&sweeps.sequence);
        if sequence % 2 == 1 {
            repeat(WAIT_ROUNDS, |_| load(&sweeps.sequence) == sequence);
        }
        0
    }
}

global! {
    fn sweep(;) -> u32 {
        let Some(sweeps) = SWEEPS_V1.get_cold(0) else { return 0 };
        let sequence = load(&sweeps.sequence) & !1;
        if !compare_and_swap(&mut sweeps.sequence, sequence, sequence + 1) {
            return 0;
        }
        sweeps.swept = ticks();
        FILE_MARKS_V1.for_each(|file, mark| {
            if has_gone(File(*file), mark) {
                held::unmark_file(*file);
            }
        });
        publish(&mut sweeps.sequence, sequence + 2);
        0
    }
}

global! {
    /// Comes before a file is marked. If its user `is_at_limit`, it makes what room it can.
    pub fn prepare_mark(; is_at_limit: u32) -> u32 {
        if has_backstop() {
            return 0;
        }
        if is_at_limit != 0 {
            sweep();
        }
        if let Some(sweeps) = SWEEPS_V1.get_cold(0) {
            sweeps.marked = ticks();
        }
        await_sweep()
    }
}

#[inline(always)]
fn is_due(sweeps: &Sweeps) -> bool {
    let second = TICKS_PER_SECOND.load() as u32;
    let quiet = (sweeps.swept.wrapping_sub(sweeps.marked) as i32).max(0) as u32;
    let pause = quiet.max(second / MOST_PER_SECOND).min(second * LONGEST_PAUSE_SECONDS);
    ticks().wrapping_sub(sweeps.swept) >= pause
}

global! {
    /// A new file is at this address, while some file has a mark.
    pub fn note_new_file(; file: u64) -> u32 {
        if has_backstop() {
            return 0;
        }
        held::unmark_file(file);
        if SWEEPS_V1.get_cold(0).is_some_and(|sweeps| is_due(sweeps)) {
            sweep();
        }
        0
    }
}
