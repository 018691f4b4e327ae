//! Has the kernel prove that it can stop a system call.
//!
//! A `mkdir` by root with the mode [`PROOF`] makes the process a *prover*. From then on the programs
//! doom that call of its, and a `getpgid` of that number, which no hook sees.

use std::fs;

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::sys::stat::Mode;
use nix::unistd::{Pid, getpgid, mkdir};
use sxn_common::calls::PROOF;

use crate::pins;

/// The names of the levers in `status`.
pub const OVERRIDE: &str = "override";
pub const LSM_AND_SIGNAL: &str = "lsm+signal";

/// Gives the strongest lever that has just stopped a call.
pub fn prove() -> Result<&'static str> {
    let folder = pins::root().join(format!("proof-{}", std::process::id()));
    for _ in 0..2 {
        match mkdir(&folder, Mode::from_bits_retain(PROOF)) {
            Ok(()) | Err(Errno::EEXIST) => fs::remove_dir(&folder)?,
            Err(Errno::EPERM) => {
                let overridden = getpgid(Some(Pid::from_raw(PROOF as i32))) == Err(Errno::EPERM);
                return Ok(if overridden { OVERRIDE } else { LSM_AND_SIGNAL });
            }
            Err(error) => return Err(error).context("cannot try a test call"),
        }
    }
    bail!("the kernel let a test call through")
}
