//! The daemon's part in transactions: it starts their keepers, holds their states, raises their
//! events, and has those recovered whose keepers have gone. No policy switches them on, so they
//! take no part in a change of policies.

mod begin;
pub mod commits;
mod keepers;
mod programs;

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use sxn_api::keeper::socket;
use sxn_api::methods::{Right, Status};
use sxn_api::tx::{State, Transaction};
use sxn_host::pins::gone;
use sxn_tx::isolation;
use sxn_tx::record::{Record, Records};
use sxn_tx::undo::expiry::Limits;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::timeout;
use tracing::warn;

use self::begin::Birth;
pub use self::begin::begin;
use self::commits::Expiry;
use self::keepers::Pool;
pub use self::programs::programs;
use crate::Options;
use crate::events::EventLog;
use crate::peer::Peer;
use crate::stall::in_background;
use crate::store::on_state_disk;

/// Between two tries to recover.
const RECOVERY_PAUSE: Duration = Duration::from_secs(10);
/// For how long the daemon's start waits for a recovery.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(60);
/// For how long the kernel's programs stay after the last transaction.
const LINGER: Duration = Duration::from_secs(45);

pub struct Transactions {
    options: Options,
    records: Records,
    log: Rc<RefCell<EventLog>>,
    /// By id.
    open: BTreeMap<String, Transaction>,
    /// Those whose keepers are yet to answer.
    starting: BTreeMap<String, Transaction>,
    /// Those without a keeper, and when their recovery was last ordered.
    orphans: BTreeMap<String, Instant>,
    recovery: Option<JoinHandle<()>>,
    births: VecDeque<Birth>,
    /// Why some records cannot be read or removed.
    faults: Vec<String>,
    /// Those that have ended and had their event, but whose records are still there.
    announced: BTreeSet<String>,
    /// The latest whose fence has been reported as expired.
    overdue: Option<String>,
    /// When one was last open, or the daemon started.
    last_used: Instant,
    pool: Pool,
    /// `None` while it is at work.
    expiry: Option<Expiry>,
    /// The commits that it is yet to hear of.
    news: Vec<String>,
}

/// What is in the directory of one transaction.
struct Found {
    id: String,
    has_keeper: bool,
    record: Result<Record>,
}

fn read_all(records: &Records) -> Result<Vec<Found>> {
    let read = |id: String| {
        // In this order, a record that a keeper has finished is never taken for an orphan's.
        let has_keeper = records.has_keeper(&id);
        Found { record: records.read(&id), has_keeper, id }
    };
    Ok(records.ids()?.into_iter().map(read).collect())
}

impl Transactions {
    pub fn new(options: &Options, log: &Rc<RefCell<EventLog>>) -> Self {
        Self {
            options: options.clone(),
            records: Records::new(&options.state_dir),
            log: log.clone(),
            open: BTreeMap::new(),
            starting: BTreeMap::new(),
            orphans: BTreeMap::new(),
            recovery: None,
            births: VecDeque::new(),
            faults: Vec::new(),
            announced: BTreeSet::new(),
            overdue: None,
            last_used: Instant::now(),
            pool: Pool::default(),
            expiry: Some(Expiry::default()),
            news: Vec::new(),
        }
    }

