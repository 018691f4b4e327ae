//! What becomes of a change that meets a transaction, and which of two transactions wins.

crate::words! {
    Phase {
        Free = 0 "free",
        /// With a deadline, outside writers wait until then.
        Open = 1 "open",
        /// Prepared: outside writers wait until the deadline.
        Guarded = 2 "guarded",
        /// Past its commit point, where it can no longer lose.
        Committed = 3 "committed",
        Doomed = 4 "doomed",
        /// Doomed, and its view may contradict itself, so that nothing more is opened there.
        Broken = 5 "broken",
    }
}

/// A phase and a deadline in one word, so that they change together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct State(pub u64);

/// What a task can do when its change has to be put off.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writer {
    /// Its call can be restarted.
    Patient,
    /// io_uring, which can only be told to try again.
    Interruptible,
    /// init, a kernel thread, or a member of that very transaction.
    Unstoppable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Pass,
    Wait,
    Interrupt,
    /// It passes, and the transaction loses.
    Doom,
    /// It passes, although the commit is under way.
    Breach,
}

impl State {
    #[inline(always)]
    pub const fn new(phase: Phase, deadline: u64) -> Self {
        Self(deadline & !7 | phase as u64)
    }

    #[inline(always)]
    pub const fn is(self, phase: Phase) -> bool {
        self.0 & 7 == phase as u64
    }

    #[inline(always)]
    pub const fn deadline(self) -> u64 {
        self.0 & !7
    }

    #[inline(always)]
    pub const fn can_lose(self) -> bool {
        self.is(Phase::Open) || self.is(Phase::Guarded)
    }

    #[inline(always)]
    pub const fn has_lost(self) -> bool {
        self.is(Phase::Doomed) || self.is(Phase::Broken)
    }

    /// Whether it has been promised that no conflict stops its commit.
    #[inline(always)]
    pub const fn is_guarded(self, now: u64) -> bool {
        (self.is(Phase::Guarded) || self.is(Phase::Committed)) && now < self.deadline()
    }

    /// For an outside change to something that the transaction holds: the verdict, and its next
    /// state.
    #[inline(always)]
    pub const fn meet(self, writer: Writer, now: u64, patience: u64) -> (Verdict, Self) {
        // The first writer starts the time for all.
        let is_first = self.is(Phase::Open) && self.deadline() == 0 && patience != 0;
        let next = if is_first { Self::new(Phase::Open, now + patience) } else { self };
        match writer {
            _ if !self.can_lose() && !self.is(Phase::Committed) => (Verdict::Pass, self),
            Writer::Patient if now < next.deadline() => (Verdict::Wait, next),
            Writer::Interruptible if self.is_guarded(now) => (Verdict::Interrupt, self),
            _ if self.is(Phase::Committed) => (Verdict::Breach, self),
            _ => (Verdict::Doom, Self::new(Phase::Doomed, 0)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rank {
    pub uid: u32,
    pub priority: i64,
    /// When its first try began.
    pub born: u64,
}

impl Rank {
    /// Whether it may commit a change to something that `rival` holds. One ordinary user's
    /// transaction never stands in another's way, as it would not stop their plain write either.
    pub fn beats(self, rival: Self) -> bool {
        if self.uid == rival.uid {
            (self.priority, rival.born) >= (rival.priority, self.born)
        } else {
            rival.uid != 0
        }
    }
}
