//! What an undo does to bring the units back to how they were before the commit.

use std::collections::BTreeSet;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Action, Actions, Goal, Refresh};
use crate::packages::units;

const START: Action = Action { goal: Goal::Running, refresh: Refresh::Nothing };
const RESTART: Action = Action { goal: Goal::Running, refresh: Refresh::Restart };

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Inverse {
    pub actions: Actions,
    /// The full names of the units that ran before the commit, if it acts on any.
    were_running: BTreeSet<String>,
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

impl Inverse {
    /// For a commit whose `actions` have not run yet.
    pub fn of(commit: &Actions) -> Result<Self> {
        let mut actions = commit.inverse_with(units::is_active)?;
        if commit.units.is_empty() {
            return Ok(Self { actions, were_running: BTreeSet::new() });
        }
        let were_running = units::running()?;
        for unit in units::stopped_with(&commit.stops())?.intersection(&were_running) {
            actions.add(unit, START);
        }
        Ok(Self { actions, were_running })
    }

    /// Adds a restart of what ran before the commit, and would now go down with a stop. The commit
    /// may have given it another name or dependency, so this has to wait for the undo.
    pub fn spare_older_units(&mut self) -> Result<()> {
        let affected = units::stopped_with(&self.actions.stops())?;
        if affected.is_disjoint(&self.were_running) {
            return Ok(());
        }
        for unit in (&affected & &self.were_running).intersection(&units::running()?) {
            self.actions.add(unit, RESTART);
        }
        Ok(())
    }
}
