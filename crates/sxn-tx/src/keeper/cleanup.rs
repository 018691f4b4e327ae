//! What follows a commit or an abort.

use std::fs;

use anyhow::Result;
use sxn_api::keeper::{Reply, SERVICES};
use sxn_api::text::printable;
use sxn_api::tx::State;
use sxn_host::journal::{Priority, log};

use super::Keeper;
use crate::packages::{Snapshot, logs, rescue};
use crate::plan::Obstacle;
use crate::protocol::Progress;
use crate::record::Record;
use crate::store;
use crate::sweeper::Root;

const CAUSE_CHARACTERS: usize = 4096;

impl Keeper {
    pub(super) fn note_cause(&mut self, error: Option<&anyhow::Error>) {
        let transaction = &mut self.record.transaction;
        self.observer.describe(transaction);
        let obstacle = error.and_then(anyhow::Error::downcast_ref::<Obstacle>);
        transaction.conflict = obstacle.is_some_and(|obstacle| obstacle.is_conflict);
        transaction.conflict_with =
            obstacle.and_then(|obstacle| obstacle.rival.as_deref().cloned());
        let shorten =
            |error| format!("{error:#}").chars().take(CAUSE_CHARACTERS).collect::<String>();
        transaction.cause = error.map(shorten).map(printable);
    }

    /// Brings the history and the package managers' logs up to date.
    fn settle(&mut self) -> Result<()> {
        let transaction = &self.record.transaction;
        let marks = &self.observer.packages.marks;
        if !marks.is_empty() && (transaction.state == State::Aborted || self.drops_packages()) {
            logs::retract(marks, &transaction.id, true);
            rescue::restore(&transaction.id);
        }
        if transaction.state == State::Aborted {
            self.record.marks.clear();
            self.home.history.remove(&transaction.id)?;
        } else if !self.terms.is_library {
            self.home.history.confirm(transaction)?;
        }
        if let Some(undone) = &transaction.undoes
            && transaction.state == State::Applied
            && self.undoing.as_ref().is_some_and(|undoing| undoing.has_packages)
        {
            logs::note_undo(undone);
            rescue::restore(undone);
        }
        Ok(())
    }

    /// After an error, a recovery does the rest.
    fn clean_up(&mut self, progress: &mut Progress) -> Result<()> {
        self.observer.claim.release_writers();
        self.settle()?;
        self.observer.packages.unlock();
        progress.start("cleaning up", 0);
        let mut roots = self.layers.iter().map(Root::of).collect::<Result<Vec<_>, _>>()?;
        let has_logs = self.observer.packages.rescued_bytes != 0;
        if !self.observer.packages.marks.is_empty() || self.undoing.is_some() {
            roots.extend(self.home.root_of_logs()?);
        }
        let is_applied = self.record.transaction.state == State::Applied;
        let syncs = !self.record.no_sync;
        let id = self.record.transaction.id.clone();
        self.home.on_each(&roots, move |root| {
            if is_applied {
                store::preserve(root, &id)?;
            }
            store::clear(root, &id, syncs)
        });
        if is_applied && (self.undoing.is_some() || has_logs) {
            self.home.sweep_old_data(&roots)?;
        }
        let _all = self.home.records.lock_all()?;
        let id = self.record.transaction.id.clone();
        self.home.on_each(&roots, move |root| store::remove(root, &id, syncs));
        self.observer.claim.free();
        self.record.ended = true;
        Ok(())
    }

    pub(super) fn finish(&mut self, outcome: Result<()>, progress: &mut Progress) {
        // The daemon removes it too.
        _ = fs::remove_file(&self.socket);
        self.view = None;
        self.staged = None;
        self.farewell = Some(None);
        self.observer.read(&self.layers);
        self.note_cause(outcome.as_ref().err());
        let transaction = &mut self.record.transaction;
        if outcome.is_ok() {
            self.observer.signals.send(transaction.uid);
        } else if transaction.state.may_become(State::Aborted) {
            transaction.state = State::Aborted;
        }
        // What is committed and not applied is left to recovery.
        if transaction.state != State::Committed
            && let Err(error) = self.clean_up(progress)
        {
            log(Priority::Warning, &format!("sxnd: a recovery has to clean up: {error:#}"));
        }
        self.layers.clear();
        // Until the record says that it has ended, a recovery would start them.
        if self.record.ended
            && self.record.transaction.state == State::Applied
            && !self.record.actions.commands().is_empty()
        {
            self.home.records.write_or_log(&Record { ended: false, ..self.record.clone() });
            self.run_actions(progress);
        }
        self.home.records.write_or_log(&self.record);
        for failure in &self.failures {
            log(Priority::Warning, &format!("sxnd: {failure}"));
        }
    }

    fn run_actions(&mut self, progress: &mut Progress) {
        let actions = &self.record.actions;
        let history = &self.home.history;
        let id = &self.record.transaction.id;
        progress.start(SERVICES, 0);
        let before = if history.has_manifest(id) { Snapshot::before(actions) } else { Ok(None) };
        let mut report = actions.run(|| {
            progress.tick();
            progress.is_awaited()
        });
        let noted = before.and_then(|before| match before {
            Some(before) => history.note_effects(id, before.effects(actions)?),
            None => Ok(()),
        });
        if let Err(error) = noted {
            report.warnings.push(format!("an undo may miss a dependent unit, since {error:#}"));
        }
        self.failures = report.failures;
        for warning in report.warnings {
            log(Priority::Warning, &format!("sxnd: {warning}"));
            progress.send(&Reply::Warning(warning));
        }
    }
}
