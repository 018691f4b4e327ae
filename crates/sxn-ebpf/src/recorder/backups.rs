//! No LSM hook sees every call, so where the kernel can skip a tracing program, each has a *backup*
//! that runs after it. A trace is lost only if both are skipped.

use sxn_common::calls::trace::MADE_UP;

use super::{Followed, calling, count};
use crate::kernel::maps::Array;
use crate::kernel::program::has_backstop;
use crate::kernel::task::Task;

map! {
    /// By a hash of the thread id: the thread and the step that a first program has just seen.
    static SEEN: Array<u64, SEEN_SLOTS>;
}

const SEEN_SLOTS: usize = 1 << 16;

/// Positions in [`sxn_common::calls::trace::SKIPPABLE`].
pub mod step {
    pub const START: u32 = 0;
    pub const END: u32 = 1;
    pub const MAPPING: u32 = 2;
    pub const SIGNAL: u32 = 3;
}

/// Whether this program is the one to record the current thread's `step`. A backup counts each skip
/// that it makes up for, also of threads that are not recorded, since the kernel counts those too.
#[inline(always)]
pub fn is_due(step: u32, is_backup: bool) -> bool {
    if !has_backstop() {
        return true;
    }
    let tid = Task::current().tid();
    // Neighbouring threads get different cache lines.
    let Some(seen) = SEEN.get(tid.wrapping_mul(17) % SEEN_SLOTS as u32) else { return true };
    let token = u64::from(tid) << 32 | u64::from(step + 1);
    if !is_backup {
        *seen = token;
        return true;
    }
    let was_skipped = core::mem::take(seen) != token;
    if was_skipped {
        count(MADE_UP + step, 1);
    }
    was_skipped
}

#[inline(always)]
pub fn due_for(step: u32, is_backup: bool) -> Option<&'static mut Followed> {
    if is_due(step, is_backup) { calling() } else { None }
}
