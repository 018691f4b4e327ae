//! Plans a directory: its entries, and then its own attributes.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use rustix::fs::FileType;
use sxn_common::tx::{STORES, aspect, keys};

use super::trace::{Visit, Written};
use super::{DEPTH, Real, Scan, Upper, directory_slot};
use crate::attributes::Attributes;
use crate::journal::{Directory, Name};
use crate::node::{Node, moment};
use crate::undo::manifest::State;

impl Scan<'_> {
    fn is_selected(&self, upper: &Upper) -> bool {
        let selection = self.scope.selection;
        selection.is_everything() || selection.includes(&self.layer.show(&upper.path))
    }

    fn is_left_out(&self, upper: &Upper) -> bool {
        let leads_on = || {
            upper.node.is_directory()
                && self.scope.selection.leads_through(&self.layer.show(&upper.path))
        };
        !self.is_selected(upper) && !leads_on()
    }

    /// `real` is the directory that shows through this one.
    pub(super) fn directory(
        &mut self,
        mut upper: Upper,
        real: Option<&Real>,
        moved: bool,
    ) -> Result<()> {
        ensure!(
            upper.path.iter().count() <= DEPTH,
            "it has directories deeper than the limit of {DEPTH}"
        );
        let Some(real) = real else {
            if self.entries(&upper, None)? {
                let path = Name(upper.path);
                self.plan.steps.directories.push(Directory { path, attributes: upper.attributes });
            }
            return Ok(());
        };
        if !real.path.as_os_str().is_empty()
            && self.original(&upper)?.is_some_and(|original| !original.is(&real.node))
        {
            self.checks.gone(&real.path);
        }
        let held = self.aspects(&real.node)?;
        self.find_whiteouts(real, held)?;
        upper.lost_flags = self.lost_flags(real, held)?;
        let has_steps = self.entries(&upper, Some(real))?;
        self.own_attributes(upper, real, held, has_steps, moved)
    }

    /// Gives whether any name in it changes.
    fn entries(&mut self, upper: &Upper, real: Option<&Real>) -> Result<bool> {
        let mut has_steps = false;
        let key = real.map(|real| self.scope.claim.key(self.layer, &real.node)).transpose()?;
        if let Some(key) = key {
            self.relies_on(key, aspect::RIGHTS);
        }
        for (name, kind) in upper.node.entries()? {
            (self.stepped)();
            if name == STORES && upper.path.as_os_str().is_empty() {
                continue;
            }
            let found = if self.scope.keeps_undo && kind == FileType::RegularFile {
                Some(upper.node.readable_child(&name)?)
            } else {
                upper.node.child(&name)?
            };
            let Some(node) = found else { continue };
            let path = upper.path.join(&name);
            let mut child = Upper::new(node, path, upper.stored.join(&name), real.is_none())?;
            child.lost_flags = upper.lost_flags;
            if self.is_left_out(&child) {
                has_steps |= child.travels;
                self.extract(&mut child);
                continue;
            }
            let Some((real, key)) = real.zip(key) else {
                has_steps |= self.entry(child, None, None)?;
                continue;
            };
            self.relies_on(keys::name(key, name.as_encoded_bytes()), aspect::NAME);
            let old =
                real.node.child(&name)?.map(|node| Real { node, path: real.path.join(&name) });
            if old.as_ref().is_none_or(|old| self.checks.on_own_mount(old))
                && self.entry(child, old, Some(real))?
            {
                self.changes_name(real, &name, !has_steps)?;
                has_steps = true;
            }
        }
        Ok(has_steps)
    }

    fn own_attributes(
        &mut self,
        mut upper: Upper,
        real: &Real,
        held: u64,
        has_steps: bool,
        moved: bool,
    ) -> Result<()> {
        let present = Attributes::of(&real.node)?;
        if self.is_selected(&upper) {
            upper.attributes.flags = self.new_flags(&upper, &real.node, held)?;
        } else {
            upper.attributes = Attributes { times: None, ..present.clone() };
        }
        let written = |attributes: &Attributes| attributes.times.map(|[_, written]| written);
        let is_newer = written(&present) > written(&upper.attributes)
            && self.checks.is_since_begin(written(&present));
        let is_others = !has_steps
            && self.checks.is_since_begin(Some(moment(real.node.stat.stx_ctime)))
            && !self.checks.is_since_begin(written(&upper.attributes));
        if is_newer || is_others {
            upper.attributes.times = None;
        }
        let wanted = &upper.attributes;
        let has_new_flags = wanted.flags.is_some();
        let has_new_rights = has_new_flags || !present.same_rights(wanted);
        let is_retimed = wanted.times.is_some() && written(&present) != written(wanted);
        if has_new_rights {
            self.changes(&real.node, aspect::RIGHTS, &real.path)?;
        }
        if has_new_rights || moved {
            self.expect(&upper.path, State::Present(self.stamp(&upper)?));
        }
        if has_steps && self.checks.is_since_begin(written(wanted)) {
            let predecessor = Some(self.scope.claim.key(self.layer, &real.node)?);
            let path = upper.path.clone();
            self.plan.trace.written.push(Written { path, time: None, predecessor });
        }
        self.plan.trace.directories.push(Visit {
            before: real.path.clone(),
            after: upper.path.clone(),
            has_new_rights,
            has_new_flags,
            has_new_times: has_steps || is_retimed,
        });
        self.listing.directory(&upper, real, &present, moved);
        if has_steps || has_new_rights || is_retimed {
            self.checks.changeable_directory(real, has_steps)?;
            self.touches(&real.node, &real.path)?;
            let path = Name(upper.path);
            self.plan.steps.directories.push(Directory { path, attributes: upper.attributes });
        }
        Ok(())
    }

    pub(super) fn moved_directory(
        &mut self,
        mut upper: Upper,
        old: Option<Real>,
        from: PathBuf,
    ) -> Result<()> {
        let found = self.layer.root.descendant(&from);
        let found = found.with_context(|| format!("cannot move {}", self.layer.show(&from)))?;
        let Some(node) = found.filter(Node::is_directory) else {
            self.checks.gone(&from);
            return Ok(());
        };
        let real = Real { node, path: from };
        self.extract(&mut upper);
        self.make_room(&upper, old)?;
        self.detach(&real)?;
        self.attach(directory_slot(real.node.inode()), &upper.path);
        self.directory(upper, Some(&real), true)
    }
}
