//! The filesystem test programs that `tx::conformance` runs.

use std::path::PathBuf;

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::cache;

/// Each is a crate with a program of the same name.
const CRATES: [(&str, &str); 2] = [("pjdfstest", "0.2.2"), ("fsx", "0.3.2")];

/// The programs, built on first use.
pub fn programs(sh: &Shell) -> Result<Vec<PathBuf>> {
    let mut programs = Vec::new();
    for (name, version) in CRATES {
        let directory = cache::entry(sh, &format!("{name}-{version}"), |directory| {
            cmd!(sh, "cargo install --quiet --locked --root {directory} {name}@{version}").run()?;
            Ok(())
        })?;
        programs.push(directory.join("bin").join(name));
    }
    Ok(programs)
}
