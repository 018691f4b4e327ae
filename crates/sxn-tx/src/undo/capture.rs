//! Keeps what the undo of a commit needs.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::{FileType, Mode, OFlags, fstatvfs, makedev, mkdirat, openat};
use sxn_api::text::escape;
use sxn_api::tx::{Commit, Transaction};

use super::expiry::{self, Limits};
use super::history::{Entry, History};
use super::manifest::{Content, Former, Manifest, OldFile, Part, Successor};
use crate::attributes::{Attributes, OVERLAYFS};
use crate::journal::{Name, VERSION};
use crate::layout::Layer;
use crate::node::{Cursor, Node};
use crate::packages::{Inverse, Packages, rescue};
use crate::plan::Plan;
use crate::plan::trace::{Survivor, Trace, Visit};
use crate::protocol::Progress;
use crate::standing::{carry_label, is_labelled};
use crate::store::{self, KEPT};
use crate::{content, flags, sys};

const SET_ID: u32 = 0o6000;
/// What a file takes even if it is empty.
const INODE_BYTES: u64 = 256;

pub struct Keeping<'a> {
    pub history: &'a History,
    pub transaction: &'a Transaction,
    pub packages: &'a Packages,
    /// `None` if no undo is wanted.
    pub limits: Option<Limits>,
    pub is_redo: bool,
}

/// Describes one layer as it is before the commit.
struct Capture<'a> {
    layer: &'a Layer,
    trace: &'a Trace,
    former: BTreeMap<PathBuf, Former>,
    files: Vec<OldFile>,
    /// By inode number: the file's index, and how many of its names have not been met.
    known: HashMap<u64, (usize, u32)>,
    /// The index and a path of each file whose data is to be copied.
    to_copy: Vec<(usize, PathBuf)>,
    bytes: u64,
}

fn whole_attributes(node: &Node, with_flags: bool) -> Result<Attributes> {
    let (mut attributes, marks) = Attributes::and_marks(node)?;
    let marks =
        marks.into_iter().map(|(name, value)| (format!("{OVERLAYFS}{name}"), escape(&value)));
    attributes.xattrs.extend(marks);
    if with_flags && (node.is_file() || node.is_directory()) {
        attributes.flags = Some(flags::of(node)?);
    }
    Ok(attributes)
}

impl<'a> Capture<'a> {
    fn new(layer: &'a Layer, trace: &'a Trace) -> Result<Self> {
        let mut capture = Self {
            layer,
            trace,
            former: BTreeMap::new(),
            files: Vec::new(),
            known: HashMap::new(),
            to_copy: Vec::new(),
            bytes: 0,
        };
        let mut real = Cursor::new(&layer.root);
        for visit in &trace.directories {
            capture.directory(visit, &mut real)?;
        }
        for path in &trace.names {
            capture.name(path, real.find(path)?)?;
        }
        Ok(capture)
    }

    fn directory(&mut self, visit: &Visit, real: &mut Cursor) -> Result<()> {
        let mut rights = None;
        let mut times = None;
        let mut owner = None;
        if visit.has_new_rights || visit.has_new_times {
            let node = real.find(&visit.before)?.context("a directory has gone")?;
            let mut attributes = Attributes::of(&node)?;
            if visit.has_new_flags {
                attributes.flags = Some(flags::of(&node)?);
            }
            times = attributes.times;
            owner = (!visit.has_new_rights).then_some(attributes.uid);
            rights = visit.has_new_rights.then_some(attributes);
        }
        let now = Name(visit.after.clone());
        self.former.insert(visit.before.clone(), Former::Directory { now, owner, rights, times });
        Ok(())
    }

    fn name(&mut self, path: &Path, node: Option<Node>) -> Result<()> {
        if self.former.contains_key(path) {
            return Ok(());
        }
        let former = match node {
            None => Former::Missing,
            Some(node) if node.is_directory() => {
                for name in node.names()? {
                    self.name(&path.join(&name), node.child(&name)?)?;
                }
                Former::DeletedDirectory(whole_attributes(&node, true)?)
            }
            Some(node) => Former::File(self.file(path, &node)?),
        };
        self.former.insert(path.to_owned(), former);
        Ok(())
    }

