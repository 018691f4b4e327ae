//! Reads what a recording's programs write.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use aya::maps::{Array, Map, MapData, RingBuf};
use aya::programs::{ProgramFd, loaded_programs};
use sxn_common::calls::trace::{
    self, JointSkips, LIVE_THREADS, LOST, PROGRAMS, SKIPPABLE, Trace, UNSTARTED,
};

use crate::pins;

/// The shortest period for [`JointSkips`].
const PERIOD: Duration = Duration::from_millis(100);

pub struct Traces {
    ring: RingBuf<MapData>,
    counters: Array<MapData, u64>,
    /// Two for each of [`SKIPPABLE`].
    programs: Vec<ProgramFd>,
    skips: [JointSkips; SKIPPABLE.len()],
    period_start: Instant,
}

impl Traces {
    pub fn open(ring: u32, counters: u32) -> Result<Self> {
        let open = |id| {
            MapData::from_id(id)
                .and_then(Map::from_map_data)
                .context("cannot open the recorder's maps")
        };
        let counters: Array<_, u64> = open(counters)?.try_into()?;
        let mut programs = Vec::new();
        for index in (PROGRAMS..).take(2 * SKIPPABLE.len()) {
            let id = counters.get(&index, 0)?;
            let program = loaded_programs().flatten().find(|one| u64::from(one.id()) == id);
            programs.push(program.context("cannot open the recorder's programs")?.fd()?);
        }
        Ok(Self {
            ring: open(ring)?.try_into()?,
            counters,
            programs,
            skips: Default::default(),
            period_start: Instant::now(),
        })
    }

    fn end_period(&mut self) -> Result<()> {
        for (skips, [first, backup]) in self.skips.iter_mut().zip(self.programs.as_chunks().0) {
            skips.add_period([pins::skipped(first)?, pins::skipped(backup)?]);
        }
        self.period_start = Instant::now();
        Ok(())
    }

    /// Gives at most `limit` traces to `take`, each with its texts, and says whether more may wait.
    pub fn drain(
        &mut self,
        limit: usize,
        mut take: impl FnMut(&Trace, &[u8]) -> Result<()>,
    ) -> Result<bool> {
        if self.period_start.elapsed() >= PERIOD {
            self.end_period()?;
        }
        for _ in 0..limit {
            let Some(bytes) = self.ring.next() else { return Ok(false) };
            let (trace, texts) =
                bytes.split_at_checked(size_of::<Trace>()).context("a trace is cut short")?;
            take(&bytemuck::pod_read_unaligned(trace), texts)?;
        }
        Ok(true)
    }

    /// How many traces are missing, at most.
    pub fn lost(&mut self) -> Result<u64> {
        self.end_period()?;
        let skips = self.skips.map(|skips| skips.at_most);
        let missed = trace::missed(self.counters.get(&UNSTARTED, 0)?, skips);
        Ok(self.counters.get(&LOST, 0)? + missed)
    }

    pub fn has_live_threads(&self) -> Result<bool> {
        Ok(self.counters.get(&LIVE_THREADS, 0)? as i64 > 0)
    }
}
