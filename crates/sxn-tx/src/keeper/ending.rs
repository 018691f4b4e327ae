//! From a sealed transaction to its end: prepared, validated and committed, or aborted.

use std::fs;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use sxn_api::keeper::{Channel, Reply, Wishes};
use sxn_api::tx::State;
use sxn_common::tx::state::Phase;
use sxn_host::clock;

use super::{Keeper, Role};
use crate::commit::{self, SHORTEST_FENCE, Staged};
use crate::isolation::{Fence, Rivals, refuse_delegations};
use crate::layout::Layer;
use crate::plan::{Obstacle, Plan, Scope};
use crate::protocol::Progress;
use crate::salvage::Timing;
use crate::selection::Selection;
use crate::undo::{self, Keeping};
use crate::users::{self, Budget};
use crate::{members, recovery, standing};

/// What plans are made for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Diff,
    Check,
    Commit,
}

/// Writers wait this much longer than readers, for the two syncs.
const SYNCING: Duration = Duration::from_secs(15);

pub enum Ending {
    Commit(Wishes),
    Abort(String),
    /// An abort that a conflict may have caused.
    Fail(String),
    Error(anyhow::Error),
}

impl Keeper {
    /// Gives the names of those that had to be stopped. A library's threads and children only lose
    /// the view.
    pub(super) fn end_members(&mut self, with_grace: bool) -> Vec<String> {
        let id = &self.record.transaction.id;
        let grace = if with_grace { members::GRACE } else { Duration::ZERO };
        let mut stopped = Vec::new();
        if let Some(view) = &self.view
            && !self.terms.is_library
        {
            stopped.extend(members::end(id, &view.entrance(), grace, || {
                self.observer.read(&self.layers)
            }));
        }
        self.observer.claim.seal();
        stopped
    }

    pub(super) fn plans(
        &self,
        purpose: Purpose,
        selection: &Selection,
        progress: &mut Progress,
    ) -> Result<Vec<Plan>> {
        let scope = Scope {
            began: self.record.transaction.began,
            fixed: &[],
            with_text: purpose == Purpose::Diff,
            claim: &self.observer.claim,
            user: self.user.as_ref(),
            selection,
            locked: &self.observer.packages.locked,
            keeps_undo: purpose == Purpose::Commit && self.terms.undo.is_some(),
            is_undo: self.undoing.is_some(),
        };
        commit::plans(&self.layers, scope, &self.home.records, progress)
    }

    /// From now on nothing changes the upper halves.
    pub(super) fn close_view(&mut self) -> Result<()> {
        let Some(view) = self.view.take() else { return Ok(()) };
        if !self.terms.is_library {
            view.close()
        } else if self.user.is_some() || self.observer.claim.has_mapped() {
            // Revoking a descriptor stops neither a store nor a call that is under way.
            view.freeze()
        } else {
            Ok(())
        }
    }

    /// A library's commits are not logged: a program can make thousands.
    fn keep_undo(
        &self,
        plans: &mut [(&Layer, Plan)],
        needs_undo: bool,
        progress: &mut Progress,
    ) -> Result<()> {
        if self.terms.is_library {
            return Ok(());
        }
        let keeping = Keeping {
            history: &self.home.history,
            transaction: &self.record.transaction,
            packages: &self.observer.packages,
            limits: self.terms.undo,
            is_redo: self.undoing.as_ref().is_some_and(|undoing| undoing.is_redo),
        };
        let Some(cause) = undo::keep(&keeping, plans, progress)? else { return Ok(()) };
        ensure!(!needs_undo, "it could not be undone after its check: {cause}");
        if self.terms.undo.is_some_and(|limits| limits.days != 0) {
            progress.send(&Reply::Warning(format!("this commit cannot be undone: {cause}")));
        }
        Ok(())
    }

    pub(super) fn verdict(&mut self) -> Option<Obstacle> {
        self.failure.clone().or_else(|| self.observer.verdict(&self.layers, &self.home.records))
    }

