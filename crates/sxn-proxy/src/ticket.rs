//! The verdicts on one connection, as pure functions.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use sxn_policy::sandbox::{Host, Inet, Protocol, Web};

/// What the agent knows of a connection.
#[derive(Debug)]
pub struct Ticket {
    /// The address that the program has asked for.
    pub to: SocketAddr,
    /// Whether the agent has made that address up.
    pub is_made_up: bool,
    /// The names for which the program was given it.
    pub names: BTreeSet<String>,
    /// The rules for its port that have a name, or that cover the address.
    pub rules: Vec<Inet>,
    pub thread: i32,
}

/// A server, as a program names it or as the proxy finds it.
#[derive(Clone, Debug, PartialEq)]
pub enum Site {
    /// In lower case.
    Name(String),
    Address(IpAddr),
}

impl Site {
    pub fn parse(text: &str) -> Option<Self> {
        match Host::parse(text).ok()? {
            Host::Name(name) if !name.starts_with('*') => Some(Self::Name(name)),
            Host::Network(network) if !text.contains('/') => Some(Self::Address(network.addr())),
            _ => None,
        }
    }

    /// As a URL has it.
    pub fn in_url(&self) -> String {
        match self {
            Self::Address(IpAddr::V6(address)) => format!("[{address}]"),
            _ => self.bare(),
        }
    }

    /// As a certificate has it.
    pub fn bare(&self) -> String {
        match self {
            Self::Name(name) => name.clone(),
            Self::Address(address) => address.to_string(),
        }
    }

    pub fn is(&self, host: &Host) -> bool {
        match (self, host) {
            (Self::Name(name), _) => host.is_called(name),
            (Self::Address(address), Host::Network(network)) => network.contains(address),
            (Self::Address(_), _) => false,
        }
    }
}

impl Ticket {
    pub fn address(&self) -> Site {
        Site::Address(self.to.ip().to_canonical())
    }

    /// Where the program has asked to go.
    pub fn asked(&self) -> Site {
        match self.names.first() {
            Some(name) if self.is_made_up => Site::Name(name.clone()),
            _ => self.address(),
        }
    }

    /// Whether a `tcp://` rule holds for the address.
    pub fn takes_any_protocol(&self) -> bool {
        let has_name = |rule: &Inet| self.names.iter().any(|name| rule.host.is_called(name));
        let mut rules = self.rules.iter().filter(|rule| rule.web.is_none());
        rules.any(|rule| !rule.host.is_named() || has_name(rule))
    }

    /// Whether the address is allowed whole, whatever is sent there.
    pub fn is_open(&self) -> bool {
        self.rules.iter().any(|rule| rule.web.is_none() && !rule.host.is_named())
    }

    pub fn rules_for<'a>(&'a self, site: &'a Site) -> impl Iterator<Item = &'a Inet> {
        self.rules.iter().filter(|rule| !rule.host.is_named() || site.is(&rule.host))
    }

    /// Where a connection for `site` goes. A name that no rule has gives no reach of its own.
    pub fn target(&self, site: &Site) -> Site {
        let is_called = |rule: &Inet| matches!(site, Site::Name(name) if rule.host.is_called(name));
        if self.rules.iter().any(is_called) { site.clone() } else { self.asked() }
    }

    /// The rule that would allow `site`.
    pub fn need(&self, site: &Site, web: Web) -> Box<Inet> {
        let host = match site {
            Site::Name(name) => Host::Name(name.clone()),
            Site::Address(address) => Host::Network((*address).into()),
        };
        let port = self.to.port();
        Box::new(Inet { protocol: Protocol::Tcp, host, ports: (port, port), web: Some(web) })
    }
}
