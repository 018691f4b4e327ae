//! Reads and replaces the daemon's own files.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::libc::O_NONBLOCK;
use sha2::{Digest, Sha256};
use sxn_policy::diagnostic::Diagnostic;
use tempfile::NamedTempFile;

pub fn sha256(mut reader: impl Read) -> io::Result<[u8; 32]> {
    let mut hasher = Sha256::new();
    let mut block = vec![0; 1 << 16];
    while let length @ 1.. = reader.read(&mut block)? {
        hasher.update(&block[..length]);
    }
    Ok(hasher.finalize().into())
}

/// Makes a folder with `mode`, whatever the umask. An existing one is left as it is.
pub fn make_folder(path: &Path, mode: u32) -> Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    let made = DirBuilder::new().recursive(true).mode(0o755).create(path);
    made.and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
        .with_context(|| format!("cannot make {}", path.display()))
}

/// The text of a policy or a configuration; `None` when nothing has that name.
pub fn read_text(path: &Path) -> Result<Option<String>, Diagnostic> {
    match File::options().read(true).custom_flags(O_NONBLOCK).open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound && !path.is_symlink() => Ok(None),
        Err(error) => Err(Diagnostic::new(format!("cannot open the file: {error}"))),
        Ok(file) if file.metadata().is_ok_and(|found| found.is_file()) => {
            sxn_policy::source::read(file).map(Some)
        }
        Ok(_) => Err(Diagnostic::new("this is not a regular file")),
    }
}

/// A file that is on the disk but not yet in its place. Dropping it leaves no trace.
pub struct Staged {
    file: NamedTempFile,
    path: PathBuf,
}

impl Staged {
    pub fn write(path: &Path, text: &str) -> Result<Self> {
        let write = || {
            let mut file = NamedTempFile::new_in(path.parent().unwrap_or(path))?;
            file.write_all(text.as_bytes())?;
            file.as_file().set_permissions(Permissions::from_mode(0o644))?;
            file.as_file().sync_all().map(|()| file)
        };
        let file = write().with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { file, path: path.to_owned() })
    }

    pub fn commit(self) -> Result<()> {
        let Self { file, path } = self;
        let placed = file.persist(&path).map_err(|error| error.error);
        placed
            .and_then(|_| File::open(path.parent().unwrap_or(&path))?.sync_all())
            .with_context(|| format!("cannot replace {}", path.display()))
    }
}

/// Replaces a file in one step, unless it says `text` already.
pub fn keep(path: &Path, text: &str) -> Result<()> {
    if fs::read_to_string(path).is_ok_and(|old| old == text) {
        return Ok(());
    }
    Staged::write(path, text)?.commit()
}
