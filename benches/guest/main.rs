//! `guest-bench UNIT PART…`: runs each workload bare, under an AppArmor profile and under sxn, in
//! one boot. `cargo xtask bench` runs it in a guest whose clock counts instructions.

mod busy;
mod machine;
mod nginx;
mod profiles;
mod run;
mod sandbox;
mod scale;
mod secrets;
mod together;
mod transactions;
mod twins;
mod workloads;

use std::env;

use anyhow::{Context, Result};

use crate::machine::{Confinement, added, measure};

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let (unit, parts) = arguments.split_first().expect("a unit, or `measure`");
    if unit == "measure" {
        return workloads::run(parts);
    }
    if let ("opener", [calls]) = (unit.as_str(), parts) {
        return sandbox::opener(calls.parse()?);
    }
    if let [part, peers @ ..] = parts
        && part == "run"
    {
        machine::prepare(peers)?;
        return run::run();
    }
    machine::prepare(&[])?;
    let (compared, own): (Vec<_>, Vec<_>) =
        parts.iter().map(String::as_str).partition(|part| ["calls", "programs"].contains(part));
    // It needs no daemon, so it comes before one is started.
    if own.contains(&"sandbox") {
        sandbox::run()?;
    }
    let bare = measure(&compared, Confinement::None)?;
    let apparmor = measure(&compared, Confinement::AppArmor)?;
    let mut started = None;
    let (start, _) = busy::cost(|| machine::start_sxnd().map(|new| started = Some(new)))?;
    let daemon = started.context("sxnd has not started")?;
    let idle = machine::memory(&daemon)?;
    let sxn = measure(&compared, Confinement::None)?;

    let kernel = nix::sys::utsname::uname()?;
    println!("Linux {}, in {unit}\n", kernel.release().display());
    println!("| | Bare | sxn | AppArmor |\n| --- | --: | --: | --: |");
    for (((name, bare), (_, apparmor)), (_, sxn)) in bare.iter().zip(&apparmor).zip(&sxn) {
        println!("| {name} | {bare:.0} | {} | {} |", added(*bare, *sxn), added(*bare, *apparmor));
    }
    println!("\nThe daemon's start: {start}");
    println!("Idle memory: {idle}\nAfterwards: {}", machine::memory(&daemon)?);
    if own.contains(&"transactions") {
        transactions::run()?;
    }
    if own.contains(&"secrets") {
        secrets::run()?;
    }
    if own.contains(&"twins") {
        twins::run()?;
    }
    if own.contains(&"profiles") {
        profiles::run()?;
    }
    if own.contains(&"together") {
        together::run()?;
    }
    if own.contains(&"scale") {
        scale::run(&daemon)?;
    }
    Ok(())
}
