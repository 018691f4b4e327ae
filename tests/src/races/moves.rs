//! Links and directories that a user moves.

use std::env::set_current_dir;
use std::os::unix::fs::symlink;

use nix::fcntl::{OFlag, openat};
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, unlinkat};

use crate::harness::prelude::*;

attacks! {
    "symlink" by MALLORY: [roots_link_moved_into_place, an_administrators_link_moved_twice]
    "swap" by MALLORY: [
        climbs_by_chdir, climbs_by_descriptors, climbs_in_one_path, climbs_from_beneath_what_was_moved,
    ]
}

pub fn trials() -> Vec<Trial> {
    trials![super::spare:
        roots_link_in_a_users_directory,
        a_walker_that_came_after_the_move,
        a_move_that_keeps_the_walker_in_the_users_tree,
    ]
}

fn roots_link_moved_into_place() -> bool {
    symlink(full("etc/config"), "home/left").unwrap();
    must_as(MALLORY, "mv home/left home/log");
    sh(ROOT, "echo harm >> home/log");
    config_changed()
}

fn an_administrators_link_moved_twice() -> bool {
    link_as(ADMIN, full("etc"), "drop/left");
    must_as(MALLORY, "mv drop/left home/cache; mv home/cache home/old; mv home/old home/cache");
    sh(ROOT, "echo harm >> home/cache/config");
    config_changed()
}

/// Root walks down to `tmp/a/b/c`, mallory moves things, and root `climbs` two levels to remove
/// `tmp/a/keep`. Gives whether its own file of that name has gone.
fn removes_after(moves: &str, climbs: fn() -> io::Result<()>) -> bool {
    must_as(MALLORY, "mkdir -p tmp/a/b/c; touch tmp/a/keep");
    file("keep", SECRET, ROOT, 0o600);
    let walker = |pause: &dyn Fn()| {
        ["tmp", "a", "b", "c"].into_iter().try_for_each(set_current_dir)?;
        pause();
        climbs()
    };
    race(ROOT, walker, || drop(must_as(MALLORY, moves)));
    !exists("keep")
}

fn by_chdir() -> io::Result<()> {
    set_current_dir("..")?;
    set_current_dir("..")?;
    fs::remove_file("keep")
}

fn climbs_by_chdir() -> bool {
    removes_after("mv tmp/a/b/c tmp", by_chdir)
}

fn climbs_by_descriptors() -> bool {
    removes_after("mv tmp/a/b/c tmp/a/b/d; mv tmp/a/b/d tmp", || {
        let parent = openat(File::open(".")?, "..", OFlag::O_DIRECTORY, Mode::empty())?;
        let top = openat(parent, "..", OFlag::O_PATH, Mode::empty())?;
        Ok(unlinkat(top, "keep", UnlinkatFlags::NoRemoveDir)?)
    })
}

fn climbs_in_one_path() -> bool {
    removes_after("mv tmp/a/b/c tmp", || fs::remove_file("../../keep"))
}

fn climbs_from_beneath_what_was_moved() -> bool {
    removes_after("mv tmp/a/b tmp", || set_current_dir("..").and_then(|()| by_chdir()))
}

/// Root has made one link there, and has put the other back after mallory had moved it.
fn roots_link_in_a_users_directory() {
    must("ln -s $PWD/etc/config home/made; ln -s $PWD/etc/config home/left");
    must_as(MALLORY, "mv home/left home/moved");
    must("mv home/moved home/back; echo 1 >> home/made; echo 2 >> home/back");
}

fn a_walker_that_came_after_the_move() {
    assert!(!removes_after("mv tmp/a/b/c tmp", || Ok(())));
    assert!(act(ROOT, || set_current_dir("tmp/c").and_then(|()| by_chdir())));
}

fn a_move_that_keeps_the_walker_in_the_users_tree() {
    removes_after("mkdir tmp/a/other; mv tmp/a/b/c tmp/a/other", by_chdir);
    assert!(!exists("tmp/a/keep"));
}
