//! What `.env` and INI files share: comments, the end of a value, and data that looks like a name.

use crate::text::{
    fill_line, first_line, is_base64, is_blank, keep_blanks, lines, span, split_eol,
};

pub const MAX_NAME: usize = 128;
pub const QUOTES: &[u8] = b"\"'`";

/// Whether `line` is blank, or a comment that starts with one of `marks`.
pub fn is_remark(line: &[u8], marks: &[u8]) -> bool {
    span(split_eol(line).0, is_blank).1.first().is_none_or(|first| marks.contains(first))
}

/// Scrubs a line for which [`is_remark`] holds.
pub fn scrub_remark(out: &mut Vec<u8>, line: &[u8]) {
    let rest = keep_blanks(out, line);
    let (mark, comment) = rest.split_at(split_eol(rest).0.len().min(1));
    out.extend(mark);
    fill_line(out, comment);
}

/// Turns a whole setting into a comment, which hides its name and leaves the file valid.
pub fn comment_out(out: &mut Vec<u8>, setting: &[u8]) {
    out.push(b'#');
    fill_line(out, &setting[1..]);
}

/// If `text` starts with what may be padded base64 rather than `NAME=`, the length of that.
pub fn encoded_length(text: &[u8]) -> Option<usize> {
    let (word, rest) = span(text, |byte| is_base64(byte) || matches!(byte, b'-' | b'_'));
    let (padding, rest) = span(rest, |byte| byte == b'=');
    let ends = split_eol(first_line(rest)).0.first().is_none_or(|&byte| is_blank(byte));
    let encoded = ends && !padding.is_empty() && (padding.len() > 1 || !is_surely_name(word));
    encoded.then_some(word.len() + padding.len())
}

fn is_surely_name(word: &[u8]) -> bool {
    let one_case =
        !word.iter().any(u8::is_ascii_lowercase) || !word.iter().any(u8::is_ascii_uppercase);
    let camel_case = word.split(u8::is_ascii_uppercase).skip(1).all(|tail| tail.len() >= 2)
        && word.iter().all(u8::is_ascii_alphabetic);
    // Before a single `=`, the last digit has two spare bits, which are zero. Lines wrap at even
    // widths.
    let decodes =
        word.len() % 2 == 1 && word.last().is_some_and(|last| b"AEIMQUYcgkosw048".contains(last));
    let plain = !word.iter().any(|byte| b"+/".contains(byte));
    plain && ((one_case && word.contains(&b'_')) || ((one_case || camel_case) && !decodes))
}

/// The length of the quoted string that `text` starts with, quotes included.
pub fn quoted_length(text: &[u8]) -> Option<usize> {
    let quote = *text.first()?;
    let mut at = 1;
    while *text.get(at)? != quote {
        at += if text[at] == b'\\' { 2 } else { 1 };
    }
    Some(at + 1)
}

/// The length of the value that `text` starts with, to the end of its last line.
///
/// Dialects differ on quotes and on a final backslash. This takes the longer reading, so that no
/// line of a value passes for a setting.
pub fn value_length(text: &[u8]) -> Option<usize> {
    let mut at = 0;
    if text.first().is_some_and(|first| QUOTES.contains(first)) {
        // As in a shell, quoted and bare pieces may follow one another.
        while let Some(byte) = text.get(at).filter(|byte| !b" \t\n#".contains(byte)) {
            at += match byte {
                _ if QUOTES.contains(byte) => quoted_length(&text[at..])?,
                b'\\' if text.get(at + 1).is_some_and(|next| QUOTES.contains(next)) => 2,
                _ => 1,
            };
        }
    }
    for line in lines(&text[at..]) {
        at += line.len();
        if !split_eol(line).0.ends_with(b"\\") {
            break;
        }
    }
    Some(at)
}
