//! Reads what a recording's programs write.

use anyhow::{Context, Result};
use aya::maps::{Array, Map, MapData, RingBuf};
use sxn_common::calls::trace::{LIVE_THREADS, LOST, Trace};

pub struct Traces {
    ring: RingBuf<MapData>,
    counters: Array<MapData, u64>,
}

impl Traces {
    pub fn open(ring: u32, counters: u32) -> Result<Self> {
        let open = |id| {
            MapData::from_id(id)
                .and_then(Map::from_map_data)
                .context("cannot open the recorder's maps")
        };
        Ok(Self { ring: open(ring)?.try_into()?, counters: open(counters)?.try_into()? })
    }

    /// Gives at most `limit` traces to `take`, each with its texts, and says whether more may wait.
    pub fn drain(
        &mut self,
        limit: usize,
        mut take: impl FnMut(&Trace, &[u8]) -> Result<()>,
    ) -> Result<bool> {
        for _ in 0..limit {
            let Some(bytes) = self.ring.next() else { return Ok(false) };
            let (trace, texts) =
                bytes.split_at_checked(size_of::<Trace>()).context("a trace is cut short")?;
            take(&bytemuck::pod_read_unaligned(trace), texts)?;
        }
        Ok(true)
    }

    pub fn lost(&self) -> Result<u64> {
        Ok(self.counters.get(&LOST, 0)?)
    }

    pub fn has_live_threads(&self) -> Result<bool> {
        Ok(self.counters.get(&LIVE_THREADS, 0)? as i64 > 0)
    }
}