    fn loss(&mut self) -> Obstacle {
        self.verdict().unwrap_or(Obstacle::vague("it has lost a conflict"))
    }

    fn stage(&mut self, needs_undo: bool, progress: &mut Progress) -> Result<Staged> {
        if let Some(staged) = self.staged.take() {
            return Ok(staged);
        }
        if self.clients.iter().any(|client| client.role == Role::Joined) {
            self.fail_nested();
        }
        if self.user.is_some() {
            self.check_space();
        }
        // A conflict waits until the changes are known, since a lasting obstacle among them
        // outranks it.
        if let Some(verdict) = self.verdict()
            && !verdict.is_conflict
        {
            return Err(verdict.into());
        }
        self.close_view()?;
        self.observer.start_plan(&self.layers);
        let plans = self.plans(Purpose::Commit, &self.selection, progress);
        let plans = plans.map_err(|error| self.blame(error))?;
        self.record.transaction.changes = plans.iter().flat_map(|plan| &plan.changes).collect();
        let verdict = self.verdict();
        let obstacles = verdict.iter().chain(plans.iter().flat_map(|plan| &plan.obstacles));
        if let Some(obstacle) = obstacles.min_by_key(|one| one.is_conflict) {
            return Err(obstacle.clone().into());
        }
        let mut plans: Vec<_> = self.layers.iter().zip(plans).collect();
        plans.retain(|(_, plan)| plan.steps.count() != 0);
        if self.user.is_some() {
            let steps = plans.iter().map(|(_, plan)| plan.steps.count()).sum();
            users::check_work(steps, plans.iter().map(|(_, plan)| plan.copied).sum())?;
        }
        if self.drops_packages() {
            self.observer.packages.actions.keep_only_reloads();
        }
        self.record.actions = self.observer.packages.actions.clone();
        self.record.boot = sxn_proc::boot_id()?;
        let staged = self.keep_undo(&mut plans, needs_undo, progress).and_then(|()| {
            Staged::new(&self.layers, plans, &mut self.record, &self.home.records, progress)
        });
        staged.map_err(|error| self.blame(error))
    }

    /// A change from outside can make anything fail. If there has been one, it is the real cause.
    pub(super) fn blame(&mut self, error: anyhow::Error) -> anyhow::Error {
        match self.verdict() {
            Some(verdict) => verdict.into(),
            None => error,
        }
    }

    /// Has outside writers wait, and makes sure that none has come first. Gives whether it was
    /// prepared, and so need not look again. The caller holds the lock on all transactions.
    fn guard(&mut self, staged: &Staged, span: Duration) -> Result<bool> {
        recovery::recover(&self.home, Some(&self.isolation))?;
        if self.observer.waiver.is_some() {
            self.observer.claim.revive();
        }
        let was_prepared = self.observer.claim.state().is_guarded(clock::now());
        if !self.observer.claim.block_writers(Phase::Guarded, span) {
            return Err(self.loss().into());
        }
        if !was_prepared {
            self.observer.validate(&self.layers, &staged.writes, &self.home.records)?;
        }
        Ok(was_prepared)
    }

    /// On a failure it is aborted.
    pub(super) fn prepare(&mut self, span: Duration, client: &Channel) {
        let mut prepare = || {
            let staged = self.stage(false, &mut Progress::to(Some(client)))?;
            let _all = self.home.records.lock_all()?;
            let was_prepared = self.guard(&staged, span + SYNCING)?;
            let claim = &self.observer.claim;
            let records = &self.home.records;
            let rivals = Rivals { claim, writes: &staged.writes, records };
            if !was_prepared {
                if let Some(loss) = rivals.winner().or_else(|| rivals.prepared_writer()) {
                    return Err(loss.into());
                }
                claim.add_locks_to_read_set(&staged.writes)?;
                refuse_delegations(&staged.writes)?;
            }
            rivals.publish()?;
            if !claim.block_writers(Phase::Guarded, span) {
                return Err(self.loss().into());
            }
            let until = clock::timestamp(claim.state().deadline());
            self.staged = Some(staged);
            self.record.transaction.prepared_until = Some(until);
            self.observer.describe(&mut self.record.transaction);
            self.home.records.write(&self.record)
        };
        if let Err(error) = prepare() {
            self.finish(Err(error), &mut Progress::to(Some(client)));
        }
    }

