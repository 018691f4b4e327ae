//! The control socket: who may connect, how many, and for how long.

mod calls;
mod history;
mod record;

use std::cell::RefCell;
use std::fs::{self, Permissions};
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::unistd::Group;
use sxn_api::methods::Right;
use sxn_api::varlink::{Call, ErrorKind, Reply, frame};
use sxn_host::pins::gone;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::{spawn_local, yield_now};
use tokio::time::{sleep, timeout};

use crate::daemon::Shared;

/// Its members may look.
const GROUP: &str = "sxn";
/// How long a client may take over a request, or stay silent between two.
const PATIENCE: Duration = Duration::from_secs(5);
const ROOT_REQUEST_BYTES: u64 = 8 << 20;
const USER_REQUEST_BYTES: u64 = 16 << 10;
/// Each right has this many places, so that those with fewer rights cannot crowd out the rest.
const CLIENTS_PER_RIGHT: usize = 128;
const CLIENTS_PER_USER: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub struct Peer {
    pub uid: u32,
    pub pid: u32,
    pub right: Right,
}

impl Peer {
    fn of(stream: &UnixStream, viewers: Option<u32>) -> Result<Self> {
        let credentials = stream.peer_cred()?;
        let looks = |gid| {
            credentials.gid() == gid || crate::sys::peer_groups(stream.as_fd()).contains(&gid)
        };
        let right = match credentials.uid() {
            0 => Right::Change,
            _ if viewers.is_some_and(looks) => Right::Look,
            _ => Right::Own,
        };
        Ok(Self { uid: credentials.uid(), pid: credentials.pid().unwrap_or(0) as u32, right })
    }

    /// Why there is no place for this peer beside `others`.
    fn crowding(self, others: &[Self]) -> Option<String> {
        let account = |peer: &Self| sxn_common::budget::account(peer.uid, true);
        if self.uid != 0
            && others.iter().filter(|other| account(other) == account(&self)).count()
                >= CLIENTS_PER_USER
        {
            return Some(format!("one user may have {CLIENTS_PER_USER} connections to sxnd"));
        }
        let peers = others.iter().filter(|other| other.right == self.right).count();
        (peers >= CLIENTS_PER_RIGHT)
            .then(|| format!("sxnd has {CLIENTS_PER_RIGHT} such clients already"))
    }
}

pub struct Connection {
    stream: BufReader<UnixStream>,
    pub peer: Peer,
}

pub fn listen(path: &Path) -> Result<UnixListener> {
    let bind = || {
        gone(fs::remove_file(path))?;
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o666)).map(|()| listener)
    };
    bind().with_context(|| format!("cannot listen at {}", path.display()))
}

pub async fn serve(listener: UnixListener, daemon: Shared) {
    let clients = Rc::new(RefCell::new(Vec::<Peer>::new()));
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let viewers = Group::from_name(GROUP).ok().flatten().map(|group| group.gid.as_raw());
        let Ok(peer) = Peer::of(&stream, viewers) else { continue };
        let crowding = peer.crowding(&clients.borrow());
        if let Some(reason) = crowding {
            let refusal = frame(&Reply::from(ErrorKind::LimitReached.because(reason)));
            _ = stream.into_std().and_then(|mut stream| stream.write_all(&refusal));
        } else {
            clients.borrow_mut().push(peer);
            let (clients, daemon) = (clients.clone(), daemon.clone());
            spawn_local(async move {
                _ = Connection { stream: BufReader::new(stream), peer }.run(&daemon).await;
                let clients = &mut *clients.borrow_mut();
                clients
                    .iter()
                    .position(|client| *client == peer)
                    .map(|index| clients.swap_remove(index));
            });
        }
        yield_now().await;
    }
}

impl Connection {
    async fn run(mut self, daemon: &Shared) -> Result<()> {
        loop {
            match self.receive().await {
                Ok(Some(call)) => calls::answer(call, &mut self, daemon).await?,
                Ok(None) => return Ok(()),
                Err(error) => return self.send(&calls::refusal(error)).await,
            }
            yield_now().await;
        }
    }

    async fn receive(&mut self) -> Result<Option<Call>> {
        let limit =
            if self.peer.right == Right::Change { ROOT_REQUEST_BYTES } else { USER_REQUEST_BYTES };
        let (mut bytes, mut request) = (Vec::new(), (&mut self.stream).take(limit + 1));
        let slow = || format!("a request must arrive within {} seconds", PATIENCE.as_secs());
        let read = timeout(PATIENCE, request.read_until(0, &mut bytes)).await;
        if read.map_err(|_| ErrorKind::LimitReached.because(slow()))?? as u64 > limit {
            Err(ErrorKind::LimitReached.because(format!("a request may have {} KiB", limit >> 10)))?;
        }
        let Some(call) = bytes.strip_suffix(&[0]) else { return Ok(None) };
        Ok(Some(serde_json::from_slice(call).map_err(calls::malformed)?))
    }

    /// A client that does not read loses its connection.
    pub async fn send(&mut self, reply: &Reply) -> Result<()> {
        timeout(PATIENCE, self.send_patiently(reply)).await?
    }

    /// For a stream, whose reader may be a pager. Only that client's task waits.
    pub async fn send_patiently(&mut self, reply: &Reply) -> Result<()> {
        Ok(self.stream.write_all(&frame(reply)).await?)
    }

    /// Returns when the client hangs up, or speaks out of turn.
    pub async fn interrupted(&mut self) {
        _ = self.stream.fill_buf().await;
    }
}
