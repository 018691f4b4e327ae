//! What released versions wrote is still read. `released/` keeps a file of each format's version.

use sxn_policy::calls::meta::Meta;
use sxn_policy::calls::model::Calls;
use sxn_profile::learn::Learner;
use sxn_profile::{export, recording};

const RECORDING: &str = include_str!("released/recording-1.jsonl");
const PROFILE: &str = include_str!("released/profile-1.toml");

fn learn(recordings: &[&str]) -> Result<Calls, String> {
    let mut learner = Learner::default();
    for text in recordings {
        recording::read(text.as_bytes(), |line| learner.take(line))
            .map_err(|error| format!("{error:#}"))?;
    }
    Ok(learner
        .finish(&Meta::default(), sxn_profile::learn::Options { has_order: true, is_exact: true })
        .unwrap()
        .calls)
}

fn profile() -> Calls {
    sxn_policy::parse(PROFILE).unwrap().calls.unwrap()
}

#[test]
fn the_recording_gives_the_profile() {
    assert_eq!(learn(&[RECORDING]).unwrap(), profile());
    assert_eq!(
        learn(&[&format!("\u{feff}{}\n", RECORDING.replace('\n', "\r\n"))]).unwrap(),
        profile()
    );
}

#[test]
fn runs_are_merged() {
    let other = RECORDING.replace("\"name\":\"mkdir\"", "\"name\":\"rmdir\"");
    let merged = learn(&[RECORDING, &other]).unwrap().listed();
    assert_eq!(
        (&merged - &profile().listed()).iter().map(|call| call.name).collect::<Vec<_>>(),
        ["rmdir"]
    );
    assert!(merged.is_superset(&profile().listed()));
}

#[test]
fn no_gap_goes_unnoticed() {
    let lines: Vec<_> = RECORDING.lines().collect();
    for (index, line) in lines.iter().enumerate().skip(1) {
        assert!(learn(&[&lines[..index].join("\n")]).unwrap_err().contains("gap"));
        if line.contains("\"type\":\"call\"") {
            let without = [&lines[..index], &lines[index + 1..]].concat().join("\n");
            assert!(learn(&[&without]).unwrap_err().contains("gap"));
        }
    }
    assert!(
        learn(&[&RECORDING.replace("\"lost\":0", "\"lost\":3")]).unwrap_err().contains("3 calls")
    );
    assert!(
        learn(&[&RECORDING.replace("\"version\":1", "\"version\":2")])
            .unwrap_err()
            .contains("version 2")
    );
}

#[test]
fn both_exports_allow_the_same_calls() {
    let unit = export::systemd(&profile());
    let oci = export::oci(&profile());
    let filters = unit.lines().filter_map(|line| line.strip_prefix("SystemCallFilter="));
    let names: Vec<_> = filters.flat_map(|line| line.split(' ')).collect();
    assert!(names.contains(&"mkdir") && names.contains(&"execve") && !names.contains(&"rmdir"));
    assert_eq!(oci["syscalls"][0]["names"], serde_json::json!(names));
    assert_eq!(oci["defaultAction"], "SCMP_ACT_ERRNO");

    let list =
        sxn_policy::parse("scope.users = [1]\ncalls.deny = ['ptrace']").unwrap().calls.unwrap();
    assert!(export::systemd(&list).contains("SystemCallFilter=~ptrace\n"));
    assert_eq!(export::oci(&list)["defaultAction"], "SCMP_ACT_ALLOW");
}
