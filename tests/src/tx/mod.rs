//! Transactions.

mod choice;
mod commands;
mod conflicts;
mod conformance;
pub mod cuts;
mod disks;
mod effects;
mod fence;
mod fidelity;
mod library;
mod mirages;
mod obstacles;
mod packages;
mod rivals;
mod salvage;
pub mod scramble;
mod stalls;
mod undo;
mod users;
mod waiting;

use std::io::Write;
use std::process::{Child, Command, Stdio};

use libtest_mimic::Trial;
use nix::unistd::Pid;
use sxn_api::event::{Event, TX};
use sxn_api::methods::ListTransactions;
use sxn_api::tx::Transaction;

use crate::harness::prelude::*;
use crate::harness::tracer::Tracer;

pub fn trials() -> Vec<Trial> {
    let files = [
        commands::trials,
        fidelity::trials,
        conformance::trials,
        obstacles::trials,
        conflicts::trials,
        choice::trials,
        mirages::trials,
        stalls::trials,
        undo::trials,
        packages::trials,
        rivals::trials,
        waiting::trials,
        effects::trials,
        library::trials,
        users::trials,
        fence::trials,
        cuts::trials,
        salvage::trials,
    ];
    files.into_iter().flat_map(|trials| trials()).collect()
}

/// `sxnctl tx WORDS -- sh -ec SCRIPT`.
fn tx_command(words: &str, script: &str) -> Command {
    tx_command_as(ROOT, words, script)
}

fn tx_command_as(user: u32, words: &str, script: &str) -> Command {
    let mut sxnctl = command_as(user, "sxnctl");
    sxnctl.arg("tx").args(words.split(' ')).args(["--", "sh", "-ec", script]);
    sxnctl
}

fn tx(words: &str, script: &str) -> sxnd::Run {
    tx_command(words, script).output().unwrap().into()
}

/// Begins the transaction `t`, and runs a script in it.
#[track_caller]
fn begin_with(script: &str) {
    sxnctl("tx begin t").exits(0);
    tx("exec t", script).exits(0);
}

fn open() -> Vec<Transaction> {
    sxnd::call(ListTransactions {}).transactions
}

/// Whether an open transaction's files are at any of these roots.
pub fn has_store(roots: &str) -> bool {
    !must(&format!(
        "find {roots} -maxdepth 2 -path /proc -prune -o -path '*/.sxn-tx/*' ! -name 'undo-*' -print"
    ))
    .is_empty()
}

/// The one event about a transaction, once nothing is left of that.
#[track_caller]
fn ending(events: &Events) -> Event {
    eventually("it has ended", || open().is_empty());
    assert!(!has_store("/run /run/stages/* ."));
    let mut found = events.all();
    found.retain(|event| event.kind == TX);
    assert_eq!(found.len(), 1, "{found:#?}");
    found.remove(0)
}

/// Returns once the script has made its changes. It then waits for a line.
fn start(words: &str, script: &str) -> Child {
    let mut sxnctl = tx_command(words, &format!("{script}; echo; read _"));
    let mut child = sxnctl.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    io::Read::read_exact(child.stdout.as_mut().unwrap(), &mut [0]).unwrap();
    child
}

fn finish(mut child: Child) -> Option<i32> {
    _ = child.stdin.as_ref().unwrap().write_all(b"\n");
    child.wait().unwrap().code()
}

fn in_background(script: &str) -> Child {
    command("sh")
        .args(["-ec", script])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap()
}

/// Returns once a process keeps restarting its call: it is still there, and has had CPU time for
/// that.
#[track_caller]
fn assert_waits(child: &mut Child) {
    let stat = format!("/proc/{}/stat", child.id());
    eventually("it has spun", || {
        assert!(child.try_wait().unwrap().is_none(), "it did not wait");
        fs::read_to_string(&stat).unwrap().split(' ').nth(14).unwrap().parse::<u64>().unwrap() > 40
    });
}

/// Has the one named transaction commit, and stops its keeper once `is_there`. Also gives the
/// client.
fn commit_until(user: u32, is_there: impl Fn(&str) -> bool) -> (Tracer, Child) {
    let Transaction { id, keeper_pid, .. } =
        open().into_iter().find(|one| one.name.is_some()).unwrap();
    let keeper = Tracer::attach(Pid::from_raw(keeper_pid as i32));
    let mut client = command_as(user, "sxnctl");
    let client = client
        .args(["tx", "commit", &id])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    keeper.run_until(|| is_there(&id));
    (keeper, client)
}

fn has_journal(id: &str) -> bool {
    exists(&format!("/var/lib/sxn/tx/{id}/journal"))
}
