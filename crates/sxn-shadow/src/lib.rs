//! The built-in scrubbers: a secret file becomes a shadow of the same size and form.
//!
//! A shadow may leave the machine. Each scrubber therefore copies only what it has recognised as
//! form, and makes up the rest from lengths alone.

#![forbid(unsafe_code)]

mod credentials;
mod csv;
mod env;
mod ini;
mod json;
mod mail;
mod pem;
mod setting;
mod text;
mod values;

pub use self::credentials::credentials;
pub use self::values::{Encoding, Form, Value, values};

/// What stands in for a private byte.
pub const FILLER: u8 = b'x';

const BOM: &[u8] = b"\xef\xbb\xbf";

/// Appends the shadow of a file, or returns `None` if the file is malformed.
type Scrubber = fn(&[u8], &mut Vec<u8>) -> Option<()>;

/// The shadow of the file at path `name`: as long as `content`, and its own shadow.
///
/// A malformed file, or one of no known format, becomes [`FILLER`] in every byte.
///
/// ```
/// assert_eq!(sxn_shadow::shadow(b"/srv/.env", b"TOKEN=hunter2\n"), b"TOKEN=xxxxxxx\n");
/// assert_eq!(sxn_shadow::shadow(b"/srv/token", b"hunter2\n"), b"xxxxxxxx");
/// ```
pub fn shadow(name: &[u8], content: &[u8]) -> Vec<u8> {
    let (bom, text) = content.split_at(if content.starts_with(BOM) { BOM.len() } else { 0 });
    let mut out = Vec::with_capacity(content.len());
    out.extend(bom);
    if choose(name, text)(text, &mut out).is_none() {
        out.clear();
    }
    debug_assert!(out.is_empty() || out.len() == content.len());
    out.resize(content.len(), FILLER);
    out
}

/// Settings and tables are never chosen by content alone: too much private text looks like them.
fn choose(path: &[u8], text: &[u8]) -> Scrubber {
    let path = String::from_utf8_lossy(path).to_ascii_lowercase();
    let mut components = path.rsplit('/');
    let file = components.next().unwrap_or_default();
    let in_maildir = matches!(components.next(), Some("cur" | "new" | "tmp"));
    let extension = file.rsplit_once('.').map_or("", |(_, extension)| extension);
    let may_be_ini = matches!(extension, "cfg" | "cnf" | "conf" | "gitconfig" | "pypirc" | "s3cfg")
        || matches!(file, "config" | "credentials");

    match extension {
        "json" | "jsonl" | "ndjson" => json::scrub,
        "csv" => csv::scrub,
        "tsv" => csv::scrub_tabs,
        "ini" => ini::scrub,
        "env" | "envrc" => env::scrub,
        _ if file.starts_with(".env.") => env::scrub,
        _ if may_be_ini && ini::starts_with_section(text) => ini::scrub,
        _ if matches!(text.trim_ascii_start().first(), Some(b'{' | b'[')) => json::scrub,
        _ if mail::is_mbox(text) => mail::scrub_mbox,
        _ if mail::is_message(text, in_maildir || extension == "eml") => mail::scrub_message,
        _ => pem::scrub,
    }
}
