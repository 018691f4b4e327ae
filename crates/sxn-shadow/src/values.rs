//! Where a secret file has its values, so that each can get a stand-in.

use std::ops::Range;

use crate::credentials::{credentials, is_settings};
use crate::{BOM, FILLER, shadow};

/// The longest word before a colon that is taken for a key.
const KEY_BYTES: usize = 64;

/// How a file spells a value that is sent in another way.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Encoding {
    Plain,
    /// As in a URL.
    Percent,
    Base64,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Value {
    pub range: Range<usize>,
    pub encoding: Encoding,
    /// What the file says that it is for: an address, which may lack its scheme as in
    /// `//host/path`, or else the name of its section.
    pub place: Option<String>,
}

/// A file without what is private in it.
#[derive(Debug)]
pub struct Form {
    /// As long as the file.
    pub text: Vec<u8>,
    /// In order, and apart from each other.
    pub values: Vec<Value>,
}

fn plain(range: Range<usize>) -> Value {
    Value { range, encoding: Encoding::Plain, place: None }
}

/// Each line without the blanks around it, and where it starts.
pub(crate) fn trimmed_lines(content: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let text = content.strip_prefix(BOM).unwrap_or(content);
    let lines = text.split(|byte| b"\r\n".contains(byte)).map(<[u8]>::trim_ascii);
    let full = lines.filter(|line| !line.is_empty());
    full.map(|line| (line.as_ptr().addr() - content.as_ptr().addr(), line))
}

/// The length of `key: ` at the start of a line of YAML.
fn key_length(line: &[u8]) -> Option<usize> {
    let colon = line.iter().position(|byte| *byte == b':').filter(|at| *at <= KEY_BYTES)?;
    let is_name = |byte: &u8| byte.is_ascii_alphanumeric() || b"_.-".contains(byte);
    let rest = &line[colon + 1..];
    let is_key = line[..colon].iter().all(is_name) && rest.first().is_none_or(|next| *next == b' ');
    is_key.then(|| line.len() - rest.trim_ascii_start().len())
}

/// For a file that no scrubber knows: a value on each line. Only YAML keeps its keys.
fn by_lines(name: &[u8], content: &[u8]) -> Form {
    let is_yaml = name.ends_with(b".yml") || name.ends_with(b".yaml");
    let mut form = Form { text: content.to_vec(), values: Vec::new() };
    for (start, line) in trimmed_lines(content) {
        let key = if is_yaml { key_length(line).unwrap_or(0) } else { 0 };
        let quote = usize::from(matches!(line[key..], [b'"', .., b'"'] | [b'\'', .., b'\'']));
        let range = start + key + quote..start + line.len() - quote;
        if !range.is_empty() {
            form.text[range.clone()].fill(FILLER);
            form.values.push(plain(range));
        }
    }
    form
}

/// The values of the secret file at path `name`. In a tool's settings, those are its credentials.
///
/// ```
/// let form = sxn_shadow::values(b"/srv/.env", b"TOKEN=hunter2\n");
/// assert_eq!(form.values[0].range, 6..13);
/// ```
pub fn values(name: &[u8], content: &[u8]) -> Form {
    if is_settings(name) {
        return credentials(name, content);
    }
    let text = shadow(name, content);
    if text.strip_prefix(BOM).unwrap_or(&text).iter().all(|byte| *byte == FILLER) {
        return by_lines(name, content);
    }
    let mut values = Vec::new();
    let mut start = 0;
    for run in text.chunk_by(|one, other| (*one == FILLER) == (*other == FILLER)) {
        let private = &content[start..start + run.len()];
        if run[0] == FILLER && private != run {
            // A scrubber also fills the blanks and the comment after a bare value.
            let comment = memchr::memmem::find(private, b" #").unwrap_or(private.len());
            let length = private[..comment].trim_ascii_end().len();
            values.extend((length != 0).then(|| plain(start..start + length)));
        }
        start += run.len();
    }
    let mut form = Form { text, values };
    for value in &form.values {
        let rest = form.text[value.range.end..].iter_mut();
        rest.take_while(|byte| **byte == FILLER).for_each(|byte| *byte = b' ');
    }
    form
}
