//! The tokens of one run, their stand-ins, and where each may be sent.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, anyhow};
use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode, percent_encode};
use ring::rand::{SecureRandom, SystemRandom};
use sxn_policy::sandbox::Inet;
use sxn_shadow::{Encoding, FILLER, Form};

use crate::scrub::{Replacement, Scrubber};
use crate::ticket::Site;

/// Tools tell kinds of token by these, so a stand-in keeps them.
const PREFIXES: [&str; 14] = [
    "github_pat_",
    "ghp_",
    "gho_",
    "ghs_",
    "glpat-",
    "npm_",
    "pypi-",
    "hf_",
    "sk-ant-oat01-",
    "sk-ant-api03-",
    "sk-proj-",
    "sk-",
    "xoxb-",
    "Bearer ",
];
/// So many characters of a stand-in are random, at least.
const RANDOM_BYTES: usize = 12;
/// A shorter value occurs in honest replies, which scrubbing would spoil.
const SHORTEST_SCRUBBED: usize = 6;
/// A shorter value may be a mere setting, so it is scrubbed only once it has been sent.
const SURELY_A_TOKEN: usize = 20;

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');

struct Secret {
    value: Vec<u8>,
    stand_in: String,
    /// Each has its `web` set.
    scopes: Vec<Inet>,
    was_sent: AtomicBool,
    replacements: Vec<Replacement>,
}

#[derive(Default)]
pub struct Vault {
    secrets: Vec<Secret>,
}

/// The server of a connection.
pub struct Origin {
    pub site: Site,
    pub port: u16,
    pub is_tls: bool,
}

impl Origin {
    fn is_in(&self, scope: &Inet) -> bool {
        let has_scheme = scope.web.as_ref().is_some_and(|web| web.is_tls == self.is_tls);
        has_scheme && scope.has_port(self.port) && self.site.is(&scope.host)
    }
}

/// A value as it is sent, from the way in which a file spells it.
pub fn decode(spelled: &[u8], encoding: Encoding) -> Vec<u8> {
    match encoding {
        Encoding::Plain => spelled.to_vec(),
        Encoding::Percent => percent_decode(spelled).collect(),
        Encoding::Base64 => STANDARD.decode(spelled).unwrap_or_else(|_| spelled.to_vec()),
    }
}

fn make_stand_in(value: &[u8]) -> Result<String> {
    const CHARACTERS: &[u8; 32] = b"abcdefghijklmnopqrstuvwxyz234567";
    let prefix = PREFIXES.into_iter().find(|prefix| value.starts_with(prefix.as_bytes()));
    let prefix = prefix.unwrap_or_default();
    let mut random = vec![0; (value.len() - prefix.len()).max(RANDOM_BYTES)];
    SystemRandom::new().fill(&mut random).map_err(|_| anyhow!("there are no random numbers"))?;
    let rest = random.iter().map(|byte| char::from(CHARACTERS[usize::from(byte % 32)]));
    Ok(prefix.chars().chain(rest).collect())
}

/// The characters of a base64 text that depend on `bytes` alone, if those start `shift` bytes
/// into a group of three.
fn base64_core(bytes: &[u8], shift: usize) -> Vec<u8> {
    let text = STANDARD_NO_PAD.encode([&vec![0; shift], bytes].concat());
    text.as_bytes()[(8 * shift).div_ceil(6)..8 * (shift + bytes.len()) / 6].to_vec()
}

/// The ways in which a reply can repeat a value.
fn replacements(value: &[u8], stand_in: &str) -> Vec<Replacement> {
    let value = value.strip_prefix(b"Bearer ").unwrap_or(value);
    if value.len() < SHORTEST_SCRUBBED {
        return Vec::new();
    }
    let mut stand_in = stand_in.trim_start_matches("Bearer ").as_bytes().to_vec();
    stand_in.resize(value.len(), FILLER);
    let mut spellings = vec![value.to_vec()];
    for kept in [NON_ALPHANUMERIC, RESERVED] {
        spellings.push(percent_encode(value, kept).to_string().into_bytes());
    }
    for escaped in [&b"\"\\"[..], b"\"\\/"] {
        let in_json = |byte: &u8| [escaped.contains(byte).then_some(b'\\'), Some(*byte)];
        spellings.push(value.iter().flat_map(in_json).flatten().collect());
    }
    spellings.sort();
    spellings.dedup();
    let spelled = spellings.iter().map(|spelling| Replacement::new(spelling, &stand_in));
    let in_base64 = (0..3)
        .map(|shift| Replacement::new(&base64_core(value, shift), &base64_core(&stand_in, shift)));
    spelled.chain(in_base64).collect()
}

