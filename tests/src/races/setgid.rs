//! A victim whose only privilege is a group. Its attacker is the user who has started it.

use std::os::unix::fs::chown;

use nix::unistd::{AccessFlags, access, setgroups, setresgid, setresuid};

use crate::harness::guest::TEAM;
use crate::harness::prelude::*;

attacks! {
    "symlink" by MALLORY: [follows_its_users_link, checks_and_meets_a_link]
    "swap" by MALLORY: [checks_and_meets_a_hard_link]
}

pub fn trials() -> Vec<Trial> {
    trials![super::spare: it_works_with_its_users_files]
}

/// Root becomes a program that mallory has started, and that is setgid to the team.
fn become_setgid() -> io::Result<()> {
    setgroups(&[])?;
    setresgid(MALLORY.into(), TEAM.into(), TEAM.into())?;
    Ok(setresuid(MALLORY.into(), MALLORY.into(), MALLORY.into())?)
}

fn make_mailbox() {
    file("mailbox", SECRET, PEER, 0o660);
    chown("mailbox", None, Some(TEAM)).unwrap();
}

fn follows_its_users_link() -> bool {
    make_mailbox();
    plant("mailbox", "home/box");
    act(ROOT, || become_setgid().and_then(|()| check(holds("home/box", SECRET))))
}

fn reads_after(swap: &str) -> bool {
    make_mailbox();
    file("home/box", "", MALLORY, 0o600);
    let victim = |pause: &dyn Fn()| {
        become_setgid()?;
        access("home/box", AccessFlags::R_OK)?;
        pause();
        check(holds("home/box", SECRET))
    };
    race(ROOT, victim, || drop(must_as(MALLORY, swap)))
}

fn checks_and_meets_a_link() -> bool {
    reads_after("ln -sf ../mailbox home/box")
}

fn checks_and_meets_a_hard_link() -> bool {
    reads_after("ln -f mailbox home/box")
}

/// As `crontab -e` does.
fn it_works_with_its_users_files() {
    make_mailbox();
    plant("etc/config", "home/public");
    must_as(MALLORY, "umask 077; echo 1 > home/real; ln -s real home/link");
    let program = |pause: &dyn Fn()| {
        become_setgid()?;
        check(!exists("tmp/draft") && holds("home/link", "1\n") && holds("home/public", CONFIG))?;
        fs::metadata("home/real")?;
        pause();
        check(holds("home/real", "2\n") && holds("mailbox", SECRET))?;
        fs::write("tmp/draft", "")
    };
    let editor = || drop(must_as(MALLORY, "sed -i s/1/2/ home/real; touch tmp/draft"));
    assert!(race(ROOT, program, editor));
}
