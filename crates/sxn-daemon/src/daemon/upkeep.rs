//! What the daemon does by itself. Each of these jobs runs apart from the others, so one that waits
//! holds up no other.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use sxn_common::component::Component;
use sxn_common::control::{Counter, Word};
use sxn_host::clock;
use sxn_host::control::Control;

use super::apply::{Changing, questions};
use super::{Daemon, wait_at_most};
use crate::events::Topic;
use crate::policies::start::Found;
use crate::protections::transactions::{Transactions, commits};
use crate::reconcile::Cause;
use crate::stall::in_background;

/// The least time between two events about blind spots.
const BLIND_SPOT_PAUSE: Duration = Duration::from_secs(60);
/// Between two tries to read the files that the start could not.
const READ_PAUSE: Duration = Duration::from_secs(10);
/// For how long a client's call waits for the daemon to catch up.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(4);

/// How often a hook could not tell, by cause, when that was last looked at.
pub struct BlindSpots {
    counts: BTreeMap<&'static str, u64>,
    announced: Option<Instant>,
}

pub fn count_blind_spots(control: &Control) -> Result<BTreeMap<&'static str, u64>> {
    let counters = Counter::ALL.iter().filter(|counter| counter.is_blind_spot());
    counters.map(|counter| Ok((counter.word(), control.counter(*counter)?))).collect()
}

impl BlindSpots {
    pub fn new(control: &Control) -> Result<Self> {
        Ok(Self { counts: count_blind_spots(control)?, announced: None })
    }

    /// A sentence if there are new ones, and it is time to say so.
    fn news(&mut self, control: &Control) -> Result<Option<String>> {
        if self.announced.is_some_and(|time| time.elapsed() < BLIND_SPOT_PAUSE) {
            return Ok(None);
        }
        let before = std::mem::replace(&mut self.counts, count_blind_spots(control)?);
        let mut risen = Vec::new();
        for (cause, count) in &self.counts {
            if let more @ 1.. = count.saturating_sub(before[cause]) {
                risen.push(format!("{cause} {more}"));
            }
        }
        if risen.is_empty() {
            return Ok(None);
        }
        self.announced = Some(Instant::now());
        Ok(Some(format!("a hook could not tell: {}", risen.join(", "))))
    }
}

impl Daemon {
    fn announce_blind_spots(&self) -> Result<()> {
        if let Some(message) = self.blind_spots.borrow_mut().news(&self.kernel.control)? {
            self.announce(Topic::BLIND, &message);
        }
        Ok(())
    }

    /// Turns what has happened into events, and stores what has waited for the disk.
    pub async fn keep_records(&self) {
        if self.is_unloaded() {
            return;
        }
        self.log.borrow_mut().return_to_disk();
        self.warnings.set_outcome("collect events", self.collect().await);
        self.warnings.set_outcome("read the mode", self.announce_mode().map(drop));
        self.warnings.set_outcome("count blind spots", self.announce_blind_spots());
        self.problems.set_outcome("follow transactions", self.transactions.borrow_mut().tend());
        self.publish_status();
    }

    pub async fn expire_commits(&self) {
        let limits = commits::limits(&self.desired());
        if let Err(error) = Transactions::expire(&self.transactions, limits).await {
            tracing::warn!("cannot remove what is kept of old commits: {error:#}");
        }
    }

    /// Gives each protection its turn.
    pub async fn tend_protections(&self) {
        if self.is_unloaded() {
            return;
        }
        let mut outcome = Ok(());
        for protection in self.protections().iter() {
            let chore = protection.borrow_mut().tend();
            let tended = match chore {
                Ok(Some(chore)) => chore.await,
                other => other.map(drop),
            };
            outcome = outcome.and(tended);
        }
        self.warnings.set_outcome("tend the protections", outcome);
    }

    /// Readable when the accounts may have changed.
    pub fn account_news(&self) -> io::Result<OwnedFd> {
        self.machine.news()
    }

    /// Reads the accounts, and where the policies' paths lead. Unless that `is_due`, it only does
    /// so after a change in `/etc`.
    pub async fn refresh(&self, is_due: bool) {
        let questions = || {
            let desired = self.desired();
            questions(&desired.policies, &desired.settings)
        };
        self.machine.refresh(is_due, questions).await;
    }

    /// Whether [`Self::meet`] would wait.
    pub fn has_to_look_up(&self, uid: u32) -> bool {
        self.machine.is_behind() || self.machine.is_new(uid)
    }

    /// Learns what the machine knows of a client's user.
    pub async fn meet(self: &Rc<Self>, uid: u32) {
        let daemon = self.clone();
        let look_up = async move {
            if daemon.machine.is_behind() {
                daemon.refresh(false).await;
            }
            daemon.machine.meet(uid).await;
        };
        wait_at_most(CATCH_UP_TIMEOUT, look_up).await;
    }

