//! Has the kernel prove that it can stop a system call.
//!
//! A `mkdir` by root with the mode [`PROOF`] makes the process a *prover*. From then on the
//! programs doom that call of its, and a `getpgid` of that number, which no hook sees.

use std::fs;

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::sys::stat::Mode;
use nix::unistd::{Pid, getpgid, mkdir};
use sxn_common::calls::PROOF;

use crate::pins;

/// The names of the levers in `status`.
pub const OVERRIDE: &str = "override";
pub const LSM_AND_SIGNAL: &str = "lsm+signal";

/// The same call to the kernel and to any other filter, but not to sxn.
const CONTROL: u32 = PROOF ^ 1 << 16;

/// Gives the strongest lever that has just stopped a call.
pub fn prove() -> Result<&'static str> {
    let directory = pins::root().join(format!("proof-{}", std::process::id()));
    let mkdir_is_refused = |mode| match mkdir(&directory, Mode::from_bits_retain(mode)) {
        Ok(()) | Err(Errno::EEXIST) => fs::remove_dir(&directory).map(|()| false),
        Err(Errno::EPERM) => Ok(true),
        Err(error) => Err(error.into()),
    };
    let mkdir_is_refused = |mode| mkdir_is_refused(mode).context("cannot try a test call");
    let getpgid_is_refused =
        |pid: u32| getpgid(Some(Pid::from_raw(pid as i32))) == Err(Errno::EPERM);
    if mkdir_is_refused(PROOF)? || mkdir_is_refused(PROOF)? {
        ensure!(!mkdir_is_refused(CONTROL)?, "something else refuses the test call");
        let overridden = getpgid_is_refused(PROOF) && !getpgid_is_refused(CONTROL);
        return Ok(if overridden { OVERRIDE } else { LSM_AND_SIGNAL });
    }
    bail!("the kernel let a test call through")
}
