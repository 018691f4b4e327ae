//! Tells what a connection speaks, checks its server name, and passes it on.

use std::io::{self, Cursor};
use std::sync::Arc;

use rustls::server::Acceptor;
use sxn_policy::sandbox::Web;
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional_with_sizes};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;

use crate::forward::Forwarder;
use crate::ticket::{Site, Ticket};
use crate::vault::Origin;
use crate::{Early, Opening, Refusal, Shared};

const BUFFER_BYTES: usize = 64 << 10;
/// The type of a TLS record that starts a handshake.
const HANDSHAKE: u8 = 22;
/// At these a front server may hold many sites, so nothing unknown passes.
const WEB_PORTS: [u16; 2] = [80, 443];

struct Connection {
    shared: Arc<Shared>,
    ticket: Ticket,
    program: TcpStream,
    /// What has been read from the program.
    start: Vec<u8>,
    /// A connection to where the program has asked to go.
    early: Option<TcpStream>,
}

#[derive(Debug, PartialEq)]
enum Speech {
    Tls,
    Http,
    Other,
}

/// For a connection that may speak anything.
fn recognise(start: &[u8]) -> Speech {
    let line = start.trim_ascii_start().split(|byte| *byte == b'\n').next().unwrap_or_default();
    if start.starts_with(&[HANDSHAKE]) {
        Speech::Tls
    } else if memchr::memmem::find(line, b" HTTP/").is_some() {
        Speech::Http
    } else {
        Speech::Other
    }
}

impl Connection {
    fn refuse(&self, refusal: Refusal) -> io::Result<()> {
        (self.shared.witness)(refusal, self.ticket.thread);
        Err(io::ErrorKind::PermissionDenied.into())
    }

    /// Gives false at the end of the stream.
    async fn read_more(&mut self) -> io::Result<bool> {
        self.start.reserve(4096);
        Ok(self.program.read_buf(&mut self.start).await? != 0)
    }

    /// Waits for either side to speak.
    async fn listen(&mut self) -> io::Result<Speech> {
        if let Some(server) = &self.early {
            let mut first = [0];
            tokio::select! {
                _ = server.peek(&mut first) => return Ok(Speech::Other),
                ready = self.program.readable() => ready?,
            }
        }
        if !self.read_more().await? {
            return Ok(Speech::Other);
        }
        let is_web_port = WEB_PORTS.contains(&self.ticket.to.port());
        let may_be_other = self.ticket.is_open() || !is_web_port || self.start.starts_with(b"SSH-");
        Ok(match recognise(&self.start) {
            Speech::Other if self.early.is_none() || !may_be_other => Speech::Http,
            speech => speech,
        })
    }

    async fn splice(mut self, mut server: TcpStream) -> io::Result<()> {
        server.write_all(&self.start).await?;
        copy_bidirectional_with_sizes(&mut self.program, &mut server, BUFFER_BYTES, BUFFER_BYTES)
            .await?;
        Ok(())
    }

    /// The server name in the ClientHello. The outer `None` is for what is no ClientHello.
    async fn server_name(&mut self) -> io::Result<Option<Option<String>>> {
        let mut acceptor = Acceptor::default();
        let mut fed = 0;
        loop {
            if fed == self.start.len() && !self.read_more().await? {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            // It refuses a hello of more than 64 KiB.
            fed += acceptor.read_tls(&mut &self.start[fed..])?;
            match acceptor.accept() {
                Ok(Some(hello)) => {
                    return Ok(Some(hello.client_hello().server_name().map(Into::into)));
                }
                Ok(None) if fed < 2 * BUFFER_BYTES => {}
                _ => return Ok(None),
            }
        }
    }

    /// The early connection, if it leads to `target`.
    fn early_for(&mut self, target: &Site) -> Option<TcpStream> {
        let early = self.early.take()?;
        let is_named = matches!(target, Site::Name(name) if self.ticket.names.contains(name));
        (is_named || *target == self.ticket.asked()).then_some(early)
    }

    async fn tls(mut self) -> io::Result<()> {
        let Some(name) = self.server_name().await? else {
            return self.refuse(Refusal::Malformed("its TLS greeting cannot be read"));
        };
        let port = self.ticket.to.port();
        let site = match name.as_deref().map(Site::parse) {
            Some(Some(site)) => site,
            Some(None) => return self.refuse(Refusal::Malformed("its TLS server name is invalid")),
            // Protocols other than HTTP often name no server.
            None if !WEB_PORTS.contains(&port)
                && !self.ticket.is_open()
                && let Some(server) = self.early.take() =>
            {
                return self.splice(server).await;
            }
            None => self.ticket.address(),
        };
        if self.ticket.rules_for(&site).next().is_none() {
            let need = self.ticket.need(&site, Web { is_tls: true, ..Web::default() });
            return self.refuse(Refusal::NotAllowed(need));
        }
        let is_whole = self.ticket.rules_for(&site).any(|rule| !rule.is_limited());
        let origin = Origin { site, port, is_tls: true };
        if is_whole && !self.shared.vault.has_secret_for(&origin) {
            let target = self.ticket.target(&origin.site);
            let server = match self.early_for(&target) {
                Some(server) => server,
                None => self.shared.upstream.tunnel(&target, port).await?,
            };
            return self.splice(server).await;
        }
        let Some(authority) = &self.shared.authority else {
            return self.refuse(Refusal::Malformed("it speaks TLS where the rule says http://"));
        };
        let configuration = authority.configuration(&origin.site).map_err(io::Error::other)?;
        let (reader, writer) = self.program.into_split();
        let replayed = tokio::io::join(Cursor::new(self.start).chain(reader), writer);
        let program = TlsAcceptor::from(configuration).accept(replayed).await?;
        Forwarder::new(self.shared, self.ticket, Some(origin.site), self.early).serve(program).await
    }

    async fn run(mut self) -> io::Result<()> {
        match self.listen().await? {
            Speech::Tls => self.tls().await,
            Speech::Http => {
                let (reader, writer) = self.program.into_split();
                let replayed = tokio::io::join(Cursor::new(self.start).chain(reader), writer);
                Forwarder::new(self.shared, self.ticket, None, self.early).serve(replayed).await
            }
            Speech::Other => match self.early.take() {
                Some(server) => self.splice(server).await,
                None => Ok(()),
            },
        }
    }
}

/// The program learns of any failure by the end of its connection.
pub async fn serve(
    shared: Arc<Shared>,
    opening: Opening,
    program: std::net::TcpStream,
) -> io::Result<()> {
    program.set_nonblocking(true)?;
    program.set_nodelay(true)?;
    let program = TcpStream::from_std(program)?;
    let early = match opening.early {
        Early::None => None,
        Early::Made(server) => Some(server),
        Early::UnderWay(task) => Some(task.await??),
    };
    Connection { shared, ticket: opening.ticket, program, start: Vec::new(), early }.run().await
}
