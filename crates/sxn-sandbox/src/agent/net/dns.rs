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
use crate::journal::Need;
use crate::locked;

pub const PORT: u16 = 53;
/// So many lookups can be under way.
const THREADS: usize = 4;
/// Sockets whose server is remembered.
const ASKERS: usize = 1024;
const PACKET_BYTES: usize = 512;
const HEADER: usize = 12;
const A: u16 = 1;
const AAAA: u16 = 28;

/// Why a query gets no addresses, as DNS numbers it.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Failure {
    /// SERVFAIL. The asker may try again.
    Server = 2,
    /// NXDOMAIN. The asker gives up, and may remember that.
    NoSuchName = 3,
}

#[derive(Debug, PartialEq)]
struct Query<'a> {
    /// The header and the question.
    start: &'a [u8],
    /// In lower case.
    name: String,
    kind: u16,
}

impl<'a> Query<'a> {
    fn parse(packet: &'a [u8]) -> Option<Self> {
        let [_, _, 0..8, _, 0, 1, ..] = packet else { return None };
        let mut at = HEADER;
        let mut labels = Vec::new();
        while let length @ 1.. = usize::from(*packet.get(at)?) {
            if length >= 64 || at + length >= HEADER + 254 {
                return None;
            }
            let label = packet.get(at + 1..at + 1 + length)?;
            let is_plain =
                label.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte));
            if !is_plain {
                return None;
            }
            labels.push(str::from_utf8(label).ok()?.to_ascii_lowercase());
            at += 1 + length;
        }
        let start = packet.get(..at + 5)?;
        Some(Self {
            start,
            name: labels.join("."),
            kind: u16::from_be_bytes([start[at + 1], start[at + 2]]),
        })
    }

    fn answer(&self, addresses: Result<Vec<IpAddr>, Failure>) -> Vec<u8> {
        let mut packet = self.start.to_vec();
        packet[2] |= 0x80;
        packet[3] = 0x80 | addresses.as_ref().err().map_or(0, |failure| *failure as u8);
        packet[6..HEADER].fill(0);
        for address in addresses.unwrap_or_default() {
            let data = match (address, self.kind) {
                (IpAddr::V4(four), A) => four.octets().to_vec(),
                (IpAddr::V6(six), AAAA) => six.octets().to_vec(),
                _ => continue,
            };
            // The name in the question, the kind, the class IN, 60 seconds to live, and the length.
            let record = [
                &[0xc0, HEADER as u8, 0, self.kind as u8, 0, 1, 0, 0, 0, 60, 0, data.len() as u8],
                &data[..],
            ]
            .concat();
            if packet.len() + record.len() <= PACKET_BYTES {
                packet.extend(record);
                packet[7] += 1;
            }
        }
        packet
    }
}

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
    use proptest::prelude::*;

    use super::*;

    const START: [u8; HEADER] = [7, 7, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];

    #[test]
    fn only_a_missing_name_is_answered_as_one() {
        use nix::libc::{EAI_AGAIN, EAI_FAIL, EAI_MEMORY, EAI_NONAME};
        let packet = [&START[..], &[1, b'a', 0, 0, 1, 0, 1]].concat();
        let query = Query::parse(&packet).unwrap();
        let code = |error| query.answer(Err(failure(LookupError::new(error))))[3] & 0xf;
        assert_eq!([EAI_NONAME, EAI_AGAIN, EAI_FAIL, EAI_MEMORY].map(code), [3, 2, 2, 2]);
    }

    proptest! {
        #[test]
        fn a_query_is_read_as_it_was_asked(
            labels in prop::collection::vec("[a-zA-Z0-9-]{1,40}", 1..5),
            count in 0..60_usize,
        ) {
            let name =
                labels.iter().flat_map(|label| [&[label.len() as u8], label.as_bytes()].concat());
            let packet: Vec<_> = START.into_iter().chain(name).chain([0, 0, 1, 0, 1]).collect();
            let query = Query::parse(&packet).unwrap();
            prop_assert_eq!(&query.name, &labels.join(".").to_lowercase());
            let answer = query.answer(Ok(vec![IpAddr::from([192, 0, 2, 1]); count]));
            prop_assert_eq!(usize::from(answer[7]), count.min((PACKET_BYTES - packet.len()) / 16));
            prop_assert_eq!(Query::parse(&answer), None);
        }

        #[test]
        fn no_name_holds_anything_else(
            rest in prop::collection::vec(prop_oneof![0..4_u8, Just(b'.'), Just(b'a'), any::<u8>()], 0..40),
        ) {
            if let Some(query) = Query::parse(&[&START[..], &rest].concat()) {
                prop_assert!(
                    query.name.bytes().all(|byte| byte.is_ascii_graphic())
                        && !query.name.contains("..")
                );
            }
        }
    }
}
