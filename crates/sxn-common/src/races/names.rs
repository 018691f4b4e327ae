//! The name memory: what processes saw at names in shared directories, and who put what there.
//!
//! A bucket holds the entries of all users for the names that hash to it. Room is taken from
//! whoever holds the most, so no user can flush another's entries.

use bytemuck::{Pod, Zeroable};

use crate::NO_USER;
use crate::limits::{LINEAGE, NAME_WAYS, PARENT_SECONDS, PLANT_SECONDS};

/// The name was seen missing, or removed.
pub const MISSING: u32 = 0;
/// The name was seen as a foreign user's object.
pub const CHECKED: u32 = 1;
/// A user is moving or hard-linking somebody else's object to the name.
pub const PLACING: u32 = 2;
/// A walk has come to the name, and nothing has said what it found. That matters only once a
/// foreign user puts something there, and then the name counts as seen missing.
pub const LOOKING: u32 = 3;
const KIND: u32 = 3;
/// In an object's identity: it is a symbolic link.
pub const IS_LINK: u32 = 4;
/// The entry was taken over from a sibling, so its process's own looks do not clear it.
const HANDED_OVER: u32 = 8;

/// An object's identity, from a hash of its inode.
#[inline(always)]
pub const fn object(hash: u64, is_link: bool) -> u32 {
    hash as u32 & !0xf | if is_link { IS_LINK } else { 0 }
}

/// A process's identity: its pid, under ten bits that tell its reuses apart.
#[inline(always)]
pub const fn process(pid: u32, start_time: u64) -> u32 {
    pid & PID_BITS | ((start_time >> 10) as u32) << 22
}

const PID_BITS: u32 = (1 << 22) - 1;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Entry {
    pub process: u32,
    /// The parent, when it runs as the same user: `mktemp -u` probes on its behalf.
    pub parent: u32,
    pub user: u32,
    /// Whose share of the bucket the entry uses.
    pub account: u32,
    /// The kind of entry, with the identity of a checked object.
    pub sight: u32,
    /// The last foreign user to put something at the name; at first, a checked object's owner.
    pub culprit: u32,
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Bucket {
    /// The name's tag over the time of the entry; zero when free. Claimed by compare-and-swap.
    pub heads: [u64; NAME_WAYS],
    pub entries: [Entry; NAME_WAYS],
}

const _: () = assert!(size_of::<Bucket>() == 512);

/// What a process does with a name.
pub mod step {
    /// It finds the name missing, or removes it.
    pub const MISS: u32 = 0;
    /// It looks at the object there.
    pub const SEE: u32 = 1;
    /// It is about to use the object there. The memory stays as it is.
    pub const USE: u32 = 2;
    /// It puts an object there.
    pub const PLACE: u32 = 3;
    /// It is about to look the name up.
    pub const LOOK: u32 = 4;
    /// What that lookup found is known now.
    pub const END_LOOK: u32 = 5;
}

/// One process's step at one name, and what the entries for that name reveal about it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Visit {
    /// The hash of the directory and the name.
    pub key: u64,
    pub step: u32,
    /// In ticks.
    pub now: u32,
    pub ticks_per_second: u32,
    /// Whether the process runs with rights that its invoker lacks.
    pub setuid: u32,
    /// The process's ancestors, nearest first; zero from init on.
    pub ancestors: [u32; LINEAGE - 1],
    /// The entry that would describe this visit.
    pub own: Entry,
    /// Set when the bucket already holds that entry.
    pub remembered: u32,
    /// Set when this process, or one that counts as it, saw the name missing.
    pub missed: u32,
    /// The foreign user who put the present object there, if that was seen.
    pub placer: u32,
    /// Who is behind it, when the name was checked as another object.
    pub swapper: u32,
    /// The identity of that other object.
    pub checked: u32,
    /// Another user's process that has just seen the name missing.
    pub watcher_pid: u32,
    pub watcher_uid: u32,
    /// Set when another user's process has lately looked at the same object there.
    pub is_watched: u32,
    /// Set when the bucket holds any entry for the name.
    pub known: u32,
    padding: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Keep,
    /// The entry counts as new again.
    Refresh,
    Forget,
}

impl Visit {
    /// A visit that has learnt nothing yet. `sight` and `culprit` are for its own entry.
    #[inline(always)]
    pub fn new(key: u64, step: u32, sight: u32, culprit: u32) -> Self {
        let own = Entry { sight, culprit, ..Entry::default() };
        let nobody = NO_USER;
        Self {
            key,
            step,
            own,
            placer: nobody,
            swapper: nobody,
            watcher_uid: nobody,
            ..Self::zeroed()
        }
    }

    /// Never zero, which marks a free way.
    #[inline(always)]
    pub const fn tag(&self) -> u32 {
        (self.key >> 32) as u32 | 1
    }

    #[inline(always)]
    pub const fn head(&self) -> u64 {
        (self.tag() as u64) << 32 | self.now as u64
    }

