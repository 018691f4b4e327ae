//! The calls that make, move and remove names.

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags};
use rustix::io::Errno;
use sxn_policy::sandbox::Rights;
use sxn_proc::link_to;

use super::git;
use crate::agent::call::{DONE, Failure, Notification, Reply, Result, fail};
use crate::agent::resolve::{Entry, Path, Place, kind_of, rights_of};
use crate::journal::Need;
use crate::locked;
use crate::plan::names::{self, Name};

/// For a name that may be a directory's, though a protection keeps files from it.
fn judge_directory(call: &Notification, name: &[u8], rights: Rights) -> Result<()> {
    call.judge(name, rights).or_else(|failure| {
        let is_allowed =
            call.rules().rights(name).has(rights) && call.protections().allows_directory(name);
        if is_allowed { Ok(()) } else { Err(failure) }
    })
}

fn make(
    call: &Notification,
    path: &Path,
    make: impl FnOnce(&Entry) -> Result<()>,
) -> Result<Reply> {
    let is_directory = matches!(call.number, libc::SYS_mkdir | libc::SYS_mkdirat);
    let entry = call.entry(path, |name| {
        // `mkdir -p` tries each directory on its way.
        let exists =
            || call.rules().is_visible(name) && names::kind(&call.rules().host(name)).is_some();
        let verdict = if is_directory {
            judge_directory(call, name, Rights::WRITE)
        } else {
            call.judge(name, Rights::WRITE)
        };
        verdict.map_err(|failure| if exists() { Errno::EXIST.into() } else { failure })
    })?;
    make(&entry)?;
    call.used_path(&entry.name, Rights::WRITE, true);
    Ok(DONE)
}

pub fn mkdir(call: &Notification, path: Path, mode: i32) -> Result<Reply> {
    call.adopt_umask()?;
    make(call, &path, |entry| {
        let _moving = locked(&call.agent.moving);
        Ok(fs::mkdirat(&entry.directory, &entry.last[..], Mode::from_raw_mode(mode as u32))?)
    })
}

pub fn mknod(call: &Notification, path: Path, mode: i32) -> Result<Reply> {
    let kind = match mode as u32 & libc::S_IFMT {
        0 | libc::S_IFREG => FileType::RegularFile,
        libc::S_IFIFO => FileType::Fifo,
        libc::S_IFSOCK => FileType::Socket,
        _ => return fail(Errno::PERM),
    };
    call.adopt_umask()?;
    call.note_mode(mode as u32);
    make(call, &path, |entry| {
        Ok(fs::mknodat(
            &entry.directory,
            &entry.last[..],
            kind,
            Mode::from_raw_mode(mode as u32),
            0,
        )?)
    })
}

/// Its caller holds `moving`, so that no name becomes a link between this and the call.
fn judge_arrival(
    call: &Notification,
    at: &Entry,
    kind: impl FnOnce() -> Result<FileType>,
) -> Result<()> {
    call.agent.shadows.blobs.judge(call, &at.name)?;
    let is_granted = !call.rules().takes_no_link(&at.name)
        || call.has_consent(names::split(&at.name).0, Rights::WRITE);
    let takes_link = is_granted && !call.protections().takes_no_link(&at.name);
    if !takes_link && kind()? == FileType::Symlink { fail(Errno::PERM) } else { Ok(()) }
}

pub fn symlink(call: &Notification, path: Path) -> Result<Reply> {
    let text = call.text(0)?;
    make(call, &path, |entry| {
        let _moving = locked(&call.agent.moving);
        judge_arrival(call, entry, || Ok(FileType::Symlink))?;
        call.agent.brief.journal.made_link();
        Ok(fs::symlinkat(&text[..], &entry.directory, &entry.last[..])?)
    })
}

/// For a name that is to lose what it has.
fn judge_removal(call: &Notification, name: &[u8], rights: Rights) -> Result<()> {
    call.judge(name, rights)?;
    if call.rules().is_fixed(name) { fail(Errno::BUSY) } else { Ok(()) }
}

pub fn unlink(call: &Notification, path: Path, flags: i32) -> Result<Reply> {
    let entry = call.entry(&path, |name| {
        let verdict = if flags & libc::AT_REMOVEDIR != 0 && !call.rules().is_fixed(name) {
            judge_directory(call, name, Rights::UNLINK)
        } else {
            judge_removal(call, name, Rights::UNLINK)
        };
        match verdict {
            // `rm -f` expects to hear this.
            Err(_) if names::kind(&call.rules().real(name)).is_none() => fail(Errno::NOENT),
            verdict => verdict,
        }
    })?;
    fs::unlinkat(&entry.directory, &entry.last[..], AtFlags::from_bits_retain(flags as u32))?;
    call.used_path(&entry.name, Rights::UNLINK, false);
    Ok(DONE)
}

