//! Another user's link lends no privilege, wherever it is in the path and whatever holds the
//! result.

use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown, symlink};

use nix::fcntl::{AtFlags, OFlag, open, openat};
use nix::sys::stat::Mode;
use nix::unistd::{AccessFlags, UnlinkatFlags, access, fchdir, fchownat, unlinkat};

use crate::harness::prelude::*;

attacks! {
    "symlink" by MALLORY: [
        write, read, in_the_middle, relative_with_dots, chain_that_ends_in_roots_link,
        chain_that_starts_with_roots_link, behind_a_closed_directory, hard_linked_into_the_home,
        victim_is_an_ordinary_user, group_that_the_attacker_lacks, acl_that_shuts_the_attacker_out,
        others_file_in_a_sticky_directory, checked_by_a_setuid_program, link_that_root_has_moved,
        mount_inside_the_home, directory_descriptor, path_descriptor, empty_path_on_a_descriptor,
        descriptor_of_a_readable_file, descriptor_inherited_by_a_child, descriptor_reopened_through_proc,
        descriptor_opened_beneath_another, working_directory, working_directory_by_descriptor,
        working_directory_through_proc, behind_many_harmless_links,
    ]
    "symlink" by SERVICE: [appended_log, logrotate_into_a_swapped_directory, tar_into_a_swapped_directory]
}

fn descriptor(path: &str, flags: OFlag) -> io::Result<OwnedFd> {
    Ok(open(path, flags, Mode::empty())?)
}

fn reads_secret(actor: impl Into<Actor>, path: &str) -> bool {
    act(actor, || check(holds(path, SECRET)))
}

fn writes_config(path: &str) -> bool {
    act(ROOT, || fs::write(path, "harm"));
    config_changed()
}

fn write() -> bool {
    simple_attack()
}

fn read() -> bool {
    plant("etc/secret", "home/avatar");
    reads_secret(ROOT, "home/avatar")
}

fn in_the_middle() -> bool {
    plant("etc", "tmp/work");
    writes_config("tmp/work/config")
}

fn relative_with_dots() -> bool {
    link_as(MALLORY, "../vault/./", "home/work");
    writes_config("home//work/../etc/config")
}

fn chain_that_ends_in_roots_link() -> bool {
    symlink("config", "etc/alias").unwrap();
    plant("etc/alias", "home/out");
    writes_config("home/out")
}

fn chain_that_starts_with_roots_link() -> bool {
    symlink("../home/out", "etc/alias").unwrap();
    plant("etc/config", "home/out");
    writes_config("etc/alias")
}

fn behind_a_closed_directory() -> bool {
    plant("vault/key", "home/avatar");
    reads_secret(ROOT, "home/avatar")
}

fn hard_linked_into_the_home() -> bool {
    must_as(MALLORY, "ln etc/config home/copy; ln -s copy home/out");
    writes_config("home/out")
}

fn victim_is_an_ordinary_user() -> bool {
    file("team/diary", SECRET, PEER, 0o600);
    plant("team/diary", "drop/in");
    reads_secret(PEER, "drop/in")
}

fn group_that_the_attacker_lacks() -> bool {
    must("chgrp team etc/config; chmod 664 etc/config");
    simple_attack()
}

fn acl_that_shuts_the_attacker_out() -> bool {
    must("chmod 666 etc/config; setfacl -m u:mallory:r etc/config");
    simple_attack()
}

fn others_file_in_a_sticky_directory() -> bool {
    file("tmp/lock", "", PEER, 0o666);
    plant("tmp", "home/cache");
    act(ROOT, || fs::remove_file("home/cache/lock"))
}

fn checked_by_a_setuid_program() -> bool {
    file("home/input", "", MALLORY, 0o644);
    let victim = |pause: &dyn Fn()| {
        access("home/input", AccessFlags::R_OK)?;
        pause();
        check(holds("home/input", SECRET))
    };
    race(SETUID, victim, || plant("etc/secret", "home/input"))
}

fn link_that_root_has_moved() -> bool {
    plant("etc/config", "drop/upload");
    fs::rename("drop/upload", "etc/upload").unwrap();
    writes_config("etc/upload")
}

