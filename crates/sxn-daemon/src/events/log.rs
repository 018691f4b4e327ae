//! Makes events of findings and of what the daemon did, and adds them to the history.

use std::collections::{BTreeMap, VecDeque};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use jiff::Timestamp;
use sxn_api::event::{self, Event, Planted, User};
use sxn_api::text::printable;
use sxn_api::tx::{State, Transaction};
use sxn_common::NO_USER;
use sxn_common::races::Rule;
use sxn_common::record::{Tally, TallyKey};
use sxn_host::clock;
use sxn_policy::config::Config;
use tokio::sync::watch;
use tracing::warn;

use super::finding::{Detail, Finding, user};
use super::sandbox;
use crate::machine::Facts;
use crate::store::{History, Origin, Share};

/// How many of the latest `plant` events later ones can cite.
const PLANTS: usize = 256;
const UNSTORED_FILE: &str = "unstored";

/// What the daemon reports by itself.
#[derive(Clone, Copy)]
pub struct Topic {
    pub(super) rule: &'static str,
    pub(super) action: &'static str,
}

impl Topic {
    pub const MODE: Self = Self { rule: "mode", action: event::CHANGED };
    pub const POLICY: Self = Self { rule: "policy", action: event::CHANGED };
    pub const INVALID: Self = Self { rule: "policy", action: event::REJECTED };
    pub const LABEL: Self = Self { rule: "label", action: event::CHANGED };
    pub const REPAIRED: Self = Self { rule: "tamper", action: event::REPAIRED };
    pub const BLIND: Self = Self { rule: "blind", action: event::ALLOWED };
    const LOSS: Self = Self { rule: "loss", action: event::LOST };
    const FENCE: Self = Self { rule: "fence", action: event::EXPIRED };
}

/// A link that was made just after another process saw its name missing.
struct Plant {
    path: String,
    culprit: u32,
    event: Planted,
}

pub struct EventLog {
    pub history: History,
    /// The counts of this daemon's events, by kind, rule and action.
    pub counts: BTreeMap<[String; 3], u64>,
    /// Holds the number of the newest event.
    pub newest: watch::Sender<i64>,
    pub calls: super::aftermath::Aftermath,
    stream: u32,
    /// While events wait in memory, this file has the newest one's id and the sum of all hits.
    unstored: PathBuf,
    plants: VecDeque<Plant>,
    pub(super) sandboxes: sandbox::Budgets,
}

pub(super) fn own_event(topic: Topic, message: &str) -> Event {
    Event {
        version: event::VERSION,
        time: Timestamp::now(),
        count: 1,
        kind: event::DAEMON.into(),
        rule: topic.rule.into(),
        action: topic.action.into(),
        message: printable(message),
        ..Event::default()
    }
}

fn loss(count: u64, culprit: Option<User>, cause: &str) -> Event {
    let of = culprit.as_ref().map(|culprit| format!(" caused by {}", culprit.label()));
    let message =
        format!("{count} hits{} have no event of their own: {cause}", of.unwrap_or_default());
    Event { count, culprit, ..own_event(Topic::LOSS, &message) }
}

impl EventLog {
    pub fn new(history: History, stream: u32, run_dir: &Path) -> Self {
        let mut log = Self {
            newest: watch::Sender::new(history.newest()),
            history,
            counts: BTreeMap::new(),
            calls: Default::default(),
            stream,
            unstored: run_dir.join(UNSTORED_FILE),
            plants: VecDeque::new(),
            sandboxes: sandbox::Budgets::default(),
        };
        if let Err(error) = log.account_for_unstored() {
            warn!("cannot count the events that the last daemon could not store: {error:#}");
        }
        log
    }

    fn hits(&self) -> u64 {
        Share::ALL.iter().map(|share| self.total(*share)).sum()
    }

    /// The sinks have seen the events that ended with the last daemon, so their ids stay used.
    fn account_for_unstored(&mut self) -> Result<()> {
        let Ok(text) = fs::read_to_string(&self.unstored) else { return Ok(()) };
        let (id, hits) = text.split_once(' ').unwrap_or_default();
        let newest = self.history.number_in(id).unwrap_or(0);
        if newest <= self.history.newest() {
            return Ok(());
        }
        self.history.skip_to(newest);
        let count = hits.parse::<u64>()?.saturating_sub(self.hits());
        let mut event = loss(count, None, "sxnd stopped while their events waited for the disk");
        let origin = self.origin(format!("unstored/{newest}"), Share::Lost);
        self.add(&mut event, Some(&origin), NO_USER)?;
        Ok(())
    }

    /// The sum of the counts of the events that had `share`, since sxn was loaded.
    pub fn total(&self, share: Share) -> u64 {
        self.history.total(self.stream, share)
    }

    /// Tries to store what waits in memory. That can give the events other numbers.
    pub fn return_to_disk(&mut self) {
        self.history.return_to_disk();
        if *self.newest.borrow() != self.history.newest() {
            self.newest.send_replace(self.history.newest());
        }
    }

    fn origin(&self, item: impl ToString, share: Share) -> Origin {
        Origin { stream: self.stream, item: item.to_string(), share }
    }

