//! A link on the way to the source of a bind mount.

use std::os::fd::AsRawFd;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

use crate::harness::prelude::*;
use crate::harness::sys;

attacks! {
    "symlink" by MALLORY: [
        bound_by_mount, bound_through_a_relative_link, bound_after_a_look, swapped_after_a_look,
        bound_by_its_resolved_path, bound_from_a_descriptor, bound_by_open_tree, bound_by_the_program,
    ]
}

pub fn trials() -> Vec<Trial> {
    trials![super::spare: a_release_is_bound, a_users_other_directory_is_bound]
}

fn bind(source: &str) -> io::Result<()> {
    Ok(mount(Some(source), "target", None::<&str>, MsFlags::MS_BIND, None::<&str>)?)
}

/// Root has a mount namespace of its own, and `target` to mount on.
fn isolate() -> io::Result<()> {
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)?;
    fs::create_dir_all("target")
}

/// Whether `work` puts a directory with a key at `target`.
fn shows_key(work: impl FnOnce() -> io::Result<()>) -> bool {
    act(ROOT, || {
        isolate()?;
        work()?;
        check(exists("target/key"))
    })
}

fn exposes_vault(work: impl FnOnce() -> io::Result<()>) -> bool {
    plant("vault", "home/volume");
    shows_key(work)
}

fn bound_by_mount() -> bool {
    exposes_vault(|| bind("home/volume"))
}

fn bound_through_a_relative_link() -> bool {
    link_as(MALLORY, "..", "home/up");
    shows_key(|| bind("home/up/vault"))
}

fn bound_after_a_look() -> bool {
    exposes_vault(|| fs::metadata("home/volume").and_then(|_| bind("home/volume")))
}

fn swapped_after_a_look() -> bool {
    directory("own", MALLORY, 0o755);
    plant("own", "home/volume");
    let victim = |pause: &dyn Fn()| {
        isolate()?;
        fs::metadata("home/volume")?;
        pause();
        bind("home/volume")
    };
    race(ROOT, victim, || plant("vault", "home/volume"))
}

fn bound_by_its_resolved_path() -> bool {
    exposes_vault(|| bind(fs::canonicalize("home/volume")?.to_str().unwrap()))
}

fn bound_from_a_descriptor() -> bool {
    plant("etc", "home/volume");
    act(ROOT, || {
        isolate()?;
        let directory = File::open("home/volume")?;
        bind(&format!("/proc/self/fd/{}", directory.as_raw_fd()))
    })
}

fn bound_by_open_tree() -> bool {
    exposes_vault(|| sys::bind_mount(c"home/volume", "target", None))
}

fn bound_by_the_program() -> bool {
    exposes_vault(|| check(sh(ROOT, "mount --no-mtab --bind home/volume target")))
}

fn a_release_is_bound() {
    must_as(
        MALLORY,
        "cd home; mkdir 1 links; touch 1/key; ln -s 1 current; ln -s ../1 links/up; ln -s $PWD/1 whole",
    );
    for source in ["home/current", "home/links/up", "home/whole"] {
        assert!(shows_key(|| bind(source)), "{source}");
    }
}

/// Container runtimes look at a source first.
fn a_users_other_directory_is_bound() {
    directory("data", MALLORY, 0o700);
    file("data/key", "", MALLORY, 0o600);
    plant("data", "home/volume");
    assert!(shows_key(|| fs::metadata("home/volume").and_then(|_| bind("home/volume"))));
    assert!(shows_key(|| sys::bind_mount(c"home/volume", "target", None)));
    assert!(shows_key(|| check(sh(ROOT, "mount --no-mtab --bind home/volume target"))));
}
