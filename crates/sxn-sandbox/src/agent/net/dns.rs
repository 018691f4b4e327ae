//! Answers the sandbox's DNS queries for the names that it was given, and allows the addresses in
//! them.
//!
//! No query leaves as the sandbox wrote it: the agent asks this machine's own resolver for the
//! name.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use dns_lookup::{LookupError, LookupErrorKind};
use rustix::io::Errno;
use rustix::net::sockopt::socket_cookie;

use super::address;
use crate::agent::Brief;
use crate::dns_packet::{A, AAAA, Failure, PACKET_BYTES, Query};
use crate::journal::Need;
use crate::locked;

pub const PORT: u16 = 53;
/// So many lookups can be under way.
const THREADS: usize = 4;
/// Sockets whose server is remembered.
const ASKERS: usize = 1024;

pub struct Resolver {
    socket: UdpSocket,
    port: u16,
    /// Each socket's cookie, and the server that it takes itself to be asking.
    askers: Mutex<VecDeque<(u64, SocketAddr)>>,
}

/// Takes an error of `getaddrinfo`.
fn failure(error: LookupError) -> Failure {
    match error.kind() {
        LookupErrorKind::NoName | LookupErrorKind::NoData => Failure::NoSuchName,
        _ => Failure::Server,
    }
}

fn look_up(brief: &Brief, name: &str) -> Result<Vec<IpAddr>, Failure> {
    let network = &brief.plan.network;
    let make_up = || network.make_up(name).map(|address| vec![address]).ok_or(Failure::Server);
    let is_remote = brief.proxy.get().is_some_and(|proxy| proxy.is_remote(name));
    let addresses = if !network.may_resolve(name) {
        if brief.consent.is_none() {
            brief.journal.refused(Need::Resolve(name.into()), "dns", 0);
            return Err(Failure::NoSuchName);
        }
        // The user is asked when the port is known. Until then no query carries the name out.
        make_up()?
    } else if is_remote && network.is_only_for_web(name) {
        make_up()?
    } else {
        match dns_lookup::lookup_host(name) {
            Ok(addresses) => addresses.collect(),
            Err(_) if is_remote => make_up()?,
            Err(error) => return Err(failure(error)),
        }
    };
    addresses.iter().for_each(|address| network.give(*address, name));
    Ok(addresses)
}

impl Resolver {
    /// Its threads need this machine's files, so the calling thread must not be confined.
    pub fn start(brief: &Arc<Brief>) -> io::Result<()> {
        let socket = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?;
        _ = brief.resolver.set(Self {
            port: socket.local_addr()?.port(),
            socket,
            askers: Mutex::default(),
        });
        for _ in 0..THREADS {
            let brief = brief.clone();
            std::thread::Builder::new()
                .spawn(move || brief.resolver.get().map(|resolver| resolver.serve(&brief)))?;
        }
        Ok(())
    }

    fn serve(&self, brief: &Brief) {
        let mut packet = [0; PACKET_BYTES];
        loop {
            if let Ok((length, from)) = self.socket.recv_from(&mut packet)
                && let Some(query) = Query::parse(&packet[..length])
            {
                let addresses = if matches!(query.kind, A | AAAA) {
                    look_up(brief, &query.name)
                } else {
                    Ok(Vec::new())
                };
                _ = self.socket.send_to(&query.answer(addresses), from);
            }
        }
    }

    /// Where a query for `server` goes instead.
    pub(super) fn divert(&self, socket: &OwnedFd, server: SocketAddr) -> Result<SocketAddr, Errno> {
        let cookie = socket_cookie(socket)?;
        let mut askers = locked(&self.askers);
        askers.truncate(ASKERS - 1);
        askers.push_front((cookie, server));
        Ok(SocketAddr::new(address::like(server.ip(), Ipv4Addr::LOCALHOST), self.port))
    }

    pub(super) fn asked_by(&self, socket: &OwnedFd) -> Option<SocketAddr> {
        let cookie = socket_cookie(socket).ok()?;
        locked(&self.askers).iter().find(|(asker, _)| *asker == cookie).map(|(_, server)| *server)
    }

    pub(super) fn is_at(&self, address: SocketAddr) -> bool {
        address.ip().to_canonical() == Ipv4Addr::LOCALHOST && address.port() == self.port
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_missing_name_is_answered_as_one() {
        use nix::libc::{EAI_AGAIN, EAI_FAIL, EAI_MEMORY, EAI_NONAME};
        let packet = [7, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0, 1, b'a', 0, 0, 1, 0, 1];
        let query = Query::parse(&packet).unwrap();
        let code = |error| query.answer(Err(failure(LookupError::new(error))))[3] & 0xf;
        assert_eq!([EAI_NONAME, EAI_AGAIN, EAI_FAIL, EAI_MEMORY].map(code), [3, 2, 2, 2]);
    }
}