    /// Gives its index.
    fn file(&mut self, path: &Path, node: &Node) -> Result<usize> {
        let survivor = self.trace.survivors.get(&node.inode());
        if let Some((index, unmet)) = self.known.get_mut(&node.inode()) {
            *unmet = unmet.saturating_sub(1);
            if *unmet == 0 && survivor.is_none_or(|survivor| survivor.path.is_none()) {
                self.files[*index].successor = Successor::Nowhere;
            }
            return Ok(*index);
        }
        let index = self.files.len();
        let unmet = node.stat.stx_nlink.saturating_sub(1);
        self.known.insert(node.inode(), (index, unmet));
        let successor = match survivor {
            Some(Survivor { path: Some(path), .. }) => Successor::At(Name(path.clone())),
            _ if unmet == 0 => Successor::Nowhere,
            _ => Successor::Elsewhere {
                origin: hex::encode(sys::origin_of(node)?),
                stamp: survivor.map(|survivor| survivor.stamp),
            },
        };
        let stays = survivor.filter(|survivor| survivor.path.is_some());
        let attributes = whole_attributes(node, stays.is_none_or(|stays| stays.has_new_flags))?;
        // A digest is not enough to vouch for a program that is going to get privileges back.
        let may_be_privileged = attributes.mode & SET_ID != 0 || !attributes.xattrs.is_empty();
        let content = match node.kind() {
            FileType::Symlink => Content::Target(escape(&content::target(node)?)),
            FileType::RegularFile => match stays {
                Some(stays) if !stays.has_new_data && !may_be_privileged => Content::Unchanged,
                _ => {
                    self.to_copy.push((index, path.to_owned()));
                    self.bytes += 512 * node.stat.stx_blocks + INODE_BYTES;
                    Content::Kept(0)
                }
            },
            _ => Content::Device(makedev(node.stat.stx_rdev_major, node.stat.stx_rdev_minor)),
        };
        let is_rewritten = survivor.is_some_and(|survivor| survivor.is_rewritten);
        let kind = node.kind().as_raw_mode();
        self.files.push(OldFile { kind, attributes, content, successor, is_rewritten });
        Ok(index)
    }

    fn copy_data(&mut self, progress: &mut Progress) -> Result<()> {
        if self.to_copy.is_empty() {
            return Ok(());
        }
        mkdirat(&self.layer.store, KEPT, Mode::RWXU)?;
        let kept = self.layer.store.child(KEPT)?.context("its store has gone")?;
        let mut real = Cursor::new(&self.layer.root);
        for (index, path) in &self.to_copy {
            let original = real.find(path)?.filter(Node::is_file).context("a file has gone")?;
            let copy = copy(&original, &kept, index.to_string().as_ref())
                .with_context(|| format!("cannot copy {}", self.layer.show(path)))?;
            self.files[*index].content = Content::Kept(content::digest(&copy)?);
            progress.step();
        }
        Ok(())
    }
}

/// Makes a file of root's in `directory` with the data and the label of `original`.
fn copy(original: &Node, directory: &Node, name: &std::ffi::OsStr) -> Result<Node> {
    let how = OFlags::CREATE | OFlags::EXCL | OFlags::RDONLY | OFlags::CLOEXEC;
    let copy = Node::new(openat(directory, name, how, Mode::RUSR | Mode::WUSR)?)?;
    fill(&copy, original)?;
    Ok(copy.again()?)
}

/// `empty` is not open for writing.
pub(super) fn fill(empty: &Node, original: &Node) -> Result<()> {
    if carry_label(original, empty)? {
        ensure!(is_labelled(empty)?, "there is no room for another label");
    }
    if original.stat.stx_size != 0 || original.stat.stx_blocks != 0 {
        content::overwrite(empty, original)?;
    }
    Ok(())
}