    /// Takes in all that has happened so far, unless that has to wait for something.
    pub async fn catch_up(self: &Rc<Self>) {
        self.keep_records().await;
        let daemon = self.clone();
        let rest = async move {
            if daemon.machine.is_behind() {
                daemon.refresh(false).await;
            }
            daemon.keep_in_force().await;
            daemon.tend_protections().await;
        };
        wait_at_most(CATCH_UP_TIMEOUT, rest).await;
    }

    /// Sees to it that the kernel has what is desired, on the machine as it is now.
    pub async fn keep_in_force(&self) {
        let Ok(mut changing) = self.begin_change().await else { return };
        self.warnings.set_outcome("put back the mode", self.restore_mode());
        self.warnings.set_outcome("put back sxn's pins", self.restore_pins());
        self.warnings.set_outcome("read the files again", self.read_again(&mut changing).await);
        self.problems.set_outcome("update the kernel", self.follow(&mut changing).await);
        if changing.is_unremembered {
            self.remember(&mut changing).await;
        }
    }

    fn restore_mode(&self) -> Result<()> {
        let mode = self.desired().settings.mode();
        let control = &self.kernel.control;
        if control.get(Word::Mode)? != mode as u64 {
            control.set(Word::Mode, mode as u64)?;
            let message =
                format!("the mode was changed in the kernel, and is {} again", mode.word());
            self.announce(Topic::REPAIRED, &message);
        }
        Ok(())
    }

    fn restore_pins(&self) -> Result<()> {
        let mut count = self.kernel.repin()?;
        count += self.reconciler.switch.tables.borrow().repin()?;
        for repinned in self.protections().map_programs(|programs| programs.repin()) {
            count += repinned?;
        }
        if count != 0 {
            let message = format!("{count} of sxn's pins were removed, and have been put back");
            self.announce(Topic::REPAIRED, &message);
        }
        Ok(())
    }

    /// Does the start's reading again, if that could not read everything.
    async fn read_again(&self, changing: &mut Changing) -> Result<()> {
        if changing.incomplete_read.is_none_or(|time| time.elapsed() < READ_PAUSE) {
            return Ok(());
        }
        let disk = self.disk.clone();
        let found = in_background(move || Found::read(&disk)).await;
        changing.incomplete_read = Some(Instant::now());
        let found = found?;
        if found.is_incomplete {
            return Ok(());
        }
        let before = self.desired();
        self.apply_found(changing, Cause::Upkeep, found, &before.policies).await?;
        for change in before.policies.changes_to(&self.desired().policies) {
            self.announce(Topic::POLICY, &change);
        }
        Ok(())
    }

    /// The protections that have been in force and now fail their proof, each with the cause.
    fn broken_protections(&self) -> Vec<(Component, anyhow::Error)> {
        let desired = self.desired();
        let mut broken = Vec::new();
        for protection in self.protections().iter() {
            let mut protection = protection.borrow_mut();
            let component = protection.component();
            if protection.is_wanted(&desired)
                && !self.reconciler.failures.has(component)
                && let Err(cause) = protection.prove()
            {
                broken.push((component, cause));
            }
        }
        broken
    }

    /// Whether anything but the policies has changed that the kernel's table is compiled from.
    fn has_machine_changed(&self, changing: &Changing) -> Result<bool> {
        let desired = self.desired();
        let has_new_store =
            desired.policies.secrets.is_none() && self.labels.borrow_mut().inputs().is_ok();
        Ok(has_new_store
            || !Arc::ptr_eq(&changing.facts, &self.facts())
            || desired.present_boot() != desired.boot
            || self.is_off(&desired.settings)? != desired.is_off)
    }

    /// Follows the machine, ends overrides, and repairs.
    async fn follow(&self, changing: &mut Changing) -> Result<()> {
        let before = self.desired();
        let now = clock::now();
        let broken = self.broken_protections();
        let is_due = !broken.is_empty()
            || self.reconciler.failures.is_retry_due()
            || before.policies.next_expiry().is_some_and(|expiry| expiry <= now)
            || self.has_machine_changed(changing)?;
        if !is_due {
            return Ok(());
        }

        let mut policies = before.policies.clone();
        let ended = policies.expire(now);
        changing.is_unremembered |= !ended.is_empty();
        let mut after = self.complete(policies, before.settings.clone())?;
        let mut table = after.compile(self.kernel.seed);
        let stale = table.as_ref().err();
        let stale =
            stale.map(|error| format!("the policies do not follow the latest accounts: {error:#}"));
        if stale.is_some() {
            after.facts = before.facts.clone();
            table = after.compile(self.kernel.seed);
        }
        self.problems.set("accounts", stale);
        self.apply(changing, Cause::Upkeep, (after, table?), Vec::new()).await?;

        for message in ended {
            self.announce(Topic::POLICY, &message);
        }
        for (component, cause) in broken {
            if !self.reconciler.failures.has(component) {
                let message = format!("{cause:#}; {} are attached again", component.title());
                self.announce(Topic::REPAIRED, &message);
            }
        }
        Ok(())
    }
}
