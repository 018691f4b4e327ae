//! Processes that come under rules and leave them, and daemons that come and go.

use nix::sys::signal::Signal;
use sxn_common::control::Word;
use sxn_host::control::Control;

use super::subject::*;
use crate::harness::pins;
use crate::harness::prelude::*;

pub fn trials() -> Vec<Trial> {
    trials![super::with_subject:
        a_profile_follows_fork_and_changes_at_exec,
        a_running_process_is_taken_hold_of_and_let_go,
        a_program_that_starts_as_the_rules_come_keeps_its_place,
        rules_follow_a_move_to_a_unit_and_a_change_of_user,
        slow_the_rules_outlast_the_daemon_and_an_upgrade,
        slow_an_upgrade_makes_no_library_stale,
        nothing_is_attached_without_call_rules,
    ]
}

fn a_profile_follows_fork_and_changes_at_exec() {
    hold_to_profile();
    refused("fork fork libc:mkdir:own stray:mkdir:harm", "ok ok ok EPERM", "site");
    must("cp /usr/bin/subject other");
    hold_to("deny = ['mkdir']");
    sxnd::load(
        "other",
        &format!("scope.programs = ['{}']\ncalls.deny = ['socket']", full("other")),
    );
    let steps = "libc:mkdir:harm socket:1 exec:./other libc:mkdir:new socket:1";
    assert_eq!(run(steps), "EPERM ok ok EPERM");
    assert!(!exists("harm"));
}

fn a_running_process_is_taken_hold_of_and_let_go() {
    let text = profile();
    sxnctl("policy remove ballast").exits(0);
    let [early, late] = ["early", "late"].map(|name| {
        Paused::before(&format!("libc:mkdir:{name} dlopen:libz.so.1 stray:mkdir:{name}/stray"))
    });
    sxnd::load("subject", text);
    let (results, events) = watch(|| early.resume());
    assert_eq!((&*results, events.len()), ("ok ok EPERM", 1), "{events:#?}");
    sxnctl("policy remove subject").exits(0);
    assert_eq!(quietly(|| late.resume()), "ok ok ok");
}

/// New programs are attached for a moment before they are in charge. This draws that moment out.
fn a_program_that_starts_as_the_rules_come_keeps_its_place() {
    let order = "order = { socket = 'start', mkdir = 'socket' }";
    let machine = "[[calls.machine]]
        states.first = { socket = 'next' }
        states.next = { mkdir = 'next' }";
    let control = Control::open().unwrap().unwrap();
    for (name, rules) in [("order", order), ("machine", machine)] {
        hold_to(rules);
        let judge = control.get(Word::Judge).unwrap();
        sxnd::signal(Signal::SIGSTOP);
        control.set(Word::Judge, 0).unwrap();
        let paused = Paused::of(&mut subject(&format!("socket:1 wait libc:mkdir:{name} socket:1")));
        control.set(Word::Judge, judge).unwrap();
        sxnd::signal(Signal::SIGCONT);
        assert_eq!(paused.resume(), "ok EPERM", "{name}");
    }
}

fn rules_follow_a_move_to_a_unit_and_a_change_of_user() {
    sxnd::load("unit", "scope.units = ['held.service']\ncalls.deny = ['mkdir']");
    sxnd::load("user", "scope.users = ['mallory']\ncalls.deny = ['mkdir']");
    let moved = Paused::before("libc:mkdir:harm");
    let group = "/sys/fs/cgroup/system.slice/held.service";
    must(&format!("mkdir -p {group}; echo {} > {group}/cgroup.procs", moved.pid()));
    assert_eq!(moved.resume(), "EPERM");
    assert!(
        !act(MALLORY, || fs::create_dir("drop/harm")) && act(PEER, || fs::create_dir("drop/new"))
    );
}

fn slow_the_rules_outlast_the_daemon_and_an_upgrade() {
    hold_to_profile();
    let through = Paused::before("libc:mkdir:own stray:mkdir:harm");
    let (_, events) = watch(|| {
        sxnd::stop(Signal::SIGKILL);
        assert_eq!(run("stray:mkdir:harm"), "EPERM");
        sxnd::start();
    });
    assert_eq!(events.len(), 1, "{events:#?}");

    let (tries, events) = watch(|| {
        sxnd::stop(Signal::SIGTERM);
        pins::make_outdated();
        sxnd::launch(&mut command("sxnd"));
        let mut tries = 0;
        while !exists(sxnd::SOCKET) || sxnctl("status").code != 0 {
            assert!(sxnd::is_running(), "{}", sxnd::log());
            assert_eq!(run("getppid:1 stray:mkdir:harm"), "ok EPERM");
            tries += 1;
        }
        tries
    });
    assert!(tries > 0 && events.iter().all(|event| event.rule == "site"), "{events:#?}");
    assert_eq!(events.iter().map(|event| event.count).sum::<u64>(), tries);
    assert_eq!(through.resume(), "ok EPERM");
    refused("stray:mkdir:harm", "EPERM", "site");
}

/// Each level of logging has its own programs, which use the same maps. An outdated set has its own
/// digests.
fn slow_an_upgrade_makes_no_library_stale() {
    sxnd::load("subject", &profile().replace("\"numbers\"", "'deny'"));
    let steps = "dlopen:libz.so.1 ".repeat(500);
    let all_ok = ["ok"; 500].join(" ");
    std::thread::scope(|scope| {
        let upgrades = scope.spawn(|| {
            for (level, is_outdated) in
                [("debug", false), ("info", false), ("debug", false), ("info", true)]
            {
                sxnd::stop(Signal::SIGTERM);
                if is_outdated {
                    pins::make_outdated();
                }
                sxnd::start_with(command("sxnd").env("RUST_LOG", level));
            }
        });
        while !upgrades.is_finished() {
            assert!(run(&steps) == all_ok, "a library was refused");
        }
    });
}

fn nothing_is_attached_without_call_rules() {
    assert!(protection().proven && protection().hooks > 0);
    sxnctl("policy remove ballast").exits(0);
    assert!(!protection().wanted && !protection().proven);
    let races = sxnd::status().protections[0].hooks as usize;
    eventually("only the race rules are left", || attached_links() == races);

    hold_to("deny = ['mkdir']");
    sxnd::unload();
    assert!(attached_links() == 0 && run("libc:mkdir:new") == "ok");
}
