//! Carries a mark from a path walk to the operation that it was made for.
//!
//! LSM hooks get the walk's result but not the walk. So each finished walk is kept with its result
//! and a signature of the system call, and a hook uses it only when both match.

use sxn_common::control::Counter;

use super::held;
use super::judge::{Attempt, via};
use super::mark::LinkMark;
use super::survey::Survey;
use crate::control;
use crate::kernel::fs::{Above, Place};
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
    /// The dentry is null when the walk's end was not seen.
    pub end: Place,
    /// The last directory that it searched, if the backstop has seen that.
    pub directory: Place,
    /// The descriptor or working directory whose mark the walk inherits; see `held`.
    pub origin: u64,
    /// The name of a final link in a world-writable directory, which looks missing if it dangles.
    pub final_link: u64,
    pub swap: Swap,
    /// The identities of the last few suspects' links that it has followed.
    pub links: [u32; 4],
    pub mark: LinkMark,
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
    pub attempt: Attempt,
    pub survey: Survey,
    /// The mark of the working directory, as the latest walk from there found it.
    pub working_directory: LinkMark,
    trails: [Trail; TRAILS],
}

impl Trail {
    #[inline(always)]
    fn start(&mut self, signature: u64) {
        self.signature = signature;
        self.end = Place::NOWHERE;
        self.directory = Place::NOWHERE;
        self.origin = 0;
        self.final_link = 0;
        self.swap.name = 0;
        self.links = [0; 4];
        self.mark.clear();
    }

    /// A link of procfs on the way overrides where the walk began.
    #[inline(always)]
    pub fn inherit(&mut self, origin: u64) {
        if self.origin == 0 {
            self.origin = origin;
        }
    }
}

/// No trail has this index.
pub const NO_TRAIL: u32 = TRAILS as u32;

impl Walker {
    #[inline(always)]
    pub fn existing() -> Option<&'static mut Self> {
        if has_storage() == 0 { None } else { WALKERS.of(Task::current()) }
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

    /// The same without beginning one, so it may hold another walk's.
    #[inline(always)]
    pub fn latest(&mut self) -> &mut Trail {
        self.trail(self.current)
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

    /// The same for a walk whose end was not seen, if it has a trail. Gives its
    /// [`Trail::final_link`].
    #[inline(always)]
    pub fn finish_unseen(&mut self) -> u64 {
        let trail = self.trail(self.current);
        if trail.signature == 0 {
            return 0;
        }
        let final_link = trail.final_link;
        self.advance();
        final_link
    }

    /// Room for a text, free between walks.
    #[inline(always)]
    pub fn free_text(&mut self) -> &mut Text {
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
    fn has_storage(;) -> u32 {
        u32::from(Task::current().distrusted().storage() != 0)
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
        let signature = Task::current().call_signature();
        let trail = walker.trail(walker.current);
        if trail.signature != signature {
            trail.start(signature);
        }
        walker.current
    }
}

global! {
    /// Whether one step from `directory` can lead to `object`.
    fn is_one_step(directory: &mut Place, object: &mut Place;) -> u32 {
        let mut named = *object;
        if let Above::MountPoint(covered) = named.above() {
            named = covered;
        }
        u32::from(object.dentry == directory.dentry || named.dentry.parent() == directory.dentry)
    }
}

global! {
    /// Whether a trail is of the call that makes `walker.attempt`, and leads to its object. Where
    /// its end was not seen, its last directory tells, unless it `is_expected` anyway.
    fn leads_to_object(walker: &mut Walker; index: u32, is_expected: u32) -> u32 {
        let mut object = walker.attempt.object;
        let call = walker.attempt.call;
        let trail = walker.trail(index);
        if trail.signature != call {
            return 0;
        }
        if !trail.end.dentry.is_null() {
            return u32::from(trail.end.dentry == object.dentry);
        }
        if is_expected == 0 && is_one_step(&mut trail.directory, &mut object) == 0 {
            return 0;
        }
        let mount = trail.directory.mount;
        if object.mount.is_null() && mount.filesystem() == object.dentry.filesystem() {
            object.mount = mount;
        }
        trail.end = object;
        1
    }
}

global! {
    /// The index of the walk that led to the object of `walker.attempt`, or [`NO_TRAIL`].
    ///
    /// Kernels differ in the order of a call's two walks, so that only breaks a tie.
    pub fn find_trail(walker: &mut Walker;) -> u32 {
        let is_first = u32::from(walker.attempt.via == via::FIRST_WALK);
        let expected = walker.index(1 + is_first);
        let other = walker.index(2 - is_first);
        for (index, is_expected) in [(expected, 0), (other, 0), (expected, 1)] {
            if leads_to_object(walker, index, is_expected) != 0 {
                return index;
            }
        }
        NO_TRAIL
    }
}
