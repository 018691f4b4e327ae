//! Reads a layer's upper half, and works out how to make the real tree the same.
//!
//! overlayfs marks a deleted name with a whiteout, a moved directory with a `redirect` to its old
//! path, a new directory as `opaque`, and a copy of a real file with its `origin`.

mod listing;
mod obstacles;

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use rustix::io::Errno;
use sxn_api::tx::Change;
use sxn_common::tx::{STORES, aspect, keys};

use self::listing::Listing;
use self::obstacles::Checks;
pub use self::obstacles::{Obstacle, is_locked};
use crate::attributes::{Attributes, Marks};
use crate::content;
use crate::isolation::{Claim, Touched, Writes};
use crate::journal::{Attach, Detach, Directory, Name, Rewrite, Steps};
use crate::layout::Layer;
use crate::node::{Node, moment};
use crate::store::{UPPER, WORK};
use crate::users::Caller;

const DEPTH: usize = 1000;

/// Readies the store, and shows nowhere else. Paths are under the store.
pub enum Staging {
    /// Takes something out of a new directory, which would carry it along.
    Extract(PathBuf, PathBuf),
    /// Makes a hard link to the real file with this origin.
    Link(Vec<u8>, PathBuf),
    /// Takes overlayfs's marks off a new file.
    Unmark(PathBuf),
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
}

pub struct Scope<'a> {
    pub began: Timestamp,
    /// Paths of the host's that have to stay where they are.
    pub fixed: &'a [PathBuf],
    pub with_text: bool,
    pub claim: &'a Claim,
    /// Its owner, unless that is root.
    pub user: Option<&'a Caller>,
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
    rewritten: HashSet<u64>,
    checks: Checks<'a>,
    listing: Listing<'a>,
    stepped: &'a mut dyn FnMut(),
}

impl Upper {
    fn new(node: Node, path: PathBuf, stored: PathBuf, travels: bool) -> Result<Self> {
        let (attributes, marks) = Attributes::and_marks(&node)?;
        Ok(Self { node, attributes, marks, path, stored, travels })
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
        rewritten: Default::default(),
        checks,
        listing,
        stepped,
    };
    let upper = layer.store.child(UPPER)?.context("its store has gone")?;
    let root = Real { node: layer.root.again()?, path: PathBuf::new() };
    scan.directory(&Upper::new(upper, PathBuf::new(), UPPER.into(), false)?, Some(&root), false)?;
    scan.index()?;

    let Scan { mut plan, detached, mut checks, listing, .. } = scan;
    plan.changes = listing.finish(&mut checks)?;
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

    fn changes_name(&mut self, directory: &Real, name: &OsStr, is_first: bool) -> Result<()> {
        let key = self.scope.claim.key(self.layer, &directory.node)?;
        let path = directory.path.join(name);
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
        Ok(Some(old))
    }

