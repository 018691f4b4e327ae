//! Says what a plan changes, for people.

use std::collections::{HashMap, HashSet};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::fs::{Access, FileType, OFlags};
use similar::TextDiff;
use sxn_api::text::printable;
use sxn_api::tx::{Change, How};

use super::obstacles::Checks;
use super::{DEPTH, Real, Scope, Upper};
use crate::attributes::Attributes;
use crate::content;
use crate::layout::Layer;
use crate::node::{Cursor, Node};
use crate::salvage::fingerprint;
use crate::standing::is_labelled;

const TEXT_BYTES: u64 = 1 << 20;
/// After this a diff is still right, but may be longer than it has to be.
const DIFF_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Listing<'a> {
    layer: &'a Layer,
    scope: &'a Scope<'a>,
    changes: Vec<Change>,
    removed: Vec<PathBuf>,
    moved_directories: HashSet<PathBuf>,
    /// By inode number: the change that gives a real file a new name, and the name that one has
    /// lost.
    arrivals: HashMap<u64, usize>,
    replaced: HashMap<u64, PathBuf>,
    nameless: HashMap<u64, Change>,
}

/// A secret is not shown, since no label could follow it to the client.
fn text(node: &Node) -> Result<Option<String>> {
    let mut bytes = Vec::new();
    match node.kind() {
        FileType::Symlink => bytes = [content::target(node)?, vec![b'\n']].concat(),
        FileType::RegularFile if node.stat.stx_size <= TEXT_BYTES && !is_labelled(node)? => {
            node.open(OFlags::RDONLY)?.take(TEXT_BYTES).read_to_end(&mut bytes)?;
        }
        _ => return Ok(None),
    }
    // A byte that is not UTF-8 is shown as an escape, and does not make the file binary.
    let line = |line: &[u8]| {
        line.split(|byte| *byte == b'\t').map(printable).collect::<Vec<_>>().join("\t")
    };
    Ok((!bytes.contains(&0))
        .then(|| bytes.split(|byte| *byte == b'\n').map(line).collect::<Vec<_>>().join("\n")))
}

impl<'a> Listing<'a> {
    pub fn new(layer: &'a Layer, scope: &'a Scope) -> Self {
        Self {
            layer,
            scope,
            changes: Default::default(),
            removed: Default::default(),
            moved_directories: Default::default(),
            arrivals: Default::default(),
            replaced: Default::default(),
            nameless: Default::default(),
        }
    }

    fn bare(&self, change: How, path: &Path, node: &Node) -> Change {
        let kind = match node.kind() {
            FileType::RegularFile => "file",
            FileType::Directory => "directory",
            FileType::Symlink => "symlink",
            FileType::Fifo => "fifo",
            FileType::Socket => "socket",
            _ => "device",
        };
        Change {
            change,
            path: self.layer.show(path),
            r#type: kind.into(),
            from: Default::default(),
            owner: Default::default(),
            mode: Default::default(),
            differs: Default::default(),
            diff: Default::default(),
        }
    }

    fn diff(&self, path: &str, sides: [Option<&Node>; 2]) -> Result<Option<String>> {
        let read = |side: Option<&Node>| side.map_or(Ok(Some(String::new())), text);
        let may_read =
            |node: &&Node| self.scope.user.is_none_or(|user| user.can(Access::READ_OK, node));
        let Some((old, new)) = (if self.scope.with_text && sides.iter().flatten().all(may_read) {
            read(sides[0])?.zip(read(sides[1])?)
        } else {
            None
        }) else {
            return Ok(None);
        };
        let [from, to] = sides.map(|side| if side.is_some() { path } else { "/dev/null" });
        let diff = TextDiff::configure().timeout(DIFF_TIMEOUT).diff_lines(&old, &new);
        Ok(Some(diff.unified_diff().header(from, to).to_string()).filter(|text| !text.is_empty()))
    }

    fn compared(
        &self,
        how: How,
        upper: &Upper,
        old: &Node,
        present: &Attributes,
    ) -> Result<Change> {
        let mut change = self.bare(how, &upper.path, &upper.node);
        let wanted = &upper.attributes;
        let pair = |show: fn(&Attributes) -> String| {
            Some([present, wanted].map(show)).filter(|[old, new]| old != new)
        };
        change.owner = pair(|one| format!("{}:{}", one.uid, one.gid));
        change.mode = pair(|one| format!("{:04o}", one.mode));
        if old.kind() != upper.node.kind() || content::differs(old, &upper.node)? {
            change.differs.push("content".into());
            change.diff = self.diff(&change.path, [Some(old), Some(&upper.node)])?;
        }
        change.differs.extend((present.xattrs != wanted.xattrs).then(|| "xattrs".into()));
        change.differs.extend(wanted.flags.map(|_| "flags".into()));
        Ok(change)
    }

