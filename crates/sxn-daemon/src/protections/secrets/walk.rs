//! Finds the files that patterns match, a directory at a time. The kernel labels a file when it is
//! opened by such a path anyway; this is for its other names, for descriptors that are open, and
//! for `secret list`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use sxn_policy::secrets::{Pattern, matches};

use crate::stall::{self, RemoteMounts};

struct Target {
    /// Those after the pattern's fixed start.
    names: Vec<Vec<u8>>,
    forms: Vec<Vec<u8>>,
}

/// A path to look at.
struct Place {
    target: Arc<Target>,
    path: PathBuf,
    /// How many of the target's names lead to it.
    depth: usize,
}

#[derive(Default)]
struct Listing {
    /// Those that match.
    files: Vec<PathBuf>,
    directories: Vec<PathBuf>,
}

pub struct Walk {
    waiting: Vec<Place>,
    found: Vec<PathBuf>,
}

impl Target {
    /// `None` once any name at any depth may do.
    fn name(&self, depth: usize) -> Option<&[u8]> {
        let is_open =
            self.names.iter().take(depth + 1).any(|name| name.windows(2).any(|pair| pair == b"**"));
        if is_open { None } else { self.names.get(depth).map(Vec::as_slice) }
    }

    fn matches(&self, path: &Path) -> bool {
        self.forms.iter().any(|form| matches(form, path.as_os_str().as_bytes()))
    }

    /// What is at `path`, or in it if it is a directory.
    fn list(&self, path: &Path, depth: usize) -> io::Result<Listing> {
        let mut listing = Listing::default();
        let kind = fs::symlink_metadata(path)?.file_type();
        if !kind.is_dir() {
            if kind.is_file() && self.matches(path) {
                listing.files.push(path.to_owned());
            }
            return Ok(listing);
        }
        let wanted = self.name(depth);
        for entry in fs::read_dir(path)?.map_while(Result::ok) {
            if wanted.is_some_and(|wanted| !matches(wanted, entry.file_name().as_bytes())) {
                continue;
            }
            let path = entry.path();
            match entry.file_type() {
                Ok(kind) if kind.is_dir() => listing.directories.push(path),
                Ok(kind) if kind.is_file() && self.matches(&path) => listing.files.push(path),
                _ => {}
            }
        }
        Ok(listing)
    }
}

/// Whether `path` is there, and has no link in it. The kernel knows a file by its real path, and a
/// pattern has a spelling for that too.
fn is_real(path: &Path, mounts: &RemoteMounts) -> io::Result<bool> {
    let owned = path.to_owned();
    mounts.limit(path, stall::TIMEOUT, move || {
        fs::canonicalize(&owned).is_ok_and(|real| real == owned)
    })
}

impl Walk {
    pub fn new<'a>(patterns: impl IntoIterator<Item = &'a Pattern>) -> Self {
        let start = |pattern: &Pattern| {
            let (fixed, rest) = pattern.split();
            let names = rest.split(|byte| *byte == b'/').filter(|name| !name.is_empty());
            let target =
                Target { names: names.map(Vec::from).collect(), forms: pattern.forms().collect() };
            let path = Path::new("/").join(OsStr::from_bytes(fixed));
            Place { target: Arc::new(target), path, depth: 0 }
        };
        Self { waiting: patterns.into_iter().map(start).collect(), found: Vec::new() }
    }

    pub fn is_done(&self) -> bool {
        self.waiting.is_empty() && self.found.is_empty()
    }

    /// Gives a file that matches, or else looks into one directory. An error is a stall.
    pub fn step(&mut self, mounts: &RemoteMounts) -> io::Result<Option<PathBuf>> {
        if let Some(file) = self.found.pop() {
            return Ok(Some(file));
        }
        let Some(Place { target, path, depth }) = self.waiting.pop() else { return Ok(None) };
        if depth == 0 && !is_real(&path, mounts)? {
            return Ok(None);
        }
        let list = {
            let target = target.clone();
            let path = path.clone();
            move || target.list(&path, depth)
        };
        let listing = mounts.limit_if_remote(&path, list)?;
        // What is not there, or has just gone, holds no secret.
        let Listing { files, directories } = listing.unwrap_or_default();
        self.found = files;
        // A wildcard leads into no such mount: it may be the kernel's, or hang.
        for path in directories.into_iter().filter(|path| !mounts.has_one_at(path)) {
            self.waiting.push(Place { target: target.clone(), path, depth: depth + 1 });
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_what_matches_and_follows_no_link() {
        let directory = tempfile::tempdir().unwrap();
        let top = directory.path().canonicalize().unwrap();
        for file in [
            "a/.ssh/id_x",
            "a/.ssh/known",
            "b/.ssh/id_y/deep",
            "a/code/deep/.env",
            "mail/cur/1",
            "lone",
        ] {
            fs::create_dir_all(top.join(file).parent().unwrap()).unwrap();
            fs::write(top.join(file), "").unwrap();
        }
        std::os::unix::fs::symlink("a", top.join("link")).unwrap();
        let patterns = ["*/.ssh/id_*", "a/**/.env", "mail", "lone", "missing"];
        let mut walk =
            Walk::new(&patterns.map(|rest| Pattern(top.join(rest).as_os_str().as_bytes().into())));
        let mut found = Vec::new();
        while !walk.is_done() {
            found.extend(walk.step(&RemoteMounts::default()).unwrap());
        }
        found.sort();
        assert_eq!(
            found,
            ["a/.ssh/id_x", "a/code/deep/.env", "b/.ssh/id_y/deep", "lone", "mail/cur/1"]
                .map(|file| top.join(file))
        );
    }
}
