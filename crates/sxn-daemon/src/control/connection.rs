//! One client's connection, with the limits on its requests' size and time.

use std::time::Duration;

use anyhow::{Result, bail};
use sxn_api::methods::Right;
use sxn_api::varlink::{ErrorKind, MethodCall, Reply, frame};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::parameters::invalid;
use crate::peer::Peer;

/// How long a client may take over a request or a reply, or stay silent between two.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(5);
const ROOT_REQUEST_BYTES: u64 = 8 << 20;
const USER_REQUEST_BYTES: u64 = 16 << 10;

pub struct Connection {
    stream: BufReader<UnixStream>,
    pub peer: Peer,
}

impl Connection {
    pub fn new(stream: UnixStream, peer: Peer) -> Self {
        Self { stream: BufReader::new(stream), peer }
    }

    /// `None` when the client has hung up or is idle. Varlink has no reply without a call.
    pub async fn receive(&mut self) -> Result<Option<MethodCall>> {
        let is_root = self.peer.right == Right::Change;
        let limit = if is_root { ROOT_REQUEST_BYTES } else { USER_REQUEST_BYTES };
        let mut bytes = Vec::new();
        let mut request = (&mut self.stream).take(limit + 1);
        let Ok(count) = timeout(CLIENT_TIMEOUT, request.read_until(0, &mut bytes)).await else {
            if bytes.is_empty() {
                return Ok(None);
            }
            let message =
                format!("a request must arrive within {} seconds", CLIENT_TIMEOUT.as_secs());
            bail!(ErrorKind::LimitReached.because(message));
        };
        if count? as u64 > limit {
            bail!(
                ErrorKind::LimitReached.because(format!("a request may have {} KiB", limit >> 10))
            );
        }
        let Some(call) = bytes.strip_suffix(&[0]) else { return Ok(None) };
        Ok(Some(serde_json::from_slice(call).map_err(|error| invalid("method", error))?))
    }

    /// A client that does not read loses its connection.
    pub async fn send(&mut self, reply: &Reply) -> Result<()> {
        timeout(CLIENT_TIMEOUT, self.send_patiently(reply)).await?
    }

    /// For a stream, whose reader may be a pager. Only that client's task waits.
    pub async fn send_patiently(&mut self, reply: &Reply) -> Result<()> {
        Ok(self.stream.write_all(&frame(reply)).await?)
    }

    /// Returns when the client hangs up, or speaks out of turn.
    pub async fn interrupted(&mut self) {
        // An error is a hang-up too.
        _ = self.stream.fill_buf().await;
    }
}
