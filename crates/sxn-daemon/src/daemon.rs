//! The daemon's state, how it comes to be, and the global mode.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use jiff::SignedDuration;
use sxn_api::methods::{self, Changes};
use sxn_common::control::{Mode, Word};
use sxn_common::hash;
use sxn_host::checks::{self, Level};
use sxn_host::support::Unsupported;
use sxn_host::{clock, pins};
use sxn_policy::compile::kernel_mode;
use tokio::sync::Notify;
use tracing::warn;

use crate::accounts::Accounts;
use crate::bpf::Kernel;
use crate::events::intake::{RING, Ring, TALLIES, Tallies};
use crate::events::{Chronicle, Topic};
use crate::policies::builds::Builds;
use crate::policies::disk::Disk;
use crate::policies::set::PolicySet;
use crate::secrets::Ledger;
use crate::settings::Settings;
use crate::sinks::{Progress, Sink};
use crate::store::History;
use crate::transactions::Transactions;
use crate::upkeep::Upkeep;
use crate::{Options, files};

/// Tasks borrow the daemon only between their waits.
pub type Shared = Rc<RefCell<Daemon>>;

pub struct Daemon {
    pub started: Instant,
    pub options: Options,
    pub settings: Settings,
    pub kernel: Kernel,
    pub accounts: Accounts,
    pub policies: PolicySet,
    pub disk: Disk,
    pub chronicle: Chronicle,
    pub ring: Ring,
    pub tallies: Tallies,
    pub upkeep: Upkeep,
    /// Warnings for `status`, by the part that raised them.
    pub notes: BTreeMap<&'static str, String>,
    pub folder_warnings: Vec<String>,
    pub sinks: BTreeMap<Sink, Progress>,
    pub builds: Builds,
    pub transactions: Transactions,
    pub ledger: Ledger,
    /// Says that the ledger has another ring of steps, or none.
    pub new_steps: Rc<Notify>,
    /// Each recording holds a copy.
    pub recordings: Rc<()>,
    /// Set once sxn has left the kernel, after which nothing may be repaired.
    pub unloaded: bool,
    pub stop: Rc<Notify>,
}

/// As in "1h 30m".
pub fn duration(seconds: u64) -> String {
    format!(
        "{:#}",
        SignedDuration::try_from(Duration::from_secs(seconds)).unwrap_or(SignedDuration::MAX)
    )
}

fn preflight() -> Result<()> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "only root can load sxn into the kernel. Fix: run `sudo sxnd`, or `sudo systemctl start sxn`"
    );
    let failures = checks::essentials().into_iter().filter(|check| check.level == Level::Failure);
    let failures: Vec<_> = failures
        .map(|check| format!("{}\n  Fix: {}", check.detail, check.fix.unwrap_or_default()))
        .collect();
    if !failures.is_empty() {
        bail!("this kernel cannot run sxn:\n{}", failures.join("\n"));
    }
    Ok(())
}

impl Daemon {
    /// Returns when the policies are in force, and proven to be.
    pub fn start(options: Options) -> Result<Self> {
        preflight()?;
        // A profile takes hundreds of links where calls can be overridden.
        crate::sys::allow_descriptors(0)?;
        let settings = Settings::at_start(&options)?;
        files::make_folder(&options.run_dir, 0o755)?;
        _ = files::make_folder(&options.state_dir, 0o700).inspect_err(|error| warn!("{error:#}"));
        let (kernel, tampered) = Kernel::open(&options.run_dir)?;
        let history = History::open(&options.state_dir.join("events.db"), settings.config.keep)?;
        // Half of a hash, which does not give the seed away.
        let stream = hash::mix(kernel.control.get(Word::Seed)?, 0) as u32;
        let mut daemon = Self {
            disk: Disk::open(&options)?,
            chronicle: Chronicle::new(history, stream),
            ring: Ring::open(kernel.pin(RING)?)?,
            tallies: Tallies::open(kernel.pin(TALLIES)?)?,
            upkeep: Upkeep::new(&kernel)?,
            ledger: Ledger::open(&options.state_dir)?,
            new_steps: Rc::default(),
            started: Instant::now(),
            options,
            settings,
            kernel,
            accounts: Accounts::default(),
            policies: PolicySet::default(),
            notes: BTreeMap::new(),
            folder_warnings: Vec::new(),
            sinks: BTreeMap::new(),
            builds: Builds::default(),
            transactions: Transactions::default(),
            recordings: Rc::default(),
            unloaded: false,
            stop: Rc::default(),
        };
        _ = daemon.recover_transactions().inspect_err(|error| warn!("{error:#}"));
        daemon.take_charge()?;
        if tampered {
            let message = "sxn's pins were removed while sxnd was not running; its programs are attached again";
            daemon.chronicle.announce(Topic::REPAIRED, message);
        }
        for problem in daemon.policies.problems.values().chain(&daemon.settings.problem) {
            daemon.chronicle.announce(Topic::INVALID, problem.lines().next().unwrap_or_default());
        }
        Ok(daemon)
    }