/// Whether a file would gain a right under another name, or lose a protection.
fn file_gains(call: &Notification, from: &[u8], to: &[u8]) -> bool {
    let protections = call.protections();
    let is_protected =
        !protections.taken(from).is_empty() && !call.has_consent(from, Rights::WRITE);
    call.rules().file_gains(from, to)
        || is_protected
        || protections.disguise(from).is_some()
        // No rule says what the user has allowed.
        || call.has_consent(to, Rights::WRITE) && !call.permits(from, Rights::READ | Rights::CHANGE)
}

/// All that lies beneath a directory, unless that is much, or a name in it does not show which
/// rules are about it.
fn names_in(call: &Notification, top: &[u8]) -> Option<Vec<Name>> {
    const MOST: usize = 10_000;
    let mut all = Vec::new();
    let mut left = vec![top.to_vec()];
    while let Some(directory) = left.pop() {
        for (path, kind) in names::entries(&call.rules().host(&directory)).ok()? {
            let name = [&directory[..], b"/", names::split(&path).1].concat();
            if call.answers_to_a_rule(&name) {
                return None;
            }
            left.extend(kind.is_dir().then(|| name.clone()));
            all.push(name);
        }
        if all.len() > MOST {
            return None;
        }
    }
    Some(all)
}

/// A move that would give something new rights fails as one between filesystems does, so `mv`
/// copies.
fn judge_move(call: &Notification, from: &Entry, to: &Entry) -> Result<()> {
    let rules = call.rules();
    let kind = || {
        let status = fs::statat(&from.directory, &from.last[..], AtFlags::SYMLINK_NOFOLLOW)?;
        Ok(FileType::from_raw_mode(status.st_mode))
    };
    judge_arrival(call, to, kind)?;
    let directory_gains = || {
        rules.directory_gains(&from.name, &to.name)
            || !call.protections().allows_move(&from.name, &to.name, || names_in(call, &from.name))
    };
    if file_gains(call, &from.name, &to.name) || kind()?.is_dir() && directory_gains() {
        fail(Errno::XDEV)
    } else {
        Ok(())
    }
}

pub fn rename(call: &Notification, from: Path, to: Path, flags: i32) -> Result<Reply> {
    let mut flags = RenameFlags::from_bits_retain(flags as u32);
    if !(RenameFlags::EXCHANGE | RenameFlags::NOREPLACE).contains(flags) {
        return fail(Errno::INVAL);
    }
    let swaps = flags.contains(RenameFlags::EXCHANGE);
    let from = call.entry(&from, |name| {
        judge_removal(call, name, if swaps { Rights::CHANGE } else { Rights::UNLINK })
    })?;
    let is_for_git = |name: &[u8]| flags.is_empty() && git::is_configuration(call, name);
    let to = call.entry(&to, |name| match name {
        _ if is_for_git(name) => Ok(()),
        _ => judge_removal(call, name, if swaps { Rights::CHANGE } else { Rights::WRITE }),
    })?;
    if is_for_git(&to.name) {
        return git::replace(call, &from, &to);
    }
    let is_guarded = !call.permits(&to.name, Rights::UNLINK) && flags.is_empty();
    flags.set(RenameFlags::NOREPLACE, is_guarded || flags.contains(RenameFlags::NOREPLACE));
    let is_new = call.agent.brief.journal.is_learning && names::kind(&to.name).is_none();

    let _moving = locked(&call.agent.moving);
    judge_move(call, &from, &to)?;
    if swaps {
        judge_move(call, &to, &from)?;
    }
    match fs::renameat_with(&from.directory, &from.last[..], &to.directory, &to.last[..], flags) {
        Err(Errno::EXIST) if is_guarded => {
            return Err(Failure::Refused(Need::Path(to.name, Rights::CHANGE), Errno::ACCESS));
        }
        result => result?,
    }
    call.used_path(&from.name, Rights::CHANGE, false);
    call.used_path(&to.name, Rights::CHANGE, is_new);
    Ok(DONE)
}

pub fn link(call: &Notification, from: Path, to: Path) -> Result<Reply> {
    let rules = call.rules();
    let (file, name) = call.reach(&from, |place| match place {
        Place::Named(name) => {
            call.judge(name, Rights::NONE)?;
            let stay = if from.follows { OFlags::empty() } else { OFlags::NOFOLLOW };
            Ok((
                call.trail.open(&rules.host(name), OFlags::PATH | stay, Mode::empty())?,
                Some(name.to_vec()),
            ))
        }
        Place::Held(file) => {
            let name = call.name_of(&file);
            Ok((file, name))
        }
    })?;
    make(call, &to, |to| {
        let gains = match &name {
            Some(name) => file_gains(call, name, &to.name),
            // One that was made with O_TMPFILE.
            None => !rights_of(&file)?.has(Rights::WRITE) || fs::fstat(&file)?.st_nlink != 0,
        };
        if gains {
            return fail(Errno::XDEV);
        }
        let _moving = locked(&call.agent.moving);
        judge_arrival(call, to, || kind_of(&file))?;
        fs::linkat(fs::CWD, link_to(&file), &to.directory, &to.last[..], AtFlags::SYMLINK_FOLLOW)?;
        name.iter().for_each(|name| call.used_path(name, Rights::CHANGE, false));
        Ok(())
    })
}
