//! What the recorder's programs tell `sxnctl record`.

use bytemuck::{Pod, Zeroable};

/// The daemon's programs and the client must agree on this.
pub const VERSION: u32 = 2;

crate::words! {
    Kind {
        /// Six arguments, the address after the instruction, the result and the duration. The texts
        /// are the call's strings.
        Call = 1 "call",
        /// The same for a call that never returned.
        Unfinished = 2 "unfinished",
        /// Executable memory: start, end, offset, the file's size, whether the kernel supplies it,
        /// and the file's inode number. The text is the file's path.
        Mapping = 3 "mapping",
        /// The child's pid and thread id.
        Fork = 4 "fork",
        /// The text is the program's path. The value is set when the process was running already.
        Program = 5 "program",
        Exit = 6 "exit",
        /// A handler starts for the signal with this number.
        Signal = 7 "signal",
        /// The kernel's object for one of the paths of the call under way, by its number.
        Path = 8 "path",
    }
}

/// The texts follow it.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Trace {
    pub kind: u16,
    pub index: u16,
    /// With [`CUT`] for a text that was too long, or [`UNREAD`].
    pub lengths: [u16; 2],
    pub pid: u32,
    pub tid: u32,
    /// Nanoseconds of `CLOCK_MONOTONIC`.
    pub time: u64,
    pub values: [u64; 9],
    /// As the process gave it.
    pub number: u64,
}

pub const CUT: u16 = 0x8000;
pub const UNREAD: u16 = 0x4000;

/// Whom the recorder follows, beside their descendants.
pub mod target {
    /// The processes that one process starts.
    pub const CHILDREN: u64 = 1;
    pub const PROCESS: u64 = 2;
    pub const UNIT: u64 = 3;
}

/// The indexes of the recorder's counters.
pub const LOST: u32 = 0;
pub const LIVE_THREADS: u32 = 1;
/// Calls that returned with no start: `sys_enter` was skipped, or a seccomp filter turned them
/// away.
pub const UNSTARTED: u32 = 2;
/// From here on the daemon writes the id of the first program for each of [`SKIPPABLE`].
pub const PROGRAMS: u32 = 3;
/// From here on, for each of those programs: how many of its skips its backup has made up for.
pub const MADE_UP: u32 = PROGRAMS + SKIPPABLE.len() as u32;
pub const COUNTERS: usize = MADE_UP as usize + SKIPPABLE.len();

/// The targets of the programs whose skips no LSM program can tell.
pub const SKIPPABLE: [&str; 4] = ["sys_enter", "sys_exit", "perf_event_mmap", "signal_deliver"];

/// How many traces may be missing, besides those in [`LOST`]. `skips` are those for [`SKIPPABLE`]
/// that no backup has made up for, which include those of processes that are not recorded.
pub fn missed(unstarted: u64, skips: [u64; 4]) -> u64 {
    let [starts, ends, mappings, signals] = skips;
    // A call whose start and end were both skipped has left no sign.
    starts.min(unstarted + ends) + mappings + signals
}
