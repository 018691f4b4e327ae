//! The tree that a program's files are looked up in: this machine's, or an unpacked image.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use sxn_api::text::shown;
use sxn_proc::link_to;

use super::Elf;

pub struct Root {
    directory: File,
    path: PathBuf,
}

/// An ELF file, by the path that the kernel will know it by.
pub struct Found {
    pub path: PathBuf,
    pub elf: Elf,
}

pub fn bytes(path: &Path) -> Vec<u8> {
    path.as_os_str().to_owned().into_vec()
}

pub fn from_bytes(path: &[u8]) -> &Path {
    OsStr::from_bytes(path).as_ref()
}

/// Opens what a descriptor of `O_PATH` stands for, unless that is a device, a FIFO or a directory.
pub fn reopen(handle: &File) -> io::Result<File> {
    if handle.metadata()?.is_file() {
        File::open(link_to(handle))
    } else {
        Err(io::Error::other("it is not a regular file"))
    }
}

impl Root {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            io::Result::Ok((
                fs::read_dir(path).and_then(|_| File::open(path))?,
                path.canonicalize()?,
            ))
        };
        let (directory, path) =
            open().with_context(|| format!("cannot open the directory {}", shown(path)))?;
        Ok(Self { directory, path })
    }

    /// A path as the user gave it: from the working directory, or from the root.
    pub fn inside(&self, given: &Path) -> Result<PathBuf> {
        let whole = std::path::absolute(given)?;
        Ok(Path::new("/").join(whole.strip_prefix(&self.path).unwrap_or(given)))
    }

    /// Links are followed as if the root were `/`.
    fn handle(&self, path: &Path) -> io::Result<OwnedFd> {
        let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC);
        // The kernel gives up on `..` when anything is renamed meanwhile.
        let tries = std::iter::repeat_with(|| {
            openat2(&self.directory, path, how.resolve(ResolveFlag::RESOLVE_IN_ROOT))
        });
        let mut settled =
            tries.take(64).filter(|result| !matches!(result, Err(nix::Error::EAGAIN)));
        Ok(settled.next().unwrap_or(Err(nix::Error::EAGAIN))?)
    }

    pub fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        self.inside(&fs::read_link(link_to(&self.handle(path)?))?).map_err(io::Error::other)
    }

    pub fn elf(&self, path: &Path) -> Result<Found> {
        let read = || {
            anyhow::Ok(Found {
                elf: Elf::read(&reopen(&self.handle(path)?.into())?)?,
                path: self.resolve(path)?,
            })
        };
        read().with_context(|| format!("cannot analyse {}", shown(path)))
    }

    pub fn is_machines(&self) -> bool {
        self.path == Path::new("/")
    }

    pub fn metadata(&self, path: &Path) -> io::Result<fs::Metadata> {
        File::from(self.handle(path)?).metadata()
    }

    /// Whether only root can change a file, by the test that the kernel's programs make too.
    pub fn is_roots(&self, path: &Path) -> bool {
        let Ok(path) = self.resolve(path) else { return false };
        let directory = self.metadata(path.parent().unwrap_or(&path));
        self.metadata(&path).is_ok_and(|file| file.uid() == 0 && file.mode() & 0o022 == 0)
            && directory.is_ok_and(|directory| directory.mode() & 0o002 == 0)
    }

    /// Without comments. A file that cannot be read has none.
    pub fn lines(&self, path: &Path) -> Vec<String> {
        let text = self.handle(path).and_then(|handle| io::read_to_string(reopen(&handle.into())?));
        let bare = |line: &str| line.split('#').next().unwrap_or_default().trim().to_owned();
        text.unwrap_or_default().lines().map(bare).filter(|line| !line.is_empty()).collect()
    }

    /// Sorted.
    pub fn entries(&self, directory: &Path) -> Vec<PathBuf> {
        let entries = self.handle(directory).and_then(|handle| fs::read_dir(link_to(&handle)));
        let mut paths: Vec<_> = entries
            .into_iter()
            .flatten()
            .flatten()
            .map(|one| directory.join(one.file_name()))
            .collect();
        paths.sort();
        paths
    }
}
