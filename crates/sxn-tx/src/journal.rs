//! A commit's steps, as they are stored. Each can be taken again after a crash.

use std::collections::HashSet;
use std::ffi::OsString;
use std::ops::Deref;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sxn_api::text::{shown, unescape};

pub use crate::attributes::Attributes;

/// Of journals and of records.
pub const VERSION: u32 = 1;
/// In place of the path of a file whose names the transaction has never seen.
pub const NAMELESS: &str = "(a hard link)";

/// A path that is stored escaped, as in events.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct Name(pub PathBuf);

impl From<String> for Name {
    fn from(text: String) -> Self {
        Self(OsString::from_vec(unescape(&text)).into())
    }
}

impl From<Name> for String {
    fn from(name: Name) -> Self {
        shown(&name.0)
    }
}

impl Deref for Name {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Journal {
    pub version: u32,
    pub layers: Vec<Part>,
}

/// What is to be done on one filesystem.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub root: Name,
    /// It is in memory. If it is gone, nothing is left to do.
    pub transient: bool,
    pub steps: Steps,
}

/// In the order in which they are taken. A `path` is under the layer's root, and a `stored` is
/// under its store.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Steps {
    /// By the old paths, deepest first.
    pub detach: Vec<Detach>,
    /// By the new paths, from the top down.
    pub attach: Vec<Attach>,
    pub rewrite: Vec<Rewrite>,
    #[serde(rename = "folders")]
    pub directories: Vec<Directory>,
    /// The fingerprints of the files that they delete, replace or rewrite. Without these, nothing is
    /// salvaged.
    #[serde(default)]
    pub originals: Option<HashSet<u64>>,
}

/// Moves what is deleted, or a directory that is moved, into the store.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Detach {
    pub path: Name,
    /// Tells it from what takes its place.
    pub inode: u64,
    pub stored: Name,
}

/// Moves something out of the store. Once it is not there, this has been done.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Attach {
    pub stored: Name,
    pub path: Name,
}

/// Changes a file in place, so that its other names and its open descriptors see that.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Rewrite {
    /// One of its names after the commit, or [`NAMELESS`].
    pub path: Name,
    /// A hard link to the file.
    pub stored: Name,
    /// The new data, if that differs.
    pub data: Option<Name>,
    pub attributes: Attributes,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Directory {
    pub path: Name,
    pub attributes: Attributes,
}

impl Steps {
    pub fn count(&self) -> u64 {
        (self.detach.len() + self.attach.len() + self.rewrite.len() + self.directories.len()) as u64
    }
}

/// What a later sxn has written. It is left alone.
#[derive(Debug)]
pub struct TooNew(u32);

impl std::fmt::Display for TooNew {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "it has version {}, and this sxn reads version {VERSION}", self.0)
    }
}

/// A journal or a record.
pub fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    #[derive(Deserialize)]
    struct Header {
        version: u32,
    }
    let Header { version } = serde_json::from_slice(bytes).context("it is damaged")?;
    ensure!(version == VERSION, TooNew(version));
    serde_json::from_slice(bytes).context("it is damaged")
}
