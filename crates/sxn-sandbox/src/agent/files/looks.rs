//! The calls that only look at a file.

use std::os::fd::OwnedFd;

use rustix::fs::inotify::{self, WatchFlags};
use rustix::fs::{self, Access, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;
use sxn_policy::sandbox::Rights;
use sxn_proc::link_to;

use crate::agent::call::{DONE, Notification, Reply, Result, done, fail, field};
use crate::agent::resolve::{Path, Place, kind_of};
use crate::plan::PROC;
use crate::plan::names::{self, within};
use crate::sys;

pub const XATTR_BYTES: usize = 65_536;
/// As many as the kernel follows.
const INTERPRETERS: usize = 4;

/// Under emulation, the user's own files belong to the starting ids. `at` is where the uid is.
fn put_status(call: &Notification, address: u64, status: &mut [u8], at: usize) -> Result<Reply> {
    if let Some(ids) = &call.agent.brief.ids {
        let owners = ids.shown([at, at + 4].map(|at| u32::from_ne_bytes(field(status, at))));
        status[at..at + 8].copy_from_slice(owners.map(u32::to_ne_bytes).as_flattened());
    }
    done(call.write(address, status))
}

pub fn stat(call: &Notification, mut path: Path, at: usize) -> Result<Reply> {
    let file = call.object(&mut path, Rights::NONE)?;
    let real = if path.is_held() { call.agent.shadows.status(&file) } else { None };
    let mut status = real.map_or_else(|| sys::stat(&file), Ok)?;
    put_status(call, call.arguments[at], &mut status, std::mem::offset_of!(libc::stat, st_uid))
}

pub fn statx(call: &Notification) -> Result<Reply> {
    let file = call.object(&mut call.path_at(1, call.int(2))?, Rights::NONE)?;
    let mut status = sys::statx(file, call.int(2), call.int(3) as u32)?;
    put_status(call, call.arguments[4], &mut status, std::mem::offset_of!(libc::statx, stx_uid))
}

pub fn statfs(call: &Notification) -> Result<Reply> {
    let status = sys::statfs(call.object(&mut call.path(0, 0)?, Rights::NONE)?)?;
    done(call.write(call.arguments[1], &status))
}

/// A question is no attempt, so a lack of rights is not noted as a refusal.
pub fn access(call: &Notification, mut path: Path, mode: i32) -> Result<Reply> {
    let file = call.object(&mut path, Rights::NONE)?;
    let mode = Access::from_bits_retain(mode as u32);
    if mode.is_empty() {
        return Ok(DONE);
    }
    fs::accessat(fs::CWD, link_to(&file), mode, AtFlags::EACCESS)?;
    let is_directory = kind_of(&file)?.is_dir();
    let pairs = [
        (Access::WRITE_OK, Rights::WRITE),
        (Access::READ_OK, Rights::READ),
        (Access::EXEC_OK, Rights::EXEC),
    ];
    // A directory that is visible can be entered.
    let asked =
        pairs[..if is_directory { 2 } else { 3 }].iter().filter(|(bit, _)| mode.contains(*bit));
    match asked.fold(Rights::NONE, |all, (_, rights)| all | *rights) {
        Rights::NONE => Ok(DONE),
        rights => done(call.object(&mut path, rights).map(drop).map_err(|_| Errno::ACCESS)),
    }
}

/// The path need not have been confirmed.
pub fn readlink(call: &Notification, mut path: Path, at: usize) -> Result<Reply> {
    let room =
        usize::try_from(call.int(at + 1)).ok().filter(|room| *room != 0).ok_or(Errno::INVAL)?;
    // `realpath` asks about every directory on its way. That one is there tells no more than
    // `O_PATH` does.
    if let Some(name) = path.plain()
        && !call.agent.brief.journal.is_learning
        && !(path.wants_directory() || call.agent.brief.duties.remaps)
        && within(&name, PROC).is_none()
        && call.rules().is_visible(&name)
        && names::read_link(&call.rules().host(&name)) == Ok(None)
    {
        return fail(Errno::INVAL);
    }
    call.confirm()?;
    let file = call.object(&mut path, Rights::NONE)?;
    if kind_of(&file)? != FileType::Symlink {
        return fail(Errno::INVAL);
    }
    let mut text = fs::readlinkat(&file, "", Vec::new())?.into_bytes();
    // Only /proc/self and /proc/thread-self read differently for the caller.
    if text.starts_with(std::process::id().to_string().as_bytes())
        && let Some(name) = call.name_of(&file)
    {
        text = call.link(&name)?.unwrap_or(text);
    }
    text.truncate(room);
    call.write(call.arguments[at], &text)?;
    Ok(Reply::Value(text.len() as i64))
}

/// `at` is the argument that has the buffer, which its size follows.
fn fill(
    call: &Notification,
    at: usize,
    read: impl FnOnce(&mut [u8]) -> Result<usize, Errno>,
) -> Result<Reply> {
    let mut buffer = vec![0; XATTR_BYTES];
    let length = read(&mut buffer)?;
    match call.arguments[at + 1] as usize {
        0 => {}
        room if room < length => return fail(Errno::RANGE),
        _ => call.write(call.arguments[at], &buffer[..length])?,
    }
    Ok(Reply::Value(length as i64))
}

pub fn get_xattr(call: &Notification, mut path: Path) -> Result<Reply> {
    let key = call.text(1)?;
    // ls asks each file for its ACL and its label, which say no more than its mode does.
    let rights = if key.starts_with(b"user.") { Rights::READ } else { Rights::NONE };
    let file = call.object(&mut path, rights)?;
    fill(call, 2, |buffer| fs::getxattr(link_to(&file), &key[..], buffer))
}

pub fn list_xattrs(call: &Notification, mut path: Path) -> Result<Reply> {
    let file = call.object(&mut path, Rights::NONE)?;
    fill(call, 1, |buffer| fs::listxattr(link_to(&file), buffer))
}

pub fn watch(call: &Notification) -> Result<Reply> {
    let events = WatchFlags::from_bits_retain(call.int(2) as u32);
    let how = if events.contains(WatchFlags::DONT_FOLLOW) { libc::AT_SYMLINK_NOFOLLOW } else { 0 };
    let file = call.object(&mut call.path(1, how)?, Rights::READ)?;
    let watch = inotify::add_watch(
        call.descriptor(call.int(0))?,
        link_to(&file),
        events - WatchFlags::DONT_FOLLOW,
    )?;
    Ok(Reply::Value(watch.into()))
}

pub fn getcwd(call: &Notification) -> Result<Reply> {
    let text = [names::path(&call.start(libc::AT_FDCWD)?), b"\0"].concat();
    if text.len() as u64 > call.arguments[1] {
        return fail(Errno::RANGE);
    }
    call.write(call.arguments[0], &text)?;
    Ok(Reply::Value(text.len() as i64))
}

/// The path after `#!`.
fn interpreter(script: &OwnedFd) -> Option<Vec<u8>> {
    let file = fs::open(link_to(script), OFlags::CLOEXEC, Mode::empty()).ok()?;
    let mut start = [0; 256];
    let length = rustix::io::read(file, &mut start).ok()?;
    let mut words = start[..length].strip_prefix(b"#!")?.split(u8::is_ascii_whitespace);
    words.find(|word| !word.is_empty()).map(<[u8]>::to_vec)
}

/// Only takes notes, for `learn` and for the list of refusals. Landlock decides, whatever is seen
/// here.
pub fn observe_exec(call: &Notification, path: Result<Path>) -> Result<Reply> {
    let observe = || {
        let mut path = path?;
        for _ in 0..=INTERPRETERS {
            let program = call.reach(&path, |place| {
                let name = match place {
                    Place::Named(name) => name.to_vec(),
                    Place::Held(file) => call.name_of(&file).ok_or(Errno::NOENT)?,
                };
                let program = names::pin(&call.rules().host(&name))?;
                if !kind_of(&program)?.is_file() {
                    return fail(Errno::NOEXEC);
                }
                call.judge(&name, Rights::EXEC)?;
                call.used_path(&name, Rights::READ | Rights::EXEC, false);
                Ok(program)
            })?;
            path = Path::new(libc::AT_FDCWD, interpreter(&program).unwrap_or_default(), 0)?;
        }
        Ok(())
    };
    _ = observe().map_err(|failure| call.note(failure));
    Ok(Reply::Run)
}
