//! Reads a layer's upper half, and works out how to make the real tree the same.
//!
//! overlayfs marks a deleted name with a whiteout, a moved directory with a `redirect` to its old
//! path, a new directory as `opaque`, and a copy of a real file with its `origin`.

mod copies;
mod directories;
mod listing;
mod mirages;
mod obstacles;
pub mod trace;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use jiff::Timestamp;
use sxn_api::tx::Change;
use sxn_common::limits::TX_DEPTH as DEPTH;
use sxn_common::tx::{aspect, keys};

use self::listing::Listing;
use self::obstacles::Checks;
pub use self::obstacles::{Obstacle, is_locked};
use self::trace::{Trace, Written};
use crate::attributes::{Attributes, Marks};
use crate::isolation::{Claim, Touched, Writes};
use crate::journal::{Attach, Detach, Name, Steps};
use crate::layout::Layer;
use crate::node::{Node, moment};
use crate::salvage::fingerprint;
use crate::selection::Selection;
use crate::store::UPPER;
use crate::undo::manifest::{Expected, State, stamp};
use crate::users::Caller;

/// Readies the store, and shows nowhere else. Paths are under the store.
pub enum Staging {
    /// Takes something out of a new directory, which would carry it along.
    Extract(PathBuf, PathBuf),
    /// Makes a hard link to the real file with this origin.
    Link(Vec<u8>, PathBuf),
    /// Takes overlayfs's marks off a new file.
    Unmark(PathBuf),
    /// Gives a new file the flags that its real directory would have given it.
    AddFlags(PathBuf, u32),
}

#[derive(Default)]
pub struct Plan {
    pub staging: Vec<Staging>,
    pub steps: Steps,
    /// How much more space the steps can take.
    pub bytes: u64,
    /// And how many bytes they copy.
    pub copied: u64,
    /// Files that are to be rewritten. While they are open, nobody can start them or take a lease.
    pub held: Vec<File>,
    pub writes: Writes,
    pub changes: Vec<Change>,
    pub obstacles: Vec<Obstacle>,
    pub trace: Trace,
    /// For a selection: the aspects of each key on which it rests.
    pub relied: HashMap<u64, u64>,
}

#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub began: Timestamp,
    /// Paths of the host's that have to stay where they are.
    pub fixed: &'a [PathBuf],
    pub with_text: bool,
    pub claim: &'a Claim,
    /// Its owner, unless that is root.
    pub user: Option<&'a Caller>,
    pub selection: &'a Selection,
    /// The files that the keeper has locked for the transaction.
    pub locked: &'a [Node],
    /// Whether it is to have an undo, and whether it is one.
    pub keeps_undo: bool,
    pub is_undo: bool,
}

/// Something in the upper half.
struct Upper {
    node: Node,
    attributes: Attributes,
    marks: Marks,
    /// In the view, and in the store once that is staged.
    path: PathBuf,
    stored: PathBuf,
    /// It lies in a new directory, which is attached with all that it holds.
    travels: bool,
    /// The flags that it lacks, if it is new.
    lost_flags: u32,
}

/// Something in the real tree, by its path there.
struct Real {
    node: Node,
    path: PathBuf,
}

struct Scan<'a> {
    layer: &'a Layer,
    scope: &'a Scope<'a>,
    plan: Plan,
    /// Each inode number, and whether it is a directory.
    detached: BTreeMap<PathBuf, (u64, bool)>,
    originals: HashSet<u64>,
    checks: Checks<'a>,
    listing: Listing<'a>,
    stepped: &'a mut dyn FnMut(),
}

impl Upper {
    fn new(node: Node, path: PathBuf, stored: PathBuf, travels: bool) -> Result<Self> {
        let (attributes, marks) = Attributes::in_view(&node)?;
        Ok(Self { node, attributes, marks, path, stored, travels, lost_flags: 0 })
    }

    fn origin(&self) -> Option<&Vec<u8>> {
        self.marks.get("origin").filter(|origin| !origin.is_empty())
    }
}

