//! Lets git change a repository's configuration where the change can run nothing, and keeps it from
//! committing a shadow.

use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;
use sxn_policy::sandbox::Rights;
use sxn_proc::link_to;

use super::shadows::read_whole;
use crate::agent::call::{DONE, Failure, Notification, Reply, Result, fail};
use crate::agent::resolve::{Entry, kind_of};
use crate::journal::Need;
use crate::locked;
use crate::plan::{git_config, names};

/// The agent's copy. The sandbox can change no name in `.git` that starts so.
const STAGED: &str = "config.sxn";

/// Whether only its protection keeps `name` from being changed.
pub fn is_configuration(call: &Notification, name: &[u8]) -> bool {
    call.protections().git.is_configuration(name) && call.rules().rights(name).has(Rights::CHANGE)
}

/// What git may read of a secret file: its `content` if git has that already, and never a shadow.
/// `None` for any other reader.
pub fn content_for_git(
    call: &Notification,
    name: &[u8],
    file: &OwnedFd,
    content: &[u8],
) -> Option<Result<Vec<u8>>> {
    let git = &call.protections().git;
    let program = std::fs::read_link(format!("/proc/{}/exe", call.thread)).ok()?;
    if !program.ends_with("git") || !git.is_in_working_tree(name) {
        return None;
    }
    // It is taken after the content, so that it vouches for that.
    let stamp =
        fs::fstat(file).ok().map(|now| (now.st_ino, now.st_ctime, now.st_ctime_nsec as i64));
    if stamp.is_some() && git.committed.get(name) == stamp.as_ref() {
        return Some(Ok(content.to_vec()));
    }
    Some(Err(Failure::Refused(Need::Path(name.to_vec(), Rights::READ), Errno::ACCESS)))
}

fn read(entry: &Entry) -> Result<(Vec<u8>, Mode)> {
    let how = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = fs::openat(&entry.directory, &entry.last[..], how, Mode::empty())?;
    if kind_of(&file)? != FileType::RegularFile {
        return fail(Errno::ACCESS);
    }
    let mode = Mode::from_bits_truncate(fs::fstat(&file)?.st_mode & 0o777);
    Ok((read_whole(&file)?, mode))
}

/// In the place of the rename with which git does it. The caller may still hold `from` open, so
/// what has been judged is copied.
pub fn replace(call: &Notification, from: &Entry, to: &Entry) -> Result<Reply> {
    let refusal = || Failure::Refused(Need::Path(to.name.clone(), Rights::WRITE), Errno::ACCESS);
    if from.name != [&to.name[..], b".lock"].concat() {
        return Err(refusal());
    }
    let _moving = locked(&call.agent.moving);
    let (new, new_mode) = read(from)?;
    let (old, mode) = match read(to) {
        Err(Failure::Plain(Errno::NOENT)) => (Vec::new(), new_mode),
        old => old?,
    };
    let shown = call.agent.brief.vault.fill_in(&sxn_shadow::credentials(&to.name, &old), &old);
    let new = git_config::restored(&old, &shown, &new);
    if !git_config::is_harmless(&old, &new, call.protections().git.first_remote(&to.name)) {
        return Err(refusal());
    }
    // A run that was killed may have left one.
    _ = fs::unlinkat(&to.directory, STAGED, AtFlags::empty());
    let how = OFlags::CREATE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC;
    let mut staged = File::from(fs::openat(&to.directory, STAGED, how, Mode::RUSR)?);
    staged.write_all(&new).map_err(|error| Errno::from_io_error(&error).unwrap_or(Errno::IO))?;
    fs::fchmod(&staged, mode)?;
    fs::renameat(&to.directory, STAGED, &to.directory, &to.last[..])?;
    fs::unlinkat(&from.directory, &from.last[..], AtFlags::empty())?;
    Ok(DONE)
}

/// `git init` flips the owner's execute bit, to see whether the filesystem keeps it.
pub fn chmod(call: &Notification, name: &[u8], mode: u32) -> Option<Reply> {
    let file = names::pin(&call.rules().host(name)).ok()?;
    let changed = (fs::fstat(&file).ok()?.st_mode ^ mode) & 0o7777;
    if !is_configuration(call, name) || changed & !Mode::XUSR.bits() != 0 {
        return None;
    }
    fs::chmod(link_to(&file), Mode::from_raw_mode(mode)).ok().map(|()| DONE)
}
