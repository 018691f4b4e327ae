//! Socket addresses as the kernel spells them. What it is given is always spelled anew.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};

use rustix::io::Errno;

use crate::agent::call::field;

const UNIX_BYTES: usize = size_of::<libc::sockaddr_un>();

#[derive(Debug, PartialEq)]
pub enum Address {
    /// AF_UNSPEC, which undoes a connection.
    None,
    Inet(SocketAddr),
    Path(Vec<u8>),
    /// Without its leading zero byte.
    Abstract(Vec<u8>),
    /// Asks the kernel to pick an abstract name.
    Unnamed,
    /// A whole `sockaddr_nl`.
    Netlink([u8; 12]),
}

impl Address {
    pub fn parse(bytes: &[u8]) -> Result<Self, Errno> {
        let port = u16::from_be_bytes(field(bytes, 2));
        Ok(match (i32::from(u16::from_ne_bytes(field(bytes, 0))), bytes.len()) {
            (libc::AF_UNSPEC, 2..) => Self::None,
            (libc::AF_INET, 16..) => Self::Inet((field::<4>(bytes, 4), port).into()),
            // The flow label is dropped: it can stand for options, and another destination.
            (libc::AF_INET6, 24..) => {
                let scope = u32::from_ne_bytes(field(bytes, 24));
                Self::Inet(SocketAddrV6::new(field::<16>(bytes, 8).into(), port, 0, scope).into())
            }
            (libc::AF_UNIX, 2..=UNIX_BYTES) => match &bytes[2..] {
                [] => Self::Unnamed,
                [0, name @ ..] => Self::Abstract(name.to_vec()),
                path => Self::Path(path.iter().copied().take_while(|byte| *byte != 0).collect()),
            },
            (libc::AF_NETLINK, 12..) => Self::Netlink(field(bytes, 0)),
            (libc::AF_UNSPEC | libc::AF_INET | libc::AF_INET6 | libc::AF_UNIX, _) => {
                return Err(Errno::INVAL);
            }
            _ => return Err(Errno::AFNOSUPPORT),
        })
    }
}

pub fn bytes(address: SocketAddr) -> Vec<u8> {
    let start =
        |family: i32| [(family as u16).to_ne_bytes(), address.port().to_be_bytes()].concat();
    match address {
        SocketAddr::V4(four) => [&start(libc::AF_INET)[..], &four.ip().octets(), &[0; 8]].concat(),
        SocketAddr::V6(six) => {
            [&start(libc::AF_INET6)[..], &[0; 4], &six.ip().octets(), &six.scope_id().to_ne_bytes()]
                .concat()
        }
    }
}

/// An abstract name starts with a zero byte.
pub fn unix(name: &[u8]) -> Vec<u8> {
    [&(libc::AF_UNIX as u16).to_ne_bytes(), name].concat()
}

/// `address` in the family of `model`.
pub fn like(model: IpAddr, address: Ipv4Addr) -> IpAddr {
    if model.is_ipv4() { address.into() } else { address.to_ipv6_mapped().into() }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn what_is_judged_is_what_the_kernel_gets(
            family in 0..12_u8,
            rest in prop::collection::vec(any::<u8>(), 0..126),
        ) {
            let given = [&[family, 0], &rest[..]].concat();
            match Address::parse(&given) {
                Ok(Address::Inet(address)) => {
                    prop_assert_eq!(&bytes(address)[..4], &given[..4]);
                    prop_assert_eq!(Address::parse(&bytes(address)), Ok(Address::Inet(address)));
                }
                Ok(Address::Abstract(name)) => {
                    prop_assert_eq!(unix(&[&[0], &name[..]].concat()), given)
                }
                Ok(Address::Path(path)) => {
                    prop_assert!(given.starts_with(&unix(&path)) && !path.contains(&0))
                }
                _ => {}
            }
        }
    }
}
