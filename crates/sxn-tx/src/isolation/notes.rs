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
use sxn_common::tx::aspect;
use sxn_common::tx::note::{Kind, Note};

use super::sightings::{Place, Sightings};
use super::signals::{self, Signals};
use super::transients::Transients;
use super::{Claim, Writes, rivals};
use crate::attributes::Attributes;
use crate::layout::Layer;
use crate::packages::{Call, Packages, rescue};
use crate::plan::Obstacle;
use crate::record::Records;
use crate::selection::Waiver;

/// So many conflicts are told apart, and so many names that come and go are followed.
pub(super) const LOSSES: usize = 4096;

pub struct Observer {
    pub claim: Claim,
    ring: RingBuf<MapData>,
    /// What the kernel has given as the causes of its loss, and what the keeper has found itself.
    losses: Vec<Obstacle>,
    findings: Vec<Obstacle>,
    effects: Vec<String>,
    sightings: Sightings,
    transients: Transients<Place>,
    pub signals: Signals,
    pub packages: Packages,
    /// Set for a commit of a part.
    pub waiver: Option<Waiver>,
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
            losses: Default::default(),
            findings: Default::default(),
            effects: Default::default(),
            sightings: Default::default(),
            transients: Default::default(),
            signals: Default::default(),
            packages: Default::default(),
            waiver: None,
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

    fn find(&mut self, finding: Obstacle) {
        if self.findings.len() < LOSSES {
            self.findings.push(finding);
        } else if self.findings.len() == LOSSES {
            self.findings.push(Obstacle::vague("it has too many conflicts to tell them apart"));
        }
    }

    fn lose(&mut self, conflict: Obstacle) {
        self.find(conflict);
        self.claim.concede();
    }

    fn take(&mut self, kind: Kind, note: &Note, path: &Path, program: String, layers: &[Layer]) {
        let real_path = path;
        let place = Place::find(layers, note, path);
        let path = place.as_ref().map_or_else(|| shown(path), |place| place.show(layers));
        let at = |what: &str| Obstacle::conflict_at(path.clone(), what);
        match kind {
            Kind::Changed if self.losses.len() < LOSSES => {
                self.losses.push(changed(note, path, program));
            }
            Kind::Changed => {
                self.find(Obstacle::vague("it has too many conflicts to tell them apart"))
            }
            Kind::Came | Kind::Went | Kind::Overwritten => {
                self.follow_name(kind, place, changed(note, path, program), layers);
            }
            Kind::Listed => {
                let met: Vec<_> = self.transients.listed(note.inode).collect();
                met.into_iter().for_each(|conflict| self.lose(conflict));
            }
            Kind::Replaced => self.losses.push(at("was replaced outside the transaction")),
            Kind::Unwatched => {
                let what = format!(
                    "can be written outside, and took more than {ANSWER_SECONDS} seconds to read"
                );
                self.losses.push(at(&what));
            }
            Kind::Lock if self.packages.has_lock(&path) => {}
            Kind::Unsure | Kind::Presumed | Kind::Watch | Kind::Lock => {
                let noted = match place {
                    Some(place) => self.sightings.add(kind, note, place, layers),
                    None if kind == Kind::Lock => Ok(()),
                    None => Err(at("may have been changed outside the transaction")),
                };
                if let Err(finding) = noted {
                    self.find(finding);
                }
                if kind == Kind::Watch {
                    self.claim.answer(None);
                }
            }
            Kind::Xattrs => {
                let file = place.and_then(|place| place.node(layers).ok()?);
                let marks = file.and_then(|file| Attributes::and_marks(&file).ok());
                if marks.is_some_and(|(_, marks)| !marks.is_empty()) {
                    self.find(Obstacle::lasting(format!(
                        "{path} has trusted.overlay attributes, which a transaction cannot see"
                    )));
                }
                self.claim.answer(None);
            }
            Kind::PackageLock => {
                let file = place.and_then(|place| place.node(layers).ok()?);
                // `flock` needs no right to write, and an ordinary user must not stop dpkg by it.
                let is_free =
                    note.euid != 0 || file.is_none_or(|file| self.packages.lock(&path, file));
                if !self.packages.marks.is_empty() {
                    self.claim.watch_removals();
                }
                self.claim.answer((!is_free).then_some(note.tid));
            }
            Kind::Removal => {
                let saved = rescue::save(&self.claim.name(), note.device, real_path);
                self.packages.rescued_bytes += saved.as_ref().unwrap_or(&0);
                self.claim.answer(saved.is_err().then_some(note.tid));
            }
            Kind::InitsRoot => self.packages.serve_systemctl(note, &program, &self.claim),
            Kind::Signal => signals::complete_call(note.tid, |is_complete| {
                if is_complete {
                    self.signals.defer(note);
                }
                self.claim.answer((!is_complete).then_some(note.tid));
            }),
            Kind::GroupSignal => self.signals.defer(note),
            // A process that joins a cgroup leaves nothing behind, as under `sxnctl run --memory`.
            Kind::Setting if path.ends_with("/cgroup.procs") && program.ends_with("/sxnctl") => {}
            Kind::Network | Kind::Mount | Kind::Device | Kind::Setting | Kind::Descriptor => {
                let object = if path == "/" { String::new() } else { format!(": {path}") };
                let effect = format!("{program} {}{object}", kind.word());
                if !self.effects.contains(&effect) {
                    self.effects.push(effect);
                }
            }
        }
    }

