//! The verdicts on addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::{PoisonError, RwLock};

use ipnet::IpNet;
use sxn_policy::sandbox::{Endpoint, Host, Inet, Protocol};
use sxn_proxy::{Ticket, Vault};

/// Pairs of an address and a name that are remembered.
const ANSWERS: usize = 65_536;
/// The start of the addresses that are made up. RFC 2544 keeps 198.18.0.0/15 off the internet.
const MADE_UP: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);

#[derive(Debug, Default)]
pub struct Network {
    pub connect: Vec<Endpoint>,
    pub listen: Vec<Endpoint>,
    pub accept: Vec<IpNet>,
    /// Those of this machine's interfaces.
    own: Vec<IpAddr>,
    /// The names for which the sandbox was given each address.
    answers: RwLock<Names>,
    /// Those from /etc/hosts, which no query would bring back.
    listed: Names,
    /// The rules that the user has added during the run.
    granted: RwLock<Vec<Inet>>,
    /// The names whose addresses the agent has made up, in the order of those.
    made_up: RwLock<Vec<String>>,
}

type Names = BTreeMap<IpAddr, BTreeSet<String>>;

fn inet(rules: &[Endpoint]) -> impl Iterator<Item = &Inet> {
    rules.iter().filter_map(|rule| if let Endpoint::Inet(inet) = rule { Some(inet) } else { None })
}

fn at_port(rules: &[Endpoint], protocol: Protocol, port: u16) -> impl Iterator<Item = &Inet> {
    inet(rules).filter(move |rule| rule.protocol == protocol && rule.has_port(port))
}

/// Whether a connection under this rule needs no look at what it carries.
fn is_direct(rule: &Inet) -> bool {
    rule.protocol == Protocol::Udp || rule.web.is_none() && !rule.host.is_named()
}

pub fn has_abstract(rules: &[Endpoint], name: &[u8]) -> bool {
    rules.iter().any(|rule| match rule {
        Endpoint::Abstract(own) => {
            own.strip_suffix(b"*").map_or(own == name, |start| name.starts_with(start))
        }
        _ => false,
    })
}

impl Network {
    pub fn new(
        connect: Vec<Endpoint>,
        listen: Vec<Endpoint>,
        accept: Vec<IpNet>,
    ) -> nix::Result<Self> {
        let mut network = Self { connect, listen, accept, ..Self::default() };
        if inet(&network.connect).chain(inet(&network.listen)).any(|rule| rule.host == Host::Own) {
            for address in nix::ifaddrs::getifaddrs()?.filter_map(|interface| interface.address) {
                network.own.extend(address.as_sockaddr_in().map(|four| IpAddr::from(four.ip())));
                network.own.extend(address.as_sockaddr_in6().map(|six| IpAddr::from(six.ip())));
            }
        }
        if network.has_names() || inet(&network.connect).any(|rule| rule.host == Host::Any) {
            network.read_hosts();
            network.listed = network.answers.get_mut().map(|all| all.clone()).unwrap_or_default();
        }
        Ok(network)
    }

    /// A program that finds a name in /etc/hosts asks nobody.
    fn read_hosts(&self) {
        let text = std::fs::read("/etc/hosts").unwrap_or_default();
        for line in String::from_utf8_lossy(&text).to_ascii_lowercase().lines() {
            let mut words = line.split('#').next().unwrap_or_default().split_whitespace();
            if let Some(Ok(address)) = words.next().map(str::parse) {
                words
                    .filter(|name| self.may_resolve(name))
                    .for_each(|name| self.give(address, name));
            }
        }
    }

    pub fn has_names(&self) -> bool {
        inet(&self.connect).any(|rule| rule.host.is_named())
    }

    /// Whether some connection may have to go through the proxy.
    pub fn needs_proxy(&self) -> bool {
        !inet(&self.connect).all(is_direct)
    }

    /// Whether `name` is allowed for HTTP alone.
    pub fn is_only_for_web(&self, name: &str) -> bool {
        let mut rules = inet(&self.connect).filter(|rule| rule.host.is_called(name)).peekable();
        rules.peek().is_some() && rules.all(|rule| rule.web.is_some())
    }

    pub fn grant(&self, rule: Inet) {
        self.granted.write().unwrap_or_else(PoisonError::into_inner).push(rule);
    }

    fn connect_rules(&self, protocol: Protocol, port: u16) -> Vec<Inet> {
        let granted = self.granted.read().unwrap_or_else(PoisonError::into_inner);
        let granted =
            granted.iter().filter(|rule| rule.protocol == protocol && rule.has_port(port));
        at_port(&self.connect, protocol, port).chain(granted).cloned().collect()
    }

