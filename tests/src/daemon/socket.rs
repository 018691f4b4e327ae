//! Who may do what on the control socket, and what bad clients get.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use serde_json::Value;

use crate::harness::prelude::*;
use crate::harness::sxnd::{Run, SOCKET, sxnctl_as};

pub fn trials() -> Vec<Trial> {
    trials![
        only_root_changes_anything,
        group_sxn_may_look,
        users_see_only_their_own_events,
        malformed_requests,
        oversized_request,
        silent_client,
        one_users_connections_crowd_out_nobody,
        high_uids_share_a_limit_only_if_they_are_nobodys,
        speaks_varlink,
    ]
}

const CHANGES: [&str; 6] = [
    "mode audit",
    "unload",
    "policy reload",
    "policy remove default",
    "policy mode default audit",
    "policy load empty.toml",
];

fn only_root_changes_anything() {
    fs::write("empty.toml", "").unwrap();
    for command in CHANGES.into_iter().chain(["status", "policy list"]) {
        sxnctl_as(MALLORY, command).exits(1).says("permission denied");
    }
    assert!(act(MALLORY, || check(
        error_for(br#"{"method":"org.sxn.Control.Unload"}"#).ends_with("PermissionDenied")
    )));
    assert!(!simple_attack());
}

fn group_sxn_may_look() {
    fs::write("empty.toml", "").unwrap();
    let viewer = |arguments: &str| {
        Run::from(shell(
            ROOT,
            &format!("setpriv --reuid peer --regid peer --groups sxn sxnctl {arguments}"),
        ))
    };
    assert!(!simple_attack());
    viewer("status").exits(0);
    let event = viewer("tail -n 1 --no-follow --json").exits(0).json().remove(0);
    assert!(event["path"] == full("home/bait") && event["process"]["argv"].is_null());
    for command in CHANGES {
        viewer(command).exits(1).says("permission denied");
    }
}

fn users_see_only_their_own_events() {
    file("team/diary", "", PEER, 0o600);
    plant("team/diary", "drop/out");
    let events = Events::from_now();
    assert!(!sh(PEER, "cat drop/out") && !sh(ROOT, "cat drop/out"));
    assert!(!act(Actor(PEER, ROOT), || File::open("drop/out").map(drop)));
    let ids: Vec<_> = events.races().into_iter().map(|event| event.id).collect();
    let seen = |user| {
        sxnctl_as(user, &format!("tail --no-follow --json --path {}", full("drop/out")))
            .exits(0)
            .json()
    };
    let [own] = &seen(PEER)[..] else { panic!("{:#?}", seen(PEER)) };
    assert!(own["id"] == ids[0] && own["process"]["argv"].is_null());
    assert!(seen(MALLORY).is_empty());
    sxnctl_as(PEER, &format!("explain {}", ids[0])).exits(0);
    sxnctl_as(PEER, &format!("explain {}", ids[1])).exits(1);
}

fn reply(stream: &UnixStream) -> Value {
    let mut bytes = Vec::new();
    BufReader::new(stream).read_until(0, &mut bytes).unwrap();
    serde_json::from_slice(bytes.strip_suffix(&[0]).expect("a whole reply")).unwrap()
}

fn send(request: &[u8]) -> UnixStream {
    let mut stream = UnixStream::connect(SOCKET).unwrap();
    // The daemon hangs up on a request that is too long.
    _ = stream.write_all(&[request, &[0]].concat());
    stream
}

fn error_for(request: &[u8]) -> String {
    reply(&send(request))["error"].as_str().expect("an error").to_owned()
}

fn malformed_requests() {
    let call = |method: &str, rest: &str| {
        format!(r#"{{"method":"org.sxn.Control.{method}",{rest}}}"#).into_bytes()
    };
    for (request, error) in [
        (b"\xff\xfe".to_vec(), "InvalidParameter"),
        (b"".to_vec(), "InvalidParameter"),
        (b"[".repeat(100_000), "InvalidParameter"),
        (br#"{"method":"nothing"}"#.to_vec(), "InterfaceNotFound"),
        (call("Nothing", r#""more":false"#), "MethodNotFound"),
        (call("GetEvents", r#""more":false"#), "ExpectedMore"),
        (
            call("GetEvents", r#""more":true,"parameters":{"filter":{"path":"["}}"#),
            "InvalidParameter",
        ),
        (call("GetEvent", r#""parameters":{"id":"0--9223372036854775808"}"#), "NotFound"),
        (
            call("SetMode", r#""parameters":{"mode":"audit","seconds":18446744073709551615}"#),
            "InvalidParameter",
        ),
        (
            call("LoadPolicies", r#""parameters":{"policies":[{"name":"../sxnd","text":""}]}"#),
            "InvalidPolicy",
        ),
        (call("RemovePolicy", r#""parameters":{"name":"../sxnd"}"#), "NotFound"),
    ] {
        assert!(error_for(&request).ends_with(error), "{}", request.escape_ascii());
    }
    assert!(!simple_attack());
    sxnctl("status").exits(0);
}

fn oversized_request() {
    assert!(act(MALLORY, || check(error_for(&vec![b' '; 17 << 10]).ends_with("LimitReached"))));
    assert!(error_for(&vec![b' '; 9 << 20]).ends_with("LimitReached"));
}

fn silent_client() {
    let mut stream = UnixStream::connect(SOCKET).unwrap();
    stream.write_all(b"{").unwrap();
    sxnctl("status").exits(0);
    assert!(reply(&stream)["parameters"]["message"].as_str().unwrap().contains("within 5 seconds"));
}

/// Takes all of one user's places, and pauses.
fn crowd(pause: &dyn Fn()) -> io::Result<()> {
    let follow = br#"{"method":"org.sxn.Control.GetEvents","more":true,"parameters":{"last":0,"follow":true}}"#;
    let streams: Vec<_> = (0..200).map(|_| send(follow)).collect();
    let admitted = streams.iter().filter(|stream| reply(stream)["error"].is_null()).count();
    pause();
    check(admitted == 16)
}

/// One user can have 65,536 subordinate ids.
fn high_uids_share_a_limit_only_if_they_are_nobodys() {
    let look = |uid| sxnctl_as(uid, "tail -n 0 --no-follow");
    let _remove = crate::harness::faults::afterwards("sed -i /^far-/d /etc/passwd");
    must("for id in 200001 200002; do echo far-$id:x:$id:$id::/:/bin/sh >> /etc/passwd; done");
    assert!(race(200_001, crowd, || {
        look(200_001).exits(1);
        look(200_002).exits(0);
    }));
    assert!(race(300_001, crowd, || {
        look(300_002).exits(1);
        look(200_002).exits(0);
    }));
}

fn one_users_connections_crowd_out_nobody() {
    assert!(race(MALLORY, crowd, || {
        sxnctl_as(MALLORY, "tail --no-follow").exits(1).says("16 connections");
        sxnctl_as(PEER, "tail -n 0 --no-follow").exits(0);
        sxnctl("status").exits(0);
    }));
    eventually("the places are free again", || {
        sxnctl_as(MALLORY, "tail -n 0 --no-follow").code == 0
    });
}

fn speaks_varlink() {
    let info = reply(&send(br#"{"method":"org.varlink.service.GetInfo"}"#));
    assert_eq!(info["parameters"]["interfaces"][1], "org.sxn.Control");
    let request = br#"{"method":"org.varlink.service.GetInterfaceDescription","parameters":{"interface":"org.sxn.Control"}}"#;
    assert!(
        reply(&send(request))["parameters"]["description"]
            .as_str()
            .unwrap()
            .contains("method GetStatus")
    );
}
