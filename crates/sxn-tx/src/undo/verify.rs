//! Makes sure that an undo overwrites no later change, and gives an ordinary user no right.

use std::collections::HashSet;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::libc::{S_ISGID, S_ISUID};
use rustix::fs::{Access, OFlags};
use sxn_common::tx::aspect;

use super::manifest::{Expected, Former, Part, State, Successor, stamp};
use crate::attributes::Attributes;
use crate::isolation::Claim;
use crate::journal::NAMELESS;
use crate::layout::Layer;
use crate::node::{Cursor, Node};
use crate::plan::Obstacle;
use crate::users::Caller;

pub struct Verifier<'a> {
    pub layer: &'a Layer,
    /// The root of the layer's overlay. What is looked at there joins the read set, so a change
    /// that comes during the undo is a conflict.
    pub overlay: &'a Node,
    pub claim: &'a Claim,
    pub user: Option<&'a Caller>,
}

/// `outermost` is the least that can be left out for it.
pub fn changed_since(path: String, outermost: &str, commit: &str) -> Obstacle {
    let what =
        format!("has changed since commit {commit}; --except {outermost} leaves it as it is");
    Obstacle::conflict_at(path, &what)
}

fn has_stamp(node: &Node, expected: u64) -> Result<bool> {
    Ok(stamp(node, &Attributes::of(node)?)? == expected)
}

impl Verifier<'_> {
    /// Gives the paths, as shown, that are no longer as the commit has left them.
    pub fn changed(&self, part: &Part, stepped: &mut dyn FnMut()) -> Result<Vec<String>> {
        let paths: HashSet<&Path> = part.expected.iter().map(|one| &*one.path).collect();
        let mut view = Cursor::new(self.overlay);
        let mut real = Cursor::new(&self.layer.root);
        let mut changed = Vec::new();
        for Expected { path, state } in &part.expected {
            stepped();
            let context = || format!("cannot look at {}", self.layer.show(path));
            hold(view.find(path)?, *state).with_context(context)?;
            let is_same = match (state, real.find(path).with_context(context)?) {
                (State::Missing, found) => found.is_none(),
                (_, None) => false,
                (State::Present(stamp), Some(node)) => has_stamp(&node, *stamp)?,
                (State::Tree(stamp), Some(node)) => {
                    let is_expected = |name| paths.contains(&*path.join(name));
                    has_stamp(&node, *stamp)? && node.names()?.iter().all(is_expected)
                }
            };
            if !is_same {
                changed.push(self.layer.show(path));
            }
        }
        for (path, former) in &part.former {
            stepped();
            let is_same = match former {
                Former::Directory { now, owner, .. } => {
                    view.find(now)?;
                    let found = real.find(now)?.filter(Node::is_directory);
                    found.is_some_and(|found| owner.is_none_or(|owner| owner == found.stat.stx_uid))
                }
                Former::File(index) => self.is_unchanged_elsewhere(part, *index)?,
                _ => true,
            };
            if !is_same {
                changed.push(self.layer.show(path));
            }
        }
        Ok(changed)
    }

    /// The new directory in which a changed path lies, or else that path.
    pub fn outermost_change(&self, part: &Part, path: String) -> String {
        let trees = part.expected.iter().filter(|one| matches!(one.state, State::Tree(_)));
        let mut trees = trees.map(|tree| self.layer.show(&tree.path));
        trees.find(|tree| Path::new(&path).starts_with(tree)).unwrap_or(path)
    }

    /// For a file that has only names that the commit does not know.
    fn is_unchanged_elsewhere(&self, part: &Part, index: usize) -> Result<bool> {
        let file = part.files.get(index).context("its manifest is damaged")?;
        let Successor::Elsewhere { origin, stamp } = &file.successor else { return Ok(true) };
        let Some(node) = self.layer.find_origin(&hex::decode(origin)?)? else { return Ok(true) };
        let key = self.claim.key(self.layer, &node)?;
        self.claim.add_to_read_set(key, aspect::CONTENT | aspect::RIGHTS)?;
        let Some(stamp) = stamp else { return Ok(true) };
        self.check_right(&node, Access::WRITE_OK, NAMELESS.as_ref())?;
        has_stamp(&node, *stamp)
    }

    /// An owner could take any right.
    fn check_right(&self, node: &Node, access: Access, path: &Path) -> Result<()> {
        let may = |user: &Caller| node.stat.stx_uid == user.uid || user.can(access, node);
        let path = self.layer.show(path);
        ensure!(self.user.is_none_or(may), "permission denied: you may no longer change {path}");
        Ok(())
    }

    /// A user may have lost a right since the commit.
    pub fn check_rights(&self, part: &Part) -> Result<()> {
        let Some(user) = self.user else { return Ok(()) };
        let is_reachable = user.acting(|| Node::at(&self.layer.mount.path).is_ok())?;
        ensure!(
            is_reachable,
            "permission denied: you may no longer reach {}",
            self.layer.show("".as_ref())
        );
        let mut real = Cursor::new(&self.layer.root);
        let mut check = |path: &Path, access| match real.find(path)? {
            Some(node) => self.check_right(&node, access, path),
            None => Ok(()),
        };
        for (_, former) in &part.former {
            if let Former::Directory { now, times, .. } = former {
                let changes = if times.is_some() { Access::WRITE_OK } else { Access::empty() };
                check(now, Access::EXEC_OK | changes)?;
            }
        }
        for (path, former) in &part.former {
            if let Former::File(index) = former
                && let Some(file) = part.files.get(*index)
            {
                let path = self.layer.show(path);
                let may = may_grant(user, &file.attributes);
                ensure!(
                    may,
                    "permission denied: {path} would run with rights that you do not have"
                );
            }
        }
        for file in &part.files {
            if let Successor::At(now) = &file.successor
                && file.is_rewritten
            {
                check(now, Access::WRITE_OK)?;
            }
        }
        Ok(())
    }
}

/// Whether a user has all that a program with these attributes would get.
fn may_grant(user: &Caller, attributes: &Attributes) -> bool {
    let Attributes { uid, gid, mode, xattrs, .. } = attributes;
    let is_in_group = user.gid == *gid || user.groups.contains(&(*gid).into());
    (mode & S_ISUID == 0 || *uid == user.uid)
        && (mode & S_ISGID == 0 || is_in_group)
        && !xattrs.contains_key("security.capability")
}

/// Looks at something in the view as a program would that is going to replace it.
fn hold(node: Option<Node>, state: State) -> std::io::Result<()> {
    match node {
        Some(node) if node.is_file() => node.open(OFlags::RDONLY | OFlags::NONBLOCK).map(drop),
        Some(node) if node.is_directory() && matches!(state, State::Tree(_)) => {
            node.names().map(drop)
        }
        _ => Ok(()),
    }
}
