//! Keeps the relics of files on Btrfs from using up a quota of labels. Nothing tells when the last
//! snapshot that holds a file has gone.

use std::cmp::Reverse;
use std::collections::HashMap;

use anyhow::Result;
use sxn_common::limits::USER_RELICS;
use sxn_common::secrets::{Identity, Label};

use super::state::LabelState;

/// So many can come between two looks.
const SLACK: usize = 512;

/// The relics beyond `room` for each account. Derived ones go first, and of those the oldest.
fn surplus(mut relics: Vec<Label>, room: usize) -> Vec<Identity> {
    relics.sort_by_key(|relic| (relic.own == 0, Reverse(relic.last_snapshot)));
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
    if attached.trails.relics <= attached.prune_after {
        return Ok(());
    }
    attached.prune_after = attached.trails.relics + SLACK;
    let labels = &attached.labels;
    let relics = labels.files().filter(|label| label.identity.is_relic());
    for identity in surplus(relics.collect(), USER_RELICS) {
        labels.put(&Label { identity, ..Label::default() })?;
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
    }
}
