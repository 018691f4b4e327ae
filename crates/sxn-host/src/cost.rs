//! What sxn has used so far, as the kernel counts it.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use aya::maps::MapInfo;
use aya::programs::loaded_programs;
use aya::sys::{Stats, enable_stats};
use nix::time::{ClockId, clock_gettime};
use nix::unistd::Pid;
use sxn_proc::Fields;

use crate::{links, pins};

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub cpu: Duration,
    /// How often its hooks have run.
    pub runs: u64,
    pub bytes: u64,
}

pub fn of_process(pid: u32) -> Result<Usage> {
    let cpu = clock_gettime(ClockId::pid_cpu_clock_id(Pid::from_raw(pid as i32))?)?.into();
    Ok(Usage { cpu, runs: 0, bytes: Fields::status(pid)?.number::<u64>("VmRSS")? << 10 })
}

/// The kernel times every BPF program while this is held, which slows each run a little.
pub fn start_timing() -> Result<OwnedFd> {
    enable_stats(Stats::RunTime).context("cannot have the kernel time its programs")
}

/// The programs and maps of each protection that has any attached. A shared map counts for the first.
pub fn of_programs() -> Result<Vec<(&'static str, Usage)>> {
    let ids = |folders: Vec<PathBuf>| -> Vec<_> {
        // Any of them may be detached meanwhile.
        let pins = folders.iter().flat_map(|folder| pins::paths_in(folder)).flatten();
        let links = pins.flat_map(|pin| links::open(&pin));
        links.flat_map(|link| link.info()).map(|link| link.program_id()).collect()
    };
    let parts = pins::sets()?.map(|(protection, folders)| (protection, ids(folders)));
    let mut programs: BTreeMap<_, _> =
        loaded_programs().flatten().map(|one| (one.id(), one)).collect();
    let (mut counted, mut all) = (BTreeSet::new(), Vec::new());
    for (part, ids) in parts.into_iter().filter(|(_, ids)| !ids.is_empty()) {
        let mut usage = Usage::default();
        for program in ids.iter().filter_map(|id| programs.remove(id)) {
            (usage.cpu, usage.runs) =
                (usage.cpu + program.run_time(), usage.runs + program.run_count());
            usage.bytes += u64::from(program.memory_locked().unwrap_or(0) + program.size_jitted());
            let maps = program
                .map_ids()
                .ok()
                .flatten()
                .into_iter()
                .flatten()
                .filter(|id| counted.insert(*id));
            usage.bytes += maps
                .filter_map(|id| {
                    Fields::of_descriptor(MapInfo::from_id(id).ok()?.fd().ok()?)
                        .ok()?
                        .number::<u64>("memlock")
                        .ok()
                })
                .sum::<u64>();
        }
        all.push((part, usage));
    }
    Ok(all)
}
