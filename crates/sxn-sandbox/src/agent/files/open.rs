//! The calls that give the caller a file.

use std::os::fd::OwnedFd;

use rustix::fs::{self, FileType, MemfdFlags, Mode, OFlags};
use rustix::io::Errno;
use sxn_policy::sandbox::Rights;
use sxn_proc::link_to;

use crate::agent::call::{Failure, Notification, Reply, Result, fail};
use crate::agent::resolve::{Path, Place, kind_of, rights_of};
use crate::journal::Need;
use crate::plan::names::{self, within};
use crate::plan::{DEV, SHM};

/// `open` ignores other bits, and `openat2` refuses them.
const KNOWN: i32 = 0o37777703 & !libc::O_PATH;
const UNNAMED: i32 = libc::O_TMPFILE & !libc::O_DIRECTORY;

fn needs(flags: OFlags) -> Rights {
    let access = match flags & OFlags::ACCMODE {
        OFlags::RDONLY => Rights::READ,
        OFlags::WRONLY => Rights::WRITE,
        _ => Rights::READ | Rights::WRITE,
    };
    if flags.contains(OFlags::TRUNC) { access | Rights::WRITE } else { access }
}

/// What an open gives.
enum Opened {
    File(OwnedFd),
    Shadow(OwnedFd),
}

/// Whether every user may read the file that has `name`.
fn is_public(call: &Notification, name: &[u8], file: &OwnedFd) -> Result<bool> {
    let is_searchable = |directory| {
        let status = fs::stat(call.rules().host(directory));
        status.is_ok_and(|status| status.st_mode & libc::S_IXOTH != 0)
    };
    let is_readable = fs::fstat(file)?.st_mode & libc::S_IROTH != 0;
    Ok(is_readable && names::directories(name).skip(2).all(is_searchable))
}

/// Applies the protections to a file that has been opened.
fn protect(call: &Notification, name: &[u8], file: OwnedFd) -> Result<Opened> {
    let protections = call.protections();
    if let Some(protection) = protections.disguise(name) {
        return match kind_of(&file)? {
            FileType::Directory => Ok(Opened::File(file)),
            FileType::RegularFile => {
                call.agent.shadows.make(call, protection, name, file).map(Opened::Shadow)
            }
            // A password manager may serve `.env` through a pipe.
            _ => fail(Errno::ACCESS),
        };
    }
    if protections.must_be_public(name) && !is_public(call, name, &file)? {
        return Err(Failure::Refused(Need::Path(name.to_vec(), Rights::READ), Errno::ACCESS));
    }
    Ok(Opened::File(file))
}

fn open_named(call: &Notification, name: &[u8], mut flags: OFlags, mode: Mode) -> Result<Opened> {
    let rules = call.rules();
    let mut rights = needs(flags);
    let real = rules.host(name);
    let is_unnamed = flags.bits() as i32 & UNNAMED != 0;
    let is_learning = call.agent.brief.journal.is_learning;
    if flags.contains(OFlags::CREATE) {
        // flock(1), for one, asks to create what it only reads.
        let only_reads = !rights.has(Rights::WRITE) && !flags.contains(OFlags::EXCL);
        if only_reads && names::kind(&real).is_some_and(|kind| !kind.is_dir()) {
            flags -= OFlags::CREATE
        } else {
            rights = rights | Rights::WRITE
        }
    }
    call.judge(name, rights)?;
    if is_unnamed && !rules.inherited(name).has(rights) {
        return Err(Failure::Refused(Need::Path(name.to_vec(), rights), Errno::ACCESS));
    }
    let creates = is_unnamed || flags.contains(OFlags::CREATE);
    if creates {
        call.adopt_umask()?;
        call.note_mode(mode.bits());
    }
    let is_new = is_learning && creates && names::kind(&real).is_none();
    if within(name, DEV).is_some()
        && let Some(terminal) = call.agent.terminals.open(call, name, flags)?
    {
        return Ok(Opened::File(terminal));
    }
    // The user has allowed it to be made, which gives nothing that is in one already.
    let makes_secret = rights.has(Rights::WRITE)
        && !is_unnamed
        && call.agent.brief.consent.is_some()
        && call.protections().disguise(name).is_some();
    flags.set(OFlags::EXCL, makes_secret || flags.contains(OFlags::EXCL));
    if makes_secret && !creates {
        return fail(Errno::NOENT);
    }
    let file = call.trail.open(&real, flags, if creates { mode } else { Mode::empty() })?;
    // Its process may have ended since the verdict, and left its number to another.
    if call.is_foreign(name) {
        return fail(Errno::NOENT);
    }
    call.used_path(name, rights, is_new);
    if makes_secret { Ok(Opened::File(file)) } else { protect(call, name, file) }
}

