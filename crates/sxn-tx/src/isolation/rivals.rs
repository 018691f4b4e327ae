//! Settles a commit's conflicts with other transactions. The kernel leaves those to the committer.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::{Duration, Instant};

use sxn_api::tx::{Rival, Transaction};
use sxn_common::tx::state::{Phase, State};
use sxn_host::clock;

use super::claim::rank;
use super::notes::LOSSES;
use super::{Claim, Slot, advance, name, state};
use crate::plan::Obstacle;
use crate::record::Records;

/// In a loser's record directory: why it lost, with one line for each cause.
const VERDICT: &str = "verdict";
/// In that of one that is prepared: what it is going to change.
const WRITES: &str = "writes";
/// How long a commit waits for a winner to end. One with a name may stay for days.
const WINNER_TIMEOUT: Duration = Duration::from_secs(30);
const NAMED_WINNER_TIMEOUT: Duration = Duration::from_secs(5);

/// What a commit changes.
#[derive(Default)]
pub struct Writes {
    /// Each key, which of its aspects, and a path for messages.
    pub changed: Vec<(u64, u64, String)>,
    /// The files and directories at which a reader could see a part of it.
    pub fenced: Vec<u64>,
    /// The existing files and directories that it touches, by their device and inode.
    pub touched: BTreeMap<(String, u64), Touched>,
}

pub struct Touched {
    pub key: u64,
    /// For messages.
    pub path: String,
}

pub struct Rivals<'a> {
    pub claim: &'a Claim,
    pub writes: &'a Writes,
    pub records: &'a Records,
}

fn loss(path: &str, what: &str, winner: &Transaction) -> Obstacle {
    let rival = Rival {
        path: path.to_owned(),
        pid: Some(winner.client_pid),
        exe: None,
        uid: Some(winner.uid),
        transaction: Some(winner.id.clone()),
    };
    Obstacle::conflict(format!("{path} {what} transaction {}", winner.label()), rival)
}

pub(super) fn verdicts(records: &Records, id: &str) -> Vec<Obstacle> {
    let lines = fs::read_to_string(records.file(id, VERDICT)).unwrap_or_default();
    lines.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
}

impl Rivals<'_> {
    /// The others that hold something that the commit changes, each with the first such path.
    fn all(&self) -> impl Iterator<Item = (&Slot, u64, &str)> {
        let isolation = &self.claim.isolation;
        isolation.slots().filter(|slot| state(slot).can_lose()).filter_map(move |slot| {
            let id = Some(slot.id.load(SeqCst)).filter(|id| *id != self.claim.id)?;
            let (.., path) = self
                .writes
                .changed
                .iter()
                .find(|(key, aspects, _)| isolation.read_set_has(id, *key, *aspects))?;
            Some((slot, id, &**path))
        })
    }

    fn first_winner(&self) -> Option<(&Slot, Transaction, Obstacle)> {
        let is_prepared = |slot| state(slot).is_guarded(clock::now());
        let (slot, id, path) = self
            .all()
            .find(|(slot, ..)| is_prepared(slot) || !self.claim.rank().beats(rank(slot)))?;
        let winner =
            self.records.read(&name(id)).map(|record| record.transaction).unwrap_or_default();
        let own = self.claim.rank();
        let other = rank(slot);
        let reason = match () {
            () if is_prepared(slot) => "the prepared",
            () if own.uid != other.uid => "root's",
            () if own.priority != other.priority => "the more urgent",
            () => "the older",
        };
        let loss = loss(path, &format!("is in use by {reason}"), &winner);
        Some((slot, winner, loss))
    }

    /// Why the commit cannot be made, if it cannot.
    pub fn winner(&self) -> Option<Obstacle> {
        self.first_winner().map(|(.., loss)| loss)
    }

    /// Returns when none would win, this one has lost, or time is up. So a try is rarely lost
    /// except to a commit, of which each rival makes only one.
    pub fn outwait(&self) {
        let start = Instant::now();
        while let Some((slot, winner, _)) = self.first_winner() {
            let patience =
                if winner.name.is_some() { NAMED_WINNER_TIMEOUT } else { WINNER_TIMEOUT };
            while name(slot.id.load(SeqCst)) == winner.id
                && state(slot).can_lose()
                && start.elapsed() < patience
            {
                sleep(Duration::from_millis(20));
            }
            if start.elapsed() >= patience || self.claim.state().has_lost() || winner.id.is_empty()
            {
                return;
            }
        }
    }

    /// Shows those that prepare later what this one is going to change.
    pub fn publish(&self) -> std::io::Result<()> {
        fs::write(
            self.records.file(&self.claim.name(), WRITES),
            serde_json::to_vec(&self.writes.changed)?,
        )
    }

    /// Why this one cannot be prepared: another that is would make it lose, and must not.
    pub fn prepared_writer(&self) -> Option<Obstacle> {
        let isolation = &self.claim.isolation;
        let prepared = isolation.slots().filter(|slot| state(slot).is_guarded(clock::now()));
        prepared
            .map(|slot| name(slot.id.load(SeqCst)))
            .filter(|id| *id != self.claim.name())
            .find_map(|id| {
                let changed: Vec<(u64, u64, String)> =
                    serde_json::from_slice(&fs::read(self.records.file(&id, WRITES)).ok()?).ok()?;
                let (.., path) = changed.iter().find(|(key, aspects, _)| {
                    isolation.read_set_has(self.claim.id, *key, *aspects)
                })?;
                Some(loss(
                    path,
                    "is about to be changed by the prepared",
                    &self.records.read(&id).ok()?.transaction,
                ))
            })
    }

    /// Those that have lost already are told too, since they may yet commit a part.
    pub fn defeat(&self, own: &Transaction) {
        let isolation = &self.claim.isolation;
        for slot in isolation.slots() {
            let id = slot.id.load(SeqCst);
            let old = state(slot);
            let is_open = old.can_lose() || old.is(Phase::Doomed);
            if id == self.claim.id || !is_open || old.is_guarded(clock::now()) {
                continue;
            }
            let changed = self.writes.changed.iter();
            let met =
                changed.filter(|(key, aspects, _)| isolation.read_set_has(id, *key, *aspects));
            let losses = met.map(|(key, aspects, path)| {
                loss(path, "was changed by", own).about(*key, *aspects)
            });
            let losses: Vec<_> = losses.take(LOSSES + 1).collect();
            if losses.is_empty() {
                continue;
            }
            if self.tell(id, &losses).is_err() || losses.len() > LOSSES {
                slot.is_beyond_repair.store(1, SeqCst);
            }
            advance(slot, |old| old.can_lose().then(|| State::new(Phase::Doomed, 0)));
        }
    }

    fn tell(&self, loser: u64, losses: &[Obstacle]) -> std::io::Result<()> {
        let mut lines = Vec::new();
        for loss in losses {
            serde_json::to_writer(&mut lines, loss)?;
            lines.push(b'\n');
        }
        let path = self.records.file(&name(loser), VERDICT);
        File::options().append(true).create(true).open(path)?.write_all(&lines)
    }
}
