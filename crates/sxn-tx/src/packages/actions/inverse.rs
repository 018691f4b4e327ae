//! What an undo does to bring the units back to how they were before the commit.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Action, Actions, Goal, Refresh};
use crate::packages::units;

const START: Action = Action { goal: Goal::Running, refresh: Refresh::Nothing };
const START_ALONE: Action = Action { goal: Goal::Alone, refresh: Refresh::Nothing };
const STOP: Action = Action { goal: Goal::Stopped, refresh: Refresh::Restart };
const RESTART: Action = Action { goal: Goal::Running, refresh: Refresh::Restart };

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inverse {
    pub actions: Actions,
    /// The full names of the units that ran before the commit, if it acts on any.
    were_running: BTreeSet<String>,
    /// Those of them that its stops take along, by dependencies that it may remove.
    stopped_along: Vec<String>,
    /// The units that it starts or restarts by name.
    started: Vec<String>,
}

impl Actions {
    pub(super) fn inverse_with(&self, is_active: impl Fn(&str) -> Result<bool>) -> Result<Self> {
        let mut inverse =
            Self { reloads: self.reloads, reexecutes: self.reexecutes, ..Self::default() };
        for (given, action) in &self.units {
            // A pattern matches only what is loaded, which a stopped unit no longer is.
            for unit in units::expand(given)? {
                let goal = match action.goal {
                    Goal::Unchanged => Goal::Unchanged,
                    _ if is_active(&unit)? => Goal::Running,
                    _ => Goal::Stopped,
                };
                inverse.add(&unit, Action { goal, refresh: action.refresh });
            }
        }
        // A stop after a start could take the started unit along.
        inverse.units.sort_by_key(|(_, action)| action.goal != Goal::Stopped);
        Ok(inverse)
    }
}

fn is_target(unit: &str) -> bool {
    unit.ends_with(".target")
}

fn is_storage(unit: &str) -> bool {
    [".automount", ".mount", ".swap"].iter().any(|suffix| unit.ends_with(suffix))
}

impl Inverse {
    /// For a commit whose `actions` have not run yet.
    pub fn of(commit: &Actions) -> Result<Self> {
        let actions = commit.inverse_with(units::is_active)?;
        if commit.units.is_empty() {
            return Ok(Self { actions, ..Self::default() });
        }
        let were_running = units::running()?;
        let stopped_along = units::stopped_with(&commit.stops(), &were_running)?;
        let started = commit.units_with(|action| action.goal == Goal::Running);
        let started = started.into_iter().map(str::to_owned).collect();
        Ok(Self { actions, were_running, stopped_along, started })
    }

    /// Adds the units that the commit has reached without naming them. That has to wait for the
    /// undo: the commit's files give units new names and dependencies, and its restarts can fail.
    pub fn add_dependencies(&mut self) -> Result<()> {
        if self.actions.units.is_empty() {
            return Ok(());
        }
        let running = units::running()?;
        let pulled_in = units::started_with(&self.started, &(&running - &self.were_running))?;
        for (unit, action) in &mut self.actions.units {
            if action.goal == Goal::Running && is_target(unit) && !units::is_active(unit)? {
                *action = START_ALONE;
            }
        }
        self.start_what_went_down(&pulled_in, &running)?;
        self.stop_what_was_pulled_in(&pulled_in, &running)?;
        // By a new alias or dependency, the undo's own stops can hit older units.
        let stops = units::full_names(&self.actions.stops())?;
        let dependents = units::stopped_with(&stops, &running)?;
        for unit in stops.iter().chain(&dependents) {
            self.bring_back(unit, RESTART);
        }
        Ok(())
    }

    /// A target would also start those of its units that were stopped before the commit.
    fn bring_back(&mut self, unit: &str, action: Action) {
        if self.were_running.contains(unit) {
            self.actions.add(unit, if is_target(unit) { START_ALONE } else { action });
        }
    }

    fn start_what_went_down(
        &mut self,
        pulled_in: &[String],
        running: &BTreeSet<String>,
    ) -> Result<()> {
        let can_stop_others =
            |action: Action| action.goal == Goal::Stopped || action.refresh == Refresh::Restart;
        let mut causes = units::full_names(&self.actions.units_with(can_stop_others))?;
        causes.extend_from_slice(&self.stopped_along);
        causes.extend_from_slice(pulled_in);
        let is_start = |action: Action| matches!(action.goal, Goal::Running | Goal::Alone);
        let starts = units::full_names(&self.actions.units_with(is_start))?;

        let mut down = Vec::new();
        for unit in self.were_running.difference(running).filter(|unit| !starts.contains(unit)) {
            down.push((unit.clone(), units::stoppers(unit)?));
        }
        while let Some(index) = down.iter().position(|(unit, stoppers)| {
            causes.iter().any(|cause| cause == unit || stoppers.contains(cause))
        }) {
            let (unit, _) = down.remove(index);
            self.bring_back(&unit, START);
            causes.push(unit);
        }
        Ok(())
    }

    /// Leaves filesystems mounted, and leaves what a unit needs that was started after the commit.
    fn stop_what_was_pulled_in(
        &mut self,
        pulled_in: &[String],
        running: &BTreeSet<String>,
    ) -> Result<()> {
        let stops = units::full_names(&self.actions.stops())?;
        let is_older = |unit: &String| self.were_running.contains(unit);
        let is_later =
            |unit: &String| !is_older(unit) && !pulled_in.contains(unit) && !stops.contains(unit);
        for unit in pulled_in.iter().filter(|unit| !is_storage(unit) && !stops.contains(unit)) {
            let dependents = units::stopped_with(&[unit], running)?;
            if dependents.iter().any(is_later) {
                continue;
            }
            if dependents.iter().any(is_older) {
                // Behind their restarts, it would take them down again.
                self.actions.units.insert(0, (unit.clone(), STOP));
            } else {
                self.actions.add(unit, STOP);
            }
        }
        Ok(())
    }
}
