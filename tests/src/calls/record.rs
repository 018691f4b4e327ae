//! `sxnctl record`.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::process::{Child, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use super::subject::*;
use crate::harness::prelude::*;

pub fn trials() -> Vec<Trial> {
    trials![super::with_subject:
        slow_the_calls_are_those_that_strace_sees,
        a_file_has_children_threads_and_sites_but_no_data,
        a_running_process_and_its_summary,
        a_unit_across_a_restart,
        losses_are_counted_and_nothing_is_learned_from_them,
        exit_codes_and_rights,
    ]
}

fn calls_in(file: &str) -> Vec<Value> {
    let lines = fs::read_to_string(file).unwrap();
    let lines = lines.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    lines.filter(|line| line["type"] == "call").collect()
}

/// Of each call: its name, the path that it opens, and its result unless that depends on the run.
fn essentials(trace: &str) -> Vec<String> {
    let essential = |line: &str| {
        let (name, rest) = line.split_once('(')?;
        let path = if ["openat", "access", "execve"].contains(&name) {
            rest.split('"').nth(1)
        } else {
            None
        };
        let result =
            rest.rsplit_once(" = ")?.1.split([' ', '<']).take_while(|word| !word.is_empty());
        // strace spells out the flags that fcntl returns.
        let varies = ["brk", "mmap", "set_tid_address", "getpid", "fcntl"].contains(&name);
        Some(format!("{name} {path:?} {:?}", result.filter(|_| !varies).collect::<Vec<_>>()))
    };
    trace.lines().filter_map(essential).collect()
}

fn slow_the_calls_are_those_that_strace_sees() {
    let job = "/usr/bin/tar --numeric-owner -cf /dev/zero etc vault";
    must(&format!("strace {job} 2> strace.txt; sxnctl record -- {job} 2> sxn.txt"));
    let [strace, sxn] =
        ["strace.txt", "sxn.txt"].map(|file| essentials(&fs::read_to_string(file).unwrap()));
    assert!(strace.len() > 100 && strace.iter().any(|call| call.contains("ENOENT")), "{strace:#?}");
    sxn.iter().zip(&strace).for_each(|(sxn, strace)| assert_eq!(sxn, strace));
    assert_eq!(sxn.len(), strace.len());
}

fn a_file_has_children_threads_and_sites_but_no_data() {
    let steps = "create:file dlopen:libz.so.1 anonymous:lseek int80:lseek vdso fork libc:mkdir:new";
    sxnctl(&format!("record -o run.jsonl -- subject {steps}")).exits(0);
    assert_eq!(metadata("run.jsonl").mode() & 0o777, 0o600);
    assert!(holds("file", "the data") && !sh(ROOT, "grep -q 'the data' run.jsonl"));
    let calls = calls_in("run.jsonl");
    let find = |test: &dyn Fn(&Value) -> bool| calls.iter().find(|call| test(call)).unwrap();

    let mkdir = find(&|call| call["name"] == "mkdir");
    assert_ne!(mkdir["pid"], calls[0]["pid"]);
    assert_eq!(mkdir["arguments"], serde_json::json!(["\"new\"", "0755"]));
    assert_eq!((&mkdir["paths"][0], &mkdir["result"]), (&full("new").into(), &0.into()));
    assert!(mkdir["duration_ns"].as_u64() > Some(0) && mkdir["site"]["symbol"] == "mkdir");
    let libc = fs::read(mkdir["site"]["object"].as_str().unwrap()).unwrap();
    assert_eq!(libc[mkdir["site"]["offset"].as_u64().unwrap() as usize..][..2], [0x0f, 0x05]);

    let in_thread =
        find(&|call| call["arguments"][1].as_str().is_some_and(|path| path.contains("libz")));
    assert!(in_thread["pid"] == calls[0]["pid"] && in_thread["tid"] != calls[0]["tid"]);
    assert_eq!(find(&|call| call["site"]["object"] == "[anonymous]")["name"], "lseek");
    assert_eq!(find(&|call| call["site"]["object"] == "[vdso]")["name"], "clock_gettime");
    assert_eq!(find(&|call| call["abi"] == "i386")["name"], "lseek");
}

/// Returns once the recording has begun.
fn start(arguments: &str) -> Child {
    let mut recorder = command("sxnctl");
    recorder.arg("record").args(arguments.split(' ')).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut recorder = recorder.spawn().unwrap();
    let mut line = String::new();
    BufReader::new(recorder.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
    assert!(line.starts_with("recording"), "{line}");
    recorder
}

fn a_running_process_and_its_summary() {
    let recorded = Paused::before("getppid:70 fork getppid:7");
    let bystander = Paused::before("getppid:5");
    let recorder = start(&format!("--json --summary --pid {}", recorded.pid()));
    assert_eq!([bystander.resume(), recorded.resume()], ["ok", "ok ok ok"]);
    let summary = &sxnd::Run::from(recorder.wait_with_output().unwrap()).exits(0).json()[0];
    let getppid = summary["calls"].as_array().unwrap().iter().find(|one| one["name"] == "getppid");
    assert_eq!((&getppid.unwrap()["calls"], &summary["lost"]), (&77.into(), &0.into()));
}

fn a_unit_across_a_restart() {
    let within = |unit: &str, steps: &str| {
        let group = format!("/sys/fs/cgroup/system.slice/{unit}");
        let script =
            format!("mkdir -p {group}; echo $$ > {group}/cgroup.procs; exec subject {steps}");
        let mut shell = command("sh");
        shell.args(["-ec", &script]);
        shell
    };
    let old = Paused::of(&mut within("app.service", "getppid:1 wait libc:mkdir:old"));
    let recorder = start("-o run.jsonl --unit app");
    old.resume();
    results(&mut within("other.service", "libc:mkdir:other"));
    results(&mut within("app.service", "libc:mkdir:new"));
    kill(Pid::from_raw(recorder.id() as i32), Signal::SIGINT).unwrap();
    sxnd::Run::from(recorder.wait_with_output().unwrap()).exits(0);
    let made = calls_in("run.jsonl").into_iter().filter(|call| call["site"]["symbol"] == "mkdir");
    assert_eq!(
        made.map(|call| call["paths"][0].clone()).collect::<Vec<_>>(),
        [full("old"), full("new")]
    );
    sxnctl("profile learn -o - run.jsonl").exits(0).says("units = [\"app.service\"]");
}

fn losses_are_counted_and_nothing_is_learned_from_them() {
    const MADE: u64 = 30_000;
    fs::write("job", format!("kill -STOP $PPID; subject getppid:{MADE}; kill -CONT $PPID"))
        .unwrap();
    sxnctl("record -o run.jsonl --buffer 1 -- sh job").exits(0).says("lost");
    let end: Value = serde_json::from_str(&must("tail -n 1 run.jsonl")).unwrap();
    let [calls, lost] = ["calls", "lost"].map(|key| end[key].as_u64().unwrap());
    assert!(lost > MADE / 2 && (MADE..MADE + 300).contains(&(calls + lost)), "{end}");
    sxnctl("profile learn -o profile.toml run.jsonl").exits(1).says("gap");
    assert!(!exists("profile.toml"));
}

fn exit_codes_and_rights() {
    let links = attached_links();
    sxnctl("record -- ls missing").exits(2).says("exit_group(2)");
    sxnctl("record -- missing").exits(127);
    sxnctl("record --pid 4000000").exits(1).says("no process");
    let run = sxnd::sxnctl_as(MALLORY, "record -- mkdir home/new");
    assert!(run.code != 0 && !exists("home/new"), "{run:?}");
    eventually("the recorders are detached", || attached_links() <= links);
}
