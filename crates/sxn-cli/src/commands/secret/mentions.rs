//! The paths that a command, a script or a configuration names.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::Regex;
use sxn_api::text::shown;
use walkdir::WalkDir;

/// So many files of one configuration are read.
const FILES: usize = 500;

static PATH: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"(?:^|[\s"'=:<,(-])(/[\w./@+-]*)"#).expect("it is valid"));
static ARCHIVER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"\b(tar|bsdtar|rsync|cpio|zip|7z|dar|rclone|restic|borg)\s").expect("it is valid")
});

#[derive(Debug, Default)]
pub struct Mentions {
    /// Those that exist, without links.
    pub paths: BTreeSet<PathBuf>,
    /// Those that a text names which also runs an archiver.
    pub archived: BTreeSet<PathBuf>,
}

/// Reads text files, but no labelled one: that would taint the scan.
pub struct Texts<'a> {
    pub labelled: &'a HashSet<String>,
}

/// The name of the archiver that a line runs.
pub fn archiver_in(line: &str) -> Option<&str> {
    Some(ARCHIVER.captures(line)?.get(1)?.as_str())
}

impl Mentions {
    pub fn add(&mut self, text: &str) {
        let lines = || text.lines().filter(|line| !line.trim_start().starts_with(['#', ';']));
        let archives = lines().any(|line| ARCHIVER.is_match(line));
        for line in lines() {
            for found in PATH.captures_iter(line) {
                let Ok(path) = fs::canonicalize(&found[1]) else { continue };
                // A lone slash is more often a division.
                if archives && (path != Path::new("/") || ARCHIVER.is_match(line)) {
                    self.archived.insert(path.clone());
                }
                self.paths.insert(path);
            }
        }
    }
}

impl Texts<'_> {
    pub fn read(&self, path: &Path) -> Option<String> {
        let path = fs::canonicalize(path).ok()?;
        if self.labelled.contains(&shown(&path)) || !path.is_file() || path.starts_with("/proc") {
            return None;
        }
        let head = super::scan::head(&path).ok()?;
        (!head.contains(&0)).then(|| String::from_utf8_lossy(&head).into_owned())
    }

    /// What a command names, and what the scripts and configurations do that it names.
    pub fn of_command(&self, command: &str) -> Mentions {
        let mut mentions = Mentions::default();
        mentions.add(command);
        for path in mentions.paths.clone() {
            mentions.add(&self.read(&path).unwrap_or_default());
        }
        mentions
    }

    /// Adds what a configuration names, which is a file or a directory.
    pub fn add_configuration(&self, top: &Path, mentions: &mut Mentions) {
        let mut named = Mentions::default();
        for entry in WalkDir::new(top).into_iter().flatten().take(FILES) {
            named.add(&self.read(entry.path()).unwrap_or_default());
        }
        mentions.paths.append(&mut named.paths);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_paths_however_they_are_quoted_and_not_in_comments() {
        let directory = tempfile::tempdir().unwrap();
        let key = directory.path().canonicalize().unwrap().join("a.key");
        fs::write(&key, "").unwrap();
        let names = |text: &str| {
            let mut mentions = Mentions::default();
            mentions.add(&text.replace("KEY", key.to_str().unwrap()));
            (mentions.paths.contains(&key), mentions.archived.contains(&key))
        };
        for text in
            ["key KEY;\r\n", "key = 'KEY'", "ssl_key = <KEY", "{\"key\":\"KEY\"}", "--key=KEY"]
        {
            assert_eq!(names(text), (true, false), "{text}");
        }
        assert_eq!(names("  # key KEY\nother KEY.pub"), (false, false));
        assert_eq!(names("WHAT=KEY\ntar czf out $WHAT"), (true, true));
    }
}
