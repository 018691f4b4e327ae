//! The code that running processes have mapped.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use nix::libc::PROT_EXEC;
use sxn_proc::Area;

use crate::elf::root::from_bytes;

/// Its program's path, even if that has been replaced.
pub fn program_of(pid: i32) -> Option<PathBuf> {
    let link = fs::read_link(format!("/proc/{pid}/exe")).ok()?;
    let link = link.as_os_str().as_encoded_bytes();
    Some(from_bytes(link.strip_suffix(b" (deleted)").unwrap_or(link)).into())
}

pub fn files_mapped_by(pid: i32) -> impl Iterator<Item = PathBuf> {
    let areas = Area::all(pid).unwrap_or_default().into_iter();
    let code = areas.filter(|area| area.protection & PROT_EXEC != 0 && area.name.starts_with(b"/"));
    code.map(|area| from_bytes(&area.name).into())
}

/// Those of all processes that run one of `programs`, as far as the caller may look at them.
pub fn files_of(programs: &[PathBuf]) -> BTreeSet<PathBuf> {
    let runs_one = |pid: &i32| program_of(*pid).is_some_and(|program| programs.contains(&program));
    sxn_proc::pids().filter(runs_one).flat_map(files_mapped_by).collect()
}