    /// `real` is the directory that shows through this one.
    fn directory(&mut self, upper: &Upper, real: Option<&Real>, moved: bool) -> Result<()> {
        if let Some(real) = real.filter(|real| !real.path.as_os_str().is_empty())
            && self.original(upper)?.is_some_and(|original| !original.is(&real.node))
        {
            self.checks.gone(&real.path);
        }
        ensure!(
            upper.path.iter().count() <= DEPTH,
            "it has directories deeper than the limit of {DEPTH}"
        );
        let mut has_steps = false;
        for name in upper.node.names()? {
            let is_stores = name == STORES && upper.path.as_os_str().is_empty();
            let Some(node) = upper.node.child(&name)? else { continue };
            if is_stores {
                continue;
            }
            let child =
                Upper::new(node, upper.path.join(&name), upper.stored.join(&name), real.is_none())?;
            let old = real.map(|real| real.node.child(&name)).transpose()?.flatten();
            let old = old.zip(real).map(|(node, real)| Real { node, path: real.path.join(&name) });
            if old.as_ref().is_none_or(|old| self.checks.on_own_mount(old))
                && self.entry(child, old, real)?
            {
                real.map_or(Ok(()), |real| self.changes_name(real, &name, !has_steps))?;
                has_steps = true;
            }
            (self.stepped)();
        }
        let mut attributes = upper.attributes.clone();
        let mut differs = false;
        if let Some(real) = real {
            let present = Attributes::of(&real.node)?;
            let written = |attributes: &Attributes| attributes.times.map(|[_, written]| written);
            let is_newer = written(&present) > written(&attributes)
                && self.checks.is_since_begin(written(&present));
            let is_others = !has_steps
                && self.checks.is_since_begin(Some(moment(real.node.stat.stx_ctime)))
                && !self.checks.is_since_begin(written(&attributes));
            if is_newer || is_others {
                attributes.times = None;
            }
            if !present.same_rights(&attributes) {
                self.changes(&real.node, aspect::RIGHTS, &real.path)?;
            }
            let is_retimed =
                attributes.times.is_some() && written(&present) != written(&attributes);
            differs = is_retimed || !present.same_rights(&attributes);
            if has_steps || differs {
                self.checks.changeable_directory(real, has_steps)?;
                self.touches(&real.node, &real.path)?;
            }
            self.listing.directory(upper, real, &present, moved);
        }
        if has_steps || differs {
            self.plan
                .steps
                .directories
                .push(Directory { path: Name(upper.path.clone()), attributes });
        }
        Ok(())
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
            self.extract(&mut upper);
            self.make_room(&upper, old)?;
            return Ok(true);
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
                self.directory(&upper, Some(real), false).map(|()| false)
            }
            (_, Some(_)) if is_directory && !is_opaque => {
                self.checks.gone(&upper.path);
                Ok(false)
            }
            (_, Some(_)) if !is_directory => self.copy(upper, old),
            _ => {
                let replaced = self.make_room(&upper, old)?;
                if !upper.marks.is_empty() {
                    self.plan.staging.push(Staging::Unmark(upper.stored.clone()));
                }
                if !upper.travels {
                    self.attach(upper.stored.clone(), &upper.path);
                }
                self.listing.new_file(&upper, replaced.as_ref())?;
                if is_directory {
                    self.directory(&upper, None, false)?;
                }
                Ok(!upper.travels)
            }
        }
    }

    fn moved_directory(
        &mut self,
        mut upper: Upper,
        old: Option<Real>,
        from: PathBuf,
    ) -> Result<()> {
        let found = self
            .layer
            .root
            .descendant(&from)
            .with_context(|| format!("cannot move {}", self.layer.show(&from)));
        let Some(node) = found?.filter(Node::is_directory) else {
            self.checks.gone(&from);
            return Ok(());
        };
        let real = Real { node, path: from };
        self.extract(&mut upper);
        self.make_room(&upper, old)?;
        self.detach(&real)?;
        self.attach(directory_slot(real.node.inode()), &upper.path);
        self.directory(&upper, Some(&real), true)
    }

    fn original(&mut self, upper: &Upper) -> Result<Option<Node>> {
        let Some(origin) = upper.origin() else { return Ok(None) };
        let original = match crate::sys::open_origin(&self.layer.opened, origin) {
            Err(error) if Errno::from_io_error(&error) == Some(Errno::STALE) => None,
            opened => Some(Node::new(opened?)?).filter(|node| node.stat.stx_nlink != 0),
        };
        if original.is_none() {
            self.checks.gone(&upper.path);
        }
        Ok(original)
    }

    /// A copy of a real file, under its own name or another.
    fn copy(&mut self, mut upper: Upper, old: Option<Real>) -> Result<bool> {
        let Some(original) = self.original(&upper)? else { return Ok(false) };
        let stays = old.as_ref().is_some_and(|old| old.node.is(&original));
        let mut replaced = None;
        if !stays {
            self.extract(&mut upper);
            replaced = self.make_room(&upper, old)?;
            self.checks.changeable(&original, &upper.path);
            let link = self.slot("link");
            self.plan
                .staging
                .push(Staging::Link(upper.origin().cloned().unwrap_or_default(), link.clone()));
            self.attach(link, &upper.path);
        }
        let differs = self.rewrite(&upper, &original)?;
        self.listing.copy(&upper, &original, differs, stays, replaced.as_ref())?;
        Ok(!stays)
    }

    /// Gives whether the copy differs. Merely opening a file for writing makes one.
    fn rewrite(&mut self, upper: &Upper, original: &Node) -> Result<bool> {
        let opened = self.checks.unlocked(original, &upper.path)?;
        // Only its owner can take a lease on a file.
        let is_users = self.scope.user.is_some() || original.stat.stx_uid != 0;
        let present = Attributes::of(original)?;
        let has_data = content::differs(original, &upper.node)?;
        let ([old_read, old_written], [read, written]) =
            present.times.zip(upper.attributes.times).unwrap_or_default();
        // Reading moves that time too, but only forwards.
        let is_retimed = written != old_written
            || read != old_read && !self.checks.is_since_begin(Some(read.max(old_read)));
        let differs = has_data || is_retimed || !present.same_rights(&upper.attributes);
        if differs && self.rewritten.insert(original.inode()) {
            self.checks.changeable(original, &upper.path);
            let rights = if present.same_rights(&upper.attributes) { 0 } else { aspect::RIGHTS };
            self.touches(original, &upper.path)?;
            self.changes(original, aspect::CONTENT | rights, &upper.path)?;
            if has_data {
                let opened = opened.and_then(|_| self.checks.writable(original, &upper.path));
                if is_users || original.stat.stx_mode & 0o111 != 0 {
                    self.plan.held.extend(opened);
                }
                self.plan.copied += 512 * upper.node.stat.stx_blocks;
                self.plan.bytes += growth(self.layer, original, &upper.node);
            }
            let link = self.slot("link");
            self.plan
                .staging
                .push(Staging::Link(upper.origin().cloned().unwrap_or_default(), link.clone()));
            let data = has_data.then(|| Name(upper.stored.clone()));
            let attributes = upper.attributes.clone();
            self.plan.steps.rewrite.push(Rewrite {
                path: Name(upper.path.clone()),
                stored: Name(link),
                data,
                attributes,
            });
        }
        Ok(differs)
    }

    /// A file with several names that was changed through one, which was then deleted, is only
    /// here.
    fn index(&mut self) -> Result<()> {
        let stored = Path::new(WORK).join("index");
        let index = self
            .layer
            .store
            .descendant(&stored)?
            .context("its filesystem cannot keep hard links whole")?;
        for name in index.names()? {
            let node =
                index.child(&name)?.filter(|node| node.stat.stx_nlink == 1 && !node.is_directory());
            let Some(node) = node.filter(|node| !node.is_whiteout()) else { continue };
            let upper = Upper::new(node, "(a hard link)".into(), stored.join(name), false)?;
            if let Some(original) = self.original(&upper)?
                && self.rewrite(&upper, &original)?
            {
                self.listing.nameless(&upper, &original)?;
            }
        }
        Ok(())
    }
}

/// Only ext4 and tmpfs are sure to write over the blocks that a file has.
fn growth(layer: &Layer, old: &Node, new: &Node) -> u64 {
    let [had, has] = [old, new].map(|node| 512 * node.stat.stx_blocks);
    let reuses = ["ext4", "tmpfs"].contains(&layer.mount.kind.as_str()) && had >= old.stat.stx_size;
    if reuses && has >= new.stat.stx_size { has.saturating_sub(had) } else { has }
}
