//! Keeps files that have gone from Btrfs from using up a quota of labels. Nothing tells when the
//! last snapshot that holds one has gone.

use std::cmp::Reverse;
use std::collections::HashMap;

use anyhow::Result;
use sxn_common::limits::USER_RELICS;
use sxn_common::secrets::{Identity, Label};

use super::labels::Labels;
use super::rows::Entry;
use super::state::LabelState;
use super::store::Store;

/// So many can come between two looks.
const SLACK: usize = 512;

/// Counts new relics, to tell when to prune: at the first, and then after each [`SLACK`].
#[derive(Default)]
pub struct Tally {
    count: usize,
    prune_after: usize,
}

impl Tally {
    pub fn add(&mut self, count: usize) {
        self.count += count;
    }

    /// Gives whether it is time to prune, and if so starts the next wait.
    fn take_turn(&mut self) -> bool {
        let is_due = self.count > self.prune_after;
        if is_due {
            self.prune_after = self.count + SLACK;
        }
        is_due
    }
}

/// Takes the labels off a subvolume that has been deleted. If it has had a snapshot, they leave
/// relics. Gives how many.
pub fn bury(
    subvolume: u64,
    last_snapshot: u32,
    labels: &Labels,
    store: &mut Store,
) -> Result<usize> {
    let mut gone: Vec<_> = labels.files().collect();
    gone.retain(|label| label.identity.filesystem == subvolume && label.identity.is_lasting != 0);
    if gone.is_empty() {
        return Ok(0);
    }
    let mut count = 0;
    for label in gone {
        if last_snapshot != 0 && label.identity.is_relic() {
            continue;
        }
        if last_snapshot >= label.identity.generation {
            let identity = label.identity.relic();
            let mut relic = labels.get(&identity).unwrap_or(Label { identity, ..label });
            relic.merge(&label);
            relic.last_snapshot = last_snapshot;
            labels.put(&relic)?;
            let entry = store.get(&label.identity)?.unwrap_or_default();
            store.put(Entry { label: relic, ..entry });
            count += 1;
        }
        labels.remove(&label.identity)?;
        store.remove(&label.identity);
    }
    labels.recount()?;
    Ok(count)
}

/// The relics beyond `room` for each account. Derived ones go first, and of those the oldest. One
/// that is for no snapshot is there to keep a file clean, and stays longest.
fn surplus(mut relics: Vec<Label>, room: usize) -> Vec<Identity> {
    relics.sort_by_key(|relic| {
        (relic.last_snapshot != 0, relic.own == 0, Reverse(relic.last_snapshot))
    });
    let mut counts = HashMap::<u32, usize>::new();
    let mut surplus = Vec::new();
    for relic in relics {
        let count = counts.entry(relic.account).or_default();
        *count += 1;
        if *count > room {
            surplus.push(relic.identity);
        }
    }
    surplus
}

/// Does nothing unless enough have come.
pub fn prune(state: &mut LabelState) -> Result<()> {
    let Some(attached) = &mut state.attached else { return Ok(()) };
    if !attached.trails.relics.take_turn() {
        return Ok(());
    }
    let labels = &attached.labels;
    let relics = labels.files().filter(|label| label.identity.is_relic());
    for identity in surplus(relics.collect(), USER_RELICS) {
        labels.remove(&identity)?;
        state.store.remove(&identity);
    }
    labels.recount()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_account_keeps_its_secrets_and_then_its_latest() {
        let relic = |inode, account, own, last_snapshot| {
            let identity = Identity { inode, ..Identity::default() };
            Label { identity, account, own, last_snapshot, ..Label::default() }
        };
        let relics =
            vec![relic(1, 7, 0, 20), relic(2, 7, 1, 10), relic(3, 7, 0, 30), relic(4, 8, 0, 1)];
        let inodes: Vec<_> = surplus(relics, 2).iter().map(|identity| identity.inode).collect();
        assert_eq!(inodes, [1]);
        assert_eq!(surplus(vec![relic(1, 7, 1, 20), relic(2, 7, 0, 0)], 1)[0].inode, 1);
    }
}
