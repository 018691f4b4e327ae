//! Twins. The policy is that of the other tests of secrets, without `twin = false`.

mod cpus;
mod edges;
mod effects;
mod failures;
mod fallbacks;
mod honest;
mod remedies;
mod shadows;

use std::io::Write;
use std::net::TcpStream;

use super::leaks::{
    audit_mode_reports_every_route, no_route_leaks, none_leaks_while_the_daemon_is_dead,
};
use super::*;

const SETTINGS: &str = "USER=marker\nPASSWORD=hunter2\n";
const SCRUBBED: &str = "USER=xxxxxx\nPASSWORD=xxxxxxx\n";
const REPORT: &[u8] = b"report\n";

pub fn trials() -> Vec<Trial> {
    let leaks = trials![with_twins: no_route_leaks,
        none_leaks_while_the_daemon_is_dead,
        audit_mode_reports_every_route
    ];
    let files = [
        honest::trials,
        remedies::trials,
        effects::trials,
        edges::trials,
        cpus::trials,
        fallbacks::trials,
        shadows::trials,
        failures::trials,
    ];
    leaks.into_iter().chain(files.into_iter().flat_map(|trials| trials())).collect()
}

fn settings() {
    file("vault/app.env", SETTINGS, ROOT, 0o644);
}

/// Reads a secret and keeps it, so that the pair does not retire.
fn learn(path: &str) -> io::Result<&'static [u8]> {
    Ok(std::hint::black_box(fs::read(path)?.leak()))
}

fn send(bytes: &[u8]) -> io::Result<()> {
    TcpStream::connect((FAR, PORT))?.write_all(bytes)
}

/// What the far machine gets from a new process.
fn gets(user: u32, work: impl FnOnce() -> io::Result<()>) -> Vec<u8> {
    let receiver = Receiver::new();
    receiver.collect(spawn(user, work))
}

fn paired() -> Vec<u32> {
    let twins = sxnd::status().twins.into_iter();
    twins.filter(|twin| twin.state == "paired").map(|twin| twin.pid).collect()
}

/// Why no twin has let each leak pass.
fn obstacles(events: &Events) -> Vec<String> {
    about_secrets(events).into_iter().filter_map(|event| event.twin).collect()
}

/// The pid, state and name of each process.
fn processes() -> Vec<(u32, char, String)> {
    let describe = |entry: fs::DirEntry| {
        let line = fs::read_to_string(entry.path().join("stat")).ok()?;
        let (name, rest) = line.split_once(" (")?.1.rsplit_once(") ")?;
        Some((entry.file_name().to_str()?.parse().ok()?, rest.chars().next()?, name.into()))
    };
    fs::read_dir("/proc").unwrap().flatten().filter_map(describe).collect()
}

fn twin_pids() -> Vec<u32> {
    let is_twin = |(_, state, name): &(u32, char, String)| name == "sxn-twin" && *state != 'Z';
    processes().into_iter().filter(is_twin).map(|(pid, ..)| pid).collect()
}

fn living_twins() -> usize {
    twin_pids().len()
}
