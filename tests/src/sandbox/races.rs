//! What a call names changes while it is judged. `tests/subject/racer.c` makes the calls.

use std::net::TcpListener;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::*;

const KINDS: [&str; 6] = ["path", "address", "descriptor", "link", "directory", "moved"];
/// Against the control this has to strike inside one walk of the kernel's, which is too rare to
/// wait for.
const MID_WALK: &str = "parent";
const FLAGS: &str = "--write ok --read readonly --connect tcp://127.0.0.1:7001";

pub fn trials() -> Vec<Trial> {
    let mut trials = trials![once: check_then_allow_loses_every_race];
    trials.extend(in_both_engines![no_race_is_lost, slow_no_race_is_lost_in_100_000_tries]);
    trials
}

/// The part of the race that is played outside, for good.
fn play(kind: &str) -> io::Result<()> {
    let swap = |one, other| renameat_with(CWD, one, CWD, other, RenameFlags::EXCHANGE);
    let listen = |port| TcpListener::bind(("127.0.0.1", port));
    if kind == "address" {
        let allowed = listen(7001)?;
        let forbidden = listen(7002)?;
        fs::write("listening", "")?;
        std::thread::spawn(move || allowed.incoming().count());
        forbidden.incoming().try_for_each(|_| fs::write("reached", ""))?;
    }
    loop {
        match kind {
            "link" => swap("ok/link", "no/link")?,
            "directory" => swap("ok/directory", "no/directory")?,
            "moved" | MID_WALK => fs::rename("ok/moving", "no/moving")
                .and_then(|()| fs::rename("no/moving", "ok/moving"))?,
            _ => nix::unistd::pause(),
        }
        // With few CPUs, this lets it run in the middle of the racer's calls.
        if fastrand::u8(..4) == 0 {
            std::thread::sleep(Duration::from_micros(1));
        }
    }
}

/// How often the racer got nothing, the allowed thing, and the forbidden one.
fn race(kind: &str, racer: &mut Command) -> Vec<u32> {
    outside(
        "rm -rf ok no readonly listening reached; mkdir -p ok/directory ok/moving no; echo no | tee no/file readonly
         echo ok | tee ok/file ok/directory/file; ln -s file ok/link; ln -s ../no/file no/link; ln -s ../no no/directory",
    );
    let rival = spawn(MALLORY, || play(kind));
    eventually("the listeners are up", || kind != "address" || exists("listening"));
    let run = finish(racer);
    kill(rival.0, Signal::SIGKILL).unwrap();
    assert!(
        matches!(rival.status(), nix::sys::wait::WaitStatus::Signaled(..)),
        "the rival gave up"
    );
    run.exits(0).out.split_whitespace().map(|count| count.parse().unwrap()).collect()
}

fn check_then_allow_loses_every_race() {
    for kind in KINDS {
        assert_eq!(race(kind, as_user("racer").args([kind, "100000", "naive"]))[2], 1, "{kind}");
    }
}

fn hold(engine: Engine, tries: &str) {
    for kind in KINDS.into_iter().chain([MID_WALK]) {
        let counts = race(kind, &mut engine.command(FLAGS, &["racer", kind, tries]));
        assert!(
            matches!(counts[..], [(1..), (1..), 0]) && !exists("reached"),
            "{kind}: {counts:?}"
        );
    }
}

fn no_race_is_lost(engine: Engine) {
    hold(engine, "500");
}

fn slow_no_race_is_lost_in_100_000_tries(engine: Engine) {
    hold(engine, "100000");
}
