//! What each action does, and what an event says.

use std::ffi::OsStr;
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;

use nix::sys::signal::Signal;
use nix::sys::wait::WaitStatus;
use sxn_api::text::unescape;

use crate::harness::prelude::*;

pub fn trials() -> Vec<Trial> {
    trials![
        event_names_everyone_after_the_victim_has_exited,
        each_action_of_a_rule,
        squat_is_audited_and_can_be_denied,
        plant_is_audited_cited_and_can_be_denied,
        each_refusal_is_counted_once,
        hostile_names_stay_text,
        long_paths_keep_their_end,
        group_changes_reach_the_kernel,
        containers_are_only_audited,
        slow_a_crowd_keeps_its_marks,
    ]
}

fn event_names_everyone_after_the_victim_has_exited() {
    plant("etc/secret", "home/lock");
    let events = Events::from_now();
    sxnd::signal(Signal::SIGSTOP);
    let mut chown = command("chown")
        .args(["mallory", "home/lock"])
        .stderr(File::create("errors").unwrap())
        .spawn()
        .unwrap();
    assert!(!chown.wait().unwrap().success());
    sxnd::signal(Signal::SIGCONT);

    let id = events.only().id;
    let mut event = sxnctl("tail -n 1 --no-follow --json").exits(0).json().remove(0);
    for changing in ["time", "host", "message"] {
        assert!(event.as_object_mut().unwrap().remove(changing).unwrap().is_string());
    }
    let expected = serde_json::json!({
        "version": 1, "id": id, "count": 1, "kind": "races", "rule": "symlink", "action": "denied",
        "prevented": true, "policy": "default", "operation": "chown", "path": full("home/lock"),
        "target": full("etc/secret"), "culprit": { "uid": MALLORY, "user": "mallory" },
        "process": {
            "pid": chown.id(), "ppid": std::process::id(), "uid": 0, "euid": 0, "user": "root", "loginuid": null,
            "exe": "/usr/bin/chown", "argv": ["chown", "mallory", "home/lock"], "unit": null, "cgroup": "/",
            "container": null,
        },
    });
    assert_eq!(event, expected);
    sxnctl("tail -n 1 --no-follow")
        .says("denied: chown (root) followed")
        .says("owned by mallory")
        .says("etc/secret");
}

fn each_action_of_a_rule() {
    plant("etc/config", "home/bait");
    for (action, exit, reported) in [
        ("allow", Some(0), None),
        ("audit", Some(0), Some("audited")),
        ("deny", Some(1), Some("denied")),
        ("kill", None, Some("killed")),
    ] {
        sxnd::load("default", &format!("[races]\nsymlink = '{action}'"));
        fs::write("etc/config", CONFIG).unwrap();
        let events = Events::from_now();
        match spawn(ROOT, || fs::write("home/bait", "harm")).status() {
            WaitStatus::Exited(_, code) => assert_eq!(Some(code), exit, "{action}"),
            other => assert!(
                exit.is_none() && matches!(other, WaitStatus::Signaled(_, Signal::SIGKILL, _))
            ),
        }
        assert_eq!(config_changed(), exit == Some(0), "{action}");
        let actions: Vec<_> = events.races().into_iter().map(|event| event.action).collect();
        assert_eq!(actions, reported.as_slice());
    }
}

fn squat_is_audited_and_can_be_denied() {
    squat("tmp/report");
    let events = Events::from_now();
    assert!(act(ROOT, || fs::write("tmp/report", SECRET)));
    let event = events.only();
    assert_eq!((event.rule.as_str(), event.would.as_deref()), ("squat", Some("allowed")));

    sxnd::load("strict", "[races]\nsquat = 'deny'");
    assert!(!act(ROOT, || fs::write("tmp/report", "more")));
    assert!(holds("tmp/report", SECRET));
}

fn plant_is_audited_cited_and_can_be_denied() {
    let victim = |name: &'static str| {
        move |pause: &dyn Fn()| {
            check(!exists(name))?;
            pause();
            fs::write(name, "data")
        }
    };
    let events = Events::from_now();
    assert!(!race(ROOT, victim("tmp/one"), || drop(must_as(
        MALLORY,
        "ln -s ../etc/config tmp/one"
    ))));
    let [plant, refusal] = &events.races()[..] else { panic!("{:#?}", events.races()) };
    assert_eq!((plant.rule.as_str(), plant.target.as_deref()), ("plant", Some("../etc/config")));
    assert_eq!(plant.process.as_ref().unwrap().exe, "/usr/bin/ln");
    assert_eq!(plant.victim.as_ref().unwrap().pid, refusal.process.as_ref().unwrap().pid);
    assert_eq!(refusal.planted.as_ref().unwrap().id, plant.id);

    sxnd::load("strict", "[races]\nplant = 'deny'");
    assert!(race(ROOT, victim("tmp/two"), || assert!(!act(MALLORY, || symlink(
        "../etc/config",
        "tmp/two"
    )))));
    assert!(act(MALLORY, || symlink("../etc/config", "tmp/unwatched")));
    assert!(!config_changed());
}