    /// An address for a name that is looked up only when a connection is made, if ever.
    pub fn make_up(&self, name: &str) -> Option<IpAddr> {
        let mut names = self.made_up.write().unwrap_or_else(PoisonError::into_inner);
        let number = names.iter().position(|known| known == name).unwrap_or(names.len());
        match number {
            ANSWERS => return None,
            _ if number == names.len() => names.push(name.into()),
            _ => {}
        }
        Some(Ipv4Addr::from_bits(MADE_UP.to_bits() + number as u32).into())
    }

    fn is_made_up(&self, address: IpAddr) -> bool {
        let IpAddr::V4(address) = address else { return false };
        let count = self.made_up.read().unwrap_or_else(PoisonError::into_inner).len();
        (address.to_bits().wrapping_sub(MADE_UP.to_bits()) as usize) < count
    }

    pub fn has_abstract(&self) -> bool {
        self.connect.iter().chain(&self.listen).any(|rule| matches!(rule, Endpoint::Abstract(_)))
    }

    pub fn may_resolve(&self, name: &str) -> bool {
        inet(&self.connect).any(|rule| rule.host == Host::Any || rule.host.is_called(name))
    }

    /// Notes that `name` stands for `address`.
    pub fn give(&self, address: IpAddr, name: &str) {
        let mut answers = self.answers.write().unwrap_or_else(PoisonError::into_inner);
        let count = |names: &Names| names.values().map(BTreeSet::len).sum::<usize>();
        if count(&answers) >= ANSWERS + count(&self.listed) {
            answers.clone_from(&self.listed);
        }
        answers.entry(address.to_canonical()).or_default().insert(name.into());
    }

    pub fn names_of(&self, address: IpAddr) -> BTreeSet<String> {
        let answers = self.answers.read().unwrap_or_else(PoisonError::into_inner);
        answers.get(&address).cloned().unwrap_or_default()
    }

    fn covers(&self, host: &Host, address: IpAddr) -> bool {
        match host {
            Host::Any => true,
            Host::Own => {
                address.is_loopback() || address.is_unspecified() || self.own.contains(&address)
            }
            Host::Network(network) => network.contains(&address),
            Host::Name(name) if name == "localhost" => {
                address == IpAddr::from([127, 0, 0, 1])
                    || address.is_ipv6() && address.is_loopback()
            }
            Host::Name(_) => self.names_of(address).iter().any(|name| host.is_called(name)),
        }
    }

    /// Whether it may go straight there.
    pub fn may_connect(&self, protocol: Protocol, to: SocketAddr) -> bool {
        let rules = self.connect_rules(protocol, to.port());
        rules.iter().any(|rule| is_direct(rule) && self.covers(&rule.host, to.ip().to_canonical()))
    }

    /// For a TCP connection that may be made, but only through the proxy.
    pub fn ticket(&self, to: SocketAddr, vault: &Vault, thread: i32) -> Option<Ticket> {
        let address = to.ip().to_canonical();
        let covers = |rule: &Inet| rule.has_port(to.port()) && self.covers(&rule.host, address);
        let mut rules = self.connect_rules(Protocol::Tcp, to.port());
        rules.retain(|rule| rule.host.is_named() || covers(rule));
        let is_made_up = self.is_made_up(address);
        let needs_no_look =
            rules.iter().any(is_direct) && !is_made_up && !vault.scopes().any(covers);
        if needs_no_look || !rules.iter().any(covers) {
            return None;
        }
        Some(Ticket { to, is_made_up, names: self.names_of(address), rules, thread })
    }

    /// A rule for every address of a family holds for each one too.
    pub fn may_listen(&self, protocol: Protocol, at: SocketAddr) -> bool {
        let address = at.ip().to_canonical();
        let every = if address.is_ipv4() { IpAddr::from([0; 4]) } else { IpAddr::from([0_u8; 16]) };
        at_port(&self.listen, protocol, at.port()).any(|rule| {
            self.covers(&rule.host, address) || rule.host == Host::Network(every.into())
        })
    }

    pub fn may_accept(&self, from: IpAddr) -> bool {
        self.accept.iter().any(|network| network.contains(&from.to_canonical()))
    }

    pub fn has_udp(&self) -> bool {
        inet(&self.connect).any(|rule| rule.protocol == Protocol::Udp)
    }
}
