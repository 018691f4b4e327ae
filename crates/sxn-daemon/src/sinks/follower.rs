//! Feeds one sink from the history, a page at a time.

use std::fmt;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use sxn_api::event::Event;
use sxn_api::text::printable;
use sxn_policy::config::Config;
use tokio::sync::watch;
use tokio::time::sleep;
use tracing::warn;

use super::{View, file, journal, otlp};
use crate::stall::in_background;

/// The pause after a failure. It doubles with each further one.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
/// A whole fleet may be waiting for one collector.
const LONGEST_OTLP_PAUSE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sink {
    Journal,
    File,
    Otlp,
}

/// What a sink has done with a page of events.
#[derive(Default)]
pub struct Written {
    /// How many it is done with, and how many of those it has dropped.
    pub count: usize,
    pub dropped: usize,
    /// Why it has dropped them.
    pub rejection: Option<String>,
    /// Why the rest wait.
    pub failure: Option<anyhow::Error>,
    /// For how long the sink has asked to be left alone.
    pub retry_after: Option<Duration>,
}

pub struct Follower {
    sink: Sink,
    view: Rc<View>,
    exporter: otlp::Exporter,
}

impl Written {
    pub fn all(events: &[Event]) -> Self {
        Self { count: events.len(), ..Self::default() }
    }

    pub fn none(failure: anyhow::Error) -> Self {
        Self { failure: Some(failure), ..Self::default() }
    }
}

impl Sink {
    pub const ALL: [Self; 3] = [Self::Journal, Self::File, Self::Otlp];

    /// Its position is stored under this.
    pub fn name(self) -> &'static str {
        match self {
            Self::Journal => "journal",
            Self::File => "file",
            Self::Otlp => "otlp",
        }
    }

    pub fn is_on(self, config: &Config) -> bool {
        match self {
            Self::Journal => true,
            Self::File => config.file.is_some(),
            Self::Otlp => config.otlp.is_some(),
        }
    }

    fn longest_pause(self) -> Duration {
        if self == Self::Otlp { LONGEST_OTLP_PAUSE } else { FIRST_PAUSE }
    }
}

impl fmt::Display for Sink {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the {}", if *self == Self::Otlp { "collector" } else { self.name() })
    }
}

/// From three quarters of `pause` to all of it, so that a fleet's retries drift apart.
fn with_jitter(pause: Duration) -> Duration {
    let random = sxn_host::control::random().unwrap_or(0);
    pause.mul_f64(1.0 - f64::from(random as u8) / 1024.0)
}

impl Follower {
    pub fn new(sink: Sink, view: Rc<View>) -> Self {
        Self { sink, view, exporter: otlp::Exporter::default() }
    }

    fn position(&self) -> i64 {
        self.view.log.borrow().history.number(self.sink.name())
    }

    fn move_to(&self, position: i64) {
        let position = position.max(self.position());
        self.view.log.borrow_mut().history.set_number(self.sink.name(), position);
    }

    /// A daemon may have been killed between writing a page to the file and noting that.
    async fn skip_what_is_written(&self) {
        let settings = self.view.settings.borrow().clone();
        let (Sink::File, Some(path)) = (self.sink, settings.config.file.clone()) else { return };
        let Some(id) = in_background(move || file::last_id(&path)).await else { return };
        let log = self.view.log.borrow();
        let written = log.history.number_in(&id).unwrap_or(0).min(log.history.newest());
        drop(log);
        self.move_to(written);
    }

    async fn write(&self, events: Vec<Event>) -> Written {
        if events.is_empty() {
            return Written::default();
        }
        let sink = self.sink;
        let settings = self.view.settings.borrow().clone();
        let exporter = self.exporter.clone();
        in_background(move || match (sink, &settings.config) {
            (Sink::Journal, _) => journal::write(&events),
            (Sink::File, Config { file: Some(path), .. }) => match file::append(path, &events) {
                Ok(()) => Written::all(&events),
                Err(error) => Written::none(error),
            },
            (Sink::Otlp, Config { otlp: Some(otlp), .. }) => exporter.send(otlp, &events),
            // It has just been switched off.
            _ => Written::all(&events),
        })
        .await
    }

    /// Writes one page, and moves past what was written.
    async fn advance(&self) -> Result<Written> {
        let sink = self.sink;
        let settings = self.view.settings.borrow().clone();
        if !sink.is_on(&settings.config) {
            let newest = self.view.log.borrow().history.newest();
            self.move_to(newest);
            return Ok(Written::default());
        }
        let start = self.position();
        let page = self.view.log.borrow().history.after(start, None)?;
        let (numbers, mut events): (Vec<_>, Vec<_>) = page.events.into_iter().unzip();
        if !settings.config.argv {
            events.iter_mut().for_each(Event::hide_arguments);
        }
        let written = self.write(events).await;
        let reached = match written.failure {
            None => page.reached,
            Some(_) => numbers[..written.count].last().copied().unwrap_or(start),
        };
        let missed = (reached - start) as u64 - written.count as u64;
        if missed != 0 {
            warn!("{missed} events left the history before {sink} took them");
        }
        *self.view.dropped.borrow_mut().entry(sink).or_default() += missed + written.dropped as u64;
        if reached != start {
            self.move_to(reached);
            self.view.log.borrow_mut().history.save_numbers()?;
        }
        Ok(written)
    }

    pub async fn run(self, mut stopping: watch::Receiver<bool>) {
        self.skip_what_is_written().await;
        let sink = self.sink;
        let mut newest = self.view.log.borrow().newest.subscribe();
        let mut pause = FIRST_PAUSE;
        loop {
            let position = self.position();
            tokio::select! {
                biased;
                _ = newest.wait_for(|newest| *newest > position) => {}
                _ = stopping.wait_for(|stopping| *stopping) => return,
            }
            let written = self.advance().await.unwrap_or_else(Written::none);
            let Some(failure) = written.failure else {
                let warning = |cause| printable(format!("{sink} has rejected events: {cause}"));
                self.view.note(sink.name(), written.rejection.map(warning));
                pause = FIRST_PAUSE;
                continue;
            };
            let warning = printable(format!("events wait for {sink}: {failure:#}"));
            self.view.note(sink.name(), Some(warning));
            tokio::select! {
                () = sleep(with_jitter(pause).max(written.retry_after.unwrap_or_default())) => {}
                _ = stopping.wait_for(|stopping| *stopping) => return,
            }
            pause = sink.longest_pause().min(2 * pause);
        }
    }
}
