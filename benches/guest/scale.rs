//! Cost and memory with ten times the processes, policies and events.

use std::fs::{self, File};
use std::process::{Child, Command};

use anyhow::{Result, ensure};

use crate::machine::{Confinement, measure, memory, sh};
use crate::workloads::foreign_link;

fn row(name: &str, daemon: &Child) -> Result<()> {
    let costs: Vec<_> = measure(&["denial"], Confinement::None)?
        .iter()
        .map(|(_, cost)| format!("{cost:.0}"))
        .collect();
    println!("| {name} | {} | {} |", costs.join(" | "), memory(daemon)?);
    Ok(())
}

pub fn run(daemon: &Child) -> Result<()> {
    println!("\n| With | open+close | A denial | Memory |\n| --- | --: | --: | --- |");
    let mut sleepers = Vec::new();
    for count in [100, 1000] {
        while sleepers.len() < count {
            sleepers.push(Command::new("/bin/sleep").arg("infinity").spawn()?);
        }
        row(&format!("{count} processes"), daemon)?;
    }
    sleepers
        .iter_mut()
        .try_for_each(|sleeper| sleeper.kill().and_then(|()| sleeper.wait().map(drop)))?;

    for count in [25, 250] {
        for number in 0..count {
            let text = format!(
                "[scope]\nunits = ['app{number}.service']\n[races]\n[[except]]\nunder = ['/srv/{number}']"
            );
            fs::write(format!("/etc/sxn/policy.d/{number}.toml"), text)?;
        }
        sh("sxnctl policy reload > /dev/null")?;
        row(&format!("{count} policies"), daemon)?;
    }
    sh("rm /etc/sxn/policy.d/*; sxnctl policy reload > /dev/null")?;

    let mut done = 0;
    for count in [10_000, 100_000] {
        foreign_link("/srv/bench")?;
        for name in std::mem::replace(&mut done, count)..count {
            ensure!(File::create(format!("/tmp/link/{name}")).is_err());
        }
        sh("sxnctl status > /dev/null")?;
        row(&format!("{count} different denials"), daemon)?;
    }
    Ok(())
}
