//! Pinned links, each of which keeps one program at its hook.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use aya::programs::links::{FdLink, PinnedLink};
use aya::programs::{ProgramFd, loaded_links, loaded_programs};

use crate::migration;
use crate::pins::{self, gone};

pub fn open(pin: &Path) -> Result<FdLink> {
    let link = PinnedLink::from_pin(pin).with_context(|| format!("cannot open {}", pin.display()));
    Ok(link?.into())
}

/// Opens a loaded program.
pub fn program(id: u32) -> Result<ProgramFd> {
    let mut cause = anyhow!("it has gone");
    for program in loaded_programs() {
        match program {
            Ok(program) if program.id() == id => return Ok(program.fd()?),
            Ok(_) => {}
            // This may be another program, which has just gone.
            Err(error) => cause = error.into(),
        }
    }
    Err(cause.context("cannot open a program"))
}

/// Removes directories of pinned links. Returns once the kernel has detached their programs, and
/// those of the links with the ids in `closed`.
pub fn detach(directories: &[PathBuf], mut closed: Vec<u32>) -> Result<()> {
    for directory in directories {
        // What cannot be opened is no link, so there is nothing to wait for.
        for link in pins::paths_in(directory)?.iter().flat_map(|pin| open(pin)) {
            closed.push(link.info()?.id());
        }
        gone(fs::remove_dir_all(directory))?;
    }
    closed.extend(migration::remove_unused_hubs()?);
    if !closed.is_empty() {
        wait_until_detached(&closed);
    }
    Ok(())
}

/// The kernel detaches a link a moment after its last pin has gone. A hung daemon holds its links,
/// so the wait has an end.
fn wait_until_detached(links: &[u32]) {
    for _ in 0..250 {
        // A link that is on its way out is listed, but can no longer be opened.
        if loaded_links().all(|link| link.is_ok_and(|link| !links.contains(&link.id()))) {
            break;
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}
