//! Checks `sxnd.toml`.

use std::net::SocketAddr;
use std::path::PathBuf;

use http::header::{CONTENT_LENGTH, CONTENT_TYPE, TRANSFER_ENCODING};
use http::{HeaderName, HeaderValue, Uri};
use regex::Regex;
use sxn_api::methods::Mode;

use crate::diagnostic::Diagnostic;
use crate::model::Account;
use crate::parse::{MODES, account};
use crate::reader::{self, Result, Shape, Table, Value};

const TOP: Shape = Shape {
    place: "at the top of the file",
    keys: &["version", "mode", "events", "metrics", "otlp", "tx"],
};
const EVENTS: Shape = Shape { place: "in [events]", keys: &["keep", "argv", "redact", "file"] };
const METRICS: Shape = Shape { place: "in [metrics]", keys: &["listen"] };
const OTLP: Shape = Shape {
    place: "in [otlp]",
    keys: &["endpoint", "headers", "ca_file", "cert_file", "key_file"],
};
const TX: Shape = Shape { place: "in [tx]", keys: &["users", "undo_days", "undo_size"] };
const SHAPES: &[Shape] = &[TOP, EVENTS, METRICS, OTLP, TX];

/// In the configuration directory.
pub const FILE: &str = "sxnd.toml";
/// The smallest history: a few hundred events.
const LEAST_KEEP: u64 = 256 << 10;
const MOST_DAYS: i64 = 3650;

#[derive(Clone, Debug)]
pub struct Config {
    pub mode: Mode,
    /// Bytes of event history.
    pub keep: u64,
    /// Whether anything but root's own `sxnctl` gets programs' arguments.
    pub argv: bool,
    pub redact: Vec<Regex>,
    pub file: Option<PathBuf>,
    pub metrics: Option<SocketAddr>,
    pub otlp: Option<Otlp>,
    /// Who besides root may run transactions.
    pub tx_users: Vec<Account>,
    /// For how long a commit can be undone, and how many bytes are kept for one user's commits.
    pub undo_days: u64,
    pub undo_size: u64,
}

/// Where events are posted, as OTLP logs.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Otlp {
    pub url: String,
    pub headers: Vec<(HeaderName, HeaderValue)>,
    /// The authorities to trust, in place of the system's.
    pub ca_file: Option<PathBuf>,
    /// The files of the client's certificate and of its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            mode: Mode::Enforce,
            keep: 64 << 20,
            argv: false,
            redact: Vec::new(),
            file: None,
            metrics: None,
            otlp: None,
            tx_users: Vec::new(),
            undo_days: 7,
            undo_size: 2 << 30,
        }
    }
}

pub fn parse(text: &str) -> Result<Config> {
    let document = reader::document(text)?;
    let top = Table::new(&document, TOP, SHAPES)?;
    top.version()?;
    let mut config = Config::default();
    config.mode = top.read("mode", |value| value.word(MODES))?.unwrap_or(config.mode);
    let table = |key, shape| top.read(key, |value| value.table(shape));
    if let Some(events) = table("events", EVENTS)? {
        config.keep = events.read("keep", history_size)?.unwrap_or(config.keep);
        config.argv = events.read("argv", Value::boolean)?.unwrap_or(config.argv);
        config.redact = events.read("redact", |value| value.list(expression))?.unwrap_or_default();
        config.file = events.read("file", absolute_path)?;
    }
    if let Some(metrics) = table("metrics", METRICS)? {
        config.metrics = metrics.read("listen", address)?;
    }
    config.otlp = top.read("otlp", otlp)?.flatten();
    if let Some(tx) = table("tx", TX)? {
        config.tx_users = tx.read("users", |value| value.list(account))?.unwrap_or_default();
        config.undo_days = tx.read("undo_days", days)?.unwrap_or(config.undo_days);
        config.undo_size = tx.read("undo_size", size)?.unwrap_or(config.undo_size);
    }
    Ok(config)
}

fn absolute_path(value: Value) -> Result<PathBuf> {
    let path = value.text()?;
    if !path.starts_with('/') {
        return Err(value.error("this path is not absolute"));
    }
    Ok(path.into())
}

fn address(value: Value) -> Result<SocketAddr> {
    value.text()?.parse().map_err(|_| {
        value.error("this is not an address and a port").help("write it as \"127.0.0.1:9477\"")
    })
}