impl Keeping<'_> {
    /// Has older commits give way until a layer can take `bytes` and not be low, and gives whether
    /// it can. Unless `is_urgent`, none gives way in vain.
    fn make_room(&self, layer: &Layer, bytes: u64, is_urgent: bool) -> Result<bool> {
        let shortage = expiry::shortage(&fstatvfs(&layer.opened)?, bytes);
        if bytes == 0 || shortage == 0 {
            return Ok(true);
        }
        let Transaction { uid, undoes, .. } = self.transaction;
        let all = self.history.all()?;
        let yielding = all.iter().filter(|entry| {
            (*uid == 0 || entry.commit.uid == *uid) && Some(&entry.commit.id) != undoes.as_ref()
        });
        let chosen = expiry::to_free(yielding, layer.path(), shortage);
        let is_enough =
            chosen.iter().map(|entry| entry.kept_on(layer.path())).sum::<u64>() >= shortage;
        if is_enough || is_urgent {
            for entry in chosen {
                expiry::give_way(self.history, entry, layer.path())?;
                store::clear(&layer.root, &store::kept_name(&entry.commit.id), false)?;
            }
        }
        Ok(is_enough)
    }

    /// Also gives the bytes that are kept on each filesystem.
    fn manifest(
        &self,
        plans: &mut [(&Layer, Plan)],
        progress: &mut Progress,
    ) -> Result<(Manifest, Vec<(Name, u64)>)> {
        let limits = self.limits.context("it was made with --no-undo")?;
        ensure!(limits.days != 0, "undo_days is 0 in sxnd.toml");
        let results: Vec<_> =
            plans.iter_mut().map(|(_, plan)| std::mem::take(&mut plan.trace.results)).collect();
        let captures = plans.iter().map(|(layer, plan)| Capture::new(layer, &plan.trace));
        let captures = captures.collect::<Result<Vec<_>>>()?;
        let bytes: u64 = captures.iter().map(|capture| capture.bytes).sum();
        let kibibytes = bytes.div_ceil(1024);
        ensure!(
            bytes <= limits.bytes,
            "its old files take {kibibytes} KiB, more than undo_size in sxnd.toml"
        );
        for (capture, (layer, plan)) in captures.iter().zip(&*plans) {
            let fits =
                capture.bytes == 0 || self.make_room(layer, capture.bytes + plan.bytes, false)?;
            ensure!(fits, "the disk of {} is too low for its old files", layer.show("".as_ref()));
        }
        let copies = captures.iter().map(|capture| capture.to_copy.len() as u64).sum();
        progress.start("keeping the old files", copies);
        let mut manifest = Manifest {
            version: VERSION,
            boot: sxn_proc::boot_id()?,
            parts: Vec::new(),
            services: Inverse::of(&self.packages.actions)?,
            has_packages: !self.packages.marks.is_empty(),
        };
        let mut kept = Vec::new();
        for (mut capture, expected) in captures.into_iter().zip(results) {
            capture.copy_data(progress)?;
            let root = Name(capture.layer.path().to_owned());
            if capture.bytes != 0 {
                kept.push((root.clone(), capture.bytes));
            }
            manifest.parts.push(Part {
                root,
                transient: capture.layer.is_transient(),
                expected,
                former: capture.former.into_iter().map(|(path, was)| (Name(path), was)).collect(),
                files: capture.files,
            });
        }
        if self.packages.rescued_bytes != 0 {
            kept.push((Name(rescue::directory()?), self.packages.rescued_bytes));
        }
        Ok((manifest, kept))
    }
}

/// Adds a commit to the history, before its plans are staged. Gives why it could not be undone.
pub fn keep(
    keeping: &Keeping,
    plans: &mut [(&Layer, Plan)],
    progress: &mut Progress,
) -> Result<Option<String>> {
    for (layer, plan) in &*plans {
        keeping.make_room(layer, plan.bytes, true)?;
    }
    let Transaction { id, name, program, uid, changes, undoes, .. } = keeping.transaction.clone();
    let commit = Commit { id, name, program, uid, changes, undoes, ..Commit::default() };
    let mut entry =
        Entry { version: VERSION, commit, is_redo: keeping.is_redo, ..Entry::default() };
    let mut manifest = None;
    match keeping.manifest(plans, progress) {
        Ok((made, kept)) => {
            manifest = Some(made);
            entry.kept = kept;
        }
        Err(error) => {
            entry.commit.no_undo = Some(sxn_api::text::printable(format!("{error:#}")));
            for (layer, _) in &*plans {
                store::discard_kept(&layer.store)?;
            }
        }
    }
    let no_undo = entry.commit.no_undo.clone();
    let changes = plans.iter().flat_map(|(_, plan)| &plan.changes);
    keeping.history.add(entry, manifest.as_ref().map(|manifest| (manifest, changes)))?;
    Ok(no_undo)
}
