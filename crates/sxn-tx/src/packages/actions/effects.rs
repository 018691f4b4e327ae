//! What a commit's actions do to the units that they do not name. That is noted as they end, since
//! later it could not be told from what the administrator has done.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Action, Actions, Goal, Refresh};
use crate::packages::units;

/// By their full names.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Effects {
    /// Each comes after the one that took it along.
    pub(super) went_down: Vec<String>,
    pub(super) pulled_in: Vec<String>,
}

/// The units before a commit's actions.
pub struct Snapshot {
    pub(super) running: BTreeSet<String>,
    /// Without those that are still starting, such as a job that will end by itself.
    started: BTreeSet<String>,
    /// What the stops will take along, by dependencies that the commit may remove.
    stopped_along: Vec<String>,
}

impl Snapshot {
    /// `None` if the actions name no unit.
    pub fn before(actions: &Actions) -> Result<Option<Self>> {
        if actions.units.is_empty() {
            return Ok(None);
        }
        let running = units::running()?;
        let started = units::started()?;
        let stopped_along = units::stopped_with(&actions.stops(), &started)?;
        Ok(Some(Self { running, started, stopped_along }))
    }

    /// Those that are known before the actions run.
    pub(super) fn certain_effects(&self) -> Effects {
        Effects { went_down: self.stopped_along.clone(), pulled_in: Vec::new() }
    }

    /// For `actions` that have just run. A change counts only if a dependency leads to it.
    pub fn effects(&self, actions: &Actions) -> Result<Effects> {
        let now = units::running()?;
        let starts = actions.units_with(|action| action.goal == Goal::Running);
        let pulled_in = units::started_with(&starts, &(&now - &self.running))?;

        let can_stop_others =
            |action: Action| action.goal != Goal::Unchanged || action.refresh == Refresh::Restart;
        let mut causes = units::full_names(&actions.units_with(can_stop_others))?;
        causes.extend_from_slice(&self.stopped_along);
        causes.extend_from_slice(&pulled_in);

        let mut unexplained = Vec::new();
        for unit in self.started.difference(&now) {
            unexplained.push((unit.clone(), units::stoppers(unit)?));
        }
        let mut went_down = Vec::new();
        while let Some(index) = unexplained.iter().position(|(unit, stoppers)| {
            causes.iter().any(|cause| cause == unit || stoppers.contains(cause))
        }) {
            let (unit, _) = unexplained.remove(index);
            causes.push(unit.clone());
            went_down.push(unit);
        }
        Ok(Effects { went_down, pulled_in })
    }
}
