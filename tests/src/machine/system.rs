//! The machine, and the states that tests start from.

use std::path::Path;

use sxn_api::event::{DENIED, Event, KILLED};

use crate::harness::guest::TEAM;
use crate::harness::prelude::*;

pub const PACKAGE: &str = "/opt/suite/sxn.deb";

pub fn refuse_other_machines() {
    let command_line = fs::read_to_string("/proc/cmdline").unwrap();
    assert!(
        command_line.split_whitespace().any(|word| word == "suite.machine"),
        "this installs packages and changes users and the kernel: use `cargo xtask vm-test`"
    );
}

/// `peer` may use sudo but is in no trusted group, so its links count as a stranger's.
pub fn add_users() {
    must(&format!(
        "groupadd --gid {TEAM} team
         add() {{ groupadd --gid $2 $1; useradd -m -s /bin/bash -u $2 -g $2 -G \"$3\" $1; }}
         add mallory {MALLORY}; add service {SERVICE} team; add peer {PEER} team
         add admin {ADMIN} sudo
         usermod --add-subuids 200000-265535 --add-subgids 200000-265535 peer
         echo 'peer,admin ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/suite"
    ));
}

pub fn enter_stage() {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    let base = format!("/srv/{}", &boot[..8]);
    fs::create_dir_all(&base).unwrap();
    enter(&base);
}

/// A property of a unit.
pub fn property(unit: &str, name: &str) -> String {
    must(&format!("systemctl show --value --property {name} {unit}")).trim().to_owned()
}

pub fn is_installed() -> bool {
    Path::new("/usr/bin/sxnd").exists()
}

/// Makes a change to the shipped `sxnd.toml` with sed, and applies it.
pub fn edit_configuration(change: &str) {
    must(&format!("sed -i '{change}' {}; systemctl reload sxn", sxnd::CONFIG));
}

/// Runs a test on a new stage, with sxn as it is.
pub fn untouched(test: fn()) {
    enter_stage();
    test();
}

pub fn enforcing(test: fn()) {
    enforce();
    untouched(test);
}

pub fn enforce() {
    if !is_installed() {
        must(&format!("dpkg --install {PACKAGE}"));
    }
    if !Path::new(sxnd::SOCKET).exists() {
        must("systemctl start sxn");
    }
    if sxnd::status().mode != "enforce" {
        edit_configuration(r#"s/^mode = .*/mode = "enforce"/"#);
    }
}

/// Whether sxn refused, or would have in enforce mode.
pub fn is_denial(event: &Event) -> bool {
    event.prevented || event.would.as_deref().is_some_and(|would| [DENIED, KILLED].contains(&would))
}

#[track_caller]
pub fn assert_no_denial<'a>(events: impl IntoIterator<Item = &'a Event>) {
    let denials = events.into_iter().filter(|event| is_denial(event));
    let denials: Vec<_> = denials.map(|event| serde_json::to_string(event).unwrap()).collect();
    assert!(denials.is_empty(), "honest work was denied:\n{}", denials.join("\n"));
}

/// Runs `work`, which must cause no denial although sxn is enforcing and loses no event.
#[track_caller]
pub fn undisturbed(work: impl FnOnce()) {
    let events = Events::from_now();
    let before = sxnd::status();
    // A denial says more than the failure that it causes.
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
    let after = sxnd::status();
    assert_no_denial(&events.all());
    assert!(outcome.is_ok(), "the work failed, though nothing was denied");
    for status in [&before, &after] {
        assert!(status.mode == "enforce" && status.protections[0].proven, "{status:#?}");
    }
    assert_eq!(after.events["lost"], before.events["lost"]);
}

/// Runs a script in a new directory in `/tmp`, as root and as an ordinary user. It must print
/// `expected`.
#[track_caller]
pub fn everyone_can(script: &str, expected: &str) {
    for user in [ROOT, PEER] {
        let script = format!("export HOME=$(mktemp -d); cd; {script}");
        undisturbed(|| assert_eq!(must_as(user, &script), expected, "as uid {user}"));
    }
}

/// Runs a script as root, on the stage. It must print `expected`.
#[track_caller]
pub fn root_can(script: &str, expected: &str) {
    undisturbed(|| assert_eq!(must(script), expected));
}

/// Runs a script in a login session, through PAM and logind. It must print `expected`.
#[track_caller]
pub fn user_can(name: &str, script: &str, expected: &str) {
    file("session", script, ROOT, 0o644);
    let login = format!("--uid={name} -p PAMName=runuser-l -p WorkingDirectory=~");
    root_can(&format!("systemd-run -q --wait --pipe {login} sh -e $PWD/session"), expected);
}