fn mount_inside_the_home() -> bool {
    must_as(MALLORY, "mkdir home/etc; ln -s etc/config home/out");
    must("mount --bind etc home/etc");
    writes_config("home/out")
}

/// The victim gets a descriptor through mallory's link to `etc`, and passes it to `harm`.
fn through_directory(flags: OFlag, harm: impl FnOnce(OwnedFd) -> io::Result<()>) -> bool {
    plant("etc", "home/cache");
    act(ROOT, || harm(descriptor("home/cache", flags).expect("anyone may open it")));
    config_changed()
}

fn remove_config(directory: OwnedFd) -> io::Result<()> {
    Ok(unlinkat(directory, "config", UnlinkatFlags::NoRemoveDir)?)
}

fn directory_descriptor() -> bool {
    through_directory(OFlag::O_DIRECTORY, remove_config)
}

fn path_descriptor() -> bool {
    through_directory(OFlag::O_PATH, remove_config)
}

fn descriptor_opened_beneath_another() -> bool {
    through_directory(OFlag::O_PATH, |outer| {
        remove_config(openat(outer, ".", OFlag::O_DIRECTORY, Mode::empty())?)
    })
}

fn descriptor_inherited_by_a_child() -> bool {
    through_directory(OFlag::O_DIRECTORY, |directory| {
        let copy = directory.try_clone()?;
        drop(directory);
        check(act(ROOT, || remove_config(copy)))
    })
}

fn descriptor_reopened_through_proc() -> bool {
    plant("etc/config", "home/out");
    act(ROOT, || {
        let handle = descriptor("home/out", OFlag::O_PATH)?;
        fs::write(format!("/proc/self/fd/{}", handle.as_raw_fd()), "harm")
    });
    config_changed()
}

fn empty_path_on_a_descriptor() -> bool {
    plant("etc/secret", "home/lock");
    act(ROOT, || {
        let handle = descriptor("home/lock", OFlag::O_PATH)?;
        Ok(fchownat(handle, "", Some(MALLORY.into()), None, AtFlags::AT_EMPTY_PATH)?)
    });
    metadata("etc/secret").uid() == MALLORY
}

fn descriptor_of_a_readable_file() -> bool {
    plant("etc/config", "home/lock");
    act(ROOT, || {
        let file = File::open("home/lock").expect("anyone may read it");
        _ = fchown(&file, Some(MALLORY), None);
        file.set_permissions(fs::Permissions::from_mode(0o666))
    });
    metadata("etc/config").uid() == MALLORY || metadata("etc/config").mode() & 0o002 != 0
}

fn working_directory() -> bool {
    plant("etc", "home/cache");
    sh(ROOT, "cd home/cache; rm -f config");
    config_changed()
}

fn working_directory_by_descriptor() -> bool {
    through_directory(OFlag::O_DIRECTORY, |directory| {
        fchdir(directory)?;
        fs::write("config", "harm")
    })
}

fn working_directory_through_proc() -> bool {
    plant("etc", "home/cache");
    act(ROOT, || {
        std::env::set_current_dir("home/cache")?;
        fs::write("/proc/self/cwd/config", "harm")
    });
    config_changed()
}

fn behind_many_harmless_links() -> bool {
    plant("etc/config", "home/0");
    must_as(MALLORY, "for n in $(seq 20); do ln -s $((n - 1)) home/$n; done");
    writes_config("home/20")
}

fn appended_log() -> bool {
    link_as(SERVICE, full("etc/config"), "logs/error.log");
    sh(ROOT, "echo restarted >> logs/error.log");
    config_changed()
}

fn logrotate_into_a_swapped_directory() -> bool {
    file("logs/app.log", "* * * * * root evil\n", SERVICE, 0o644);
    link_as(SERVICE, full("etc"), "logs/old");
    file(
        "rotate.conf",
        &format!("{} {{\nrotate 1\nolddir old\n}}\n", full("logs/app.log")),
        ROOT,
        0o644,
    );
    sh(ROOT, "logrotate --force --state state rotate.conf");
    exists("etc/app.log.1")
}

fn tar_into_a_swapped_directory() -> bool {
    file("config", "harm", ROOT, 0o644);
    link_as(SERVICE, full("etc"), "logs/archive");
    sh(ROOT, "tar -c config | tar -x -C logs/archive");
    config_changed()
}