/// As in /dev/stdout. It gives no more than the descriptor has, or than the file's name would.
fn open_held(call: &Notification, file: OwnedFd, flags: OFlags, mode: Mode) -> Result<Opened> {
    if !rights_of(&file)?.has(needs(flags)) || flags.bits() as i32 & UNNAMED != 0 {
        return open_named(call, &call.name_of(&file).ok_or(Errno::ACCESS)?, flags, mode);
    }
    match fs::open(link_to(&file), (flags - OFlags::CREATE) | OFlags::CLOEXEC, Mode::empty()) {
        Err(Errno::ACCESS) => Ok(Opened::File(file)),
        opened => Ok(Opened::File(opened?)),
    }
}

pub fn open(call: &Notification, mut path: Path, flags: i32, mode: i32) -> Result<Reply> {
    let mut flags = OFlags::from_bits_retain((flags & KNOWN) as u32) | OFlags::NOCTTY;
    let mode = Mode::from_bits_truncate(mode as u32 & 0o7777);
    path.follows =
        !flags.contains(OFlags::NOFOLLOW) && !flags.contains(OFlags::CREATE | OFlags::EXCL);
    if path.wants_directory() {
        if flags.contains(OFlags::CREATE) {
            return fail(Errno::ISDIR);
        }
        path.follows = true;
        flags |= OFlags::DIRECTORY;
    }
    let opened = call.reach(&path, |place| match place {
        Place::Named(name) => open_named(call, name, flags, mode),
        Place::Held(file) => open_held(call, file, flags, mode),
    })?;
    let closes = flags.contains(OFlags::CLOEXEC);
    Ok(match opened {
        Opened::Shadow(file) if let Some(slot) = call.agent.shadows.slot(call) => {
            Reply::FileAt(file, closes, slot)
        }
        Opened::File(file) | Opened::Shadow(file) => Reply::File(file, closes),
    })
}

/// Landlock would let a memfd be run.
pub fn memory_file(call: &Notification) -> Result<Reply> {
    let name = call.text(0)?;
    let flags = MemfdFlags::from_bits_retain(call.int(1) as u32);
    if flags.contains(MemfdFlags::EXEC) {
        return fail(Errno::ACCESS);
    }
    let file =
        match fs::memfd_create(&name[..], flags | MemfdFlags::NOEXEC_SEAL | MemfdFlags::CLOEXEC) {
            // Before 6.3 there is no such seal. Landlock does judge a file that has a directory.
            Err(Errno::INVAL)
                if (flags - MemfdFlags::CLOEXEC - MemfdFlags::ALLOW_SEALING).is_empty() =>
            {
                let how = OFlags::TMPFILE | OFlags::EXCL | OFlags::RDWR | OFlags::CLOEXEC;
                fs::open(SHM, how, Mode::RUSR | Mode::WUSR).map_err(|_| Errno::NOSYS)?
            }
            made => made?,
        };
    Ok(Reply::File(file, flags.contains(MemfdFlags::CLOEXEC)))
}
