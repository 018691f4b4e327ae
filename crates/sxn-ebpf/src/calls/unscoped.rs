//! Remembers the starts of programs that were in no policy's scope. The next start that is like one
//! of them needs neither storage nor a look at the policies.

use sxn_common::hash::mix;
use sxn_common::limits::UNSCOPED_STARTS;

use crate::control::SEED;
use crate::kernel::fs::{Above, Dentry};
use crate::kernel::maps::Array;
use crate::kernel::memory::load;
use crate::kernel::program::repeat;
use crate::kernel::task::{Task, cgroup_id};
use crate::policy;

/// A program that lies deeper than this is judged at each start.
const STEPS: u32 = 64;

map! {
    static UNSCOPED: Array<u64, UNSCOPED_STARTS>;
}

global! {
    fn add_name(; hash: u64, dentry: u64) -> u64 {
        let name = Dentry::<false>(dentry).name();
        name.hash(mix(hash, name.length.into()))
    }
}

global! {
    /// A hash of the policies' generation, and of all that a scope can ask about the current
    /// process. Zero if there is none.
    pub fn fingerprint(;) -> u64 {
        let Some(table) = policy::header() else { return 0 };
        let task = Task::current_untyped();
        let user = u64::from(task.container()) << 32 | u64::from(task.acting().effective_uid());
        let mut hash = mix(SEED.load(), table.generation.into());
        hash = mix(hash, user);
        // A cgroup cannot be renamed, so its id stands for its path.
        hash = mix(hash, cgroup_id());
        let mut place = task.memory().program().place();
        let is_whole = repeat(STEPS, |_| {
            match place.above() {
                Above::Nothing => return false,
                Above::MountPoint(covered) => place = covered,
                Above::Parent(parent) => {
                    hash = add_name(hash, place.dentry.0);
                    place.dentry = parent;
                }
            }
            true
        });
        if is_whole { hash } else { 0 }
    }
}

#[inline(always)]
fn slot(fingerprint: u64) -> Option<&'static mut u64> {
    UNSCOPED.get(fingerprint as u32 % UNSCOPED_STARTS as u32)
}

#[inline(always)]
pub fn is_known(fingerprint: u64) -> bool {
    fingerprint != 0 && slot(fingerprint).is_some_and(|known| load(known) == fingerprint)
}

/// The current process is in no scope. `before` is its fingerprint from before it was judged, since
/// its program or the policies may have changed meanwhile.
#[inline(always)]
pub fn remember(before: u64) {
    if fingerprint() == before
        && let Some(slot) = slot(before)
    {
        *slot = before;
    }
}
