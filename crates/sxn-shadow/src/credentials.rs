//! A tool's settings, such as `.npmrc`: the tool needs them all, except for the credentials.

use std::ops::Range;

use memchr::memmem;

use crate::FILLER;
use crate::values::{Encoding, Form, Value, trimmed_lines};

/// A key that has one of these in its name holds a credential.
const WORDS: [&str; 9] = [
    "token",
    "password",
    "passwd",
    "secret",
    "_auth",
    "authident",
    "api_key",
    "apikey",
    "extraheader",
];
/// The ends of the paths of such files.
const SETTINGS: [&str; 15] = [
    "npmrc",
    ".yarnrc",
    ".yarnrc.yml",
    "/pip.conf",
    ".pypirc",
    "/uv.toml",
    "netrc",
    "gitconfig",
    "git/config",
    "git-credentials",
    "git/credentials",
    "/credentials.toml",
    "cargo/credentials",
    "cargo/config",
    "cargo/config.toml",
];
/// A user name that comes without a password and is so long is a token.
const TOKEN_BYTES: usize = 20;

pub(crate) fn is_settings(name: &[u8]) -> bool {
    SETTINGS.iter().any(|end| name.ends_with(end.as_bytes()))
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

fn length_of(bytes: &[u8], goes_on: impl Fn(u8) -> bool) -> usize {
    bytes.iter().take_while(|byte| goes_on(**byte)).count()
}

/// The passwords in the URLs of a line.
fn in_addresses(line: &[u8]) -> Vec<Value> {
    let mut found = Vec::new();
    for at in memmem::find_iter(line, b"://") {
        let scheme = line[..at].iter().rev().take_while(|byte| byte.is_ascii_alphabetic()).count();
        let start = at + 3;
        let rest = &line[start..];
        let rest = &rest[..length_of(rest, |byte| !b" \t\"',".contains(&byte))];
        let authority = &rest[..length_of(rest, |byte| byte != b'/')];
        let Some(end) = memchr::memrchr(b'@', authority) else { continue };
        let user = length_of(&authority[..end], |byte| byte != b':');
        let password = authority[..end].get(user + 1..).unwrap_or_default();
        let range = match password {
            b"" | b"x-oauth-basic" if user >= TOKEN_BYTES => 0..user,
            b"" => continue,
            _ => user + 1..end,
        };
        found.push(Value {
            range: start + range.start..start + range.end,
            encoding: Encoding::Percent,
            place: Some(text(&[&line[at - scheme..start], &rest[end + 1..]].concat())),
        });
    }
    found
}

/// Where the value is, if the key that goes on at `at` has one.
fn value_after(line: &[u8], mut at: usize) -> Option<Range<usize>> {
    at += length_of(&line[at..], |byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    let is_quoted = line.get(at) == Some(&b'"');
    at += usize::from(is_quoted);
    at += length_of(&line[at..], |byte| byte.is_ascii_whitespace());
    match line[at..] {
        [b'=', ..] | [b':', b' ' | b'"', ..] => at += 1,
        // Yarn's first format has no delimiter.
        [b'"', ..] if is_quoted => {}
        _ => return None,
    }
    at += length_of(&line[at..], |byte| byte.is_ascii_whitespace());
    let rest = &line[at..];
    let range = match rest.first()? {
        quote @ (b'"' | b'\'') => {
            let start = at + length_of(rest, |byte| byte == *quote);
            start..start + length_of(&line[start..], |byte| byte != *quote)
        }
        _ => {
            let comments = [b" #", b" ;"].iter().filter_map(|mark| memmem::find(rest, *mark));
            at..at + rest[..comments.min().unwrap_or(rest.len())].trim_ascii_end().len()
        }
    };
    let is_variable = matches!(line[range.clone()], [b'$', b'{', .., b'}']);
    (!range.is_empty() && !is_variable).then_some(range)
}

/// The values of the keys of a line that hold credentials.
fn in_settings(line: &[u8], section: Option<&String>) -> Vec<Value> {
    let lower = line.to_ascii_lowercase();
    // npm puts the registry before the key.
    let registry = memmem::find(line, b":_").filter(|_| line.starts_with(b"//"));
    let place = registry.map(|end| text(&line[..end])).or(section.cloned());
    let mut found = Vec::new();
    for word in WORDS {
        for at in memmem::find_iter(&lower, word) {
            let Some(mut range) = value_after(line, at) else { continue };
            if word == "extraheader" {
                range.start += memchr::memrchr(b' ', &line[range.clone()]).map_or(0, |at| at + 1);
            }
            let is_npms = lower[..at].ends_with(b":_") || lower[..at] == *b"_";
            let is_base64 = word == "password" && is_npms;
            let encoding = if is_base64 { Encoding::Base64 } else { Encoding::Plain };
            found.push(Value { range, encoding, place: place.clone() });
        }
    }
    // npm takes a client's private key in one line.
    if let Some(at) = memmem::find(line, b"PRIVATE KEY-----") {
        let end = line.len() - usize::from(line.ends_with(b"\""));
        found.push(Value { range: at..end, encoding: Encoding::Plain, place: None });
    }
    found
}

/// The words of a `.netrc` go on over its lines.
#[derive(Default)]
struct Netrc<'a> {
    keyword: &'a [u8],
    machine: Option<String>,
}

impl<'a> Netrc<'a> {
    fn passwords(&mut self, line: &'a [u8]) -> Vec<Value> {
        let mut found = Vec::new();
        let mut at = 0;
        while at < line.len() {
            let is_quoted = line[at] == b'"';
            let start = at + usize::from(is_quoted);
            let ends = |byte: u8| if is_quoted { byte == b'"' } else { byte.is_ascii_whitespace() };
            let range = start..start + length_of(&line[start..], |byte| !ends(byte));
            at = (range.end + 1).min(line.len());
            at += length_of(&line[at..], |byte| byte.is_ascii_whitespace());
            let word = &line[range.clone()];
            match std::mem::take(&mut self.keyword) {
                b"machine" => self.machine = Some(format!("//{}", text(word))),
                b"password" | b"account" => {
                    let place = self.machine.clone();
                    found.push(Value { range, encoding: Encoding::Plain, place });
                }
                b"login" => {}
                _ if word == b"default" => self.machine = None,
                _ => self.keyword = word,
            }
        }
        found
    }
}

/// The name in a section's line, or in git's `[http "URL"]` the address.
fn section_of(line: &[u8]) -> Option<String> {
    let inside = line.strip_prefix(b"[")?;
    let inside = &inside[..memchr::memrchr(b']', inside)?];
    let quoted = inside.split(|byte| *byte == b'"').nth(1);
    Some(text(quoted.filter(|quoted| quoted.contains(&b':')).unwrap_or(inside)))
}

/// The settings at path `name`, without their credentials and comments.
///
/// ```
/// let form = sxn_shadow::credentials(b"/.npmrc", b"fund=false\n//host/:_authToken=abc\n");
/// assert_eq!(form.text, b"fund=false\n//host/:_authToken=xxx\n");
/// assert_eq!(form.values[0].place.as_deref(), Some("//host/"));
/// ```
pub fn credentials(name: &[u8], content: &[u8]) -> Form {
    let mut form = Form { text: content.to_vec(), values: Vec::new() };
    // No key can be recognised in UTF-16.
    if content.contains(&0) {
        form.text.fill(FILLER);
        return form;
    }
    let mut netrc = name.ends_with(b"netrc").then(Netrc::default);
    let mut section = None;
    for (start, line) in trimmed_lines(content) {
        let awaits_value = netrc.as_ref().is_some_and(|netrc| !netrc.keyword.is_empty());
        if b"#;".contains(&line[0]) && !awaits_value {
            form.text[start + 1..start + line.len()].fill(FILLER);
            continue;
        }
        section = section_of(line).or(section);
        let mut found = match &mut netrc {
            Some(netrc) => netrc.passwords(line),
            None => [in_addresses(line), in_settings(line, section.as_ref())].concat(),
        };
        found.sort_by_key(|value| value.range.start);
        for mut value in found {
            value.range = start + value.range.start..start + value.range.end;
            form.text[value.range.clone()].fill(FILLER);
            let is_apart =
                form.values.last().is_none_or(|last| last.range.end <= value.range.start);
            if is_apart && !value.range.is_empty() {
                form.values.push(value);
            }
        }
    }
    form
}