    fn follow_name(
        &mut self,
        kind: Kind,
        name: Option<Place>,
        conflict: Obstacle,
        layers: &[Layer],
    ) {
        if self.transients.len() >= LOSSES {
            self.transients.forget_gone(|name| exists(name, layers));
        }
        match name {
            Some(name) if kind != Kind::Came => {
                let is_present = kind == Kind::Overwritten;
                if let Some(conflict) = self.transients.changed(name, is_present, conflict) {
                    self.lose(conflict);
                }
            }
            Some(name) if self.transients.len() < LOSSES => self.transients.came(name, conflict),
            _ => self.lose(conflict),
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
        transaction.deferred = self.packages.actions.commands().iter().map(Call::show).collect();
        transaction.took_input = slot.took_input.load(SeqCst) != 0;
    }

    /// Why the transaction cannot commit, whatever happens from now on.
    fn obstacles(&mut self, layers: &[Layer], records: &Records) -> Vec<Obstacle> {
        // A note comes before the loss that it explains.
        let has_lost = self.claim.state().has_lost();
        self.read(layers);
        let slot = self.claim.slot();
        if let Some(effect) = self.effects.first()
            && slot.is_strict.load(SeqCst) != 0
        {
            let cause = format!("it is strict, and this cannot be undone: {effect}");
            return vec![Obstacle::lasting(cause)];
        }
        // A writer that has been noted can still have been made to wait.
        if !has_lost && self.waiver.is_none() {
            return self.findings.clone();
        }
        let mut all = self.losses.clone();
        all.extend(rivals::verdicts(records, &self.claim.name()));
        all.extend(self.findings.iter().cloned());
        let quota = slot.quota.load(SeqCst);
        if slot.keys.load(SeqCst) > quota {
            let cause = format!("it has looked at more than {quota} names and files");
            all.push(Obstacle::lasting(cause));
        } else if slot.is_beyond_repair.load(SeqCst) != 0 || has_lost && all.is_empty() {
            all.push(Obstacle::vague(
                "the kernel has lost track of what it looked at, or another commit outlasted its fence",
            ));
        }
        all
    }

    fn first_that_counts(&self, obstacles: Vec<Obstacle>) -> Option<Obstacle> {
        let is_waived =
            |one: &Obstacle| self.waiver.as_ref().is_some_and(|waiver| waiver.covers(one));
        obstacles.into_iter().filter(|one| !is_waived(one)).min_by_key(|one| one.is_conflict)
    }

    /// The first of those.
    pub fn loss(&mut self, layers: &[Layer], records: &Records) -> Option<Obstacle> {
        let obstacles = self.obstacles(layers, records);
        self.first_that_counts(obstacles)
    }

    /// All that stands in the way of a commit now, as far as that is known without reading a file.
    pub fn verdicts(&mut self, layers: &[Layer], records: &Records) -> Vec<Obstacle> {
        let mut all = self.obstacles(layers, records);
        all.extend(self.transients.remaining(|name| exists(name, layers)));
        all
    }

    pub fn verdict(&mut self, layers: &[Layer], records: &Records) -> Option<Obstacle> {
        let obstacles = self.verdicts(layers, records);
        self.first_that_counts(obstacles)
    }

    /// The commit is about to be planned, for which a name that has gone does not count.
    pub fn start_plan(&mut self, layers: &[Layer]) {
        self.read(layers);
        self.transients.forget_gone(|name| exists(name, layers));
    }

    /// Checks what no hook could see.
    pub fn look_again(&self, layers: &[Layer], writes: &Writes) -> Option<Obstacle> {
        self.first_that_counts(self.sightings.check(layers, &self.claim, writes))
    }

    /// The last check before the commit. Outside writers wait meanwhile.
    pub fn validate(
        &mut self,
        layers: &[Layer],
        writes: &Writes,
        records: &Records,
    ) -> Result<(), Obstacle> {
        if let Some(verdict) = self.verdict(layers, records) {
            return Err(verdict);
        }
        // The plan may have met a name that came and went while it was made.
        for transient in self.transients.all().filter(|one| one.subject.1 == aspect::NAME) {
            let Some(rival) = &transient.rival else { continue };
            if writes.changed.iter().any(|(.., path)| Path::new(path).starts_with(&rival.path)) {
                return Err(transient.clone());
            }
        }
        self.look_again(layers, writes).map_or(Ok(()), Err)
    }
}

/// Where that cannot be told, the answer is yes.
fn exists(name: &Place, layers: &[Layer]) -> bool {
    !matches!(name.node(layers), Ok(None))
}

fn changed(note: &Note, path: String, program: String) -> Obstacle {
    let author = process(&program, note.pid);
    let cause = format!("{path} was changed outside the transaction, by {author}");
    let rival = Rival {
        path,
        pid: Some(note.pid),
        exe: Some(program),
        uid: Some(note.euid),
        transaction: None,
    };
    Obstacle::conflict(cause, rival).about(note.inode, note.value.into())
}

pub(super) fn process(program: &str, pid: u32) -> String {
    format!("{} (pid {pid})", if program == "/" { "the kernel" } else { program })
}
