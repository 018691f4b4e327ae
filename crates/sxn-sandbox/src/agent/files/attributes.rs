//! The calls that change a file without opening it.

use std::os::fd::OwnedFd;

use rustix::fs::{
    self, AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid, XattrFlags,
};
use rustix::io::Errno;
use sxn_policy::sandbox::Rights;
use sxn_proc::link_to;

use super::looks::XATTR_BYTES;
use crate::agent::call::{Failure, Notification, Reply, Result, done, fail, field};
use crate::agent::resolve::{Path, kind_of};
use crate::journal::Need;

/// The right to write to a device is not one to change its mode.
fn changeable(call: &Notification, mut path: Path) -> Result<OwnedFd> {
    let file = call.object(&mut path, Rights::WRITE)?;
    match kind_of(&file)? {
        FileType::CharacterDevice | FileType::BlockDevice => fail(Errno::PERM),
        _ => Ok(file),
    }
}

pub fn chmod(call: &Notification, path: Path, mode: i32) -> Result<Reply> {
    let file = match changeable(call, path) {
        Err(Failure::Refused(Need::Path(name, _), _))
            if let Some(reply) = super::git::chmod(call, &name, mode as u32) =>
        {
            return Ok(reply);
        }
        file => file?,
    };
    if kind_of(&file)? == FileType::Symlink {
        return fail(Errno::OPNOTSUPP);
    }
    call.note_mode(mode as u32);
    done(fs::chmod(link_to(&file), Mode::from_raw_mode(mode as u32)))
}

/// `at` is the argument that has the user, which the group follows.
pub fn chown(call: &Notification, path: Path, at: usize) -> Result<Reply> {
    let owners = [at, at + 1].map(|at| call.int(at) as u32);
    let owners = call.agent.brief.ids.as_ref().map_or(owners, |ids| ids.real(owners));
    let [user, group] = owners.map(|id| Some(id).filter(|id| *id != u32::MAX));
    done(fs::chownat(
        changeable(call, path)?,
        "",
        user.map(Uid::from_raw),
        group.map(Gid::from_raw),
        AtFlags::EMPTY_PATH,
    ))
}

pub fn truncate(call: &Notification) -> Result<Reply> {
    let file = changeable(call, call.path(0, 0)?)?;
    match kind_of(&file)? {
        FileType::RegularFile => {
            let file = fs::open(link_to(&file), OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
            done(fs::ftruncate(file, call.arguments[1]))
        }
        FileType::Directory => fail(Errno::ISDIR),
        _ => fail(Errno::INVAL),
    }
}

/// What a call's two times are given in.
#[derive(Clone, Copy, PartialEq)]
pub enum Times {
    Seconds,
    Micro,
    Nano,
}

pub fn set_times(call: &Notification, path: Path, at: usize, unit: Times) -> Result<Reply> {
    let size = if unit == Times::Seconds { 8 } else { 16 };
    let given =
        (call.arguments[at] != 0).then(|| call.read(call.arguments[at], 2 * size)).transpose()?;
    let [last_access, last_modification] = [0, size].map(|start| {
        let Some(bytes) = &given else { return Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW } };
        let [tv_sec, part] =
            [0, 8].map(|at| i64::from_ne_bytes(field(&bytes[start..start + size], at)));
        Timespec {
            tv_sec,
            tv_nsec: if unit == Times::Micro { part.saturating_mul(1000) } else { part },
        }
    });
    let times = Timestamps { last_access, last_modification };
    done(fs::utimensat(changeable(call, path)?, "", &times, AtFlags::EMPTY_PATH))
}

pub fn set_xattr(call: &Notification, path: Path) -> Result<Reply> {
    let size = usize::try_from(call.arguments[3]).ok().filter(|size| *size <= XATTR_BYTES);
    let key = call.text(1)?;
    let value = call.read(call.arguments[2], size.ok_or(Errno::TOOBIG)?)?;
    let file = changeable(call, path)?;
    let flags = XattrFlags::from_bits_retain(call.int(4) as u32);
    done(fs::setxattr(link_to(&file), &key[..], &value, flags))
}

pub fn remove_xattr(call: &Notification, path: Path) -> Result<Reply> {
    let key = call.text(1)?;
    let file = changeable(call, path)?;
    done(fs::removexattr(link_to(&file), &key[..]))
}