    /// After an error, the record's state says on which side of the commit point that was.
    fn commit(&mut self, wishes: &Wishes, progress: &mut Progress) -> Result<()> {
        let was_staged = self.staged.is_some();
        let staged = self.stage(wishes.needs_undo, progress)?;
        if was_staged {
            staged.await_thaw(&self.layers)?;
        }
        let claim = self.observer.claim.clone();
        let records = self.home.records.clone();
        let rivals = Rivals { claim: &claim, writes: &staged.writes, records: &records };
        if wishes.is_patient {
            rivals.outwait();
        }
        let accounts = self.socket.parent().context("its socket has no directory")?;
        let mut budget =
            self.user.as_ref().map(|user| Budget::await_turn(accounts, user.uid)).transpose()?;
        let _all = records.lock_all()?;
        ensure!(!wishes.is_attended || progress.send(&Reply::Deciding), "it timed out");
        budget.iter_mut().for_each(Budget::start);
        // Plain calls wait for an ordinary user only so long. Other transactions would rather wait
        // than lose.
        let end = budget.as_ref().map(|_| Instant::now() + users::FENCE);
        let span = |own| end.map_or(own, |end| end.saturating_duration_since(Instant::now()));
        let for_readers = staged.fence_time();
        let for_writers = staged.fence_time() + SYNCING;

        let was_prepared = self.guard(&staged, span(for_writers))?;
        if staged.is_empty() {
            self.record.advance(State::Committed)?;
            return self.record.advance(State::Applied);
        }
        let fence = Fence::raise(&claim, &staged.writes.fenced, for_writers)?;
        // A prepared transaction has been promised its commit, so nothing can outrank it.
        if !was_prepared {
            if let Some(loss) = rivals.winner() {
                return Err(loss.into());
            }
            refuse_delegations(&staged.writes)?;
        }
        let guarded_until = Instant::now() + span(SHORTEST_FENCE).min(SHORTEST_FENCE);
        let timing = Timing { commit_point: SystemTime::now(), guarded_until };
        if !claim.block_writers(Phase::Committed, span(for_writers)) {
            return Err(self.loss().into());
        }
        staged.carry_labels(&self.layers).context("cannot carry the labels of secrets over")?;
        standing::act_for(self.record.transaction.uid)?;
        rivals.defeat(&self.record.transaction);
        staged.decide(&mut self.record, &records)?;
        fence.stop_readers(span(for_readers), staged.has_gaps());
        staged.apply(&self.layers, timing, &mut self.record.transaction, progress)?;
        staged.publish(&self.layers, &claim, self.undoing.is_some());
        self.record.transaction.fence_expired =
            !fence.release_readers(|| rivals.defeat(&self.record.transaction));
        staged.retire(&self.layers, &mut self.record, &records)?;
        self.record.transaction.fence_expired |= claim.was_breached();
        claim.release_writers();
        Ok(())
    }

    pub(super) fn abort(&mut self, cause: &str) {
        self.end(Ending::Abort(cause.into()), None);
    }

    pub(super) fn end(&mut self, ending: Ending, client: Option<&Channel>) {
        if self.record.transaction.state == State::Active {
            self.end_members(false);
        }
        // No new client is to wait for the end. The daemon removes it too.
        _ = fs::remove_file(&self.socket);
        let mut progress =
            if self.terms.is_library { Progress::silent() } else { Progress::to(client) };
        let outcome = match ending {
            Ending::Commit(wishes) => self.commit(&wishes, &mut progress),
            Ending::Error(error) => Err(error),
            Ending::Abort(cause) => Err(anyhow::Error::msg(cause)),
            Ending::Fail(cause) => Err(self.blame(anyhow::Error::msg(cause))),
        };
        self.finish(outcome, &mut progress);
    }
}
