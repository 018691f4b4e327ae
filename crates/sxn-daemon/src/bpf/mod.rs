//! sxn's presence in the kernel: attaching, taking over from an earlier daemon, and repair.

pub mod calls;
mod code_files;
mod held;
pub mod labels;
mod levers;
mod links;
mod object;
mod programs;
pub mod recorder;
mod relocation;
pub mod secrets;
#[allow(unsafe_code)]
pub mod shared;
pub mod tables;
pub mod tx;

use std::collections::BTreeMap;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use sxn_common::component::Component;
use sxn_common::control::{Counter, Word};
use sxn_common::hooks::{Hook, RACES};
use sxn_host::control::{Control, random};
use sxn_host::pins::{self, LinkSet, gone};
use sxn_host::support::Unsupported;
use sxn_policy::compile::Table;

use self::calls::Calls;
use self::held::HeldMaps;
use self::links::Links;
pub use self::object::release_memory;
use self::object::{Fit, Object};
use self::secrets::Secrets;
use self::tables::Tables;

/// What the race programs remember. It is true only while they have watched without a break.
const RACE_STATE: [&str; 5] =
    ["NAMES_V1", "FILE_MARKS_V1", "MARK_COUNTS_V1", "CWD_MARKS_V1", "RACE_TASKS_V1"];
/// For how long old programs stay beside new ones, to finish the operations that they saw begin.
const OVERLAP: Duration = Duration::from_secs(1);

pub struct Kernel {
    pub control: Control,
    pub tables: Tables,
    pub calls: Calls,
    pub secrets: Secrets,
    pub fit: Fit,
    object: Object,
    maps: HeldMaps,
    /// The race rules' programs.
    links: Option<(LinkSet, Links)>,
    /// Why this kernel cannot run them.
    pub rejection: Option<Unsupported>,
    /// Exists while programs are meant to be attached.
    marker: PathBuf,
    lock: File,
}

fn lock() -> Result<File> {
    let folder = File::open(pins::root())?;
    match folder.try_lock() {
        Err(TryLockError::WouldBlock) => bail!("another sxnd is running"),
        locked => Ok(locked.map(|()| folder)?),
    }
}

fn race_hooks(fit: &Fit) -> Result<Vec<Hook>, Unsupported> {
    fit.support.choose(Component::Races, RACES)
}

/// The set that this daemon would attach under `id`.
fn link_set(object: &Object, id: u64) -> Result<LinkSet, Unsupported> {
    Ok(LinkSet { object: object.identity, id, links: race_hooks(&object.fit)?.len() as u64 })
}

impl Kernel {
    /// Attaches nothing new. Also gives whether pins were removed while no daemon ran.
    pub fn open(run_dir: &Path) -> Result<(Self, bool)> {
        pins::prepare()?;
        let lock = lock()?;
        let control = match Control::open()? {
            Some(control) => control,
            None => {
                // Without their seed, the other maps mean nothing.
                fs::remove_dir_all(pins::maps())?;
                pins::prepare()?;
                Control::create()?
            }
        };
        let fit = Fit::read(run_dir)?;
        let seed = control.get(Word::Seed)?;
        let object = Object::new(Component::Races, &fit, seed)?;
        let has_maps = object.pins.values().all(|pin| pin.exists());
        let reporter = control.get(Word::Reporter)?;
        let last = LinkSet::all()?.into_iter().find(|set| set.id == reporter);
        let last = last.filter(|set| set.is_whole().unwrap_or(false));
        let same = last.filter(|set| link_set(&object, set.id).is_ok_and(|own| own == *set));
        let marker = run_dir.join(pins::EXPECTED_FILE);
        let tampered = marker.exists() && (last.is_none() || same.is_some() && !has_maps);

        let adopt = |set: LinkSet| Links::open(set.path()).map(|links| (set, links));
        let links = same.filter(|_| has_maps).map(adopt).transpose()?;
        let calls = Object::new(Component::Calls, &fit, seed)?;
        let (calls, calls_tampered) = Calls::open(calls, &object, &control, run_dir)?;
        let secrets = Secrets::new(Object::new(Component::Secrets, &fit, seed)?, &object, run_dir);
        if !has_maps {
            // A set whose maps are new must never be taken over, even by the next daemon.
            same.map(|set| fs::rename(set.path(), LinkSet { object: 0, ..set }.path()))
                .transpose()?;
            object.load(0)?;
        }
        let tables = Tables::open(&object)?;
        let mut maps = HeldMaps::default();
        maps.hold(object.pins.values())?;
        let tampered = tampered || calls_tampered || secrets.was_tampered_with();
        Ok((
            Self {
                control,
                tables,
                calls,
                secrets,
                fit,
                object,
                maps,
                links,
                rejection: None,
                marker,
                lock,
            },
            tampered,
        ))
    }

    fn forget_races(&mut self) -> Result<()> {
        for pin in RACE_STATE.iter().filter_map(|name| self.object.pins.get(*name)) {
            self.maps.release(pin);
            gone(fs::remove_file(pin))?;
        }
        Ok(())
    }

    /// Ends with exactly one proven set attached. Older programs go only after the proof, so an
    /// upgrade has no unprotected moment, and a failed one changes nothing.
    pub fn attach(&mut self) -> Result<()> {
        if self.prove().is_err() {
            self.attach_anew()?;
        }
        let (_, links) = self.links.as_ref().context("the programs are not attached")?;
        links.replace(pins::race_sets()?)?;
        Ok(fs::write(&self.marker, "")?)
    }

