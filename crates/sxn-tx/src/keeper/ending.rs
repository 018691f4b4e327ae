//! From a sealed transaction to its end: prepared, validated and committed, or aborted.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use sxn_api::keeper::Channel;
use sxn_api::text::printable;
use sxn_api::tx::State;
use sxn_common::tx::state::Phase;
use sxn_host::clock;
use sxn_host::journal::{Priority, log};

use super::{Keeper, Role};
use crate::commit::{self, Staged};
use crate::isolation::{Fence, Rivals, refuse_delegations};
use crate::plan::{Obstacle, Plan, Scope};
use crate::protocol::Progress;
use crate::users::{self, Budget};
use crate::{members, recovery, standing, store};

/// Writers wait this much longer than readers, for the two syncs.
const SYNCING: Duration = Duration::from_secs(15);
const CAUSE_CHARACTERS: usize = 4096;

pub enum Ending {
    Commit {
        is_patient: bool,
    },
    Abort(String),
    /// An abort that a conflict may have caused.
    Fail(String),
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

    pub(super) fn plans(&self, with_text: bool, progress: &mut Progress) -> Result<Vec<Plan>> {
        let began = self.record.transaction.began;
        let claim = &self.observer.claim;
        let user = self.user.as_ref();
        commit::plans(
            &self.layers,
            Scope { began, fixed: &[], with_text, claim, user },
            &self.records,
            progress,
        )
    }

    pub(super) fn verdict(&mut self) -> Option<Obstacle> {
        self.failure.clone().or_else(|| self.observer.verdict(&self.layers, &self.records))
    }

    fn loss(&mut self) -> Obstacle {
        self.verdict().unwrap_or(Obstacle::vague("it has lost a conflict"))
    }

    fn stage(&mut self, progress: &mut Progress) -> Result<Staged> {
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
        let view = self.view.take().context("it has no view")?;
        if !self.terms.is_library {
            view.close()?;
        } else if self.user.is_some() || self.observer.claim.has_mapped() {
            // Revoking a descriptor stops neither a store nor a call that is under way.
            view.freeze()?;
        } else {
            drop(view);
        }
        let plans = self.plans(false, progress).map_err(|error| self.blame(error))?;
        self.record.transaction.changes = plans.iter().flat_map(|plan| &plan.changes).collect();
        let verdict = self.verdict();
        let obstacles = verdict.iter().chain(plans.iter().flat_map(|plan| &plan.obstacles));
        if let Some(obstacle) = obstacles.min_by_key(|one| one.is_conflict) {
            return Err(obstacle.clone().into());
        }
        let staged = Staged::new(&self.layers, plans, &mut self.record, &self.records, progress);
        staged.map_err(|error| self.blame(error))
    }

    /// A change from outside can make anything fail. If there has been one, it is the real cause.
    fn blame(&mut self, error: anyhow::Error) -> anyhow::Error {
        match self.verdict() {
            Some(verdict) => verdict.into(),
            None => error,
        }
    }

    /// Has outside writers wait, and makes sure that none has come first. Gives whether it was
    /// prepared, and so need not look again. The caller holds the lock on all transactions.
    fn guard(&mut self, staged: &Staged, span: Duration) -> Result<bool> {
        recovery::recover(&self.records, Some(&self.isolation))?;
        let was_prepared = self.observer.claim.state().is_guarded(clock::now());
        if !self.observer.claim.block_writers(Phase::Guarded, span) {
            return Err(self.loss().into());
        }
        if !was_prepared {
            self.observer.validate(&self.layers, &staged.writes, &self.records)?;
        }
        Ok(was_prepared)
    }

    /// On a failure it is aborted.
    pub(super) fn prepare(&mut self, span: Duration, client: &Channel) {
        let mut prepare = || {
            let staged = self.stage(&mut Progress::to(Some(client)))?;
            let _all = self.records.lock_all()?;
            let was_prepared = self.guard(&staged, span + SYNCING)?;
            let claim = &self.observer.claim;
            let records = &self.records;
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
            self.records.write(&self.record)
        };
        if let Err(error) = prepare() {
            self.finish(Err(error), &mut Progress::to(Some(client)));
        }
    }

