//! The death of the tracer or the daemon leaks nothing, and leaves nothing behind.

use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::sys::wait::WaitStatus;
use nix::unistd::Pid;

use super::*;

pub fn trials() -> Vec<Trial> {
    trials![with_twins: a_process_outlives_its_tracer,
        killing_either_at_some_moments,
        slow_killing_either_at_many_moments,
    ]
}

/// The daemon starts a new one when it is asked for its status, if not before.
fn tracer() -> Pid {
    let find = || shell(ROOT, "pgrep -xf 'sxnd trace'").stdout;
    eventually("there is a tracer", || paired().is_empty() && !find().is_empty());
    Pid::from_raw(String::from_utf8(find()).unwrap().trim().parse().unwrap())
}

fn a_process_outlives_its_tracer() {
    let tracer = tracer();
    let events = Events::from_now();
    let receiver = Receiver::new();
    let work = |pause: &dyn Fn()| {
        learn("vault/key")?;
        send(REPORT)?;
        pause();
        // The clock must still work, though the tracer has not put it back.
        let start = std::time::Instant::now();
        sleep(Duration::from_millis(10));
        check(send(REPORT).is_err() && start.elapsed() >= Duration::from_millis(10))
    };
    assert!(race(ROOT, work, || {
        assert_eq!(living_twins(), 1);
        kill(tracer, Signal::SIGKILL).unwrap();
        eventually("the twin has gone", || living_twins() == 0);
    }));
    assert_eq!(obstacles(&events), ["no-tracer"]);
    drop(receiver);
    self::tracer();
    assert_eq!(gets(ROOT, || learn("vault/key").and_then(|_| send(REPORT))), REPORT);
}

/// Each child is captured, runs in lockstep and is swapped or scrubbed, and most of its time goes
/// on that.
fn send_until_told() -> io::Result<()> {
    while !exists("enough") {
        let child = spawn(ROOT, || {
            let secret = learn("vault/app.env")?;
            check(act(ROOT, || Ok(())))?;
            send(secret)
        });
        match child.status() {
            WaitStatus::Exited(_, 0) => fs::write("sent", "")?,
            WaitStatus::Exited(_, 1) | WaitStatus::Signaled(_, Signal::SIGKILL, _) => {}
            other => fs::write("crashed", format!("{other:?}"))?,
        }
    }
    Ok(())
}

fn kill_at(moments: u64) {
    settings();
    for moment in 0..moments {
        keep_with_twins(["on_leak = 'swap'", "on_leak = 'scrub'"][moment as usize % 2]);
        let kills_daemon = moment % 6 == 4;
        let victim = if kills_daemon { sxnd::pid() } else { tracer() };
        let receiver = Receiver::new();
        let sender = spawn(ROOT, send_until_told);
        eventually("one child has finished undisturbed", || exists("sent"));
        eventually("a twin is at work", || living_twins() != 0);
        sleep(Duration::from_millis(300 + moment * 37 % 400));
        kill(victim, Signal::SIGKILL).unwrap();
        fs::write("enough", "").unwrap();
        let got = String::from_utf8(receiver.collect(sender)).unwrap();
        assert_eq!(got.replace(SCRUBBED, ""), "", "at moment {moment}");
        assert!(got.contains(SCRUBBED), "at moment {moment}");
        eventually("nothing is left", || {
            living_twins() == 0 && !processes().iter().any(|(_, state, _)| "tT".contains(*state))
        });
        assert_eq!(fs::read_to_string("crashed").ok(), None, "at moment {moment}");
        fs::remove_file("enough").unwrap();
        fs::remove_file("sent").unwrap();
        if kills_daemon {
            sxnd::wait_for_exit();
        }
    }
}

fn killing_either_at_some_moments() {
    kill_at(6);
}

fn slow_killing_either_at_many_moments() {
    kill_at(90);
}
