//! The daemon's part in transactions: it starts their keepers, holds their states, raises their events,
//! and has those recovered whose keepers have gone.

mod begin;
mod keepers;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use anyhow::Result;
use sxn_api::keeper::{Channel, socket};
use sxn_api::methods::Right;
use sxn_api::tx::{State, Transaction};
use sxn_tx::isolation;
use sxn_tx::record::Records;

pub(crate) use self::begin::begin;
use self::keepers::{Pool, answer, launch};
use crate::bpf;
use crate::control::Peer;
use crate::daemon::Daemon;

/// Between two tries to recover one transaction.
const PAUSE: Duration = Duration::from_secs(10);
/// For how long the kernel's programs stay after the last transaction.
const LINGER: Duration = Duration::from_secs(45);

#[derive(Default)]
pub(crate) struct Transactions {
    /// By id.
    open: BTreeMap<String, Transaction>,
    /// Those whose keepers are yet to answer.
    starting: BTreeMap<String, Transaction>,
    /// Those without a keeper, and when their recovery was last ordered.
    orphans: BTreeMap<String, Instant>,
    /// The id and owner of each of the latest, and when its first try began.
    births: VecDeque<(String, u32, u64)>,
    /// Why some records cannot be read or removed.
    faults: Vec<String>,
    /// Those that have ended and had their event, but whose records are still there.
    announced: BTreeSet<String>,
    /// The latest whose fence has been reported as expired.
    overdue: Option<String>,
    /// When one was last open, or the daemon started.
    busy: Option<Instant>,
    pool: Pool,
}

impl Transactions {
    pub fn seen_by(&self, peer: Peer) -> Vec<Transaction> {
        self.open
            .values()
            .filter(|one| peer.right >= Right::Look || one.uid == peer.uid)
            .cloned()
            .collect()
    }
}

impl Daemon {
    /// Reads what the keepers have noted. Gives the helper that has been ordered to recover, if any.
    pub(crate) fn follow_transactions(&mut self) -> Result<Option<Channel>> {
        let (records, mut must_recover) = (Records::new(&self.options.state_dir), false);
        let Transactions { open, orphans, faults, announced, overdue, busy, .. } =
            &mut self.transactions;
        open.clear();
        faults.clear();
        for id in records.ids()? {
            let has_keeper = records.has_keeper(&id);
            let read = records.read(&id).map_err(|error| faults.push(format!("{error:#}")));
            let Ok(record) = read else { continue };
            let is_late = || {
                record.transaction.state == State::Committed
                    && bpf::tx::programs(&self.options.run_dir).overdue().as_ref() == Some(&id)
            };
            if overdue.as_ref() != Some(&id) && (record.transaction.fence_expired || is_late()) {
                self.chronicle.expired_fence(&record.transaction)?;
                *overdue = Some(id.clone());
            }
            *busy = Some(Instant::now());
            if record.ended {
                if !announced.contains(&id) {
                    self.chronicle.transaction(record.transaction)?;
                }
                _ = std::fs::remove_file(socket(&self.options.run_dir, &id));
                match records.remove(&id) {
                    Ok(()) => _ = announced.remove(&id),
                    Err(error) => {
                        faults
                            .push(format!("cannot remove the record of transaction {id}: {error}"));
                        announced.insert(id);
                    }
                }
                continue;
            }
            if !has_keeper && orphans.get(&id).is_none_or(|ordered| ordered.elapsed() >= PAUSE) {
                orphans.insert(id.clone(), Instant::now());
                must_recover = true;
            }
            open.insert(id, record.transaction);
        }
        orphans.retain(|id, _| open.contains_key(id));
        must_recover.then(|| launch(&self.options, None, None)).transpose()
    }

    /// Also lets go of the keepers and programs that have been idle for long enough.
    pub(crate) fn tend_transactions(&mut self) -> Result<()> {
        self.follow_transactions()?;
        let Transactions { open, starting, busy, pool, .. } = &mut self.transactions;
        pool.tend(open);
        if starting.is_empty() && busy.get_or_insert_with(Instant::now).elapsed() >= LINGER {
            let records = Records::new(&self.options.state_dir);
            if let Some(_all) = records.try_lock_all()
                && records.ids()?.is_empty()
            {
                isolation::detach()?;
            }
        }
        Ok(())
    }

    /// Returns once no tree is partly changed, or that cannot be helped. `status` then says why.
    pub(crate) fn recover_transactions(&mut self) -> Result<()> {
        _ = self.follow_transactions()?.as_mut().map(answer);
        self.follow_transactions().map(drop)
    }

    pub(crate) fn open_transactions(&self) -> u64 {
        self.transactions.open.len() as u64
    }

    /// The commits that cannot be finished, and the records that are in the way.
    pub(crate) fn transaction_problems(&self) -> impl Iterator<Item = String> {
        let open = self.transactions.open.values();
        open.filter(|one| one.state == State::Committed && one.cause.is_some())
            .map(Transaction::sentence)
            .chain(self.transactions.faults.iter().cloned())
    }
}
