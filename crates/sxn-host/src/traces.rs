//! Reads what a recording's programs write.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use aya::maps::{Array, Map, MapData, RingBuf};
use aya::programs::ProgramFd;
use sxn_common::calls::trace::{
    self, LIVE_THREADS, LOST, MADE_UP, PROGRAMS, SKIPPABLE, Trace, UNSTARTED,
};

use crate::{links, pins};

pub struct Traces {
    ring: RingBuf<MapData>,
    counters: Array<MapData, u64>,
    /// In the order of [`SKIPPABLE`].
    programs: Vec<ProgramFd>,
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
        for index in (PROGRAMS..).take(SKIPPABLE.len()) {
            let id = counters.get(&index, 0)?;
            let program = links::program(id as u32);
            programs.push(program.context("cannot open the recorder's programs")?);
        }
        Ok(Self { ring: open(ring)?.try_into()?, counters, programs })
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

    /// The skips of one of [`SKIPPABLE`] that its backup has not made up for. This thread's own
    /// calls can raise both counts, so they are read until they stand still.
    fn open_skips(&self, index: u32) -> Result<u64> {
        const TRIES: usize = 100;
        let made_up = || self.counters.get(&(MADE_UP + index), 0);
        let mut open = 0;
        for _ in 0..TRIES {
            let before = made_up()?;
            open = pins::skipped(&self.programs[index as usize])?.saturating_sub(before);
            if open == 0 || made_up()? == before {
                break;
            }
            // The task that is in the way has to run.
            thread::sleep(Duration::from_millis(1));
        }
        Ok(open)
    }

    /// How many traces are missing, at most.
    pub fn lost(&self) -> Result<u64> {
        let mut skips = [0; SKIPPABLE.len()];
        for (index, count) in (0..).zip(&mut skips) {
            *count = self.open_skips(index)?;
        }
        let missed = trace::missed(self.counters.get(&UNSTARTED, 0)?, skips);
        Ok(self.counters.get(&LOST, 0)? + missed)
    }

    pub fn has_live_threads(&self) -> Result<bool> {
        Ok(self.counters.get(&LIVE_THREADS, 0)? as i64 > 0)
    }
}
