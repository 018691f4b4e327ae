//! What an undo does to bring the units back to how they were before the commit.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Action, Actions, Effects, Goal, Refresh, Snapshot};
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
    pub effects: Effects,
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
        let Some(before) = Snapshot::before(commit)? else {
            return Ok(Self { actions, ..Self::default() });
        };
        Ok(Self { actions, effects: before.certain_effects(), were_running: before.running })
    }

    /// Adds the units that the commit does not name, as far as they still need it.
    pub fn add_dependencies(&mut self) -> Result<()> {
        if self.actions.units.is_empty() {
            return Ok(());
        }
        let running = units::running()?;
        for (unit, action) in &mut self.actions.units {
            if action.goal == Goal::Running && is_target(unit) && !units::is_active(unit)? {
                *action = START_ALONE;
            }
        }
        self.start_what_went_down(&running)?;
        self.stop_what_was_pulled_in(&running)?;
        // By a new alias or dependency, the undo's own stops can hit older units.
        let stops = units::full_names(&self.actions.stops())?;
        let dependents = units::stopped_with(&stops, &running)?;
        for unit in stops.iter().filter(|unit| running.contains(*unit)).chain(&dependents) {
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

    fn start_what_went_down(&mut self, running: &BTreeSet<String>) -> Result<()> {
        let is_start = |action: Action| matches!(action.goal, Goal::Running | Goal::Alone);
        let starts = units::full_names(&self.actions.units_with(is_start))?;
        for unit in self.effects.went_down.clone() {
            if !running.contains(&unit) && !starts.contains(&unit) {
                self.bring_back(&unit, START);
            }
        }
        Ok(())
    }

    /// Leaves filesystems mounted, and leaves a unit that a later one requires or wants.
    fn stop_what_was_pulled_in(&mut self, running: &BTreeSet<String>) -> Result<()> {
        let stops = units::full_names(&self.actions.stops())?;
        let mut pulled_in = self.effects.pulled_in.clone();
        // A socket does not start again while its service runs.
        let sockets = stops.iter().chain(&pulled_in).filter(|unit| unit.ends_with(".socket"));
        let served = units::triggered_by(&sockets.collect::<Vec<_>>())?;
        pulled_in.extend(served);

        let is_older = |unit: &String| self.were_running.contains(unit);
        let is_left =
            |unit: &String| running.contains(unit) && !is_older(unit) && !stops.contains(unit);
        let is_later = |unit: &String| is_left(unit) && !pulled_in.contains(unit);
        for unit in pulled_in.iter().filter(|unit| is_left(unit) && !is_storage(unit)) {
            let dependents = units::stopped_with(&[unit], running)?;
            if dependents.iter().chain(&units::wanting(unit)?).any(is_later) {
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
