//! A keeper's side of isolation: the maps that it shares with the kernel's programs and other
//! keepers.

mod claim;
mod delegations;
mod fence;
mod notes;
mod rivals;
mod sightings;
mod signals;
mod transients;

use std::cell::RefCell;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use anyhow::{Context, Result};
use aya::maps::{ArrayOfMaps, HashMap, Map, MapData, MapError, RingBuf};
use aya::programs::links::FdLink;
use aya_obj::generated::bpf_map_type::BPF_MAP_TYPE_RINGBUF;
use bytemuck::cast;
use sxn_common::component::Component;
use sxn_common::limits::NOTE_BYTES;
use sxn_common::tx::state::State;
use sxn_common::tx::{Held, Overlay, keys};
use sxn_host::{clock, links, pins};

pub(crate) use self::claim::Claim;
pub(crate) use self::delegations::refuse_delegations;
pub(crate) use self::fence::Fence;
pub(crate) use self::notes::Observer;
pub(crate) use self::rivals::{Rivals, Touched, Writes};
use crate::sys::MappedTable;

type Slot = sxn_common::tx::Slot<AtomicU64>;
type Views = HashMap<MapData, u32, [u8; size_of::<Overlay>()]>;

/// The names of the pins, which are those of the maps.
pub const MAPS: [&str; 4] = [TABLE, KEYS, VIEWS, NOTES];
const TABLE: &str = "BOARD";
const KEYS: &str = "KEYS";
const VIEWS: &str = "VIEWS";
const NOTES: &str = "NOTES";

/// Attaches the programs, and pins them in a directory.
pub type Attach = Box<dyn Fn(&Path) -> Result<()>>;

/// Where this build's programs are pinned while transactions are open, and how they get there.
pub struct Programs {
    pub directory: PathBuf,
    pub attach: Attach,
}

pub struct Isolation {
    table: MappedTable,
    keys: RefCell<HashMap<MapData, u64, [u8; size_of::<Held>()]>>,
    views: RefCell<Views>,
    notes: RefCell<ArrayOfMaps<MapData, MapData>>,
    /// While these are held, neither a removed pin nor `sxnctl unload` ends the isolation.
    _links: Vec<FdLink>,
}

fn map<T: TryFrom<Map, Error = MapError>>(directory: &Path, name: &str) -> Result<T> {
    Ok(Map::from_map_data(MapData::from_pin(directory.join(name))?)?.try_into()?)
}

fn table(directory: &Path) -> Result<MappedTable> {
    Ok(MappedTable::new(MapData::from_pin(directory.join(TABLE))?.fd())?)
}

fn state(slot: &Slot) -> State {
    State(slot.state.load(SeqCst))
}

/// Takes the step that `next` gives for a slot's state, if any, and gives whether it did.
fn advance(slot: &Slot, next: impl Fn(State) -> Option<State>) -> bool {
    slot.state.fetch_update(SeqCst, SeqCst, |old| next(State(old)).map(|new| new.0)).is_ok()
}

fn name(id: u64) -> String {
    format!("{id:012x}")
}

impl Programs {
    /// The caller holds the lock on all transactions.
    pub(crate) fn attached(&self) -> Result<Isolation> {
        if !self.directory.exists() {
            // A directory with the right name is whole.
            let draft = PathBuf::from(format!("{}-new", self.directory.display()));
            pins::gone(fs::remove_dir_all(&draft))?;
            fs::create_dir_all(&draft)?;
            let attached = (self.attach)(&draft).and_then(|()| {
                table(&draft)?.seed.store(sxn_host::control::random()?, SeqCst);
                Ok(fs::rename(&draft, &self.directory)?)
            });
            attached
                .inspect_err(|_| _ = fs::remove_dir_all(&draft))
                .context("cannot isolate it")?;
        }
        Isolation::open(&self.directory)
            .with_context(|| format!("cannot open {}", self.directory.display()))
    }

    pub(crate) fn if_attached(&self) -> Option<Isolation> {
        Isolation::open(&self.directory).ok()
    }

