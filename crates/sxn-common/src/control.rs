//! The control map: single words that every version of the kernel object and of both programs
//! reads. Existing indexes never change their meaning.

/// Words in the control map.
pub const WORDS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Word {
    /// The configured [`Mode`].
    Mode = 0,
    /// A [`ModeOverride`].
    Override = 1,
    /// The set of programs that reports what it allows. During an upgrade two sets are attached:
    /// both refuse, since the first refusal ends the call, but only one audits.
    Reporter = 2,
    /// The set of programs that answers the proof of a denial. Only this set and the reporter
    /// remember checks.
    Prover = 3,
    /// Repeats are tallied under this number; the daemon raises it to collect them.
    Epoch = 4,
    /// The secret seed of [`crate::hash`]. With `Sequence` it also identifies a record.
    Seed = 5,
    /// The number of the latest record or tally.
    Sequence = 6,
    /// The last override that the daemon has announced in an event.
    Announced = 7,
    /// The set of programs that judges system calls.
    Judge = 8,
    /// The set of programs that reports what it allows of secrets, or zero if any may. Version 1
    /// leaves a count in word 9.
    SecretReporter = 10,
}

crate::words! {
    /// The kernel's counters, by their index in the control map.
    Counter {
        /// Operations that were audited, denied or killed: what the events must add up to.
        Hits = 16 "hits",
        /// Hits that went into another event's count.
        Folded = 17 "folded",
        /// Hits that got no event of their own and no fold.
        Lost = 18 "lost",
        /// The kernel gave no per-task memory, so an operation was not judged.
        NoStorage = 32 "no_storage",
        /// A descriptor could not keep its mark.
        MarksFull = 33 "marks_full",
        /// A walk met more foreign links than are remembered.
        TooManyLinks = 34 "too_many_links",
        /// Search permission was not checked up to the root.
        TooDeep = 35 "too_deep",
        /// A probe could not be remembered.
        NameContention = 36 "name_contention",
        /// More policies with call rules apply to a process than it has room for.
        TooManyPolicies = 37 "too_many_policies",
        /// A call's site could not be looked up.
        SiteBusy = 38 "site_busy",
        /// The kernel gave no SHA-256 of a file.
        NoDigest = 39 "no_digest",
        /// The kernel skipped the kprobe that was to stop a call.
        OverrideSkipped = 40 "override_skipped",
        /// A label or a taint could not be set where nothing can be refused.
        Unfollowed = 41 "unfollowed",
        /// A forbidden call that no hook sees was judged only when it returned.
        JudgedLate = 42 "judged_late",
        /// A call that seemed wrong could not be given a full judgement, and was refused.
        Unjudged = 43 "unjudged",
    }
}

impl Counter {
    /// Whether this counts moments at which a hook could not tell.
    pub const fn is_blind_spot(self) -> bool {
        self as u32 >= Self::NoStorage as u32
    }
}

crate::words! {
    Mode {
        Enforce = 1 "enforce",
        /// Refuses nothing and reports the same events.
        Audit = 2 "audit",
        /// Neither refuses nor reports.
        Off = 3 "off",
    }
}

/// A deadline that never comes.
pub const NEVER: u64 = u64::MAX;

/// A mode and its deadline in one word, so that they change together. Zero is no override.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ModeOverride(pub u64);

impl ModeOverride {
    /// `until` is in nanoseconds of `CLOCK_BOOTTIME`.
    pub const fn new(mode: Mode, until: u64) -> Self {
        Self(until & !3 | mode as u64)
    }

    /// The deadline; `None` when it lasts until reboot.
    pub const fn until(self) -> Option<u64> {
        if self.0 | 3 == NEVER { None } else { Some(self.0 & !3) }
    }

    /// The number of the mode in force at `now`.
    #[inline(always)]
    pub const fn over(self, configured: u32, now: u64) -> u32 {
        if now < self.0 & !3 { (self.0 & 3) as u32 } else { configured }
    }
}
