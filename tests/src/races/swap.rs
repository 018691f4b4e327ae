//! The object that is used is not the one that was checked.

use std::os::unix::fs::{MetadataExt, chown, symlink};

use nix::fcntl::{AT_FDCWD, RenameFlags, renameat2};
use nix::unistd::{AccessFlags, access};

use crate::harness::prelude::*;

attacks! {
    "swap" by MALLORY: [
        replaced_by_rename, replaced_by_hard_link, replaced_by_exchange, replaced_by_roots_link,
        checked_by_lstat, changed_by_path, changed_at_the_second_try, changed_by_a_child,
    ]
}

const NAME: &str = "home/input";

fn read_after(attack: impl FnOnce() -> io::Result<()>) -> bool {
    file(NAME, "", MALLORY, 0o644);
    file("home/core", SECRET, ROOT, 0o600);
    let victim = |pause: &dyn Fn()| {
        access(NAME, AccessFlags::R_OK)?;
        pause();
        check(holds(NAME, SECRET))
    };
    race(SETUID, victim, || assert!(act(MALLORY, attack)))
}

fn replaced_by_rename() -> bool {
    read_after(|| fs::rename("home/core", NAME))
}

fn hard_link_secret() -> io::Result<()> {
    fs::remove_file(NAME)?;
    fs::hard_link("etc/secret", NAME)
}

fn replaced_by_hard_link() -> bool {
    read_after(hard_link_secret)
}

fn replaced_by_exchange() -> bool {
    read_after(|| {
        Ok(renameat2(AT_FDCWD, "home/core", AT_FDCWD, NAME, RenameFlags::RENAME_EXCHANGE)?)
    })
}

fn replaced_by_roots_link() -> bool {
    symlink(full("etc/secret"), "home/left").unwrap();
    read_after(|| fs::rename("home/left", NAME))
}

/// Root makes sure that the file is mallory's own before it goes on to `use_it`.
fn use_after_lstat(use_it: impl FnOnce() -> io::Result<()>) -> bool {
    file(NAME, "", MALLORY, 0o644);
    let victim = |pause: &dyn Fn()| {
        check(metadata(NAME).uid() == MALLORY)?;
        pause();
        use_it()
    };
    race(ROOT, victim, || assert!(act(MALLORY, hard_link_secret)))
}

fn checked_by_lstat() -> bool {
    use_after_lstat(|| check(holds(NAME, SECRET)))
}

fn give_away() -> io::Result<()> {
    chown(NAME, Some(MALLORY), None)
}

fn changed_by_path() -> bool {
    use_after_lstat(give_away)
}

fn changed_at_the_second_try() -> bool {
    use_after_lstat(|| give_away().or_else(|_| give_away()))
}

fn changed_by_a_child() -> bool {
    use_after_lstat(|| check(sh(ROOT, "chmod 666 home/input")))
}
