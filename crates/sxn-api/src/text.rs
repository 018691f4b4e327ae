//! Turns hostile bytes into text that is safe anywhere, and back.

use std::fmt::Write;

/// Starts a path whose beginning was too long to keep.
pub const ELLIPSIS: &str = "…";

/// Characters that move a cursor, reorder a line or hide.
fn is_unsafe(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{ad}' | '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}')
        || matches!(character, '\u{2060}'..='\u{206f}' | '\u{feff}')
}

fn escape_where(bytes: &[u8], also: impl Fn(char) -> bool) -> String {
    let is_plain = |byte: &u8| (b' '..=b'~').contains(byte) && !also(char::from(*byte));
    if bytes.iter().all(is_plain)
        && let Ok(text) = str::from_utf8(bytes)
    {
        return text.to_owned();
    }
    let mut text = String::with_capacity(bytes.len());
    let hex = |text: &mut String, bytes: &[u8]| {
        bytes.iter().for_each(|byte| _ = write!(text, "\\x{byte:02x}"));
    };
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            if is_unsafe(character) || also(character) {
                hex(&mut text, character.encode_utf8(&mut [0; 4]).as_bytes());
            } else {
                text.push(character);
            }
        }
        hex(&mut text, chunk.invalid());
    }
    text
}

/// Writes as `\xNN` whatever is not UTF-8, is not printable, or is a backslash.
pub fn escape(bytes: &[u8]) -> String {
    escape_where(bytes, |character| character == '\\')
}

/// [`escape`] for a path or another of the system's strings.
pub fn shown(path: impl AsRef<std::ffi::OsStr>) -> String {
    escape(path.as_ref().as_encoded_bytes())
}

/// Like [`escape`], but keeps backslashes: for text that is only shown, or is escaped already.
pub fn printable(bytes: impl AsRef<[u8]>) -> String {
    escape_where(bytes.as_ref(), |_| false)
}

/// The reverse of [`escape`]. Any other backslash stands for itself.
pub fn unescape(text: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut rest = text.as_bytes();
    let digit = |byte: &u8| char::from(*byte).to_digit(16);
    while let [first, tail @ ..] = rest {
        if let [b'\\', b'x', high, low, after @ ..] = rest
            && let Some((high, low)) = digit(high).zip(digit(low))
        {
            bytes.push((high << 4 | low) as u8);
            rest = after;
        } else {
            bytes.push(*first);
            rest = tail;
        }
    }
    bytes
}
