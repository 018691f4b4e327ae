//! What the daemon and `sxnctl` say to a keeper: one line of JSON for each message.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sxn_api::tx::{Change, Transaction};

use crate::journal::Name;

/// The first message to a new helper process. It answers with a `Result<(), String>`.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub state_dir: Name,
    pub run_dir: Name,
    /// Without this, it only recovers.
    pub begin: Option<Begin>,
}

#[derive(Serialize, Deserialize)]
pub struct Begin {
    pub transaction: Transaction,
    pub passthrough: Vec<Name>,
    pub no_sync: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// No other client can commit until this one hangs up.
    Enter,
    /// A nested run starts. Unless it says `Leave`, it has failed, and the whole with it.
    Join,
    Leave {
        after: Vec<String>,
    },
    /// Ends its processes.
    Seal,
    Diff,
    Commit,
    Abort {
        cause: String,
    },
}

/// A request gets any number of the first three, and then one of the others.
#[derive(Serialize, Deserialize)]
pub enum Reply {
    Progress {
        work: String,
        done: u64,
        total: u64,
    },
    Warning(String),
    Change(Box<Change>),
    Done,
    /// The file of its mount namespace.
    Entrance(String),
    /// With the commands that nested runs have asked for.
    Ended {
        transaction: Box<Transaction>,
        after: Vec<String>,
    },
    Refused(String),
}

/// The folder of the keepers' sockets, which only root can reach.
pub fn sockets(run_dir: &Path) -> PathBuf {
    run_dir.join("tx")
}

pub fn socket(run_dir: &Path, id: &str) -> PathBuf {
    sockets(run_dir).join(id)
}

pub struct Channel(BufReader<UnixStream>);

impl Channel {
    pub fn new(stream: UnixStream) -> Self {
        Self(BufReader::new(stream))
    }

    pub fn stream(&self) -> &UnixStream {
        self.0.get_ref()
    }

    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        self.stream().write_all(&[serde_json::to_vec(message)?, vec![b'\n']].concat())
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        Ok(serde_json::from_str(line.strip_suffix('\n').ok_or(io::ErrorKind::UnexpectedEof)?)?)
    }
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
        (self.work, self.done, self.total) = (work, 0, total);
        self.tell();
    }

    pub fn step(&mut self) {
        self.done += 1;
        if self.done.is_multiple_of(64) && self.told.elapsed() >= Self::PAUSE {
            self.tell();
        }
    }

    fn tell(&mut self) {
        self.told = Instant::now();
        // So short a message is written whole or not at all.
        if let Some(client) =
            self.client.filter(|client| client.stream().set_nonblocking(true).is_ok())
        {
            _ = client.send(&Reply::Progress {
                work: self.work.into(),
                done: self.done,
                total: self.total,
            });
            _ = client.stream().set_nonblocking(false);
        }
    }
}
