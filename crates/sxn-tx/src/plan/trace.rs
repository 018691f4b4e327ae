//! What a plan says besides its steps, for its undo and for those who watch the tree. Paths are
//! under the layer's root.

use std::collections::HashMap;
use std::path::PathBuf;

use crate::undo::manifest::Expected;

#[derive(Default)]
pub struct Trace {
    /// The real directories that stay, and in or beneath which something changes.
    pub directories: Vec<Visit>,
    /// The names that change in those, by their paths before the commit.
    pub names: Vec<PathBuf>,
    /// The real files that stay, and are changed or get a name, by their inode numbers.
    pub survivors: HashMap<u64, Survivor>,
    /// What is where after the commit. Only filled for a commit that is to have an undo.
    pub results: Vec<Expected>,
    /// The files that the transaction has written, and the directories whose names it changes.
    pub written: Vec<Written>,
    /// The new files that the commit renames into place.
    pub arrivals: Vec<PathBuf>,
}

pub struct Visit {
    pub before: PathBuf,
    pub after: PathBuf,
    pub has_new_rights: bool,
    pub has_new_flags: bool,
    pub has_new_times: bool,
}

pub struct Survivor {
    /// One of its names after the commit, unless all that the transaction knows are gone.
    pub path: Option<PathBuf>,
    pub stamp: u64,
    pub is_rewritten: bool,
    pub has_new_data: bool,
    pub has_new_flags: bool,
}

pub struct Written {
    pub path: PathBuf,
    /// `None` for a directory.
    pub time: Option<(i64, u32)>,
    /// The key of the real file or directory in which an outsider would have seen the old state.
    pub predecessor: Option<u64>,
}
