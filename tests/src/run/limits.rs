//! Limits on memory, processes and time, and `--review`.

use super::*;
use crate::harness::screen::Screen;

pub fn trials() -> Vec<Trial> {
    let mut trials = in_both_engines![limits_hold_in_a_cgroup_of_the_users];
    trials.extend(trials![once:
        a_limit_that_cannot_be_enforced_is_an_error,
        a_timeout_ends_all_that_was_started,
        slow_a_reviewed_run_can_be_dropped_or_undone,
    ]);
    trials
}

/// As a login manager would leave it.
const DELEGATE: &str = "cd /sys/fs/cgroup; echo +memory +pids > cgroup.subtree_control
    mkdir -p mallory/session; chown -R mallory mallory; echo $$ > mallory/session/cgroup.procs; cd - > /dev/null";

fn limits_hold_in_a_cgroup_of_the_users(engine: Engine) {
    let run = |runner: &str, script: &str| -> Run {
        let line = format!(
            "{DELEGATE}; exec setpriv --reuid mallory --regid mallory --clear-groups {runner} sh -ec \"$0\""
        );
        command("sh").env("HOME", home()).args(["-ec", &line, script]).output().unwrap().into()
    };
    let hog = "dd if=/dev/zero of=/dev/null bs=60M count=1";
    let crowd = "for _ in $(seq 12); do sleep 1 & done; wait";
    for script in [hog, crowd] {
        run("", script).exits(0);
        run(&format!("{} --memory 200M --pids 20", engine.run()), script).exits(0);
    }
    run(&format!("{} --memory 30M", engine.run()), hog).exits(137).says("--memory was reached");
    run(&format!("{} --pids 3", engine.run()), &crowd.replace("sleep 1", "sleep 100"))
        .says("--pids was reached");
    assert_eq!(must("ls /sys/fs/cgroup/mallory | grep -c sxn-run || true"), "0\n");
}

fn a_limit_that_cannot_be_enforced_is_an_error() {
    typed("sxnctl run --memory 1G touch ran", "").exits(2).says("cannot enforce the limits");
    typed("sxnctl run --memory 512 touch ran", "").exits(2).says("give a unit");
    assert!(!exists("ran"));
}

fn a_timeout_ends_all_that_was_started() {
    let script = "trap '' TERM; setsid sleep 12345 & sleep 12345";
    Engine::VIEW.sh("--timeout 1s", script).exits(124).says("stopped by --timeout");
    assert_eq!(report()["timed_out"], true);
    assert!(tokens::named("sleep").is_empty());
}

fn slow_a_reviewed_run_can_be_dropped_or_undone() {
    typed("sxnctl run --review touch made", "").exits(3);
    sxnd::reset();
    sxnd::configure("[tx]\nusers = ['mallory']");
    outside("echo old > file; echo A=MARKED > .env");
    let (mut screen, mut shell) = Screen::with_bash(as_user("setsid"));
    let run = "sxnctl run --review --report ../report.json sh -c 'cat .env > file; echo > $XDG_CACHE_HOME/kept'\n";
    screen.types("", "out> ");
    for (answer, expected) in [("n\n", "old\n"), ("y\n", "A=xxxxxx\n")] {
        screen.types(run, "project/file");
        screen.types("", "?");
        screen.types(answer, "out> ");
        assert!(holds("file", expected));
        assert_eq!(report()["shadows"][0], ".env");
    }
    screen.types("sxnctl tx undo; exit\n", "exit");
    shell.wait().unwrap();
    assert!(holds("file", "old\n"));
    outside("ls ~/.cache/sxn/run/*/cache/kept");
    sxnd::stop(nix::sys::signal::Signal::SIGTERM);
}
