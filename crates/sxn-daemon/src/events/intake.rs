//! Moves the kernel's records and tallies into the history. Each leaves the kernel only after it
//! is stored, so a daemon that is killed loses nothing.

use std::cell::{Cell, RefCell};
use std::fs;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::Result;
use aya::maps::{HashMap, MapData};
use bytemuck::cast;
use sxn_api::event::Event;
use sxn_common::NO_USER;
use sxn_common::control::{Counter, Word};
use sxn_common::limits::RING_BYTES;
use sxn_common::record::{Header, Tally, TallyKey};
use sxn_policy::config::Config;
use tokio::sync::Mutex;
use tokio::task::yield_now;

use super::{EventLog, Finding};
use crate::bpf::object::Object;
use crate::bpf::tables::{Barrier, open};
use crate::bpf::{Kernel, Ring};
use crate::machine::Machine;

const RING: &str = "EVENTS_V1";
const TALLIES: &str = "TALLIES_V1";
/// So many records are stored before other tasks get a turn.
const BATCH: usize = 32;
/// No ring holds more, so reading this many ends even during a flood.
const WHOLE_RING: usize = 2 * RING_BYTES / size_of::<Header>();

/// What has a part in a finding before and after it is stored.
pub trait Responder {
    /// Adds what the kernel does not know.
    fn explain(&self, finding: &mut Finding);

    fn respond(&self, finding: &Finding, event: &Event);
}

/// What storing a finding needs.
pub struct Context<'a> {
    pub config: &'a Config,
    pub responder: &'a dyn Responder,
}

/// Why a record stays in the ring for now.
enum Pause {
    /// This user has to be looked up first.
    NewUser(u32),
    Failure(anyhow::Error),
}

struct Tallies {
    /// Of its pin.
    name: String,
    map: HashMap<MapData, [u8; size_of::<TallyKey>()], [u8; size_of::<Tally>()]>,
}

pub struct Intake {
    kernel: Rc<Kernel>,
    machine: Rc<Machine>,
    log: Rc<RefCell<EventLog>>,
    ring: RefCell<Ring>,
    tallies: RefCell<Tallies>,
    barrier: RefCell<Barrier>,
    /// Held while tallies are collected.
    collecting: Mutex<()>,
    /// The kernel's count of hits when they were last.
    collected: Cell<Option<u64>>,
}

