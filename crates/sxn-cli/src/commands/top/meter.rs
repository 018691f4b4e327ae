//! What sxn has cost since the frame before.

use std::os::fd::OwnedFd;
use std::time::Instant;

use anyhow::Result;
use serde::Serialize;
use sxn_host::cost::{self, Usage};

use crate::context::Context;

const DAEMON: &str = "sxnd";

#[derive(Serialize)]
pub struct Cost {
    /// The daemon, a protection's kernel programs, or the hooks that they share.
    pub part: &'static str,
    /// Of one CPU. This and the next need an earlier frame.
    pub cpu_percent: Option<f64>,
    pub runs_per_second: Option<f64>,
    pub memory_bytes: u64,
}

pub struct Meter {
    /// Only root has it, and only root can see the programs.
    timing: Option<OwnedFd>,
    before: (Instant, Vec<(&'static str, Usage)>),
}

impl Meter {
    pub fn new() -> Self {
        Self { timing: cost::start_timing().ok(), before: (Instant::now(), Vec::new()) }
    }

    pub fn read(&mut self, context: &Context) -> Result<Vec<Cost>> {
        // /proc may hide other users' processes.
        let daemon =
            cost::of_process(context.connect(None)?.daemon_pid()?).map(|usage| (DAEMON, usage));
        let programs = if self.timing.is_some() { cost::of_programs()? } else { Vec::new() };
        let now = (Instant::now(), daemon.into_iter().chain(programs).collect());
        let (then, before) = std::mem::replace(&mut self.before, now);
        let seconds = (self.before.0 - then).as_secs_f64();
        let cost = |(part, usage): &(&'static str, Usage)| {
            // What has been restarted or attached anew counts from zero again.
            let earlier = before.iter().find(|(name, _)| name == part).map(|(_, earlier)| earlier);
            let cpu = earlier.and_then(|earlier| usage.cpu.checked_sub(earlier.cpu));
            let runs = match earlier {
                Some(earlier) if *part != DAEMON => usage.runs.checked_sub(earlier.runs),
                _ => None,
            };
            Cost {
                part,
                cpu_percent: cpu.map(|cpu| 100.0 * cpu.as_secs_f64() / seconds),
                runs_per_second: runs.map(|runs| runs as f64 / seconds),
                memory_bytes: usage.bytes,
            }
        };
        Ok(self.before.1.iter().map(cost).collect())
    }
}
