//! Connects a caller's socket to the proxy, in the place of the server that it has named.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{getpeername, getsockname};
use sxn_proxy::Ticket;

use super::address;
use crate::agent::call::{Notification, Reply, Result, fail};
use crate::sys::socket as raw;

/// A handshake on the loopback interface is over at once, unless the caller's socket drops it.
const HANDSHAKE_TIMEOUT: Timespec = Timespec { tv_sec: 10, tv_nsec: 0 };

fn errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::HOSTUNREACH)
}

/// The other end of `socket`. Any other connection is a stranger's, and is closed.
fn accept(listener: &TcpListener, socket: &OwnedFd) -> Result<TcpStream> {
    let own = SocketAddr::try_from(getsockname(socket)?)?;
    listener.set_nonblocking(true).map_err(errno)?;
    loop {
        let mut waits = [PollFd::new(listener, PollFlags::IN)];
        if rustix::io::retry_on_intr(|| poll(&mut waits, Some(&HANDSHAKE_TIMEOUT)))? == 0 {
            return fail(Errno::TIMEDOUT);
        }
        if let Ok((stream, peer)) = listener.accept()
            && (peer.ip().to_canonical(), peer.port()) == (own.ip().to_canonical(), own.port())
        {
            return Ok(stream);
        }
    }
}

/// Each connection has a listener of its own, so that the proxy has no port for others to find.
pub fn connect(call: &Notification, socket: &OwnedFd, ticket: Ticket) -> Result<Reply> {
    let proxy = call.agent.brief.proxy.get().ok_or(Errno::NETUNREACH)?;
    // A caller may ask again, to learn whether its connection has been made.
    if let Some(peer) = getpeername(socket).ok().flatten() {
        let peer = address::bytes(SocketAddr::try_from(peer)?);
        return Ok(Reply::Value(raw::connect(socket, &peer)?));
    }
    let asked = ticket.to.ip();
    let opening = proxy.open(ticket).map_err(errno)?;
    let (listening, dialled): (IpAddr, IpAddr) = if asked.to_canonical().is_ipv4() {
        (Ipv4Addr::LOCALHOST.into(), address::like(asked, Ipv4Addr::LOCALHOST))
    } else {
        (Ipv6Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into())
    };
    let listener = TcpListener::bind((listening, 0)).map_err(errno)?;
    let port = listener.local_addr().map_err(errno)?.port();
    let connected = raw::connect(socket, &address::bytes((dialled, port).into()));
    if matches!(connected, Ok(_) | Err(Errno::INPROGRESS)) {
        proxy.serve(opening, accept(&listener, socket)?);
    }
    Ok(Reply::Value(connected?))
}
