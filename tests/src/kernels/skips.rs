//! The newest kernel really skips programs, and nothing comes of it.

use std::process::Stdio;

use serde_json::Value;

use crate::calls::subject::*;
use crate::calls::with_subject;
use crate::harness::prelude::*;
use crate::harness::rival::{PREEMPTING, Rival, skips};

pub fn trials() -> Vec<Trial> {
    trials![with_subject:
        injected_code_gets_no_call_through,
        a_call_with_no_hook_still_ends_its_process,
        no_honest_call_is_refused,
        a_recording_misses_no_call_uncounted,
        no_transaction_loses,
    ]
}

const ENTER: &str = "trace_sys_enter";
const EXIT: &str = "trace_sys_exit";

fn busy_subject() -> Rival {
    Rival::start(SUBJECT, &["getppid:4000000000"])
}

/// The results of a victim that sleeps before each of `count` rounds of steps, in which `#` is a
/// number.
fn victim(steps: &str, count: usize) -> Vec<String> {
    let rounds: String = (0..count)
        .map(|round| format!("sleep:2 {} ", steps.replace('#', &round.to_string())))
        .collect();
    let output = shell(ROOT, &format!("exec {PREEMPTING} subject {rounds} < etc/config"));
    String::from_utf8(output.stdout).unwrap().lines().map(str::to_owned).collect()
}

fn injected_code_gets_no_call_through() {
    victim("anonymous:mkdir:tmp/#", 1);
    assert!(exists("tmp/0"));
    hold_to_profile();
    let ((), events) = watch(|| {
        busy_subject().until_skipped(ENTER, 200, || {
            assert_eq!(victim("anonymous:mkdir:drop/#", 50), ["ok", "EPERM"].repeat(50));
        });
    });
    assert_eq!(must("ls drop"), "");
    assert!(events.iter().all(|event| event.rule == "site" && event.prevented), "{events:#?}");
}

fn a_call_with_no_hook_still_ends_its_process() {
    assert_eq!(victim("stray:lseek", 1), ["ok", "ok"]);
    hold_to_profile();
    let before = sxnd::status().blind_spots["judged_late"];
    let _rival = busy_subject();
    eventually("such a call is judged late", || {
        assert_eq!(victim("stray:lseek", 1), ["ok"]);
        sxnd::status().blind_spots["judged_late"] > before
    });
}

fn no_honest_call_is_refused() {
    let machine = "[[calls.machine]]
                   states.closed = { openat = 'open', close = 'closed' }
                   states.open = { close = 'closed' }";
    let steps = "socket:1 signal open:missing open:etc/config close";
    let profile = learn("", &format!("getppid:1 sleep:1 code {steps} {steps}"));
    sxnd::load("ordered", &profile);
    hold_to(machine);
    let rival = busy_subject();
    let expected = ["ok", "ok", "ok", "ENOENT", "ok", "ok"].repeat(40);
    for program in [ENTER, EXIT] {
        quietly(|| rival.until_skipped(program, 300, || assert_eq!(victim(steps, 40), expected)));
    }
}

fn a_recording_misses_no_call_uncounted() {
    const MADE: usize = 100;
    // So that the recorder's is the only program of this name.
    sxnctl("policy remove ballast").exits(0);
    let _rival = busy_subject();
    let steps = "sleep:2 getppid:1 ".repeat(MADE);
    eventually("a recording is whole, although its program was skipped", || {
        let job =
            format!("rm -f run.jsonl; sxnctl record -o run.jsonl -- {PREEMPTING} subject {steps}");
        let mut recorder = command("sh").args(["-ec", &job]).stdout(Stdio::null()).spawn().unwrap();
        let mut was_skipped = false;
        eventually("the recording ends", || {
            was_skipped |= skips(ENTER) != 0;
            recorder.try_wait().unwrap().is_some()
        });
        let text = fs::read_to_string("run.jsonl").unwrap();
        let lines: Vec<Value> =
            text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let recorded = lines.iter().filter(|line| line["name"] == "getppid").count();
        let lost = lines.last().unwrap()["lost"].as_u64().unwrap() as usize;
        assert!(recorded <= MADE && recorded + lost >= MADE, "{recorded} and {lost}");
        was_skipped && lost == 0
    });
}

/// Each lookup of a new name runs a program that tells transactions what they have read.
fn no_transaction_loses() {
    const LOOKUPS: &str = "fentry_d_splice_alias";
    let script = |pause| {
        format!(
            "import os, time\nfor n in range(10**9 if {pause} == 0 else 200):\n if {pause}: time.sleep({pause})\n os.access(f'tmp/{{os.getpid()}}-{{n}}', 0)"
        )
    };
    must("sxnctl tx begin t; sxnctl tx exec t -- cp etc/config etc/copy");
    assert_eq!(skips(LOOKUPS), 0);
    Rival::start("python3", &["-ISc", &script(0.0)]).until_skipped(LOOKUPS, 1, || {
        must(&format!("{PREEMPTING} python3 -ISc \"{}\"", script(0.001)));
    });
    sxnctl("tx commit t").exits(0);
    assert!(holds("etc/copy", CONFIG));
}
