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

/// The full names of those that run, of the types that can be started.
pub fn running() -> Result<BTreeSet<String>> {
    let types = "--type=automount,mount,path,service,socket,swap,target,timer";
    Ok(list(&[types, "--state=active,activating,reloading"])?.into_iter().collect())
}

/// The full names of `units`, and of all that a stop of those takes along.
pub fn stopped_with(units: &[&str]) -> Result<BTreeSet<String>> {
    let properties = "--property=Id,BoundBy,ConsistsOf,PropagatesStopTo,RequiredBy,RequisiteOf";
    let mut all = BTreeSet::new();
    let mut unasked: Vec<_> = units.iter().map(|unit| (*unit).to_owned()).collect();
    while !unasked.is_empty() {
        let mut words = vec!["show", "--value", properties, "--"];
        words.extend(unasked.iter().map(String::as_str));
        let output = ask(&words)?;
        ensure!(output.status.success(), unanswered(&output));
        let text = String::from_utf8_lossy(&output.stdout);
        // In a list, a name with a backslash is quoted as for a shell.
        let names = text.split_whitespace().map(|name| name.trim_matches('"').replace(r"\\", r"\"));
        unasked = names.filter(|name| all.insert(name.clone())).collect();
    }
    Ok(all)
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
