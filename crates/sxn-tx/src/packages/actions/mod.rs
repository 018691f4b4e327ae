//! The service actions that wait for a commit. All that is asked for one unit becomes one action.

mod effects;
mod inverse;

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Output, Stdio};
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sxn_api::text::printable;

pub use self::effects::{Effects, Snapshot};
pub use self::inverse::Inverse;
use super::{unit_names, units};

/// So many units, and so many other commands, can wait.
const LIMIT: usize = 1024;
/// What `systemctl` exits with for a unit that does not exist.
const NO_SUCH_UNIT: i32 = 5;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Goal {
    #[default]
    Unchanged,
    Running,
    /// Running, without a start of what it wants.
    Alone,
    Stopped,
}

/// What a unit needs if it is running already.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Refresh {
    #[default]
    Nothing,
    Reload,
    Restart,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Action {
    goal: Goal,
    refresh: Refresh,
}

impl Action {
    pub fn of(verb: &str) -> Option<Self> {
        let (goal, refresh) = match verb {
            "start" => (Goal::Running, Refresh::Nothing),
            "stop" => (Goal::Stopped, Refresh::Restart),
            "restart" => (Goal::Running, Refresh::Restart),
            "reload-or-restart" => (Goal::Running, Refresh::Reload),
            "try-restart" | "condrestart" => (Goal::Unchanged, Refresh::Restart),
            "reload" | "force-reload" | "try-reload-or-restart" | "reload-or-try-restart" => {
                (Goal::Unchanged, Refresh::Reload)
            }
            _ => return None,
        };
        Some(Self { goal, refresh })
    }

    fn then(self, next: Self) -> Self {
        let goal = if next.goal == Goal::Unchanged { self.goal } else { next.goal };
        Self { goal, refresh: self.refresh.max(next.refresh) }
    }

    fn verb(self) -> &'static str {
        match (self.goal, self.refresh) {
            (Goal::Stopped, _) => "stop",
            (Goal::Running, Refresh::Nothing) | (Goal::Alone, _) => "start",
            (Goal::Running, Refresh::Reload) => "reload-or-restart",
            (Goal::Running, Refresh::Restart) => "restart",
            (Goal::Unchanged, Refresh::Restart) => "try-restart",
            (Goal::Unchanged, _) => "try-reload-or-restart",
        }
    }

    fn call(self, unit: &str) -> Call {
        match self.goal {
            Goal::Alone => Call::of(&[self.verb(), "--job-mode=ignore-requirements", "--", unit]),
            _ => Call::of(&[self.verb(), "--", unit]),
        }
    }
}

/// The arguments of one `systemctl` command.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call(pub Vec<String>);

impl Call {
    pub(super) fn of(words: &[&str]) -> Self {
        Self(words.iter().map(|word| (*word).to_owned()).collect())
    }

    pub fn show(&self) -> String {
        let words: Vec<_> = self.0.iter().filter(|word| *word != "--").map(printable).collect();
        format!("systemctl {}", words.join(" "))
    }

    fn start(&self) -> io::Result<Child> {
        let mut systemctl = Command::new("systemctl");
        // With a keeper's group, the other protections would take it for one.
        systemctl.gid(0).arg("--no-ask-password").args(&self.0);
        systemctl.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()
    }

    pub fn run(&self) -> io::Result<Output> {
        self.start()?.wait_with_output()
    }

    /// The same for an order, which says little. It only queues its job once `waits` says no.
    fn order(&self, waits: &mut impl FnMut() -> bool) -> io::Result<Option<Output>> {
        if waits() {
            let mut child = self.start()?;
            while waits() {
                if child.try_wait()?.is_some() {
                    return child.wait_with_output().map(Some);
                }
                thread::sleep(Duration::from_millis(20));
            }
            child.kill()?;
            child.wait()?;
        }
        // systemd merges this with the same job, if it has that already.
        let queued = Self([vec!["--no-block".to_owned()], self.0.clone()].concat()).run()?;
        Ok((!queued.status.success()).then_some(queued))
    }

    /// Gives why it has failed, if it has.
    fn failure(&self, outcome: io::Result<Output>) -> Option<String> {
        let cause = match outcome {
            Ok(output) if matches!(output.status.code(), Some(0 | NO_SUCH_UNIT)) => return None,
            Ok(output) => first_line(&output.stderr),
            Err(error) => error.to_string(),
        };
        Some(format!("`{}` has failed: {cause}", self.show()))
    }
}

pub(super) fn first_line(output: &[u8]) -> String {
    printable(output.split(|byte| *byte == b'\n').next().unwrap_or_default())
}

pub struct Report {
    /// How commands have failed, or that they were not waited for.
    pub failures: Vec<String>,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Actions {
    /// `daemon-reload` and `daemon-reexec`.
    pub reloads: bool,
    pub reexecutes: bool,
    /// In the order in which they were last started or stopped.
    units: Vec<(String, Action)>,
    others: Vec<Call>,
}

impl Actions {
    pub fn is_full(&self) -> bool {
        self.units.len() >= LIMIT || self.others.len() >= LIMIT
    }

    pub fn add(&mut self, unit: &str, action: Action) {
        if !unit_names::takes_orders(unit) {
            return;
        }
        let needs_no_suffix = |name: &&str| !name.contains('.') && !unit_names::is_pattern(name);
        let unit = unit.strip_suffix(".service").filter(needs_no_suffix).unwrap_or(unit);
        let known = self.units.iter().position(|(other, _)| other == unit);
        if let Some(index) = known.filter(|_| action.goal == Goal::Unchanged) {
            let earlier = &mut self.units[index].1;
            *earlier = earlier.then(action);
            return;
        }
        let earlier = known.map(|index| self.units.remove(index).1).unwrap_or_default();
        self.units.push((unit.to_owned(), earlier.then(action)));
    }

