//! JSON and JSON lines: keys, punctuation, white space and `null` stay.

use crate::text::{fill, span};

const MAX_DEPTH: usize = 512;
/// A longer run of ones would not fit in 64 bits.
const MAX_DIGITS: usize = 20;

pub fn scrub(text: &[u8], out: &mut Vec<u8>) -> Option<()> {
    let mut parser = Parser { rest: text, out, spare: 0 };
    parser.white_space();
    loop {
        parser.document()?;
        if parser.rest.iter().copied().all(is_white) {
            break;
        }
        parser.white_space().contains(&b'\n').then_some(())?;
    }
    parser.out.resize(parser.out.len() + parser.spare, b' ');
    parser.white_space();
    Some(())
}

struct Parser<'a> {
    rest: &'a [u8],
    out: &'a mut Vec<u8>,
    /// Bytes left over where `false` became `true`. Padding in place would give the value away.
    spare: usize,
}

impl<'a> Parser<'a> {
    fn document(&mut self) -> Option<()> {
        let mut closers = Vec::new();
        loop {
            if closers.last() == Some(&b'}') {
                self.key()?;
            }
            self.white_space();
            if let Some(closer) = self.open() {
                (closers.len() < MAX_DEPTH).then_some(())?;
                self.white_space();
                if !self.keep(closer) {
                    closers.push(closer);
                    continue;
                }
            } else {
                self.scalar()?;
            }
            loop {
                let Some(&closer) = closers.last() else { return Some(()) };
                self.white_space();
                if self.keep(b',') {
                    break;
                }
                self.keep(closer).then_some(())?;
                closers.pop();
            }
        }
    }

    /// Opens an object or an array, and returns the byte that closes it.
    fn open(&mut self) -> Option<u8> {
        [(b'{', b'}'), (b'[', b']')]
            .into_iter()
            .find_map(|(opener, closer)| self.keep(opener).then_some(closer))
    }

    fn key(&mut self) -> Option<()> {
        self.white_space();
        self.copy(string_length(self.rest)?);
        self.white_space();
        self.keep(b':').then_some(())
    }

    fn scalar(&mut self) -> Option<()> {
        let (length, shadow): (usize, &[u8]) = match self.rest {
            [b'n', b'u', b'l', b'l', ..] => (4, b"null"),
            [b't', b'r', b'u', b'e', ..] => (4, b"true"),
            [b'f', b'a', b'l', b's', b'e', ..] => (5, b"true"),
            [b'"', ..] => return self.string(),
            _ => return self.number(),
        };
        self.out.extend(shadow);
        self.spare += length - shadow.len();
        self.rest = &self.rest[length..];
        Some(())
    }

    fn string(&mut self) -> Option<()> {
        let length = string_length(self.rest)?;
        self.out.push(b'"');
        fill(self.out, length - 2);
        self.out.push(b'"');
        self.rest = &self.rest[length..];
        Some(())
    }

    fn number(&mut self) -> Option<()> {
        let rest = skip_number(self.rest)?;
        let start = self.out.len();
        let length = self.rest.len() - rest.len();
        self.out.resize(start + length, b'1');
        if length > MAX_DIGITS {
            self.out[start + 1] = b'.';
        }
        self.rest = rest;
        Some(())
    }

    fn white_space(&mut self) -> &'a [u8] {
        self.copy(span(self.rest, is_white).0.len())
    }

    /// Copies `byte` if it comes next.
    fn keep(&mut self, byte: u8) -> bool {
        let found = self.rest.first() == Some(&byte);
        self.copy(found.into());
        found
    }

    fn copy(&mut self, length: usize) -> &'a [u8] {
        let (kept, rest) = self.rest.split_at(length);
        self.out.extend(kept);
        self.rest = rest;
        kept
    }
}

fn is_white(byte: u8) -> bool {
    matches!(byte, b' ' | b'\t' | b'\r' | b'\n')
}

/// The length of the string that `text` starts with, quotes included.
fn string_length(text: &[u8]) -> Option<usize> {
    let mut rest = text.strip_prefix(b"\"")?;
    loop {
        rest = match rest {
            [b'"', rest @ ..] => return Some(text.len() - rest.len()),
            [b'\\', b'u', rest @ ..] if rest.get(..4)?.iter().all(u8::is_ascii_hexdigit) => {
                &rest[4..]
            }
            [b'\\', escape, rest @ ..] if b"\"\\/bfnrt".contains(escape) => rest,
            [] | [b'\\' | ..b' ', ..] => return None,
            [_, rest @ ..] => rest,
        };
    }
}

fn skip_number(text: &[u8]) -> Option<&[u8]> {
    let unsigned = text.strip_prefix(b"-").unwrap_or(text);
    let mut rest = unsigned.strip_prefix(b"0").or_else(|| skip_digits(unsigned))?;
    if let [b'.', fraction @ ..] = rest {
        rest = skip_digits(fraction)?;
    }
    match rest {
        [b'e' | b'E', b'+' | b'-', exponent @ ..] | [b'e' | b'E', exponent @ ..] => {
            skip_digits(exponent)
        }
        _ => Some(rest),
    }
}

fn skip_digits(text: &[u8]) -> Option<&[u8]> {
    let (digits, rest) = span(text, |byte| byte.is_ascii_digit());
    (!digits.is_empty()).then_some(rest)
}