/// `None` without an endpoint.
fn otlp(value: Value) -> Result<Option<Otlp>> {
    let table = value.table(OTLP)?;
    let url = table.read("endpoint", logs_url)?;
    let headers = table.read("headers", headers)?.unwrap_or_default();
    let tls_file = |value: Value| {
        if url.as_ref().is_some_and(|url| url.starts_with("http:")) {
            let help = "start the endpoint with https://";
            return Err(value.error("this is for TLS, and the endpoint has none").help(help));
        }
        absolute_path(value)
    };
    let ca_file = table.read("ca_file", tls_file)?;
    let cert_file = table.read("cert_file", tls_file)?;
    let key_file = table.read("key_file", tls_file)?;
    if cert_file.is_some() != key_file.is_some() {
        return Err(value.error("a client's certificate needs both `cert_file` and `key_file`"));
    }
    Ok(url.map(|url| Otlp { url, headers, ca_file, identity: cert_file.zip(key_file) }))
}

fn headers(value: Value) -> Result<Vec<(HeaderName, HeaderValue)>> {
    let mut headers = Vec::new();
    for entry in value.entries()? {
        let wrong_name = |message| Diagnostic::at(entry.span.clone(), message);
        let name: HeaderName =
            entry.name.trim().parse().map_err(|_| wrong_name("this is not a header's name"))?;
        if [CONTENT_LENGTH, CONTENT_TYPE, TRANSFER_ENCODING].contains(&name) {
            return Err(wrong_name("sxnd sets this header itself"));
        }
        let text = entry.value.text()?;
        let mut header = HeaderValue::from_str(text)
            .ok()
            .filter(|header| header.to_str().is_ok())
            .ok_or_else(|| entry.value.error("a header's value is one line of ASCII"))?;
        header.set_sensitive(true);
        headers.push((name, header));
    }
    Ok(headers)
}

/// The endpoint is a base, as for other OTLP exporters. One that has the path for logs is meant as
/// it is.
fn logs_url(value: Value) -> Result<String> {
    const LOGS: &str = "/v1/logs";
    let error = |message| value.error(message).help("write it as \"http://127.0.0.1:4318\"");
    let url: Uri = value.text()?.parse().map_err(|_| error("this is not a URL"))?;
    let (Some(scheme @ ("http" | "https")), Some(authority)) = (url.scheme_str(), url.authority())
    else {
        return Err(error("this is not an http:// or https:// URL"));
    };
    if authority.host().is_empty() {
        return Err(error("this URL has no host"));
    }
    if authority.as_str().contains('@') || url.query().is_some() {
        return Err(error("an endpoint takes no password and no query"));
    }
    if authority.as_str() != authority.host() && authority.port().is_none() {
        return Err(error("its port is not a number up to 65535"));
    }
    let path = url.path().trim_end_matches('/');
    let base = path.strip_suffix(LOGS).unwrap_or(path);
    Ok(format!("{scheme}://{authority}{base}{LOGS}"))
}

fn expression(value: Value) -> Result<Regex> {
    let text = value.raw().as_str().ok_or_else(|| value.expected("text in quotes"))?;
    Regex::new(text).map_err(|error| {
        let cause = error.to_string();
        value
            .error("this is not a regular expression")
            .help(cause.lines().last().unwrap_or_default())
    })
}

/// Reads a number of bytes, such as `64 MiB` or `1.5G`.
pub fn bytes(text: &str) -> Option<u64> {
    let text = text.trim().to_lowercase();
    let is_digit = |character: char| character.is_ascii_digit() || character == '.';
    let unit = text.trim_start_matches(is_digit);
    let number: f64 = text[..text.len() - unit.len()].parse().ok()?;
    let unit = match unit.trim() {
        "" | "b" => 1,
        "k" | "kib" => 1 << 10,
        "m" | "mib" => 1 << 20,
        "g" | "gib" => 1 << 30,
        "kb" => 1_000,
        "mb" => 1_000_000,
        "gb" => 1_000_000_000,
        _ => return None,
    };
    Some((number * f64::from(unit)) as u64)
}

fn size(value: Value) -> Result<u64> {
    let text = if value.raw().is_integer() {
        value.integer()?.to_string()
    } else {
        value.text()?.to_owned()
    };
    bytes(&text).ok_or_else(|| value.error("this is not a size").help("write it as \"64 MiB\""))
}

fn days(value: Value) -> Result<u64> {
    match value.integer()? {
        days @ 0..=MOST_DAYS => Ok(days as u64),
        _ => Err(value.error(format!("this is not a number of days from 0 to {MOST_DAYS}"))),
    }
}

fn history_size(value: Value) -> Result<u64> {
    let bytes = size(value)?;
    if bytes < LEAST_KEEP {
        return Err(value.error(format!("the history needs at least {} KiB", LEAST_KEEP >> 10)));
    }
    Ok(bytes)
}
