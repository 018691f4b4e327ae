//! Checks a policy's text.

use jiff::civil::{Date, DateTime};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};
use sxn_api::event::UNIT_TYPES;
use sxn_api::methods::Mode;
use sxn_api::text::unescape;
use sxn_common::limits::{NAME_BYTES, TEXT_BYTES};
use sxn_common::races::Rule;
use sxn_common::verdict::Action;
use sxn_common::{PROOF_USER, calls};

use crate::calls::parse::{CALLS, MACHINE, OBJECT, call, calls};
use crate::diagnostic::Diagnostic;
use crate::model::{Account, Containers, Exception, Path, Policy, Races, Selector};
use crate::reader::{self, Result, Shape, Table, Value};
use crate::sandbox::parse::{SANDBOX, sandbox};
use crate::secrets::parse::{SECRETS, secrets};

const TOP: Shape = Shape {
    place: "at the top of the file",
    keys: &["version", "mode", "scope", "races", "calls", "secrets", "sandbox", "except"],
};
const SCOPE: Shape = Shape {
    place: "in [scope]",
    keys: &["units", "programs", "users", "cgroups", "containers", "exclude"],
};
const EXCLUDE: Shape =
    Shape { place: "in `exclude`", keys: &["units", "programs", "users", "cgroups", "containers"] };
const RACES: Shape = Shape {
    place: "in [races]",
    keys: &["tempfile", "symlink", "swap", "squat", "plant", "trusted_groups", "trusted_users"],
};
#[rustfmt::skip]
const EXCEPT: Shape = Shape {
    place: "in [[except]]",
    keys: &[
        "units", "programs", "users", "cgroups", "containers", "exclude",
        "kind", "rules", "calls", "culprits", "under", "targets", "reason", "expires",
    ],
};
const SHAPES: &[Shape] =
    &[TOP, SCOPE, RACES, EXCEPT, EXCLUDE, CALLS, OBJECT, MACHINE, SECRETS, SANDBOX];

pub const MODES: &[(&str, Mode)] = &[("enforce", Mode::Enforce), ("audit", Mode::Audit)];
const CONTAINERS: &[(&str, Containers)] =
    &[("host", Containers::Host), ("only", Containers::Only), ("any", Containers::Any)];

pub fn parse(text: &str) -> Result<Policy> {
    let policy = parse_template(text)?;
    let Some(hole) = policy.calls.as_ref().and_then(|calls| calls.holes().next()) else {
        return Ok(policy);
    };
    let name = hole.call.arguments[hole.position].name;
    let error = format!("this profile is a template: `{name}` of {} is a hole", hole.call.name);
    let help = "write its values or patterns here, or run `sxnctl profile learn --template`";
    Err(Diagnostic::at(hole.span, error).help(help))
}

/// Like [`parse`], but takes a profile with holes.
pub fn parse_template(text: &str) -> Result<Policy> {
    let document = reader::document(text)?;
    let top = Table::new(&document, TOP, SHAPES)?;
    top.version()?;
    let mode = top.read("mode", |value| value.word(MODES))?.unwrap_or_default();
    let scope = top.read("scope", |value| selector(&value.table(SCOPE)?))?;
    let races = top.read("races", races)?;
    let calls = top.read("calls", |value| {
        let calls = calls(value)?;
        if scope.as_ref().is_none_or(|scope| *scope == Selector::default()) {
            let help =
                "say which processes it is for, as in [scope] programs = [\"/usr/sbin/nginx\"]";
            return Err(value.error("[calls] needs a scope").help(help));
        }
        Ok(calls)
    })?;
    let secrets = top.read("secrets", secrets)?;
    let exceptions = top.read("except", exceptions)?.unwrap_or_default();
    let sandbox = top.read("sandbox", sandbox)?;
    Ok(Policy { mode, scope, races, calls, secrets, exceptions, sandbox })
}

/// An empty list is refused, since it could mean "everything" as well as "nothing".
fn alternatives<'a, T>(
    table: &Table<'a>,
    key: &'static str,
    read: impl Fn(Value<'a>) -> Result<T>,
) -> Result<Vec<T>> {
    let Some(value) = table.get(key) else { return Ok(Vec::new()) };
    let list = value.list(read)?;
    if list.is_empty() {
        let error = value.error(format!("an empty `{key}` could mean all or none"));
        return Err(error.help("list something, or remove the key to mean all"));
    }
    Ok(list)
}

