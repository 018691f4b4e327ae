//! How the daemon comes to be.

use std::cell::{Cell, RefCell};
use std::fs;
use std::os::unix::fs::symlink;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use sxn_common::hash;
use sxn_host::checks::{self, Check, Level};
use sxn_host::pins;
use sxn_policy::compile::Table;
use tokio::sync::{Mutex, Notify};
use tracing::warn;

use super::apply::{Changing, KernelSwitch, questions};
use super::upkeep::BlindSpots;
use super::{Daemon, Notes};
use crate::bpf::Kernel;
use crate::bpf::object::Fit;
use crate::bpf::tables::Tables;
use crate::errors::{Unfit, is_shortage};
use crate::events::intake::Intake;
use crate::events::{EventLog, Topic};
use crate::machine::Machine;
use crate::policies::disk::Disk;
use crate::policies::set::PolicySet;
use crate::policies::start::Found;
use crate::policies::{Desired, overrides};
use crate::protections::Protections;
use crate::protections::secrets::LabelState;
use crate::protections::transactions::Transactions;
use crate::reconcile::{Cause, Reconciler};
use crate::sinks::Sinks;
use crate::stall::in_background;
use crate::store::{History, on_state_disk};
use crate::{Options, files, sys};

const HISTORY_FILE: &str = "events.db";
/// For how long the start waits for the search for secrets and the like. The boot waits with it.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(1);

fn unfit(check: Check) -> Unfit {
    let fix = check.fix.unwrap_or_default();
    Unfit(format!("this kernel cannot run sxn:\n{}\n  Fix: {fix}", check.detail))
}

fn check_machine(options: &Options) -> Result<Fit> {
    if !nix::unistd::geteuid().is_root() {
        let fix = "run `sudo sxnd`, or `sudo systemctl start sxn`";
        bail!(Unfit(format!("only root can load sxn into the kernel. Fix: {fix}")));
    }
    // A profile takes hundreds of links where calls can be overridden.
    sys::allow_descriptors(0)?;
    let fit = match Fit::read(&options.run_dir) {
        Ok(fit) => fit,
        Err(error) if is_shortage(&error) => return Err(error),
        Err(error) => bail!(unfit(checks::unreadable_btf(error))),
    };
    let modules = checks::lsm_list();
    if modules.level == Level::Failure {
        bail!(unfit(modules));
    }
    Ok(fit)
}

/// Makes the daemon's directories. Gives what is configured, and the last daemon's overrides.
fn read_files(options: &Options) -> Result<(Found, PolicySet)> {
    files::make_directory(&options.run_dir, 0o755)?;
    if let Some(directory) = options.run_dir.join(pins::OVERRIDES_FILE).parent() {
        files::make_directory(directory, 0o700)?;
    }
    let link = options.run_dir.join(pins::STATE_LINK);
    pins::gone(fs::remove_file(&link))?;
    symlink(std::path::absolute(&options.state_dir)?, link)?;
    let state_dir = options.state_dir.clone();
    if let Err(error) =
        on_state_disk(&options.state_dir, move || files::make_directory(&state_dir, 0o700))
    {
        warn!("{error:#}");
    }
    let disk = Disk::new(options);
    disk.make_directory();
    let found = Found::read(&disk)?;
    let overrides = match overrides::recall(&options.run_dir) {
        Ok(overrides) => overrides,
        Err(error) if is_shortage(&error) => return Err(error),
        Err(error) => {
            warn!("the overrides are lost: {error:#}");
            PolicySet::default()
        }
    };
    Ok((found, overrides))
}

