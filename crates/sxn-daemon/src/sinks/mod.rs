//! Where events go besides the history. A sink follows the history from a stored position, so one
//! that stalls delays only itself, and catches up after a restart.

mod file;
mod follower;
mod journal;
mod metrics;
mod otlp;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sxn_api::methods::Status;
use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::timeout;
use tracing::warn;

use self::follower::{Follower, Sink};
use crate::events::EventLog;
use crate::policies::settings::Settings;

/// How long a stopping daemon waits for the sinks.
const FINISH_TIMEOUT: Duration = Duration::from_secs(3);
const METRICS: &str = "metrics";

/// All that sinks and the metrics can see.
struct View {
    log: Rc<RefCell<EventLog>>,
    settings: RefCell<Arc<Settings>>,
    /// The latest snapshot.
    status: RefCell<Status>,
    started: Instant,
    /// How many events each sink has missed since then.
    dropped: RefCell<BTreeMap<Sink, u64>>,
    /// By the name of the sink.
    warnings: RefCell<BTreeMap<&'static str, String>>,
}

pub struct Sinks {
    view: Rc<View>,
    followers: RefCell<Vec<JoinHandle<()>>>,
    stopping: watch::Sender<bool>,
    metrics: RefCell<Option<(SocketAddr, JoinHandle<()>)>>,
}

impl View {
    /// Sets or clears a warning, and logs it when it is new.
    fn note(&self, name: &'static str, warning: Option<String>) {
        let mut warnings = self.warnings.borrow_mut();
        let Some(warning) = warning else {
            warnings.remove(name);
            return;
        };
        if warnings.get(name) != Some(&warning) {
            warn!("{warning}");
            warnings.insert(name, warning);
        }
    }
}

impl Sinks {
    /// Nothing runs until [`Self::start`].
    pub fn new(log: &Rc<RefCell<EventLog>>) -> Self {
        let view = View {
            log: log.clone(),
            settings: RefCell::default(),
            status: RefCell::default(),
            started: Instant::now(),
            dropped: RefCell::default(),
            warnings: RefCell::default(),
        };
        Self {
            view: Rc::new(view),
            followers: RefCell::default(),
            stopping: watch::Sender::new(false),
            metrics: RefCell::default(),
        }
    }

    pub fn configure(&self, settings: &Arc<Settings>) {
        self.view.settings.replace(settings.clone());
    }

    pub fn start(&self) {
        for sink in Sink::ALL {
            let follower = Follower::new(sink, self.view.clone());
            self.followers.borrow_mut().push(spawn_local(follower.run(self.stopping.subscribe())));
        }
    }

    pub fn wants_status(&self) -> bool {
        self.view.settings.borrow().config.metrics.is_some()
    }

    pub fn publish(&self, status: Status) {
        self.view.status.replace(status);
    }

    /// Opens, moves or closes the metrics endpoint. A port that is busy is tried again the next
    /// time.
    pub fn tend_metrics(&self) {
        let wanted = self.view.settings.borrow().config.metrics;
        let mut metrics = self.metrics.borrow_mut();
        if let Some((_, server)) = metrics.take_if(|(address, _)| Some(*address) != wanted) {
            server.abort();
        }
        let mut failure = None;
        if let Some(address) = wanted
            && metrics.is_none()
        {
            match metrics::start(address, self.view.clone()) {
                Ok(server) => *metrics = Some((address, server)),
                Err(error) => failure = Some(format!("{error:#}")),
            }
        }
        self.view.note(METRICS, failure);
    }

    pub fn warnings(&self) -> Vec<String> {
        self.view.warnings.borrow().values().cloned().collect()
    }

    pub async fn finish(&self) {
        self.stopping.send_replace(true);
        let all = async {
            for follower in self.followers.take() {
                // None is aborted, and a panic ends the daemon.
                _ = follower.await;
            }
        };
        if timeout(FINISH_TIMEOUT, all).await.is_err() {
            warn!("some events wait for a sink, which gets them from the next daemon");
        }
    }
}
