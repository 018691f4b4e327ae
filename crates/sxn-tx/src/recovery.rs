//! Ends the transactions whose keepers have gone. One with a journal is finished; any other is
//! dropped.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use rustix::fs::{OFlags, syncfs};
use sxn_api::text::{printable, shown};
use sxn_api::tx::State;

use crate::commit::roll_forward;
use crate::isolation::{Isolation, Programs};
use crate::journal::{self, Journal, TooNew};
use crate::node::Node;
use crate::protocol::Progress;
use crate::record::{APPLIED, JOURNAL, Record, Records};
use crate::{members, standing, store};
use sxn_host::mounts;

/// Wherever a store can be.
fn roots(more: impl IntoIterator<Item = PathBuf>) -> Result<Vec<Node>> {
    let mounts = mounts::of("self")?.into_iter().filter(|mount| mount.can_be_layer());
    let paths = mounts.map(|mount| mount.path).chain(more);
    Ok(paths.filter_map(|path| Node::at(&path).ok()).collect())
}

fn replay(record: &Record, records: &Records) -> Result<()> {
    let id = &record.transaction.id;
    let journal: Journal =
        journal::parse(&fs::read(records.file(id, JOURNAL))?).context("cannot read its journal")?;
    standing::act_for(record.transaction.uid)?;
    let mut missing = Vec::new();
    for part in &journal.layers {
        let own = |root: Node| Some((store::find(&root, id).ok()??, root));
        let found = Node::at(&part.root).ok().and_then(own);
        match found {
            Some((store, root)) => {
                let opened = root.open(OFlags::RDONLY)?;
                let rolled = roll_forward(&part.steps, &root, &store, &mut Progress::silent());
                let rolled = rolled.and_then(|()| syncfs(opened).context("cannot sync"));
                rolled.with_context(|| format!("under {}", shown(&*part.root)))?;
            }
            None if part.transient => {}
            None => missing.push(shown(&*part.root)),
        }
    }
    if !missing.is_empty() {
        bail!("its changes wait for {} to be mounted", missing.join(" and "));
    }
    Ok(records.rename(&Record { no_sync: false, ..record.clone() }, JOURNAL, APPLIED)?)
}

/// A power cut can leave the name of a journal that was never synced, without all its data, and the
/// record blank too. Such a journal must not hold up all transactions for good.
fn is_torn(record: &Record, records: &Records) -> bool {
    let read = || fs::read(records.file(&record.transaction.id, JOURNAL));
    (record.no_sync || record.roots.is_empty())
        && read().is_ok_and(|bytes| {
            journal::parse::<Journal>(&bytes).is_err_and(|error| !error.is::<TooNew>())
        })
}

fn finish(record: &mut Record, records: &Records, isolation: Option<&Isolation>) -> Result<()> {
    let id = record.transaction.id.clone();
    if is_torn(record, records) {
        let cause = "the machine stopped during a commit with --no-sync, so some of its changes may have been made";
        record.transaction.state = State::Aborted;
        record.transaction.cause = Some(cause.into());
    } else if fs::exists(records.file(&id, JOURNAL))? {
        record.transaction.state = State::Committed;
        let replay = || replay(record, records);
        let (replayed, has_expired) = isolation
            .map_or_else(|| (replay(), false), |isolation| isolation.take_over(&id, replay));
        record.transaction.fence_expired |= has_expired;
        standing::act_for(0)?;
        replayed?;
    }
    isolation.inspect(|isolation| isolation.reap(|open| open != id));
    members::end(&id, "", Default::default(), || ());
    let transaction = &mut record.transaction;
    if transaction.state == State::Applied || fs::exists(records.file(&id, APPLIED))? {
        transaction.state = State::Applied;
        transaction.cause = None;
    } else if transaction.state != State::Aborted {
        let cause = "its keeper or the machine stopped before the commit";
        transaction.state = State::Aborted;
        transaction.cause = Some(cause.into());
    }
    // What stays takes only space, and is no reason to hold up other transactions.
    for root in roots(record.roots.iter().map(|root| root.0.clone()))? {
        _ = store::remove(&root, &id, true);
    }
    record.ended = true;
    Ok(())
}

/// The caller holds the lock on all transactions. An error says that some tree is partly changed.
pub(crate) fn recover(records: &Records, isolation: Option<&Isolation>) -> Result<()> {
    let mut result = Ok(());
    for id in records.ids()?.iter().filter(|id| !records.has_keeper(id)) {
        let mut record = match records.read(id) {
            Ok(record) if record.ended => continue,
            Ok(record) => record,
            Err(error) => {
                result = Err(error);
                continue;
            }
        };
        record.transaction.recovered = true;
        if let Err(error) = finish(&mut record, records, isolation) {
            record.transaction.cause = Some(printable(format!("{error:#}")));
            result = Err(anyhow::Error::msg(record.transaction.sentence()));
        }
        records.write_or_log(&record);
    }
    result
}

/// For a process that keeps no transaction.
pub fn recover_and_sweep(records: &Records, programs: &Programs) -> Result<()> {
    let _lock = records.lock_all()?;
    recover(records, programs.if_attached().as_ref())?;
    sweep(records)
}

/// Removes the stores that no record knows. The caller holds the lock on all transactions.
pub(crate) fn sweep(records: &Records) -> Result<()> {
    let known = records.ids()?;
    for root in roots([])? {
        _ = store::sweep(&root, |id| known.iter().any(|one| one == id));
    }
    Ok(())
}
