//! The socket calls, which the agent makes on its own copy of the descriptor and of the address.

#![allow(non_upper_case_globals)]

mod address;
mod divert;
pub mod dns;
pub mod loopback;
mod messages;
mod unix;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;

use libc::*;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use sxn_policy::sandbox::{Endpoint, Host, Inet, Protocol};

use self::address::Address;
use self::loopback::Holder;
use super::call::{DONE, Failure, Notification, Reply, Result, done, fail, field};
use super::{Duties, Handler};
use crate::journal::Need;
use crate::locked;
use crate::plan::network::Network;
use crate::sys::socket::{self as raw, ADDRESS_BYTES};

pub fn handler(number: c_long, duties: &Duties) -> Option<Handler> {
    Some(match number {
        SYS_socket => create,
        SYS_connect => connect,
        SYS_bind => bind,
        SYS_listen => listen,
        SYS_setsockopt => set_v6_only,
        SYS_sendto => messages::send_to,
        SYS_sendmsg => messages::send_one,
        SYS_sendmmsg => messages::send_many,
        SYS_recvfrom if duties.resolves => messages::receive_from,
        SYS_accept if duties.accepts => |call| accept(call, 0),
        SYS_accept4 if duties.accepts => |call| accept(call, call.int(3)),
        _ => return None,
    })
}

struct Socket {
    file: OwnedFd,
    /// `None` for a Unix socket, and for one that lists the interfaces.
    protocol: Option<Protocol>,
    is_netlink: bool,
}

/// An address for the kernel, and whatever must stay open while it is used.
struct Route(Vec<u8>, Option<OwnedFd>);

fn endpoint(protocol: Protocol, host: Host, port: u16) -> Endpoint {
    Endpoint::Inet(Inet::new(protocol, host, (port, port)))
}

fn exactly(address: SocketAddr) -> Host {
    Host::Network(address.ip().to_canonical().into())
}

/// The kernel takes the unspecified address for this machine.
fn meant(mut to: SocketAddr) -> SocketAddr {
    match to.ip() {
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => to.set_ip(Ipv6Addr::LOCALHOST.into()),
        ip if ip.to_canonical().is_unspecified() => {
            to.set_ip(address::like(ip, Ipv4Addr::LOCALHOST))
        }
        _ => {}
    }
    to
}

