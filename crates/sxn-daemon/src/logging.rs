//! The daemon's own log. Lines that nobody reads are dropped and counted, never waited for.

use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;
use std::{env, panic, process, thread};

use sxn_host::journal::{self, Priority};
use tracing::{Level, Metadata};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;

use crate::errors::TRY_AGAIN;

const WAITING_MESSAGES: usize = 256;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

static DROPPED: AtomicU64 = AtomicU64::new(0);

/// Takes messages; `None` ends the log.
#[derive(Clone)]
struct Queue {
    messages: SyncSender<Option<(Priority, String)>>,
    priority: Priority,
}

impl Write for Queue {
    fn write(&mut self, message: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(message).into_owned();
        if self.messages.try_send(Some((self.priority, text))).is_err() {
            DROPPED.fetch_add(1, Relaxed);
        }
        Ok(message.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl MakeWriter<'_> for Queue {
    type Writer = Self;

    fn make_writer(&self) -> Self {
        self.clone()
    }

    fn make_writer_for(&self, metadata: &Metadata) -> Self {
        let priority = match *metadata.level() {
            Level::ERROR => Priority::Error,
            Level::WARN => Priority::Warning,
            Level::INFO => Priority::Info,
            _ => Priority::Debug,
        };
        Self { priority, ..self.clone() }
    }
}

pub struct Log {
    queue: Queue,
    ended: Receiver<()>,
}

fn filter() -> Targets {
    let wanted = env::var("RUST_LOG").ok().and_then(|filter| filter.parse().ok());
    let filter = wanted.unwrap_or_else(|| Targets::new().with_default(Level::INFO));
    // aya's loader says thousands of lines about relocations.
    filter.with_target("aya_obj", Level::WARN).with_target("aya", Level::WARN)
}

/// Says why the process ends.
pub fn last_words(message: &str) {
    journal::log(Priority::Error, message);
}

pub fn start() -> Log {
    // This is the daemon's first thread.
    crate::sys::use_one_heap();
    // Otherwise only the task or thread would end, and the daemon would seem well without it.
    panic::set_hook(Box::new(|panic| {
        last_words(&format!("sxnd: {panic}"));
        process::exit(TRY_AGAIN.into());
    }));
    let (messages, waiting) = mpsc::sync_channel(WAITING_MESSAGES);
    let queue = Queue { messages, priority: Priority::Info };
    let (end, ended) = mpsc::channel();
    thread::spawn(move || {
        while let Ok(Some((priority, text))) = waiting.recv() {
            journal::log(priority, &text);
            if let dropped @ 1.. = DROPPED.swap(0, Relaxed) {
                let message = format!("{dropped} lines of this log were not read in time");
                journal::log(Priority::Warning, &message);
            }
        }
        drop(end);
    });
    let lines = tracing_subscriber::fmt::layer().with_writer(queue.clone());
    let lines = lines.without_time().with_target(false).with_level(!journal::is_connected());
    tracing_subscriber::registry().with(lines).with(filter()).init();
    Log { queue, ended }
}

impl Log {
    /// Gives the waiting lines a moment to get out. If they do not, nobody is reading.
    pub fn finish(self) {
        _ = self.queue.messages.try_send(None);
        _ = self.ended.recv_timeout(FLUSH_TIMEOUT);
    }
}
