//! Finds the files that patterns match, a directory at a time. The kernel labels a file when it is
//! opened by such a path anyway; this is for its other names, for descriptors that are open, and
//! for `secret list`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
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

/// A path that the walk has come to.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Found {
    pub path: PathBuf,
    /// Whether it has a link of root's in it. No further link is followed then.
    pub is_linked: bool,
}

/// A path to look at.
struct Place {
    target: Arc<Target>,
    found: Found,
    /// How many of the target's names lead to it.
    depth: usize,
}

#[derive(Default)]
struct Listing {
    /// Those that match.
    files: Vec<PathBuf>,
    directories: Vec<PathBuf>,
    /// Root's.
    links: Vec<PathBuf>,
}

pub struct Walk {
    waiting: Vec<Place>,
    found: Vec<Found>,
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
    fn list(&self, Found { path, is_linked }: &Found, depth: usize) -> io::Result<Listing> {
        let mut listing = Listing::default();
        let about = if *is_linked { fs::metadata(path) } else { fs::symlink_metadata(path) };
        let kind = about?.file_type();
        if !kind.is_dir() {
            if kind.is_file() && self.matches(path) {
                listing.files.push(path.to_owned());
            }
            return Ok(listing);
        }
        // Among any names at any depth, a link could lead to the whole machine.
        if *is_linked && depth > 0 && self.name(depth - 1).is_none() && path.is_symlink() {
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
                Ok(kind)
                    if kind.is_symlink()
                        && !is_linked
                        && (wanted.is_some() || self.matches(&path))
                        && entry.metadata().is_ok_and(|link| link.uid() == 0) =>
                {
                    listing.links.push(path);
                }
                _ => {}
            }
        }
        Ok(listing)
    }
}

/// The owner of the first link in `path`, if it has any. Nothing behind that is looked at.
fn owner_of_link(path: &Path) -> Option<u32> {
    let mut walked = PathBuf::new();
    for component in path.components() {
        walked.push(component);
        let about = fs::symlink_metadata(&walked).ok()?;
        if about.is_symlink() {
            return Some(about.uid());
        }
    }
    None
}

impl Walk {
    pub fn new<'a>(patterns: impl IntoIterator<Item = &'a Pattern>) -> Self {
        let start = |pattern: &Pattern| {
            let (fixed, rest) = pattern.split();
            let names = rest.split(|byte| *byte == b'/').filter(|name| !name.is_empty());
            let target =
                Target { names: names.map(Vec::from).collect(), forms: pattern.forms().collect() };
            let path = Path::new("/").join(OsStr::from_bytes(fixed));
            Place { target: Arc::new(target), found: Found { path, is_linked: false }, depth: 0 }
        };
        Self { waiting: patterns.into_iter().map(start).collect(), found: Vec::new() }
    }

    pub fn is_done(&self) -> bool {
        self.waiting.is_empty() && self.found.is_empty()
    }

    /// Gives a file that matches, or else looks into one directory. An error is a stall.
    pub fn step(&mut self, mounts: &RemoteMounts) -> io::Result<Option<Found>> {
        if let Some(file) = self.found.pop() {
            return Ok(Some(file));
        }
        let Some(Place { target, mut found, depth }) = self.waiting.pop() else { return Ok(None) };
        if depth == 0 {
            let path = found.path.clone();
            match mounts.limit_if_remote(&found.path, move || owner_of_link(&path))? {
                None => {}
                Some(0) => found.is_linked = true,
                Some(_) => return Ok(None),
            }
        }
        let list = {
            let target = target.clone();
            let found = found.clone();
            move || target.list(&found, depth)
        };
        let Found { path, is_linked } = found;
        let listing = if is_linked {
            mounts.limit(&path, stall::TIMEOUT, list)?
        } else {
            mounts.limit_if_remote(&path, list)?
        };
        // What is not there, or has just gone, holds no secret.
        let Listing { files, mut directories, links } = listing.unwrap_or_default();
        self.found = files.into_iter().map(|path| Found { path, is_linked }).collect();
        // A wildcard leads into no such mount: it may be the kernel's, or hang.
        directories.retain(|path| !mounts.has_one_at(path));
        let directories = directories.into_iter().map(|path| Found { path, is_linked });
        let links = links.into_iter().map(|path| Found { path, is_linked: true });
        for found in directories.chain(links) {
            self.waiting.push(Place { target: target.clone(), found, depth: depth + 1 });
        }
        Ok(None)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_what_matches_and_follows_no_link_of_a_users() {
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
        if nix::unistd::geteuid().is_root() {
            std::os::unix::fs::lchown(top.join("link"), Some(1000), None).unwrap();
        }
        let patterns = ["*/.ssh/id_*", "a/**/.env", "mail", "lone", "missing"];
        let mut walk =
            Walk::new(&patterns.map(|rest| Pattern(top.join(rest).as_os_str().as_bytes().into())));
        let mut found = Vec::new();
        while !walk.is_done() {
            found.extend(walk.step(&RemoteMounts::default()).unwrap().map(|file| file.path));
        }
        found.sort();
        assert_eq!(
            found,
            ["a/.ssh/id_x", "a/code/deep/.env", "b/.ssh/id_y/deep", "lone", "mail/cur/1"]
                .map(|file| top.join(file))
        );
    }
}
