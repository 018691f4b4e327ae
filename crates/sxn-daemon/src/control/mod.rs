//! The control socket, which speaks Varlink.

mod clients;
mod connection;
mod history;
mod methods;
mod parameters;
mod record;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use sxn_host::pins::gone;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio::task::{spawn_local, yield_now};
use tokio::time::sleep;

use self::clients::Clients;
use self::connection::Connection;
use crate::daemon::Daemon;

/// After the descriptors have run out.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// What all connections share.
struct Server {
    daemon: Rc<Daemon>,
    clients: Rc<Clients>,
    recordings: Semaphore,
}

pub fn listen(path: &Path) -> Result<UnixListener> {
    let bind = || {
        gone(fs::remove_file(path))?;
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o666))?;
        std::io::Result::Ok(listener)
    };
    bind().with_context(|| format!("cannot listen at {}", path.display()))
}

pub async fn serve(listener: UnixListener, daemon: Rc<Daemon>) -> Result<()> {
    let recordings = Semaphore::new(record::RECORDINGS);
    let server = Rc::new(Server { daemon, clients: Rc::default(), recordings });
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let server = server.clone();
        // An error says that the client has gone or does not read, so there is nobody to tell.
        spawn_local(async move { _ = converse(stream, &server).await });
        yield_now().await;
    }
}

async fn converse(stream: UnixStream, server: &Server) -> Result<()> {
    let peer = server.clients.identify(&stream, &server.daemon).await?;
    let account = server.daemon.facts().account(peer.uid);
    let mut connection = Connection::new(stream, peer);
    let _place = match server.clients.admit(peer.right, account) {
        Ok(place) => place,
        Err(refusal) => return connection.send(&refusal.into()).await,
    };
    loop {
        match connection.receive().await {
            Ok(Some(call)) => methods::answer(call, &mut connection, server).await?,
            Ok(None) => return Ok(()),
            Err(error) => return connection.send(&methods::refusal(error)).await,
        }
        yield_now().await;
    }
}