fn selector(table: &Table) -> Result<Selector> {
    Ok(Selector {
        units: alternatives(table, "units", unit)?,
        programs: alternatives(table, "programs", path)?,
        users: alternatives(table, "users", account)?,
        cgroups: alternatives(table, "cgroups", |value| {
            normal_path(value, value.text()?.as_bytes())
        })?,
        containers: table.read("containers", |value| value.word(CONTAINERS))?,
        exclude: table.read("exclude", |value| match selector(&value.table(EXCLUDE)?)? {
            empty if empty == Selector::default() => {
                Err(value.error("an empty `exclude` would exclude everything"))
            }
            exclude => Ok(Box::new(exclude)),
        })?,
    })
}

fn races(value: Value) -> Result<Races> {
    let table = value.table(RACES)?;
    let mut races = Races::default();
    let actions: Vec<_> = Action::ALL.iter().map(|action| (action.word(), *action)).collect();
    for (rule, action) in Rule::ALL.iter().zip(&mut races.actions) {
        *action = table.read(rule.word(), |value| value.word(&actions))?.unwrap_or(*action);
    }
    let accounts = |key| table.read(key, |value| value.list(account));
    races.trusted_users = accounts("trusted_users")?.unwrap_or_default();
    races.trusted_groups = accounts("trusted_groups")?.unwrap_or(races.trusted_groups);
    Ok(races)
}

fn exceptions(value: Value) -> Result<Vec<Exception>> {
    if value.raw().is_table() {
        return Err(value.error("an exception starts with [[except]], in double brackets"));
    }
    value.list(exception)
}

fn exception(value: Value) -> Result<Exception> {
    let table = value.table(EXCEPT)?;
    let race_rules: Vec<_> = Rule::ALL.iter().map(|rule| (rule.word(), *rule as u32)).collect();
    let call_rules: Vec<_> =
        calls::Rule::ALL.iter().map(|rule| (rule.word(), *rule as u32)).collect();
    let secret_rules: Vec<_> =
        sxn_common::secrets::Rule::ALL.iter().map(|rule| (rule.word(), *rule as u32)).collect();
    let kinds = [("races", &race_rules[..]), ("calls", &call_rules), ("secrets", &secret_rules)];
    let kind = table.read("kind", |value| value.word(&kinds))?;
    let all_rules = [&race_rules[..], &call_rules, &secret_rules].concat();
    table.read("reason", |value| {
        value.raw().as_str().ok_or_else(|| value.expected("text in quotes"))
    })?;
    let mut exception = Exception {
        selector: selector(&table)?,
        rules: alternatives(&table, "rules", |value| value.word(kind.unwrap_or(&all_rules)))?,
        calls: alternatives(&table, "calls", call)?,
        culprits: alternatives(&table, "culprits", account)?,
        under: alternatives(&table, "under", path)?,
        targets: alternatives(&table, "targets", path)?,
        expires: None,
    };
    if exception == Exception::default() {
        let help = "narrow it with programs, units, users, cgroups, rules, calls, culprits, under or targets";
        return Err(value.error("this exception would allow everything").help(help));
    }
    if let Some(rules) = kind
        && exception.rules.is_empty()
    {
        exception.rules = rules.iter().map(|(_, number)| *number).collect();
    }
    let is_for_secrets = secret_rules.iter().any(|(_, rule)| exception.rules.contains(rule));
    if is_for_secrets && !(exception.under.is_empty() && exception.culprits.is_empty()) {
        let help = "for a file that is written, use `targets`; to let a secret go, `exclude` it in [secrets]";
        return Err(value
            .error("an exception for secrets takes neither `under` nor `culprits`")
            .help(help));
    }
    Ok(Exception { expires: table.read("expires", expiry)?, ..exception })
}

