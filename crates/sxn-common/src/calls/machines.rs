//! A policy's state machines. A process's states share one word, four bits each, and a call has a
//! word for each machine: four bits for each state, which name the next.

use crate::limits::MACHINES;

/// The process was running before it was watched.
pub const UNKNOWN: u64 = 0;
/// States count from here, and every machine starts in its first.
pub const FIRST: u64 = 1;
pub const START: u64 = 0x1111;
/// As the state after [`UNKNOWN`]: this call does not tell either.
pub const STILL_UNKNOWN: u64 = 15;
/// No word of states is this.
pub const REFUSED: u64 = u64::MAX;

/// The states after a call, or [`REFUSED`]. A machine whose word is zero ignores the call.
#[inline(always)]
pub fn step(mut states: u64, steps: &[u64; MACHINES]) -> u64 {
    for (machine, table) in steps.iter().enumerate() {
        let now = states >> (4 * machine) & 15;
        match table >> (4 * now) & 15 {
            _ if *table == 0 => {}
            0 => return REFUSED,
            STILL_UNKNOWN => {}
            next => states ^= (now ^ next) << (4 * machine),
        }
    }
    states
}
