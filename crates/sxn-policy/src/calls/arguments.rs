//! Checks constraints on a call's arguments.

use std::collections::BTreeSet;

use sxn_api::text::unescape;
use sxn_common::limits::{NAME_BYTES, WILDCARDS};
use sxn_syscalls::{Call, Kind};

use super::model::{Constraint, Constraints, Pattern};
use crate::diagnostic::Diagnostic;
use crate::parse::normal_path;
use crate::reader::{Entry, Result, Shape, Value, closest, shorten};

pub const HOLE: &str = "?";
const TEST: Shape =
    Shape { place: "in an argument's rule", keys: &["is", "not", "mask", "within", "without"] };

/// The position of an argument that can be constrained.
pub fn position(call: &Call, name: &str, span: std::ops::Range<usize>) -> Result<usize> {
    let Some(position) = call.position(name) else {
        let names: Vec<_> = call.arguments.iter().map(|argument| argument.name).collect();
        let help = match closest(name, names.iter().copied()) {
            Some(meant) => format!("did you mean `{meant}`?"),
            None if !call.is_named() => "sxn does not know this call's arguments".into(),
            None if names.is_empty() => "it takes none".into(),
            None => format!("its arguments are {}", names.join(", ")),
        };
        let error = format!("{} has no argument `{}`", call.name, shorten(name));
        return Err(Diagnostic::at(span, error).help(help));
    };
    if matches!(call.arguments[position].kind, Kind::Text) {
        let error = format!("`{name}` of {} cannot be constrained", call.name);
        let help = "no hook shows sxn what it names, and another thread could change its text";
        return Err(Diagnostic::at(span, error).help(help));
    }
    Ok(position)
}

pub fn constraints(call: &Call, entries: Vec<Entry>, at_site: bool) -> Result<Constraints> {
    let constraint = |Entry { name, span, value }| {
        let position = position(call, name, span)?;
        let is_hole = value.raw().as_str().is_some_and(|text| text.trim() == HOLE);
        let constraint = match call.arguments[position].kind {
            kind if at_site && (is_hole || kind.is_string()) => {
                return Err(value.error("holes and path patterns belong in [calls.arguments]"));
            }
            _ if is_hole => Constraint::Hole(value.span()),
            Kind::Path => patterns(value)?,
            kind => values(kind, value)?,
        };
        Ok((position, constraint))
    };
    entries.into_iter().map(constraint).collect()
}

fn some<T: Ord>(value: Value, read: impl Fn(Value) -> Result<T>) -> Result<BTreeSet<T>> {
    match value.one_or_more(read)? {
        none if none.is_empty() => Err(value
            .error("an empty list could mean all or none")
            .help("list something, remove the key to mean all, or deny the call")),
        all => Ok(all.into_iter().collect()),
    }
}

fn number(kind: Kind, value: Value) -> Result<u64> {
    if matches!(kind, Kind::Mode)
        && value.raw().as_str().is_some_and(|text| !text.trim().starts_with('0'))
    {
        return Err(value.error("a mode is octal, and starts with 0, as in \"0644\""));
    }
    let number = if value.raw().is_integer() {
        value.integer()? as u64
    } else {
        kind.read(value.text()?).map_err(|word| {
            let names = if let Kind::Selector(set) = kind { Some(set.names()) } else { None };
            let names: Vec<_> = names.into_iter().flatten().map(str::to_lowercase).collect();
            let help = match closest(word, names.iter().map(String::as_str)) {
                Some(meant) => format!("did you mean {}?", meant.to_uppercase()),
                None => "write a number".into(),
            };
            value.error(format!("\"{}\" is not a value of this argument", shorten(word))).help(help)
        })?
    };
    // A negative number has all its upper bits set.
    if ![0, !kind.mask()].contains(&(number & !kind.mask())) {
        return Err(value.error("this number is too large for the argument"));
    }
    Ok(number & kind.mask())
}

fn values(kind: Kind, value: Value) -> Result<Constraint> {
    let numbers = |value| some(value, |value| number(kind, value));
    if !value.raw().is_table() {
        return Ok(Constraint::Values {
            mask: kind.mask(),
            negated: false,
            values: numbers(value)?,
        });
    }
    let table = value.table(TEST)?;
    let bits = |value| Ok(numbers(value)?.into_iter().fold(0, |all, bits| all | bits));
    let mask = table.read("mask", bits)?;
    let tests = ["is", "not", "within", "without"].map(|key| table.get(key));
    let (mask, negated, values) = match (tests, mask) {
        ([Some(is), None, None, None], _) => (mask.unwrap_or(kind.mask()), false, numbers(is)?),
        ([None, Some(not), None, None], _) => (mask.unwrap_or(kind.mask()), true, numbers(not)?),
        ([None, None, Some(within), None], None) => {
            (kind.mask() & !bits(within)?, false, [0].into())
        }
        ([None, None, None, Some(without)], None) => (bits(without)?, false, [0].into()),
        _ => {
            return Err(value.error(
                "give `is` or `not`, with a `mask` if you like; or `within`; or `without`",
            ));
        }
    };
    if mask == 0 {
        return Err(value.error("this looks at none of the argument's bits"));
    }
    if let Some(stray) = values.iter().find(|value| *value & !mask != 0) {
        return Err(value.error(format!("{} has bits outside the mask", kind.show(*stray))));
    }
    Ok(Constraint::Values { mask, negated, values })
}

fn patterns(value: Value) -> Result<Constraint> {
    let patterns = some(value, pattern)?;
    match patterns.iter().filter(|pattern| pattern.wild).count() {
        ..=WILDCARDS => Ok(Constraint::Paths(patterns)),
        count => {
            Err(value.error(format!("{count} patterns have a wildcard; the limit is {WILDCARDS}")))
        }
    }
}

fn pattern(value: Value) -> Result<Pattern> {
    let text = value.text()?;
    let wildcards = |bytes: &[u8]| bytes.iter().filter(|byte| b"*?".contains(byte)).count();
    let mut bytes = normal_path(value, &unescape(text))?;
    let wild = wildcards(text.as_bytes()) != 0;
    if bytes.is_empty() {
        bytes.push(b'/');
    }
    let names: Vec<_> = bytes.split(|byte| *byte == b'/').collect();
    if let [_, b"proc", b"self" | b"thread-self" | b"mounts" | b"net", ..] = names[..] {
        let error = value.error(
            "this is a link to a process's own directory, which the kernel knows by its number",
        );
        return Err(error.help("write it with /proc/*/, as in /proc/*/mounts"));
    }
    match wild {
        true if wildcards(&bytes) != wildcards(text.as_bytes()) => Err(value
            .error("a pattern with a wildcard cannot also hold a real * or ?")
            .help("write ? in its place")),
        true if bytes.len() >= NAME_BYTES => {
            Err(value.error(format!("a pattern with a wildcard may have {} bytes", NAME_BYTES - 1)))
        }
        _ => Ok(Pattern { bytes, wild }),
    }
}
