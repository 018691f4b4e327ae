//! The maps that hold the call rules. Rows are keyed by their profile, so new ones fit beside old.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use aya::maps::{HashMap, MapData};
use bytemuck::Pod;
use sxn_common::calls::rows::Row;
use sxn_common::limits::NAME_BYTES;
use sxn_host::hashes::put;
use sxn_policy::calls::compile::CallTable;

use crate::bpf::object::Object;
use crate::bpf::tables;

const ROWS: &str = "CALLS_V1";
const PATTERNS: &str = "PATTERNS_V1";
/// `BPF_NOEXIST`.
const ONLY_IF_NEW: u64 = 1;

fn add_to<V: Pod + PartialEq, const N: usize>(
    pin: &Path,
    old: &BTreeMap<u64, V>,
    new: &BTreeMap<u64, V>,
) -> Result<()> {
    let mut map: HashMap<MapData, u64, [u8; N]> = tables::open(pin)?;
    for (key, value) in new.iter().filter(|(key, value)| old.get(key) != Some(value)) {
        let bytes = bytemuck::cast::<V, [u8; N]>(*value);
        if map.insert(key, bytes, ONLY_IF_NEW).is_ok() {
            continue;
        }
        // The kernel reuses the memory of a replaced entry at once, even if a program is reading
        // it. So the last daemon's entries are left alone unless they differ.
        if map.get(key, 0).ok() != Some(bytes) {
            put(&mut map, *key, bytes)?;
        }
    }
    Ok(())
}

fn keep_in<V, const N: usize>(pin: &Path, wanted: &BTreeMap<u64, V>) -> Result<()> {
    let mut map: HashMap<MapData, u64, [u8; N]> = tables::open(pin)?;
    let keys = map.keys().collect::<Result<Vec<_>, _>>()?;
    for key in keys.iter().filter(|key| !wanted.contains_key(key)) {
        map.remove(key)?;
    }
    Ok(())
}

/// Writes the entries of `new` that `old` lacks.
pub fn add(object: &Object, old: &CallTable, new: &CallTable) -> Result<()> {
    add_to::<_, { size_of::<Row>() }>(object.pin(ROWS)?, &old.rows, &new.rows)?;
    add_to::<_, NAME_BYTES>(object.pin(PATTERNS)?, &old.patterns, &new.patterns)
}

pub fn keep_only(object: &Object, wanted: &CallTable) -> Result<()> {
    keep_in::<_, { size_of::<Row>() }>(object.pin(ROWS)?, &wanted.rows)?;
    keep_in::<_, NAME_BYTES>(object.pin(PATTERNS)?, &wanted.patterns)
}