    /// `otherwise` is what differs if nothing else does.
    fn changed(&self, upper: &Upper, old: &Node, otherwise: &str) -> Result<Change> {
        let mut change = self.compared(How::Changed, upper, old, &Attributes::of(old)?)?;
        if change.differs.is_empty() && change.owner.is_none() && change.mode.is_none() {
            change.differs.push(otherwise.into());
        }
        Ok(change)
    }

    pub fn removed(&mut self, path: PathBuf) {
        self.removed.push(path);
    }

    pub fn directory(&mut self, upper: &Upper, real: &Real, present: &Attributes, moved: bool) {
        let how = if moved { How::Moved } else { How::Changed };
        let differs = upper.attributes.flags.is_some() || !present.same_rights(&upper.attributes);
        if (moved || differs)
            && let Ok(change) = self.compared(how, upper, &real.node, present)
        {
            self.moved_directories.extend(moved.then(|| real.path.clone()));
            self.changes
                .push(Change { from: moved.then(|| self.layer.show(&real.path)), ..change });
        }
    }

    pub fn new_file(&mut self, upper: &Upper, replaced: Option<&Real>) -> Result<()> {
        let change = match replaced {
            Some(old) => {
                self.replaced.insert(old.node.inode(), old.path.clone());
                self.changed(upper, &old.node, "inode")?
            }
            None => {
                let change = self.bare(How::Added, &upper.path, &upper.node);
                Change { diff: self.diff(&change.path, [None, Some(&upper.node)])?, ..change }
            }
        };
        self.changes.push(change);
        Ok(())
    }

    /// One that has a new name counts as added until its old name turns out to be gone.
    pub fn copy(
        &mut self,
        upper: &Upper,
        original: &Node,
        differs: bool,
        stays: bool,
        replaced: Option<&Real>,
    ) -> Result<()> {
        if stays {
            self.changes
                .extend(differs.then(|| self.changed(upper, original, "times")).transpose()?);
            return Ok(());
        }
        self.arrivals.entry(original.inode()).or_insert(self.changes.len());
        if replaced.is_some() {
            return self.new_file(upper, replaced);
        }
        self.changes.push(self.compared(
            How::Added,
            upper,
            original,
            &Attributes::of(original)?,
        )?);
        Ok(())
    }

    pub fn nameless(&mut self, upper: &Upper, original: &Node) -> Result<()> {
        self.nameless.insert(original.inode(), self.changed(upper, original, "times")?);
        Ok(())
    }

    /// Gives whether the file that has lost this name was moved.
    fn departs(&mut self, inode: u64, path: &Path) -> bool {
        if let Some(change) = self.nameless.remove(&inode) {
            self.changes.push(Change {
                path: format!("(another name of {})", self.layer.show(path)),
                ..change
            });
        }
        let Some(index) = self.arrivals.remove(&inode) else { return false };
        self.changes[index].change = How::Moved;
        self.changes[index].from = Some(self.layer.show(path));
        true
    }

    fn deleted(
        &mut self,
        real: &Real,
        checks: &mut Checks,
        originals: &mut HashSet<u64>,
    ) -> Result<()> {
        let Real { node, path } = real;
        if !node.is_directory() {
            originals.insert(fingerprint(node, path));
        }
        if self.moved_directories.contains(path)
            || !checks.on_own_mount(real)
            || self.departs(node.inode(), path)
        {
            return Ok(());
        }
        ensure!(
            path.iter().count() <= DEPTH,
            "it has directories deeper than the limit of {DEPTH}"
        );
        checks.changeable(node, path);
        checks.no_whiteout(real);
        let change = self.bare(How::Deleted, path, node);
        self.changes.push(Change { diff: self.diff(&change.path, [Some(node), None])?, ..change });
        for name in if node.is_directory() { node.names()? } else { Vec::new() } {
            let child = node.child(&name)?.map(|node| Real { node, path: path.join(name) });
            child.map_or(Ok(()), |child| self.deleted(&child, checks, originals))?;
        }
        Ok(())
    }

    /// Adds the fingerprint of each deleted file to `originals`.
    pub fn finish(
        mut self,
        checks: &mut Checks,
        originals: &mut HashSet<u64>,
    ) -> Result<Vec<Change>> {
        let mut real = Cursor::new(&self.layer.root);
        for path in std::mem::take(&mut self.removed) {
            if let Some(node) = real.find(&path)? {
                self.deleted(&Real { node, path }, checks, originals)?;
            }
        }
        for (inode, path) in std::mem::take(&mut self.replaced) {
            self.departs(inode, &path);
        }
        self.changes.extend(self.nameless.into_values());
        Ok(self.changes)
    }
}
