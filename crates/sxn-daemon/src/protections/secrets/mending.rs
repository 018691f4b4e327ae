//! Makes new trust count for the past too, so that trusting a service mends it.
//!
//! A taint that began with a reader who is now trusted is lifted from that reader and its service.
//! What they wrote keeps its label, since it may hold the secret, but no longer taints the trusted.

use std::collections::HashMap;

use anyhow::Result;
use sxn_api::secrets::Trail;
use sxn_common::secrets::Taint;
use sxn_policy::secrets::trust::is_own_service;

use super::labels::Labels;
use super::naming::Naming;
use super::processes;
use super::state::LabelState;

/// Processes go on tainting each other until all are mended.
const ROUNDS: usize = 4;

/// What is trusted now, and what was until now, unless the daemon has just started.
pub struct Change<'a> {
    pub old: Option<&'a Naming>,
    pub new: &'a Naming,
}

impl Change<'_> {
    /// The policies to take off a process's taint.
    fn liftable(&self, pid: u32, trail: Option<Trail>) -> u64 {
        let Some(process) = processes::describe(pid) else { return 0 };
        let hops = trail.unwrap_or_default().hops;
        let is_service = process.unit.as_deref().is_some_and(is_own_service);
        let Some(first) = hops.first() else {
            // Its trail is forgotten, as after a restart of the daemon.
            let before = match self.old {
                Some(old) => old.trusting(&process),
                None if is_service => 0,
                None => u64::MAX,
            };
            return self.new.trusting(&process) & !before;
        };
        let is_same_service = is_service && first.process.unit == process.unit;
        let for_reader = self.new.trusting(&first.process);
        if first.pid == pid || is_same_service {
            for_reader
        } else {
            for_reader & self.new.trusting(&process)
        }
    }

    /// `lifted` stands in for the trails that are forgotten, of pipes, sockets and shared memory.
    fn mark_labels(&self, state: &mut LabelState, labels: &Labels, lifted: u64) -> Result<()> {
        let stored = state.store.all()?.into_iter();
        let mut stored: HashMap<_, _> =
            stored.map(|entry| (labels.key(&entry.label.identity), entry)).collect();
        for mut label in labels.all().filter(|label| label.derived.policies != 0) {
            let entry = stored.remove(&labels.key(&label.identity));
            let is_file = entry.as_ref().is_some_and(|entry| !entry.path.is_empty());
            let trail = if is_file {
                entry.and_then(|entry| entry.trail)
            } else {
                state.trail_of(&label.derived)
            };
            let trusting = match trail.unwrap_or_default().hops.first() {
                Some(first) => self.new.trusting(&first.process),
                None if is_file || label.derived.is_from_trusted != 0 => continue,
                None => lifted,
            };
            let is_from_trusted = u16::from(label.derived.policies & !trusting == 0);
            if label.derived.is_from_trusted != is_from_trusted {
                label.derived.is_from_trusted = is_from_trusted;
                labels.put(&label)?;
            }
        }
        Ok(())
    }

    pub fn apply(&self, state: &mut LabelState, labels: &Labels) -> Result<()> {
        let mut lifted = 0;
        for _ in 0..ROUNDS {
            state.take_steps()?;
            let mut mendable = Vec::new();
            for (pid, Taint { mark, .. }) in labels.taints() {
                let policies = mark.policies & self.liftable(pid, state.trail_of(&mark));
                if policies != 0 {
                    lifted |= policies;
                    mendable.push((pid, policies));
                }
            }
            self.mark_labels(state, labels, lifted)?;
            if mendable.is_empty() {
                break;
            }
            for (pid, policies) in mendable {
                labels.lift_taint(pid, policies)?;
            }
            labels.recount()?;
        }
        Ok(())
    }
}
