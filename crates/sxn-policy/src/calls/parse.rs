//! Checks the text of a `[calls]` table.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use sxn_common::calls::index::I386;
use sxn_common::calls::order::{FIRST_CALL, PLACES};
use sxn_common::limits::{MACHINES, STATES};
use sxn_common::verdict::Action;
use sxn_syscalls::Call;

use super::arguments::constraints;
use super::model::*;
use crate::diagnostic::Diagnostic;
use crate::parse::path;
use crate::reader::{Entry, Result, Shape, Value, closest, shorten};

#[rustfmt::skip]
pub const CALLS: Shape = Shape {
    place: "in [calls]",
    keys: &[
        "deny", "allow", "on_violation", "on_stale", "jit", "io_uring", "source", "arguments", "order",
        "machine", "object",
    ],
};
pub const OBJECT: Shape =
    Shape { place: "in [[calls.object]]", keys: &["path", "sha256", "size", "sites", "frames"] };
pub const MACHINE: Shape = Shape { place: "in [[calls.machine]]", keys: &["start", "states"] };

const ACTIONS: &[(&str, Action)] =
    &[("deny", Action::Deny), ("audit", Action::Audit), ("kill", Action::Kill)];
const ON_STALE: &[(&str, OnStale)] = &[
    ("rebind", OnStale::Rebind),
    ("numbers", OnStale::Numbers),
    ("audit", OnStale::Audit),
    ("deny", OnStale::Deny),
];
const SOURCES: &[(&str, Source)] =
    &[("analysis", Source::Analysis), ("recording", Source::Recording)];
/// In one object.
const SITES: usize = 8192;

pub fn calls(value: Value) -> Result<Calls> {
    let table = value.table(CALLS)?;
    let usual = Calls::default();
    let allow = table.read("allow", |value| match value.list(call)? {
        none if none.is_empty() && table.get("object").is_none() => {
            let error = value.error("an empty `allow` could mean all or none");
            Err(error.help("list something, or remove the key to mean all"))
        }
        calls => Ok(calls),
    })?;
    let arguments =
        |(call, value): (_, Value)| Ok((call, constraints(call, value.entries()?, false)?));
    let arguments =
        table.read("arguments", |value| by_call(value)?.into_iter().map(arguments).collect())?;
    let machines = table.read("machine", |value| tables(value)?.list_within(MACHINES, machine))?;
    let calls = Calls {
        on_violation: table
            .read("on_violation", |value| value.word(ACTIONS))?
            .unwrap_or(usual.on_violation),
        on_stale: table.read("on_stale", |value| value.word(ON_STALE))?.unwrap_or(usual.on_stale),
        source: table.read("source", |value| value.word(SOURCES))?,
        jit: table.read("jit", Value::boolean)?.unwrap_or_default(),
        io_uring: table.read("io_uring", Value::boolean)?.unwrap_or_default(),
        deny: table.read("deny", |value| value.list(call))?.into_iter().flatten().collect(),
        allow: allow.into_iter().flatten().collect(),
        arguments: arguments.unwrap_or_default(),
        order: table.read("order", order)?.unwrap_or_default(),
        machines: machines.unwrap_or_default(),
        objects: table.read("object", |value| objects(tables(value)?))?.unwrap_or_default(),
    };
    Ok(calls)
}

fn tables(value: Value) -> Result<Value> {
    if value.raw().is_table() {
        Err(value.error("each of these tables starts with its name in double brackets"))
    } else {
        Ok(value)
    }
}

fn numbered_call(number: i64, span: Range<usize>) -> Result<&'static Call> {
    u64::try_from(number).ok().and_then(sxn_syscalls::by_number).ok_or_else(|| {
        Diagnostic::at(span, format!("the number of a system call is from 0 to {}", I386 - 1))
    })
}

fn named_call(name: &str, span: Range<usize>) -> Result<&'static Call> {
    if let Ok(number) = name.trim().parse() {
        return numbered_call(number, span);
    }
    sxn_syscalls::by_name(&name.trim().to_lowercase()).ok_or_else(|| {
        let error = format!("x86-64 Linux has no system call \"{}\"", shorten(name));
        let help = match closest(name, sxn_syscalls::all().iter().map(|call| call.name)) {
            Some(meant) => format!("did you mean \"{meant}\"?"),
            None => "give a call that is newer than sxn by its number".into(),
        };
        Diagnostic::at(span, error).help(help)
    })
}

pub fn call(value: Value) -> Result<&'static Call> {
    if value.raw().is_integer() {
        return numbered_call(value.integer()?, value.span());
    }
    if !value.raw().is_str() {
        return Err(value.expected("a call's name in quotes, or its number"));
    }
    named_call(value.text()?, value.span())
}

/// The entries of a table whose keys are calls.
pub fn by_call(table: Value) -> Result<Vec<(&'static Call, Value)>> {
    let mut entries: Vec<(&Call, Value)> = Vec::new();
    for entry in table.entries()? {
        let call = named_call(entry.name, entry.span.clone())?;
        if entry.name != entry.name.trim().to_lowercase() {
            return Err(Diagnostic::at(entry.span, format!("write this key as `{}`", call.name)));
        }
        if entries.iter().any(|(earlier, _)| *earlier == call) {
            return Err(Diagnostic::at(
                entry.span,
                format!("this is a second key for {}", call.name),
            ));
        }
        entries.push((call, entry.value));
    }
    Ok(entries)
}

