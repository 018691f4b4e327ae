//! Writes call rules as text: one site to a line, in an order that does not change.

use std::fmt::Write;

use sxn_api::text::escape;
use sxn_syscalls::{Call, Kind};

use super::arguments::HOLE;
use super::model::*;
use crate::model::Path;
use crate::suggest::{quote, spell};

const WIDTH: usize = 100;
const FRAMES_IN_LINE: usize = 4;

pub fn path(path: &Path) -> String {
    quote(&spell(&escape(path)))
}

/// On one line if it fits there.
pub fn list(items: impl IntoIterator<Item = String>) -> String {
    let items: Vec<_> = items.into_iter().collect();
    match items.join(", ") {
        line if line.len() < WIDTH * 2 / 3 => format!("[{line}]"),
        _ => format!("[\n  {},\n]", items.join(",\n  ")),
    }
}

fn pattern(pattern: &Pattern) -> String {
    let text = spell(&escape(&pattern.bytes));
    quote(&if pattern.wild { text.replace("\\x2a", "*") } else { text.replace('?', "\\x3f") })
}

fn value(kind: Kind, value: u64) -> String {
    match kind.show(value) {
        number if number.parse::<i64>().is_ok_and(|read| read.to_string() == number) => number,
        text => quote(&text),
    }
}

pub fn constraint(kind: Kind, constraint: &Constraint) -> String {
    let (mask, negated, values) = match constraint {
        Constraint::Hole(_) => return quote(HOLE),
        Constraint::Paths(patterns) => return list(patterns.iter().map(pattern)),
        Constraint::Values { mask, negated, values } => (*mask, *negated, values),
    };
    let shown = match values.iter().map(|one| value(kind, *one)).collect::<Vec<_>>() {
        one if one.len() == 1 => one.concat(),
        more => format!("[{}]", more.join(", ")),
    };
    match (negated, mask == kind.mask()) {
        (false, true) => shown,
        (true, true) => format!("{{ not = {shown} }}"),
        (false, false) if values.iter().eq([&0]) => {
            format!("{{ without = {} }}", value(kind, mask))
        }
        (false, false) => format!("{{ mask = {}, is = {shown} }}", value(kind, mask)),
        (true, false) => format!("{{ mask = {}, not = {shown} }}", value(kind, mask)),
    }
}

/// Each as `name = rule`.
fn constraints(call: &Call, constraints: &Constraints) -> impl Iterator<Item = String> {
    constraints.iter().map(|(position, rule)| {
        let argument = call.arguments[*position];
        format!("{} = {}", argument.name, constraint(argument.kind, rule))
    })
}

pub fn site(call: &Call, offset: Option<u64>, site: &Site) -> String {
    let mut fields = vec![format!("call = \"{}\"", call.name)];
    fields.extend(site.symbol.as_ref().map(|symbol| format!("in = {}", quote(symbol))));
    fields.extend(constraints(call, &site.arguments));
    fields.extend(offset.map(|offset| format!("at = {offset:#x}")));
    format!("{{ {} }}", fields.join(", "))
}

fn frame((offset, frame): (&u64, &Frame)) -> String {
    let base = if frame.is_from_bp { "bp" } else { "sp" };
    let saved = if frame.saved_bp == 0 { String::new() } else { format!(":{}", frame.saved_bp) };
    format!("\"{offset:#x}:{base}+{}{saved}\"", frame.size)
}

pub fn objects(objects: &[Object]) -> String {
    let mut text = String::new();
    for object in objects {
        let path = path(&object.path);
        let sha256 = hex::encode(object.sha256);
        let size = object.size;
        _ = writeln!(
            text,
            "\n[[calls.object]]\npath = {path}\nsha256 = \"{sha256}\"\nsize = {size}"
        );
        if !object.sites.is_empty() {
            text.push_str("sites = [\n");
            for ((call, offset), found) in &object.sites {
                _ = writeln!(text, "  {},", site(call, Some(*offset), found));
            }
            text.push_str("]\n");
        }
        if !object.frames.is_empty() {
            let frames: Vec<_> = object.frames.iter().map(frame).collect();
            let lines: Vec<_> = frames.chunks(FRAMES_IN_LINE).map(|line| line.join(", ")).collect();
            _ = writeln!(text, "frames = [\n  {},\n]", lines.join(",\n  "));
        }
    }
    text
}

/// What analysis and learning produce: neither writes a state machine.
pub fn profile(calls: &Calls) -> String {
    let names = |calls: &CallSet| list(calls.iter().map(|call| quote(call.name)));
    let mut text = String::from("[calls]\n");
    text.push_str(match calls.source {
        Some(Source::Analysis) => "source = \"analysis\"\n",
        Some(Source::Recording) => "source = \"recording\"\n",
        None => "",
    });
    let on_stale = match calls.on_stale {
        OnStale::Rebind => "rebind",
        OnStale::Numbers => "numbers",
        OnStale::Audit => "audit",
        OnStale::Deny => "deny",
    };
    _ = writeln!(text, "on_violation = \"deny\"\non_stale = \"{on_stale}\"");
    if !calls.deny.is_empty() {
        _ = writeln!(text, "deny = {}", names(&calls.deny));
    }
    for (key, _) in [("jit", calls.jit), ("io_uring", calls.io_uring)].iter().filter(|(_, on)| *on)
    {
        _ = writeln!(text, "{key} = true");
    }
    if !calls.allow.is_empty() {
        _ = writeln!(text, "allow = {}", names(&calls.allow));
    }
    if !calls.arguments.is_empty() {
        text.push_str("\n[calls.arguments]\n");
    }
    for (call, rules) in &calls.arguments {
        constraints(call, rules).for_each(|rule| _ = writeln!(text, "{}.{rule}", call.name));
    }
    if !calls.order.is_empty() {
        text.push_str(
            "\n# What each of these calls may follow, among them and within one thread.\n",
        );
        text.push_str("[calls.order]\n");
    }
    for (call, before) in &calls.order {
        let before = before.iter().map(|before| match before {
            Before::Start => quote("start"),
            Before::Signal => quote("signal"),
            Before::Call(call) => quote(call.name),
        });
        _ = writeln!(text, "{} = {}", call.name, list(before));
    }
    text + &objects(&calls.objects)
}
