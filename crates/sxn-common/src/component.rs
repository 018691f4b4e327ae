//! The parts of sxn that each have a BPF object, and so run or fail on their own.

use crate::hooks::{self, Hook};

crate::words! {
    Component {
        Races = 1 "races",
        Calls = 2 "calls",
        Recorder = 3 "recorder",
        Secrets = 4 "secrets",
        Tx = 5 "tx",
    }
}

impl Component {
    /// All that it may attach, but for the guards of single calls.
    pub fn hooks(self) -> impl Iterator<Item = Hook> {
        use hooks::{CALLS, DELEGATED_PATHS, MACHINES, ORDER, PATHS, RECORDER, SITES};
        let lists: &[&[Hook]] = match self {
            Self::Races => &[hooks::RACES],
            Self::Calls => &[CALLS, SITES, ORDER, MACHINES, PATHS, DELEGATED_PATHS],
            Self::Recorder => &[PATHS, RECORDER],
            Self::Secrets => &[hooks::SECRETS],
            Self::Tx => &[hooks::TX],
        };
        lists.iter().copied().flatten().copied()
    }

    /// As a sentence names it.
    pub const fn title(self) -> &'static str {
        match self {
            Self::Races => "the race rules",
            Self::Calls => "the call rules",
            Self::Recorder => "recordings",
            Self::Secrets => "the rules for secrets",
            Self::Tx => "transactions",
        }
    }
}
