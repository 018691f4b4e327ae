//! Plans the copy that overlayfs has made of a real file. The real file stays, and is changed in
//! place.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use sxn_common::tx::aspect;

use super::trace::Survivor;
use super::{Real, Scan, Staging, Upper};
use crate::attributes::Attributes;
use crate::journal::{NAMELESS, Name, Rewrite};
use crate::layout::Layer;
use crate::node::Node;
use crate::salvage::data_fingerprint;
use crate::store::WORK;
use crate::undo::manifest::State;

/// How a copy differs from its original. Merely opening a file for writing makes a copy.
#[derive(Clone, Copy, PartialEq)]
enum Difference {
    None,
    Attributes,
    Data,
}

impl Scan<'_> {
    /// Gives the name in the store of a new link to the copy's original.
    fn link(&mut self, upper: &Upper) -> PathBuf {
        let link = self.slot("link");
        let origin = upper.origin().cloned().unwrap_or_default();
        self.plan.staging.push(Staging::Link(origin, link.clone()));
        link
    }

    /// A copy under its own name or another. Gives whether its directory's entries change.
    pub(super) fn copy(&mut self, mut upper: Upper, old: Option<Real>) -> Result<bool> {
        let Some(original) = self.original(&upper)? else { return Ok(false) };
        self.relies_on(self.scope.claim.key(self.layer, &original)?, u64::MAX);
        let own_path =
            old.as_ref().filter(|old| old.node.is(&original)).map(|old| old.path.clone());
        let stays = own_path.is_some();
        let mut replaced = None;
        if !stays {
            self.extract(&mut upper);
            replaced = self.make_room(&upper, old)?;
            self.checks.changeable(&original, &upper.path);
            let link = self.link(&upper);
            self.attach(link, &upper.path);
        }
        let difference = self.rewrite(&mut upper, &original)?;
        let differs = difference != Difference::None;
        if differs || !stays {
            let stamp = self.survives(&upper, &original, difference, Some(upper.path.clone()))?;
            self.expect(&upper.path, State::Present(stamp));
            self.plan.trace.names.extend(own_path);
            self.note_written(&upper, Some(replaced.as_ref().map_or(&original, |old| &old.node)))?;
        }
        self.listing.copy(&upper, &original, differs, stays, replaced.as_ref())?;
        Ok(!stays)
    }

    /// Gives its stamp.
    fn survives(
        &mut self,
        upper: &Upper,
        original: &Node,
        difference: Difference,
        path: Option<PathBuf>,
    ) -> Result<u64> {
        if let Some(known) = self.plan.trace.survivors.get(&original.inode()) {
            return Ok(known.stamp);
        }
        let stamp = self.stamp(upper)?;
        let has_new_data = difference == Difference::Data;
        let has_new_flags = upper.attributes.flags.is_some();
        let is_rewritten = difference != Difference::None;
        let survivor = Survivor { path, stamp, is_rewritten, has_new_data, has_new_flags };
        self.plan.trace.survivors.insert(original.inode(), survivor);
        Ok(stamp)
    }

    fn rewrite(&mut self, upper: &mut Upper, original: &Node) -> Result<Difference> {
        let opened = self.checks.unlocked(original, &upper.path)?;
        let held = self.aspects(original)?;
        upper.attributes.flags = self.new_flags(upper, original, held)?;
        let present = Attributes::of(original)?;
        let has_data = self.has_new_data(upper, original, held)?;
        let ([old_read, old_written], [read, written]) =
            present.times.zip(upper.attributes.times).unwrap_or_default();
        // Reading moves that time too, but only forwards.
        let is_retimed = written != old_written
            || read != old_read && !self.checks.is_since_begin(Some(read.max(old_read)));
        let has_rights =
            upper.attributes.flags.is_some() || !present.same_rights(&upper.attributes);
        if !has_data && !is_retimed && !has_rights {
            return Ok(Difference::None);
        }
        let difference = if has_data { Difference::Data } else { Difference::Attributes };
        // Under another of its names it has been planned already.
        if self.plan.trace.survivors.contains_key(&original.inode()) {
            return Ok(difference);
        }
        self.checks.changeable(original, &upper.path);
        self.touches(original, &upper.path)?;
        let rights = if has_rights { aspect::RIGHTS } else { 0 };
        self.changes(original, aspect::CONTENT | rights, &upper.path)?;
        if has_data {
            self.originals.insert(data_fingerprint(original));
            let opened = opened.and_then(|_| self.checks.writable(original, &upper.path));
            // Only its owner can take a lease on a file.
            let is_users = self.scope.user.is_some() || original.stat.stx_uid != 0;
            if is_users || original.stat.stx_mode & 0o111 != 0 {
                self.plan.held.extend(opened);
            }
            self.plan.copied += 512 * upper.node.stat.stx_blocks;
            self.plan.bytes += growth(self.layer, original, &upper.node);
        }
        let link = self.link(upper);
        self.plan.steps.rewrite.push(Rewrite {
            path: Name(upper.path.clone()),
            stored: Name(link),
            data: has_data.then(|| Name(upper.stored.clone())),
            attributes: upper.attributes.clone(),
        });
        Ok(difference)
    }

    /// A file with several names that was changed through one, which was then deleted, is only in
    /// overlayfs's index.
    pub(super) fn index(&mut self) -> Result<()> {
        let stored = Path::new(WORK).join("index");
        let index = self.layer.store.descendant(&stored)?;
        let index = index.context("its filesystem cannot keep hard links whole")?;
        for name in index.names()? {
            let Some(node) = index.child(&name)? else { continue };
            if node.stat.stx_nlink != 1 || node.is_directory() || node.is_whiteout() {
                continue;
            }
            let mut upper = Upper::new(node, NAMELESS.into(), stored.join(name), false)?;
            let Some(original) = self.original(&upper)? else { continue };
            let difference = self.rewrite(&mut upper, &original)?;
            if difference != Difference::None {
                self.survives(&upper, &original, difference, None)?;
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
