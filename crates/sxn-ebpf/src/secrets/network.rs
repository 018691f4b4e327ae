//! Judges what a tainted process sends.

use sxn_common::limits::SECRET_ROWS;
use sxn_common::secrets::rows::{List, Network, mapped};
use sxn_common::secrets::{Mark, Object, Operation, Rule};

use super::marks::{socket_identity, socket_key};
use super::outflow;
use super::scratch::Scratch;
use crate::kernel::memory::probe;
use crate::kernel::net::{DATAGRAM, Message, STREAM, Sock, Socket, family};
use crate::kernel::program::repeat;
use crate::kernel::text::Bytes;

global! {
    /// Makes what waits in a Unix socket the thing at hand.
    pub fn take_up_socket(scratch: &mut Scratch; sock: u64, owner: u32) -> u32 {
        let thing = &mut scratch.thing;
        let sock = Sock(sock);
        thing.identity = socket_identity(sock);
        thing.key = socket_key(sock);
        thing.inner = sock.0;
        thing.place = sock.bound_place();
        thing.object = Object::Socket as u32;
        thing.owner = owner;
        scratch.path = Bytes::NOTHING;
        if thing.place.dentry.is_null() && sock.abstract_name().length != 0 {
            scratch.text.clear();
            let span = scratch.text.at_name(sock.abstract_name());
            scratch.path = scratch.text.bytes(span);
        }
        0
    }
}

global! {
    /// Finds where a message goes, as the kernel will. `message` may be null.
    fn address(scratch: &mut Scratch; socket: u64, message: u64) -> u32 {
        let socket = Socket::<false>(socket);
        let message = Message::<false>(message);
        let leak = &mut scratch.leak;
        let sock = socket.inner();
        let kind = socket.kind();
        let name = message.name();
        leak.family = sock.family().into();
        leak.socket_type = kind;
        // A connected stream goes to its peer, whatever the message says.
        let is_named =
            name != 0 && message.name_length() != 0 && (kind != STREAM || sock.port() == 0);
        let (port, address) = match (sock.family(), is_named.then(|| probe::<u16>(name))) {
            (family::INET, None) => (sock.port(), mapped(sock.address())),
            (family::INET6, None) => (sock.port(), sock.address6()),
            (family::INET | family::INET6, Some(family::INET)) => {
                (probe(name + 2), mapped(probe(name + 4)))
            }
            (family::INET6, Some(family::INET6)) => {
                (probe(name + 2), [probe(name + 8), probe(name + 16)])
            }
            _ => return 0,
        };
        leak.port = u16::from_be(port);
        leak.address = address;
        leak.has_address = 1;
        // Any other kind can bring a header of its own.
        u32::from(kind == STREAM || kind == DATAGRAM)
    }
}

global! {
    fn trusting(scratch: &mut Scratch;) -> u64 {
        scratch.bits = 0;
        let again = &mut *scratch;
        repeat(SECRET_ROWS as u32, move |index| {
            let Some(network) = again.row::<Network>(List::TrustedHosts as u32, index) else {
                return false;
            };
            if network.holds(&again.leak.address) && again.is_in_force(network.policy as u32) {
                again.bits |= network.bits;
            }
            true
        });
        scratch.bits
    }
}

global! {
    /// Gives the policies to label `scratch.thing` with, and adds any finding, as
    /// [`outflow::examine`] does.
    pub fn examine_socket(scratch: &mut Scratch; socket: u64, message: u64) -> u64 {
        let socket = Socket::<false>(socket);
        let sock = socket.inner();
        match sock.family() {
            // A datagram's receiver is known only in a later hook.
            family::UNIX if socket.kind() == DATAGRAM || sock.peer().is_null() => 0,
            family::UNIX => {
                take_up_socket(scratch, sock.peer().0, sock.peer_credentials().effective_uid());
                outflow::examine(scratch)
            }
            family::NETLINK | family::CRYPTO => 0,
            _ => {
                let trusted =
                    if address(scratch, socket.0, message) != 0 { trusting(scratch) } else { 0 };
                scratch.take_up_other(Object::Socket, socket.file().inode().number());
                if scratch.mark.policies & !trusted != 0 {
                    scratch.add_finding(
                        Rule::Leak,
                        Operation::Send,
                        scratch.mark.policies & !trusted,
                    );
                }
                0
            }
        }
    }
}

/// The process, whose taint is `mark`, is about to send.
#[inline(always)]
pub fn send(scratch: &mut Scratch, mark: &Mark, socket: u64, message: u64) -> u32 {
    scratch.mark = *mark;
    let policies = examine_socket(scratch, socket, message);
    outflow::conclude(scratch, policies)
}
