//! What a policy with secrets costs the processes that touch none, with few labels and with many.

use std::fs;
use std::time::Instant;

use anyhow::Result;

use crate::machine::{Confinement, added, measure, sh, unload};

const POLICY: &str = "/etc/sxn/policy.d/vault.toml";
const WORKLOADS: [&str; 3] = ["checks", "transfers", "nginx"];

pub fn run() -> Result<()> {
    let without = measure(&WORKLOADS, Confinement::None)?;
    let names: Vec<_> = without.iter().map(|(name, _)| name.as_str()).collect();
    println!("\n| Labels | Loading, for each | {} |", names.join(" | "));
    println!("| --: | --: |{}", " --: |".repeat(names.len()));
    let costs: Vec<_> = without.iter().map(|(_, cost)| format!("{cost:.0}")).collect();
    println!("| no policy | | {} |", costs.join(" | "));

    fs::create_dir("/srv/vault")?;
    let load = |directory: &str| {
        fs::write(POLICY, format!("[secrets]\npaths = ['/srv/vault/{directory}']"))?;
        sh("sxnctl policy reload > /dev/null")
    };
    for count in [1000, 10_000, 100_000] {
        // This attaches the programs, so that their verification is not counted as loading.
        load("none")?;
        fs::create_dir(format!("/srv/vault/{count}"))?;
        (0..count).try_for_each(|name| fs::write(format!("/srv/vault/{count}/{name}"), ""))?;
        let start = Instant::now();
        load(&count.to_string())?;
        let loading = start.elapsed().as_nanos() / count;
        let last = format!("/srv/vault/{count}/{}", count - 1);
        sh(&format!(
            "case $(sxnctl secret why {last}) in *'secret of policy vault'*) ;; *) false; esac"
        ))?;
        let more: Vec<_> = (measure(&WORKLOADS, Confinement::None)?.iter().zip(&without))
            .map(|((_, cost), (_, base))| added(*base, *cost))
            .collect();
        println!("| {count} | {loading} | {} |", more.join(" | "));
    }
    unload(POLICY, "/srv/vault")
}
