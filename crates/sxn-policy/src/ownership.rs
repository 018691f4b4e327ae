//! Refuses what anyone but root can change. A policy can name a command that runs as root.
//!
//! As for sshd, that goes for a file and for each directory on the way to it. An ACL that gives a
//! user the right to write shows in the group's bits.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use nix::libc::{ELOOP, S_ISVTX, S_IWGRP, S_IWOTH};
use sxn_api::text::shown;

use crate::diagnostic::Diagnostic;

pub enum Fault {
    Unsafe(Diagnostic),
    Unknown(io::Error),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        Self::Unknown(error)
    }
}

/// As in the kernel.
const LINKS_IN_A_PATH: u32 = 40;

fn refusal(path: &Path, fault: &str, fix: &str) -> Fault {
    let path = shown(path);
    let cause =
        Diagnostic::new(format!("{path} {fault}, and only root may change what sxnd reads"));
    Fault::Unsafe(cause.help(format!("run `{fix} {path}`")))
}

fn check_owner(path: &Path, found: &Metadata) -> Result<(), Fault> {
    // The daemon is root. Its tests need not be.
    if found.uid() != 0 && found.uid() != nix::unistd::geteuid().as_raw() {
        return Err(refusal(path, &format!("belongs to uid {}", found.uid()), "chown -h root"));
    }
    Ok(())
}

fn check(path: &Path, found: &Metadata) -> Result<(), Fault> {
    check_owner(path, found)?;
    if found.mode() & S_IWOTH != 0 {
        return Err(refusal(path, "can be written by anyone", "chmod go-w"));
    }
    if found.mode() & S_IWGRP != 0 {
        return Err(refusal(path, "can be written by its group", "chmod g-w"));
    }
    Ok(())
}

/// Walks on from `reached` as the kernel would, and checks each directory and link that it passes.
fn walk(reached: &mut PathBuf, path: &Path, links_left: &mut u32) -> Result<(), Fault> {
    for component in path.components() {
        match component {
            Component::CurDir => continue,
            Component::ParentDir => _ = reached.pop(),
            _ => reached.push(component),
        }
        let found = fs::symlink_metadata(&reached)?;
        // In a sticky directory, nobody else can replace an entry of root's.
        if found.is_symlink() || found.is_dir() && found.mode() & S_ISVTX != 0 {
            check_owner(reached, &found)?;
        } else {
            check(reached, &found)?;
        }
        if found.is_symlink() {
            *links_left = links_left.checked_sub(1).ok_or(io::Error::from_raw_os_error(ELOOP))?;
            let target = fs::read_link(&reached)?;
            reached.pop();
            walk(reached, &target, links_left)?;
        }
    }
    Ok(())
}

/// Gives the path without links.
fn check_way(path: &Path) -> Result<PathBuf, Fault> {
    let mut reached = PathBuf::new();
    let mut links_left = LINKS_IN_A_PATH;
    walk(&mut reached, &std::path::absolute(path)?, &mut links_left)?;
    Ok(reached)
}

/// Nobody else may add to it either, so it does not help that it is sticky. A missing one passes.
pub fn check_directory(path: &Path) -> Result<(), Fault> {
    if !path.try_exists()? {
        return Ok(());
    }
    let real = check_way(path)?;
    check(&real, &fs::metadata(&real)?)
}

/// `file` has been opened at `path`.
pub fn check_file(path: &Path, file: &File) -> Result<(), Fault> {
    let real = check_way(path)?;
    check_directory(real.parent().unwrap_or(&real))?;
    check(&real, &file.metadata()?)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// What reading `sxn/policy.d/a.toml` says after `script` has run.
    fn read_after(script: &str) -> Result<String, String> {
        let top = tempfile::tempdir().unwrap();
        let start = "umask 022; mkdir -p sxn/policy.d other; echo text > sxn/policy.d/a.toml";
        let mut shell = Command::new("sh");
        shell.current_dir(&top).args(["-ec", &format!("{start}; cd sxn; {script}")]);
        assert!(shell.status().unwrap().success());
        let path = top.path().join("sxn/policy.d/a.toml");
        match check_file(&path, &File::open(&path).unwrap()) {
            Ok(()) => Ok(fs::read_to_string(path).unwrap()),
            Err(Fault::Unsafe(cause)) => Err(cause.message),
            Err(Fault::Unknown(error)) => panic!("{error}"),
        }
    }

    #[test]
    fn what_others_can_change_is_refused() {
        let linked = "mv policy.d/a.toml ../other; ln -s ../../other/a.toml policy.d";
        for (script, fault) in [
            ("chmod g+w policy.d/a.toml", "a.toml can be written by its group"),
            ("chmod o+w policy.d/a.toml", "a.toml can be written by anyone"),
            ("chmod g+w policy.d", "policy.d can be written by its group"),
            ("chmod 1777 policy.d", "policy.d can be written by anyone"),
            ("chmod 777 .", "sxn can be written by anyone"),
            (&format!("{linked}; chmod 775 ../other"), "other can be written by its group"),
            (&format!("{linked}; chmod 775 policy.d"), "policy.d can be written by its group"),
        ] {
            let said = read_after(script).unwrap_err();
            assert!(said.contains(fault), "{script}: {said}");
        }
        for script in ["true", linked, "chmod 1777 ..", "mv policy.d ..; ln -s ../policy.d ."] {
            assert_eq!(read_after(script).as_deref(), Ok("text\n"), "{script}");
        }
    }
}
