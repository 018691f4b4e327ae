//! `sxnctl secret clear`.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result, bail};
use sxn_api::varlink::ErrorKind;
use sxn_common::secrets::Label;

use super::commands::{Commands, normal};
use super::labels::Labels;
use super::rows::Entry;

/// How many files beneath some paths have lost their labels, and how many are secrets themselves.
pub struct Cleared {
    pub lifted: usize,
    pub kept: usize,
}

/// The relic that a file in a snapshot needs once it is cleared, or it would inherit its label
/// again.
fn missing_relic(label: &Label, labels: &Labels) -> Option<Label> {
    let identity = label.identity.relic();
    let is_in_snapshot = labels.origin(identity.filesystem).is_some();
    (is_in_snapshot && labels.get(&identity).is_none()).then_some(Label { identity, ..*label })
}

impl Commands<'_> {
    /// Gives whether the process was tainted.
    pub fn clear_process(&self, pid: u32) -> Result<bool> {
        self.taint_of(pid)?;
        let Some(labels) = self.state.borrow().labels() else { return Ok(false) };
        let was_tainted = labels.drop_taint(pid)?;
        labels.recount()?;
        Ok(was_tainted)
    }

    /// The store comes first, or the labels would be back after a reboot.
    fn lift(&self, all: &[Label]) -> Result<()> {
        let mut state = self.state.borrow_mut();
        let labels = state.labels().context("the programs are not attached")?;
        let mut entries = Vec::new();
        for label in all {
            let entry = state.store.get(&label.identity)?.unwrap_or_default();
            entries.push(Entry { label: *label, ..entry });
        }
        let relics: Vec<_> = all.iter().filter_map(|label| missing_relic(label, &labels)).collect();
        for label in all {
            state.store.remove(&label.identity);
        }
        for relic in &relics {
            state.store.put(Entry { label: *relic, ..Entry::default() });
        }
        if let Err(error) = state.store.flush() {
            relics.iter().for_each(|relic| state.store.remove(&relic.identity));
            entries.into_iter().for_each(|entry| state.store.put(entry));
            return Err(error);
        }
        for relic in &relics {
            labels.put(relic)?;
        }
        for label in all {
            labels.remove(&label.identity)?;
        }
        labels.recount()
    }

    /// Gives whether the file had a label.
    pub async fn clear_file(&self, path: &str) -> Result<bool> {
        let Some(label) = self.label_at(path).await? else { return Ok(false) };
        if self.user == 0 {
            let matched = self.probe(path, 0).await?.map_or(0, |found| found.matched);
            if let Some(policy) = self.set().names_of(matched).pop() {
                bail!(
                    "policy {policy} names {path}: exclude it there, or if it was added, use \
                     `sxnctl secret remove`"
                );
            }
        } else if label.own != 0 {
            let message = format!("permission denied: {path} is a secret itself, so ask root");
            bail!(ErrorKind::PermissionDenied.because(message));
        }
        self.lift(&[label])?;
        Ok(true)
    }

    pub async fn clear_trees(&self, paths: &[String]) -> Result<Cleared> {
        let tops = paths.iter().map(|path| normal("paths", path));
        let tops = tops.collect::<Result<BTreeSet<_>>>()?;
        let is_within = |path: &str| {
            Path::new(path).ancestors().filter_map(Path::to_str).any(|above| tops.contains(above))
        };
        let mut files = self.files().await?;
        files.retain(|file| !file.is_missing && is_within(&file.entry.path));
        let Some(labels) = self.state.borrow().labels() else {
            return Ok(Cleared { lifted: 0, kept: 0 });
        };
        let present = files.iter().filter_map(|file| labels.get(&file.entry.label.identity));
        let (derived, secrets): (Vec<_>, Vec<_>) =
            present.filter(|label| self.is_callers(label)).partition(|label| label.own == 0);
        self.lift(&derived)?;
        Ok(Cleared { lifted: derived.len(), kept: secrets.len() })
    }
}