    /// Meets one entry for the name, made at the tick `made`.
    #[inline(always)]
    pub fn meet(&mut self, entry: &mut Entry, made: u32) -> Change {
        let seconds = age(self.now, made) / self.ticks_per_second.max(1);
        let kind = entry.sight & KIND;
        if self.step == step::PLACE {
            return self.place(entry);
        }
        if self.step >= step::LOOK {
            return self.look(entry);
        }
        if kind == PLACING {
            self.placer = entry.user;
            return Change::Keep;
        }
        if kind != CHECKED && entry.user != self.own.user && seconds < PLANT_SECONDS {
            self.watcher_pid = entry.process & PID_BITS;
            self.watcher_uid = entry.user;
        }
        if kind == LOOKING && entry.culprit == NO_USER {
            return Change::Keep;
        }
        if entry.sight & !HANDED_OVER == self.own.sight {
            if entry.user != self.own.user && seconds < PARENT_SECONDS {
                self.is_watched = 1;
            }
            if entry.process != self.own.process || self.step == step::USE {
                return Change::Keep;
            }
            self.remembered = 1;
            return Change::Refresh;
        }
        if self.step == step::MISS || !self.counts_as_own(entry, seconds) {
            return Change::Keep;
        }
        if kind != CHECKED {
            self.missed = 1;
            if entry.culprit != NO_USER {
                self.placer = entry.culprit;
            }
        } else {
            self.swapper = entry.culprit;
            self.checked = entry.sight & !HANDED_OVER;
        }
        if self.step == step::SEE { self.correct(entry) } else { Change::Keep }
    }

    #[inline(always)]
    fn look(&mut self, entry: &mut Entry) -> Change {
        if entry.sight != LOOKING || entry.process != self.own.process {
            return Change::Keep;
        }
        if self.step == step::END_LOOK {
            return Change::Forget;
        }
        // It is left from an earlier walk, so the end of this one must not take back what has
        // happened since.
        if entry.culprit != NO_USER {
            entry.sight = MISSING;
            return Change::Keep;
        }
        self.remembered = 1;
        Change::Refresh
    }

    #[inline(always)]
    fn counts_as_own(&self, entry: &Entry, seconds: u32) -> bool {
        let related = |process: u32| {
            let [a, b, c, d] = self.ancestors;
            let me = self.own.process;
            process != 0
                && (process == me || process == a || process == b || process == c || process == d)
        };
        entry.process == self.own.process
            || entry.user == self.own.user
                && (related(entry.process) || seconds < PARENT_SECONDS && related(entry.parent))
    }

    /// The process sees something other than what `entry` recalls.
    #[inline(always)]
    fn correct(&self, entry: &mut Entry) -> Change {
        if entry.process == self.own.process {
            // A setuid program's second look, with its own rights, does not redo its access().
            let stands = self.setuid != 0 && entry.sight & KIND == CHECKED;
            let ends = !stands && entry.sight & HANDED_OVER == 0;
            return if ends { Change::Forget } else { Change::Keep };
        }
        if entry.parent == self.own.process {
            // The parent knows better now, but the child that looked does not.
            entry.parent = 0;
        } else if entry.parent != 0 && entry.parent == self.own.parent {
            // The script may have learnt the news from this child, or the child may be a `cp`
            // that looks and then writes regardless. So the entry stays for the child alone.
            entry.process = self.own.process;
            entry.parent = 0;
            entry.sight |= HANDED_OVER;
        }
        Change::Keep
    }

    #[inline(always)]
    fn place(&mut self, entry: &mut Entry) -> Change {
        let actor = self.own.user;
        let by_own_side = actor == 0 || actor == entry.user || entry.process == self.own.process;
        if by_own_side || entry.sight & KIND == PLACING {
            return Change::Forget;
        }
        entry.culprit = actor;
        Change::Keep
    }
}

/// Another CPU may have stamped an entry a moment after this one read the clock.
#[inline(always)]
pub const fn age(now: u32, made: u32) -> u32 {
    let age = now.wrapping_sub(made);
    if age > u32::MAX - 0xffff { 0 } else { age }
}

/// A count of entries, and the oldest of them, in one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Census(pub u64);

impl Census {
    #[inline(always)]
    pub const fn count(self) -> u64 {
        self.0 >> 40
    }

    #[inline(always)]
    pub const fn oldest_age(self) -> u32 {
        (self.0 >> 8) as u32
    }

    #[inline(always)]
    pub const fn oldest_way(self) -> usize {
        self.0 as usize % NAME_WAYS
    }
}

impl Bucket {
    /// Counts the entries of an account, or of one of its processes when `process` is not zero.
    #[inline(always)]
    pub fn census(&self, account: u32, process: u32, now: u32) -> Census {
        let mut count = 0;
        let mut oldest = 0;
        for (way, (head, entry)) in self.heads.iter().zip(&self.entries).enumerate() {
            if entry.account != account || process != 0 && entry.process != process {
                continue;
            }
            count += 1;
            // Comparing the ways too makes the verifier of Linux 6.18 warn of a bug of its own.
            let age = u64::from(age(now, *head as u32));
            if age >= oldest >> 8 {
                oldest = age << 8 | way as u64;
            }
        }
        Census(count << 40 | oldest)
    }

    /// Which entry of a full bucket gives way to `new`: the oldest of a process or account that
    /// holds half of it, or else of the account that holds the most. `census` is [`Self::census`].
    #[inline(always)]
    pub fn loser(&mut self, new: &Entry, census: impl Fn(&mut Self, u32, u32) -> Census) -> Census {
        for process in [new.process, 0] {
            let own = census(self, new.account, process);
            if own.count() >= NAME_WAYS as u64 / 2 {
                return own;
            }
        }
        (0..NAME_WAYS).fold(Census(0), |most, way| {
            let account = self.entries[way].account;
            most.max(census(self, account, 0))
        })
    }
}
