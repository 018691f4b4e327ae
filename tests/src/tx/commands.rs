//! `tx run`, and named transactions.

use std::os::unix::fs::MetadataExt;

use nix::sys::signal::{Signal, kill};
use serde_json::{Value, json};

use super::*;
use crate::harness::tree::Tree;

pub fn trials() -> Vec<Trial> {
    trials![
        success_commits_and_failure_leaves_nothing,
        the_command_runs_as_it_would_without,
        a_timeout_a_signal_and_a_dead_client_abort,
        children_join_and_a_nested_run_flattens,
        dry_run_and_review,
        passthrough_after_and_result,
        a_named_transaction_and_its_diff,
        a_transaction_outlasts_the_daemon,
        wrong_use_is_named,
    ]
}

const HALF: &str = "echo new > etc/config; rm -r vault; mv logs old; mkdir -p new/deep";

fn success_commits_and_failure_leaves_nothing() {
    let before = Tree::of(".");
    let events = Events::from_now();
    tx("run", &format!("{HALF}; exit 7")).exits(7).says("aborted");
    Tree::of(".").assert_is(&before, "after a failure");
    assert_eq!(ending(&events).action, "aborted");

    let events = Events::from_now();
    assert_eq!(tx("run", HALF).exits(0).errors, "");
    assert!(config_changed() && !exists("vault") && exists("old") && exists("new/deep"));
    let event = ending(&events);
    assert!(
        event.action == "committed"
            && event.message.ends_with("2 added, 1 changed, 1 moved, 2 deleted"),
        "{event:?}"
    );

    enter(crate::harness::guest::TMPFS);
    assert!(!sh(ROOT, &format!("{HALF}; exit 7")) && config_changed(), "without sxn, half is done");
}

fn the_command_runs_as_it_would_without() {
    let probe = "id; pwd; umask; env | sort; ulimit -n; grep -E '^(SigBlk|Cap)' /proc/self/status
                 cat /proc/self/cgroup; ls /proc/self/fd; test -t 0 && tty | cut -c1-8; stat -c %a:%u . tmp /run";
    fs::write("probe", probe).unwrap();
    let on_terminal =
        |prefix| must(&format!("umask 027; A='b c' script -qec '{prefix} sh probe' /dev/null"));
    assert!(on_terminal("env").contains("/dev/pts"));
    assert_eq!(on_terminal("sxnctl tx run --"), on_terminal("env"));
    assert_eq!(
        must("trap '' HUP; sxnctl tx run -- sh -c 'kill -HUP $$ $PPID; echo ignored'"),
        "ignored\n"
    );
    assert_eq!(must("echo in | sxnctl tx run -- runuser -u peer -- tee tmp/file"), "in\n");
    assert_eq!(metadata("tmp/file").uid(), PEER);
    sxnctl("tx run -- missing").exits(127);
    sxnctl("tx run -- etc/config").exits(126);
    tx("run", "kill -SEGV $$").exits(139);
    must("mkdir closed; mount -t tmpfs -o noexec,nosuid none closed; cp /bin/true closed");
    let run = sxnctl("tx run -- closed/true");
    must("umount closed");
    run.exits(126);
}

fn a_timeout_a_signal_and_a_dead_client_abort() {
    let before = Tree::of(".");
    tx("run --timeout 1s", &format!("trap 'exit 0' TERM; {HALF}; sleep 600 & wait"))
        .exits(124)
        .says("timed out");
    for (signal, code) in [(Signal::SIGTERM, Some(143)), (Signal::SIGKILL, None)] {
        eventually("the last has ended", || open().is_empty());
        let events = Events::from_now();
        let mut child =
            start("run", &format!("trap 'exit 0' TERM; {HALF}; {{ setsid sleep 601 & }}"));
        let _input = child.stdin.take();
        kill(Pid::from_raw(child.id() as i32), signal).unwrap();
        assert_eq!(child.wait().unwrap().code(), code);
        assert_eq!(ending(&events).action, "aborted");
        assert!(!sh(ROOT, "grep -qsx 601 -z /proc/[0-9]*/cmdline"), "a member is left");
    }
    Tree::of(".").assert_is(&before, "after the aborts");
}

fn children_join_and_a_nested_run_flattens() {
    let script = "(sleep 0.3; echo late > late) & unshare -m sleep 602 > /dev/null 2>&1 &";
    tx("run", script).exits(0).says("were stopped: sleep");
    assert!(holds("late", "late\n"));

    let nested =
        "sxnctl tx run --after 'cp inner after' -- touch inner; test -e inner; ! test -e after";
    tx("run", &format!("{nested}; false")).exits(1);
    assert!(!exists("inner"));
    tx("run", "sxnctl tx run -- sh -c 'touch inner; false' || true").exits(125).says("nested");
    assert!(!exists("inner"));
    tx("run", nested).exits(0);
    assert!(exists("inner") && exists("after"));
    tx("run", "sxnctl tx run --dry-run -- touch never").exits(2);
}

