//! Has the kernel look at the files that are named as secrets, a round at a time. Not for the main
//! thread.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use sxn_api::text::shown;
use sxn_common::secrets::Probe;

use super::labels::Labels;
use super::naming::Naming;
use super::path_of;
use super::walk::{Found, Walk};
use crate::stall::{RemoteMounts, is_stall};

/// So many paths are looked at before their steps are stored.
const ROUND: usize = 1024;
/// So many files without a label are named.
const UNPROTECTED: usize = 8;

#[derive(Default)]
pub struct Finder {
    mounts: RemoteMounts,
    /// The added files whose names the kernel is to watch, each with its bit. Zero ends that.
    names: VecDeque<(String, u64)>,
    /// The fixed starts of the patterns.
    starts: Vec<PathBuf>,
    walk: Option<Walk>,
    /// What is to be said of each filesystem that has been met.
    filesystems: BTreeMap<u64, Option<String>>,
    /// Files that a policy names and that have no label, each with the cause.
    unprotected: BTreeMap<Found, &'static str>,
    /// Those of them that are to be looked at again.
    doubtful: Vec<Found>,
    /// An added file whose name the kernel has no room to watch.
    unwatched: Option<String>,
    /// Says what has not answered, and the names that wait for that.
    stall: Option<String>,
    postponed: Vec<(String, u64)>,
}

impl Finder {
    pub fn has_work(&self) -> bool {
        let has_paths = !self.starts.is_empty() || !self.doubtful.is_empty();
        has_paths || !self.names.is_empty() || self.walk.is_some()
    }

    /// Plans to see whether the files without a label are still so.
    pub fn look_again(&mut self) {
        self.doubtful = self.unprotected.keys().cloned().collect();
    }

    pub fn problems(&self) -> Vec<String> {
        let unprotected = self.unprotected.iter();
        let mut all: Vec<_> = unprotected
            .map(|(found, cause)| format!("{} has no label, since {cause}", shown(&found.path)))
            .collect();
        if let Some(path) = &self.unwatched {
            all.push(format!("there is no room to label what replaces {path}"));
        }
        all
    }

    pub fn has_stalled(&self) -> bool {
        self.stall.is_some()
    }

    pub fn warnings(&self) -> Vec<String> {
        let mut all: Vec<_> = self.filesystems.values().flatten().cloned().collect();
        if let Some(stall) = &self.stall {
            all.push(format!("{stall}, so the search for secrets there has to wait"));
        }
        all
    }

    /// Has the kernel watch the name of an added file, and label what is there.
    pub fn watch(&mut self, path: &str, bit: u64) {
        self.unprotected.retain(|found, _| shown(&found.path) != path);
        self.postponed.retain(|(other, _)| other != path);
        self.names.push_back((path.to_owned(), bit));
    }

    /// Plans to look at all that `naming` names, in place of the search so far.
    pub fn start_over(&mut self, naming: &Naming) {
        let mut names = std::mem::take(&mut self.names);
        names.extend(self.postponed.drain(..));
        names.retain(|(path, _)| !naming.files.contains_key(path));
        names.extend(naming.files.clone());
        let starts = naming.patterns().map(|pattern| pattern.split().0);
        let starts = starts.filter(|start| !start.is_empty());
        *self = Self {
            names,
            starts: starts.map(|start| OsStr::from_bytes(start).into()).collect(),
            walk: Some(Walk::new(naming.patterns())),
            ..Self::default()
        };
    }

    fn note_filesystem(&mut self, path: &Path, found: &Probe) {
        if self.filesystems.contains_key(&found.identity.filesystem) {
            return;
        }
        let owned = path.to_owned();
        let is_memory =
            move || statfs(&owned).is_ok_and(|found| found.filesystem_type() == TMPFS_MAGIC);
        let mut limit = None;
        if found.is_holdable == 0 {
            limit = Some("cannot hold labels: a secret there is sure to be known only by its path");
        } else if found.identity.is_lasting == 0
            && !self.mounts.limit_if_remote(path, is_memory).unwrap_or(false)
        {
            limit = Some("keeps a label through a reboot only for a file that stays at its path");
        }
        let warning = limit.map(|limit| format!("the filesystem of {} {limit}", shown(path)));
        self.filesystems.insert(found.identity.filesystem, warning);
    }

