//! What is really enforced. Nothing is claimed that a denial has not just proved.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use sxn_api::methods::{self, Override, Status};
use sxn_api::text::printable;
use sxn_common::component::Component;
use sxn_common::control::{Counter, Mode};
use sxn_host::support::Cost;
use sxn_host::{clock, preemption};
use tokio::sync::Mutex;

use super::upkeep::count_blind_spots;
use super::{Daemon, wait_at_most};
use crate::policies::Desired;
use crate::stall::in_background;
use crate::store::Share;

/// After this, `status` answers with what the inspection before has found.
const INSPECTION_TIMEOUT: Duration = Duration::from_secs(6);

/// The problems that only a look at files can find: policies that are not signed.
#[derive(Default)]
pub struct Inspection {
    problems: RefCell<Vec<String>>,
    running: Mutex<()>,
}

impl Daemon {
    pub fn has_metrics(&self) -> bool {
        self.sinks.wants_status()
    }

    pub async fn inspect(&self) {
        let _running = self.inspection.running.lock().await;
        let policies = self.desired().policies.clone();
        let builds = self.builds.clone();
        let disk = self.disk.clone();
        let (changed, problems) = in_background(move || {
            let all = policies.in_force().into_iter();
            let changed = all.map(|(name, entry)| (name.clone(), builds.changed(&entry.policy)));
            (changed.collect::<Vec<_>>(), disk.unsigned(&policies))
        })
        .await;
        for (name, paths) in changed {
            self.rebinder.borrow_mut().set_changed(&name, paths);
        }
        self.inspection.problems.replace(problems);
    }

    pub async fn status(self: &Rc<Self>) -> Result<Status> {
        let daemon = self.clone();
        wait_at_most(INSPECTION_TIMEOUT, async move { daemon.inspect().await }).await;
        self.known_status()
    }

    /// Gives the metrics a snapshot, and sees to their endpoint.
    pub(super) fn publish_status(&self) {
        self.sinks.tend_metrics();
        if self.has_metrics() {
            let published = self.known_status().map(|status| self.sinks.publish(status));
            self.warnings.set_outcome("update the metrics", published);
        }
    }

    fn add_protections(&self, status: &mut Status, desired: &Desired) {
        let mut skipped = 0;
        for protection in self.protections().iter() {
            let mut protection = protection.borrow_mut();
            let component = protection.component();
            let proof = protection.prove();
            if let Err(error) = &proof
                && protection.is_wanted(desired)
                && !self.reconciler.failures.has(component)
            {
                status.problems.push(format!("{}: {error:#}", protection.consequence()));
            }
            let links = protection.programs().and_then(|programs| programs.links());
            let hooks = links.map_or(0, |links| links.count());
            skipped += links.map_or(0, |links| links.skipped());
            let mut entries = desired.policies.entries();
            status.protections.push(methods::Protection {
                name: component.word().into(),
                wanted: entries.any(|(_, entry)| protection.is_used_by(&entry.policy)),
                proven: proof.is_ok(),
                lever: protection.lever().into(),
                hooks,
            });
            protection.report(status);
        }
        status.blind_spots.insert("skipped".into(), skipped);
    }

    /// What the kernel lacks. It is a problem where a policy asks for what is lost.
    fn add_gaps(&self, status: &mut Status) {
        let support = &self.kernel.fit.support;
        for component in Component::ALL {
            let mut protections = status.protections.iter();
            let is_wanted = protections.any(|one| one.wanted && one.name == component.word());
            for gap in support.gaps(*component) {
                if status.problems.iter().any(|problem| problem.ends_with(&gap.cause)) {
                    continue;
                }
                if is_wanted && gap.cost != Cost::Speed {
                    status.problems.push(gap.to_string());
                } else {
                    status.warnings.push(gap.to_string());
                }
            }
        }
        if !support.has_backstop && preemption::is_full() == Some(true) {
            let problem = "the kernel has become preemptible since sxnd started: restart sxnd";
            status.problems.push(problem.into());
        }
    }

    fn add_mode(&self, status: &mut Status, desired: &Desired) -> Result<()> {
        let state = self.kernel.control.mode()?;
        status.mode = state.in_force().word().into();
        if state.in_force() == Mode::Off {
            let problem = "the kernel was booted with sxn.mode=off, so nothing is enforced";
            status.problems.push(problem.into());
        }
        if let Some(mode) = desired.settings.boot_mode() {
            let description = format!("sxn.mode={} on the kernel's command line", mode.word());
            status.overrides.push(Override { description, until: None });
        } else if let Some(word) = &desired.settings.boot_argument {
            status.warnings.push(format!(
                "sxn.mode={} on the kernel's command line is ignored: it takes audit, off or enforce",
                printable(word)
            ));
        }
        if let Some((mode, until)) = state.overridden {
            status.overrides.push(Override::of_mode(mode.word(), until.map(clock::timestamp)));
        }
        status.overrides.extend(desired.policies.overrides());
        Ok(())
    }

    fn add_events(&self, status: &mut Status) -> Result<()> {
        let control = &self.kernel.control;
        let log = self.log.borrow();
        status.events.insert("hits".into(), control.counter(Counter::Hits)?);
        for share in Share::ALL {
            status.events.insert(share.word().into(), log.total(share));
        }
        for (cause, count) in count_blind_spots(control)? {
            status.blind_spots.insert(cause.into(), count);
        }
        status.problems.extend(log.history.problem());
        status.warnings.extend(log.history.warning());
        status.warnings.extend(self.sinks.warnings());
        Ok(())
    }

    /// Looks at no file.
    pub fn known_status(&self) -> Result<Status> {
        let desired = self.desired();
        let mut status = Status {
            running: true,
            version: env!("CARGO_PKG_VERSION").into(),
            kernel: printable(nix::sys::utsname::uname()?.release().as_encoded_bytes()),
            policies: desired.policies.list(),
            problems: desired.policies.problems.values().cloned().collect(),
            warnings: self.ignored_files.borrow().clone(),
            ..Status::default()
        };
        status.problems.extend(desired.settings.problem.clone());
        self.add_mode(&mut status, &desired)?;
        status.problems.extend(self.reconciler.failures.problems());
        self.add_protections(&mut status, &desired);
        status.problems.extend(self.inspection.problems.borrow().iter().cloned());
        self.rebinder.borrow().report(&desired.policies, &mut status);
        status.problems.extend(
            self.log.borrow().calls.repeated_kills(|name| desired.policies.get(name).is_some()),
        );
        self.transactions.borrow().report(&mut status);
        self.add_events(&mut status)?;
        status.problems.extend(self.problems.all());
        status.warnings.extend(self.warnings.all());
        status.warnings.extend(self.machine.warnings());
        self.add_gaps(&mut status);
        Ok(status)
    }
}
