//! What is really enforced. Nothing is claimed that a denial has not just proved.

use anyhow::Result;
use sxn_api::event;
use sxn_api::methods::{Override, Protection, Status};
use sxn_api::text::printable;
use sxn_common::control::{Counter, Mode};

use crate::daemon::Daemon;
use crate::events::timestamp;
use crate::store::Share;

impl Daemon {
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
        if self.options.config_dir.join("allowed_signers").exists() {
            problems.push(
                "allowed_signers exists, but this version of sxn does not check signatures".into(),
            );
        }

        let mut warnings = self.folder_warnings.clone();
        warnings.extend(self.notes.values().chain(&self.recorder.history.trouble).cloned());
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
        overrides.extend(mode.overridden.map(|(mode, until)| Override {
            description: format!("{} mode", mode.word()),
            until: until.map(timestamp),
        }));
        overrides.extend(self.policies.overrides());

        let mut events = vec![("hits".to_owned(), self.kernel.control.counter(Counter::Hits)?)];
        for share in Share::ALL {
            events.push((share.word().to_owned(), self.recorder.total(share)?));
        }
        let (name, lever) = (event::RACES.to_owned(), "lsm".to_owned());
        let races =
            Protection { name, wanted, proven: proof.is_ok(), lever, hooks: self.kernel.hooks() };
        Ok(Status {
            running: true,
            version: env!("CARGO_PKG_VERSION").into(),
            kernel: printable(nix::sys::utsname::uname()?.release().as_encoded_bytes()),
            mode: mode.in_force().word().into(),
            protections: vec![races],
            policies: self.policies.list(),
            overrides,
            events: events.into_iter().collect(),
            blind_spots: self.kernel.blind_spots()?,
            problems,
            warnings,
        })
    }
}
