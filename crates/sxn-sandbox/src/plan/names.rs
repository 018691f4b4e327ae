//! Names: absolute paths with no link, `.` or `..` in them. That of the root is empty.

use std::os::fd::OwnedFd;

use rustix::fs::{self, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};

pub type Name = Vec<u8>;

/// As many as the kernel follows.
const LINKS: usize = 40;

pub fn parts(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|byte| *byte == b'/').filter(|part| !matches!(*part, b"" | b"."))
}

/// The directory, and the last part.
pub fn split(name: &[u8]) -> (&[u8], &[u8]) {
    let slash = name.iter().rposition(|byte| *byte == b'/');
    slash.map_or((b"", name), |at| (&name[..at], &name[at + 1..]))
}

/// From the root down, without the name itself.
pub fn directories(name: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    (0..name.len()).filter(|at| name[*at] == b'/').map(|at| &name[..at])
}

/// What is left of `name` after `directory`, if it is that directory or lies beneath it.
pub fn within<'a>(name: &'a [u8], directory: &[u8]) -> Option<&'a [u8]> {
    name.strip_prefix(directory).filter(|rest| matches!(rest, [] | [b'/', ..]))
}

pub fn is_beneath(name: &[u8], directory: &[u8]) -> bool {
    within(name, directory).is_some_and(|rest| !rest.is_empty())
}

/// As the kernel takes it.
pub fn path(name: &[u8]) -> &[u8] {
    if name.is_empty() { b"/" } else { name }
}

pub fn shown(name: &[u8]) -> String {
    sxn_api::text::escape(path(name))
}

/// The name that an absolute path has if none of it is a link. `None` if it has a `..`.
pub fn plain(path: &[u8]) -> Option<Name> {
    let mut name = Vec::with_capacity(path.len() + 2);
    for part in parts(path) {
        if part == b".." {
            return None;
        }
        name.push(b'/');
        name.extend_from_slice(part);
    }
    Some(name)
}

/// What a walk does after the part that it has come to.
#[derive(Clone, Copy, PartialEq)]
pub enum Then {
    Ends,
    Descends,
    Climbs,
}

/// Finds the name of an absolute path. `link` gives the text of a name that is to be followed. It
/// also gets the parts that are left, the next one last.
pub fn walk<E: From<Errno>>(
    path: &[u8],
    mut link: impl FnMut(&[u8], Then, &[Vec<u8>]) -> std::result::Result<Option<Vec<u8>>, E>,
) -> std::result::Result<Name, E> {
    let mut left: Vec<Vec<u8>> = parts(path).rev().map(<[u8]>::to_vec).collect();
    let mut name = Name::with_capacity(path.len());
    let mut links = 0;
    while let Some(part) = left.pop() {
        if part == b".." {
            name.truncate(split(&name).0.len());
            continue;
        }
        let directory = name.len();
        name.push(b'/');
        name.extend(part);
        let then = left
            .last()
            .map_or(Then::Ends, |next| if next == b".." { Then::Climbs } else { Then::Descends });
        let Some(text) = link(&name, then, &left)? else { continue };
        links += 1;
        if links > LINKS {
            return Err(Errno::LOOP.into());
        }
        name.truncate(if text.starts_with(b"/") { 0 } else { directory });
        left.extend(parts(&text).rev().map(<[u8]>::to_vec));
    }
    Ok(name)
}

/// `None` for what is no link.
pub fn read_link(name: &[u8]) -> Result<Option<Vec<u8>>> {
    let mut buffer = [std::mem::MaybeUninit::uninit(); 4096];
    match fs::readlinkat_raw(fs::CWD, path(name), &mut buffer) {
        Ok((text, _)) => Ok(Some(text.to_vec())),
        Err(Errno::INVAL) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Opens what has this name now. A link anywhere in it is an error, so a verdict on the name holds
/// for the result, whatever has been swapped meanwhile.
pub fn open(name: &[u8], flags: OFlags, mode: Mode) -> Result<OwnedFd> {
    fs::openat2(fs::CWD, path(name), flags | OFlags::CLOEXEC, mode, ResolveFlags::NO_SYMLINKS)
}

/// The same, for one part in a directory that is held.
pub fn open_in(directory: &OwnedFd, part: &[u8], flags: OFlags, mode: Mode) -> Result<OwnedFd> {
    fs::openat2(directory, part, flags | OFlags::CLOEXEC, mode, ResolveFlags::NO_SYMLINKS)
}

pub fn pin(name: &[u8]) -> Result<OwnedFd> {
    open(name, OFlags::PATH, Mode::empty())
}

/// `None` if it is missing, or out of this user's reach.
pub fn kind(name: &[u8]) -> Option<FileType> {
    fs::lstat(path(name)).ok().map(|status| FileType::from_raw_mode(status.st_mode))
}

pub fn is_directory(name: &[u8]) -> bool {
    kind(name) == Some(FileType::Directory)
}

/// Unlike the rest, it follows links.
pub fn leads_to_directory(name: &[u8]) -> bool {
    fs::stat(path(name)).is_ok_and(|status| FileType::from_raw_mode(status.st_mode).is_dir())
}

/// The names in a directory that can be listed.
pub fn entries(directory: &[u8]) -> Result<Vec<(Name, FileType)>> {
    let listing = fs::Dir::new(open(directory, OFlags::DIRECTORY, Mode::empty())?)?;
    let mut found = Vec::new();
    for entry in listing {
        let entry = entry?;
        let last = entry.file_name().to_bytes();
        if !matches!(last, b"." | b"..") {
            let name = [directory, b"/", last].concat();
            let known = Some(entry.file_type()).filter(|kind| *kind != FileType::Unknown);
            found.extend(known.or_else(|| kind(&name)).map(|kind| (name, kind)));
        }
    }
    Ok(found)
}