    /// Gives whether the event is new.
    pub(super) fn add(
        &mut self,
        event: &mut Event,
        origin: Option<&Origin>,
        account: u32,
    ) -> Result<bool> {
        event.host = printable(nix::unistd::gethostname()?.as_encoded_bytes());
        let is_new = self.history.add(event, origin, account)?;
        if is_new {
            let key = [&event.kind, &event.rule, &event.action].map(String::clone);
            *self.counts.entry(key).or_default() += event.count;
            self.newest.send_replace(self.history.newest());
            self.calls.add(event);
        }
        if is_new && self.history.problem().is_some() {
            // `status` has the problem already.
            _ = fs::write(&self.unstored, format!("{} {}", event.id, self.hits()));
        }
        Ok(is_new)
    }

    fn add_hits(&mut self, event: &mut Event, origin: &Origin, facts: &Facts) -> Result<bool> {
        let culprit = event.culprit.as_ref().map(|culprit| culprit.uid);
        let actor = event.process.as_ref().map(|process| process.euid);
        self.add(event, Some(origin), facts.account(culprit.or(actor).unwrap_or(NO_USER)))
    }

    /// Stores an event of the daemon's own.
    pub fn announce(&mut self, topic: Topic, message: &str) {
        if let Err(error) = self.add(&mut own_event(topic, message), None, 0) {
            warn!("cannot store the event \"{}\": {error:#}", printable(message));
        }
    }

    /// Stores the end of a transaction.
    pub fn transaction(&mut self, transaction: &Transaction) -> Result<()> {
        let rule = if transaction.recovered {
            "recovery"
        } else if transaction.conflict {
            "conflict"
        } else {
            "transaction"
        };
        let action =
            if transaction.state == State::Applied { event::COMMITTED } else { event::ABORTED };
        self.add_about(transaction, Topic { rule, action }, &transaction.sentence())
    }

    pub fn expired_fence(&mut self, transaction: &Transaction) -> Result<()> {
        let message = format!(
            "the commit of transaction {} has outlasted its fence, so others may see or change it half done",
            transaction.label()
        );
        self.add_about(transaction, Topic::FENCE, &message)
    }

    fn add_about(&mut self, transaction: &Transaction, topic: Topic, message: &str) -> Result<()> {
        let mut event = Event {
            kind: event::TX.into(),
            path: transaction.conflict_with.as_ref().map(|rival| rival.path.clone()),
            transaction: Some(transaction.clone()),
            ..own_event(topic, message)
        };
        self.add(&mut event, None, transaction.uid)?;
        Ok(())
    }

    /// Stores a finding, and gives its event.
    pub fn finding(
        &mut self,
        finding: &mut Finding,
        config: &Config,
        facts: &Facts,
    ) -> Result<Event> {
        if let Detail::Race(race) = &mut finding.detail
            && race.rule != Rule::Plant
            && race.path != race.target
        {
            let is_its = |plant: &&Plant| plant.path == race.path && plant.culprit == race.culprit;
            race.planted = self.plants.iter().rfind(is_its).map(|plant| plant.event.clone());
        }
        let mut event = finding.event(config, facts);
        let origin = self.origin(finding.record.header.sequence, Share::Delivered);
        let is_new = self.add_hits(&mut event, &origin, facts)?;
        if let Detail::Race(race) = &finding.detail
            && let Some(process) = &event.process
            && race.rule == Rule::Plant
            && is_new
            && !event.prevented
        {
            if self.plants.len() == PLANTS {
                self.plants.pop_front();
            }
            let event =
                Planted { id: event.id.clone(), pid: process.pid, exe: process.exe.clone() };
            self.plants.push_back(Plant { path: race.path.clone(), culprit: race.culprit, event });
        }
        Ok(event)
    }

    /// Accounts for a record that is no finding of this version's.
    pub(super) fn unreadable(&mut self, bytes: &[u8], cause: &anyhow::Error) -> Result<()> {
        let origin = self.origin(sxn_common::hash::text(0, bytes), Share::Lost);
        let mut event = loss(1, None, &format!("the record cannot be read, as {cause}"));
        self.add(&mut event, Some(&origin), NO_USER)?;
        Ok(())
    }

    /// Stores the repeats of a record, or a count of losses. `map` names where the tally was.
    pub(super) fn tally(
        &mut self,
        map: &str,
        key: TallyKey,
        tally: Tally,
        facts: &Facts,
    ) -> Result<()> {
        let mut share = Share::Lost;
        let mut event = if key.lost != 0 {
            let uid = key.subject as u32;
            let culprit = (uid != NO_USER).then(|| user(uid, facts));
            loss(tally.count, culprit, "they came faster than their budget allows")
        } else if let Some(first) =
            self.history.by_origin(&self.origin(tally.sequence, Share::Delivered))?
        {
            share = Share::Folded;
            Event { count: tally.count, repeats: Some(first.id.clone()), ..first }
        } else {
            loss(tally.count, None, "they repeat an event that has left the history")
        };
        event.time = clock::timestamp(tally.time);
        let item = format!("{map}/{}/{}/{:x}", key.epoch, key.lost, key.subject);
        self.add_hits(&mut event, &self.origin(item, share), facts)?;
        Ok(())
    }
}
