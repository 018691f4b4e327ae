//! Secrets. Every stage's `vault` and `home/.ssh/id_*` are named by one policy, which stays loaded.
//!
//! The suite itself must stay clean, so it reads no secret, and nothing that a tainted process has
//! written.

mod faults;
mod guards;
mod labels;
mod leaks;
mod owners;
mod responses;
mod routes;
mod scan;
mod snapshots;
mod spread;
pub mod twins;

use std::process::Stdio;

use sxn_api::event::{Event, SECRETS};
use sxn_api::methods::{ClearSecret, ExplainSecret, ListPolicies, Mode, RemovePolicy, Source};
use sxn_api::secrets::Why;

use crate::harness::far::{FAR, PORT, Receiver};
use crate::harness::prelude::*;

pub const PATHS: &str =
    "paths = ['/run/stages/*/*/vault', '/run/stages/*/*/home/.ssh/id_*']\nexclude = ['**/*.pub']";

pub fn trials() -> Vec<Trial> {
    let files = [
        leaks::trials,
        labels::trials,
        snapshots::trials,
        spread::trials,
        responses::trials,
        guards::trials,
        owners::trials,
        scan::trials,
        faults::trials,
    ];
    files.into_iter().flat_map(|trials| trials()).collect()
}

fn with_secrets(test: fn()) {
    keep("");
    staying_clean(test);
}

fn with_twins(test: fn()) {
    keep_with_twins("");
    staying_clean(test);
}

/// On a new stage.
pub fn staying_clean(test: fn()) {
    enter(crate::harness::guest::EXT4);
    test();
    assert!(!is_tainted(std::process::id()), "the suite has been tainted");
}

/// Loads the policy, with more keys, and no other. Taint alone decides.
fn keep(more: &str) {
    keep_with_twins(&format!("twin = false\n{more}"));
}

pub fn keep_with_twins(more: &str) {
    if !sxnd::is_running() {
        sxnd::start();
    }
    sxnd::call(ClearSecret { path: None, pid: Some(std::process::id()) });
    sxnd::set_mode(Mode::Enforce);
    sxnd::load("keep", &format!("[secrets]\n{PATHS}\n{more}"));
    let others = sxnd::call(ListPolicies {})
        .policies
        .into_iter()
        .filter(|one| one.source == Source::File && one.name != "keep");
    others.for_each(|one| _ = sxnd::call(RemovePolicy { name: one.name }));
}

/// Starts a script whose output goes nowhere.
fn start_as(user: u32, script: &str) -> Process {
    let child = command_as(user, "sh")
        .args(["-ec", script])
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn();
    Process(nix::unistd::Pid::from_raw(child.unwrap().id() as i32))
}

pub fn can(user: u32, script: &str) -> bool {
    start_as(user, script).succeeds()
}

/// What the far machine gets from a script, in which `SEND` sends its input there.
pub fn arrives(user: u32, script: &str) -> Vec<u8> {
    let receiver = Receiver::new();
    receiver.collect(start_as(user, &script.replace("SEND", &format!("nc -N {FAR} {PORT}"))))
}

pub fn leaks(path: &str) -> bool {
    !arrives(ROOT, &format!("SEND < {path}")).is_empty()
}

pub fn why(path: &str) -> Why {
    sxnd::call(ExplainSecret { path: Some(full(path)), pid: None })
}

pub fn is_labelled(path: &str) -> bool {
    why(path) != Why::default()
}

pub fn is_tainted(pid: u32) -> bool {
    sxnd::call(ExplainSecret { path: None, pid: Some(pid) }) != Why::default()
}

pub fn about_secrets(events: &Events) -> Vec<Event> {
    events.all().into_iter().filter(|event| event.kind == SECRETS).collect()
}
