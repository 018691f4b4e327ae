//! The call rules in the kernel. Only the programs that the policies need are attached.
//!
//! A change has two halves. Before the policy table switches, the new rows and programs are put
//! beside the old. After it, every process is judged again, and what is left over goes.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use aya::maps::{HashMap, MapData};
use bytemuck::Pod;
use sxn_common::calls::rows::{Row, needs};
use sxn_common::control::{Counter, Word};
use sxn_common::hooks::{EACH_AREA, EACH_TASK};
use sxn_common::limits::NAME_BYTES;
use sxn_host::control::{Control, random};
use sxn_host::pins::{self, gone};
use sxn_policy::calls::compile::CallTable;
use tracing::debug;

use super::code_files::CodeFiles;
use super::held::HeldMaps;
use super::levers::{Plan, override_name, with_levers};
use super::links::Links;
use super::object::Object;
use super::{programs, tables};

pub struct Calls {
    object: Object,
    /// The pins of the maps that the race rules do not share.
    own_pins: Vec<PathBuf>,
    attached: Option<Set>,
    /// Holds the number of links while there are meant to be any.
    marker: PathBuf,
}

/// The programs that are attached.
struct Set {
    id: u64,
    links: Links,
    maps: HeldMaps,
    /// The hooks and functions that this kernel turned out to lack.
    lacking: BTreeSet<String>,
    /// What the maps hold, if this daemon wrote it, and whether all processes are bound by it.
    written: CallTable,
    settled: bool,
    count: u64,
    files: CodeFiles,
    /// The count of files without a digest, when the running processes were last looked at.
    unhashed: u64,
}

fn folder(object: &Object, id: u64) -> PathBuf {
    pins::root().join(format!("calls-{:016x}-{id:016x}", object.identity))
}

/// Writes the entries of `new` that `old` lacks.
fn add<V: Pod + PartialEq, const N: usize>(
    pin: &Path,
    old: &BTreeMap<u64, V>,
    new: &BTreeMap<u64, V>,
) -> Result<()> {
    let mut map: HashMap<MapData, u64, [u8; N]> = tables::open(pin)?;
    let mut changed = new.iter().filter(|(key, value)| old.get(key) != Some(value));
    Ok(changed
        .try_for_each(|(key, value)| map.insert(key, bytemuck::cast::<V, [u8; N]>(*value), 0))?)
}

fn keep_only<V, const N: usize>(pin: &Path, wanted: &BTreeMap<u64, V>) -> Result<()> {
    let mut map: HashMap<MapData, u64, [u8; N]> = tables::open(pin)?;
    let keys = map.keys().collect::<Result<Vec<_>, _>>()?;
    Ok(keys.iter().filter(|key| !wanted.contains_key(key)).try_for_each(|key| map.remove(key))?)
}

impl Set {
    fn open(object: &Object, id: u64) -> Result<Self> {
        let links = Links::open(folder(object, id))?;
        Ok(Self {
            id,
            count: links.count(),
            links,
            maps: HeldMaps::default(),
            lacking: BTreeSet::new(),
            written: CallTable::default(),
            settled: false,
            files: CodeFiles::default(),
            unhashed: 0,
        })
    }

    fn attach_missing(&mut self, plan: &Plan, object: &Object) -> Result<()> {
        let missing = |name: &String| !self.links.has(name) && !self.lacking.contains(name);
        let missing: BTreeSet<_> = plan.names().into_iter().filter(missing).collect();
        if missing.is_empty() {
            return Ok(());
        }
        let outcome = self.attach(&missing, plan, object);
        crate::bpf::release_memory();
        self.count = self.links.count();
        outcome
    }

    fn attach(&mut self, missing: &BTreeSet<String>, plan: &Plan, object: &Object) -> Result<()> {
        let mut ebpf = object.load(self.id)?;
        let verifier = object.fit.verifier()?;
        let is_missing = |hook: &&_| missing.contains(&programs::name(hook));
        let hooks: Vec<_> = plan.hooks.iter().filter(is_missing).copied().collect();
        verifier.verify(&hooks, &mut ebpf)?;
        let mut keep = |name, link| match link {
            Some(link) => self.links.add(name, link),
            None => Ok(_ = self.lacking.insert(name)),
        };
        for hook in plan.guards.iter().filter(is_missing) {
            let exists = verifier.verify_guard(hook, &mut ebpf)?;
            keep(
                programs::name(hook),
                exists.then(|| programs::attach(hook, &mut ebpf)).transpose()?,
            )?;
        }
        for function in
            plan.overrides.iter().filter(|function| missing.contains(&override_name(function)))
        {
            // A call that this kernel leaves out has nothing to stop.
            let link = programs::attach_override(function, &mut ebpf);
            keep(
                override_name(function),
                link.inspect_err(|error| debug!("{function}: {error:#}")).ok(),
            )?;
        }
        for hook in &hooks {
            keep(programs::name(hook), Some(programs::attach(hook, &mut ebpf)?))?;
        }
        self.settled = false;
        self.links.pin().map(drop)
    }

    /// Has every process judged again at its next call. One that is forked meanwhile may get a
    /// number that the first pass has left behind.
    fn review_processes(&mut self, table: &CallTable, object: &Object) -> Result<()> {
        self.files.forget_installed();
        self.files.show_installed(table, object);
        let run = |hook| fs::read(self.links.folder.join(programs::name(&hook)));
        for _ in 0..2 {
            if table.needs & needs::SITES != 0 {
                self.files.show_running(table, object);
                run(EACH_AREA).context("cannot look at the running processes' code")?;
            }
            run(EACH_TASK).context("cannot look at the running processes")?;
        }
        Ok(())
    }
}

