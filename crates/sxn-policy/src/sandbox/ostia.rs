//! Reads the policy language of the paper "Ostia", from its Appendix A.

use std::net::{IpAddr, Ipv4Addr};
use std::ops::Range;

use ipnet::IpNet;

use super::endpoint::ports;
use super::{Endpoint, Host, Inet, Pattern, Protocol, Rights, Sandbox};
use crate::diagnostic::Diagnostic;
use crate::model::Account;
use crate::reader::{Result, shorten};
use crate::source::{FILE_BYTES, LIST_ENTRIES, too_large};

const DIRECTIVES: &str = "starting_uid, starting_gid, starting_dir, path-allow and net-allow";

#[derive(Clone)]
struct Word<'a> {
    text: &'a str,
    span: Range<usize>,
}

impl Word<'_> {
    /// Copies of the paper lose their hyphens and underscores.
    fn key(&self) -> String {
        self.text.replace(['-', '_'], "").to_ascii_lowercase()
    }

    fn error(&self, message: impl Into<String>) -> Diagnostic {
        Diagnostic::at(self.span.clone(), message)
    }

    fn read<T>(&self, read: impl Fn(&str) -> std::result::Result<T, String>) -> Result<T> {
        read(self.text).map_err(|message| self.error(message))
    }
}

/// A directive may go on over several lines, so only the words count.
fn words(text: &str) -> impl Iterator<Item = Word<'_>> {
    let lines = text.trim_start_matches('\u{feff}').lines();
    let words =
        lines.flat_map(|line| line.split_whitespace().take_while(|word| !word.starts_with('#')));
    words.map(|word| {
        let start = word.as_ptr().addr() - text.as_ptr().addr();
        Word { text: word, span: start..start + word.len() }
    })
}

/// TOML starts with a table's name, or with a key and `=`.
pub fn is_meant(text: &str) -> bool {
    let start: Vec<_> = words(text).take(2).collect();
    !start.is_empty() && !start.iter().any(|word| word.text.contains(['[', '=']))
}

struct Reader<'a> {
    words: std::iter::Peekable<std::vec::IntoIter<Word<'a>>>,
    last: Word<'a>,
}

impl<'a> Reader<'a> {
    fn next(&mut self, what: &str) -> Result<Word<'a>> {
        let missing = || self.last.error(format!("{what} must follow this"));
        self.last = self.words.next().ok_or_else(missing)?;
        Ok(self.last.clone())
    }

    /// The next word's key, joined to the one after it if it is only the first half of a keyword.
    fn keyword(&mut self, what: &str, halves: &[&str]) -> Result<String> {
        let key = self.next(what)?.key();
        Ok(if halves.contains(&key.as_str()) { key + &self.next(what)?.key() } else { key })
    }

    fn account(&mut self) -> Result<Option<Account>> {
        let word = self.next("an id")?;
        match word.text.parse() {
            Ok(id) if id != u32::MAX => Ok(Some(Account::Id(id))),
            _ if word.text.starts_with(char::is_alphabetic) => {
                Ok(Some(Account::Name(word.text.into())))
            }
            _ => Err(word.error("this is not a user or group id")),
        }
    }

    fn paths(&mut self, sandbox: &mut Sandbox) -> Result<()> {
        let is_path = |word: &Word| word.text.starts_with(['/', '~', '.']);
        let mut rights = Rights::NONE;
        while rights.is_empty() || !self.words.peek().is_some_and(is_path) {
            let word = self.next(if rights.is_empty() { "a right" } else { "a path" })?;
            for right in word.key().split(',').filter(|right| !right.is_empty()) {
                rights = rights
                    | match right {
                        "read" => Rights::READ,
                        "write" => Rights::WRITE,
                        "unlink" => Rights::UNLINK,
                        "exec" => Rights::READ | Rights::EXEC,
                        _ => {
                            let help = "path-allow takes any of read, write, unlink and exec, and then absolute paths";
                            return Err(word.error("this is not a right").help(help));
                        }
                    };
            }
        }
        while let Some(word) = self.words.next_if(is_path) {
            sandbox.grant(word.read(Pattern::parse_ostia)?, rights);
        }
        Ok(())
    }

    fn endpoint(&mut self) -> Result<Endpoint> {
        let protocol = match self.keyword("a protocol", &[])?.as_str() {
            "tcp" => Protocol::Tcp,
            "udp" => Protocol::Udp,
            "unixdomain" => {
                return self
                    .next("a path")?
                    .read(|text| Endpoint::unix(text, Pattern::parse_ostia));
            }
            _ => return Err(self.last.error("the protocols are tcp, udp and unix-domain")),
        };
        let host = match self.keyword("an address", &["myhost"])?.as_str() {
            "myhostaddr" => Host::Own,
            _ => self.last.read(host)?,
        };
        Ok(Endpoint::Inet(Inet::new(protocol, host, self.next("a port")?.read(ports)?)))
    }

    fn network(&mut self, sandbox: &mut Sandbox) -> Result<()> {
        match self.keyword("a direction", &[])?.as_str() {
            "outgoing" => sandbox.connect.insert(self.endpoint()?),
            "incoming" => {
                let endpoint = self.endpoint()?.for_listening();
                sandbox.listen.insert(endpoint.map_err(|message| self.last.error(message))?)
            }
            _ => return Err(self.last.error("the directions are outgoing and incoming")),
        };
        Ok(())
    }
}

/// A mask is a length or a dotted quad, and the bits outside it do not count.
fn host(text: &str) -> std::result::Result<Host, String> {
    let Some((address, mask)) = text.split_once('/') else { return Host::parse(text) };
    let network = || {
        let address: IpAddr =
            if address == "0" { Ipv4Addr::UNSPECIFIED.into() } else { address.parse().ok()? };
        match mask.parse() {
            Ok(length) => IpNet::new(address, length).ok(),
            Err(_) => IpNet::with_netmask(address, mask.parse().ok()?).ok(),
        }
    };
    let network = network().ok_or("write it as 192.0.2.0/24 or 192.0.2.0/255.255.255.0")?;
    Ok(Host::network(network.trunc()))
}

pub fn parse(text: &str) -> Result<Sandbox> {
    if text.len() > FILE_BYTES {
        return Err(too_large());
    }
    let words = words(text).collect::<Vec<_>>().into_iter().peekable();
    let mut reader = Reader { words, last: Word { text: "", span: 0..0 } };
    let mut sandbox = Sandbox::default();
    while reader.words.peek().is_some() {
        match reader.keyword("the rest of a directive", &["starting", "path", "net"])?.as_str() {
            "startinguid" => sandbox.user = reader.account()?,
            "startinggid" => sandbox.group = reader.account()?,
            "startingdir" => {
                let word = reader.next("a directory")?;
                let mut dir = word.read(Pattern::parse_ostia)?;
                if dir.beneath || dir.has_wildcards() {
                    return Err(word.error("this path takes no wildcards"));
                }
                dir.beneath = true;
                sandbox.dir = Some(dir);
            }
            "pathallow" => reader.paths(&mut sandbox)?,
            "netallow" => reader.network(&mut sandbox)?,
            _ => {
                let error = format!("unknown directive `{}`", shorten(reader.last.text));
                return Err(reader.last.error(error).help(format!("Ostia has {DIRECTIVES}")));
            }
        }
        if sandbox.grants.len().max(sandbox.connect.len() + sandbox.listen.len()) > LIST_ENTRIES {
            let message = format!("the limit is {LIST_ENTRIES} paths and as many addresses");
            return Err(reader.last.error(message));
        }
    }
    Ok(sandbox)
}
