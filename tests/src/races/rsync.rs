//! rsync 3.5.0's own tests of its link fixes, run against Debian 12's 3.2.7. xtask fetches both.
//! `docs/advisories.md` has to give the results that are found here.

use std::collections::BTreeMap;
use std::env;
use std::sync::OnceLock;

use crate::harness::guest::EXT4;
use crate::harness::prelude::*;
use crate::harness::trial_name;

const PAGE: &str = include_str!("../../../docs/advisories.md");
/// The attacker can lose a race by chance, so a test that is to fail gets this many tries.
const TRIES: usize = 10;
const LOG: &str = "/run/rsync-tests.log";

#[derive(Default)]
struct Outcome {
    has_failed: bool,
    tries: usize,
}

type Results = BTreeMap<String, Outcome>;

static UNPROTECTED: OnceLock<Results> = OnceLock::new();

pub fn trials() -> Vec<Trial> {
    trials![slow_its_tests_give_the_listed_results]
}

/// The page's tests, with whether each passes without sxn and with it.
fn listed() -> BTreeMap<String, [bool; 2]> {
    let mut listed = BTreeMap::new();
    for line in PAGE.lines() {
        if let ["", tests, bare, protected, ..] =
            line.split('|').map(str::trim).collect::<Vec<_>>()[..]
            && ["pass", "fail"].contains(&bare)
        {
            let results = [bare == "pass", protected == "pass"];
            listed.extend(tests.split(", ").map(|name| (name.replace('`', ""), results)));
        }
    }
    listed
}

/// Gives whether each has passed.
fn run_once(names: &[&str]) -> BTreeMap<String, bool> {
    enter(EXT4);
    let tests = env::current_exe().unwrap().with_file_name("rsync-tests");
    let script = format!(
        "cd {}; scratchbase={} python3 -B runtests.py --rsync-bin rsync --race-timeout 10 {} | tee -a {LOG}",
        tests.canonicalize().unwrap().display(),
        full("."),
        names.join(" ")
    );
    let output = String::from_utf8_lossy(&shell(ROOT, &script).stdout).into_owned();
    let result = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [word @ ("PASS" | "FAIL"), name] => Some((name.to_owned(), word == "PASS")),
        _ => None,
    };
    output.lines().filter_map(result).collect()
}

/// Runs each test until it fails, or has had its `tries`. One that skips itself has no outcome.
fn run(tries: &BTreeMap<String, usize>) -> Results {
    let mut results = Results::new();
    for round in 0..TRIES {
        let has_failed = |name: &str| results.get(name).is_some_and(|outcome| outcome.has_failed);
        let due = tries.iter().filter(|(name, tries)| round < **tries && !has_failed(name));
        let names: Vec<_> = due.map(|(name, _)| name.as_str()).collect();
        if names.is_empty() {
            break;
        }
        for (name, has_passed) in run_once(&names) {
            let outcome = results.entry(name).or_default();
            outcome.has_failed = !has_passed;
            outcome.tries += 1;
        }
    }
    results
}

/// Runs before any daemon has.
pub fn play_unprotected(selected: impl Fn(&str) -> bool) {
    if selected(&trial_name(module_path!(), "slow_its_tests_give_the_listed_results")) {
        let tries =
            |(name, [passes, _]): (String, [bool; 2])| (name, if passes { 1 } else { TRIES });
        UNPROTECTED.get_or_init(|| run(&listed().into_iter().map(tries).collect()));
    }
}

fn slow_its_tests_give_the_listed_results() {
    let unprotected = UNPROTECTED.get().unwrap();
    let listed = listed();
    // What is to pass must do so for as many tries as the attacker needed without sxn.
    let tries = |(name, bare): (&String, &Outcome)| {
        let [_, passes] = listed[name];
        (name.clone(), if passes { bare.tries } else { TRIES })
    };
    let protected = run(&unprotected.iter().map(tries).collect());
    let both = |(name, bare): (&String, &Outcome)| {
        Some((name.clone(), [!bare.has_failed, !protected.get(name)?.has_failed]))
    };
    let found: BTreeMap<_, _> = unprotected.iter().filter_map(both).collect();
    assert!(found.values().any(|results| *results == [false, true]));
    assert!(found == listed, "{found:?}\n{}", must(&format!("cat {LOG}")));
}
