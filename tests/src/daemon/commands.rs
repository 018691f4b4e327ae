//! From an event to an exception, and the global mode.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use nix::sys::signal::Signal;

use crate::harness::prelude::*;

pub fn trials() -> Vec<Trial> {
    trials![
        status_shows_what_is_enforced,
        tail_follows,
        tail_filters,
        allow_lifts_one_refusal_and_no_other,
        report_is_a_policy_that_allows_what_was_hit,
        mode_override_ends_without_the_daemon,
        mode_works_without_the_daemon,
    ]
}

fn status_shows_what_is_enforced() {
    let status = sxnctl("status --json").exits(0).json().remove(0);
    assert_eq!(
        (&status["mode"], &status["protections"][0]["proven"]),
        (&"enforce".into(), &true.into())
    );
    sxnctl("status").says("a test attack was just refused").says("default (enforce)");
    sxnctl("policy list").says("built-in").says("deny tempfile, symlink, swap; audit squat, plant");
    sxnctl("policy show default").says("[races]");
    sxnctl("policy show other").exits(1).says("there is no policy other");
    sxnctl("explain 0000-0").exits(1).says("there is no event");
    sxnctl("mode sometimes").exits(2);
}

fn tail_follows() {
    assert!(!simple_attack());
    let mut tail = command("sxnctl")
        .args(["tail", "-n", "1"])
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    let mut lines = BufReader::new(tail.stdout.take().unwrap()).lines();
    assert!(lines.next().unwrap().unwrap().contains("home/bait"));
    plant("etc/secret", "home/later");
    assert!(!sh(ROOT, "cat home/later"));
    assert!(lines.next().unwrap().unwrap().contains("cat (root) followed"));
    sxnd::stop(Signal::SIGTERM);
    assert_eq!(tail.wait().unwrap().code(), Some(3));
}

fn tail_filters() {
    assert!(!simple_attack());
    let between = must("date -u +%FT%T.%NZ");
    squat("tmp/taken");
    assert!(act(PEER, || fs::write("tmp/taken", "")));
    let rules = |filter: &str| -> Vec<_> {
        let events = sxnctl(&format!("tail --json --no-follow --path {}* {filter}", full("")))
            .exits(0)
            .json();
        events.iter().map(|event| event["rule"].as_str().unwrap().to_owned()).collect()
    };
    assert_eq!(rules("--user mallory"), ["symlink", "squat"]);
    for filter in [
        "--rule squat",
        "--action audited",
        "--user peer",
        "-n 1",
        &format!("--since {}", between.trim()),
    ] {
        assert_eq!(rules(filter), ["squat"], "{filter}");
    }
    assert_eq!(rules(&format!("--until {}", between.trim())), ["symlink"]);
    assert!(rules("--kind daemon").is_empty() && rules("--unit *.service").is_empty());
}

fn allow_lifts_one_refusal_and_no_other() {
    let events = Events::from_now();
    assert!(!simple_attack());
    let id = events.only().id;
    sxnctl(&format!("explain {id}")).exits(0).says("mallory (uid 60001)").says("[[except]]");
    sxnctl(&format!("allow {id}")).exits(0);
    assert!(simple_attack() && exists(&format!("{}/allow-{id}.toml", sxnd::POLICIES)));

    assert!(!sh(ROOT, "echo harm > home/bait"), "another program");
    plant("etc/config", "home/other");
    assert!(!act(ROOT, || fs::write("home/other", "harm")), "another link");
    plant("etc/secret", "home/bait");
    assert!(!act(ROOT, || fs::write("home/bait", "harm")), "another target");

    plant("etc/config", "home/bait");
    sxnctl(&format!("policy remove allow-{id}")).exits(0);
    assert!(!simple_attack());
    sxnctl(&format!("allow {id} --for 1h")).exits(0);
    assert!(simple_attack() && fs::read_dir(sxnd::POLICIES).unwrap().count() == 0);
}

fn report_is_a_policy_that_allows_what_was_hit() {
    let since = must("date -u +%FT%T.%NZ");
    (0..6).for_each(|number| plant("etc/secret", &format!("home/{number}")));
    let job = || sh(ROOT, "cat home/[0-5]");
    assert!(!job() && !simple_attack());
    let report =
        sxnctl(&format!("report --json --since {}", since.trim())).exits(0).json().remove(0);
    let counts: Vec<_> =
        report["groups"].as_array().unwrap().iter().map(|group| group["count"].clone()).collect();
    assert_eq!(counts, [6, 1]);

    fs::write("found.toml", sxnctl(&format!("report --since {}", since.trim())).exits(0).out)
        .unwrap();
    sxnctl("policy load found.toml").exits(0);
    assert!(job() && simple_attack());
    plant("vault/key", "home/0");
    assert!(!job());
}

fn mode_override_ends_without_the_daemon() {
    let events = Events::from_now();
    sxnctl("mode audit --for 1h").exits(0);
    sxnctl("status").exits(0).says("override  audit mode, until 2");
    assert!(simple_attack());
    sxnctl("mode audit --for 2s").exits(0);
    sxnd::signal(Signal::SIGSTOP);
    eventually("the override ends", || !simple_attack());
    sxnd::signal(Signal::SIGCONT);
    assert_eq!(sxnctl("mode").out, "enforce\n");
    let announced = events.of_rule("mode");
    assert!(
        announced[0].message.contains("audit mode for ")
            && announced.last().unwrap().message.contains("enforce")
    );
}

fn mode_works_without_the_daemon() {
    let events = Events::from_now();
    sxnd::stop(Signal::SIGKILL);
    sxnctl("tail --no-follow").exits(3);
    sxnctl("mode audit").exits(0);
    assert!(simple_attack());
    sxnd::start();
    assert_eq!(sxnctl("mode").out, "audit\n");
    assert_eq!(events.of_rule("mode").len(), 1);
    sxnctl("mode enforce").exits(0);
    assert!(!simple_attack() && sxnd::status().overrides.is_empty());
}