fn name_of(pin: &Path) -> String {
    pin.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

impl Tallies {
    fn open(pin: &Path) -> Result<Self> {
        Ok(Self { name: name_of(pin), map: open(pin)? })
    }

    /// Makes the tallies that take losses when the map is full: for `epoch`, and ahead for the
    /// next one, when there may be no room.
    fn reserve(&mut self, epoch: u32) {
        const ONLY_IF_NEW: u64 = 1;
        for epoch in [epoch, epoch.wrapping_add(1)] {
            let key: [u8; _] = cast(TallyKey::losses(epoch, NO_USER));
            // It may be there already. In a full map, the one from the last time serves.
            _ = self.map.insert(key, [0; size_of::<Tally>()], ONLY_IF_NEW);
        }
    }
}

impl Intake {
    pub fn open(
        kernel: &Rc<Kernel>,
        shared_maps: &Object,
        machine: &Rc<Machine>,
        log: &Rc<RefCell<EventLog>>,
    ) -> Result<Self> {
        let mut tallies = Tallies::open(shared_maps.pin(TALLIES)?)?;
        tallies.reserve(kernel.control.get(Word::Epoch)? as u32);
        Ok(Self {
            kernel: kernel.clone(),
            machine: machine.clone(),
            log: log.clone(),
            ring: RefCell::new(Ring::open(shared_maps.pin(RING)?)?),
            tallies: RefCell::new(tallies),
            barrier: RefCell::new(Barrier::open(shared_maps)?),
            collecting: Mutex::new(()),
            collected: Cell::new(None),
        })
    }

    /// Readable while records wait.
    pub fn descriptor(&self) -> Result<OwnedFd> {
        self.ring.borrow().descriptor()
    }

    fn store(&self, bytes: &[u8], context: &Context) -> Result<(), Pause> {
        let mut finding = match Finding::parse(bytes) {
            Ok(finding) => finding,
            Err(cause) => {
                return self.log.borrow_mut().unreadable(bytes, &cause).map_err(Pause::Failure);
            }
        };
        if let Some(uid) = finding.uids().find(|uid| self.machine.is_new(*uid)) {
            return Err(Pause::NewUser(uid));
        }
        context.responder.explain(&mut finding);
        let facts = self.machine.facts();
        let stored = self.log.borrow_mut().finding(&mut finding, context.config, &facts);
        context.responder.respond(&finding, &stored.map_err(Pause::Failure)?);
        Ok(())
    }

    /// Gives whether more may wait.
    async fn store_batch(&self, ring: &RefCell<Ring>, context: &Context<'_>) -> Result<bool> {
        loop {
            let drained = ring.borrow_mut().drain(BATCH, |bytes| self.store(bytes, context));
            match drained {
                Ok(has_more) => return Ok(has_more),
                Err(Pause::NewUser(uid)) => self.machine.meet(uid).await,
                Err(Pause::Failure(error)) => return Err(error),
            }
        }
    }

    /// Stores some records, and gives whether more may wait.
    pub async fn store_some(&self, context: &Context<'_>) -> Result<bool> {
        self.store_batch(&self.ring, context).await
    }

    async fn store_all(&self, ring: &RefCell<Ring>, context: &Context<'_>) -> Result<()> {
        for _ in 0..WHOLE_RING.div_ceil(BATCH) {
            if !self.store_batch(ring, context).await? {
                break;
            }
            yield_now().await;
        }
        Ok(())
    }

    /// Stores and removes the tallies that are finished, oldest first.
    fn harvest(
        &self,
        tallies: &mut Tallies,
        is_finished: impl Fn(&TallyKey) -> bool,
    ) -> Result<()> {
        let mut finished: Vec<(TallyKey, Tally)> = Vec::new();
        for entry in tallies.map.iter() {
            let (key, tally) = entry?;
            if is_finished(&cast(key)) {
                finished.push((cast(key), cast(tally)));
            }
        }
        finished.sort_by_key(|(_, tally)| tally.time);
        let facts = self.machine.facts();
        for (key, tally) in finished {
            if tally.count != 0 {
                self.log.borrow_mut().tally(&tallies.name, key, tally, &facts)?;
            }
            tallies.map.remove(&cast(key))?;
        }
        Ok(())
    }

    /// Stores everything that has happened so far, repeats and losses included.
    pub async fn collect(&self, context: &Context<'_>) -> Result<()> {
        let _collecting = self.collecting.lock().await;
        let control = &self.kernel.control;
        let hits = control.counter(Counter::Hits)?;
        if self.collected.get() == Some(hits) {
            return Ok(());
        }
        let epoch = (control.get(Word::Epoch)? as u32).wrapping_add(1);
        control.set(Word::Epoch, epoch.into())?;
        self.barrier.borrow_mut().wait()?;
        self.store_all(&self.ring, context).await?;
        let tallies = &mut *self.tallies.borrow_mut();
        self.harvest(tallies, |key| key.epoch != epoch && key.epoch != epoch.wrapping_add(1))?;
        tallies.reserve(epoch);
        self.collected.set(Some(hits));
        Ok(())
    }

    /// After an upgrade: stores what waits in the maps that only the old programs had, and removes
    /// those.
    pub async fn retire_maps(&self, pins: &[PathBuf], context: &Context<'_>) -> Result<()> {
        if pins.is_empty() {
            return Ok(());
        }
        let _collecting = self.collecting.lock().await;
        self.barrier.borrow_mut().wait()?;
        let is_a = |map: &str, pin: &Path| name_of(pin).split('-').next() == Some(map);
        for pin in pins.iter().filter(|pin| is_a(RING, pin)) {
            self.store_all(&RefCell::new(Ring::open(pin)?), context).await?;
        }
        self.store_all(&self.ring, context).await?;
        for pin in pins.iter().filter(|pin| is_a(TALLIES, pin)) {
            self.harvest(&mut Tallies::open(pin)?, |_| true)?;
        }
        Ok(pins.iter().try_for_each(fs::remove_file)?)
    }
}
