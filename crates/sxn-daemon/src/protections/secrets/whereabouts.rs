//! Finds the present names of labelled files. The kernel tells of a file's own rename, but not of
//! its directory's, nor of a link that outlives the first name. Not for the main thread.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sxn_api::text::shown;
use sxn_common::secrets::Identity;

use super::labels::Labels;
use super::path_of;
use super::rows::Entry;
use crate::stall::RemoteMounts;

/// So many entries of directories are looked at for all the files that are missing.
const BUDGET: usize = 500_000;

pub struct Located {
    /// With its present path, if that was found.
    pub entry: Entry,
    pub has_moved: bool,
    pub is_missing: bool,
}

struct Search<'a> {
    labels: &'a Arc<Labels>,
    mounts: RemoteMounts,
    files: Vec<Located>,
    /// Indexes into `files`, by inode number.
    missing: HashMap<u64, Vec<usize>>,
    visited: BTreeSet<PathBuf>,
    budget: usize,
}

impl Search<'_> {
    fn identity(&self, path: &Path) -> Option<Identity> {
        Some(self.labels.probe(path, 0, &self.mounts).ok()?.identity)
    }

    fn consider(&mut self, path: &Path, inode: u64) {
        let Some(indexes) = self.missing.get(&inode) else { return };
        let identity = self.identity(path);
        for index in indexes {
            let file = &mut self.files[*index];
            if file.is_missing && Some(file.entry.label.identity) == identity {
                file.entry.path = shown(path);
                file.has_moved = true;
                file.is_missing = false;
            }
        }
    }

    /// Looks beneath `top`, and into no other filesystem.
    fn visit(&mut self, top: &Path) {
        let Ok(device) = fs::symlink_metadata(top).map(|top| top.dev()) else { return };
        let mut waiting = vec![top.to_owned()];
        while let Some(directory) = waiting.pop() {
            if self.budget == 0 || !self.visited.insert(directory.clone()) {
                continue;
            }
            for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
                self.budget = self.budget.saturating_sub(1);
                let path = entry.path();
                if !entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    self.consider(&path, entry.ino());
                } else if !self.mounts.has_one_at(&path)
                    && entry.metadata().is_ok_and(|inner| inner.dev() == device)
                {
                    waiting.push(path);
                }
            }
        }
    }

    /// Looks in ever wider circles around the place where a file was last seen.
    fn find(&mut self, index: usize) {
        let last_seen = path_of(&self.files[index].entry.path);
        let filesystem = self.files[index].entry.label.identity.filesystem;
        if last_seen.ancestors().any(|above| self.mounts.has_one_at(above)) {
            return;
        }
        for above in last_seen.ancestors().skip(1) {
            match self.identity(above) {
                _ if !self.files[index].is_missing => return,
                Some(identity) if identity.filesystem != filesystem => return,
                Some(_) => self.visit(above),
                None => {}
            }
        }
    }
}

pub fn locate(entries: Vec<Entry>, labels: &Arc<Labels>) -> Vec<Located> {
    let mut search = Search {
        labels,
        mounts: RemoteMounts::read(),
        files: Vec::new(),
        missing: HashMap::new(),
        visited: BTreeSet::new(),
        budget: BUDGET,
    };
    for (index, entry) in entries.into_iter().enumerate() {
        let identity = entry.label.identity;
        let is_missing = search.identity(&path_of(&entry.path)) != Some(identity);
        if is_missing {
            search.missing.entry(identity.inode).or_default().push(index);
        }
        search.files.push(Located { entry, has_moved: false, is_missing });
    }
    for index in 0..search.files.len() {
        if search.files[index].is_missing && search.budget != 0 {
            search.find(index);
        }
    }
    search.files
}
