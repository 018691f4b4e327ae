//! Asks systemd how its units are.

use std::collections::BTreeSet;
use std::process::Output;

use anyhow::{Context, Result, anyhow, ensure};

use super::actions::{Call, first_line};
use super::unit_names::is_pattern;

fn unanswered(output: &Output) -> anyhow::Error {
    anyhow!("systemd does not say how its units are: {}", first_line(&output.stderr))
}

fn ask(words: &[&str]) -> Result<Output> {
    Call::of(words).run().context("cannot run systemctl")
}

/// One that is still starting counts too.
pub fn is_active(unit: &str) -> Result<bool> {
    let output = ask(&["is-active", "--", unit])?;
    // It fails for an inactive unit too, but then prints the state.
    ensure!(!output.stdout.is_empty(), unanswered(&output));
    Ok(output.status.success() || output.stdout == b"activating\n")
}

/// `arguments` are options and patterns.
fn list(arguments: &[&str]) -> Result<Vec<String>> {
    let output = ask(&[&["list-units", "--plain", "--no-legend", "--full"], arguments].concat())?;
    ensure!(output.status.success(), unanswered(&output));
    let text = String::from_utf8_lossy(&output.stdout);
    let names = text.lines().filter_map(|line| line.split_whitespace().next());
    Ok(names.map(str::to_owned).collect())
}

/// The units that a name or a pattern stands for now.
pub fn expand(unit: &str) -> Result<Vec<String>> {
    if is_pattern(unit) { list(&["--", unit]) } else { Ok(vec![unit.to_owned()]) }
}

/// The full names of those in one of the `states`, of the types that can be started.
fn in_states(states: &str) -> Result<BTreeSet<String>> {
    let types = "--type=automount,mount,path,service,socket,swap,target,timer";
    Ok(list(&[types, "--state", states])?.into_iter().collect())
}

pub fn running() -> Result<BTreeSet<String>> {
    in_states("active,activating,reloading")
}

/// Those that run, and have finished starting.
pub fn started() -> Result<BTreeSet<String>> {
    in_states("active,reloading")
}

/// The units that the `properties` of `units` name.
fn named_by(properties: &str, units: &[impl AsRef<str>]) -> Result<Vec<String>> {
    if units.is_empty() {
        return Ok(Vec::new());
    }
    let mut words = vec!["show", "--value", "--property", properties, "--"];
    words.extend(units.iter().map(AsRef::as_ref));
    let output = ask(&words)?;
    ensure!(output.status.success(), unanswered(&output));
    let text = String::from_utf8_lossy(&output.stdout);
    // In a list, a name with a backslash is quoted as for a shell.
    Ok(text.split_whitespace().map(|name| name.trim_matches('"').replace(r"\\", r"\")).collect())
}

pub fn full_names(units: &[impl AsRef<str>]) -> Result<Vec<String>> {
    named_by("Id", units)
}

pub fn triggered_by(units: &[impl AsRef<str>]) -> Result<Vec<String>> {
    named_by("Triggers", units)
}

pub fn wanting(unit: &str) -> Result<Vec<String>> {
    named_by("UpheldBy,WantedBy", &[unit])
}

/// All that `properties` lead to from `units` through those that `counts`, the nearest first.
fn follow(
    properties: &str,
    units: &[impl AsRef<str>],
    counts: impl Fn(&String) -> bool,
) -> Result<Vec<String>> {
    let mut all = Vec::new();
    let mut next = named_by(properties, units)?;
    while !next.is_empty() {
        let asked = all.len();
        for unit in next {
            if counts(&unit) && !all.contains(&unit) {
                all.push(unit);
            }
        }
        next = named_by(properties, &all[asked..])?;
    }
    Ok(all)
}

/// Those of the `running` that a stop of `units` takes along.
pub fn stopped_with(units: &[impl AsRef<str>], running: &BTreeSet<String>) -> Result<Vec<String>> {
    let properties = "BoundBy,ConsistsOf,PropagatesStopTo,RequiredBy,RequisiteOf";
    // A stop passes through stopped units too.
    let mut all = follow(properties, units, |_| true)?;
    all.retain(|unit| running.contains(unit));
    Ok(all)
}

/// Those of the `new` that a start of `units` pulls in.
pub fn started_with(units: &[impl AsRef<str>], new: &BTreeSet<String>) -> Result<Vec<String>> {
    follow("BindsTo,Requires,Upholds,Wants", units, |unit| new.contains(unit))
}

/// Those whose stop or start can stop `unit`. Since systemd unloads a stopped unit, they may no
/// longer name it themselves.
pub fn stoppers(unit: &str) -> Result<Vec<String>> {
    // The last two are for `StopWhenUnneeded=`.
    let properties = "BindsTo,ConflictedBy,Conflicts,PartOf,Requires,Requisite,StopPropagatedFrom,\
                      RequiredBy,WantedBy";
    named_by(properties, &[unit])
}

/// Those of `units` that have failed, by their full names.
pub fn failed(units: &[&str]) -> Result<Vec<String>> {
    if units.is_empty() {
        return Ok(Vec::new());
    }
    // Unlike an order, a listing does not add this to a name.
    let services: Vec<_> = units.iter().map(|unit| format!("{unit}.service")).collect();
    let mut arguments = vec!["--state=failed", "--"];
    arguments.extend(units);
    arguments.extend(services.iter().map(String::as_str));
    list(&arguments)
}