    /// After an error, the record's state says on which side of the commit point that was.
    fn commit(&mut self, is_patient: bool, progress: &mut Progress) -> Result<()> {
        let staged = self.stage(progress)?;
        let claim = self.observer.claim.clone();
        let records = self.records.clone();
        let rivals = Rivals { claim: &claim, writes: &staged.writes, records: &records };
        let limit = users::FENCE.as_secs();
        ensure!(
            self.user.is_none() || staged.work() < users::FENCE,
            "its commit could take more than a user's limit of {limit} seconds"
        );
        if is_patient {
            rivals.outwait();
        }
        let accounts = self.socket.parent().context("its socket has no directory")?;
        let mut budget =
            self.user.as_ref().map(|user| Budget::await_turn(accounts, user.uid)).transpose()?;
        let _all = records.lock_all()?;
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
        if !claim.block_writers(Phase::Committed, span(for_writers)) {
            return Err(self.loss().into());
        }
        staged.carry_labels(&self.layers).context("cannot carry the labels of secrets over")?;
        standing::act_for(self.record.transaction.uid)?;
        rivals.defeat(&self.record.transaction);
        staged.decide(&mut self.record, &records)?;
        fence.stop_readers(span(for_readers), staged.has_gaps());
        staged.apply(&self.layers, progress)?;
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
            Ending::Commit { is_patient } => self.commit(is_patient, &mut progress),
            Ending::Abort(cause) => Err(anyhow::Error::msg(cause)),
            Ending::Fail(cause) => Err(self.blame(anyhow::Error::msg(cause))),
        };
        self.finish(outcome, &mut progress);
    }

    fn note_outcome(&mut self, outcome: Result<()>) {
        let transaction = &mut self.record.transaction;
        self.observer.describe(transaction);
        let Err(error) = outcome else {
            transaction.cause = None;
            self.observer.signals.send(transaction.uid);
            return;
        };
        if let Some(obstacle) = error.downcast_ref::<Obstacle>() {
            transaction.conflict = obstacle.is_conflict;
            transaction.conflict_with = obstacle.rival.as_deref().cloned();
        }
        let cause: String = format!("{error:#}").chars().take(CAUSE_CHARACTERS).collect();
        transaction.cause = Some(printable(cause));
        // Past the commit point it stays committed.
        if transaction.state.may_become(State::Aborted) {
            transaction.state = State::Aborted;
        }
    }

    /// After an error, a recovery does the rest.
    fn clean_up(&mut self, progress: &mut Progress) -> Result<()> {
        let id = &self.record.transaction.id;
        let syncs = !self.record.no_sync;
        self.observer.claim.release_writers();
        progress.start("cleaning up", 0);
        // A store that stays takes only space, and the next sweep removes it.
        for layer in &self.layers {
            _ = store::clear(&layer.root, id, syncs);
        }
        let _all = self.records.lock_all()?;
        for layer in &self.layers {
            _ = store::remove(&layer.root, id, syncs);
        }
        self.observer.claim.free();
        self.record.ended = true;
        Ok(())
    }

    fn finish(&mut self, outcome: Result<()>, progress: &mut Progress) {
        // The daemon removes it too.
        _ = fs::remove_file(&self.socket);
        self.view = None;
        self.staged = None;
        self.farewell = Some(None);
        self.observer.read(&self.layers);
        self.note_outcome(outcome);
        // What is committed and not applied is left to recovery.
        if self.record.transaction.state != State::Committed
            && let Err(error) = self.clean_up(progress)
        {
            log(Priority::Warning, &format!("sxnd: a recovery has to clean up: {error:#}"));
        }
        self.layers.clear();
        self.records.write_or_log(&self.record);
    }
}
