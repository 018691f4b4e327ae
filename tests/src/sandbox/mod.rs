//! The sandbox, run by an ordinary user with no daemon. Each test starts in that user's `home`.

mod commands;
mod escapes;
mod files;
mod lifetime;
mod network;
mod next_run;
mod programs;
mod races;
mod terminal;

use std::process::Command;

use crate::harness::guest;
use crate::harness::prelude::*;
use crate::harness::sxnd::Run;

/// What most programs need.
const SYSTEM: &str = "--exec /usr --read /etc";

pub fn trials() -> Vec<Trial> {
    let files = [
        files::trials,
        next_run::trials,
        escapes::trials,
        network::trials,
        races::trials,
        lifetime::trials,
        terminal::trials,
        programs::trials,
        commands::trials,
    ];
    files.into_iter().flat_map(|trials| trials()).collect()
}

fn start() {
    enter(guest::EXT4);
    std::env::set_current_dir("home").unwrap();
}

fn as_user(program: &str) -> Command {
    let mut command = command_as(MALLORY, program);
    command.env("HOME", full("."));
    command
}

/// `sxnctl sandbox`, with words that hold no space and then any others.
fn sandbox(words: &str, rest: &[&str]) -> Command {
    let mut command = as_user("sxnctl");
    command.arg("sandbox").args(words.split_whitespace()).args(rest);
    command
}

fn finish(command: &mut Command) -> Run {
    command.output().unwrap().into()
}

/// Runs a script with no sandbox.
fn outside(script: &str) -> String {
    finish(as_user("sh").args(["-ec", script])).exits(0).out
}

/// A script that prints the name of each step that succeeds.
fn steps(steps: &[(&str, &str)]) -> String {
    steps
        .iter()
        .map(|(name, step)| format!("if ({step}) >/dev/null 2>&1; then printf '{name} '; fi\n"))
        .collect()
}

#[derive(Clone, Copy, PartialEq)]
struct Engine(&'static str);

impl Engine {
    const DELEGATE: Self = Self("delegate");

    fn command(self, flags: &str, command: &[&str]) -> Command {
        sandbox(&format!("run --engine {} {SYSTEM} {flags} --", self.0), command)
    }

    fn sh(self, flags: &str, script: &str) -> Run {
        finish(&mut self.command(flags, &["sh", "-ec", script]))
    }

    /// The output of a script that has to succeed.
    #[track_caller]
    fn must(self, flags: &str, script: &str) -> String {
        self.sh(flags, script).exits(0).out
    }
}

/// For a test that chooses its engines itself.
fn once(test: fn()) {
    start();
    test();
}
