//! A process and its twin, as the kernel, the tracer and the daemon all see them.

use crate::limits::PAIR_AREAS;

/// For how many nanoseconds a read waits for the tracer.
pub const CAPTURE_TIMEOUT: u64 = 5_000_000_000;

crate::words! {
    State {
        Clean = 0 "clean",
        /// Its first read of a secret waits for the tracer.
        Capturing = 1 "capturing",
        Paired = 2 "paired",
        /// Taint alone decides from now on.
        Diverged = 3 "diverged",
        /// It goes on as its twin.
        Swapped = 4 "swapped",
        /// It holds nothing that its twin does not.
        Retired = 5 "retired",
    }
}

impl State {
    #[inline(always)]
    pub const fn may_become(self, next: Self) -> bool {
        use State::*;
        matches!(
            (self, next),
            (Clean, Capturing)
                | (Capturing, Paired | Diverged)
                | (Paired, Diverged | Swapped | Retired)
        )
    }
}

crate::words! {
    /// Why a tainted process has no twin to speak for it.
    Obstacle {
        Off = 0 "off",
        Differs = 1 "differs",
        Diverged = 2 "diverged",
        Threads = 3 "threads",
        Debugger = 4 "debugger",
        Timeout = 5 "timeout",
        Limit = 6 "limit",
        Tracer = 7 "no-tracer",
        Unsupported = 8 "unsupported",
        Late = 9 "late",
        Signals = 10 "sigcont",
        CallRules = 11 "call-rules",
    }
}

impl Obstacle {
    pub const fn cause(self) -> &'static str {
        match self {
            Self::Off => "its policy has twins turned off",
            Self::Differs => "its twin's output differs",
            Self::Diverged => "its twin has taken another way",
            Self::Threads => "it has no twin, since its threads could not stay parked",
            Self::Debugger => "it has no twin, since it is being traced",
            Self::Timeout => "it has no twin, after a time-out",
            Self::Limit => "it has no twin, since a limit on pairs or their size was reached",
            Self::Tracer => "it has no twin, since the tracer was not running",
            Self::Unsupported => "it has no twin, since it did something that a twin cannot follow",
            Self::Late => "it has no twin, since it could not be held before it had the data",
            Self::Signals => "it has no twin, since it handles SIGCONT",
            Self::CallRules => "it has no twin, since it is under call rules",
        }
    }
}

/// What the tracer says of the call that it lets a process make, and what the kernel asks for in
/// return.
pub mod ticket {
    /// The twin makes the same call with the same bytes.
    pub const SAME: u64 = 1;
    /// If it is a leak, the tracer can send the twin's bytes, or put the twin in the process's
    /// place.
    pub const SCRUB: u64 = 2;
    pub const SWAP: u64 = 4;

    /// The one of these `remedies` that is applied, or zero.
    #[inline(always)]
    pub const fn remedy(remedies: u64) -> u64 {
        if remedies & SWAP != 0 { SWAP } else { remedies & SCRUB }
    }
}

/// What a process has read since the tracer last looked.
pub mod touch {
    pub const SECRET: u64 = 1;
    /// Something that derives from one, and whose very form may tell.
    pub const DERIVED: u64 = 2;
}

/// `W` is a word, which user space holds as an atomic.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Pair<W> {
    /// The process, or zero while this place is free. Only the tracer frees one.
    pub pid: W,
    /// The number of a [`State`].
    pub state: W,
    /// The thread that reads, and the call with which it does.
    pub thread: W,
    pub call: W,
    /// When it stops waiting for the tracer.
    pub deadline: W,
    /// Its policies want it to read the shadow in the first place.
    pub swaps_at_read: W,
    /// Bits of [`ticket`], for the thread's current call; and the one that the kernel asks for.
    pub ticket: W,
    pub remedy: W,
    /// Bits of [`touch`], the policies of what was read, and the key of its label.
    pub touched: W,
    pub policies: W,
    pub source: W,
    /// The key of what it last wrote to.
    pub target: W,
    /// The number of an [`Obstacle`], once it has diverged.
    pub obstacle: W,
    /// The keys of shared memory that its taint has labelled, and whether that agrees with the
    /// twin's.
    pub areas: [W; PAIR_AREAS],
    pub areas_agree: W,
}

/// Whether output may go unlabelled and unjudged. What the same call has read voids its ticket.
#[inline(always)]
pub const fn passes(state: u64, ticket: u64, touched: u64) -> bool {
    state == State::Paired as u64 && ticket & ticket::SAME != 0 && touched == 0
}

/// Whether a pair in this state has shown its process to hold nothing of a secret.
#[inline(always)]
pub const fn cures(state: u64) -> bool {
    state == State::Swapped as u64 || state == State::Retired as u64
}