pub fn plan(layer: &Layer, scope: &Scope, stepped: &mut dyn FnMut()) -> Result<Plan> {
    let checks = Checks::new(layer, scope);
    let listing = Listing::new(layer, scope);
    let mut scan = Scan {
        layer,
        scope,
        plan: Default::default(),
        detached: Default::default(),
        originals: Default::default(),
        checks,
        listing,
        stepped,
    };
    let upper = layer.store.child(UPPER)?.context("its store has gone")?;
    let root = Real { node: layer.root.again()?, path: PathBuf::new() };
    scan.directory(Upper::new(upper, PathBuf::new(), UPPER.into(), false)?, Some(&root), false)?;
    scan.index()?;

    let Scan { mut plan, detached, mut originals, mut checks, listing, .. } = scan;
    plan.changes = listing.finish(&mut checks, &mut originals)?;
    plan.steps.originals = Some(originals);
    plan.obstacles = checks.found;
    for (index, (path, (inode, is_directory))) in detached.into_iter().rev().enumerate() {
        let stored =
            if is_directory { directory_slot(inode) } else { format!("file-{index}").into() };
        plan.steps.detach.push(Detach { path: Name(path), inode, stored: Name(stored) });
    }
    Ok(plan)
}

fn directory_slot(inode: u64) -> PathBuf {
    format!("folder-{inode}").into()
}