    /// The transaction whose commit is still taking its steps although readers no longer wait.
    pub fn overdue(&self) -> Option<String> {
        let table = table(&self.directory).ok()?;
        let id = table.fenced_for.load(SeqCst);
        let until = table.readers_until.load(SeqCst);
        (until != 0 && until <= clock::now()).then(|| name(id))
    }
}

/// Whether any build's programs are.
pub fn is_attached() -> Result<bool> {
    Ok(!pins::sets(Component::Tx)?.is_empty())
}

/// Detaches the programs, unless a descriptor into some view is left, which they have to go on
/// refusing. The caller holds the lock on all transactions, and none is open.
pub fn detach() -> Result<()> {
    for directory in pins::sets(Component::Tx)? {
        let views = map::<Views>(&directory, VIEWS);
        if !views.is_ok_and(|views| views.keys().next().is_some()) {
            // What is half removed must not keep the name of a whole set.
            let old =
                directory.with_file_name(format!("tx-old-{:x}", sxn_host::control::random()?));
            pins::gone(fs::rename(directory, &old))?;
            links::detach(&[old], Vec::new())?;
        }
    }
    Ok(())
}

impl Isolation {
    fn open(directory: &Path) -> Result<Self> {
        let pinned = pins::paths_in(&directory.join(pins::TX_LINKS))?;
        Ok(Self {
            table: table(directory)?,
            keys: RefCell::new(map(directory, KEYS)?),
            views: RefCell::new(map(directory, VIEWS)?),
            notes: RefCell::new(map(directory, NOTES)?),
            _links: pinned.iter().map(|pin| links::open(pin)).collect::<Result<_>>()?,
        })
    }

    /// Those in use.
    fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.table.slots.iter().filter(|slot| slot.id.load(SeqCst) != 0)
    }

    fn held(&self, key: u64) -> Option<Held> {
        self.keys.borrow().get(&key, 0).ok().map(cast)
    }

    fn read_set_has(&self, id: u64, key: u64, aspects: u64) -> bool {
        self.held(keys::held(key, id)).is_some_and(|held| held.aspects & aspects != 0)
    }

    /// A slot's ring is made when it is first used.
    fn ring(&self, index: u32) -> Result<RingBuf<MapData>> {
        let rings = &mut *self.notes.borrow_mut();
        let ring = rings.get(&index, 0).or_else(|_| {
            let shape = aya_obj::Map::new_from_params(
                BPF_MAP_TYPE_RINGBUF as u32,
                0,
                0,
                NOTE_BYTES as u32,
                0,
            );
            let ring = MapData::create(shape, NOTES, None)?;
            rings.set(index, &ring, 0).map(|()| ring)
        })?;
        Ok(Map::RingBuf(ring).try_into()?)
    }

    /// Lets go of all that a transaction holds.
    fn forget(&self, slot: &Slot) {
        slot.is_sealed.store(1, SeqCst);
        slot.state.store(0, SeqCst);
        let mut key = slot.last_key.swap(0, SeqCst);
        while let Some(held) = Some(key).filter(|key| *key != 0).and_then(|key| self.held(key)) {
            _ = self.keys.borrow_mut().remove(&key);
            key = held.previous;
        }
    }

    /// The caller holds the lock on all transactions.
    fn free(&self, slot: &Slot) {
        self.forget(slot);
        if self.table.fenced_for.load(SeqCst) == slot.id.swap(0, SeqCst) {
            self.lower_fence();
        }
        let last = self.table.slots.iter().rposition(|slot| slot.id.load(SeqCst) != 0);
        self.table.top.store(last.map_or(0, |last| last as u64 + 1), SeqCst);
    }

    /// Frees the slots of the transactions that are not `open`. The caller holds the lock on all.
    pub(crate) fn reap(&self, is_open: impl Fn(&str) -> bool) {
        self.slots()
            .filter(|slot| !is_open(&name(slot.id.load(SeqCst))))
            .for_each(|slot| self.free(slot));
    }
}
