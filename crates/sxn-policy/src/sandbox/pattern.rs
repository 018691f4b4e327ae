//! Paths with wildcards. A *name* is an absolute path in normal form, and that of the root is
//! empty.

use std::fmt;

use sxn_api::text::{escape, unescape};

const PATH_BYTES: usize = 4095;
/// From the directory of the first wildcard on. Each token is one bit of a state.
const TAIL_TOKENS: usize = 126;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Anchor {
    Root,
    Home,
    /// The caller's working directory.
    Here,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Token {
    Byte(u8),
    /// `?`
    One,
    /// `*`
    Star,
    /// `**`, which crosses slashes.
    Any,
    /// `**` between two slashes, which together may also be one.
    Directories,
}

impl Token {
    fn byte(&self) -> Option<u8> {
        if let Self::Byte(byte) = self { Some(*byte) } else { None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pattern {
    pub anchor: Anchor,
    /// The directories before the first wildcard, each after a slash. It may hold `..`.
    pub root: Vec<u8>,
    tail: Vec<Token>,
    /// Whether it also stands for all beneath what it matches.
    pub beneath: bool,
}

/// How a pattern relates to a name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Reach {
    pub matches: bool,
    /// The name is a directory on the way to the pattern's root.
    pub is_above: bool,
    /// The places in the pattern at which a match could go on beneath the name.
    pub open: u128,
}

fn tokens(name: &str, star: Token) -> Vec<Token> {
    let mut tokens = Vec::new();
    let mut rest = name;
    while !rest.is_empty() {
        let stars = rest.len() - rest.trim_start_matches('*').len();
        let plain = rest.find(['*', '?']).unwrap_or(rest.len());
        match (stars, plain) {
            (0, 0) => tokens.push(Token::One),
            (0, _) => tokens.extend(unescape(&rest[..plain]).into_iter().map(Token::Byte)),
            (1, _) => tokens.push(star),
            _ => tokens.push(Token::Any),
        }
        rest = &rest[stars.max(plain).max(1)..];
    }
    tokens
}

impl Pattern {
    /// A name, and all beneath it.
    pub fn tree(name: impl Into<Vec<u8>>) -> Self {
        Self { anchor: Anchor::Root, root: name.into(), tail: Vec::new(), beneath: true }
    }

    /// As the table has it: `*` stays within a name, and only a final `/.` leaves out what is
    /// beneath.
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.contains(['[', '{']) {
            return Err("the only wildcards are *, ** and ?; \\x5b and \\x7b are [ and {".into());
        }
        Self::read(text, Token::Star, !text.ends_with("/."))
    }

    /// As Ostia has it: `*` crosses slashes, and a directory stands only for itself.
    pub(super) fn parse_ostia(text: &str) -> Result<Self, String> {
        Self::read(text, Token::Any, false)
    }

    fn read(text: &str, star: Token, beneath: bool) -> Result<Self, String> {
        let (anchor, rest) = match text.split('/').next().unwrap_or_default() {
            "" if !text.is_empty() => (Anchor::Root, text),
            "~" => (Anchor::Home, &text[1..]),
            "." | ".." | "**" => (Anchor::Here, text),
            _ => {
                return Err("a path starts with /, with ~/ for your home or with ./ for the \
                            current directory"
                    .into());
            }
        };
        if text.len() > 4 * PATH_BYTES {
            return Err(format!("a path has at most {PATH_BYTES} bytes"));
        }
        let mut pattern = Self { anchor, root: Vec::new(), tail: Vec::new(), beneath };
        for name in rest.split('/').filter(|name| !matches!(*name, "" | ".")) {
            let bytes = unescape(name);
            if bytes.contains(&0) || bytes.contains(&b'/') {
                return Err("a name may hold neither a zero byte nor a slash".into());
            } else if pattern.tail.is_empty() && !name.contains(['*', '?']) {
                pattern.root.extend([b"/", &bytes[..]].concat());
            } else if name == ".." {
                return Err("`..` cannot follow a wildcard".into());
            } else {
                pattern.tail.push(Token::Byte(b'/'));
                let is_directories = name == "**" && star == Token::Star;
                pattern.tail.extend(if is_directories {
                    vec![Token::Directories]
                } else {
                    tokens(name, star)
                });
            }
        }
        while let [.., Token::Byte(b'/'), Token::Any | Token::Directories] = pattern.tail[..] {
            pattern.tail.truncate(pattern.tail.len() - 2);
            pattern.beneath = true;
        }
        pattern.beneath |= pattern.tail.last() == Some(&Token::Any);
        if pattern.root.len() > PATH_BYTES || pattern.tail.len() > TAIL_TOKENS {
            return Err(format!(
                "a path has at most {PATH_BYTES} bytes, and {TAIL_TOKENS} from its first wildcard on"
            ));
        }
        Ok(pattern)
    }

    pub fn has_wildcards(&self) -> bool {
        !self.tail.is_empty()
    }

    /// Whether its wildcards start with `**`.
    pub fn is_at_any_depth(&self) -> bool {
        self.tail.get(1) == Some(&Token::Directories)
    }

    /// The longest run of bytes that every match has after the root.
    pub fn literal(&self) -> Vec<u8> {
        let runs = self.tail.split(|token| token.byte().is_none());
        let longest = runs.max_by_key(|run| run.len()).unwrap_or_default();
        longest.iter().filter_map(Token::byte).collect()
    }

    /// The first bytes after the root, within one part, that a name needs to get any further.
    pub fn first_literal(&self) -> Vec<u8> {
        let is_plain = |token: &Token| token.byte().is_some_and(|byte| byte != b'/');
        let start = self.tail.iter().skip_while(|token| !is_plain(token));
        start.take_while(|token| is_plain(token)).filter_map(Token::byte).collect()
    }

    /// The same wildcards, beneath another name.
    pub fn at(&self, name: Vec<u8>) -> Self {
        Self { anchor: Anchor::Root, root: name, ..self.clone() }
    }

    /// The tail as runs of plain bytes, with each wildcard by itself.
    fn runs(&self) -> impl Iterator<Item = &[Token]> {
        self.tail.chunk_by(|one, next| one.byte().is_some() && next.byte().is_some())
    }

    /// The same with each run of plain bytes after the root changed by `spell`. If that makes it too
    /// long, its end becomes `**`.
    pub fn respelled(mut self, spell: impl Fn(&[u8]) -> Vec<u8>) -> Self {
        let mut tail = Vec::new();
        for run in self.runs() {
            match run.iter().map(Token::byte).collect::<Option<Vec<_>>>() {
                Some(bytes) => tail.extend(spell(&bytes).into_iter().map(Token::Byte)),
                None => tail.extend(run),
            }
        }
        if tail.len() > TAIL_TOKENS {
            tail.truncate(TAIL_TOKENS - 1);
            tail.push(Token::Any);
        }
        self.tail = tail;
        self
    }

    /// Adds the places that are reached without a byte.
    fn close(&self, mut places: u128) -> u128 {
        for (at, token) in self.tail.iter().enumerate() {
            if places >> at & 1 != 0
                && matches!(token, Token::Star | Token::Any | Token::Directories)
            {
                places |= 2 << at;
            }
            // The slash before `**` may stand for the one after it.
            if places >> at & 1 != 0 && self.tail.get(at + 1) == Some(&Token::Directories) {
                places |= 4 << at;
            }
        }
        places
    }

    fn step(&self, places: u128, byte: u8) -> u128 {
        let live = self.tail.iter().enumerate().filter(|(at, _)| places >> at & 1 != 0);
        self.close(live.fold(0, |next, (at, token)| match token {
            Token::Byte(wanted) if *wanted == byte => next | 2 << at,
            Token::One if byte != b'/' => next | 2 << at,
            Token::Star if byte != b'/' => next | 1 << at,
            Token::Any | Token::Directories => next | 1 << at,
            _ => next,
        }))
    }

    /// For a pattern whose root is a name.
    pub fn reach(&self, name: &[u8]) -> Reach {
        let rest = name.strip_prefix(&self.root[..]).filter(|rest| matches!(rest, [] | [b'/', ..]));
        let Some(rest) = rest else {
            let is_above = self.root.get(name.len()) == Some(&b'/') && self.root.starts_with(name);
            return Reach { is_above, ..Reach::default() };
        };
        let whole = Reach { matches: true, ..Reach::default() };
        let end = 1 << self.tail.len();
        let mut places = self.close(1);
        for byte in rest {
            if *byte == b'/' && self.beneath && places & end != 0 {
                return whole;
            } else if places == 0 {
                break;
            }
            places = self.step(places, *byte);
        }
        match places & end != 0 {
            true if self.beneath => whole,
            matches => Reach { matches, is_above: false, open: self.step(places, b'/') },
        }
    }

    pub fn matches(&self, name: &[u8]) -> bool {
        self.reach(name).matches
    }
}

/// Bytes as text in which nothing is a wildcard, or is trimmed.
fn literal(bytes: &[u8]) -> String {
    let text = escape(bytes);
    let spell = |(at, character): (usize, char)| {
        let is_last = at + character.len_utf8() == text.len();
        if "*?[{".contains(character) || is_last && character.is_whitespace() {
            character.to_string().bytes().map(|byte| format!("\\x{byte:02x}")).collect()
        } else {
            character.to_string()
        }
    };
    text.char_indices().map(spell).collect()
}

/// What [`Pattern::parse`] reads.
impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let start = match self.anchor {
            Anchor::Root if self.root.is_empty() && self.tail.is_empty() && self.beneath => "/",
            Anchor::Root => "",
            Anchor::Home => "~",
            Anchor::Here => ".",
        };
        write!(f, "{start}{}", literal(&self.root))?;
        let mut before = Vec::new();
        for run in self.runs() {
            match run[0] {
                Token::Byte(_) => {
                    before = run.iter().filter_map(Token::byte).collect();
                    f.write_str(&literal(&before))?;
                }
                Token::One => f.write_str("?")?,
                Token::Star => f.write_str("*")?,
                Token::Any if before.ends_with(b"/") => f.write_str("***")?,
                Token::Any | Token::Directories => f.write_str("**")?,
            }
        }
        f.write_str(if self.beneath { "" } else { "/." })
    }
}
