//! What the daemon does by itself: collects events, follows accounts, ends overrides, and repairs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Result;
use sxn_common::control::{Counter, Word};
use sxn_common::limits::{MEMBERSHIPS, RING_BYTES};
use sxn_common::record::Header;
use sxn_host::clock;

use crate::bpf::Kernel;
use crate::daemon::Daemon;
use crate::events::Topic;
use crate::events::intake::{RING, Ring, TALLIES, Tallies};

/// No ring holds more, so reading this many ends even during a flood.
pub const WHOLE_RING: usize = 2 * RING_BYTES / size_of::<Header>();
/// The least time between two events about blind spots, or two tries to attach after a failure.
const PAUSE: Duration = Duration::from_secs(60);

pub struct Upkeep {
    /// The kernel's count of hits when tallies were last collected.
    collected: Option<u64>,
    blind_spots: BTreeMap<String, u64>,
    blind_spots_announced: Option<Instant>,
    attach_failed: Option<Instant>,
}

impl Upkeep {
    pub fn new(kernel: &Kernel) -> Result<Self> {
        let blind_spots = kernel.blind_spots()?;
        Ok(Self { collected: None, blind_spots, blind_spots_announced: None, attach_failed: None })
    }
}

fn is_recent(moment: Option<Instant>) -> bool {
    moment.is_some_and(|moment| moment.elapsed() < PAUSE)
}