impl Daemon {
    /// Adopts what the last daemon has left in the kernel, and changes none of it.
    fn open(options: Options, fit: Fit, keep: u64) -> Result<Self> {
        let kernel = Rc::new(Kernel::open(fit, &options.run_dir)?);
        let machine = Rc::new(Machine::new()?);
        let history = History::open(&options.state_dir.join(HISTORY_FILE), keep)?;
        // Half of a hash, which does not give the seed away.
        let stream = hash::mix(kernel.seed, 0) as u32;
        let log = Rc::new(RefCell::new(EventLog::new(history, stream, &options.run_dir)));
        let labels = LabelState::new(&options.state_dir)?;
        let protections = Protections::open(&kernel, &labels)?;
        let tables = Tables::open(&kernel)?;
        let intake = Intake::open(&kernel, &tables.object, &machine, &log)?;
        let switch = KernelSwitch { kernel: kernel.clone(), tables: RefCell::new(tables) };
        Ok(Self {
            disk: Disk::new(&options),
            builds: Default::default(),
            rebinder: Default::default(),
            sinks: Sinks::new(&log),
            transactions: RefCell::new(Transactions::new(&options, &log)),
            reconciler: Reconciler::new(protections, switch),
            desired: RefCell::default(),
            changing: Mutex::default(),
            inspection: Default::default(),
            blind_spots: RefCell::new(BlindSpots::new(&kernel.control)?),
            problems: Notes::default(),
            warnings: Notes::default(),
            ignored_files: RefCell::default(),
            is_unloaded: Cell::new(false),
            stop: Notify::new(),
            options,
            kernel,
            machine,
            log,
            intake,
            labels,
        })
    }

    /// Returns when the policies are in force, and proven to be.
    pub async fn start(options: Options) -> Result<Rc<Self>> {
        let fit = check_machine(&options)?;
        let own_options = options.clone();
        let (found, overrides) = in_background(move || read_files(&own_options)).await?;
        let daemon = Rc::new(Self::open(options, fit, found.settings.config.keep)?);
        if let Err(error) = Transactions::recover_at_start(&daemon.transactions).await {
            warn!("{error:#}");
        }
        let changing = &mut *daemon.changing.lock().await;
        daemon.apply_found(changing, Cause::Start, found, &overrides).await?;

        if daemon.protections().map_programs(|programs| programs.was_tampered_with).contains(&true)
        {
            let message = "sxn's pins were removed while sxnd was not running; its programs are attached again";
            daemon.announce(Topic::REPAIRED, message);
        }
        let desired = daemon.desired();
        for problem in desired.policies.problems.values().chain(&desired.settings.problem) {
            daemon.announce(Topic::INVALID, problem.lines().next().unwrap_or_default());
        }
        daemon.settle(SETTLE_TIMEOUT).await;
        daemon.sinks.start();
        daemon.publish_status();
        Ok(daemon.clone())
    }

    async fn compile_found(&self, found: &Found, base: &PolicySet) -> Result<(Desired, Table)> {
        let mut desired = self.complete(found.set(base), Arc::new(found.settings.clone()))?;
        self.machine.refresh(true, || questions(&desired.policies, &desired.settings)).await;
        desired.facts = self.facts();
        let table = desired.compile(self.kernel.seed)?;
        Ok((desired, table))
    }

    /// Puts in force what has been found, with the overrides of `base`. If that passes a limit, the
    /// last good policies stand in, or else the built-in ones.
    pub(super) async fn apply_found(
        &self,
        changing: &mut Changing,
        cause: Cause,
        mut found: Found,
        base: &PolicySet,
    ) -> Result<()> {
        let mut compiled = self.compile_found(&found, base).await;
        if let Err(error) = compiled {
            let disk = self.disk.clone();
            let fall_back = move || found.fall_back(&disk, &format!("{error:#}")).map(|()| found);
            found = in_background(fall_back).await?;
            compiled = self.compile_found(&found, base).await;
        }
        if compiled.is_err() {
            found.lasting.clear();
            compiled = self.compile_found(&found, &PolicySet::default()).await;
        }
        changing.is_unremembered = true;
        self.apply(changing, cause, compiled?, Vec::new()).await?;
        changing.incomplete_read = found.is_incomplete.then(Instant::now);
        self.ignored_files.replace(found.warnings);
        Ok(())
    }
}
