//! The words and counters that the kernel shares with user space.

use aya_ebpf::btf_maps::{self, ArrayOfMaps};
use sxn_common::control::{Counter, ModeOverride, WORDS, Word};

use crate::kernel::maps::Array;
use crate::kernel::memory::fetch_add;

map! {
    static CONTROL_V1: Array<u64, WORDS>;
}

map! {
    /// No program uses this. An update of a map of maps returns only when the programs that were
    /// running have ended, which is what the daemon wants it for.
    static BARRIER_V1: ArrayOfMaps<btf_maps::Array<u32, 1>, 1>;
}

setting! {
    /// Tells this set of programs from another that is attached during an upgrade.
    pub static INSTANCE: u64;
}

setting! {
    pub static SEED: u64;
}

#[inline(always)]
pub fn word(word: Word) -> u64 {
    CONTROL_V1.get_cold(word as u32).map_or(0, |value| *value)
}

/// Whether `role` belongs to this set of programs.
#[inline(always)]
pub fn holds(role: Word) -> bool {
    word(role) == INSTANCE.load()
}

/// The number of the global mode.
#[inline(always)]
pub fn mode(now: u64) -> u32 {
    ModeOverride(word(Word::Override)).over(word(Word::Mode) as u32, now)
}

#[inline(always)]
pub fn count(counter: Counter) {
    increment(counter as u32);
}

#[inline(always)]
pub fn next_sequence() -> u64 {
    increment(Word::Sequence as u32)
}

global! {
    fn increment(; index: u32) -> u64 {
        CONTROL_V1.get_cold(index).map_or(0, |value| fetch_add(value, 1) + 1)
    }
}
