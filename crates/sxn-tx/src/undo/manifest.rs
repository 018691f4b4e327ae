//! What an undo needs to know of a commit, as it is stored. Paths are under a layer's root.

use std::io;

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use crate::attributes::{Attributes, OVERLAYFS};
use crate::content;
use crate::journal::Name;
use crate::node::Node;
use crate::packages::Inverse;

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub version: u32,
    /// What was in memory is not restored after another boot.
    pub boot: String,
    pub parts: Vec<Part>,
    /// For when the undo is committed.
    pub services: Inverse,
    /// Whether the commit had dpkg's lock.
    pub has_packages: bool,
}

/// For one filesystem.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub root: Name,
    pub transient: bool,
    /// By their paths after the commit.
    pub expected: Vec<Expected>,
    /// By their paths before it, from the top down.
    pub former: Vec<(Name, Former)>,
    /// The data of each is kept under its index.
    pub files: Vec<OldFile>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Expected {
    pub path: Name,
    pub state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Missing,
    /// With its [`stamp`].
    Present(u64),
    /// A new directory, which holds only what is expected there.
    Tree(u64),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Former {
    Missing,
    /// A directory that is still there, at the path `now`.
    Directory {
        now: Name,
        /// Its owner, if the commit has changed only its names or times.
        owner: Option<u32>,
        /// If the commit has changed its rights, and its times.
        rights: Option<Attributes>,
        times: Option<[(i64, u32); 2]>,
    },
    DeletedDirectory(Attributes),
    /// The index of anything else.
    File(usize),
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct OldFile {
    /// The type's bits of its mode.
    pub kind: u32,
    /// With those that are named like overlayfs's marks.
    pub attributes: Attributes,
    pub content: Content,
    pub successor: Successor,
    /// The commit has changed it in place.
    pub is_rewritten: bool,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    /// There is a copy with this digest.
    Kept(u64),
    /// Its successor has it still.
    Unchanged,
    /// A link's target, escaped as in events.
    Target(String),
    Device(u64),
}

/// Where the file itself is after the commit.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Successor {
    Nowhere,
    At(Name),
    /// It has only names that the transaction never saw. `origin` is its handle, in hexadecimal.
    Elsewhere {
        origin: String,
        /// If the commit has changed it.
        stamp: Option<u64>,
    },
}

/// Changes with a file's type, rights and content. It leaves out times and inode numbers, so that
/// one undo does not stand in the way of the next.
pub fn stamp(node: &Node, attributes: &Attributes) -> io::Result<u64> {
    let Attributes { uid, gid, mode, xattrs, .. } = attributes;
    let xattrs: Vec<_> = xattrs.iter().filter(|(name, _)| !name.starts_with(OVERLAYFS)).collect();
    let kind = node.kind().as_raw_mode();
    let facts = (kind, uid, gid, mode, xattrs, content::digest(node)?);
    Ok(XxHash3_64::oneshot(&serde_json::to_vec(&facts)?))
}
