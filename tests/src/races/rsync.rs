//! rsync 3.5.0's own tests of its link fixes, run against Debian 12's 3.2.7. xtask fetches both.
//! `docs/advisories.md` has to give the results that are found here.

use std::collections::BTreeMap;
use std::env;
use std::sync::OnceLock;

use crate::harness::guest::EXT4;
use crate::harness::prelude::*;
use crate::harness::trial_name;

const PAGE: &str = include_str!("../../../docs/advisories.md");

/// Whether each test passes.
type Results = BTreeMap<String, bool>;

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

fn run() -> Results {
    enter(EXT4);
    let tests = env::current_exe().unwrap().with_file_name("rsync-tests");
    let names: Vec<_> = listed().into_keys().collect();
    let script = format!(
        "cd {}; scratchbase={} python3 -B runtests.py --rsync-bin rsync --race-timeout 10 {}",
        tests.canonicalize().unwrap().display(),
        full("."),
        names.join(" ")
    );
    let output = String::from_utf8_lossy(&shell(ROOT, &script).stdout).into_owned();
    fs::write("/run/rsync-tests.log", &output).unwrap();
    let result = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [word @ ("PASS" | "FAIL"), name] => Some((name.to_owned(), word == "PASS")),
        _ => None,
    };
    output.lines().filter_map(result).collect()
}

/// Runs before any daemon has.
pub fn play_unprotected(selected: impl Fn(&str) -> bool) {
    if selected(&trial_name(module_path!(), "slow_its_tests_give_the_listed_results")) {
        UNPROTECTED.get_or_init(run);
    }
}

fn slow_its_tests_give_the_listed_results() {
    let protected = run();
    let unprotected = UNPROTECTED.get().unwrap();
    let both =
        |(name, bare): (&String, &bool)| Some((name.clone(), [*bare, *protected.get(name)?]));
    let found: BTreeMap<_, _> = unprotected.iter().filter_map(both).collect();
    assert!(found.values().any(|results| *results == [false, true]));
    assert!(found == listed(), "{found:?}\n{}", must("cat /run/rsync-tests.log"));
}
