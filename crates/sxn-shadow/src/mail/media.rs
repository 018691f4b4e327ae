//! The values of `Content-Type` and `Content-Disposition`.

use crate::setting::quoted_length;
use crate::text::{fill, keep_listed, listed, span};

#[rustfmt::skip]
const KINDS: &[&str] = &[
    "application", "audio", "font", "image", "message", "multipart", "text", "video", "attachment", "inline",
];
#[rustfmt::skip]
const SUBTYPES: &[&str] = &[
    "alternative", "delivery-status", "digest", "encrypted", "gif", "html", "jpeg", "mixed", "octet-stream", "pdf",
    "plain", "png", "related", "report", "rfc822", "signed", "zip",
];
const CHARSETS: &[&str] = &["iso-8859-1", "us-ascii", "utf-8", "windows-1252"];

#[derive(Default)]
pub struct Media<'a> {
    /// The type, or the disposition.
    kind: &'a [u8],
    subtype: Option<&'a [u8]>,
    pub boundary: Option<&'a [u8]>,
    charset: Option<&'static str>,
    has_name: bool,
    has_filename: bool,
}

impl<'a> Media<'a> {
    pub fn parse(value: &'a [u8]) -> Self {
        let (essence, mut rest) = span(value, |byte| byte != b';');
        let (kind, subtype) = span(essence.trim_ascii(), |byte| byte != b'/');
        let mut media = Self { kind, subtype: subtype.strip_prefix(b"/"), ..Self::default() };
        while let [b';', parameter @ ..] = rest {
            let name;
            (name, rest) = span(parameter, |byte| !matches!(byte, b'=' | b';'));
            let [b'=', after @ ..] = rest else { continue };
            let after = after.trim_ascii_start();
            if after.starts_with(b"\"") {
                let Some(length) = quoted_length(after) else { break };
                media.note(name.trim_ascii(), &after[1..length - 1]);
                rest = span(&after[length..], |byte| byte != b';').1;
            } else {
                let value;
                (value, rest) = span(after, |byte| byte != b';');
                media.note(name.trim_ascii(), value);
            }
        }
        media
    }

    fn note(&mut self, name: &[u8], value: &'a [u8]) {
        let value = value.trim_ascii_end();
        // A `*` marks an encoded or continued parameter.
        let stem = span(name, |byte| byte != b'*').0;
        if value.is_empty() {
            return;
        }
        if name.eq_ignore_ascii_case(b"boundary") {
            self.boundary.get_or_insert(value);
        } else if name.eq_ignore_ascii_case(b"boundary*")
            && let Some(value @ [_, ..]) = value.splitn(3, |&byte| byte == b'\'').nth(2)
        {
            self.boundary.get_or_insert(value);
        } else if name.eq_ignore_ascii_case(b"charset") {
            self.charset = listed(CHARSETS, value);
        }
        self.has_name |= stem.eq_ignore_ascii_case(b"name");
        self.has_filename |= stem.eq_ignore_ascii_case(b"filename");
    }

    /// Whether this is `wanted`: a type, with or without a subtype.
    pub fn is(&self, wanted: &str) -> bool {
        let (kind, subtype) =
            wanted.split_once('/').map_or((wanted, None), |(kind, subtype)| (kind, Some(subtype)));
        self.kind.eq_ignore_ascii_case(kind.as_bytes())
            && self.subtype.is_some_and(|own| {
                subtype.is_none_or(|subtype| own.eq_ignore_ascii_case(subtype.as_bytes()))
            })
    }

    /// A value of at most `room` bytes. The parameter `file`, if there was one, takes up the slack.
    pub fn shadow(&self, file: &str, depth: u8, room: usize) -> Option<Vec<u8>> {
        let names_file = if file == "name" { self.has_name } else { self.has_filename };
        [(" ", "\""), (" ", ""), ("", "")].into_iter().find_map(|(space, quote)| {
            let mut value = Vec::from(space);
            keep_listed(&mut value, KINDS, self.kind);
            if let Some(subtype) = self.subtype {
                value.push(b'/');
                keep_listed(&mut value, SUBTYPES, subtype);
            }
            if let Some(charset) = self.charset {
                value.extend(format!(";{space}charset={charset}").bytes());
            }
            if let Some(original) = self.boundary {
                value.extend(format!(";{space}boundary={quote}").bytes());
                boundary(depth, original.len(), &mut value);
                value.extend(quote.bytes());
            }
            if names_file {
                value.extend(format!(";{space}{file}={quote}").bytes());
                let length = room.saturating_sub(value.len() + quote.len()).max(1);
                fill(&mut value, length);
                value.extend(quote.bytes());
            }
            (value.len() <= room).then_some(value)
        })
    }
}

/// Appends a boundary of `length` bytes, at least one. Its first letter sets it apart from those
/// around it.
pub fn boundary(depth: u8, length: usize, out: &mut Vec<u8>) {
    out.push(b'a' + depth);
    fill(out, length - 1);
}