fn each_refusal_is_counted_once() {
    plant("etc", "home/dir");
    let events = Events::from_now();
    assert!(act(ROOT, || {
        for round in 0..25 {
            check(fs::write("home/dir/config", "harm").is_err())?;
            check(fs::write(format!("home/dir/new{round}"), "harm").is_err())?;
            check(fs::rename("home/dir/config", "home/dir/other").is_err())?;
            check(fs::hard_link("home/dir/secret", "home/dir/other").is_err())?;
        }
        Ok(())
    }));
    assert_eq!(events.races().iter().map(|event| event.count).sum::<u64>(), 100);
}

fn hostile_names_stay_text() {
    let name = b"home/\xff\x1b]0;x\x07\n\"\\x41\xe2\x80\xae*";
    link_as(MALLORY, full("etc/config"), OsStr::from_bytes(name));
    let events = Events::from_now();
    let attack = || command("tee").arg(OsStr::from_bytes(name)).output().unwrap().status.success();
    assert!(!attack());
    let event = events.only();
    assert!(unescape(event.path.as_ref().unwrap()).ends_with(name));
    for arguments in
        ["tail -n 1 --no-follow", "report --since 1m", &format!("explain {}", event.id)]
    {
        let shown = sxnctl(arguments).exits(0).says(r"\xff\x1b]0;x\x07\x0a").out;
        assert!(!shown.contains(['\x1b', '\x07', '\u{202e}']), "{shown}");
    }
    sxnctl(&format!("allow {}", event.id)).exits(0);
    assert!(attack());
}

fn long_paths_keep_their_end() {
    let deep = format!("home/{}", vec!["d".repeat(200); 10].join("/"));
    must_as(MALLORY, &format!("mkdir -p {deep}"));
    plant("etc/config", &format!("{deep}/out"));
    let events = Events::from_now();
    assert!(!act(ROOT, || fs::write(format!("{deep}/out"), "harm")));
    let event = events.only();
    assert!(
        event.path.as_ref().is_some_and(|path| path.starts_with("…/d") && path.ends_with("d/out"))
    );
    assert_eq!(
        (event.target, event.truncated),
        (Some(full("etc/config")), vec!["path".to_owned()])
    );
}

/// Nothing here talks to the daemon, so it has to notice by itself.
fn group_changes_reach_the_kernel() {
    must("groupadd editors; chgrp editors etc/config; chmod 664 etc/config");
    for group in ["editors", "sudo"] {
        assert!(!simple_attack());
        must(&format!("gpasswd --add mallory {group}"));
        eventually("mallory's link counts as harmless", simple_attack);
        must(&format!("gpasswd --delete mallory {group}"));
        eventually("mallory's link is refused again", || !simple_attack());
    }
    must("useradd --uid 60020 --groups editors newcomer");
    link_as(60020, full("etc/config"), "drop/out");
    eventually("the new user's link counts as harmless", || {
        act(ROOT, || fs::write("drop/out", "fine"))
    });
}

fn containers_are_only_audited() {
    plant("etc/config", "home/bait");
    let events = Events::from_now();
    let attack = || sh(ROOT, "unshare --pid --fork tee home/bait");
    assert!(attack());
    let event = events.only();
    assert_eq!(
        (event.policy.as_deref(), event.would.as_deref()),
        (Some("containers"), Some("denied"))
    );
    assert!(event.process.unwrap().container.is_some());
    sxnctl("policy mode containers enforce").exits(0);
    assert!(!attack());
}

/// More processes with a mark than the filter that finds them has places.
fn slow_a_crowd_keeps_its_marks() {
    const CROWD: usize = 4200;
    plant("etc", "home/cache");
    let intruders = || {
        assert!(act(ROOT, || {
            std::env::set_current_dir("home/cache")?;
            let (gate, mut opener) = io::pipe()?;
            let intrude = |number: usize| {
                (&gate).read_exact(&mut [0])?;
                fs::write(format!("intruder-{number}"), "")
            };
            let crowd: Vec<_> = (0..CROWD).map(|number| spawn(ROOT, || intrude(number))).collect();
            opener.write_all(&[0; CROWD])?;
            crowd.into_iter().for_each(|process| _ = process.succeeds());
            Ok(())
        }));
        must("find etc -name 'intruder-*' -print -delete").lines().count()
    };
    assert_eq!(intruders(), 0, "{:?}", sxnd::status().blind_spots);
    sxnd::unload();
    assert_eq!(intruders(), CROWD);
}