/// A date lasts through its last second, and a time without a zone is in UTC.
fn expiry(value: Value) -> Result<Timestamp> {
    let text = match value.raw().as_datetime() {
        Some(datetime) => datetime.to_string(),
        None => value.text().map_err(|_| value.expected("a date such as 2027-01-31"))?.to_owned(),
    };
    let in_utc = |time: DateTime| TimeZone::UTC.to_timestamp(time);
    let parsed = if text.contains(':') {
        text.parse().or_else(|_| in_utc(text.parse()?))
    } else {
        text.parse::<Date>().and_then(|date| {
            let start = in_utc(date.min(Date::constant(9999, 1, 1)).into())?;
            start.checked_add(24.hours())
        })
    };
    parsed.map_err(|_: jiff::Error| {
        value.error("this is not a date").help("write it as year-month-day: 2027-01-31")
    })
}

pub(crate) fn account(value: Value) -> Result<Account> {
    let number = if value.raw().is_integer() {
        value.integer()?
    } else {
        let name = value.text()?;
        if name.len() >= NAME_BYTES
            || name.contains([':', ',', '*', '/'])
            || name.contains(char::is_control)
        {
            return Err(value
                .error("this is not a user's or a group's name")
                .help("give one name or number in each entry"));
        }
        let Ok(number) = name.parse() else { return Ok(Account::Name(name.to_owned())) };
        number
    };
    let id = u32::try_from(number).ok().filter(|id| *id < PROOF_USER);
    id.map(Account::Id).ok_or_else(|| value.error(format!("{number} is not a user or group id")))
}

pub fn unit(value: Value) -> Result<String> {
    let name = value.text()?;
    let allowed = |c: char| c.is_ascii_alphanumeric() || ":-_.@\\*?".contains(c);
    if name.len() >= NAME_BYTES || !name.chars().all(allowed) {
        return Err(value
            .error("this is not a unit's name")
            .help("the only wildcards are * and ?"));
    }
    if name.ends_with(".slice") {
        return Err(value
            .error("a slice is not a process's unit")
            .help("select it by its path in `cgroups`"));
    }
    if !name.ends_with(['*', '?']) && !UNIT_TYPES.iter().any(|suffix| name.ends_with(suffix)) {
        let stem = name.rsplit_once('.').map_or(name, |(stem, _)| stem);
        let help =
            format!("did you mean \"{stem}.service\"? Processes run in {}", UNIT_TYPES.join(", "));
        return Err(value.error("this unit's name does not end in a type").help(help));
    }
    Ok(name.to_owned())
}

pub fn path(value: Value) -> Result<Path> {
    let text = value.text()?;
    if text.contains('*') {
        let help = "name a directory to mean all beneath it, or write \\x2a for a star in a name";
        return Err(value.error("paths take no wildcards").help(help));
    }
    normal_path(value, &unescape(text))
}

pub fn normal_path(value: Value, bytes: &[u8]) -> Result<Path> {
    if !bytes.starts_with(b"/") {
        return Err(value.error("this path is not absolute").help("start it with a slash"));
    }
    let mut path = Vec::new();
    for name in bytes.split(|byte| *byte == b'/').filter(|name| !matches!(*name, b"" | b".")) {
        if name == b".." || name.contains(&0) {
            return Err(value.error("a path may hold neither `..` nor a zero byte"));
        }
        path.push(b'/');
        path.extend(name);
    }
    if path.len() > TEXT_BYTES {
        return Err(
            value.error(format!("this path has {} bytes; the limit is {TEXT_BYTES}", path.len()))
        );
    }
    Ok(path)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_schema_has_the_parsers_keys() {
        let schema: serde_json::Value = serde_json::from_str(crate::SCHEMA).unwrap();
        let pointers = [
            "",
            "/properties/scope",
            "/properties/races",
            "/properties/except/items",
            "/$defs/exclude",
            "/properties/calls",
            "/properties/calls/properties/object/items",
            "/properties/calls/properties/machine/items",
            "/properties/secrets",
            "/properties/sandbox",
        ];
        for (shape, pointer) in SHAPES.iter().zip(pointers) {
            let table = schema.pointer(pointer).unwrap();
            let keys: BTreeSet<_> =
                table["properties"].as_object().unwrap().keys().map(String::as_str).collect();
            assert_eq!(keys, shape.keys.iter().copied().collect(), "{}", shape.place);
            assert_eq!(table["additionalProperties"], false);
        }
    }
}