    fn take_charge(&mut self) -> Result<()> {
        self.accounts.refresh();
        self.kernel.tables.write_memberships(self.accounts.memberships())?;
        self.policies = self.policies_at_start();
        self.kernel.control.set(Word::Mode, self.settings.mode() as u64)?;
        self.tallies.reserve(self.kernel.control.get(Word::Epoch)? as u32);
        let admitted = self.ledger.admit(&self.policies);
        self.install_table_with_what_works()?;
        self.attach_races()?;
        if let Err(error) = admitted.and_then(|()| self.install_secrets(true)) {
            warn!("secrets are not kept: {error:#}");
        }
        // Otherwise the last daemon's programs stay, with their maps.
        if self.kernel.rejection.is_none() {
            self.retire_old_maps()?;
        }
        self.remember();
        Ok(())
    }

    /// Sets or clears a warning, and logs it when it is new.
    pub fn note(&mut self, part: &'static str, warning: Option<String>) {
        match warning {
            Some(warning) if self.notes.get(part) != Some(&warning) => {
                warn!("{warning}");
                self.notes.insert(part, warning);
            }
            Some(_) => {}
            None => drop(self.notes.remove(part)),
        }
    }

    pub fn wants_races(&self) -> Result<bool> {
        Ok(self.policies.uses_races() && self.kernel.control.mode()?.in_force() != Mode::Off)
    }

    pub fn wants_calls(&self) -> Result<bool> {
        Ok(self.policies.uses_calls() && self.kernel.control.mode()?.in_force() != Mode::Off)
    }

    /// The programs cost nothing while no policy uses them. A kernel that cannot run them is no
    /// error, since the other protections do not depend on them; `status` says so.
    pub fn attach_races(&mut self) -> Result<()> {
        if !self.wants_races()? {
            return self.kernel.detach();
        }
        if self.kernel.rejection.is_some() {
            return Ok(());
        }
        let Err(error) = self.kernel.attach() else { return Ok(()) };
        let rejection = error.downcast::<Unsupported>()?;
        warn!("the race rules are not enforced: {rejection}");
        self.kernel.rejection = Some(rejection);
        Ok(())
    }

    /// Brings the kernel's tables, and all programs but the race rules', up to date with the policies.
    pub fn install(&mut self) -> Result<()> {
        self.ledger.admit(&self.policies)?;
        self.install_table().and_then(|()| self.install_secrets(false))
    }

    fn install_table(&mut self) -> Result<()> {
        self.kernel.install(self.compile(&self.policies)?, self.wants_calls()?)
    }

    /// Without its call rules the daemon is still of use, and `status` says what it lacks.
    pub fn install_table_with_what_works(&mut self) -> Result<()> {
        self.install_table().or_else(|error| {
            warn!("the call rules are not enforced: {error:#}");
            self.kernel.install(self.compile(&self.policies)?, false)
        })
    }

    pub fn apply_settings(&mut self, settings: Settings) -> Result<()> {
        let (old, new) = (self.settings.mode(), settings.mode());
        self.kernel.control.set(Word::Mode, new as u64)?;
        self.chronicle.history.keep = settings.config.keep;
        self.settings = settings;
        self.remember();
        if old != new {
            self.chronicle
                .announce(Topic::MODE, &format!("sxnd.toml now sets {} mode", new.word()));
        }
        Ok(())
    }

    pub fn set_mode(&mut self, mode: methods::Mode, seconds: Option<u64>) -> Result<Changes> {
        self.kernel.control.override_mode(kernel_mode(mode), seconds)?;
        self.attach_races()?;
        let lacks_some = self.wants_calls()? && self.kernel.calls.hooks() == 0
            || self.wants_secrets()? && self.kernel.secrets.hooks() == 0;
        // The mode has changed, whatever becomes of this.
        let failure = lacks_some.then(|| self.install().err()).flatten();
        let change = self
            .announce_mode()?
            .unwrap_or_else(|| format!("sxn is in {} mode already", mode.word()));
        let warnings = failure.iter().map(|error| format!("{error:#}")).collect();
        Ok(Changes { changes: vec![change], warnings })
    }

    /// Raises an event if an override has begun or ended, even one made without the daemon.
    pub fn announce_mode(&mut self) -> Result<Option<String>> {
        let control = &mut self.kernel.control;
        let state = control.mode()?;
        let word = if state.overridden.is_some() { control.get(Word::Override)? } else { 0 };
        if word == control.get(Word::Announced)? {
            return Ok(None);
        }
        let span = match state.overridden {
            None => "again, as configured".to_owned(),
            Some((_, None)) => "until reboot".to_owned(),
            Some((_, Some(until))) => {
                format!(
                    "for {}",
                    duration(until.saturating_sub(clock::now()).div_ceil(1_000_000_000))
                )
            }
        };
        let message = format!("sxn is in {} mode {span}", state.in_force().word());
        self.chronicle.announce(Topic::MODE, &message);
        control.set(Word::Announced, word)?;
        Ok(Some(message))
    }

    /// Leaves the kernel, with every event stored. The caller then stops the daemon.
    pub fn unload(&mut self) -> Result<Changes> {
        self.unloaded = true;
        self.kernel.detach()?;
        self.kernel.calls.detach()?;
        self.collect()?;
        self.detach_secrets()?;
        pins::unload(&self.options.run_dir)?;
        let change = "sxn is unloaded: nothing is enforced until sxnd starts again".to_owned();
        self.chronicle.announce(Topic::MODE, &change);
        Ok(Changes { changes: vec![change], warnings: Vec::new() })
    }
}
