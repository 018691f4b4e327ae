//! Builds the upper half that a transaction would have, had it put the tree back as it was before a
//! commit. Its overlay is no longer mounted.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result};
use jiff::Timestamp;
use rustix::fs::{AtFlags, FileType, Mode, linkat, mkdirat, mknodat, symlinkat};
use sxn_api::text::unescape;
use sxn_api::tx::Commit;
use sxn_common::tx::aspect;

use super::capture::fill;
use super::manifest::{Content, Former, OldFile, Part, Successor};
use crate::attributes::{Attributes, OVERLAYFS, mark, mark_escaped};
use crate::isolation::Claim;
use crate::layout::Layer;
use crate::node::{Cursor, Node, moment};
use crate::store::{self, UPPER};
use crate::{content, flags, sys};

struct Builder<'a> {
    layer: &'a Layer,
    part: &'a Part,
    commit: &'a Commit,
    claim: &'a Claim,
    upper: &'a Node,
    real: Cursor<'a>,
    kept: Option<Node>,
    /// The first name of each file, by its index.
    made: HashMap<usize, &'a Path>,
    /// They get their attributes once they are full.
    directories: Vec<(&'a Path, Attributes)>,
}

/// What lies in a directory that has gone since the commit is left out. That is a conflict, unless
/// the caller has excepted it.
pub fn rebuild(
    layer: &Layer,
    part: &Part,
    commit: &Commit,
    claim: &Claim,
    stepped: &mut dyn FnMut(),
) -> Result<()> {
    let upper = layer.store.child(UPPER)?.context("its store has gone")?;
    let mut builder = Builder {
        layer,
        part,
        commit,
        claim,
        upper: &upper,
        real: Cursor::new(&layer.root),
        kept: store::find(&layer.root, &store::kept_name(&commit.id))?,
        made: HashMap::new(),
        directories: Vec::new(),
    };
    let mut built = Cursor::new(&upper);
    for (path, former) in &part.former {
        let context = || format!("cannot restore {}", layer.show(path));
        builder.add(path, former, &mut built).with_context(context)?;
        stepped();
    }
    for (path, attributes) in builder.directories.iter().rev() {
        if let Some(directory) = built.find(path)? {
            give(attributes, &directory)?;
        }
    }
    Ok(())
}

/// Leaves overlayfs's marks on `node` as they are.
fn give(attributes: &Attributes, node: &Node) -> Result<()> {
    let mut own = attributes.clone();
    own.xattrs.retain(|name, _| !name.starts_with(OVERLAYFS));
    for (name, value) in &attributes.xattrs {
        if let Some(name) = name.strip_prefix(OVERLAYFS) {
            mark_escaped(node, name, &unescape(value))?;
        }
    }
    Ok(own.give(node)?)
}

impl<'a> Builder<'a> {
    fn add(&mut self, path: &'a Path, former: &Former, built: &mut Cursor) -> Result<()> {
        if path.as_os_str().is_empty() {
            return self.existing_directory(path, former, None);
        }
        let Some((parent, name)) = built.locate(path)? else { return Ok(()) };
        match former {
            Former::Missing => mknodat(parent, name, FileType::CharacterDevice, Mode::empty(), 0)?,
            Former::Directory { .. } => {
                self.existing_directory(path, former, Some((parent, name)))?
            }
            Former::DeletedDirectory(attributes) => {
                mark(&make_directory(parent, name)?, "opaque", b"y")?;
                self.directories.push((path, attributes.clone()));
            }
            Former::File(index) => match self.made.get(index) {
                Some(first) => {
                    let first = self.upper.descendant(first)?.context("its first name has gone")?;
                    linkat(first, "", parent, name, AtFlags::EMPTY_PATH)?;
                }
                None => {
                    if self.file(*index, parent, name)? {
                        self.made.insert(*index, path);
                    }
                }
            },
        }
        Ok(())
    }

    /// Has the planner take the flags of the copy of `real`.
    fn flag(&self, real: &Node) -> Result<()> {
        self.claim.add_to_read_set(self.claim.key(self.layer, real)?, aspect::FLAGGED)
    }

