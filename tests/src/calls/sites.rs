//! Calls that a program's own code does not make.

use std::io::Seek;

use sxn_api::event::{AUDITED, DENIED, KILLED};
use sxn_api::methods::Mode;

use super::subject::*;
use crate::harness::prelude::*;

pub fn trials() -> Vec<Trial> {
    trials![super::with_subject:
        no_foreign_route_makes_a_directory,
        a_wrappers_caller_is_checked,
        a_call_that_no_hook_sees,
        code_that_has_been_written_to,
        a_call_that_the_program_never_makes,
        audit_mode_and_kill,
        jit_lets_generated_code_make_only_the_listed_calls,
    ]
}

/// Each route, the rule that it breaks, and where its instruction is.
const ROUTES: [(&str, &str, &str); 4] = [
    ("anonymous", "site", "anonymous"),
    ("stray", "site", "file"),
    ("borrowed", "site", "file"),
    ("int80", "number", "file"),
];

fn no_foreign_route_makes_a_directory() {
    for (route, ..) in ROUTES {
        assert!(run(&format!("{route}:mkdir:{route}")) == "ok" && exists(route));
    }
    hold_to_profile();
    for (route, rule, origin) in ROUTES {
        let event =
            refused(&format!("{route}:mkdir:harm libc:mkdir:own-{route}"), "EPERM ok", rule);
        let call = event.call.as_ref().unwrap();
        assert!(!exists("harm") && exists(&format!("own-{route}")));
        assert_eq!((&*event.action, &*call.name, &*call.origin), (DENIED, "mkdir", origin));
        assert_eq!(call.abi == "i386", route == "int80");
        assert_eq!(event.target.as_deref() == Some(SUBJECT), ["stray", "int80"].contains(&route));
    }
    sxnctl("tail --no-follow").says("from anonymous or written memory");
}

fn a_wrappers_caller_is_checked() {
    assert_eq!(run("called:mkdir:called returned:mkdir:returned"), "ok ok");
    assert!(exists("called") && exists("returned"));
    hold_to_profile();
    for (route, origin) in [("called", "anonymous"), ("returned", "file")] {
        let steps = format!("libc:mkdir:own-{route} {route}:mkdir:harm");
        assert_eq!(refused(&steps, "ok EPERM", "site").call.unwrap().origin, origin);
        assert!(!exists("harm"));
    }
}

fn a_call_that_no_hook_sees() {
    let moves_the_offset = |route: &str| {
        let mut file = File::open("etc/config").unwrap();
        let steps = format!("{route}:lseek getppid:1");
        let results = results(subject(&steps).stdin(file.try_clone().unwrap()));
        (file.stream_position().unwrap() != 0, results)
    };
    assert!(ROUTES.iter().all(|(route, ..)| moves_the_offset(route).0));
    hold_to_profile();
    assert_eq!(protection().lever, if has_override() { "override" } else { "lsm+signal" });
    assert!(quietly(|| moves_the_offset("libc").0));
    for (route, rule, _) in ROUTES {
        let ((moved, results), events) = watch(|| moves_the_offset(route));
        let [event] = &events[..] else { panic!("{events:#?}") };
        let expected =
            if has_override() { (false, DENIED, "EPERM ok") } else { (true, KILLED, "") };
        assert_eq!((moved, &*event.action, &*results), expected, "{event:#?}");
        assert_eq!((&*event.rule, event.prevented), (rule, !moved));
    }
}

fn code_that_has_been_written_to() {
    assert!(run("patched:mkdir:first") == "ok" && exists("first"));
    hold_to_profile();
    let (_, events) = watch(|| run("patched:mkdir:harm"));
    let call = events[0].call.as_ref().unwrap();
    assert!(!exists("harm") && events[0].prevented);
    assert_eq!((&*events[0].rule, &*call.name, &*call.origin), ("site", "mkdir", "anonymous"));
}

fn a_call_that_the_program_never_makes() {
    assert!(run("unlink:vault/key uring") == "ok ok" && !exists("vault/key"));
    hold_to_profile();
    let event = refused("unlink:etc/secret", "EPERM", "number");
    assert!(exists("etc/secret"));
    sxnctl(&format!("explain {}", event.id)).exits(0).says("unlink");
    sxnctl("report").exits(0).says("unlink");
    let (results, events) = watch(|| run("uring"));
    assert!(results != "ok" && events[0].call.as_ref().unwrap().name == "io_uring_setup");

    sxnctl(&format!("allow {}", event.id)).exits(0);
    assert!(run("unlink:etc/secret") == "ok" && !exists("etc/secret"));
    refused("stray:mkdir:harm", "EPERM", "site");
}

fn audit_mode_and_kill() {
    hold_to_profile();
    sxnd::set_mode(Mode::Audit);
    let (results, events) = watch(|| run("stray:mkdir:audited stray:lseek"));
    assert!(results == "ok ok" && exists("audited") && events.len() == 2, "{events:#?}");
    assert!(events.iter().all(|one| one.action == AUDITED && !one.prevented && one.rule == "site"));
    assert_eq!(events[0].would.as_deref(), Some(DENIED));

    sxnd::set_mode(Mode::Enforce);
    sxnd::load("subject", &profile().replace("on_violation = \"deny\"", "on_violation = 'kill'"));
    assert_eq!(refused("getppid:1 stray:mkdir:harm getppid:1", "ok", "site").action, KILLED);
    assert!(!exists("harm"));
}

fn jit_lets_generated_code_make_only_the_listed_calls() {
    sxnd::load("subject", &learn("", "anonymous:lseek"));
    assert_eq!(quietly(|| run("anonymous:lseek")), "ok");
    refused("anonymous:mkdir:harm", "EPERM", "number");
    assert!(!exists("harm"));
}
