//! Changes several files, all or none, so that the change can be taken back.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use rustix::io::Errno;
use sxn_api::text::shown;
use tempfile::{NamedTempFile, TempPath};

use super::{stage, sync_directory_of};

#[derive(Clone)]
pub struct Edit {
    pub path: PathBuf,
    /// `None` removes the file.
    pub text: Option<String>,
}

/// An edit that has been made.
struct Done {
    path: PathBuf,
    /// What was at the path before, under a name that starts with a dot.
    backup: Option<TempPath>,
}

/// The edits that have been made. Dropping this keeps them, and deletes the backups.
#[derive(Default)]
pub struct Edits(Vec<Done>);

/// Takes what is at `path` away, if anything is.
fn move_aside(path: &Path) -> io::Result<Option<TempPath>> {
    if !path.is_symlink() && !path.try_exists()? {
        return Ok(None);
    }
    let backup = NamedTempFile::new_in(path.parent().unwrap_or(path))?.into_temp_path();
    fs::rename(path, &backup)?;
    Ok(Some(backup))
}

impl Edits {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// After an error, [`Self::take_back`] has to follow.
    pub fn make(&mut self, edits: &[Edit]) -> Result<()> {
        let mut staged = Vec::new();
        for Edit { path, text } in edits {
            let file = text.as_ref().map(|text| stage(path, text, 0o644)).transpose()?;
            staged.push((path, file.map(NamedTempFile::into_temp_path)));
        }
        for (path, file) in staged {
            let verb = if file.is_some() { "replace" } else { "remove" };
            self.place(path, file).with_context(|| format!("cannot {verb} {}", shown(path)))?;
        }
        self.sync()
    }

    fn place(&mut self, path: &Path, file: Option<TempPath>) -> io::Result<()> {
        let mut note = |backup| self.0.push(Done { path: path.to_owned(), backup });
        let Some(file) = file else {
            if let Some(backup) = move_aside(path)? {
                note(Some(backup));
            }
            return Ok(());
        };
        if path.is_dir() && !path.is_symlink() {
            return Err(Errno::ISDIR.into());
        }
        match renameat_with(CWD, &*file, CWD, path, RenameFlags::EXCHANGE) {
            Ok(()) => note(Some(file)),
            // There is nothing to exchange it with, or the filesystem cannot do that.
            Err(Errno::NOENT | Errno::INVAL) => {
                note(move_aside(path)?);
                file.persist(path)?;
            }
            Err(error) => return Err(error.into()),
        }
        Ok(())
    }

    fn sync(&self) -> Result<()> {
        for Done { path, .. } in &self.0 {
            sync_directory_of(path).with_context(|| format!("cannot sync {}", shown(path)))?;
        }
        Ok(())
    }

    /// Puts back all that it can, and gives the first error.
    pub fn take_back(&mut self) -> Result<()> {
        let mut outcome = Ok(());
        while let Some(Done { path, backup }) = self.0.pop() {
            let restored = match backup {
                Some(mut backup) => {
                    // If this fails, the backup is the only copy.
                    backup.disable_cleanup(true);
                    fs::rename(&backup, &path)
                }
                None => sxn_host::pins::gone(fs::remove_file(&path)),
            };
            let restored = restored.and_then(|()| sync_directory_of(&path));
            outcome =
                outcome.and(restored.with_context(|| format!("cannot put {} back", shown(&path))));
        }
        outcome
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    type Tree = BTreeMap<String, String>;

    fn read(directory: &Path) -> Tree {
        let files = fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
        let read = |file: PathBuf| {
            let name = file.file_name().unwrap().to_str().unwrap().to_owned();
            Some((name, fs::read_to_string(file).ok()?))
        };
        files.filter_map(read).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(32))]

        #[test]
        fn all_are_made_or_none(
            before in prop::collection::btree_map("[a-d]", "old.", 0..4),
            wanted in prop::collection::btree_map("[a-d]", prop::option::of("new."), 0..4),
            failing_place in prop::option::of(0..4usize),
            is_taken_back: bool,
        ) {
            let top = tempfile::tempdir().unwrap();
            for (name, text) in &before {
                fs::write(top.path().join(name), text).unwrap();
            }
            let edit = |name: &str, text| Edit { path: top.path().join(name), text };
            let mut list: Vec<_> =
                wanted.iter().map(|(name, text)| edit(name, text.clone())).collect();
            if let Some(place) = failing_place {
                fs::create_dir(top.path().join("directory")).unwrap();
                list.insert(place.min(list.len()), edit("directory", Some(String::new())));
            }
            let mut edits = Edits::default();
            prop_assert_eq!(edits.make(&list).is_err(), failing_place.is_some());
            let mut expected = before.clone();
            if failing_place.is_some() || is_taken_back {
                edits.take_back().unwrap();
            } else {
                expected.retain(|name, _| !wanted.contains_key(name));
                expected.extend(wanted.into_iter().filter_map(|(name, text)| Some((name, text?))));
            }
            drop(edits);
            prop_assert_eq!(read(top.path()), expected);
        }
    }
}