impl Calls {
    /// Attaches nothing new. Also gives whether pins were removed while no daemon ran.
    pub fn open(
        object: Object,
        races: &Object,
        control: &Control,
        run_dir: &Path,
    ) -> Result<(Self, bool)> {
        let id = control.get(Word::Judge)?;
        let own_pins = object.pins_besides(races);
        let marker = run_dir.join(pins::EXPECTED_CALLS_FILE);
        let expected = fs::read_to_string(&marker).ok().and_then(|count| count.parse().ok());
        let found = pins::links_in(&pins::call_sets()?)?;
        let tampered = expected.is_some_and(|expected: u64| found < expected);
        // A set that lacks some links is not patched, since their order matters.
        let is_whole = !tampered && object.pins.values().all(|pin| pin.exists());
        let attached = (is_whole && folder(&object, id).exists()).then(|| Set::open(&object, id));
        let attached = attached.transpose()?;
        let calls = Self { object, own_pins, attached, marker };
        Ok((calls, tampered))
    }

    /// The first half of a change.
    pub fn prepare(&mut self, table: &CallTable) -> Result<()> {
        let attached = match &mut self.attached {
            Some(attached) => attached,
            none => none.insert(Set::open(&self.object, random()?)?),
        };
        attached.attach_missing(&Plan::new(table, &self.object.fit.support)?, &self.object)?;
        attached.maps.hold(&self.own_pins)?;
        let new = with_levers(table, self.object.seed, |name| attached.links.has(name));
        if new != attached.written {
            let old = std::mem::take(&mut attached.written);
            attached.settled = false;
            add::<_, { size_of::<Row>() }>(self.object.pin("CALLS_V1")?, &old.rows, &new.rows)?;
            add::<_, NAME_BYTES>(self.object.pin("PATTERNS_V1")?, &old.patterns, &new.patterns)?;
            attached.written = new;
        }
        Ok(())
    }

    /// The second half. `changed` says that the policy table is a new one.
    pub fn enforce(
        &mut self,
        table: &CallTable,
        changed: bool,
        control: &mut Control,
    ) -> Result<()> {
        let attached = self.attached.as_mut().context("the call rules are not attached")?;
        if attached.settled && !changed {
            return Ok(());
        }
        // What the last daemon's programs judge goes on until these know the processes. Only a prover
        // has its files identified, and a first try makes it one.
        _ = sxn_host::calls::prove();
        attached.review_processes(table, &self.object)?;
        let judge = control.get(Word::Judge)?;
        control.set(Word::Judge, attached.id)?;
        if let Err(error) = sxn_host::calls::prove() {
            control.set(Word::Judge, judge)?;
            return Err(error.context("the call rules are attached but do not run"));
        }
        attached.links.replace(pins::call_sets()?)?;
        keep_only::<_, { size_of::<Row>() }>(self.object.pin("CALLS_V1")?, &attached.written.rows)?;
        keep_only::<_, NAME_BYTES>(self.object.pin("PATTERNS_V1")?, &attached.written.patterns)?;
        let wanted = Plan::new(table, &self.object.fit.support)?.names();
        attached.links.retain(|name| wanted.contains(name))?;
        (attached.count, attached.settled) = (attached.links.count(), true);
        Ok(fs::write(&self.marker, attached.count.to_string())?)
    }

    /// On a kernel that gives no digests: vouches for the files that have come or changed.
    pub fn renew_vouchers(&mut self, control: &Control) -> Result<()> {
        let Some(set) = self.attached.as_mut().filter(|set| set.settled) else { return Ok(()) };
        set.files.show_installed(&set.written, &self.object);
        let unhashed = control.counter(Counter::NoDigest)?;
        if set.files.needs_vouchers() && set.unhashed != unhashed {
            set.unhashed = unhashed;
            set.files.show_running(&set.written, &self.object);
        }
        Ok(())
    }

    pub fn detach(&mut self) -> Result<()> {
        gone(fs::remove_file(&self.marker))?;
        Links::detach(self.attached.take().map(|set| set.links), &pins::call_sets()?)?;
        Ok(self.own_pins.iter().try_for_each(|pin| gone(fs::remove_file(pin)))?)
    }

    /// Gives the lever with which this daemon's programs have just stopped a test call.
    pub fn prove(&mut self, control: &mut Control) -> Result<&'static str> {
        let attached = self.attached.as_mut().context("the programs are not attached")?;
        ensure!(attached.links.count() == attached.count, "a program has been detached");
        ensure!(attached.settled, "the running processes have not been looked at");
        control.set(Word::Judge, attached.id)?;
        sxn_host::calls::prove()
    }

    /// Puts back the pins that have been removed, and gives how many.
    pub fn repin(&mut self) -> Result<usize> {
        let Some(attached) = &mut self.attached else { return Ok(0) };
        Ok(attached.maps.repin()? + attached.links.pin()?)
    }

    pub fn pins(&self) -> &[PathBuf] {
        &self.own_pins
    }

    pub fn hooks(&self) -> u64 {
        self.attached.as_ref().map_or(0, |attached| attached.links.count())
    }

    pub fn skipped(&self) -> u64 {
        self.attached.as_ref().map_or(0, |attached| attached.links.skipped())
    }
}