    fn attach_anew(&mut self) -> Result<()> {
        let has_predecessor = !LinkSet::all()?.is_empty();
        if !has_predecessor {
            self.forget_races()?;
        }
        let id = random()?;
        let set = link_set(&self.object, id)?;
        let links = self.attach_set(set);
        release_memory();
        let mut links = links?;
        self.maps.hold(self.object.pins.values())?;
        let prover = self.control.get(Word::Prover)?;
        self.control.set(Word::Prover, id)?;
        let proof = pins::prove().context(
            "the programs are attached but do not run; check that bpf is in the kernel's lsm= list",
        );
        if let Err(error) = proof.and_then(|()| links.pin()) {
            self.control.set(Word::Prover, prover)?;
            return Links::detach(Some(links), &[set.path()]).and(Err(error));
        }
        self.control.set(Word::Reporter, id)?;
        if has_predecessor {
            thread::sleep(OVERLAP);
        }
        // Opened anew, what is kept no longer lies scattered over the heap that the load used: 0.4 MiB less.
        drop(links);
        self.links = Some((set, Links::open(set.path())?));
        release_memory();
        Ok(())
    }

    /// After an error none is attached.
    fn attach_set(&self, set: LinkSet) -> Result<Links> {
        let object = &self.object;
        let attach = || {
            let mut ebpf = object.load(set.id)?;
            let mut links = Links::open(set.path())?;
            links.attach(&race_hooks(&object.fit)?, &mut ebpf, &object.fit)?;
            Ok(links)
        };
        // malloc keeps the pieces that a thread has freed, and with them their pages, until it ends.
        thread::scope(|scope| scope.spawn(attach).join())
            .ok()
            .context("the attaching thread failed")?
    }

    /// Replaces the policies in one step. Call rules are enforced only if `on`.
    pub fn install(&mut self, table: Table, on: bool) -> Result<()> {
        let wanted = Some(table.calls.clone()).filter(|calls| on && calls.policies != 0);
        if let Some(calls) = &wanted {
            self.calls.prepare(calls)?;
        }
        let changed = self.tables.write_policies(table)?;
        match &wanted {
            Some(calls) => self.calls.enforce(calls, changed, &mut self.control),
            None => self.calls.detach(),
        }
    }

    pub fn detach(&mut self) -> Result<()> {
        gone(fs::remove_file(&self.marker))?;
        Links::detach(self.links.take().map(|(_, links)| links), &pins::race_sets()?)?;
        self.forget_races()
    }

    /// Succeeds when this daemon's programs refuse a test attack.
    pub fn prove(&mut self) -> Result<()> {
        if let Some(rejection) = &self.rejection {
            return Err(rejection.clone().into());
        }
        let (set, links) = self.links.as_ref().context("the programs are not attached")?;
        ensure!(links.count() == set.links, "a program has been detached");
        self.control.set(Word::Prover, set.id)?;
        self.control.set(Word::Reporter, set.id)?;
        pins::prove()
    }

    /// Puts back the pins that have been removed, and gives how many.
    pub fn repin(&mut self) -> Result<usize> {
        let had_folder = pins::root().exists();
        pins::prepare()?;
        if !had_folder {
            self.lock = lock()?;
        }
        let mut count = 0;
        if !Control::pin_path().exists() {
            self.control.pin()?;
            count += 1;
        }
        count += self.maps.repin()?;
        count += self.links.as_mut().map_or(Ok(0), |(_, links)| links.pin())?;
        Ok(count + self.calls.repin()? + self.secrets.repin()?)
    }

    /// Whether `sxnctl unload` has run while this daemon did not answer.
    pub fn was_unloaded(&self) -> bool {
        self.control.get(Word::Mode).is_ok_and(|mode| mode == pins::UNLOADED)
    }

    /// The pin of one of this object's maps.
    pub fn pin(&self, map: &str) -> Result<&Path> {
        Ok(self.object.pin(map)?)
    }

    /// The maps that only earlier programs used.
    pub fn stale_pins(&self) -> Result<Vec<PathBuf>> {
        let all = pins::paths_in(&pins::maps())?.into_iter();
        let own: Vec<_> =
            self.object.pins.values().chain(self.calls.pins()).chain(self.secrets.pins()).collect();
        Ok(all.filter(|pin| !own.contains(&pin)).collect())
    }

    pub fn hooks(&self) -> u64 {
        self.links.as_ref().map_or(0, |(set, _)| set.links)
    }

    /// The program whose debug messages are to be forwarded, if they are on.
    pub fn logging_program(&self) -> Option<u32> {
        self.links.as_ref().filter(|_| self.object.logs)?.1.program_id("lsm_file_open")
    }

    /// How often a hook could not tell, by cause.
    pub fn blind_spots(&self) -> Result<BTreeMap<String, u64>> {
        let skipped = self.links.as_ref().map_or(0, |(_, links)| links.skipped())
            + self.calls.skipped()
            + self.secrets.skipped();
        let mut counts = BTreeMap::from([("skipped".to_owned(), skipped)]);
        for counter in Counter::ALL.iter().filter(|counter| counter.is_blind_spot()) {
            counts.insert(counter.word().to_owned(), self.control.counter(*counter)?);
        }
        Ok(counts)
    }
}
