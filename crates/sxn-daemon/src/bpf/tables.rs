//! Writes the policies and the group memberships into the kernel.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use aya::maps::{Array, ArrayOfMaps, HashMap, Map, MapData, MapError};
use bytemuck::cast;
use sxn_common::budget::Budget;
use sxn_common::limits::MEMBERSHIPS;
use sxn_common::table::{Header, Key, Row, membership};
use sxn_policy::calls::compile::CallTable;
use sxn_policy::compile::Table;

use super::object::Object;

pub fn open<T: TryFrom<Map, Error = MapError>>(pin: &std::path::Path) -> Result<T> {
    let map = MapData::from_pin(pin).and_then(Map::from_map_data).and_then(T::try_from);
    map.with_context(|| format!("cannot open {}", pin.display()))
}

pub struct Tables {
    policy: HashMap<MapData, [u8; size_of::<Key>()], [u8; size_of::<Row>()]>,
    members: HashMap<MapData, u64, u8>,
    barrier: ArrayOfMaps<MapData, Array<MapData, u32>>,
    barrier_entry: Array<MapData, u32>,
    /// What `policy` holds, if this daemon wrote it.
    written: Option<Table>,
}

impl Tables {
    pub fn open(object: &Object) -> Result<Self> {
        let pin = |name| object.pin(name);
        let mut budgets: HashMap<MapData, u64, [u8; size_of::<Budget>()]> =
            open(pin("BUDGETS_V1")?)?;
        // The budget that culprits share once the map is full.
        if budgets.get(&u64::MAX, 0).is_err() {
            budgets.insert(u64::MAX, [0; size_of::<Budget>()], 0)?;
        }
        Ok(Self {
            policy: open(pin("POLICY_V1")?)?,
            members: open(pin("MEMBERS_V1")?)?,
            barrier: open(pin("BARRIER_V1")?)?,
            barrier_entry: Array::create(1, 0)?,
            written: None,
        })
    }

    /// Returns when every program that was running has ended.
    pub fn wait_for_programs(&mut self) -> Result<()> {
        Ok(self.barrier.set(0, &self.barrier_entry, 0)?)
    }

    /// Replaces the policies in one step. After an error the old ones stand. Gives whether they
    /// have changed.
    pub fn write_policies(&mut self, table: Table) -> Result<bool> {
        if self.written.as_ref().is_some_and(|written| written.rows == table.rows) {
            return Ok(false);
        }
        let header = self.policy.get(&cast(Key::HEADER), 0).map(cast::<_, Row>);
        let old = header.ok().and_then(|row| Some(row.held::<Header>()?.generation)).unwrap_or(0);
        let generation = old.checked_add(1).unwrap_or(1);
        self.keep_only(old)?;
        for ((kind, value), row) in &table.rows {
            let key = Key { generation, kind: *kind as u32, value: *value };
            self.policy.insert(cast::<_, [u8; _]>(key), cast::<_, [u8; _]>(*row), 0)?;
        }
        let header = Row::holding(&Header { generation, ..table.header });
        self.policy.insert(cast::<_, [u8; _]>(Key::HEADER), cast::<_, [u8; _]>(header), 0)?;
        self.written = Some(Table { calls: CallTable::default(), ..table });
        self.wait_for_programs()?;
        self.keep_only(generation).map(|()| true)
    }

    fn keep_only(&mut self, generation: u32) -> Result<()> {
        for key in self.policy.keys().collect::<Result<Vec<_>, _>>()? {
            if ![0, generation].contains(&cast::<_, Key>(key).generation) {
                self.policy.remove(&key)?;
            }
        }
        Ok(())
    }

    /// Pairs past the limit are left out, so those users count as unknown.
    pub fn write_memberships(&mut self, pairs: &BTreeSet<(u32, u32)>) -> Result<()> {
        let wanted = pairs.iter().take(MEMBERSHIPS).map(|(uid, gid)| membership(*uid, *gid));
        let wanted: BTreeSet<_> = wanted.collect();
        let present = self.members.keys().collect::<Result<BTreeSet<_>, _>>()?;
        present.difference(&wanted).try_for_each(|key| self.members.remove(key))?;
        wanted.difference(&present).try_for_each(|key| self.members.insert(key, 1, 0))?;
        Ok(())
    }
}
