//! What a sandbox may connect to or listen at.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use sxn_api::text::{escape, unescape};

use super::Pattern;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Protocol {
    Tcp,
    Udp,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Host {
    Any,
    /// Every address of this machine.
    Own,
    Network(IpNet),
    /// In lower case. It may start with `*.`.
    Name(String),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Inet {
    pub protocol: Protocol,
    pub host: Host,
    /// The first and the last.
    pub ports: (u16, u16),
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Endpoint {
    Inet(Inet),
    Unix(Pattern),
    /// Without its leading zero byte. A final `*` stands for any end.
    Abstract(Vec<u8>),
}

const ANY_PORT: (u16, u16) = (0, u16::MAX);

impl Host {
    pub(super) fn network(network: IpNet) -> Self {
        // A mapped address is judged as the IPv4 address that it is.
        let unmapped = network.addr().to_canonical();
        let length =
            if unmapped != network.addr() { network.prefix_len().checked_sub(96) } else { None };
        Self::Network(length.and_then(|bits| IpNet::new(unmapped, bits).ok()).unwrap_or(network))
    }

    pub fn parse(text: &str) -> Result<Self, String> {
        let bare = text.replace(['[', ']'], "");
        if let Ok(network) = bare.parse().or_else(|_| bare.parse::<IpAddr>().map(IpNet::from)) {
            if network != IpNet::trunc(&network) {
                return Err(format!(
                    "this could mean the network {} or the host {}; write one of them",
                    network.trunc(),
                    network.addr()
                ));
            }
            return Ok(Self::network(network));
        }
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let is_label = |label: &str| {
            (1..64).contains(&label.len())
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        let is_name = name.len() <= 253
            && name.strip_prefix("*.").unwrap_or(&name).split('.').all(is_label)
            && name.rsplit('.').next().is_none_or(|last| last.parse::<u64>().is_err());
        match name.as_str() {
            "*" => Ok(Self::Any),
            "self" => Ok(Self::Own),
            _ if is_name => Ok(Self::Name(name)),
            _ => Err("this is not an address, a network or a host name".into()),
        }
    }

    /// `name` is in lower case.
    pub fn is_called(&self, name: &str) -> bool {
        let Self::Name(own) = self else { return false };
        own.strip_prefix('*').map_or(own == name, |end| name.ends_with(end))
    }
}

/// `80`, `8000-8099`, `*`, or a port and the length of its prefix.
pub(super) fn ports(text: &str) -> Result<(u16, u16), String> {
    let read = || match (text.split_once('-'), text.split_once('/')) {
        _ if text == "*" => Some(ANY_PORT),
        (Some((first, last)), _) => Some((first.parse().ok()?, last.parse().ok()?)),
        (_, Some((port, bits))) => {
            let port = port.parse::<u16>().ok()?;
            let bits = bits.parse::<u8>().ok()?;
            let free = (bits <= 16).then(|| (0xffff_u32 >> bits) as u16)?;
            Some((port & !free, port | free))
        }
        _ => text.parse().ok().map(|port| (port, port)),
    };
    read().filter(|(first, last)| first <= last).ok_or_else(|| {
        "a port is a number up to 65535, a range such as 8000-8099, a prefix such as 8192/8, or *"
            .into()
    })
}

impl Endpoint {
    pub fn parse(url: &str) -> Result<Self, String> {
        let (scheme, rest) = url.split_once(':').unwrap_or_default();
        let rest = rest.strip_prefix("//").unwrap_or(rest);
        let (protocol, usual) = match scheme.to_ascii_lowercase().as_str() {
            "unix" => return Self::unix(rest, Pattern::parse),
            "tcp" => (Protocol::Tcp, None),
            "udp" => (Protocol::Udp, None),
            "http" => (Protocol::Tcp, Some("80")),
            "https" => (Protocol::Tcp, Some("443")),
            _ => return Err("start it with tcp://, udp://, unix://, http:// or https://".into()),
        };
        let rest = rest.trim_end_matches('/');
        let has_path =
            |(_, end): (&str, &str)| !end.starts_with(|first: char| first.is_ascii_digit());
        if rest.split_once('/').is_some_and(has_path) {
            return Err("a rule is for a whole host, so leave the path out".into());
        }
        let (host, port) = match rest.rsplit_once(':').filter(|(_, port)| !port.contains(']')) {
            Some(parts) => parts,
            None => (rest, usual.ok_or("end it with a port, or with :* for any")?),
        };
        if host.contains(':') && !host.starts_with('[') {
            return Err("an IPv6 address goes in brackets, as in tcp://[2001:db8::]/32:443".into());
        }
        Ok(Self::Inet(Inet { protocol, host: Host::parse(host)?, ports: ports(port)? }))
    }

    pub(super) fn unix(
        text: &str,
        path: fn(&str) -> Result<Pattern, String>,
    ) -> Result<Self, String> {
        match text.strip_prefix('@') {
            Some(name) => Ok(Self::Abstract(unescape(name))),
            None => path(text).map(Self::Unix),
        }
    }

    /// That of a Unix socket that has one.
    pub fn path(&self) -> Option<&Pattern> {
        if let Self::Unix(pattern) = self { Some(pattern) } else { None }
    }

    /// Refuses what can only be connected to.
    pub fn for_listening(self) -> Result<Self, String> {
        match &self {
            Self::Inet(Inet { host: Host::Name(name), .. }) if name != "localhost" => {
                Err("a sandbox listens at an address of this machine, not at a name".into())
            }
            _ => Ok(self),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Inet { protocol, host, ports } = match self {
            Self::Unix(pattern) => return write!(f, "unix://{pattern}"),
            Self::Abstract(name) => return write!(f, "unix://@{}", escape(name)),
            Self::Inet(inet) => inet,
        };
        f.write_str(if *protocol == Protocol::Tcp { "tcp://" } else { "udp://" })?;
        match host {
            Host::Any => f.write_str("*")?,
            Host::Own => f.write_str("self")?,
            Host::Name(name) => f.write_str(name)?,
            Host::Network(network) => {
                match network.addr() {
                    IpAddr::V4(address) => write!(f, "{address}")?,
                    IpAddr::V6(address) => write!(f, "[{address}]")?,
                }
                if network.prefix_len() != network.max_prefix_len() {
                    write!(f, "/{}", network.prefix_len())?;
                }
            }
        }
        match *ports {
            ANY_PORT => f.write_str(":*"),
            (first, last) if first == last => write!(f, ":{first}"),
            (first, last) => write!(f, ":{first}-{last}"),
        }
    }
}
