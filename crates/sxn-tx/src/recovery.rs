//! Ends the transactions whose keepers have gone. One with a journal is finished; any other is
//! dropped.

use std::fs::{self, File};
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use rustix::fs::{OFlags, syncfs};
use sxn_api::text::{printable, shown};
use sxn_api::tx::State;
use sxn_host::journal::{Priority, log};

use crate::commit::{find_saved, roll_forward};
use crate::isolation::{Isolation, Programs};
use crate::journal::{self, Journal, TooNew};
use crate::node::Node;
use crate::packages::{logs, rescue};
use crate::protocol::Progress;
use crate::record::{APPLIED, JOURNAL, Record, Records};
use crate::salvage::{Timing, change_time};
use crate::store::FINISHED;
use crate::sweeper::Home;
use crate::{members, standing, store};

fn replay(record: &mut Record, records: &Records) -> Result<()> {
    let id = &record.transaction.id.clone();
    let path = records.file(id, JOURNAL);
    let journal: Journal = journal::parse(&fs::read(&path)?).context("cannot read its journal")?;
    // Its rename was the commit point.
    let commit_point = change_time(&Node::new(File::open(path)?.into())?);
    let timing = Timing { commit_point, guarded_until: Instant::now() };
    standing::act_for(record.transaction.uid)?;
    let mut missing = Vec::new();
    for part in &journal.layers {
        let own = |root: Node| Some((store::find(&root, id).ok()??, root));
        let found = Node::at(&part.root).ok().and_then(own);
        match found {
            // Others may have built on it since.
            Some((store, root)) if store.child(FINISHED)?.is_some() => {
                find_saved(part, &root, &mut record.transaction)?;
            }
            Some((store, root)) => {
                let opened = root.open(OFlags::RDONLY)?;
                let transaction = &mut record.transaction;
                let progress = &mut Progress::silent();
                let rolled = roll_forward(part, &root, &store, timing, transaction, progress);
                let rolled = rolled.and_then(|()| syncfs(opened).context("cannot sync"));
                rolled.with_context(|| format!("under {}", shown(&*part.root)))?;
                File::create(store.link().join(FINISHED))?;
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

fn finish(record: &mut Record, home: &Home, isolation: Option<&Isolation>) -> Result<()> {
    let records = &home.records;
    let id = record.transaction.id.clone();
    if is_torn(record, records) {
        let cause = "the machine stopped during a commit with --no-sync, so some of its changes may have been made";
        record.transaction.state = State::Aborted;
        record.transaction.cause = Some(cause.into());
    } else if fs::exists(records.file(&id, JOURNAL))? {
        record.transaction.state = State::Committed;
        let (replayed, has_expired) = match isolation {
            Some(isolation) => isolation.take_over(&id, || replay(record, records)),
            None => (replay(record, records), false),
        };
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
    let is_applied = transaction.state == State::Applied;
    if is_applied {
        home.history.confirm(transaction)?;
    } else {
        home.history.remove(&id)?;
        logs::retract(&record.marks, &id, false);
    }
    match &transaction.undoes {
        Some(undone) if is_applied => rescue::restore(undone),
        _ if !is_applied && !record.marks.is_empty() => rescue::restore(&id),
        _ => {}
    }
    home.on_each(&home.roots(record.roots.iter().map(|root| &**root))?, move |root| {
        if is_applied {
            store::preserve(root, &id)?;
        }
        store::remove(root, &id, true)
    });
    record.ended = true;
    Ok(())
}

/// They are only queued, since a service can begin a transaction as it starts.
fn start_actions(record: &Record) {
    if record.transaction.state == State::Applied
        && sxn_proc::boot_id().is_ok_and(|boot| boot == record.boot)
    {
        for failure in record.actions.queue() {
            log(Priority::Warning, &format!("sxnd: {failure}"));
        }
    }
}

/// The caller holds the lock on all transactions. An error says that some tree is partly changed.
pub(crate) fn recover(home: &Home, isolation: Option<&Isolation>) -> Result<()> {
    let records = &home.records;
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
        if let Err(error) = finish(&mut record, home, isolation) {
            record.transaction.cause = Some(printable(format!("{error:#}")));
            result = Err(anyhow::Error::msg(record.transaction.sentence()));
        }
        records.write_or_log(&record);
        if record.ended {
            start_actions(&record);
        }
    }
    result
}

/// For a process that keeps no transaction.
pub fn recover_and_sweep(state_dir: &Path, run_dir: &Path, programs: &Programs) -> Result<()> {
    standing::act_for(0)?;
    let home = Home::new(state_dir, run_dir)?;
    let all = home.records.lock_all()?;
    recover(&home, programs.if_attached().as_ref())?;
    home.sweep_stores()?;
    home.sweep_history()?;
    drop(all);
    home.sweep_old_data(&home.roots(std::iter::empty())?)
}
