//! Where events go besides the history. A sink follows the history from a stored position, so one
//! that stalls delays only itself, and catches up after a restart.

mod file;
mod journal;
mod metrics;

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use sxn_api::event::Event;
use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_blocking, spawn_local};
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::daemon::Shared;

const RETRY: Duration = Duration::from_secs(1);
/// How long a stopping daemon waits for the sinks.
const LAST_CHANCE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy)]
enum Sink {
    Journal,
    File,
}

impl Sink {
    fn name(self) -> &'static str {
        match self {
            Self::Journal => "journal",
            Self::File => "file",
        }
    }

    /// Gives how many of the events are written, and why the rest are not.
    async fn write(self, events: Vec<Event>, daemon: &Shared) -> (usize, Result<()>) {
        let path = daemon.borrow().settings.config.file.clone();
        let count = events.len();
        let write = move || match (self, path) {
            (Self::Journal, _) => journal::write(&events),
            (Self::File, None) => (count, Ok(())),
            (Self::File, Some(path)) => match file::append(&path, &events) {
                Ok(()) => (count, Ok(())),
                Err(error) => (0, Err(error)),
            },
        };
        spawn_blocking(write).await.unwrap_or_else(|error| (0, Err(error.into())))
    }

    /// Writes one page, and moves `position` past what was written.
    async fn advance(self, position: &mut i64, daemon: &Shared) -> Result<()> {
        let page = daemon.borrow().recorder.history.after(*position, None)?;
        let (numbers, mut events): (Vec<_>, Vec<_>) = page.events.into_iter().unzip();
        if !daemon.borrow().settings.config.argv {
            events.iter_mut().for_each(Event::hide_arguments);
        }
        let (written, result) = self.write(events, daemon).await;
        let reached =
            if result.is_ok() { Some(page.reached) } else { numbers[..written].last().copied() };
        if let Some(reached) = reached {
            if let missed @ 1.. = reached - *position - written as i64 {
                warn!("{missed} events left the history before the {} took them", self.name());
            }
            *position = reached;
            daemon.borrow().recorder.history.set_number(self.name(), reached)?;
        }
        result
    }

    async fn follow(self, mut position: i64, daemon: Shared, mut stopping: watch::Receiver<bool>) {
        let mut newest = daemon.borrow().recorder.newest.subscribe();
        loop {
            tokio::select! {
                biased;
                _ = newest.wait_for(|newest| *newest > position) => {}
                _ = stopping.wait_for(|stopping| *stopping) => return,
            }
            let failure = self.advance(&mut position, &daemon).await.err();
            let failure =
                failure.map(|error| format!("events wait for the {}: {error:#}", self.name()));
            let failed = failure.is_some();
            daemon.borrow_mut().note(self.name(), failure);
            if failed {
                sleep(RETRY).await;
            }
        }
    }
}

pub struct Sinks {
    followers: Vec<JoinHandle<()>>,
    stopping: watch::Sender<bool>,
    metrics: Option<(SocketAddr, JoinHandle<()>)>,
}

impl Sinks {
    pub fn start(daemon: &Shared) -> Result<Self> {
        let mut sinks =
            Self { followers: Vec::new(), stopping: watch::Sender::new(false), metrics: None };
        for sink in [Sink::Journal, Sink::File] {
            let state = daemon.borrow();
            let history = &state.recorder.history;
            let mut position = history.number(sink.name())?;
            // A daemon may have been killed between writing a page and noting that.
            if let (Sink::File, Some(path)) = (sink, &state.settings.config.file)
                && let Some(written) = file::last_id(path).and_then(|id| history.number_in(&id))
            {
                position = position.max(written.min(history.newest()));
            }
            sinks.followers.push(spawn_local(sink.follow(
                position,
                daemon.clone(),
                sinks.stopping.subscribe(),
            )));
        }
        sinks.follow_settings(daemon);
        Ok(sinks)
    }

    /// Opens, moves or closes the metrics endpoint.
    pub fn follow_settings(&mut self, daemon: &Shared) {
        let wanted = daemon.borrow().settings.config.metrics;
        if let Some((_, server)) = self.metrics.take_if(|(address, _)| Some(*address) != wanted) {
            server.abort();
        }
        if self.metrics.is_none() {
            let started = wanted
                .map(|address| anyhow::Ok((address, metrics::start(address, daemon.clone())?)));
            let started = started.transpose();
            daemon
                .borrow_mut()
                .note("metrics", started.as_ref().err().map(|error| format!("{error:#}")));
            self.metrics = started.ok().flatten();
        }
    }

    pub async fn finish(self) {
        self.stopping.send_replace(true);
        let all = async {
            for follower in self.followers {
                _ = follower.await;
            }
        };
        _ = timeout(LAST_CHANCE, all).await;
    }
}
