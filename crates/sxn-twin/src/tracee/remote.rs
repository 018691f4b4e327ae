//! A tracee's files on a filesystem that can stop answering, such as NFS or FUSE. All pairs share
//! one thread, so that thread leaves such a file to another, and gives up the one pair if it takes
//! too long.

use std::collections::BTreeMap;
use std::fs::File;
use std::time::Duration;
use std::{io, thread};

use rustix::fs::{AtFlags, StatxFlags, statx};
use sxn_host::{mounts, stall};

/// The other pairs wait so long, once for each filesystem that stops.
const STALL_TIMEOUT: Duration = Duration::from_secs(3);
/// A filesystem without a block device has a device number below this.
const FIRST_BLOCK_DEVICE: u32 = 1 << 20;

/// Whether each device that has been met may stall.
#[derive(Default)]
pub struct Devices(BTreeMap<u32, bool>);

impl Devices {
    /// `tid` is a thread that has a file on `device`.
    pub fn may_stall(&mut self, device: u32, tid: i32) -> io::Result<bool> {
        if device >= FIRST_BLOCK_DEVICE {
            return Ok(false);
        }
        if !self.0.contains_key(&device) {
            for mount in mounts::of(&tid.to_string())? {
                let may_stall = mount.may_stall() && !mount.is_virtual();
                *self.0.entry(mount.superblock()).or_default() |= may_stall;
            }
        }
        // That of a pipe or a socket is mounted nowhere.
        Ok(*self.0.entry(device).or_default())
    }
}

/// Asks the file's filesystem nothing.
pub fn device_of(file: &File) -> io::Result<u32> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    let status = statx(file, "", flags, StatxFlags::empty())?;
    Ok(sxn_proc::kernel_device((status.stx_dev_major, status.stx_dev_minor)))
}

/// Does `work`, which may wait for `device`.
pub fn limit<T: Send + 'static>(
    device: u32,
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    stall::limit(&format!("device {device}"), STALL_TIMEOUT, work)?
}

/// A file that is closed on a thread of its own. On FUSE even a close waits for the server.
struct ClosedElsewhere(Option<File>);

impl Drop for ClosedElsewhere {
    fn drop(&mut self) {
        if let Some(file) = self.0.take() {
            // Without a thread, it is closed here after all.
            _ = thread::Builder::new().spawn(move || drop(file));
        }
    }
}

/// Gives `file` back if its filesystem answers what the tracer is going to ask of it.
pub fn if_it_answers(file: File, device: u32) -> io::Result<File> {
    let held = ClosedElsewhere(Some(file));
    let mut held = limit(device, move || {
        if let Some(file) = &held.0 {
            file.try_clone()?.metadata()?;
        }
        Ok(held)
    })?;
    held.0.take().ok_or(io::ErrorKind::NotFound.into())
}
