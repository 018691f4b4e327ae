//! Follows up the kernel's notes, and tells from them why a transaction has lost.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::Result;
use aya::maps::{MapData, RingBuf};
use sxn_api::text::{printable, shown};
use sxn_api::tx::{Rival, Transaction};
use sxn_common::limits::{ANSWER_SECONDS, EFFECTS};
use sxn_common::tx::note::{Kind, Note};

use super::sightings::{Place, Sightings};
use super::signals::{self, Signals};
use super::{Claim, Writes, rivals};
use crate::layout::Layer;
use crate::plan::Obstacle;
use crate::record::Records;

pub struct Observer {
    pub claim: Claim,
    ring: RingBuf<MapData>,
    /// What the kernel has given as the cause of its loss, and what the keeper has found itself.
    loss: Option<Obstacle>,
    finding: Option<Obstacle>,
    effects: Vec<String>,
    sightings: Sightings,
    pub signals: Signals,
}

impl AsFd for Observer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}

fn parse(bytes: &[u8]) -> Option<(Note, &Path, &[u8])> {
    let (note, texts) = bytes.split_at_checked(size_of::<Note>())?;
    let note: Note = bytemuck::pod_read_unaligned(note);
    let (path, program) = texts.split_at_checked(note.path_bytes as usize)?;
    Some((note, OsStr::from_bytes(path).as_ref(), program))
}

impl Observer {
    pub fn new(claim: Claim) -> Result<Self> {
        let ring = claim.isolation.ring(claim.index)?;
        Ok(Self {
            claim,
            ring,
            loss: Default::default(),
            finding: Default::default(),
            effects: Default::default(),
            sightings: Default::default(),
            signals: Default::default(),
        })
    }

    /// Takes every note that waits.
    pub fn read(&mut self, layers: &[Layer]) {
        while let Some(bytes) = self.ring.next().map(|item| item.to_vec()) {
            if let Some((note, path, program)) = parse(&bytes)
                && let Some(kind) = Kind::from_number(note.kind)
                && note.id == self.claim.id
            {
                self.take(kind, &note, path, printable(program), layers);
            }
        }
    }

    fn take(&mut self, kind: Kind, note: &Note, path: &Path, program: String, layers: &[Layer]) {
        let place = Place::find(layers, note, path);
        let path = place.as_ref().map_or_else(|| shown(path), |place| place.show(layers));
        let at = |what: &str| Obstacle::conflict_at(path.clone(), what);
        let slot = self.claim.slot();
        match kind {
            Kind::Changed => {
                let cause = format!(
                    "{path} was changed outside the transaction, by {}",
                    process(&program, note.pid)
                );
                let pid = Some(note.pid);
                let exe = Some(program);
                let uid = Some(note.euid);
                self.loss.get_or_insert(Obstacle::conflict(
                    cause,
                    Rival { path, pid, exe, uid, transaction: None },
                ));
            }
            Kind::Replaced => {
                _ = self.loss.get_or_insert(at("was replaced outside the transaction"))
            }
            Kind::Unwatched => {
                let what = format!(
                    "can be written outside, and took more than {ANSWER_SECONDS} seconds to read"
                );
                self.loss.get_or_insert(at(&what));
            }
            Kind::Unsure | Kind::Presumed | Kind::Watch | Kind::Lock => {
                let noted = match place {
                    Some(place) => self.sightings.add(kind, note, place, layers),
                    None if kind == Kind::Lock => Ok(()),
                    None => Err(at("may have been changed outside the transaction")),
                };
                self.finding = self.finding.take().or(noted.err());
                slot.answered.fetch_add((kind == Kind::Watch).into(), SeqCst);
            }
            Kind::Signal => signals::complete_call(note.tid, |is_complete| {
                if is_complete {
                    self.signals.defer(note);
                }
                slot.unserved.store(if is_complete { 0 } else { note.tid.into() }, SeqCst);
                slot.answered.fetch_add(1, SeqCst);
            }),
            Kind::GroupSignal => self.signals.defer(note),
            _ => {
                let object = if path == "/" { String::new() } else { format!(": {path}") };
                let effect = format!("{program} {}{object}", kind.word());
                if !self.effects.contains(&effect) {
                    self.effects.push(effect);
                }
            }
        }
    }

    /// Puts in what the transaction has done besides changing files.
    pub fn describe(&self, transaction: &mut Transaction) {
        let slot = self.claim.slot();
        let count = slot.effects.load(SeqCst);
        let more = (count > EFFECTS || count != 0 && self.effects.is_empty())
            .then(|| "more that was only counted".to_owned());
        let is_strict = slot.is_strict.load(SeqCst) != 0;
        if !is_strict {
            transaction.irreversible = self.effects.iter().cloned().chain(more).collect();
        }
        transaction.took_input = slot.took_input.load(SeqCst) != 0;
    }

    /// Why the transaction cannot commit, as far as that is known without looking at any file.
    pub fn verdict(&mut self, layers: &[Layer], records: &Records) -> Option<Obstacle> {
        // A note comes before the loss that it explains.
        let has_lost = self.claim.state().has_lost();
        self.read(layers);
        let slot = self.claim.slot();
        if let Some(effect) = self.effects.first()
            && slot.is_strict.load(SeqCst) != 0
        {
            return Some(Obstacle::lasting(format!(
                "it is strict, and this cannot be undone: {effect}"
            )));
        }
        if !has_lost {
            return self.finding.clone();
        }
        let quota = slot.quota.load(SeqCst);
        let unexplained = || {
            if slot.keys.load(SeqCst) > quota {
                Obstacle::lasting(format!("it has looked at more than {quota} names and files"))
            } else {
                Obstacle::vague(
                    "the kernel has lost track of what it looked at, or another commit outlasted its fence",
                )
            }
        };
        Some(
            self.loss
                .clone()
                .or_else(|| rivals::verdict(records, &self.claim.name()))
                .unwrap_or_else(unexplained),
        )
    }

    /// Checks what no hook could see. Outside writers wait meanwhile.
    pub fn validate(
        &mut self,
        layers: &[Layer],
        writes: &Writes,
        records: &Records,
    ) -> Result<(), Obstacle> {
        if let Some(verdict) = self.verdict(layers, records) {
            return Err(verdict);
        }
        let is_written = |layer: &_, node: &_| {
            self.claim.key(layer, node).is_ok_and(|key| writes.fenced.contains(&key))
        };
        self.sightings.check(layers, is_written)
    }
}

pub(super) fn process(program: &str, pid: u32) -> String {
    format!("{} (pid {pid})", if program == "/" { "the kernel" } else { program })
}