impl Notification<'_> {
    fn network(&self) -> &Network {
        &self.agent.brief.plan.network
    }

    /// The socket in the first argument.
    fn socket(&self) -> Result<Socket> {
        let file = self.descriptor(self.int(0))?;
        let family = sockopt::socket_domain(&file)?;
        let protocol = match family {
            AddressFamily::UNIX => None,
            // Zero is NETLINK_ROUTE.
            AddressFamily::NETLINK if sockopt::socket_protocol(&file)?.is_none() => None,
            AddressFamily::INET | AddressFamily::INET6 => match sockopt::socket_protocol(&file)? {
                Some(net::ipproto::TCP) => Some(Protocol::Tcp),
                Some(net::ipproto::UDP) => Some(Protocol::Udp),
                _ => return fail(Errno::PERM),
            },
            _ => return fail(Errno::PERM),
        };
        Ok(Socket { file, protocol, is_netlink: family == AddressFamily::NETLINK })
    }

    fn address(&self, at: u64, length: i32) -> Result<Address> {
        let length = usize::try_from(length).ok().filter(|length| *length <= ADDRESS_BYTES);
        Ok(Address::parse(&self.read(at, length.ok_or(Errno::INVAL)?)?)?)
    }

    /// Writes an address as `accept` and `recvfrom` do.
    fn put_address(&self, at: usize, address: &[u8]) -> Result<()> {
        if self.arguments[at] == 0 {
            return Ok(());
        }
        let room = u32::from_ne_bytes(field(&self.read(self.arguments[at + 1], 4)?, 0));
        self.write(self.arguments[at], &address[..address.len().min(room as usize)])?;
        self.write(self.arguments[at + 1], &(address.len() as u32).to_ne_bytes())
    }

    /// The verdict on a destination.
    fn route(&self, socket: &Socket, to: Address) -> Result<Route> {
        let (protocol, to) = match (socket.protocol, to) {
            (Some(protocol), Address::Inet(to)) => (protocol, meant(to)),
            // Without privileges, only the kernel can be addressed.
            (None, Address::Netlink(to)) if socket.is_netlink => return Ok(Route(to.into(), None)),
            (None, to) if !socket.is_netlink => return unix::route(self, to),
            _ => return fail(Errno::AFNOSUPPORT),
        };
        if let Some(resolver) = self.agent.brief.resolver.get()
            && protocol == Protocol::Udp
            && to.port() == dns::PORT
        {
            return Ok(Route(address::bytes(resolver.divert(&socket.file, to)?), None));
        }
        let need = || {
            let name = self.network().names_of(to.ip().to_canonical()).pop_first();
            Need::Connect(endpoint(protocol, name.map_or(exactly(to), Host::Name), to.port()))
        };
        if self.network().may_connect(protocol, to) {
            if to.port() != 0 {
                self.used(need);
            }
            return Ok(Route(address::bytes(to), None));
        }
        if self.agent.brief.duties.has_loopback && to.ip().to_canonical().is_loopback() {
            match self.agent.own_sockets.holder(protocol, to.port())? {
                Holder::Nobody if protocol == Protocol::Tcp => return fail(Errno::CONNREFUSED),
                Holder::Nobody | Holder::Sandbox => return Ok(Route(address::bytes(to), None)),
                Holder::Other => {}
            }
        }
        // To sort a name's addresses, libc connects a UDP socket to each, and sends nothing.
        let sorts = protocol == Protocol::Udp
            && self.number == SYS_connect
            && !self.network().has_udp()
            && !self.network().names_of(to.ip().to_canonical()).is_empty();
        if to.port() == 0 || sorts {
            return fail(Errno::ACCESS);
        }
        Err(Failure::Refused(need(), Errno::ACCESS))
    }

    /// Whether a socket at this address is one of the sandbox's loopback servers. It is then kept
    /// from the other interfaces.
    fn keeps_to_loopback(
        &self,
        socket: &OwnedFd,
        protocol: Protocol,
        at: SocketAddr,
    ) -> Result<bool> {
        let address = at.ip().to_canonical();
        let is_local = address.is_loopback() || address.is_unspecified();
        if !self.agent.brief.duties.has_loopback || !is_local {
            return Ok(false);
        }
        self.agent.own_sockets.add(socket)?;
        if self.network().may_listen(protocol, at) {
            return Ok(false);
        }
        raw::bind_to_loopback(socket)?;
        Ok(true)
    }

    /// The verdict on a socket's own address.
    fn judge_local(&self, protocol: Protocol, at: SocketAddr) -> Result<()> {
        let need = || Need::Listen(endpoint(protocol, exactly(at), at.port()));
        if self.network().may_listen(protocol, at) {
            self.used(need)
        } else {
            return Err(Failure::Refused(need(), Errno::ACCESS));
        }
        Ok(())
    }

    /// Whether a socket at `[::]` would also get IPv4, which the policy does not allow.
    fn needs_v6_only(&self, protocol: Protocol, at: SocketAddr) -> bool {
        at.ip() == Ipv6Addr::UNSPECIFIED
            && !self.network().may_listen(protocol, (Ipv4Addr::UNSPECIFIED, at.port()).into())
    }
}

/// The agent makes them, since a view has no network of its own.
fn create(call: &Notification) -> Result<Reply> {
    let family = call.int(0);
    let flags = call.int(1) & (SOCK_CLOEXEC | SOCK_NONBLOCK);
    let kind = call.int(1) & !flags;
    match (family, kind, call.int(2)) {
        (AF_UNIX, ..)
        | (AF_NETLINK, SOCK_RAW | SOCK_DGRAM, NETLINK_ROUTE)
        | (AF_INET | AF_INET6, SOCK_STREAM, 0 | IPPROTO_TCP)
        | (AF_INET | AF_INET6, SOCK_DGRAM, 0 | IPPROTO_UDP) => {}
        (AF_INET | AF_INET6, ..) => return fail(Errno::PROTONOSUPPORT),
        _ => return fail(Errno::AFNOSUPPORT),
    }
    let own_flags = SocketFlags::from_bits_retain(flags as u32) | SocketFlags::CLOEXEC;
    let socket = net::socket_with(
        AddressFamily::from_raw(family as u16),
        SocketType::from_raw(kind as u32),
        own_flags,
        None,
    )?;
    // It gets a port with its first datagram, at which an answer may come.
    if call.agent.brief.duties.has_loopback && kind == SOCK_DGRAM {
        call.agent.own_sockets.add(&socket)?;
    }
    Ok(Reply::File(socket, flags & SOCK_CLOEXEC != 0))
}