fn dry_run_and_review() {
    let before = Tree::of(".");
    tx("run --dry-run", HALF).exits(0).says("-the configuration\n+new\n").says("deleted");
    fs::write("tmp/job", HALF).unwrap();
    let review = |answer| {
        shell(
            ROOT,
            &format!(
                "echo {answer} | script -qec 'sxnctl tx run --review -- sh tmp/job' /dev/null"
            ),
        )
    };
    sxnd::Run::from(review("no")).exits(1).says("Commit these changes?");
    fs::rename("tmp/job", "../job").unwrap();
    Tree::of(".").assert_is(&before, "after a dry run and a refusal");
    fs::rename("../job", "tmp/job").unwrap();
    sxnd::Run::from(review("Y")).exits(0).says("+new");
    assert!(config_changed());
}

fn passthrough_after_and_result() {
    let result = || serde_json::from_str::<Value>(&fs::read_to_string("result").unwrap()).unwrap();
    tx("run --passthrough logs --after ./never --result result", "touch logs/kept dropped; exit 3")
        .exits(3);
    assert!(exists("logs/kept") && !exists("dropped"));
    let found = result();
    assert_eq!(
        [&found["outcome"], &found["command_exit"], &found["after_exits"]],
        [&json!("aborted"), &json!(3), &json!([])]
    );

    tx("run --after false --after ./made --result result", "echo touch seen > made; chmod +x made")
        .exits(76);
    assert!(
        exists("seen")
            && result()["outcome"] == "committed"
            && result()["after_exits"] == json!([1, 0])
    );
    tx("run --dry-run --result result", "touch never").exits(0);
    assert_eq!(result()["transaction"]["changes"]["added"], 1);
    tx("run --result missing/result", "touch never").exits(125);
    tx("run --passthrough missing", "touch never").exits(125).says("missing");
    assert!(!exists("never"));
}

fn a_named_transaction_and_its_diff() {
    begin_with(
        r#"echo more >> etc/config; mv etc/secret moved; chown 1:2 logs; chmod 700 logs; : >> vault/key
               printf 'a\033[2Jb\n' > "$(printf 'new\033\377')"; rmdir drop"#,
    );
    tx("exec t", "mv team crew; exit 9").exits(9);
    assert!(!config_changed() && exists("team"));
    sxnctl("tx list").exits(0).says("active");
    sxnctl("status").says("1 transaction open");
    let diff = sxnctl("tx diff t").exits(0).out.replace(&full(""), "");
    let listing = "moved   team/ -> crew/\ndeleted drop/\nchanged etc/config  (content)\n\
                   changed logs/  (owner 60002:60002 -> 1:2, mode 0755 -> 0700)\nmoved   etc/secret -> moved\n\
                   added   new\\x1b\\xff\n1 added, 2 changed, 2 moved, 1 deleted\n";
    assert!(diff.ends_with(listing) && diff.contains(" the configuration\n+more\n"), "{diff}");
    assert!(diff.contains("+a\\x1b[2Jb") && sxnctl("--json tx diff t").json().len() == 6);

    let running = start("exec t", "touch last");
    sxnctl("tx commit t").exits(1).says("still running");
    assert_eq!(finish(running), Some(0));
    sxnctl("tx commit t").exits(0).says("committed");
    assert!(exists("crew") && exists("last") && holds("moved", SECRET));

    begin_with("rm -r etc");
    sxnctl("tx abort t").exits(0);
    assert!(exists("etc/config") && open().is_empty());
}

fn a_transaction_outlasts_the_daemon() {
    let events = Events::from_now();
    let running = start("run", HALF);
    sxnd::stop(Signal::SIGKILL);
    assert!(finish(running) == Some(0) && config_changed());
    tx("run", "touch never").exits(3);
    sxnd::start();
    assert_eq!(ending(&events).action, "committed");

    begin_with("touch named");
    sxnd::restart();
    sxnctl("tx commit t").exits(0);
    assert!(exists("named"));
}

fn wrong_use_is_named() {
    sxnctl("tx begin ../t").exits(2).says("name");
    sxnctl("tx commit t").exits(1).says("no transaction t");
    begin_with("true");
    sxnctl("tx begin t").exits(1).says("already");
    tx("exec t", "sxnctl tx commit t").exits(1).says("inside");
    for words in
        ["run -- touch tmp/never", "exec t -- touch tmp/never", "diff t", "commit t", "begin u"]
    {
        assert_ne!(
            sxnd::sxnctl_as(MALLORY, &format!("tx {words}")).says("permission denied").code,
            0
        );
    }
    assert!(!sh(MALLORY, "ls ../.sxn-tx") && sh(ROOT, "ls ../.sxn-tx"));
    sxnctl("tx abort t").exits(0);
}
