//! Checks the `[sandbox]` table.

use std::collections::BTreeSet;

use super::{Endpoint, Host, Pattern, Rights, Sandbox};
use crate::parse::account;
use crate::reader::{Result, Shape, Table, Value};

#[rustfmt::skip]
pub const SANDBOX: Shape = Shape {
    place: "in [sandbox]",
    keys: &[
        "read", "write", "modify", "unlink", "exec", "readonly", "hide", "shadow", "remap",
        "tmpdir", "connect", "listen", "accept", "env", "user", "group", "dir",
    ],
};

type Read<T> = fn(&str) -> std::result::Result<T, String>;

fn one<T>(value: Value, read: Read<T>) -> Result<T> {
    read(value.text()?).map_err(|message| value.error(message))
}

fn list<T, C: FromIterator<T>>(table: &Table, key: &'static str, read: Read<T>) -> Result<C> {
    let items = table.read(key, |value| value.list(|item| one(item, read)))?;
    Ok(items.into_iter().flatten().collect())
}

/// Checks a path that takes no wildcards.
pub fn place(text: &str) -> std::result::Result<Pattern, String> {
    let mut pattern = Pattern::parse(text)?;
    pattern.beneath = true;
    if pattern.has_wildcards() { Err("this path takes no wildcards".into()) } else { Ok(pattern) }
}

/// Checks an entry of `accept`.
pub fn peers(text: &str) -> std::result::Result<ipnet::IpNet, String> {
    match Host::parse(text)? {
        Host::Network(network) => Ok(network),
        _ => Err("`accept` takes addresses and networks".into()),
    }
}

/// Checks an entry of `env`.
pub fn variable(text: &str) -> std::result::Result<String, String> {
    let name =
        text.split_once('=').map_or(text.strip_suffix('*').unwrap_or(text), |(name, _)| name);
    let is_name = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
    if !is_name || name.is_empty() && text != "*" || text.contains('\0') {
        return Err("write NAME or PREFIX* to inherit variables, or NAME=value to set one".into());
    }
    Ok(text.into())
}

pub fn sandbox(value: Value) -> Result<Sandbox> {
    let table = value.table(SANDBOX)?;
    let mut sandbox = Sandbox {
        readonly: list(&table, "readonly", Pattern::parse)?,
        hide: list(&table, "hide", Pattern::parse)?,
        shadow: list(&table, "shadow", Pattern::parse)?,
        connect: list(&table, "connect", Endpoint::parse)?,
        listen: list(&table, "listen", |url| Endpoint::parse(url)?.for_listening())?,
        accept: list(&table, "accept", peers)?,
        env: list(&table, "env", variable)?,
        user: table.read("user", account)?,
        group: table.read("group", account)?,
        dir: table.read("dir", |value| one(value, place))?,
        tmpdir: table.read("tmpdir", Value::boolean)?.unwrap_or(false),
        ..Sandbox::default()
    };
    if let Some(value) = table.get("accept")
        && sandbox.accept.is_empty()
    {
        let error = value.error("an empty `accept` could mean all or none");
        return Err(error.help("list something, or remove the key to mean all"));
    }
    for (key, rights) in Rights::KEYS {
        let patterns: BTreeSet<_> = list(&table, key, Pattern::parse)?;
        patterns.into_iter().for_each(|pattern| sandbox.grant(pattern, rights));
    }
    for entry in table.read("remap", Value::entries)?.into_iter().flatten() {
        let inside = place(entry.name.trim())
            .map_err(|message| crate::diagnostic::Diagnostic::at(entry.span, message))?;
        sandbox.remap.insert(inside, one(entry.value, place)?);
    }
    Ok(sandbox)
}