impl Vault {
    /// Lets `value` be sent within `scope`, and gives its stand-in.
    pub fn add(&mut self, value: &[u8], scope: Inet) -> Result<String> {
        if let Some(secret) = self.secrets.iter_mut().find(|secret| secret.value == value) {
            secret.scopes.push(scope);
            return Ok(secret.stand_in.clone());
        }
        let stand_in = make_stand_in(value)?;
        self.secrets.push(Secret {
            value: value.to_vec(),
            stand_in: stand_in.clone(),
            scopes: vec![scope],
            was_sent: AtomicBool::new(false),
            replacements: replacements(value, &stand_in),
        });
        Ok(stand_in)
    }

    pub fn scopes(&self) -> impl Iterator<Item = &Inet> {
        self.secrets.iter().flat_map(|secret| &secret.scopes)
    }

    pub fn stand_in_for(&self, value: &[u8]) -> Option<&str> {
        let secret = self.secrets.iter().find(|secret| secret.value == value)?;
        Some(&secret.stand_in)
    }

    /// The form of a file, with a stand-in for each value that has one.
    pub fn fill_in(&self, form: &Form, content: &[u8]) -> Vec<u8> {
        let mut text = form.text.clone();
        for value in form.values.iter().rev() {
            let real = decode(&content[value.range.clone()], value.encoding);
            let Some(stand_in) = self.stand_in_for(&real) else { continue };
            let spelled = match value.encoding {
                Encoding::Base64 => STANDARD.encode(stand_in),
                Encoding::Percent => stand_in.replace(' ', "%20"),
                Encoding::Plain => stand_in.to_owned(),
            };
            text.splice(value.range.clone(), spelled.into_bytes());
        }
        text
    }

    fn for_origin<'a>(&'a self, origin: &Origin) -> impl Iterator<Item = &'a Secret> {
        self.secrets.iter().filter(|secret| secret.scopes.iter().any(|scope| origin.is_in(scope)))
    }

    pub(crate) fn has_secret_for(&self, origin: &Origin) -> bool {
        self.for_origin(origin).next().is_some()
    }

    /// The value for which `text` stands, if this request may carry it.
    pub(crate) fn redeem(
        &self,
        text: &[u8],
        origin: &Origin,
        method: &str,
        path: &str,
    ) -> Option<&[u8]> {
        let secret = self.secrets.iter().find(|secret| secret.stand_in.as_bytes() == text)?;
        let scopes = secret.scopes.iter().filter(|scope| origin.is_in(scope));
        scopes.filter_map(|scope| scope.web.as_ref()).find(|web| web.allows(method, path))?;
        secret.was_sent.store(true, Ordering::Release);
        Some(&secret.value)
    }

    pub(crate) fn scrubber(&self, origin: &Origin) -> Scrubber {
        let is_token = |secret: &&Secret| {
            secret.value.len() >= SURELY_A_TOKEN || secret.was_sent.load(Ordering::Acquire)
        };
        let tokens = self.for_origin(origin).filter(is_token);
        Scrubber::new(tokens.flat_map(|secret| secret.replacements.clone()).collect())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn origin(host: &str, port: u16, is_tls: bool) -> Origin {
        Origin { site: Site::parse(host).unwrap(), port, is_tls }
    }

    #[test]
    fn a_value_goes_only_within_its_scope() {
        let mut vault = Vault::default();
        let scope = Inet::parse_web("READ https://api.example/repos/me/").unwrap();
        let stand_in = vault.add(b"ghp_0123456789abcdefghij", scope).unwrap();
        assert!(stand_in.starts_with("ghp_") && stand_in.len() == 24);
        let is_sent = |origin: Origin, method, path| {
            vault.redeem(stand_in.as_bytes(), &origin, method, path).is_some()
        };
        assert!(is_sent(origin("API.example", 443, true), "GET", "/repos/me/a"));
        assert!(!is_sent(origin("api.example", 443, true), "PUT", "/repos/me/a"));
        assert!(!is_sent(origin("api.example", 443, true), "GET", "/repos/mean"));
        assert!(!is_sent(origin("api.example", 443, false), "GET", "/repos/me/a"));
        assert!(!is_sent(origin("api.example", 8443, true), "GET", "/repos/me/a"));
        assert!(!is_sent(origin("evil.api.example", 443, true), "GET", "/repos/me/a"));
    }

    proptest! {
        #[test]
        fn an_echo_of_basic_credentials_is_scrubbed(user in "[a-z]{0,6}", value in "[A-Z/+]{20,30}") {
            let mut vault = Vault::default();
            vault.add(value.as_bytes(), Inet::parse_web("https://a.example").unwrap()).unwrap();
            let echo = STANDARD.encode(format!("{user}:{value}"));
            let scrubbed = vault.scrubber(&origin("a.example", 443, true)).whole(echo.as_bytes());
            let decoded = String::from_utf8_lossy(&STANDARD.decode(scrubbed).unwrap()).into_owned();
            prop_assert!(decoded.starts_with(&user) && !decoded.contains(&value[2..8]));
        }
    }
}