fn order(value: Value) -> Result<BTreeMap<&'static Call, BTreeSet<Before>>> {
    let entries = by_call(value)?;
    let limit = (PLACES - FIRST_CALL) as usize;
    if entries.len() > limit {
        return Err(
            value.error(format!("this orders {} calls; the limit is {limit}", entries.len()))
        );
    }
    let ordered = entries.iter().map(|(call, _)| *call).collect::<Vec<_>>();
    let before = |value: Value| match value
        .raw()
        .as_str()
        .unwrap_or_default()
        .trim()
        .to_lowercase()
        .as_str()
    {
        "start" => Ok(Before::Start),
        "signal" => Ok(Before::Signal),
        _ => match call(value)? {
            call if ordered.contains(&call) => Ok(Before::Call(call)),
            call => Err(value
                .error(format!("{} has no place in this order", call.name))
                .help("give it a line of its own, which says what it may follow")),
        },
    };
    let lists =
        entries.iter().map(|(_, value)| Ok(value.one_or_more(before)?.into_iter().collect()));
    Ok(ordered.iter().copied().zip(lists.collect::<Result<Vec<_>>>()?).collect())
}

fn machine(value: Value) -> Result<Machine> {
    let table = value.table(MACHINE)?;
    let states = table.get("states").ok_or_else(|| value.error("this machine has no `states`"))?;
    let mut entries = states.entries()?;
    if !(1..=STATES).contains(&entries.len()) {
        return Err(states.error(format!("a machine has from 1 to {STATES} states")));
    }
    let position = |entries: &[Entry], value: Value| {
        let name = value.text()?;
        entries.iter().position(|entry| entry.name == name).ok_or_else(|| {
            let names: Vec<_> = entries.iter().map(|entry| shorten(entry.name)).collect();
            value
                .error(format!("this machine has no state \"{}\"", shorten(name)))
                .help(format!("its states are {}", names.join(", ")))
        })
    };
    let start = table.read("start", |value| position(&entries, value))?;
    entries.swap(0, start.unwrap_or(0));
    let state = |state: &Entry| {
        let steps = by_call(state.value)?.into_iter();
        steps.map(|(call, next)| Ok((call, position(&entries, next)?))).collect()
    };
    entries.iter().map(state).collect::<Result<_>>().map(Machine)
}

fn objects(value: Value) -> Result<Vec<Object>> {
    let objects = value.list(|value| Ok((object(value)?, value)))?;
    let mut seen = BTreeMap::new();
    for (object, value) in &objects {
        if seen.insert(object.sha256, &object.sites).is_some_and(|sites| *sites != object.sites) {
            return Err(value.error("an earlier object has this SHA-256, and other sites"));
        }
    }
    Ok(objects.into_iter().map(|(object, _)| object).collect())
}

fn natural(value: Value, bits: u32) -> Result<u64> {
    let number = u64::try_from(value.integer()?).ok().filter(|number| number >> bits == 0);
    number.ok_or_else(|| value.error("this is not a position in a file"))
}

fn object(value: Value) -> Result<Object> {
    let table = value.table(OBJECT)?;
    let needed =
        |key| table.get(key).ok_or_else(|| value.error(format!("this object has no `{key}`")));
    let digest = needed("sha256")?;
    let mut sha256 = [0; 32];
    hex::decode_to_slice(digest.text()?, &mut sha256)
        .map_err(|_| digest.error("a SHA-256 is 64 hexadecimal digits"))?;
    let mut sites = Sites::new();
    let listed = table.read("sites", |value| value.list_within(SITES, site))?;
    for (key, site) in listed.unwrap_or_default() {
        sites.entry(key).and_modify(|earlier| earlier.widen(&site)).or_insert(site);
    }
    let frames = table.read("frames", |value| value.list_within(SITES, frame))?;
    let frames = frames.unwrap_or_default().into_iter().collect();
    let size = natural(needed("size")?, 48)?;
    Ok(Object { path: path(needed("path")?)?, sha256, size, sites, frames })
}

/// As in `0x8fc53:sp+56` and `0x8fc53:bp+16:16`.
fn frame(value: Value) -> Result<(u64, Frame)> {
    let read = |text: &str| {
        let (offset, rest) = text.trim().strip_prefix("0x")?.split_once(':')?;
        let (base, rest) = rest.split_once('+')?;
        let (size, saved_bp) = rest.split_once(':').unwrap_or((rest, "0"));
        let is_from_bp = ["sp", "bp"].iter().position(|name| *name == base)? == 1;
        let frame =
            Frame { is_from_bp, size: size.parse().ok()?, saved_bp: saved_bp.parse().ok()? };
        Some((u64::from_str_radix(offset, 16).ok()?, frame))
    };
    let wrong = || value.error("this is not a frame").help("`sxnctl profile analyze` writes these");
    read(value.text()?).ok_or_else(wrong)
}

fn site(value: Value) -> Result<((&'static Call, u64), Site)> {
    let mut entries = value.entries()?;
    let mut take =
        |key| entries.extract_if(.., |entry| entry.name == key).next().map(|entry| entry.value);
    let name = take("call");
    let offset = take("at");
    let symbol = take("in");
    let (name, offset) =
        name.zip(offset).ok_or_else(|| value.error("a site needs `call` and `at`"))?;
    let call = call(name)?;
    let symbol = symbol.map(|symbol| symbol.text().map(sxn_api::text::printable)).transpose()?;
    Ok((
        (call, natural(offset, 48)?),
        Site { symbol, arguments: constraints(call, entries, true)? },
    ))
}
