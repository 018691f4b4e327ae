//! Public advisories, each played without sxn and under the default policy. `docs/advisories.md`
//! has to give the result that is found here, also where that is a miss.

mod programs;
mod stand_ins;

use std::panic::catch_unwind;

use super::HARMFUL;
use crate::harness::guest::EXT4;
use crate::harness::prelude::*;
use crate::harness::{trial, trial_name};

const PAGE: &str = include_str!("../../../../docs/advisories.md");

enum Play {
    /// Gives whether the harm was done.
    Program(fn() -> bool),
    /// A script of root's, which succeeds if the harm was done.
    StandIn(&'static str),
}

struct Advisory {
    id: &'static str,
    play: Play,
}

fn all() -> impl Iterator<Item = &'static Advisory> {
    programs::ALL.iter().chain(stand_ins::ALL)
}

pub fn trials() -> Vec<Trial> {
    all().map(|advisory| trial(module_path!(), &advisory.function(), || advisory.judge())).collect()
}

/// Runs before any daemon has.
pub fn play_unprotected(selected: impl Fn(&str) -> bool) {
    for advisory in all().filter(|advisory| selected(&advisory.name())) {
        if catch_unwind(|| advisory.harms()).unwrap_or(false) {
            HARMFUL.lock().unwrap().insert(advisory.name());
        }
    }
}

impl Advisory {
    /// The flawed programs are fetched only for `--full`.
    fn function(&self) -> String {
        let prefix = if matches!(self.play, Play::Program(_)) { "slow_" } else { "" };
        format!("{prefix}{}", self.id.to_lowercase().replace('-', "_"))
    }

    fn name(&self) -> String {
        trial_name(module_path!(), &self.function())
    }

    fn harms(&self) -> bool {
        enter(EXT4);
        match self.play {
            Play::Program(play) => play(),
            Play::StandIn(script) => sh(ROOT, &format!("{}\n{script}", stand_ins::FUNCTIONS)),
        }
    }

    fn judge(&self) {
        assert!(HARMFUL.lock().unwrap().contains(&self.name()), "it does no harm even without sxn");
        sxnd::reset();
        let events = Events::from_now();
        let harmed = self.harms();
        let refusal = events.races().into_iter().find(|event| event.prevented);
        let result = match (harmed, refusal) {
            (true, _) => "**missed**".to_owned(),
            (false, Some(refusal)) => format!("stopped by `{}`", refusal.rule),
            (false, None) => panic!("it has done no harm, but nothing was refused"),
        };
        let row = PAGE.lines().find(|line| line.starts_with(&format!("| {} |", self.id))).unwrap();
        assert!(row.contains(&format!("| {result}")), "it is {result}, but the page says {row}");
    }
}
