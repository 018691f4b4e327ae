//! Gives the caller a shadow in the place of a secret file.
//!
//! `cp` refuses a file whose descriptor has another inode than its path. So a shadow gets one of
//! a few high descriptor numbers, at which the filter hands `fstat` to the agent.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::sync::Mutex;
use std::sync::atomic::{AtomicI32, Ordering};

use rustix::fs::{self, MemfdFlags, Mode, OFlags, SealFlags};
use rustix::io::Errno;
use sxn_proc::link_to;
use sxn_proxy::Vault;

use super::blobs::Blobs;
use crate::agent::call::{Failure, Notification, Result, fail};
use crate::plan::protections::Protection;
use crate::{locked, sys};

/// A multiple of their number, which is a power of two. They end where `select` does.
pub const FIRST_SLOT: i32 = 960;
const SLOTS: i32 = 64;
/// The shadow of a longer file is refused.
const FILE_BYTES: u64 = 64 << 20;

type Status = [u8; size_of::<libc::stat>()];

#[derive(Default)]
pub struct Shadows {
    /// The latest: the device and inode of each, and the status that it shows.
    statuses: Mutex<VecDeque<((u64, u64), Status)>>,
    next_slot: AtomicI32,
    pub(super) blobs: Blobs,
}

fn errno(error: std::io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

pub fn read_whole(file: &OwnedFd) -> Result<Vec<u8>> {
    if fs::fstat(file)?.st_size as u64 > FILE_BYTES {
        return fail(Errno::FBIG);
    }
    let mut content = Vec::new();
    File::from(file.try_clone().map_err(errno)?)
        .take(FILE_BYTES)
        .read_to_end(&mut content)
        .map_err(errno)?;
    Ok(content)
}

fn disguised(protection: Protection, name: &[u8], content: &[u8], vault: &Vault) -> Vec<u8> {
    match protection {
        Protection::Values => vault.fill_in(&sxn_shadow::values(name, content), content),
        Protection::Credentials => vault.fill_in(&sxn_shadow::credentials(name, content), content),
        _ => sxn_shadow::shadow(name, content),
    }
}

/// A file that has `content` for good, open for reading.
fn sealed(content: &[u8]) -> Result<OwnedFd> {
    let how = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let mut file = File::from(fs::memfd_create("shadow", how)?);
    file.write_all(content).map_err(errno)?;
    fs::fcntl_add_seals(
        &file,
        SealFlags::WRITE | SealFlags::GROW | SealFlags::SHRINK | SealFlags::SEAL,
    )?;
    // Landlock would let it be run.
    fs::fchmod(&file, Mode::RUSR)?;
    Ok(fs::open(link_to(&file), OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?)
}

fn identity(file: &OwnedFd) -> Result<(u64, u64)> {
    let status = fs::fstat(file)?;
    Ok((status.st_dev, status.st_ino))
}

impl Shadows {
    /// `real` is a regular file that is open for reading.
    pub fn make(
        &self,
        call: &Notification,
        protection: Protection,
        name: &[u8],
        real: OwnedFd,
    ) -> Result<OwnedFd> {
        let mut status = sys::stat(&real)?;
        let private = read_whole(&real)?;
        let mut content = disguised(protection, name, &private, &call.agent.brief.vault);
        if content != private {
            match super::git::content_for_git(call, name, &real, &private) {
                Some(committed) => content = committed?,
                None => {
                    self.blobs.note(call, name, &content)?;
                    if protection == Protection::Shadow {
                        call.agent.brief.journal.gave_shadow(name);
                    }
                }
            }
        }
        let shadow = sealed(&content)?;
        let size = std::mem::offset_of!(libc::stat, st_size);
        status[size..size + 8].copy_from_slice(&(content.len() as i64).to_ne_bytes());
        let mut statuses = locked(&self.statuses);
        statuses.truncate(SLOTS as usize - 1);
        statuses.push_front((identity(&shadow)?, status));
        Ok(shadow)
    }

    /// The status of the real file, if this is a shadow.
    pub fn status(&self, file: &OwnedFd) -> Option<Status> {
        let wanted = identity(file).ok()?;
        locked(&self.statuses).iter().find(|(own, _)| *own == wanted).map(|(_, status)| *status)
    }

    /// A number that the caller is not about to use for anything else.
    pub fn slot(&self, call: &Notification) -> Option<i32> {
        let is_free = |number| matches!(call.descriptor(number), Err(Failure::Plain(Errno::BADF)));
        // Two threads that ask at once get different ones.
        let slot = FIRST_SLOT + self.next_slot.fetch_add(1, Ordering::Relaxed).rem_euclid(SLOTS);
        let has_few_files =
            [FIRST_SLOT / 4, FIRST_SLOT / 2, FIRST_SLOT - 1].into_iter().all(is_free);
        (has_few_files && is_free(slot)).then_some(slot)
    }
}
