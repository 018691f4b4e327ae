//! Moves the kernel's records and tallies into the history. Each leaves the kernel only after it
//! is stored, so a daemon that is killed loses nothing.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use anyhow::Result;
use aya::maps::{HashMap, MapData, RingBuf};
use bytemuck::cast;
use sxn_common::NO_USER;
use sxn_common::record::{Tally, TallyKey};

use crate::bpf::tables::open;

pub const RING: &str = "EVENTS_V1";
pub const TALLIES: &str = "TALLIES_V1";

pub struct Ring(RingBuf<MapData>);

impl Ring {
    pub fn open(pin: &Path) -> Result<Self> {
        open(pin).map(Self)
    }

    /// Readable while records wait.
    pub fn descriptor(&self) -> Result<OwnedFd> {
        Ok(self.0.as_fd().try_clone_to_owned()?)
    }

    /// Stores at most `limit` records, and gives whether more may wait.
    pub fn drain(
        &mut self,
        limit: usize,
        mut store: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<bool> {
        for _ in 0..limit {
            let Some(record) = self.0.next() else { return Ok(false) };
            store(&record)?;
        }
        Ok(true)
    }
}

pub struct Tallies(HashMap<MapData, [u8; size_of::<TallyKey>()], [u8; size_of::<Tally>()]>);

impl Tallies {
    pub fn open(pin: &Path) -> Result<Self> {
        open(pin).map(Self)
    }

    /// Makes the tallies that take losses when the map is full: for `epoch`, and ahead for the
    /// next one, when there may be no room.
    pub fn reserve(&mut self, epoch: u32) {
        const ONLY_IF_NEW: u64 = 1;
        for epoch in [epoch, epoch.wrapping_add(1)] {
            let key: [u8; _] = cast(TallyKey::losses(epoch, NO_USER));
            _ = self.0.insert(key, [0; size_of::<Tally>()], ONLY_IF_NEW);
        }
    }

    /// Stores and removes the tallies that are `finished`, oldest first.
    pub fn harvest(
        &mut self,
        finished: impl Fn(&TallyKey) -> bool,
        mut store: impl FnMut(TallyKey, Tally) -> Result<()>,
    ) -> Result<()> {
        let mut tallies = Vec::new();
        for entry in self.0.iter() {
            let (key, tally) = entry?;
            tallies.extend(
                Some((cast(key), cast::<_, Tally>(tally))).filter(|(key, _)| finished(key)),
            );
        }
        tallies.sort_by_key(|(_, tally)| tally.time);
        for (key, tally) in tallies {
            if tally.count != 0 {
                store(key, tally)?;
            }
            self.0.remove(&cast(key))?;
        }
        Ok(())
    }
}
