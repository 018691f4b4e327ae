//! Asks the kernel's programs for secrets about a file, by an open that they refuse.

use std::io;
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::{Context, Result};
use rustix::fs::{CWD, Mode, OFlags, open, openat};
use sxn_common::secrets::{PROBE_FLAGS, PROBED};

/// Only for root, and absolute paths. No link is followed. The unit's `RestrictSUIDSGID` rules out
/// `openat2`.
pub fn probe(path: &Path) -> io::Result<()> {
    let plain = OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let mut names = path.components();
    let passing = plain | OFlags::PATH | OFlags::DIRECTORY;
    let last = names.next_back();
    let directory = names.try_fold(open("/", passing, Mode::empty())?, |directory, name| {
        openat(directory, name.as_os_str(), passing, Mode::empty())
    })?;
    let name = last.ok_or(io::ErrorKind::NotFound)?.as_os_str();
    ask(directory, name.as_ref(), plain)
}

/// The same, but links are followed, so that the kernel can label what they lead to.
pub fn probe_through_links(path: &Path) -> io::Result<()> {
    ask(CWD, path, OFlags::CLOEXEC)
}

fn ask(directory: impl AsFd, path: &Path, flags: OFlags) -> io::Result<()> {
    match openat(directory, path, flags | OFlags::from_bits_retain(PROBE_FLAGS), Mode::empty()) {
        Err(error) if error.raw_os_error() == PROBED as i32 => Ok(()),
        Err(error) => Err(error.into()),
        Ok(_) => Err(io::Error::other("the kernel has let it through")),
    }
}

pub fn prove() -> Result<()> {
    probe("/".as_ref()).context("a test open was not refused by them")
}