impl Scan<'_> {
    fn slot(&self, kind: &str) -> PathBuf {
        format!("{kind}-{}", self.plan.staging.len()).into()
    }

    fn touches(&mut self, real: &Node, path: &Path) -> Result<()> {
        let inode = (self.layer.mount.device.clone(), real.inode());
        let key = self.scope.claim.key(self.layer, real)?;
        self.relies_on(key, if real.is_directory() { aspect::RIGHTS } else { u64::MAX });
        self.plan.writes.touched.insert(inode, Touched { key, path: self.layer.show(path) });
        Ok(())
    }

    fn changes(&mut self, real: &Node, aspects: u64, path: &Path) -> Result<()> {
        let key = self.scope.claim.key(self.layer, real)?;
        let writes = &mut self.plan.writes;
        writes.changed.push((key, aspects, self.layer.show(path)));
        writes.fenced.push(key);
        Ok(())
    }

    fn relies_on(&mut self, key: u64, aspects: u64) {
        if !self.scope.selection.is_everything() {
            *self.plan.relied.entry(key).or_default() |= aspects;
        }
    }

    /// Zero where no undo is going to ask.
    fn stamp(&self, upper: &Upper) -> Result<u64> {
        Ok(if self.scope.keeps_undo { stamp(&upper.node, &upper.attributes)? } else { 0 })
    }

    fn expect(&mut self, path: &Path, state: State) {
        if self.scope.keeps_undo {
            self.plan.trace.results.push(Expected { path: Name(path.to_owned()), state });
        }
    }

    /// `predecessor` is the file that it replaces or rewrites, or else its real directory.
    fn note_written(&mut self, upper: &Upper, predecessor: Option<&Node>) -> Result<()> {
        let time = Some(moment(upper.node.stat.stx_mtime));
        if upper.node.is_file() && self.checks.is_since_begin(time) {
            let key = predecessor.map(|real| self.scope.claim.key(self.layer, real)).transpose()?;
            self.plan.trace.written.push(Written {
                path: upper.path.clone(),
                time,
                predecessor: key,
            });
        }
        Ok(())
    }

    fn changes_name(&mut self, directory: &Real, name: &OsStr, is_first: bool) -> Result<()> {
        let key = self.scope.claim.key(self.layer, &directory.node)?;
        let path = directory.path.join(name);
        self.plan.trace.names.push(path.clone());
        self.plan.writes.changed.push((
            keys::name(key, name.as_bytes()),
            aspect::NAME,
            self.layer.show(&path),
        ));
        if is_first { self.changes(&directory.node, aspect::CONTENT, &path) } else { Ok(()) }
    }

    fn extract(&mut self, upper: &mut Upper) {
        if std::mem::take(&mut upper.travels) {
            let slot = self.slot("extract");
            let old = std::mem::replace(&mut upper.stored, slot.clone());
            self.plan.staging.push(Staging::Extract(old, slot));
        }
    }

    fn attach(&mut self, stored: PathBuf, path: &Path) {
        self.plan.steps.attach.push(Attach { stored: Name(stored), path: Name(path.to_owned()) });
    }

    fn detach(&mut self, real: &Real) -> Result<()> {
        self.checks.removable(real);
        self.touches(&real.node, &real.path)?;
        // Whoever is at work inside it must not go on while it is nowhere.
        if real.node.is_directory() {
            self.plan.writes.fenced.push(self.scope.claim.key(self.layer, &real.node)?);
        }
        self.detached.insert(real.path.clone(), (real.node.inode(), real.node.is_directory()));
        Ok(())
    }

    /// One file takes another's place in one step. Gives that other.
    fn make_room(&mut self, upper: &Upper, old: Option<Real>) -> Result<Option<Real>> {
        let Some(old) = old else { return Ok(None) };
        if old.node.is_directory() || upper.node.is_directory() || upper.node.is_whiteout() {
            self.detach(&old)?;
            self.listing.removed(old.path);
            return Ok(None);
        }
        self.checks.removable(&old);
        self.touches(&old.node, &old.path)?;
        self.originals.insert(fingerprint(&old.node, &upper.path));
        Ok(Some(old))
    }

    /// `old` has its name in the real tree. Gives whether its directory's entries change.
    fn entry(
        &mut self,
        mut upper: Upper,
        old: Option<Real>,
        parent: Option<&Real>,
    ) -> Result<bool> {
        self.checks.no_new_flags(&upper, old.as_ref());
        let is_directory = upper.node.is_directory();
        let is_opaque = upper.marks.get("opaque").is_some_and(|value| value == b"y");
        if upper.node.is_whiteout() {
            let changes = upper.travels || old.is_some();
            if old.is_some() {
                self.expect(&upper.path, State::Missing);
            }
            self.extract(&mut upper);
            self.make_room(&upper, old)?;
            return Ok(changes);
        }
        if let Some(redirect) = upper.marks.get("redirect")
            && is_directory
            && !is_opaque
        {
            let from = match Path::new(OsStr::from_bytes(redirect)) {
                whole if whole.has_root() => whole.iter().skip(1).collect(),
                name => parent.context("a moved directory has no origin")?.path.join(name),
            };
            if old.as_ref().is_none_or(|old| old.path != from) {
                return self.moved_directory(upper, old, from).map(|()| true);
            }
        }
        match (&old, upper.origin()) {
            (Some(real), _) if is_directory && !is_opaque && real.node.is_directory() => {
                self.directory(upper, Some(real), false).map(|()| false)
            }
            (_, Some(_)) if is_directory && !is_opaque => {
                self.checks.gone(&upper.path);
                Ok(false)
            }
            (_, Some(_)) if !is_directory => self.copy(upper, old),
            _ => self.new_entry(upper, old, parent),
        }
    }

    fn new_entry(
        &mut self,
        upper: Upper,
        old: Option<Real>,
        parent: Option<&Real>,
    ) -> Result<bool> {
        let replaced = self.make_room(&upper, old)?;
        if !upper.marks.is_empty() {
            self.plan.staging.push(Staging::Unmark(upper.stored.clone()));
        }
        self.hand_down_flags(&upper);
        let is_attached = !upper.travels;
        if is_attached {
            self.attach(upper.stored.clone(), &upper.path);
        }
        if is_attached && upper.node.is_file() {
            self.plan.trace.arrivals.push(upper.path.clone());
        }
        self.listing.new_file(&upper, replaced.as_ref())?;
        self.note_written(&upper, replaced.as_ref().or(parent).map(|real| &real.node))?;
        let stamp = self.stamp(&upper)?;
        if upper.node.is_directory() {
            self.expect(&upper.path, State::Tree(stamp));
            self.directory(upper, None, false)?;
        } else {
            self.expect(&upper.path, State::Present(stamp));
        }
        Ok(is_attached)
    }

    fn original(&mut self, upper: &Upper) -> Result<Option<Node>> {
        let Some(origin) = upper.origin() else { return Ok(None) };
        let original = self.layer.find_origin(origin)?;
        if original.is_none() {
            self.checks.gone(&upper.path);
        }
        Ok(original)
    }
}
