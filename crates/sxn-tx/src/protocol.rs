//! What the daemon orders a keeper to do, and how a keeper shows its progress.

use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};
use sxn_api::keeper::{Channel, Reply};
use sxn_api::tx::Transaction;

use crate::journal::Name;
use crate::undo::expiry::Limits;

/// The first message to a helper process. It answers with a `Result<(), String>`. After a library's
/// transaction it sends another, and waits for the next order.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub state_dir: Name,
    pub run_dir: Name,
    /// Without this, it only recovers and sweeps.
    pub begin: Option<Begin>,
}

#[derive(Serialize, Deserialize)]
pub struct Begin {
    pub transaction: Transaction,
    pub passthrough: Vec<Name>,
    pub no_sync: bool,
    #[serde(default)]
    pub terms: Terms,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Terms {
    pub is_strict: bool,
    pub is_library: bool,
    pub thread: Option<u32>,
    pub wait_seconds: u64,
    /// When its first try began, by [`sxn_host::clock`].
    pub born: u64,
    /// `None` if it is to have no undo.
    #[serde(default)]
    pub undo: Option<Limits>,
}

/// Tells a client how far the work is. It never waits for that client.
pub struct Progress<'a> {
    client: Option<&'a Channel>,
    work: &'static str,
    done: u64,
    total: u64,
    told: Instant,
}

impl<'a> Progress<'a> {
    const PAUSE: Duration = Duration::from_millis(250);

    pub fn to(client: Option<&'a Channel>) -> Self {
        Self { client, work: "", done: 0, total: 0, told: Instant::now() }
    }

    pub fn silent() -> Self {
        Self::to(None)
    }

    /// A `total` of zero is not known.
    pub fn start(&mut self, work: &'static str, total: u64) {
        self.work = work;
        self.done = 0;
        self.total = total;
        self.tell();
    }

    pub fn step(&mut self) {
        self.done += 1;
        if self.done.is_multiple_of(64) && self.told.elapsed() >= Self::PAUSE {
            self.tell();
        }
    }

    /// For work that takes no steps.
    pub fn tick(&mut self) {
        if self.told.elapsed() >= Self::PAUSE {
            self.tell();
        }
    }

    /// Whether the client has not given up.
    pub fn is_awaited(&self) -> bool {
        let Some(client) = self.client else { return false };
        let mut stream = [PollFd::new(client.stream(), PollFlags::RDHUP)];
        poll(&mut stream, Some(&Timespec::default())).is_ok_and(|ready| ready == 0)
    }

    fn tell(&mut self) {
        self.told = Instant::now();
        self.send(&Reply::Progress { work: self.work.into(), done: self.done, total: self.total });
    }

    /// Gives whether the client has got it. A short message is written whole or not at all.
    pub fn send(&self, reply: &Reply) -> bool {
        let Some(client) = self.client else { return false };
        let is_sent =
            client.stream().set_nonblocking(true).and_then(|()| client.send(reply)).is_ok();
        is_sent & client.stream().set_nonblocking(false).is_ok()
    }
}
