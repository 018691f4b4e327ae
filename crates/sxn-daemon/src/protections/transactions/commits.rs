//! Shows the past commits, and has their undo expire. The daemon cannot write where their old data
//! is, so a keeper removes that.

use std::collections::BTreeSet;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use jiff::Timestamp;
use sxn_api::methods::{Changes, Commits, GetCommit, OneCommit};
use sxn_tx::undo::expiry::{self, Limits};
use sxn_tx::undo::history::{Entry, History};

use super::keepers;
use crate::Options;
use crate::policies::Desired;
use crate::stall::in_background;

/// Between two looks at the ages and at the disks.
const PAUSE: Duration = Duration::from_secs(4);
/// A sweep leaves out a filesystem that is frozen or not mounted, so it is made again.
const SWEEP_PAUSE: Duration = Duration::from_secs(24 * 3600);

pub fn limits(desired: &Desired) -> Limits {
    let config = &desired.settings.config;
    Limits { days: config.undo_days, bytes: config.undo_size }
}

pub async fn list_commits(options: &Options, uid: u32) -> Result<Commits> {
    let history = History::new(&options.state_dir);
    let all = in_background(move || history.all()).await?;
    let shown =
        all.into_iter().filter(|one| !one.is_forgotten && (uid == 0 || one.commit.uid == uid));
    Ok(Commits { commits: shown.map(|entry| entry.commit).collect() })
}

pub async fn get_commit(options: &Options, request: GetCommit, uid: u32) -> Result<OneCommit> {
    let history = History::new(&options.state_dir);
    in_background(move || {
        let commit = history.find(&request.id, uid)?.commit;
        let (changes, next) = history.changes(&commit.id, request.from.unwrap_or(0))?;
        Ok(OneCommit { commit, changes, next })
    })
    .await
}

pub async fn forget_commit(options: &Options, id: String, uid: u32) -> Result<Changes> {
    let options = options.clone();
    in_background(move || {
        let history = History::new(&options.state_dir);
        history.forget(&history.find(&id, uid)?)?;
        keepers::order(&options, None, None).context("its old files are yet to be removed")?;
        Ok(Changes { changes: vec![format!("commit {id} is forgotten")], ..Changes::default() })
    })
    .await
}

/// What the daemon last knew of the history.
#[derive(Default)]
pub struct Expiry {
    /// The oldest first. `None` until they have been read.
    entries: Option<Vec<Entry>>,
    looked: Option<Instant>,
    swept: Option<Instant>,
}

impl Expiry {
    pub fn is_due(&self, has_news: bool) -> bool {
        let has_work = has_news || self.entries.as_ref().is_none_or(|entries| !entries.is_empty());
        has_work && self.looked.is_none_or(|looked| looked.elapsed() >= PAUSE)
    }

    /// The entries whose old data has to give way on the disks that are low.
    fn yielding(entries: &[Entry]) -> Vec<(&Entry, &Path)> {
        let roots = entries.iter().flat_map(|entry| &entry.kept).map(|(root, _)| &root.0);
        let mut yielding = Vec::new();
        for root in roots.collect::<BTreeSet<_>>() {
            let shortage = rustix::fs::statvfs(root).map_or(0, |space| expiry::shortage(&space, 0));
            let chosen = expiry::to_free(entries.iter(), root, shortage);
            yielding.extend(chosen.into_iter().map(|entry| (entry, root.as_path())));
        }
        yielding
    }

    /// `news` are the commits since the last time. Not for the main thread.
    pub fn enforce(&mut self, options: &Options, limits: Limits, news: Vec<String>) -> Result<()> {
        self.looked = Some(Instant::now());
        let history = History::new(&options.state_dir);
        let mut entries = self.entries.take().map_or_else(|| history.all(), Ok)?;
        for id in news {
            if entries.iter().all(|entry| entry.commit.id != id) {
                entries.extend(history.read(&id)?);
            }
        }
        let now = Timestamp::now();
        let swept = self.swept.get_or_insert_with(Instant::now);
        let mut needs_sweep = swept.elapsed() >= SWEEP_PAUSE;
        if !expiry::expired(&entries, limits, now).is_empty()
            || !Self::yielding(&entries).is_empty()
        {
            // Undos and keepers have removed old data too.
            let present = history.all()?;
            for entry in expiry::expired(&present, limits, now) {
                history.remove(&entry.commit.id)?;
                needs_sweep |= !entry.kept.is_empty();
            }
            for (entry, root) in Self::yielding(&present) {
                expiry::give_way(&history, entry, root)?;
                needs_sweep = true;
            }
            entries = history.all()?;
        }
        self.entries = Some(entries);
        if needs_sweep {
            *swept = Instant::now();
            keepers::order(options, None, None)?;
        }
        Ok(())
    }
}
