//! `sxnctl run`, by an ordinary user with no daemon. Each test starts in `project` in that user's
//! home.

mod asking;
mod hosts;
mod limits;
mod project;
mod spellings;
mod thieves;
mod tokens;
mod web;
pub mod workstation;

use std::process::Command;

use serde_json::Value;

use crate::harness::guest;
use crate::harness::prelude::*;
use crate::harness::sxnd::Run;

/// Every secret has this in it.
const MARK: &str = "MARKED";

pub fn trials() -> Vec<Trial> {
    let files = [
        project::trials,
        spellings::trials,
        thieves::trials,
        hosts::trials,
        tokens::trials,
        asking::trials,
        limits::trials,
    ];
    files.into_iter().flat_map(|trials| trials()).collect()
}

fn start() {
    enter(guest::EXT4);
    directory("home/project", MALLORY, 0o755);
    file("home/.gitconfig", "[user]\nname = Mallory\nemail = mallory@a.test\n", MALLORY, 0o644);
    std::env::set_current_dir("home/project").unwrap();
}

/// For a test that needs no particular engine.
fn once(test: fn()) {
    start();
    test();
}

fn home() -> String {
    let here = full(".");
    here[..here.find("/home/").unwrap() + "/home".len()].to_owned()
}

fn as_user(program: &str) -> Command {
    let mut command = command_as(MALLORY, program);
    command.env("HOME", home());
    command
}

/// Runs a script of the user's. `$0` is `argument`.
fn typed(script: &str, argument: &str) -> Run {
    as_user("sh").args(["-ec", script, argument]).output().unwrap().into()
}

/// The output of a script that has to succeed, with no sandbox.
#[track_caller]
fn outside(script: &str) -> String {
    typed(script, "sh").exits(0).out
}

fn report() -> Value {
    serde_json::from_slice(&fs::read("../report.json").unwrap()).unwrap()
}

#[derive(Clone, Copy, PartialEq)]
struct Engine(&'static str);

impl Engine {
    const VIEW: Self = Self("view");

    /// The start of a command line.
    fn run(self) -> String {
        format!("sxnctl run --engine {} --report {}/report.json", self.0, home())
    }

    /// `flags` may start with variables for `sxnctl`, before a `--`.
    fn sh(self, flags: &str, script: &str) -> Run {
        let (variables, flags) = flags.split_once(" -- ").unwrap_or(("", flags));
        typed(&format!("exec env {variables} {} {flags} -- sh -ec \"$0\"", self.run()), script)
    }

    #[track_caller]
    fn must(self, flags: &str, script: &str) -> String {
        self.sh(flags, script).exits(0).out
    }
}
