//! What a sandbox may connect to or listen at.

use std::fmt;
use std::net::IpAddr;

use ipnet::IpNet;
use sxn_api::text::{escape, unescape};

use super::Pattern;
use super::web::{self, Web};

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
    /// Set if the connection has to be HTTP, to that host.
    pub web: Option<Web>,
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

    /// Whether it is known by a name that has to be looked up.
    pub fn is_named(&self) -> bool {
        matches!(self, Self::Name(name) if name != "localhost")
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

/// Reads `host:port`.
fn host_and_ports(text: &str, usual_port: Option<&str>) -> Result<(Host, (u16, u16)), String> {
    if text.contains('@') {
        return Err("a rule takes no user name or password".into());
    }
    let (host, port) = match text.rsplit_once(':').filter(|(_, port)| !port.contains(']')) {
        Some(parts) => parts,
        None => (text, usual_port.ok_or("end it with a port, or with :* for any")?),
    };
    if host.contains(':') && !host.starts_with('[') {
        return Err("an IPv6 address goes in brackets, as in tcp://[2001:db8::]/32:443".into());
    }
    Ok((Host::parse(host)?, ports(port)?))
}

impl Inet {
    pub fn new(protocol: Protocol, host: Host, ports: (u16, u16)) -> Self {
        Self { protocol, host, ports, web: None }
    }

    /// Reads what follows `tcp://` or `udp://`.
    fn parse(protocol: Protocol, rest: &str) -> Result<Self, String> {
        let rest = rest.trim_end_matches('/');
        let is_path = |end: &str| !end.starts_with(|first: char| first.is_ascii_digit());
        if rest.split_once('/').is_some_and(|(_, end)| is_path(end)) {
            return Err("only http:// and https:// take a path".into());
        }
        let (host, ports) = host_and_ports(rest, None)?;
        Ok(Self::new(protocol, host, ports))
    }

    /// Reads an `http://` or `https://` address, which methods may precede.
    pub fn parse_web(text: &str) -> Result<Self, String> {
        let (start, rest) = text.split_once(':').unwrap_or_default();
        let (methods, scheme) = start.rsplit_once([' ', '\t']).unwrap_or(("", start));
        let (is_tls, usual_port) = match scheme.to_ascii_lowercase().as_str() {
            "http" => (false, "80"),
            "https" => (true, "443"),
            _ => return Err("start it with http:// or https://".into()),
        };
        let rest = rest.strip_prefix("//").unwrap_or(rest);
        let mut web = Web { is_tls, methods: web::methods(methods)?, path: None };
        // In 192.0.2.0/24 the slash starts no path.
        let (host, ports) = match host_and_ports(rest, Some(usual_port)) {
            Ok(whole) => whole,
            Err(_) => {
                let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
                web.path = web::path(path)?;
                host_and_ports(authority, Some(usual_port))?
            }
        };
        Ok(Self { protocol: Protocol::Tcp, host, ports, web: Some(web) })
    }

    pub fn has_port(&self, port: u16) -> bool {
        (self.ports.0..=self.ports.1).contains(&port)
    }

    /// Whether it names methods or a path.
    pub fn is_limited(&self) -> bool {
        self.web.as_ref().is_some_and(Web::is_limited)
    }
}

impl From<Inet> for Endpoint {
    /// A whole host that is given by its address has no name to check.
    fn from(mut inet: Inet) -> Self {
        if !inet.is_limited() && !inet.host.is_named() {
            inet.web = None;
        }
        Self::Inet(inet)
    }
}

impl Endpoint {
    pub fn parse(url: &str) -> Result<Self, String> {
        let (start, rest) = url.split_once(':').unwrap_or_default();
        let rest = rest.strip_prefix("//").unwrap_or(rest);
        match start.to_ascii_lowercase().as_str() {
            "unix" => Self::unix(rest, Pattern::parse),
            "tcp" => Inet::parse(Protocol::Tcp, rest).map(Self::Inet),
            "udp" => Inet::parse(Protocol::Udp, rest).map(Self::Inet),
            start if start.ends_with("http") || start.ends_with("https") => {
                Inet::parse_web(url).map(Self::from)
            }
            _ => Err("start it with tcp://, udp://, unix://, http:// or https://".into()),
        }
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
            Self::Inet(inet) if inet.host.is_named() => {
                Err("a sandbox listens at an address of this machine, not at a name".into())
            }
            Self::Inet(inet) if inet.is_limited() => {
                Err("methods and paths are only for `connect`".into())
            }
            _ => Ok(self),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Inet { protocol, host, ports, web } = match self {
            Self::Unix(pattern) => return write!(f, "unix://{pattern}"),
            Self::Abstract(name) => return write!(f, "unix://@{}", escape(name)),
            Self::Inet(inet) => inet,
        };
        match web {
            Some(web) if web.methods.is_empty() => write!(f, "{}://", web.scheme())?,
            Some(web) => {
                let methods: Vec<_> = web.methods.iter().map(String::as_str).collect();
                write!(f, "{} {}://", methods.join(","), web.scheme())?;
            }
            None if *protocol == Protocol::Tcp => f.write_str("tcp://")?,
            None => f.write_str("udp://")?,
        }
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
            ANY_PORT => f.write_str(":*")?,
            (first, last) if first == last => write!(f, ":{first}")?,
            (first, last) => write!(f, ":{first}-{last}")?,
        }
        match web.as_ref().and_then(|web| web.path.as_ref()) {
            // The last slash tells a path such as /8 from the length of a prefix.
            Some(path) => write!(f, "{path}/"),
            None => Ok(()),
        }
    }
}
