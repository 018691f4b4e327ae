//! What `sxnctl` and the library say to a transaction's keeper: one line of JSON for each message.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxFlags, statx};
use rustix::io::retry_on_intr;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
pub use sxn_common::tx::SOURCE;

use crate::client::{self, Client};
use crate::methods::ListTransactions;
use crate::tx::{Change, State, Transaction};

const MESSAGE_BYTES: usize = 64 << 20;
const DESCRIPTORS: usize = 3;

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// For root. No other client can commit until this one hangs up.
    Enter,
    /// The same for an ordinary user, whose command the keeper starts. It comes with the three
    /// standard streams.
    Spawn(Launch),
    /// Asks for a descriptor of the view's root. The transaction is aborted when this client hangs
    /// up.
    Open,
    /// A nested run starts. Unless it says `Leave`, it has failed, and the whole with it.
    Join,
    Leave {
        after: Vec<String>,
    },
    /// Ends its processes.
    Seal,
    Diff,
    Prepare {
        seconds: u64,
    },
    Commit,
    /// For a client that would try again: waits a while for a rival that would win.
    CommitPatiently,
    CommitWith(Wishes),
    /// Makes a new transaction the undo of a commit, and commits it. Without an id, that is its
    /// owner's latest.
    Undo {
        id: Option<String>,
        except: Vec<String>,
    },
    Abort {
        cause: String,
    },
    /// Aborts. If the transaction has lost a conflict, that is taken for the cause.
    Fail {
        cause: String,
    },
}

/// What a client can ask of a commit. Paths are absolute, and escaped as in events.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Wishes {
    /// As for [`Request::CommitPatiently`].
    pub is_patient: bool,
    /// Commit only what lies at or beneath these, and nothing at or beneath those.
    pub only: Vec<String>,
    pub except: Vec<String>,
    /// After a conflict the transaction stays open, and the answer is [`Reply::Kept`].
    pub keeps: bool,
    /// Abort if the commit could not be undone.
    pub needs_undo: bool,
    /// Send [`Reply::Deciding`], and abort if the client no longer listens.
    pub is_attended: bool,
}

/// Every text is escaped as in events.
#[derive(Serialize, Deserialize)]
pub struct Launch {
    pub command: Vec<String>,
    pub environment: Vec<(String, String)>,
    #[serde(rename = "folder")]
    pub directory: String,
}

/// The work that follows a commit. A client that shuts its side of the socket is kept no longer.
pub const SERVICES: &str = "waiting for services";

/// A request gets any number of the first four, and then one of the others.
#[derive(Serialize, Deserialize)]
pub enum Reply {
    Progress {
        work: String,
        done: u64,
        total: u64,
    },
    Warning(String),
    Change(Box<Change>),
    /// From now on the client cannot call the commit off.
    Deciding,
    Done,
    /// The file of its mount namespace.
    Entrance(String),
    /// The command's pid, which is that of its session too. `Exited` follows.
    Started(u32),
    Exited(u8),
    /// With the error's number.
    NotStarted(i32),
    Prepared(Box<Transaction>),
    Kept(Box<Transaction>),
    Ended {
        transaction: Box<Transaction>,
        /// The commands that nested runs have asked for.
        after: Vec<String>,
        /// How its deferred commands have failed.
        #[serde(default)]
        failures: Vec<String>,
    },
    Refused(String),
}

/// The directory of the keepers' sockets. Each is its transaction's owner's.
pub fn sockets(run_dir: &Path) -> PathBuf {
    run_dir.join("tx")
}

pub fn socket(run_dir: &Path, id: &str) -> PathBuf {
    sockets(run_dir).join(id)
}

/// The id of the transaction whose view a process has for its mounts. `process` is a pid, or
/// `self`.
pub fn transaction_of(process: &str) -> io::Result<Option<String>> {
    let table = std::fs::read(format!("/proc/{process}/mountinfo"))?;
    let table = String::from_utf8_lossy(&table);
    let rest = table.split_once(&format!(" - overlay {SOURCE}")).map(|(_, rest)| rest);
    Ok(rest.and_then(|rest| rest.split(' ').next()).map(str::to_owned))
}

/// The id of the transaction that this thread is in.
pub fn surrounding(run_dir: &Path) -> Result<Option<String>, client::Error> {
    // One that has only taken a view for its root sees no mount at all.
    if File::open("/proc/thread-self/mountinfo")?.read(&mut [0])? != 0 {
        return Ok(transaction_of("thread-self")?);
    }
    let root =
        statx(CWD, "/", AtFlags::empty(), StatxFlags::MNT_ID).map_err(io::Error::from)?.stx_mnt_id;
    let all = Client::connect(run_dir, None)?.call(&ListTransactions {})?.transactions;
    Ok(all
        .into_iter()
        .find(|one| one.root_mount == root && one.state == State::Active)
        .map(|one| one.id))
}

pub struct Channel {
    stream: UnixStream,
    unread: Vec<u8>,
    /// Those that came with the latest message that had any.
    pub descriptors: Vec<OwnedFd>,
}

impl Channel {
    pub fn new(stream: UnixStream) -> Self {
        Self { stream, unread: Vec::new(), descriptors: Vec::new() }
    }

    pub fn stream(&self) -> &UnixStream {
        &self.stream
    }

    /// Whether a part of a message has been read already, which the stream no longer shows.
    pub fn has_unread(&self) -> bool {
        !self.unread.is_empty()
    }

    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        self.send_with(message, &[])
    }

    pub fn send_with(
        &self,
        message: &impl Serialize,
        mut descriptors: &[BorrowedFd],
    ) -> io::Result<()> {
        let line = [serde_json::to_vec(message)?, vec![b'\n']].concat();
        let mut rest = &line[..];
        while !rest.is_empty() {
            let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(DESCRIPTORS))];
            let mut control = SendAncillaryBuffer::new(&mut room);
            if !descriptors.is_empty() {
                control.push(SendAncillaryMessage::ScmRights(std::mem::take(&mut descriptors)));
            }
            let parts = [IoSlice::new(rest)];
            rest = &rest[retry_on_intr(|| {
                sendmsg(&self.stream, &parts, &mut control, SendFlags::NOSIGNAL)
            })?..];
        }
        Ok(())
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut searched = 0;
        loop {
            if let Some(at) = self.unread[searched..].iter().position(|byte| *byte == b'\n') {
                let line: Vec<_> = self.unread.drain(..=searched + at).collect();
                return Ok(serde_json::from_slice(&line)?);
            }
            searched = self.unread.len();
            if searched > MESSAGE_BYTES {
                return Err(ErrorKind::InvalidData.into());
            }
            self.read()?;
        }
    }

    fn read(&mut self) -> io::Result<()> {
        let mut room = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(DESCRIPTORS))];
        let mut bytes = [0; 4096];
        let mut control = RecvAncillaryBuffer::new(&mut room);
        let parts = &mut [IoSliceMut::new(&mut bytes)];
        let length =
            retry_on_intr(|| recvmsg(&self.stream, parts, &mut control, RecvFlags::CMSG_CLOEXEC))?
                .bytes;
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(descriptors) = message {
                self.descriptors = descriptors.collect();
            }
        }
        self.unread.extend(&bytes[..length]);
        if length == 0 { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(()) }
    }
}
