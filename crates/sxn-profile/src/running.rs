//! The code that running processes have mapped.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use nix::libc::PROT_EXEC;
use nix::unistd::getuid;
use sxn_proc::{Area, Fields};

use crate::elf::root::from_bytes;

/// Its program's path, even if that has been replaced.
pub fn program_of(pid: i32) -> Option<PathBuf> {
    let link = fs::read_link(format!("/proc/{pid}/exe")).ok()?;
    let link = link.as_os_str().as_encoded_bytes();
    Some(from_bytes(link.strip_suffix(b" (deleted)").unwrap_or(link)).into())
}

/// Whether a user has started it, who is neither root nor the caller.
fn is_strangers(pid: i32) -> bool {
    let is_stranger = |uid: u32| uid != 0 && uid != getuid().as_raw();
    let login = fs::read_to_string(format!("/proc/{pid}/loginuid")).ok();
    let login = login.and_then(|uid| uid.parse().ok()).filter(|uid| *uid != u32::MAX);
    let cgroups = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap_or_default();
    let is_service = cgroups.lines().any(|line| line.starts_with("0::/system.slice/"));
    let user = Fields::status(pid).and_then(|status| status.number("Uid"));
    login.is_some_and(is_stranger) || !is_service && user.is_ok_and(is_stranger)
}

/// None for a stranger's process, since anyone can preload a library.
pub fn files_mapped_by(pid: i32) -> impl Iterator<Item = PathBuf> {
    let areas = Area::all(pid).ok().filter(|_| !is_strangers(pid)).into_iter().flatten();
    let code = areas.filter(|area| area.protection & PROT_EXEC != 0 && area.name.starts_with(b"/"));
    code.map(|area| from_bytes(&area.name).into())
}

/// Whether it has code from before an update, which no analysis can read.
pub fn runs_replaced_code(pid: i32) -> bool {
    let is_replaced = |area: &Area| {
        area.protection & PROT_EXEC != 0 && area.is_deleted && from_bytes(&area.name).exists()
    };
    Area::all(pid).is_ok_and(|areas| areas.iter().any(is_replaced))
}

/// Those of all processes that run one of `programs`, as far as the caller may look at them.
pub fn files_of(programs: &[PathBuf]) -> BTreeSet<PathBuf> {
    let runs_one = |pid: &i32| program_of(*pid).is_some_and(|program| programs.contains(&program));
    sxn_proc::pids().filter(runs_one).flat_map(files_mapped_by).collect()
}
