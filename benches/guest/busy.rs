//! What a piece of work costs in all processes together.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use sxn_host::clock;

use crate::machine::sh;

/// The nanoseconds for which each CPU has had nothing to do. Linux 7.3 gives none.
fn idle() -> Result<Vec<u64>> {
    let timers = fs::read_to_string("/proc/timer_list")?;
    let times = timers.lines().filter(|line| line.contains("_sleeptime"));
    let times: Vec<u64> = times.filter_map(|line| line.rsplit(' ').nth(1)?.parse().ok()).collect();
    Ok(times.chunks(2).map(|parts| parts.iter().sum()).collect())
}

/// The nanoseconds for which tasks have run, without the interrupts that came to an idle CPU.
fn in_tasks() -> Result<u64> {
    // A task's time is added when it leaves the CPU.
    sleep(Duration::from_micros(100));
    let statistics = fs::read_to_string("/proc/schedstat")?;
    let cpus = statistics.lines().filter(|line| line.starts_with("cpu"));
    let time = |line: &str| line.split(' ').nth(7)?.parse::<u64>().ok();
    let total = cpus.map(time).sum::<Option<u64>>().context("/proc/schedstat is garbled")?;
    ensure!(total != 0, "the kernel does not tell its busy time");
    Ok(total)
}

/// The nanoseconds for which the CPUs have been busy.
fn busy() -> Result<u64> {
    let idle = idle()?;
    if idle.is_empty() {
        return in_tasks();
    }
    let now = clock::now();
    Ok(idle.iter().map(|idle| now.saturating_sub(*idle)).sum())
}

fn flushes() -> Result<u64> {
    let counts = fs::read_to_string("/sys/block/vda/stat")?;
    Ok(counts.split_whitespace().nth(15).context("the disk does not count flushes")?.parse()?)
}

/// The CPUs' busy time, which leaves out the waits for the disk, and the disk's flushes.
pub fn cost(work: impl FnOnce() -> Result<()>) -> Result<(u64, u64)> {
    sh("sync")?;
    let flushed = flushes()?;
    let before = busy()?;
    work()?;
    let after = busy()?;
    Ok((after.saturating_sub(before), flushes()? - flushed))
}