    /// `Ok(None)` if it is not there. An error is a stall.
    fn look_at(&mut self, path: &Path, labels: &Arc<Labels>) -> anyhow::Result<Option<Probe>> {
        let probed = labels.probe(path, 0, &self.mounts);
        self.note(path, probed)
    }

    fn note(
        &mut self,
        path: &Path,
        probed: anyhow::Result<Probe>,
    ) -> anyhow::Result<Option<Probe>> {
        let found = match probed {
            Ok(found) => found,
            Err(error) if is_stall(&error) => return Err(error),
            Err(_) => return Ok(None),
        };
        self.note_filesystem(path, &found);
        Ok(Some(found))
    }

    fn put_name(&mut self, text: &str, bit: u64, labels: &Arc<Labels>) -> anyhow::Result<()> {
        let path = path_of(text);
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
        let Some(directory) = self.look_at(parent, labels)? else { return Ok(()) };
        if labels.put_name(&directory.identity, name.as_bytes(), bit).is_err() {
            self.unwatched = Some(text.to_owned());
        }
        self.look_at(&path, labels)?;
        Ok(())
    }

    fn visit(&mut self, file: Found, naming: &Naming, labels: &Arc<Labels>) -> anyhow::Result<()> {
        self.unprotected.remove(&file);
        let probed = if file.is_linked {
            labels.probe_through_links(&file.path, &self.mounts)
        } else {
            labels.probe(&file.path, 0, &self.mounts)
        };
        let Some(found) = self.note(&file.path, probed)? else { return Ok(()) };
        let is_labelled = labels.get(&found.identity).is_some_and(|label| label.own != 0);
        if is_labelled
            || naming.of(&shown(&file.path)) == 0
            || self.unprotected.len() == UNPROTECTED
        {
            return Ok(());
        }
        let cause = if found.matched != 0 {
            "there is no room for one; it cannot be opened"
        } else {
            "a user may have linked it there; `sxnctl secret add` gives it one"
        };
        self.unprotected.insert(file, cause);
        Ok(())
    }

    fn step(&mut self, naming: &Naming, labels: &Arc<Labels>) -> anyhow::Result<()> {
        if let Some((path, bit)) = self.names.pop_front() {
            let outcome = self.put_name(&path, bit, labels);
            if outcome.is_err() {
                self.postponed.push((path, bit));
            }
            return outcome;
        }
        // So that a filesystem is spoken of even while it has no secret yet.
        if let Some(start) = self.starts.pop() {
            self.look_at(&start, labels)?;
            return Ok(());
        }
        if let Some(file) = self.doubtful.pop() {
            return self.visit(file, naming, labels);
        }
        let Some(walk) = &mut self.walk else { return Ok(()) };
        if walk.is_done() {
            self.walk = None;
        } else if let Some(file) = walk.step(&self.mounts)? {
            self.visit(file, naming, labels)?;
        }
        Ok(())
    }

    fn steps(&mut self, count: usize, naming: &Naming, labels: &Arc<Labels>) {
        self.mounts = RemoteMounts::read();
        for _ in 0..count {
            if let Err(stall) = self.step(naming, labels) {
                self.stall = Some(format!("{stall:#}"));
            }
        }
    }

    pub fn round(&mut self, naming: &Naming, labels: &Arc<Labels>) {
        self.steps(ROUND, naming, labels);
    }

    /// Does what [`Self::watch`] has asked for, and no more.
    pub fn watch_now(&mut self, naming: &Naming, labels: &Arc<Labels>) {
        self.steps(self.names.len(), naming, labels);
    }
}
