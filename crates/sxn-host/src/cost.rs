//! What sxn has used so far, as the kernel counts it.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, Result};
use aya::maps::MapInfo;
use aya::programs::loaded_programs;
use aya::sys::{Stats, enable_stats};
use nix::time::{ClockId, clock_gettime};
use nix::unistd::Pid;
use sxn_common::component::Component;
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

/// The ids of a component's attached programs. Any of them may be detached meanwhile.
fn program_ids(component: Component) -> Result<Vec<u32>> {
    let directories = pins::link_directories(component)?;
    let pins = directories.iter().flat_map(|directory| pins::paths_in(directory)).flatten();
    let links = pins.flat_map(|pin| links::open(&pin));
    Ok(links.flat_map(|link| link.info()).map(|link| link.program_id()).collect())
}

fn bytes_of_map(id: u32) -> Option<u64> {
    let descriptor = MapInfo::from_id(id).ok()?.fd().ok()?;
    Fields::of_descriptor(descriptor).ok()?.number("memlock").ok()
}

/// The programs and maps of each protection that has any attached. A shared map counts for the
/// first.
pub fn of_programs() -> Result<Vec<(&'static str, Usage)>> {
    let mut programs: BTreeMap<_, _> =
        loaded_programs().flatten().map(|one| (one.id(), one)).collect();
    let mut counted_maps = BTreeSet::new();
    let mut all = Vec::new();
    for component in Component::ALL {
        let ids = program_ids(*component)?;
        if ids.is_empty() {
            continue;
        }
        let mut usage = Usage::default();
        for program in ids.iter().filter_map(|id| programs.remove(id)) {
            usage.cpu += program.run_time();
            usage.runs += program.run_count();
            usage.bytes += u64::from(program.memory_locked().unwrap_or(0) + program.size_jitted());
            for map in program.map_ids().ok().flatten().unwrap_or_default() {
                if counted_maps.insert(map) {
                    usage.bytes += bytes_of_map(map).unwrap_or(0);
                }
            }
        }
        all.push((component.word(), usage));
    }
    Ok(all)
}
