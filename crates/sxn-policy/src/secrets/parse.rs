//! Checks the `[secrets]` table.

use std::net::IpAddr;

use ipnet::IpNet;
use sxn_api::text::unescape;

use super::{OnLeak, OnRead, Pattern, Secrets};
use crate::parse::{normal_path, unit};
use crate::reader::{Result, Shape, Value};

#[rustfmt::skip]
pub const SECRETS: Shape = Shape {
    place: "in [secrets]",
    keys: &[
        "paths", "exclude", "on_read", "on_leak", "twin", "swap_at", "scrubbers", "trusted_hosts",
        "trusted_programs", "trusted_root_programs", "trusted_jobs", "trusted_units", "sinks",
        "notify",
    ],
};
const SCRUBBER: Shape = Shape { place: "in a scrubber", keys: &["paths", "command"] };
/// Each doubles the rows that a pattern takes.
const DOUBLE_STARS: usize = 3;

pub fn secrets(value: Value) -> Result<Secrets> {
    let table = value.table(SECRETS)?;
    let patterns = |key| Ok(table.read(key, |value| value.list(pattern))?.unwrap_or_default());
    let on_read = table.read("on_read", |value| value.word(&OnRead::WORDS))?.unwrap_or_default();
    // What taints nobody needs no tracer.
    let twin = table.read("twin", Value::boolean)?.unwrap_or(on_read == OnRead::Follow);
    let on_leak = table.read("on_leak", |value| on_leak(value, on_read, twin))?.unwrap_or_default();
    Ok(Secrets {
        paths: patterns("paths")?,
        exclude: patterns("exclude")?,
        on_read,
        on_leak,
        twin,
        swaps_at_read: table.read("swap_at", |value| swap_at(value, on_leak))?.unwrap_or(false),
        scrubbers: table
            .read("scrubbers", |value| value.list(scrubber))?
            .unwrap_or_default()
            .concat(),
        trusted_hosts: table
            .read("trusted_hosts", |value| value.list(network))?
            .unwrap_or_default(),
        trusted_programs: patterns("trusted_programs")?,
        trusted_root_programs: patterns("trusted_root_programs")?,
        trusted_jobs: patterns("trusted_jobs")?,
        trusted_units: table.read("trusted_units", |value| value.list(unit))?.unwrap_or_default(),
        sinks: table.read("sinks", |value| value.list(sink))?.unwrap_or_default(),
        notify: table.read("notify", command)?.unwrap_or_default(),
    })
}

fn on_leak(value: Value, on_read: OnRead, has_twins: bool) -> Result<OnLeak> {
    match value.word(&OnLeak::WORDS)? {
        OnLeak::Scrub | OnLeak::Swap if on_read == OnRead::Deny => {
            Err(value.error("no read gets this far").help("remove `on_read = \"deny\"`"))
        }
        OnLeak::Scrub | OnLeak::Swap if !has_twins => {
            Err(value.error("this needs a twin").help("remove `twin = false`"))
        }
        on_leak => Ok(on_leak),
    }
}

fn swap_at(value: Value, on_leak: OnLeak) -> Result<bool> {
    match value.word(&[("leak", false), ("read", true)])? {
        _ if on_leak != OnLeak::Swap => {
            Err(value.error("this policy never swaps").help("add `on_leak = \"swap\"`"))
        }
        is_at_read => Ok(is_at_read),
    }
}

fn scrubber(value: Value) -> Result<Vec<(Pattern, Vec<String>)>> {
    let table = value.table(SCRUBBER)?;
    let paths = table.read("paths", |value| value.list(pattern))?;
    let words = table.read("command", command)?;
    let (paths, words) = paths
        .filter(|paths| !paths.is_empty())
        .zip(words)
        .ok_or_else(|| value.error("a scrubber needs `paths` and `command`"))?;
    Ok(paths.into_iter().map(|path| (path, words.clone())).collect())
}

fn pattern(value: Value) -> Result<Pattern> {
    let text = value.text()?;
    // A pattern that was meant otherwise would match nothing, and leave its secrets unlabelled.
    if text.contains(['[', '{']) {
        let help =
            "write one pattern for each choice, or \\x5b and \\x7b for these characters in a name";
        return Err(value.error("the only wildcards are *, ** and ?").help(help));
    } else if text.starts_with('~') || text.starts_with('$') {
        return Err(value
            .error("this path is not absolute")
            .help("for every user's home, write /home/*"));
    } else if text.contains("/$") || text.contains(", /") {
        let help = "write * for any name, and each pattern in quotes of its own; \\x24 and \\x2c are these characters";
        return Err(value
            .error("this looks like a variable or a list, which a pattern cannot hold")
            .help(help));
    }
    let bytes = unescape(text);
    let is_anywhere = text.starts_with("**/");
    let mut path =
        normal_path(value, &[if is_anywhere { &b"/"[..] } else { b"" }, &bytes].concat()).map_err(
            |error| error.help("start it with a slash, or with **/ to mean any directory"),
        )?;
    path.drain(..usize::from(is_anywhere));
    if path.is_empty() {
        return Err(value.error("this would cover the whole machine"));
    }
    if path.len() > Pattern::BYTES
        || path.windows(2).filter(|pair| pair == b"**").count() > DOUBLE_STARS
    {
        return Err(value.error(format!(
            "a pattern has at most {} bytes, and ** {DOUBLE_STARS} times",
            Pattern::BYTES
        )));
    }
    Ok(Pattern(path))
}

fn sink(value: Value) -> Result<Pattern> {
    match value.text()? {
        name if name.starts_with('@') && name.len() <= Pattern::BYTES => {
            Ok(Pattern(unescape(name)))
        }
        _ => pattern(value),
    }
}

fn network(value: Value) -> Result<IpNet> {
    let text = value.text()?;
    let network =
        text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).map_err(|_| {
            value
                .error("this is not an address or a network")
                .help("write it as \"192.0.2.7\" or \"2001:db8::/32\", with no name and no port")
        })?;
    if network != IpNet::trunc(&network) {
        let help = format!(
            "write \"{}\" for the network, or \"{}\" for the one host",
            network.trunc(),
            network.addr()
        );
        return Err(value.error("this could mean a host or its network").help(help));
    }
    Ok(network)
}

fn command(value: Value) -> Result<Vec<String>> {
    let words = value.list(|word| {
        Ok(word.raw().as_str().ok_or_else(|| word.expected("text in quotes"))?.to_owned())
    });
    let help = "write it as [\"/usr/bin/logger\", \"-t\", \"leak\"]";
    match words.map_err(|error| error.help(help))? {
        words
            if words
                .first()
                .is_some_and(|program| program.starts_with('/') && !program.contains(" -")) =>
        {
            Ok(words)
        }
        _ => Err(value
            .error("a command is a program's absolute path, and then each argument")
            .help(help)),
    }
}
