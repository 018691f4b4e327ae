//! What a transaction costs, in all processes together.

use std::fs;
use std::process::{Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use sxn_proc::Fields;

use crate::busy::cost;
use crate::machine::{Confinement, measure, sh};

/// 300 of the C library's headers.
const PACKAGE: &str = "
    mkdir -p /srv/package/DEBIAN /srv/package/opt /var/lib/dpkg/updates /var/lib/dpkg/info /var/log
    touch /var/lib/dpkg/status; cd /usr/include
    find . -type f | sort | head -n 300 | xargs cp --parents -t /srv/package/opt
    printf 'Package: sample\nVersion: 1\nArchitecture: all\nMaintainer: sxn\nDescription: x\n' > /srv/package/DEBIAN/control
    dpkg-deb --build /srv/package /srv/sample.deb > /dev/null";

fn median(work: impl Fn() -> Result<()>, undo: &str) -> Result<(u64, u64)> {
    let round = |_| cost(&work).and_then(|cost| sh(undo).map(|()| cost));
    let mut costs = (0..5).map(round).collect::<Result<Vec<_>>>()?;
    costs.sort_unstable();
    Ok(costs[2])
}

/// Gives the keeper's largest resident size, in KiB.
fn commit() -> Result<u64> {
    let listing =
        String::from_utf8(Command::new("sxnctl").args(["--json", "tx", "list"]).output()?.stdout)?;
    let keeper = listing.split("\"keeper_pid\":").nth(1).and_then(|rest| rest.split(',').next());
    let status = format!("/proc/{}/status", keeper.context("no keeper")?);
    let mut peak = 0;
    let mut client =
        Command::new("sxnctl").args(["tx", "commit", "many"]).stdout(Stdio::null()).spawn()?;
    loop {
        peak = Fields::read(&status).and_then(|status| status.number("VmHWM")).unwrap_or(peak);
        if let Some(exit) = client.try_wait()? {
            ensure!(exit.success(), "the commit failed");
            return Ok(peak);
        }
        sleep(Duration::from_millis(20));
    }
}

fn in_the_library() -> Result<()> {
    const ROUNDS: u64 = 10;
    let empty: fn() -> std::io::Result<()> = || Ok(());
    let report = |name: &str, body: fn() -> std::io::Result<()>| {
        let (busy, flushes) = median(
            || Ok((0..ROUNDS).try_for_each(|_| sxn::xrun(Default::default(), 0, body))?),
            "true",
        )?;
        println!("| in the library, {name} | {} | {} |", busy / ROUNDS, flushes / ROUNDS);
        anyhow::Ok(())
    };
    report("empty", empty)?;
    report("one file written", || fs::write("/srv/written", "data"))?;
    // No design that covers only what is used could do better than this.
    let own = fs::File::open("/proc/self/ns/mnt")?;
    unshare(CloneFlags::CLONE_NEWNS)?;
    for path in ["/run", "/srv", "/tmp", "/var/tmp", "/etc/sxn"] {
        let read_only = MsFlags::MS_REMOUNT | MsFlags::MS_BIND | MsFlags::MS_RDONLY;
        mount(None::<&str>, path, None::<&str>, read_only, None::<&str>)?;
    }
    report("empty, with one writable filesystem", empty)?;
    Ok(setns(own, CloneFlags::CLONE_NEWNS)?)
}

/// What it costs to undo a change to one file, in trees of two sizes.
fn undo_one_file() -> Result<()> {
    let change = "sxnctl tx run -- sh -c 'echo new > /srv/tree/1'";
    for count in [100, 100_000] {
        sh(&format!("mkdir /srv/tree; cd /srv/tree; seq {count} | xargs touch; {change}"))?;
        let (busy, flushes) = median(|| sh("sxnctl tx undo > /dev/null"), change)?;
        println!("| the undo of one file among {count} | {busy} | {flushes} |");
        sh("rm -r /srv/tree")?;
    }
    Ok(())
}

fn calls() -> Result<Vec<(String, f64)>> {
    measure(&["calls"], Confinement::None)
}

/// What processes outside pay for their calls.
fn for_others(before: &[(String, f64)]) -> Result<()> {
    let with_open = |count: u32| {
        sh(&format!("for name in $(seq {count}); do sxnctl tx begin $name; done > /dev/null"))?;
        let costs = calls()?;
        sh(&format!("for name in $(seq {count}); do sxnctl tx abort $name; done > /dev/null"))
            .map(|()| costs)
    };
    let one = with_open(1)?;
    let eight = with_open(8)?;
    sleep(Duration::from_secs(60));
    let after = calls()?;
    println!(
        "\n| Others | Without | One open | Eight open | A minute later |\n| --- | --: | --: | --: | --: |"
    );
    for (index, (name, cost)) in before.iter().enumerate() {
        let [one, eight, after] = [&one, &eight, &after].map(|costs| costs[index].1 - cost);
        println!("| {name} | {cost:.0} | {one:+.0} | {eight:+.0} | {after:+.0} |");
    }
    Ok(())
}

pub fn run() -> Result<()> {
    sh(PACKAGE)?;
    let before = calls()?;
    println!("\n| | Busy | Disk flushes |\n| --- | --: | --: |");
    let install = "dpkg -i /srv/sample.deb > /dev/null";
    let purge = "dpkg -P sample > /dev/null 2>&1";
    let (busy, flushes) = median(|| sh(install), purge)?;
    println!("| dpkg -i | {busy} | {flushes} |");
    let (busy, flushes) = cost(|| sh("sxnctl tx run -- true"))?;
    println!("| the first transaction, which attaches the programs | {busy} | {flushes} |");
    for (name, script, undo) in [
        ("dpkg -i in a transaction", &*format!("sxnctl tx run -- {install}"), purge),
        ("an empty transaction", "sxnctl tx run -- true", "true"),
    ] {
        let (busy, flushes) = median(|| sh(script), undo)?;
        println!("| {name} | {busy} | {flushes} |");
    }
    sh(install)?;
    let (busy, flushes) = median(|| sh(install), "true")?;
    println!("| dpkg -i over itself | {busy} | {flushes} |");
    let (busy, flushes) = median(|| sh(&format!("sxnctl tx run -- {install}")), "true")?;
    println!("| the same in a transaction | {busy} | {flushes} |");
    undo_one_file()?;
    in_the_library()?;
    println!("\n| New files | Commit, for each file | Keeper's memory |\n| --: | --: | --: |");
    for count in [1000, 10_000, 100_000] {
        sh(&format!(
            "mkdir /srv/many; sxnctl tx begin many > /dev/null
             sxnctl tx exec many -- sh -c 'cd /srv/many; seq {count} | xargs touch'"
        ))?;
        let mut peak = 0;
        let (busy, _) = cost(|| commit().map(|found| peak = found))?;
        println!("| {count} | {} | {:.1} MiB |", busy / count, peak as f64 / 1024.0);
        sh("rm -r /srv/many")?;
    }
    for_others(&before)
}
