//! The daemon's state. Its tasks share it, and borrow a part only between two waits.

mod apply;
mod mode;
mod policies;
mod rebind;
mod secrets;
mod start;
mod status;
mod upkeep;
mod writes;

use std::cell::{Cell, Ref, RefCell};
use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use sxn_api::methods::{BeginTransaction, ReportRefusal};
use sxn_api::tx::Transaction;
use tokio::sync::{Mutex, Notify, watch};
use tokio::task::spawn_local;
use tokio::time::timeout;
use tracing::warn;

use self::apply::{Changing, KernelSwitch};
use self::status::Inspection;
use self::upkeep::BlindSpots;
use crate::Options;
use crate::bpf::Kernel;
use crate::bpf::object::Fit;
use crate::events::intake::{Context, Intake};
use crate::events::{EventLog, Topic};
use crate::machine::{Facts, Machine};
use crate::peer::Peer;
use crate::policies::Desired;
use crate::policies::builds::Builds;
use crate::policies::disk::Disk;
use crate::policies::rebinder::Rebinder;
use crate::protections::Protections;
use crate::protections::secrets::SharedLabels;
use crate::protections::transactions::{self, Transactions};
use crate::reconcile::Reconciler;
use crate::sinks::Sinks;
use crate::store::History;

/// Its members may see the status, the policies and all events.
const VIEWERS: &str = "sxn";

pub struct Daemon {
    options: Options,
    kernel: Rc<Kernel>,
    machine: Rc<Machine>,
    disk: Disk,
    builds: Builds,
    rebinder: RefCell<Rebinder>,
    log: Rc<RefCell<EventLog>>,
    intake: Intake,
    sinks: Sinks,
    labels: SharedLabels,
    transactions: RefCell<Transactions>,
    reconciler: Reconciler<KernelSwitch>,
    /// What is in force.
    desired: RefCell<Rc<Desired>>,
    /// Held from the moment at which a change looks at `desired` until it is made.
    changing: Mutex<Changing>,
    inspection: Inspection,
    blind_spots: RefCell<BlindSpots>,
    /// For `status`, by the part that raised them.
    problems: Notes,
    warnings: Notes,
    /// The files in the policy directory that are no policies.
    ignored_files: RefCell<Vec<String>>,
    /// Set once sxn has left the kernel, after which nothing may be attached.
    is_unloaded: Cell<bool>,
    stop: Notify,
}

#[derive(Default)]
struct Notes(RefCell<BTreeMap<&'static str, String>>);

impl Notes {
    /// Sets or clears the note of `part`, and logs it when it is new.
    fn set(&self, part: &'static str, note: Option<String>) {
        let mut notes = self.0.borrow_mut();
        let Some(note) = note else {
            notes.remove(part);
            return;
        };
        if notes.get(part) != Some(&note) {
            warn!("{note}");
            notes.insert(part, note);
        }
    }

    /// The same for the outcome of `part`, which says what the daemon was doing.
    fn set_outcome(&self, part: &'static str, outcome: Result<()>) {
        self.set(part, outcome.err().map(|error| format!("cannot {part}: {error:#}")));
    }

    fn all(&self) -> Vec<String> {
        self.0.borrow().values().cloned().collect()
    }
}

/// Waits for `work`, but no longer than `limit`. It then goes on by itself.
async fn wait_at_most(limit: Duration, work: impl Future<Output = ()> + 'static) {
    // A panic ends the daemon, so the only error is the timeout.
    _ = timeout(limit, spawn_local(work)).await;
}

impl Daemon {
    pub fn desired(&self) -> Rc<Desired> {
        self.desired.borrow().clone()
    }

    pub fn facts(&self) -> Arc<Facts> {
        self.machine.facts()
    }

    pub fn viewers(&self) -> Option<u32> {
        self.facts().gid(VIEWERS)
    }

    pub fn fit(&self) -> Fit {
        self.kernel.fit.clone()
    }

    pub fn history(&self) -> Ref<'_, History> {
        Ref::map(self.log.borrow(), |log| &log.history)
    }

    /// Holds the number of the newest event.
    pub fn newest_event(&self) -> watch::Receiver<i64> {
        self.log.borrow().newest.subscribe()
    }

    fn protections(&self) -> &Protections {
        &self.reconciler.protections
    }

    fn announce(&self, topic: Topic, message: &str) {
        self.log.borrow_mut().announce(topic, message);
    }

    fn context<'a>(&'a self, desired: &'a Desired) -> Context<'a> {
        Context { config: &desired.settings.config, responder: self.protections() }
    }

    /// Readable while records wait.
    pub fn ring(&self) -> Result<OwnedFd> {
        self.intake.descriptor()
    }

    /// Stores some records, and gives whether more may wait.
    pub async fn store_some(&self) -> Result<bool> {
        self.intake.store_some(&self.context(&self.desired())).await
    }

    /// Stores everything that has happened so far, repeats and losses included.
    pub async fn collect(&self) -> Result<()> {
        self.intake.collect(&self.context(&self.desired())).await
    }

    pub fn report_refusal(&self, report: ReportRefusal, peer: Peer) -> Result<()> {
        self.log.borrow_mut().refusal(report, peer.uid, &self.facts())
    }

    pub async fn begin_transaction(
        &self,
        request: BeginTransaction,
        peer: Peer,
    ) -> Result<Transaction> {
        let desired = Desired { facts: self.facts(), ..Desired::clone(&self.desired()) };
        transactions::begin(&self.transactions, request, peer, &desired).await
    }

    pub fn options(&self) -> &Options {
        &self.options
    }

    pub fn list_transactions(&self, peer: Peer) -> Result<Vec<Transaction>> {
        let mut transactions = self.transactions.borrow_mut();
        // Only a user who has one can make the daemon read the records. For root it just has.
        if peer.uid != 0 && transactions.seen_by(peer).iter().any(|one| one.uid == peer.uid) {
            transactions.follow()?;
        }
        Ok(transactions.seen_by(peer))
    }
}
