//! Tells the kernel how to find Btrfs's subvolumes, and moves to them the labels that are for a
//! whole filesystem.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Result;
use sxn_common::secrets::{Identity, Word};
use sxn_host::btf;
use tracing::warn;

use super::labels::Labels;
use super::path_of;
use super::rows::Entry;
use super::state::SharedLabels;
use crate::stall::{RemoteMounts, in_background};

/// So many of a filesystem's files are tried to learn whether its labels have to move.
const SAMPLES: usize = 64;

/// The identity that the kernel now has for the file, if that is still at its path. The look has
/// the file inherit its label.
fn present_identity(
    entry: &Entry,
    labels: &Arc<Labels>,
    mounts: &RemoteMounts,
) -> Option<Identity> {
    let old = entry.label.identity;
    let new = labels.probe(&path_of(&entry.path), 0, mounts).ok()?.identity;
    (new.inode == old.inode && new.generation == old.generation).then_some(new)
}

/// The identities whose labels have gone to others.
fn move_labels(entries: Vec<Entry>, labels: &Arc<Labels>) -> Vec<Identity> {
    let mounts = RemoteMounts::read();
    let mut filesystems = BTreeMap::<_, Vec<_>>::new();
    for entry in entries.into_iter().filter(|entry| !entry.is_outdated) {
        filesystems.entry(entry.label.identity.filesystem).or_default().push(entry);
    }
    let mut moved = Vec::new();
    for (filesystem, entries) in filesystems {
        let look = |entry| present_identity(entry, labels, &mounts);
        let has_moved = |new: Identity| new.filesystem != filesystem && labels.get(&new).is_some();
        if entries.iter().take(SAMPLES).find_map(look).is_some_and(has_moved) {
            let found = entries.iter().filter(|entry| look(entry).is_some_and(has_moved));
            moved.extend(found.map(|entry| entry.label.identity));
        }
    }
    moved
}

/// Whether [`follow`] has work.
pub fn are_new(state: &SharedLabels) -> bool {
    let state = state.borrow();
    state.attached.as_ref().is_some_and(|attached| !attached.knows_btrfs) && btf::has_btrfs()
}

/// A label that cannot be moved stays, and its file inherits it at each open.
pub async fn follow(state: SharedLabels) -> Result<()> {
    let labels = match &mut state.borrow_mut().attached {
        Some(attached) if btf::has_btrfs() => {
            attached.knows_btrfs = true;
            attached.labels.clone()
        }
        _ => return Ok(()),
    };
    match in_background(btf::btrfs_layout).await {
        Ok(layout) => labels.set_word(Word::BtrfsLayout, layout.0)?,
        Err(error) => {
            warn!("the subvolumes of a Btrfs share their labels: {error:#}");
            return Ok(());
        }
    }
    state.borrow_mut().take_steps()?;
    let entries = state.borrow_mut().store.all()?;
    let prober = labels.clone();
    let moved = in_background(move || move_labels(entries, &prober)).await;

    let mut state = state.borrow_mut();
    // The new labels reach the disk before the old ones leave it.
    state.store_all()?;
    for identity in moved {
        labels.remove(&identity)?;
        state.store.remove(&identity);
    }
    if let Some(attached) = &mut state.attached {
        // The directories of added files have new keys too.
        attached.search.start_over();
    }
    labels.recount()
}
