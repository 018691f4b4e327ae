//! Sockets.

use aya_ebpf::helpers::generated::bpf_skc_to_unix_sock;
use sxn_common::layout::Field;

use super::fs::{Dentry, File, Mount, Name, Place};
use super::memory::{has, number, offset, probe, read};
use super::task::Credentials;

pub mod family {
    pub const UNIX: u16 = 1;
    pub const INET: u16 = 2;
    pub const INET6: u16 = 10;
    pub const NETLINK: u16 = 16;
    pub const CRYPTO: u16 = 38;
}

pub const STREAM: u16 = 1;
pub const DATAGRAM: u16 = 2;
pub const LISTENING: u8 = 10;

structure! {
    Socket {
        inner: SocketInner => Sock,
        kind: SocketType as u16,
        file: SocketFile => File,
    }
}

structure! {
    Sock {
        family: SockFamily as u16,
        /// Of its peer, in network order.
        port: SockPort as u16,
        address: SockAddress as u32,
        owner: SockOwner as u32,
        state: SockState as u8,
        /// What `listen` was given. A TCP connection that was accepted has its listener's.
        backlog: SockBacklog as u32,
        /// Who has made the other end of a Unix connection.
        peer_credentials: SockPeerCred => Credentials,
    }
}

impl Sock<true> {
    /// Where a Unix socket is bound, unless its name is abstract.
    #[inline(always)]
    pub fn place(self) -> Option<Place> {
        if self.is_null() || !has(Field::SocketDentry) {
            return None;
        }
        // SAFETY: the socket is typed; the helper gives null for another family.
        let unix = unsafe { bpf_skc_to_unix_sock(self.0 as _) } as u64;
        if unix == 0 {
            return None;
        }
        let dentry = Dentry(number(read::<u64, true>(unix, Field::SocketDentry)));
        let mount = Mount(number(read::<u64, true>(unix, Field::SocketMount)));
        (!dentry.is_null()).then_some(Place { dentry, mount })
    }
}

structure! {
    /// A `msghdr`, whose name the kernel has copied.
    Message {
        name: MessageName as u64,
        name_length: MessageNameLength as u32,
    }
}

impl Sock {
    #[inline(always)]
    pub fn address6(self) -> [u64; 2] {
        let at = self.0 + offset(Field::SockAddress6);
        [probe(at), probe(at + 8)]
    }

    /// This and the next two are for a Unix socket.
    #[inline(always)]
    pub fn peer(self) -> Self {
        Self(read::<_, false>(self.0, Field::SocketPeer))
    }

    #[inline(always)]
    pub fn bound_place(self) -> Place {
        let [dentry, mount] = [Field::SocketDentry, Field::SocketMount];
        Place {
            dentry: Dentry(read::<_, false>(self.0, dentry)),
            mount: Mount(read::<_, false>(self.0, mount)),
        }
    }

    /// Without the zero byte at its start. Empty if it has none.
    #[inline(always)]
    pub fn abstract_name(self) -> Name {
        // The family, and that byte.
        const SKIPPED: u32 = 3;
        let name = read::<u64, false>(self.0, Field::SocketName);
        let length = read::<u32, false>(name, Field::SocketNameLength).saturating_sub(SKIPPED);
        Name { address: name + offset(Field::SocketNameText) + u64::from(SKIPPED), length }
    }
}
