//! The maps that all sets of programs share. The policies and the group memberships are written
//! here.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result};
use aya::maps::{Array, ArrayOfMaps, HashMap, Map, MapData, MapError};
use bytemuck::{bytes_of, cast};
use sxn_common::budget::Budget;
use sxn_common::limits::MEMBERSHIPS;
use sxn_common::table::{Header, Key, Kind, Row, membership};
use sxn_host::hashes::put;
use sxn_policy::compile::Table;
use tracing::warn;

use super::Kernel;
use super::held::HeldMaps;
use super::object::Object;

type Rows = BTreeMap<(Kind, u64), Row>;

pub fn open<T: TryFrom<Map, Error = MapError>>(pin: &Path) -> Result<T> {
    let map = MapData::from_pin(pin).and_then(Map::from_map_data).and_then(T::try_from);
    map.with_context(|| format!("cannot open {}", pin.display()))
}

/// Waits for programs.
pub struct Barrier {
    map: ArrayOfMaps<MapData, Array<MapData, u32>>,
    entry: Array<MapData, u32>,
}

pub struct Tables {
    pub object: Object,
    maps: HeldMaps,
    policy: HashMap<MapData, [u8; size_of::<Key>()], [u8; size_of::<Row>()]>,
    members: HashMap<MapData, u64, u8>,
    barrier: Barrier,
    /// What `policy` holds, if this daemon wrote it.
    written: Option<(Header, Rows)>,
}

impl Barrier {
    pub fn open(shared: &Object) -> Result<Self> {
        Ok(Self { map: open(shared.pin("BARRIER_V1")?)?, entry: Array::create(1, 0)? })
    }

    /// Returns when every program that was running has ended.
    pub fn wait(&mut self) -> Result<()> {
        Ok(self.map.set(0, &self.entry, 0)?)
    }
}

impl Tables {
    /// Makes the maps that are missing.
    pub fn open(kernel: &Kernel) -> Result<Self> {
        let object = Object::of_shared_maps(&kernel.fit, kernel.seed);
        if !object.pins.values().all(|pin| pin.exists()) {
            object.load(0)?;
        }
        let mut maps = HeldMaps::default();
        maps.hold(object.pins.values())?;
        let mut budgets: HashMap<MapData, u64, [u8; size_of::<Budget>()]> =
            open(object.pin("BUDGETS_V1")?)?;
        // The budget that culprits share once the map is full.
        if budgets.get(&u64::MAX, 0).is_err() {
            put(&mut budgets, u64::MAX, [0; size_of::<Budget>()])?;
        }
        Ok(Self {
            maps,
            policy: open(object.pin("POLICY_V1")?)?,
            members: open(object.pin("MEMBERS_V1")?)?,
            barrier: Barrier::open(&object)?,
            written: None,
            object,
        })
    }

    /// Puts back the pins that have been removed, and gives how many.
    pub fn repin(&self) -> Result<usize> {
        self.maps.repin()
    }

    fn generation(&self) -> Result<u32> {
        match self.policy.get(&cast(Key::HEADER), 0) {
            Ok(row) => Ok(cast::<_, Row>(row).held::<Header>().map_or(0, |old| old.generation)),
            Err(MapError::KeyNotFound) => Ok(0),
            Err(error) => Err(error.into()),
        }
    }

    fn insert(&mut self, key: Key, row: Row) -> Result<()> {
        Ok(put(&mut self.policy, cast(key), cast(row))?)
    }

    /// Replaces the policies in one step. After an error the old ones stand. Gives whether they
    /// have changed.
    pub fn write_policies(&mut self, table: &Table) -> Result<bool> {
        if let Some((header, rows)) = &self.written
            && bytes_of(header) == bytes_of(&table.header)
            && *rows == table.rows
        {
            return Ok(false);
        }
        let old = self.generation()?;
        let generation = old.checked_add(1).unwrap_or(1);
        self.keep_only(old)?;
        for ((kind, value), row) in &table.rows {
            self.insert(Key { generation, kind: *kind as u32, value: *value }, *row)?;
        }
        self.insert(Key::HEADER, Row::holding(&Header { generation, ..table.header }))?;
        self.written = Some((table.header, table.rows.clone()));
        if let Err(error) = self.barrier.wait().and_then(|()| self.keep_only(generation)) {
            warn!("the old policies' rows stay until the next change: {error:#}");
        }
        Ok(true)
    }

    fn keep_only(&mut self, generation: u32) -> Result<()> {
        for key in self.policy.keys().collect::<Result<Vec<_>, _>>()? {
            if ![0, generation].contains(&cast::<_, Key>(key).generation) {
                self.policy.remove(&key)?;
            }
        }
        Ok(())
    }

    /// Pairs past the limit are left out, so those users count as unknown. Unless they `are_all`,
    /// the pairs that the kernel has already stay.
    pub fn write_memberships(&mut self, pairs: &BTreeSet<(u32, u32)>, are_all: bool) -> Result<()> {
        let wanted = pairs.iter().take(MEMBERSHIPS).map(|(uid, gid)| membership(*uid, *gid));
        let wanted: BTreeSet<_> = wanted.collect();
        let present = self.members.keys().collect::<Result<BTreeSet<_>, _>>()?;
        let mut room = MEMBERSHIPS - present.len();
        if are_all {
            for key in present.difference(&wanted) {
                self.members.remove(key)?;
                room += 1;
            }
        }
        for key in wanted.difference(&present).take(room) {
            put(&mut self.members, *key, 1)?;
        }
        Ok(())
    }
}
