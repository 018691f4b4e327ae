//! What all protections at once cost a process that none of them is about.

use std::fs;

use anyhow::Result;

use crate::machine::{Confinement, added, measure, sh, unload};
use crate::profiles::hold;

const WORKLOADS: [&str; 4] = ["checks", "transfers", "files", "programs"];

pub fn run() -> Result<()> {
    let costs = || measure(&WORKLOADS, Confinement::None);
    let races = costs()?;
    fs::create_dir("/srv/vault")?;
    (0..1000).try_for_each(|name| fs::write(format!("/srv/vault/{name}"), ""))?;
    fs::write("/etc/sxn/policy.d/vault.toml", "secrets.paths = ['/srv/vault']")?;
    hold("/bin/gzip")?;
    let policies = costs()?;
    // Attaching renames a directory, and for a moment after that every open is matched against the
    // secrets' patterns.
    sh("sxnctl tx begin open > /dev/null; sleep 1")?;
    let all = costs()?;
    sh("sxnctl tx abort open > /dev/null")?;

    println!("\n| | Race rules only | With a profile and secrets | And an open transaction |");
    println!("| --- | --: | --: | --: |");
    for (((name, races), (_, policies)), (_, all)) in races.iter().zip(&policies).zip(&all) {
        println!(
            "| {name} | {races:.0} | {} | {} |",
            added(*races, *policies),
            added(*races, *all)
        );
    }
    unload("/etc/sxn/policy.d/*", "/srv/vault")
}