    fn with_records<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Records) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let records = self.records.clone();
        on_state_disk(&self.options.state_dir, move || work(&records))
    }

    pub fn seen_by(&self, peer: Peer) -> Vec<Transaction> {
        let may_see = |one: &&Transaction| peer.right >= Right::Look || one.uid == peer.uid;
        self.open.values().filter(may_see).cloned().collect()
    }

    fn announce_expired_fence(&mut self, transaction: &Transaction) -> Result<()> {
        let id = Some(&transaction.id);
        if self.overdue.as_ref() == id {
            return Ok(());
        }
        let is_late = transaction.state == State::Committed
            && programs(&self.options.run_dir).overdue().as_ref() == id;
        if transaction.fence_expired || is_late {
            self.log.borrow_mut().expired_fence(transaction)?;
            self.overdue = id.cloned();
        }
        Ok(())
    }

    /// Turns the record of a transaction that has ended into an event.
    fn close(&mut self, id: String, transaction: &Transaction) -> Result<()> {
        if !self.announced.contains(&id) {
            self.log.borrow_mut().transaction(transaction)?;
            self.announced.insert(id.clone());
            if transaction.state == State::Applied {
                self.news.push(id.clone());
            }
        }
        gone(fs::remove_file(socket(&self.options.run_dir, &id)))?;
        let owned = id.clone();
        match self.with_records(move |records| Ok(records.remove(&owned)?)) {
            Ok(()) => _ = self.announced.remove(&id),
            Err(error) => {
                self.faults
                    .push(format!("cannot remove the record of transaction {id}: {error:#}"));
            }
        }
        Ok(())
    }

    /// Reads what the keepers have noted, and has the transactions of those recovered that have
    /// gone.
    pub fn follow(&mut self) -> Result<()> {
        let all = self.with_records(read_all)?;
        self.open.clear();
        self.faults.clear();
        let mut orphans = Vec::new();
        for Found { id, has_keeper, record } in all {
            let record = match record {
                Ok(record) => record,
                Err(error) => {
                    self.faults.push(format!("{error:#}"));
                    continue;
                }
            };
            self.last_used = Instant::now();
            self.announce_expired_fence(&record.transaction)?;
            if record.ended {
                self.close(id, &record.transaction)?;
                continue;
            }
            if !has_keeper {
                orphans.push(id.clone());
            }
            self.open.insert(id, record.transaction);
        }
        self.orphans.retain(|id, _| orphans.contains(id));
        self.recover(orphans);
        Ok(())
    }

    fn recover(&mut self, orphans: Vec<String>) {
        let is_due =
            |id| self.orphans.get(id).is_none_or(|ordered| ordered.elapsed() >= RECOVERY_PAUSE);
        let is_under_way = self.recovery.as_ref().is_some_and(|task| !task.is_finished());
        if is_under_way || !orphans.iter().any(is_due) {
            return;
        }
        self.orphans = orphans.into_iter().map(|id| (id, Instant::now())).collect();
        let options = self.options.clone();
        self.recovery = Some(spawn_local(async move {
            if let Err(error) = in_background(move || keepers::order(&options, None, None)).await {
                warn!("a recovery has failed: {error:#}");
            }
        }));
    }

    /// Returns once no tree is partly changed, or that cannot be helped. `status` then says why.
    pub async fn recover_at_start(transactions: &RefCell<Self>) -> Result<()> {
        transactions.borrow_mut().follow()?;
        let recovery = transactions.borrow_mut().recovery.take();
        let Some(mut recovery) = recovery else { return Ok(()) };
        if timeout(RECOVERY_TIMEOUT, &mut recovery).await.is_err() {
            transactions.borrow_mut().recovery = Some(recovery);
        }
        transactions.borrow_mut().follow()
    }

    /// Also lets go of the keepers and programs that have been idle for long enough.
    pub fn tend(&mut self) -> Result<()> {
        self.follow()?;
        self.pool.tend(&self.open);
        if !self.starting.is_empty()
            || self.last_used.elapsed() < LINGER
            || !isolation::is_attached()?
        {
            return Ok(());
        }
        let lock_if_none = |records: &Records| match records.try_lock_all() {
            Some(lock) if records.ids()?.is_empty() => Ok(Some(lock)),
            _ => Ok(None),
        };
        if let Some(_lock) = self.with_records(lock_if_none)? {
            isolation::detach()?;
        }
        Ok(())
    }

    /// Removes what is kept for undos and is past the limits, or on a disk that is low.
    pub async fn expire(transactions: &RefCell<Self>, limits: Limits) -> Result<()> {
        let (mut expiry, options, news) = {
            let own = &mut *transactions.borrow_mut();
            let has_news = !own.news.is_empty();
            let Some(expiry) = own.expiry.take_if(|expiry| expiry.is_due(has_news)) else {
                return Ok(());
            };
            (expiry, own.options.clone(), std::mem::take(&mut own.news))
        };
        let enforce = move || (expiry.enforce(&options, limits, news), expiry);
        let (outcome, expiry) = in_background(enforce).await;
        transactions.borrow_mut().expiry = Some(expiry);
        outcome
    }

    pub fn report(&self, status: &mut Status) {
        status.transactions = self.open.len() as u64;
        let is_stuck = |one: &&Transaction| one.state == State::Committed && one.cause.is_some();
        status.problems.extend(self.open.values().filter(is_stuck).map(Transaction::sentence));
        status.problems.extend(self.faults.iter().cloned());
    }
}
