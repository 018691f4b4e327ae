//! Commits a part of a transaction, and keeps one open that has been reviewed and has lost.

use anyhow::{Result, ensure};
use sxn_api::keeper::{Channel, Reply, Wishes};

use super::Keeper;
use super::ending::{Ending, Purpose};
use crate::isolation::{Rivals, Writes};
use crate::plan::{Obstacle, Plan};
use crate::protocol::Progress;
use crate::selection::{Selection, Waiver};

/// So many characters of its id are in the name that a kept transaction gets.
const NAMED_CHARACTERS: usize = 6;

fn changes(plans: &[Plan]) -> Vec<sxn_api::tx::Change> {
    plans.iter().flat_map(|plan| plan.changes.clone()).collect()
}

impl Keeper {
    /// Makes `selection` what is to be committed, and gives its plans. Changes nothing if it fails.
    pub(super) fn select(
        &mut self,
        selection: Selection,
        progress: &mut Progress,
    ) -> Result<Vec<Plan>> {
        self.observer.waiver = None;
        self.selection = Selection::default();
        let whole = self.plans(Purpose::Check, &self.selection, progress)?;
        if selection.is_everything() {
            return Ok(whole);
        }
        let all = changes(&whole);
        if self.undoing.is_none() {
            let mut obstacles = self.observer.verdicts(&self.layers, &self.home.records);
            obstacles.extend(whole.iter().flat_map(|plan| plan.obstacles.clone()));
            obstacles.extend(self.observer.look_again(&self.layers, &Writes::default()));
            let conflicts = obstacles.iter().filter_map(|one| Some(&one.rival.as_ref()?.path));
            let changed = all.iter().flat_map(|change| change.from.iter().chain([&change.path]));
            selection.check_paths(changed.chain(conflicts).map(String::as_str))?;
        }
        let part = self.plans(Purpose::Check, &selection, progress)?;
        selection.check_split(&all, &changes(&part))?;
        let relied = part.iter().flat_map(|plan| plan.relied.clone()).collect();
        self.observer.waiver = Some(Waiver { selection: selection.clone(), relied });
        self.selection = selection;
        Ok(part)
    }

    /// Whether the selection leaves out what dpkg has done.
    pub(super) fn drops_packages(&self) -> bool {
        !self.observer.packages.marks.is_empty() && !self.selection.includes("/var/lib/dpkg/status")
    }

    /// The conflict that a commit of these plans would lose.
    fn foresee(&mut self, plans: Vec<Plan>) -> Option<Obstacle> {
        let mut obstacles = Vec::from_iter(self.verdict());
        let mut writes = Writes::default();
        for plan in plans {
            obstacles.extend(plan.obstacles);
            writes.changed.extend(plan.writes.changed);
            writes.fenced.extend(plan.writes.fenced);
        }
        obstacles.extend(self.observer.look_again(&self.layers, &writes));
        let claim = &self.observer.claim;
        obstacles.extend(Rivals { claim, writes: &writes, records: &self.home.records }.winner());
        obstacles.into_iter().find(|obstacle| obstacle.is_conflict)
    }

    /// The transaction is sealed.
    pub(super) fn commit_with(&mut self, wishes: Wishes, client: &Channel) -> Result<Reply> {
        let selection = Selection { only: wishes.only.clone(), except: wishes.except.clone() };
        let is_prepared = self.staged.is_some();
        ensure!(!is_prepared || selection.is_everything(), "what is prepared is committed whole");
        let is_named = self.record.transaction.name.is_some();
        let keeps = wishes.keeps || is_named && self.was_reviewed || !selection.is_everything();
        if keeps && !is_prepared {
            let plans = self.select(selection, &mut Progress::to(Some(client)))?;
            if let Some(conflict) = self.foresee(plans) {
                return Ok(self.keep_open(conflict));
            }
        }
        self.end(Ending::Commit(wishes), Some(client));
        Ok(Reply::Done)
    }

    fn keep_open(&mut self, conflict: Obstacle) -> Reply {
        self.observer.waiver = None;
        self.selection = Selection::default();
        self.was_reviewed = true;
        self.note_cause(Some(&conflict.into()));
        let transaction = &mut self.record.transaction;
        transaction.name.get_or_insert(format!("review-{}", &transaction.id[..NAMED_CHARACTERS]));
        self.home.records.write_or_log(&self.record);
        Reply::Kept(self.record.transaction.clone().into())
    }
}
