//! The file, the journal's socket and the metrics. The machine suite has the real journal.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixDatagram;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::harness::prelude::*;

pub fn trials() -> Vec<Trial> {
    trials![
        file_survives_logrotate,
        arguments_reach_a_sink_only_when_configured,
        stalled_readers_stall_nothing,
        metrics_are_opt_in,
    ]
}

fn lines(path: &str) -> Vec<Value> {
    let text = fs::read_to_string(path).unwrap_or_default();
    let whole = text.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    let events = whole.map(|line| serde_json::from_str::<Value>(line).unwrap());
    events
        .filter(|event| event["kind"] == "races" && event["target"] == full("etc/config"))
        .collect()
}

fn log_to_file(more: &str) {
    sxnd::configure(&format!("[events]\nfile = '{}'\n{more}", full("out/events.jsonl")));
}

fn file_survives_logrotate() {
    log_to_file("");
    assert!(!simple_attack());
    eventually("the event is in the file", || lines("out/events.jsonl").len() == 1);
    for how in ["create", "copytruncate"] {
        file(
            "rotate.conf",
            &format!("{} {{\nrotate 5\n{how}\n}}\n", full("out/events.jsonl")),
            ROOT,
            0o644,
        );
        must("logrotate --force --state state rotate.conf");
        assert!(!simple_attack());
        eventually("the next event is in the new file", || lines("out/events.jsonl").len() == 1);
        assert_eq!(lines("out/events.jsonl.1").len(), 1);
    }
    sxnd::stop(Signal::SIGKILL);
    assert!(!simple_attack());
    sxnd::start();
    eventually("the event that waited is in the file", || lines("out/events.jsonl").len() >= 2);
    sxnd::stop(Signal::SIGTERM);
    assert_eq!(lines("out/events.jsonl").len(), 2);
}

fn arguments_reach_a_sink_only_when_configured() {
    plant("etc/config", "home/bait");
    let argv_with = |setting: &str, count: usize| {
        log_to_file(setting);
        assert!(!sh(ROOT, "tee home/bait token=hunter2"));
        eventually("the event is in the file", || lines("out/events.jsonl").len() == count);
        lines("out/events.jsonl")[count - 1]["process"]["argv"].clone()
    };
    assert!(argv_with("", 1).is_null());
    assert!(!sxnd::log().contains("hunter2"));
    assert_eq!(argv_with("argv = true", 2)[2], "token=hunter2");
    assert_eq!(argv_with("argv = true\nredact = ['hunter\\d']", 3)[2], "token=***");
}

fn stalled_readers_stall_nothing() {
    const EVENTS: usize = 400;
    fs::create_dir_all("/run/systemd/journal").unwrap();
    let journal = UnixDatagram::bind("/run/systemd/journal/socket").unwrap();
    must("mkdir out; mkfifo out/events.jsonl");
    log_to_file("");
    let mut tail = command("sxnctl")
        .args(["tail", "--json"])
        .stdout(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    plant("etc", "home/dir");

    let events = Events::from_now();
    assert!(act(ROOT, || (0..EVENTS)
        .try_for_each(|name| check(fs::write(format!("home/dir/{name}"), "").is_err()))));
    assert_eq!(events.races().len(), EVENTS);
    sxnctl("status").exits(0);

    let mut entry = vec![0; 1 << 16];
    let mut received = 0;
    while received < EVENTS {
        let length = journal.recv(&mut entry).unwrap();
        let entry = std::str::from_utf8(&entry[..length]).unwrap();
        if entry.contains(&format!("\nSXN_PATH={}\n", full("home/dir"))) {
            assert!(
                entry.contains("\nSXN_RULE=symlink\n")
                    && entry.contains(&format!("/etc/{received}\n")),
                "{entry}"
            );
            received += 1;
        }
    }
    fs::remove_dir_all("/run/systemd").unwrap();
    tail.kill().and_then(|()| tail.wait()).unwrap();
    sxnd::stop(Signal::SIGTERM);
}

pub fn get(path: &str) -> io::Result<String> {
    let mut stream = TcpStream::connect("127.0.0.1:9477")?;
    let mut reply = String::new();
    stream.write_all(format!("GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n").as_bytes())?;
    stream.read_to_string(&mut reply).map(|_| reply)
}

fn metrics_are_opt_in() {
    assert!(get("/metrics").is_err());
    sxnd::configure("[metrics]\nlisten = '127.0.0.1:9477'");
    eventually("the endpoint opens", || get("/metrics").is_ok());
    let denials = || {
        let page = get("/metrics").unwrap();
        let name = r#"sxn_events_total{kind="races",rule="symlink",action="denied"} "#;
        assert!(
            page.contains("sxn_protection_proven{protection=\"races\"} 1\n")
                && !page.contains("home/")
        );
        page.lines().find_map(|line| line.strip_prefix(name)?.parse().ok()).unwrap_or(0u64)
    };
    let before = denials();
    let _silent = TcpStream::connect("127.0.0.1:9477").unwrap();
    assert!(!simple_attack());
    eventually("the denial is counted", || denials() == before + 1);
    assert!(get("/").unwrap().starts_with("HTTP/1.1 404"));
    sxnd::configure("");
    eventually("the endpoint closes", || get("/metrics").is_err());
}