fn pin_name(pin: &Path) -> String {
    pin.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

impl Daemon {
    /// Stores at most `limit` records, and gives whether more may wait.
    pub fn drain(&mut self, limit: usize) -> Result<bool> {
        let mut leaks = Vec::new();
        let has_more = self.ring.drain(limit, |bytes| {
            let secret_of = |mark: &_| self.ledger.secret_of(mark);
            leaks.extend(self.chronicle.record(
                bytes,
                &self.settings.config,
                &mut self.accounts,
                secret_of,
            )?);
            Ok(())
        });
        leaks.into_iter().for_each(|(event, leak)| self.respond(event, &leak));
        has_more
    }

    /// Stores everything that has happened so far, repeats and losses included.
    pub fn collect(&mut self) -> Result<()> {
        let hits = self.kernel.control.counter(Counter::Hits)?;
        if self.upkeep.collected == Some(hits) {
            return Ok(());
        }
        let epoch = (self.kernel.control.get(Word::Epoch)? as u32).wrapping_add(1);
        self.kernel.control.set(Word::Epoch, epoch.into())?;
        self.kernel.tables.wait_for_programs()?;
        self.drain(WHOLE_RING)?;
        let map = pin_name(self.kernel.pin(TALLIES)?);
        self.tallies.harvest(
            |key| key.epoch != epoch && key.epoch != epoch.wrapping_add(1),
            |key, tally| self.chronicle.tally(&map, key, tally, &mut self.accounts),
        )?;
        self.tallies.reserve(epoch);
        self.upkeep.collected = Some(hits);
        Ok(())
    }

    /// After an upgrade: stores what waits in the old programs' maps, and removes those.
    pub fn retire_old_maps(&mut self) -> Result<()> {
        let stale = self.kernel.stale_pins()?;
        if stale.is_empty() {
            return Ok(());
        }
        self.kernel.tables.wait_for_programs()?;
        let named = |map: &'static str| {
            stale.iter().filter(move |pin: &&PathBuf| pin_name(pin).split('-').next() == Some(map))
        };
        for pin in named(RING) {
            let store = |bytes: &[u8]| {
                let secret_of = |mark: &_| self.ledger.secret_of(mark);
                self.chronicle
                    .record(bytes, &self.settings.config, &mut self.accounts, secret_of)
                    .map(drop)
            };
            Ring::open(pin)?.drain(usize::MAX, store)?;
        }
        self.drain(WHOLE_RING)?;
        for pin in named(TALLIES) {
            let store =
                |key, tally| self.chronicle.tally(&pin_name(pin), key, tally, &mut self.accounts);
            Tallies::open(pin)?.harvest(|_| true, store)?;
        }
        Ok(stale.iter().try_for_each(std::fs::remove_file)?)
    }

    /// Tells the kernel of changed users and groups. The same pass follows a step of the clock,
    /// and links in policies' paths that now lead elsewhere.
    pub fn follow_accounts(&mut self) -> Result<()> {
        if !self.accounts.refresh() {
            return Ok(());
        }
        let pairs = self.accounts.memberships().len();
        let excess = (pairs > MEMBERSHIPS).then(|| {
            format!("only {MEMBERSHIPS} of {pairs} group memberships fit in the kernel; the highest uids count as unknown")
        });
        self.note("memberships", excess);
        self.kernel.tables.write_memberships(self.accounts.memberships())?;
        let stale = self
            .install()
            .err()
            .map(|error| format!("the policies do not follow the latest accounts: {error:#}"));
        self.note("accounts", stale);
        Ok(())
    }

    /// Runs every second, and before an answer about the daemon's state.
    pub fn tick(&mut self) -> Result<()> {
        if self.unloaded || self.kernel.was_unloaded() {
            self.unloaded = true;
            self.stop.notify_one();
            return Ok(());
        }
        // A step that fails must not keep the others from running.
        let steps: [fn(&mut Self) -> Result<()>; _] = [
            Self::collect,
            Self::repair,
            Self::follow_accounts,
            |daemon| daemon.kernel.calls.renew_vouchers(&daemon.kernel.control),
            Self::end_overrides,
            Self::watch_blind_spots,
            Self::tend_transactions,
            Self::tend_secrets,
        ];
        steps.map(|step| step(self)).into_iter().collect()
    }

    fn end_overrides(&mut self) -> Result<()> {
        self.announce_mode()?;
        let mut next = self.policies.clone();
        let ended = next.expire(clock::now());
        if !ended.is_empty() {
            self.replace_policies(next, || Ok(()))?;
            ended.iter().for_each(|message| self.chronicle.announce(Topic::POLICY, message));
        }
        Ok(())
    }

    fn repair(&mut self) -> Result<()> {
        let mode = self.settings.mode();
        if self.kernel.control.get(Word::Mode)? != mode as u64 {
            self.kernel.control.set(Word::Mode, mode as u64)?;
            let message =
                format!("the mode was changed in the kernel, and is {} again", mode.word());
            self.chronicle.announce(Topic::REPAIRED, &message);
        }
        let repinned = self.kernel.repin();
        if let Ok(count @ 1..) = repinned {
            let message = format!("{count} of sxn's pins were removed, and have been put back");
            self.chronicle.announce(Topic::REPAIRED, &message);
        }
        if !is_recent(self.upkeep.attach_failed) {
            // One that cannot be attached must not keep the others from it.
            let outcomes = [Self::repair_races, Self::repair_calls, Self::repair_secrets]
                .map(|repair| repair(self));
            let outcome: Result<()> = outcomes.into_iter().collect();
            outcome.inspect_err(|_| self.upkeep.attach_failed = Some(Instant::now()))?;
        }
        repinned.map(drop)
    }

    fn repair_races(&mut self) -> Result<()> {
        let attached = self.kernel.hooks() != 0;
        if self.wants_races()? != attached {
            self.attach_races()?;
        } else if attached && let Err(cause) = self.kernel.prove() {
            self.kernel.attach()?;
            self.announce_repair(&cause, "the programs");
        }
        Ok(())
    }

    fn repair_calls(&mut self) -> Result<()> {
        if self.wants_calls()?
            && let Err(cause) = self.kernel.calls.prove(&mut self.kernel.control)
        {
            self.install()?;
            self.announce_repair(&cause, "the call rules");
        }
        Ok(())
    }

    fn repair_secrets(&mut self) -> Result<()> {
        if self.wants_secrets()?
            && let Err(cause) = self.kernel.secrets.prove()
        {
            self.ledger.admit(&self.policies)?;
            self.install_table_with_what_works()?;
            self.install_secrets(false)?;
            self.announce_repair(&cause, "the programs for secrets");
        }
        Ok(())
    }

    fn announce_repair(&mut self, cause: &anyhow::Error, what: &str) {
        self.chronicle.announce(Topic::REPAIRED, &format!("{cause:#}; {what} are attached again"));
    }

    fn watch_blind_spots(&mut self) -> Result<()> {
        if is_recent(self.upkeep.blind_spots_announced) {
            return Ok(());
        }
        let before = std::mem::replace(&mut self.upkeep.blind_spots, self.kernel.blind_spots()?);
        // A busy preemptible kernel skips programs all day, and the backstop stands in.
        let causes = self.upkeep.blind_spots.iter().filter(|(cause, _)| *cause != "skipped");
        let risen: Vec<_> = causes
            .filter_map(|(cause, count)| Some((cause, count.checked_sub(*before.get(cause)?)?)))
            .filter(|(_, more)| *more != 0)
            .map(|(cause, more)| format!("{cause} {more}"))
            .collect();
        if !risen.is_empty() {
            let message = format!("a hook could not tell: {}", risen.join(", "));
            self.chronicle.announce(Topic::BLIND, &message);
            self.upkeep.blind_spots_announced = Some(Instant::now());
        }
        Ok(())
    }
}
