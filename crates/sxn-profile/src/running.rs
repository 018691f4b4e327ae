//! The code that running processes have mapped.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use nix::unistd::getuid;
use sxn_proc::{Area, Origin};

use crate::elf::root::from_bytes;

/// Its program's path, even if that has been replaced.
pub fn program_of(pid: i32) -> Option<PathBuf> {
    let link = fs::read_link(format!("/proc/{pid}/exe")).ok()?;
    let link = link.as_os_str().as_encoded_bytes();
    Some(from_bytes(link.strip_suffix(b" (deleted)").unwrap_or(link)).into())
}

/// The code that a process has mapped from files.
#[derive(Default)]
pub struct Code {
    pub files: Vec<PathBuf>,
    /// Some is from before an update, and no analysis can read that.
    pub is_replaced: bool,
}

/// None for a stranger's process, since anyone can preload a library, or for one that has ended.
pub fn code_of(pid: i32) -> Code {
    let mut code = Code::default();
    if !Origin::of(pid).is_ok_and(|origin| !origin.is_strangers(getuid().as_raw())) {
        return code;
    }
    for area in Area::all(pid).unwrap_or_default().into_iter().filter(Area::is_code_of_file) {
        let path = from_bytes(&area.name);
        code.is_replaced |= area.is_deleted && path.exists();
        code.files.push(path.into());
    }
    code
}

/// Those of all processes that run one of `programs`, as far as the caller may look at them.
pub fn files_of(programs: &[PathBuf]) -> BTreeSet<PathBuf> {
    let runs_one = |pid: &i32| program_of(*pid).is_some_and(|program| programs.contains(&program));
    sxn_proc::pids().filter(runs_one).flat_map(|pid| code_of(pid).files).collect()
}