    fn existing_directory(
        &mut self,
        path: &'a Path,
        former: &Former,
        place: Option<(&Node, &OsStr)>,
    ) -> Result<()> {
        let Former::Directory { now, rights, times, .. } = former else { return Ok(()) };
        let Some(real) = self.real.find(now)?.filter(Node::is_directory) else { return Ok(()) };
        if let Some((parent, name)) = place {
            let from = Path::new("/").join(&**now);
            mark(&make_directory(parent, name)?, "redirect", from.as_os_str().as_bytes())?;
        }
        let present = Attributes::of(&real)?;
        let mut attributes = rights.clone().unwrap_or(present.clone());
        if attributes.flags.is_some() {
            self.flag(&real)?;
        }
        // Its time must not go back past what others have done there since.
        let (seconds, part) = moment(real.stat.stx_mtime);
        let is_as_left =
            Timestamp::new(seconds, part as i32).is_ok_and(|time| time <= self.commit.time);
        attributes.times = match times {
            None => present.times,
            Some(_) if is_as_left => *times,
            Some(_) => None,
        };
        self.directories.push((path, attributes));
        Ok(())
    }

    fn kept_data(&self, index: usize, digest: u64) -> Result<Node> {
        const LOST: &str = "its old data has been removed or changed, as by a cleaner";
        let kept = self.kept.as_ref().context(LOST)?;
        let data = kept.child(index.to_string())?.filter(Node::is_file).context(LOST)?;
        anyhow::ensure!(content::digest(&data)? == digest, LOST);
        Ok(data)
    }

    /// Gives whether it has been made.
    fn file(&mut self, index: usize, parent: &Node, name: &OsStr) -> Result<bool> {
        let OldFile { kind, attributes, content, successor, is_rewritten } =
            self.part.files.get(index).context("its manifest is damaged")?;
        let kind = FileType::from_raw_mode(*kind);
        let original = match successor {
            Successor::Nowhere => None,
            Successor::At(now) => match self.real.find(now)? {
                Some(found) if found.kind() == kind => Some(found),
                _ => return Ok(false),
            },
            Successor::Elsewhere { origin, .. } => self.layer.find_origin(&hex::decode(origin)?)?,
        };
        // A file that the commit has only taken a name from gets that back, and stays as it is.
        let untouched = if *is_rewritten { None } else { original.as_ref() };
        let mut attributes = untouched.map_or(Ok(attributes.clone()), Attributes::of)?;
        match content {
            Content::Target(target) => symlinkat(&*unescape(target), parent, name)?,
            Content::Device(device) => mknodat(parent, name, kind, Mode::RUSR, *device)?,
            _ => mknodat(parent, name, FileType::RegularFile, Mode::RUSR, 0)?,
        }
        let node = parent.child(name)?.context("its store has gone")?;
        if let Some(original) = &original {
            mark(&node, "origin", &sys::origin_of(original)?)?;
            attributes.xattrs.retain(|name, _| !name.starts_with(OVERLAYFS));
            if attributes.flags.is_some() {
                self.flag(original)?;
            }
        }
        // Some can be set only while it is empty, and a label counts against its owner.
        attributes.flags.map_or(Ok(()), |wanted| flags::set(&node, wanted))?;
        std::os::unix::fs::lchown(parent.link().join(name), Some(attributes.uid), None)?;
        match (content, &original) {
            (Content::Kept(digest), _) if untouched.is_none() => {
                fill(&node, &self.kept_data(index, *digest)?)?;
            }
            (Content::Kept(_) | Content::Unchanged, Some(original)) => fill(&node, original)?,
            _ => {}
        }
        give(&attributes, &node.again()?)?;
        Ok(true)
    }
}

fn make_directory(parent: &Node, name: &OsStr) -> Result<Node> {
    mkdirat(parent, name, Mode::RWXU)?;
    parent.child(name)?.context("its store has gone")
}
