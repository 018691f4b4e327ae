//! `explain`, `learn`, the list of refusals, events, and the choice of an engine.

use std::net::TcpListener;

use nix::sys::signal::Signal;
use sxn_api::event::SANDBOX;

use super::*;

pub fn trials() -> Vec<Trial> {
    trials![once:
        explain_names_each_mechanism,
        without_user_namespaces_it_delegates,
        a_learned_policy_allows_the_run_and_little_else,
        learning_gives_no_home_away,
        the_suggested_rules_mend_a_failed_run,
        a_limit_is_named_and_not_argued_with,
        refusals_are_events,
    ]
}

fn explained(flags: &str) -> serde_json::Value {
    finish(&mut sandbox(&format!("explain --json {SYSTEM} {flags}"), &[])).exits(0).json().remove(0)
}

fn explain_names_each_mechanism() {
    let view = explained("--write . --connect https://packages.test");
    let mechanism = |key: &str| {
        view["rules"].as_array().unwrap().iter().find(|rule| rule["key"] == key).unwrap()["mechanism"].to_string()
    };
    assert_eq!(view["engine"], "view");
    assert!(
        mechanism("write").contains("writable mount") && mechanism("connect").contains("DNS"),
        "{view}"
    );
    finish(&mut sandbox("explain --write *.log", &[]))
        .exits(0)
        .says("Engine: delegate")
        .says("*.log has a wildcard")
        .says("O_PATH");
    finish(&mut sandbox("explain --write /proc/sys", &[])).exits(2).says("can only read /proc");
    finish(&mut sandbox("explain --user nobody-at-all", &[])).exits(2).says("no such user");
}

fn without_user_namespaces_it_delegates() {
    outside("echo data | tee given other");
    let run = |flags: &str| {
        finish(&mut sandbox(&format!("run {SYSTEM} {flags} -- cat given other"), &[]))
    };
    for switch in ["user.max_user_namespaces", "kernel.unprivileged_userns_clone"] {
        let before = must(&format!("sysctl -n {switch}; sysctl -q {switch}=0"));
        let runs = ["--read given", "--engine view", "--remap /usr/bin/cat=given"].map(run);
        let engine = explained("")["engine"].clone();
        must(&format!("sysctl -q {switch}={before}"));
        let [delegated, view, remap] = runs;
        assert_eq!(engine, "delegate");
        assert_eq!(delegated.exits(1).out, "data\n");
        view.exits(2).says("user namespaces");
        remap.exits(2).says("remap /usr/bin/cat").says("user namespaces");
    }
}

fn a_learned_policy_allows_the_run_and_little_else() {
    let _listeners = ["127.0.0.1:7700", "127.0.0.1:7701"].map(|at| TcpListener::bind(at).unwrap());
    outside(
        "echo data | tee input unused; printf '#!/bin/sh\ncat input\n' > script; chmod +x script",
    );
    let script = "mkdir out; ./script > out/copy; rm $(mktemp); nc -z 127.0.0.1 7700; cat out/copy";
    assert_eq!(
        finish(&mut sandbox("learn -o learned.toml -- sh -ec", &[script]))
            .exits(0)
            .says("not confined")
            .out,
        "data\n"
    );
    let policy = fs::read_to_string("learned.toml").unwrap();
    assert!(
        policy.contains("write = [\"~/out\"]")
            && policy.contains("tmpdir = true")
            && policy.lines().count() < 40,
        "{policy}"
    );
    outside("rm -r out");
    let run = |script: &str| finish(&mut sandbox("run --policy learned.toml -- sh -ec", &[script]));
    assert_eq!(run(script).exits(0).out, "data\n");
    let more = steps(&[
        ("read", "cat unused"),
        ("write", "echo >> input"),
        ("exec", "/usr/bin/id"),
        ("connect", "nc -z 127.0.0.1 7701"),
    ]);
    assert_eq!(run(&more).exits(0).out, "");
    assert_eq!(outside(&more), "read write exec connect ");
}

fn learning_gives_no_home_away() {
    outside("mkdir .ssh; echo key | tee .ssh/id temple");
    let script = "echo > .state.tmp; echo > tempXYZ; rm .state.tmp tempXYZ";
    let learn = format!("{script}; cp /usr/bin/true made; ./made");
    finish(&mut sandbox("learn -o learned.toml -- sh -ec", &[&learn])).exits(0);
    let policy = fs::read_to_string("learned.toml").unwrap();
    assert!(policy.contains("# The run made ~/made"), "{policy}");
    let more =
        steps(&[("same", script), ("hidden", "read _ < .ssh/id"), ("like", "read _ < temple")]);
    assert_eq!(outside(&more), "same hidden like ");
    assert_eq!(finish(&mut sandbox("run --policy learned.toml -- sh -c", &[&more])).out, "same ");
}

fn a_limit_is_named_and_not_argued_with() {
    outside("echo key > 'key[1]'");
    let run = Engine::DELEGATE.sh("--read . --hide key[1]", "cat key?1?").exits(1);
    assert!(!run.says(", because of hide /").errors.contains("read = "));
    let run = finish(&mut sandbox("explain --read", &["x\x1b]0;title\x07\r["])).exits(2);
    assert!(!run.errors.contains(['\x1b', '\x07', '\r']), "{run:?}");
}

fn the_suggested_rules_mend_a_failed_run() {
    let _listener = TcpListener::bind("127.0.0.1:7800").unwrap();
    outside("echo data > input; cp /usr/bin/true .");
    let script = steps(&[
        ("read", "cat input"),
        ("write", "echo > output"),
        ("exec", "./true"),
        ("connect", "nc -z 127.0.0.1 7800"),
    ]) + "false";
    Engine("view")
        .sh("", &script)
        .exits(1)
        .says("--refusals always")
        .says("connect = [\"tcp://127.0.0.1:7800\"]");
    let run = Engine::DELEGATE.sh("", &script).exits(1).says("input (openat by cat)");
    assert_eq!(run.out, "");
    fs::write(
        "mended.toml",
        format!("[sandbox]\n{}", run.errors.split_once("in TOML:\n").unwrap().1),
    )
    .unwrap();
    assert_eq!(
        Engine::DELEGATE.sh("--policy mended.toml", &script).out,
        "read write exec connect "
    );
}

fn refusals_are_events() {
    outside("echo data > input");
    sxnd::start();
    let events = Events::from_now();
    Engine::DELEGATE.sh("", "cat input").exits(1);
    Engine("view").sh("", "nc -z 127.0.0.1 7900").exits(1);
    let own = sxnd::sxnctl_as(MALLORY, "tail --no-follow --kind sandbox");
    let found: Vec<_> = events.all().into_iter().filter(|event| event.kind == SANDBOX).collect();
    sxnctl("unload").exits(0);
    sxnd::stop(Signal::SIGTERM);
    own.exits(0).says("(unverified)");
    let read = found.iter().find(|event| event.path == Some(full("input"))).unwrap();
    let process = read.process.as_ref().unwrap();
    assert!(
        read.unverified
            && read.rule == "read"
            && process.uid == MALLORY
            && process.exe == "/usr/bin/cat",
        "{read:?}"
    );
    assert!(
        found.iter().any(|event| event.target.as_deref() == Some("tcp://127.0.0.1:7900")),
        "{found:?}"
    );
}