fn connect(call: &Notification) -> Result<Reply> {
    let socket = call.socket()?;
    let Route(to, _held) = match call.address(call.arguments[1], call.int(2))? {
        Address::None => Route(vec![0; size_of::<sockaddr>()], None),
        Address::Inet(to)
            if socket.protocol == Some(Protocol::Tcp)
                && let Some(ticket) =
                    call.network().ticket(meant(to), &call.agent.brief.vault, call.thread) =>
        {
            return divert::connect(call, &socket.file, ticket);
        }
        to => call.route(&socket, to)?,
    };
    Ok(Reply::Value(raw::connect(&socket.file, &to)?))
}

fn bind(call: &Notification) -> Result<Reply> {
    let socket = call.socket()?;
    let (protocol, at) = match (socket.protocol, call.address(call.arguments[1], call.int(2))?) {
        (Some(protocol), Address::Inet(at)) => (protocol, at),
        (None, Address::Netlink(at)) if socket.is_netlink => {
            return Ok(Reply::Value(raw::bind(&socket.file, &at)?));
        }
        (None, at) if !socket.is_netlink => {
            return unix::bind(call, &socket.file, at).map(|()| DONE);
        }
        _ => return fail(Errno::AFNOSUPPORT),
    };
    let _binding = locked(&call.agent.binding);
    // A port that the kernel picks is what a connection gets anyway, and `listen` is judged too.
    let sends_datagrams = call.agent.brief.duties.resolves || call.network().has_udp();
    let is_judged = at.port() != 0 || protocol == Protocol::Udp && !sends_datagrams;
    if is_judged && !call.keeps_to_loopback(&socket.file, protocol, at)? {
        call.judge_local(protocol, at)?;
        if call.needs_v6_only(protocol, at) {
            sockopt::set_ipv6_v6only(&socket.file, true)?;
        }
    }
    Ok(Reply::Value(raw::bind(&socket.file, &address::bytes(at))?))
}

/// The filter hands over no other option.
fn set_v6_only(call: &Notification) -> Result<Reply> {
    let is_set = call.read(call.arguments[3], 4)? != [0; 4];
    let socket = call.socket()?;
    let _binding = locked(&call.agent.binding);
    done(sockopt::set_ipv6_v6only(&socket.file, is_set))
}

fn listen(call: &Notification) -> Result<Reply> {
    let Socket { file, protocol, .. } = call.socket()?;
    let _binding = locked(&call.agent.binding);
    let Some(protocol) = protocol else { return done(net::listen(&file, call.int(1))) };
    if call.keeps_to_loopback(&file, protocol, SocketAddr::try_from(net::getsockname(&file)?)?)? {
        return done(net::listen(&file, call.int(1)));
    }
    let judge = || {
        let mut at = SocketAddr::try_from(net::getsockname(&file)?)?;
        let any_port = SocketAddr::new(at.ip(), 0);
        // A port that was asked for has been judged, and noted, by `bind`.
        let journal = &call.agent.brief.journal;
        if call.network().may_listen(protocol, any_port)
            && !journal.has_used(&Need::Listen(endpoint(protocol, exactly(at), at.port())))
        {
            at = any_port;
        }
        call.judge_local(protocol, at)?;
        if at.ip() == Ipv6Addr::UNSPECIFIED && !sockopt::ipv6_v6only(&file)? {
            call.judge_local(protocol, (Ipv4Addr::UNSPECIFIED, at.port()).into())
        } else {
            Ok(())
        }
    };
    judge()?;
    net::listen(&file, call.int(1))?;
    // A socket that has lost a connection's port meanwhile has been given another.
    done(judge().inspect_err(|_| _ = net::shutdown(&file, net::Shutdown::Both)))
}

fn accept(call: &Notification, flags: i32) -> Result<Reply> {
    let socket = call.socket()?;
    loop {
        let (connection, from) = raw::accept(&socket.file, flags)?;
        match Address::parse(&from) {
            Ok(Address::Inet(peer)) if !call.network().may_accept(peer.ip()) => {
                call.note(Failure::Refused(Need::Accept(peer.ip().to_canonical()), Errno::ACCESS));
            }
            _ => {
                call.put_address(1, &from)?;
                return Ok(Reply::File(connection, flags & SOCK_CLOEXEC != 0));
            }
        }
    }
}
