//! Stands in a sandbox's connection to a host that was allowed by its name, or that gets a token.
//!
//! The sandbox's agent connects the program's socket to this proxy and hands over a [`Ticket`].
//! What happens next depends on the first bytes:
//!
//! - TLS: the server name is checked. The bytes then pass as they are, unless a token or a rule
//!   about requests needs TLS to be ended here.
//! - HTTP: each request is checked, and gets its token.
//! - Anything else passes only under a `tcp://` rule.
//!
//! A connection goes to the name that was checked, whichever address the program has asked for.

#![forbid(unsafe_code)]

mod authority;
mod connection;
mod forward;
mod head;
mod request;
mod scrub;
pub mod ssh_agent;
mod ticket;
mod upstream;
mod vault;

use std::io;
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use sxn_policy::sandbox::Inet;
use tokio::runtime::{self, Handle};
use tokio::task::JoinHandle;

pub use self::authority::{Authority, system_bundle};
pub use self::request::judge;
pub use self::ticket::Ticket;
use self::upstream::Upstream;
pub use self::vault::{Vault, decode};

/// How long a `connect` is held up, so that it can fail as the real one has.
const EARLY_FAILURE: Duration = Duration::from_millis(250);

#[expect(
    deprecated,
    reason = "ring lacks post-quantum key exchange, but is small and quick to build"
)]
fn provider() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

#[derive(Debug, PartialEq)]
pub enum Refusal {
    /// With the rule that would allow it.
    NotAllowed(Box<Inet>),
    /// No rule could allow it. With the cause.
    Malformed(&'static str),
}

/// Hears of each refusal, and of the thread that has made the connection.
pub type Witness = Box<dyn Fn(Refusal, i32) + Send + Sync>;

struct Shared {
    vault: Arc<Vault>,
    authority: Option<Arc<Authority>>,
    upstream: Upstream,
    witness: Witness,
}

pub struct Proxy {
    runtime: Handle,
    shared: Arc<Shared>,
}

/// A connection to the server that was begun before the program has said anything.
enum Early {
    None,
    UnderWay(JoinHandle<io::Result<tokio::net::TcpStream>>),
    Made(tokio::net::TcpStream),
}

/// A connection that awaits the program's end of it.
pub struct Opening {
    ticket: Ticket,
    early: Early,
}

impl Proxy {
    /// Its thread needs this machine's files, so the calling thread must not be confined.
    pub fn start(
        vault: Arc<Vault>,
        authority: Option<Arc<Authority>>,
        company_proxy: Option<String>,
        witness: Witness,
    ) -> io::Result<Self> {
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        std::thread::Builder::new()
            .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
        let shared = Shared { vault, authority, upstream: Upstream::new(company_proxy), witness };
        Ok(Self { runtime: handle, shared: Arc::new(shared) })
    }

    /// Whether a company's proxy is the way to this host, whose name may then have no address here.
    pub fn is_remote(&self, name: &str) -> bool {
        self.shared.upstream.is_remote(name)
    }

    /// In a protocol other than HTTP the server may speak first, so it is called at once.
    pub fn open(&self, ticket: Ticket) -> io::Result<Opening> {
        if !ticket.takes_any_protocol() {
            return Ok(Opening { ticket, early: Early::None });
        }
        let shared = self.shared.clone();
        let target = ticket.asked();
        let port = ticket.to.port();
        let mut task =
            self.runtime.spawn(async move { shared.upstream.tunnel(&target, port).await });
        let waited =
            self.runtime.block_on(async { tokio::time::timeout(EARLY_FAILURE, &mut task).await });
        let early = match waited {
            Ok(connected) => Early::Made(connected??),
            Err(_) => Early::UnderWay(task),
        };
        Ok(Opening { ticket, early })
    }

    pub fn serve(&self, opening: Opening, program: TcpStream) {
        self.runtime.spawn(connection::serve(self.shared.clone(), opening, program));
    }
}
