//! INI files: sections and keys stay, values and comments go.

use crate::FILLER;
use crate::setting::{
    MAX_NAME, comment_out, encoded_length, is_remark, scrub_remark, value_length,
};
use crate::text::{fill_line, first_line, is_blank, keep_blanks, lines, span, split_eol};

const COMMENT: &[u8] = b"#;";

pub fn starts_with_section(text: &[u8]) -> bool {
    let first = lines(text).find(|line| !is_remark(line, COMMENT));
    first.is_some_and(|line| split_section(line).is_some())
}

pub fn scrub(mut text: &[u8], out: &mut Vec<u8>) -> Option<()> {
    while !text.is_empty() {
        let (line, rest) = text.split_at(first_line(text).len());
        text = if is_remark(line, COMMENT) {
            scrub_remark(out, line);
            rest
        } else if let Some((section, remark)) = split_section(line) {
            scrub_section(out, section);
            scrub_remark(out, remark);
            rest
        } else {
            scrub_setting(text, out)?
        };
    }
    Some(())
}

/// A name with an address in it may hold a login, as git's `[url "https://me:token@host"]` does.
fn scrub_section(out: &mut Vec<u8>, section: &[u8]) {
    for word in section.split_inclusive(|&byte| is_blank(byte)) {
        let is_address = word.contains(&b'@') || word.windows(3).any(|three| three == b"://");
        let is_kept = |byte| !is_address || is_blank(byte) || b"[]\"".contains(&byte);
        out.extend(word.iter().map(|&byte| if is_kept(byte) { byte } else { FILLER }));
    }
}

/// Splits a section's line after the `]`.
fn split_section(line: &[u8]) -> Option<(&[u8], &[u8])> {
    let inside = span(line, is_blank).1.strip_prefix(b"[")?;
    let (name, rest) = span(inside, |byte| !byte.is_ascii_control() && !b"[]{},".contains(&byte));
    let remark = rest.strip_prefix(b"]")?;
    let named = name.first().is_some_and(|&first| first != b'"') && name.len() <= MAX_NAME;
    (named && is_remark(remark, COMMENT)).then(|| line.split_at(line.len() - remark.len()))
}

/// Scrubs the setting that `text` starts with, and returns what follows it.
fn scrub_setting<'a>(text: &'a [u8], out: &mut Vec<u8>) -> Option<&'a [u8]> {
    let setting = keep_blanks(out, text);
    let encoded = encoded_length(setting);
    let value = span(&setting[encoded.or_else(|| key_length(setting))?..], is_blank).1;
    let rest = skip_continuation(&value[value_length(value)?..], text.len() - setting.len());
    if encoded.is_some() {
        comment_out(out, &setting[..setting.len() - rest.len()]);
    } else {
        let key = &setting[..setting.len() - value.len()];
        let mut value = &value[..value.len() - rest.len()];
        out.extend(key);
        // A value that began on the next line moves up, and a colon needs its blank.
        if key.ends_with(b":") && !split_eol(value).0.is_empty() {
            out.push(b' ');
            value = &value[1..];
        }
        fill_line(out, value);
    }
    Some(rest)
}

/// The length of the key that `text` starts with, delimiter included.
fn key_length(text: &[u8]) -> Option<usize> {
    let (key, rest) = span(text, |byte| {
        byte.is_ascii_alphanumeric() || !byte.is_ascii() || b"_.-[] \t".contains(&byte)
    });
    // A colon with no blank after it is more likely `user:password`.
    let delimited = matches!(
        rest,
        [b'=', ..] | [b':'] | [b':', b' ' | b'\t' | b'\n', ..] | [b':', b'\r', b'\n', ..]
    );
    (delimited && (1..=MAX_NAME).contains(&key.len())).then_some(key.len() + 1)
}

/// Lines indented deeper than a key belong to its value, even after blank lines and comments.
fn skip_continuation(text: &[u8], indent: usize) -> &[u8] {
    let mut at = 0;
    let mut end = 0;
    for line in lines(text) {
        at += line.len();
        if is_remark(line, COMMENT) {
            continue;
        }
        if span(line, is_blank).0.len() <= indent {
            break;
        }
        end = at;
    }
    &text[end..]
}
