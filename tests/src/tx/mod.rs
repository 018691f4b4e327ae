//! Transactions.

mod commands;
mod cuts;
mod disks;
mod fidelity;
mod obstacles;
pub mod scramble;

use std::process::Command;

use libtest_mimic::Trial;
use sxn_api::event::{Event, TX};
use sxn_api::methods::ListTransactions;
use sxn_api::tx::Transaction;

use crate::harness::prelude::*;

pub fn trials() -> Vec<Trial> {
    let files = [commands::trials, fidelity::trials, obstacles::trials, cuts::trials];
    files.into_iter().flat_map(|trials| trials()).collect()
}

/// `sxnctl tx WORDS -- sh -ec SCRIPT`.
fn tx_command(words: &str, script: &str) -> Command {
    let mut sxnctl = command("sxnctl");
    sxnctl.arg("tx").args(words.split(' ')).args(["--", "sh", "-ec", script]);
    sxnctl
}

fn tx(words: &str, script: &str) -> sxnd::Run {
    tx_command(words, script).output().unwrap().into()
}

/// Begins the transaction `t`, and runs a script in it.
#[track_caller]
fn prepare(script: &str) {
    sxnctl("tx begin t").exits(0);
    tx("exec t", script).exits(0);
}

fn open() -> Vec<Transaction> {
    sxnd::call(ListTransactions {}).transactions
}

/// The one event about a transaction, once nothing is left of that.
#[track_caller]
fn ending(events: &Events) -> Event {
    eventually("it has ended", || open().is_empty());
    assert_eq!(must("find /run /run/stages/* . -maxdepth 1 -name .sxn-tx"), "");
    let mut found = events.all();
    found.retain(|event| event.kind == TX);
    assert_eq!(found.len(), 1, "{found:#?}");
    found.remove(0)
}