    /// For `--now`, which stops or restarts the instances of a template, and starts none.
    pub fn add_now(&mut self, unit: &str, action: Action) {
        let instances = unit_names::instances(unit).filter(|_| action.goal != Goal::Running);
        self.add(instances.as_deref().unwrap_or(unit), action);
    }

    pub fn add_other(&mut self, call: Call) {
        self.others.retain(|other| *other != call);
        self.others.push(call);
    }

    pub fn keep_only_reloads(&mut self) {
        self.units.clear();
        self.others.clear();
    }

    /// The stops come first. One that was asked for after a start runs again in its turn: by an
    /// alias, a pattern or a dependency, both can be for the same unit.
    pub fn commands(&self) -> Vec<Call> {
        let call = |(unit, action): &(String, Action)| action.call(unit);
        // A unit whose file has gone is stopped as systemd still knows it.
        let stops = self.units.iter().filter(|(_, action)| action.goal == Goal::Stopped);
        let mut all: Vec<_> = stops.map(call).collect();
        if self.reexecutes {
            all.push(Call::of(&["daemon-reexec"]));
        } else if self.reloads {
            all.push(Call::of(&["daemon-reload"]));
        }
        let mut has_started = false;
        for entry @ (_, action) in &self.units {
            has_started |= action.goal == Goal::Running;
            if action.goal != Goal::Stopped || has_started {
                all.push(call(entry));
            }
        }
        all.extend(self.others.iter().cloned());
        all
    }

    fn units_with(&self, is_wanted: impl Fn(Action) -> bool) -> Vec<&str> {
        let wanted = self.units.iter().filter(|(_, action)| is_wanted(*action));
        wanted.map(|(unit, _)| unit.as_str()).collect()
    }

    /// The units that are to be stopped.
    fn stops(&self) -> Vec<&str> {
        self.units_with(|action| action.goal == Goal::Stopped)
    }

    /// Runs them all, and waits for each while `waits` says so.
    pub fn run(&self, mut waits: impl FnMut() -> bool) -> Report {
        let failed_before = units::failed(&self.stops());
        let run = |call: &Call| match call.order(&mut waits).transpose() {
            Some(outcome) => call.failure(outcome),
            None => Some(format!("`{}` was not waited for, and goes on", call.show())),
        };
        let failures = self.commands().iter().filter_map(run).collect();
        let mut report = Report { failures, warnings: Vec::new() };
        let (before, after) = match (failed_before, units::failed(&self.stops())) {
            (Ok(before), Ok(after)) => (before, after),
            (Err(error), _) | (_, Err(error)) => {
                report.warnings.push(format!("a stopped unit may be left failed, since {error:#}"));
                return report;
            }
        };
        // A stop command that the commit has deleted fails, and would leave the machine degraded.
        for unit in after.iter().filter(|unit| !before.contains(unit)) {
            let reset = Call::of(&["reset-failed", "--", unit]);
            report.failures.extend(reset.failure(reset.run()));
            report.warnings.push(format!(
                "{0} did not stop cleanly after the commit; see `journalctl -u {0}`",
                printable(unit)
            ));
        }
        report
    }

    /// Runs them all without waiting for the units, and gives how they have failed.
    pub fn queue(&self) -> Vec<String> {
        let queue = |call: &Call| call.failure(call.order(&mut || false).transpose()?);
        self.commands().iter().filter_map(queue).collect()
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    const VERBS: [&str; 6] =
        ["start", "stop", "restart", "reload-or-restart", "try-restart", "try-reload-or-restart"];

    /// `None` while a unit is stopped, and otherwise how much of the new files it has taken up.
    fn step(unit: Option<Refresh>, verb: &str) -> Option<Refresh> {
        match (verb, unit) {
            ("stop", _) | ("try-restart" | "try-reload-or-restart", None) => None,
            ("restart" | "try-restart", _) | (_, None) => Some(Refresh::Restart),
            ("start", running) => running,
            (_, Some(taken)) => Some(taken.max(Refresh::Reload)),
        }
    }

    fn run(actions: &Actions, unit: Option<Refresh>) -> Option<Refresh> {
        actions.commands().iter().fold(unit, |unit, call| step(unit, &call.0[0]))
    }

    proptest! {
        #[test]
        fn one_action_does_what_all_would_and_its_inverse_takes_that_back(
            verbs in vec(proptest::sample::select(&VERBS), 1..6),
            was_running: bool,
        ) {
            let before = was_running.then_some(Refresh::Nothing);
            let mut actions = Actions::default();
            for (verb, unit) in verbs.iter().zip(["app", "app.service"].iter().cycle()) {
                actions.add(unit, Action::of(verb).unwrap());
            }
            let after = run(&actions, before);
            prop_assert_eq!(actions.commands().len(), 1);
            prop_assert_eq!(after, verbs.iter().fold(before, |unit, verb| step(unit, verb)));
            let inverse = actions.inverse_with(|_| Ok(was_running)).unwrap();
            let undone = run(&inverse, after.map(|_| Refresh::Nothing));
            prop_assert_eq!(undone.is_some(), was_running);
            prop_assert!(undone >= after || !was_running);
        }
    }
}
