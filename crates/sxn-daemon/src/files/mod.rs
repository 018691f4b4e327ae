//! The daemon's own files. None of this is for the main thread.

mod edits;

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result};
use nix::libc::{self, O_NONBLOCK};
use sha2::{Digest, Sha256};
use sxn_api::text::shown;
use sxn_policy::diagnostic::Diagnostic;
use sxn_policy::ownership::{self, Fault};
use sxn_policy::source::{self, FILE_BYTES};
use tempfile::NamedTempFile;

pub use self::edits::{Edit, Edits};
use crate::stall;

/// Why a file gives no text.
#[derive(Clone, Debug)]
pub struct Unreadable {
    pub cause: Diagnostic,
    /// Nothing is known to be wrong with the file, so another try may work.
    pub may_pass: bool,
}

impl From<Diagnostic> for Unreadable {
    fn from(cause: Diagnostic) -> Self {
        Self { cause, may_pass: false }
    }
}

impl From<Fault> for Unreadable {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Unsafe(cause) => cause.into(),
            Fault::Unknown(error) => error.into(),
        }
    }
}

pub fn check_directory(path: &Path) -> Result<(), Unreadable> {
    Ok(ownership::check_directory(path)?)
}

pub fn check_file(path: &Path, file: &File) -> Result<(), Unreadable> {
    Ok(ownership::check_file(path, file)?)
}

impl From<io::Error> for Unreadable {
    fn from(error: io::Error) -> Self {
        use libc::{EACCES, ELOOP, ENAMETOOLONG, ENOENT, ENOTDIR, ENXIO, EPERM};
        let lasting = [EACCES, ELOOP, ENAMETOOLONG, ENOENT, ENOTDIR, ENXIO, EPERM];
        let may_pass = !error.raw_os_error().is_some_and(|number| lasting.contains(&number));
        Self { cause: Diagnostic::new(format!("cannot open the file: {error}")), may_pass }
    }
}

pub fn sha256(mut reader: impl Read) -> io::Result<[u8; 32]> {
    let mut hasher = Sha256::new();
    let mut block = vec![0; 1 << 16];
    while let length @ 1.. = reader.read(&mut block)? {
        hasher.update(&block[..length]);
    }
    Ok(hasher.finalize().into())
}

/// Does not wait for the other end of a pipe.
pub fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(O_NONBLOCK).open(path)
}

/// Makes a directory with `mode`, whatever the umask. An existing one is left as it is.
pub fn make_directory(path: &Path, mode: u32) -> Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    let made = DirBuilder::new().recursive(true).mode(0o755).create(path);
    made.and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
        .with_context(|| format!("cannot make {}", shown(path)))
}

fn read_now(path: &Path, must_be_roots: bool) -> Result<Option<String>, Unreadable> {
    let file = match open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound && !path.is_symlink() => return Ok(None),
        opened => opened?,
    };
    if !file.metadata()?.is_file() {
        return Err(Diagnostic::new("this is not a regular file").into());
    }
    if must_be_roots {
        check_file(path, &file)?;
    }
    let mut bytes = Vec::new();
    file.take(FILE_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(Some(source::read(&bytes[..])?))
}

fn read(path: &Path, must_be_roots: bool) -> Result<Option<String>, Unreadable> {
    let owned = path.to_owned();
    stall::limit(&shown(path), stall::TIMEOUT, move || read_now(&owned, must_be_roots))?
}

/// The text of a file that only root can have written; `None` when nothing has that name.
pub fn read_trusted(path: &Path) -> Result<Option<String>, Unreadable> {
    read(path, true)
}

/// The same for a file that anyone may have written, such as a signature.
pub fn read_untrusted(path: &Path) -> Result<Option<String>, Unreadable> {
    read(path, false)
}

/// A file with `text`, on the disk beside `path`. Dropping it leaves no trace.
fn stage(path: &Path, text: &str, mode: u32) -> Result<NamedTempFile> {
    let write = || -> io::Result<_> {
        let mut file = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        file.write_all(text.as_bytes())?;
        file.as_file().set_permissions(Permissions::from_mode(mode))?;
        file.as_file().sync_all()?;
        Ok(file)
    };
    // The error would name the temporary file.
    let written = write().map_err(|error| io::Error::from(error.kind()));
    written.with_context(|| format!("cannot write {}", shown(path)))
}

fn sync_directory_of(path: &Path) -> io::Result<()> {
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

/// Replaces a file in one step, unless it says `text` already. Only root can read it.
pub fn keep(path: &Path, text: &str) -> Result<()> {
    if fs::read_to_string(path).is_ok_and(|old| old == text) {
        return Ok(());
    }
    let placed = stage(path, text, 0o600)?.persist(path).map_err(|error| error.error);
    placed
        .and_then(|_| sync_directory_of(path))
        .with_context(|| format!("cannot replace {}", shown(path)))
}
