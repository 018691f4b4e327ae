//! The daemon's own log. Lines that nobody reads are dropped and counted, never waited for.

use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::time::Duration;
use std::{env, thread};

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

const WAITING_LINES: usize = 256;

static DROPPED: AtomicU64 = AtomicU64::new(0);

/// Takes lines; an empty one ends the log.
#[derive(Clone)]
struct Queue(SyncSender<Vec<u8>>);

impl Write for Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.0.try_send(line.to_vec()).is_err() {
            DROPPED.fetch_add(1, Relaxed);
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct Log {
    queue: Queue,
    ended: Receiver<()>,
}

pub fn start() -> Log {
    // This is the daemon's first thread.
    crate::sys::use_one_heap();
    let (sender, lines) = mpsc::sync_channel::<Vec<u8>>(WAITING_LINES);
    let (end, ended) = mpsc::channel();
    thread::spawn(move || {
        for line in lines.iter().take_while(|line| !line.is_empty()) {
            _ = io::stderr().write_all(&line);
            if let dropped @ 1.. = DROPPED.swap(0, Relaxed) {
                _ = writeln!(io::stderr(), "{dropped} lines of this log were not read in time");
            }
        }
        drop(end);
    });
    let wanted = env::var("RUST_LOG").ok().and_then(|filter| filter.parse().ok());
    let filter = wanted.unwrap_or_else(|| Targets::new().with_default(Level::INFO));
    // aya's loader says thousands of lines about relocations.
    let filter = filter.with_target("aya_obj", Level::WARN).with_target("aya", Level::WARN);
    let queue = Queue(sender);
    let writer = queue.clone();
    let lines = tracing_subscriber::fmt::layer().with_writer(move || writer.clone());
    tracing_subscriber::registry()
        .with(lines.without_time().with_target(false))
        .with(filter)
        .init();
    Log { queue, ended }
}

impl Log {
    /// Gives the waiting lines a moment to get out.
    pub fn finish(self) {
        _ = self.queue.0.try_send(Vec::new());
        _ = self.ended.recv_timeout(Duration::from_secs(1));
    }
}
