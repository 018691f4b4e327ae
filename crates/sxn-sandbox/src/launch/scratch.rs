//! A private directory that goes when the run has ended.

use std::fs::Permissions;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use rustix::fs::{FileType, Mode};
use tempfile::TempDir;

use crate::plan::names::{self, Name};

pub struct Scratch {
    directory: TempDir,
    pub name: Name,
}

impl Scratch {
    pub fn new(within: &Path) -> io::Result<Self> {
        let mut builder = tempfile::Builder::new();
        builder.prefix("sxn-sandbox.").permissions(Permissions::from_mode(0o700));
        let directory = builder.tempdir_in(within)?;
        let name = directory.path().canonicalize()?.as_os_str().as_bytes().to_vec();
        Ok(Self { directory, name })
    }

    pub fn path(&self) -> &Path {
        Path::new(std::ffi::OsStr::from_bytes(&self.name))
    }
}

impl Drop for Scratch {
    /// Opens up read-only directories, for `directory` to remove. Nothing runs inside any more.
    fn drop(&mut self) {
        let is_left = std::fs::remove_dir_all(&self.directory).is_err();
        let mut left = Vec::from_iter(is_left.then(|| self.name.clone()));
        while let Some(directory) = left.pop() {
            _ = rustix::fs::chmod(&directory[..], Mode::RWXU);
            let entries = names::entries(&directory).unwrap_or_default().into_iter();
            left.extend(
                entries.filter(|(_, kind)| *kind == FileType::Directory).map(|(name, _)| name),
            );
        }
    }
}
