//! Finds what the view has hidden from a transaction, or cannot hand over: flags, space, and the
//! whiteouts of other overlays.

use anyhow::Result;
use rustix::fs::OFlags;
use sxn_common::tx::aspect;

use super::{Real, Scan, Staging, Upper};
use crate::allocation::{self, Comparison};
use crate::node::Node;
use crate::sys::ioctls;
use crate::{content, flags};

impl Scan<'_> {
    /// What the kernel has noted of a real file.
    pub(super) fn aspects(&self, real: &Node) -> Result<u64> {
        let claim = self.scope.claim;
        Ok(claim.aspects(claim.key(self.layer, real)?))
    }

    /// Gives the flags that `chattr` has given to the copy of a real file, if they differ.
    pub(super) fn new_flags(
        &mut self,
        upper: &Upper,
        real: &Node,
        held: u64,
    ) -> Result<Option<u32>> {
        if held & aspect::FLAGGED == 0 || !real.is_file() && !real.is_directory() {
            return Ok(None);
        }
        self.checks.changeable(real, &upper.path);
        let old = flags::of(real)?;
        let new = flags::of(&upper.node)?;
        let mut not_carried = flags::NOT_CARRIED;
        if real.is_file() && real.stat.stx_size != 0 {
            not_carried |= flags::NO_COPY_ON_WRITE;
        }
        let hints =
            |node: &Node| node.open(OFlags::RDONLY).map(|file| ioctls::project_and_hints(&file));
        if (old ^ new) & not_carried != 0 || hints(real)? != hints(&upper.node)? {
            self.checks.refuse(&upper.path, "has a change by chattr that cannot be committed");
        } else if held & aspect::FLAGGED_COPY != 0 && old & !new & flags::NOT_COPIED != 0 {
            let cause = "has flags that chattr did not see, since it had been changed before";
            self.checks.refuse(&upper.path, cause);
        }
        Ok(((old ^ new) & flags::CARRIED != 0).then_some(new))
    }

    /// The flags that new files would have had from a real directory, and did not get from its copy.
    pub(super) fn lost_flags(&self, real: &Real, held: u64) -> Result<u32> {
        if self.scope.is_undo || held & aspect::FLAGGED != 0 {
            return Ok(0);
        }
        Ok(flags::of(&real.node)? & flags::NOT_COPIED & flags::inherited(&real.node)?)
    }

    pub(super) fn hand_down_flags(&mut self, upper: &Upper) {
        let lost = match upper.lost_flags {
            lost if upper.node.is_directory() => lost,
            lost if upper.node.is_file() => lost & flags::FOR_FILES,
            _ => 0,
        };
        if lost != 0 {
            self.plan.staging.push(Staging::AddFlags(upper.stored.clone(), lost));
        }
    }

    /// Whether the commit has to write the copy's data, or its space, into the real file.
    pub(super) fn has_new_data(&mut self, upper: &Upper, real: &Node, held: u64) -> Result<bool> {
        let differs = content::differs(real, &upper.node)?;
        if differs && held & aspect::STALE_MAPPING != 0 {
            let cause = "was mapped before its first change, and such a mapping shows no changes \
                         in a transaction; open it for writing before mapping it";
            self.checks.refuse(&upper.path, cause);
        }
        if !real.is_file() || differs && !self.layer.is_transient() {
            return Ok(differs);
        }
        let space = allocation::compare(real, &upper.node)?;
        if space == Comparison::Unknown {
            let cause = "has both holes and preallocated space, which tmpfs cannot hand over";
            self.checks.refuse(&upper.path, cause);
        }
        Ok(differs || space == Comparison::Differs)
    }

    /// Once a directory has a copy, its listing leaves out what looks like a whiteout.
    pub(super) fn find_whiteouts(&mut self, real: &Real, held: u64) -> Result<()> {
        if held & aspect::CONTENT == 0 {
            return Ok(());
        }
        for name in real.node.possible_devices()? {
            if let Some(node) = real.node.child(&name)? {
                self.checks.no_whiteout(&Real { node, path: real.path.join(name) });
            }
        }
        Ok(())
    }
}
