//! Carries a mark from a path walk to the operation that it was made for.
//!
//! LSM hooks get the walk's result but not the walk. So each finished walk is kept with its result
//! and a signature of the system call, and a hook uses it only when both match.

use sxn_common::control::Counter;

use super::held;
use super::judge::Attempt;
use super::mark::Mark;
use super::survey::Survey;
use crate::control;
use crate::kernel::fs::{Dentry, Place};
use crate::kernel::maps::TaskStorage;
use crate::kernel::memory::at_most;
use crate::kernel::task::Task;
use crate::kernel::text::Text;

map! {
    static WALKERS: TaskStorage<Walker>;
}

/// The walk under way and the last two, since rename and link walk twice.
const TRAILS: usize = 3;

/// The key of a name that was swapped after a check, or zero, and who did it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Swap {
    pub name: u64,
    pub swapper: u64,
}

/// What one walk met.
#[repr(C)]
pub struct Trail {
    /// Zero while nothing is recorded.
    pub signature: u64,
    /// The dentry is null when the walk's end was not seen, and then matches any object.
    pub end: Place,
    /// The descriptor or working directory whose mark the walk inherits; see `held`.
    pub origin: u64,
    /// The name of a final link in a world-writable directory, which looks missing if it dangles.
    pub final_link: u64,
    pub swap: Swap,
    pub links_followed: u64,
    pub mark: Mark,
}

/// The state of a thread that has met a foreign link, a swap or a mark.
#[repr(C)]
pub struct Walker {
    /// The index of the walk under way.
    current: u32,
    /// Set while a verdict on a creation waits to learn whether the file was really missing.
    pub undecided: u32,
    /// A symbolic link that is about to be made at a name that another user saw missing.
    pub new_link: Place,
    /// The walk of a refused use looked like a new check. This makes trying again fail too.
    pub refused: Swap,
    /// Names the job that a spare program has just done, or is zero.
    pub receipt: u64,
    pub attempt: Attempt,
    pub survey: Survey,
    trails: [Trail; TRAILS],
}

impl Trail {
    #[inline(always)]
    fn start(&mut self, signature: u64) {
        self.signature = signature;
        self.end.dentry = Dentry(0);
        self.end.mount.0 = 0;
        (self.origin, self.final_link, self.swap.name, self.links_followed) = (0, 0, 0, 0);
        self.mark.clear();
    }

    /// A link of procfs on the way overrides where the walk began.
    #[inline(always)]
    pub fn inherit(&mut self, origin: u64) {
        if self.origin == 0 {
            self.origin = origin;
        }
    }

    #[inline(always)]
    fn led_to(&self, dentry: Dentry, signature: u64) -> bool {
        self.signature == signature && (self.end.dentry == dentry || self.end.dentry.is_null())
    }
}

/// No trail has this index.
pub const NO_TRAIL: u32 = TRAILS as u32;

impl Walker {
    #[inline(always)]
    pub fn existing() -> Option<&'static mut Self> {
        let task = Task::current();
        if task.storage() == 0 { None } else { WALKERS.of(task) }
    }

    #[inline(always)]
    pub fn needed() -> Option<&'static mut Self> {
        let walker = WALKERS.make(Task::current());
        if walker.is_none() {
            control::count(Counter::NoStorage);
        }
        admit_walker();
        walker
    }

    #[inline(always)]
    pub fn trail(&mut self, index: u32) -> &mut Trail {
        &mut self.trails[at_most(index, TRAILS - 1)]
    }

    /// The index of the walk that ended `age` walks ago; zero is the one under way.
    #[inline(always)]
    fn index(&self, age: u32) -> u32 {
        (self.current + TRAILS as u32 - age) % TRAILS as u32
    }

    /// The trail of the walk under way, begun anew if it still holds another walk's.
    #[inline(always)]
    pub fn walking(&mut self) -> &mut Trail {
        let index = begin_walk(self);
        self.trail(index)
    }

    /// Keeps the walk under way for the hooks that follow. A failed walk ends nowhere.
    #[inline(always)]
    pub fn finish(&mut self, end: Option<Place>) {
        let trail = self.trail(self.current);
        match end {
            Some(end) => trail.end = end,
            None => trail.signature = 0,
        }
        self.advance();
    }

    /// Room for a text, free between walks.
    #[inline(always)]
    pub fn spare_text(&mut self) -> &mut Text {
        self.abandon();
        &mut self.trail(self.current).mark.links
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.current = (self.current + 1) % TRAILS as u32;
        self.abandon();
    }

    #[inline(always)]
    pub fn abandon(&mut self) {
        self.trail(self.current).signature = 0;
    }
}

global! {
    fn admit_walker(;) -> u32 {
        held::RACE_TASKS_V1.note(Task::current());
        0
    }
}

global! {
    /// The index of the trail for the walk under way.
    pub fn begin_walk(walker: &mut Walker;) -> u32 {
        let task = Task::current();
        let signature = task.call_signature();
        let links = u64::from(task.walk().links_followed());
        let trail = walker.trail(walker.current);
        if trail.signature == signature && trail.links_followed > links {
            // A preemptible kernel skipped the end of this call's earlier walk. Its mark stands.
            walker.advance();
        }
        let trail = walker.trail(walker.current);
        if trail.signature != signature {
            trail.start(signature);
        }
        trail.links_followed = links;
        walker.current
    }
}

global! {
    /// The index of the walk that led this system call to `dentry`, or [`NO_TRAIL`].
    pub fn find_trail(walker: &mut Walker; dentry: u64, first_of_two: u32) -> u32 {
        let signature = Task::current().call_signature();
        // Where the end of a walk was skipped, the wanted trail is younger than it should be.
        for age in [1 + first_of_two, 1, 0] {
            let index = walker.index(age & 3);
            let trail = walker.trail(index);
            if trail.led_to(Dentry(dentry), signature) {
                return index;
            }
        }
        NO_TRAIL
    }
}
