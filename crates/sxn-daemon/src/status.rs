//! What is really enforced. Nothing is claimed that a denial has not just proved.

use anyhow::Result;
use sxn_api::event;
use sxn_api::methods::{Override, Protection, Status};
use sxn_api::text::printable;
use sxn_common::component::Component;
use sxn_common::control::{Counter, Mode};
use sxn_host::calls::{LSM_AND_SIGNAL, OVERRIDE};
use sxn_host::preemption;
use sxn_host::support::Cost;

use crate::daemon::Daemon;
use crate::events::timestamp;
use crate::store::Share;

impl Daemon {
    fn calls_status(&mut self, problems: &mut Vec<String>) -> Result<Protection> {
        let proof = self.kernel.calls.prove(&mut self.kernel.control);
        if let (true, Err(error)) = (self.wants_calls()?, &proof) {
            problems.push(format!("the call rules are not enforced: {error:#}"));
        }
        for name in self.policies.list().into_iter().map(|policy| policy.name) {
            let Some(entry) = self.policies.get(&name) else { continue };
            problems.extend(
                self.builds.changed(&entry.policy).map(|cause| format!("policy {name}: {cause}")),
            );
        }
        let available =
            if self.kernel.fit.support.can_override { OVERRIDE } else { LSM_AND_SIGNAL };
        Ok(Protection {
            name: event::CALLS.into(),
            wanted: self.policies.uses_calls(),
            proven: proof.is_ok(),
            lever: proof.unwrap_or(available).into(),
            hooks: self.kernel.calls.hooks(),
        })
    }

    fn secrets_status(&self, problems: &mut Vec<String>) -> Result<Protection> {
        let (proof, hooks) = (self.kernel.secrets.prove(), self.kernel.secrets.hooks());
        if let (true, Err(error)) = (self.wants_secrets()?, &proof) {
            problems.push(format!("secrets are not kept: {error:#}"));
        }
        let (name, wanted) = (event::SECRETS.into(), self.policies.uses_secrets());
        Ok(Protection { name, wanted, proven: proof.is_ok(), lever: "lsm".into(), hooks })
    }

    /// What the kernel lacks. It is a problem where a policy asks for what is lost.
    fn name_gaps(&self, problems: &mut Vec<String>, warnings: &mut Vec<String>) {
        let support = &self.kernel.fit.support;
        for component in Component::ALL {
            let is_wanted = match component {
                Component::Races => self.policies.uses_races(),
                Component::Calls => self.policies.uses_calls(),
                Component::Secrets => self.policies.uses_secrets(),
                Component::Recorder | Component::Tx => false,
            };
            for gap in support.gaps(*component) {
                if problems.iter().any(|problem| problem.ends_with(&gap.cause)) {
                    continue;
                }
                let list = if is_wanted && gap.cost != Cost::Speed {
                    &mut *problems
                } else {
                    &mut *warnings
                };
                list.push(gap.to_string());
            }
        }
        if !support.has_backstop && preemption::is_full() == Some(true) {
            problems
                .push("the kernel has become preemptible since sxnd started: restart sxnd".into());
        }
    }

    pub fn status(&mut self) -> Result<Status> {
        let (mode, wanted) = (self.kernel.control.mode()?, self.policies.uses_races());
        let proof = self.kernel.prove();
        let mut problems: Vec<_> =
            self.policies.problems.values().chain(&self.settings.problem).cloned().collect();
        match &proof {
            _ if mode.in_force() == Mode::Off => {
                problems
                    .push("the kernel was booted with sxn.mode=off, so nothing is enforced".into());
            }
            Err(error) if wanted => {
                problems.push(format!("the race rules are not enforced: {error:#}"))
            }
            _ => {}
        }
        let calls = self.calls_status(&mut problems)?;
        let secrets = self.secrets_status(&mut problems)?;
        let twins = self.pairs();
        problems.extend(self.ledger.twins.problem());
        problems.extend(self.disk.unsigned(&self.policies));
        problems.extend(self.transaction_problems());

        let mut warnings = self.folder_warnings.clone();
        warnings.extend(self.notes.values().chain(&self.chronicle.history.trouble).cloned());
        warnings.extend(self.ledger.warnings());
        self.name_gaps(&mut problems, &mut warnings);
        let mut overrides = Vec::new();
        match (&self.settings.boot_argument, self.settings.boot_mode()) {
            (_, Some(mode)) => {
                let description = format!("sxn.mode={} on the kernel's command line", mode.word());
                overrides.push(Override { description, until: None });
            }
            (Some(word), None) => warnings.push(format!(
                "sxn.mode={} on the kernel's command line is ignored: it takes audit, off or enforce",
                printable(word)
            )),
            (None, None) => {}
        }
        overrides.extend(
            mode.overridden
                .map(|(mode, until)| Override::of_mode(mode.word(), until.map(timestamp))),
        );
        overrides.extend(self.policies.overrides());

        let mut events = vec![("hits".to_owned(), self.kernel.control.counter(Counter::Hits)?)];
        for share in Share::ALL {
            events.push((share.word().to_owned(), self.chronicle.total(share)?));
        }
        let (name, lever) = (event::RACES.to_owned(), "lsm".to_owned());
        let races =
            Protection { name, wanted, proven: proof.is_ok(), lever, hooks: self.kernel.hooks() };
        Ok(Status {
            running: true,
            version: env!("CARGO_PKG_VERSION").into(),
            kernel: printable(nix::sys::utsname::uname()?.release().as_encoded_bytes()),
            mode: mode.in_force().word().into(),
            protections: vec![races, calls, secrets],
            policies: self.policies.list(),
            overrides,
            events: events.into_iter().collect(),
            blind_spots: self.kernel.blind_spots()?,
            twins,
            transactions: self.open_transactions(),
            problems,
            warnings,
        })
    }
}
