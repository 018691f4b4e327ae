//! Writes an exception that allows some events.

use std::collections::BTreeSet;
use std::path::Path;

use sxn_api::event::{self, Event};
use sxn_api::secrets::Trust;
use sxn_api::text::ELLIPSIS;

/// More paths than this are replaced by the directory that they share, unless that is too wide.
const LISTED_PATHS: usize = 4;
/// Then so many are listed.
const MOST_PATHS: usize = 32;

/// What must be equal for events to share an exception.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Group {
    pub rule: String,
    pub program: String,
    pub user: String,
    pub subject: Subject,
    /// Only a service's name lasts; a session's scope is new each time.
    pub service: Option<String>,
    pub in_container: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Culprit(String),
    /// `None` when the event is about no call that a policy can name.
    Call(Option<String>),
    Secret,
}

/// An account as a policy names it: by its number where the name could be misread.
fn account(uid: u32, name: Option<&str>) -> String {
    let plain = |name: &&str| {
        name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-@$".contains(c))
    };
    name.filter(plain).map_or_else(|| uid.to_string(), str::to_owned)
}

impl Group {
    /// `None` for an event that no exception is about.
    pub fn of(event: &Event) -> Option<Self> {
        let process = event.process.as_ref()?;
        let subject = match (event.kind.as_str(), &event.culprit, &event.call) {
            (event::RACES, Some(culprit), _) => {
                Subject::Culprit(account(culprit.uid, culprit.user.as_deref()))
            }
            (event::CALLS, _, None) => Subject::Call(None),
            (event::CALLS, _, Some(call)) => {
                let known = call.abi == "x86_64" && sxn_syscalls::by_name(&call.name).is_some();
                Subject::Call(known.then(|| call.name.clone()))
            }
            (event::SECRETS, ..) => Subject::Secret,
            _ => return None,
        };
        let plain = |c: char| c.is_ascii_alphanumeric() || ":-_.@\\".contains(c);
        Some(Self {
            rule: event.rule.clone(),
            program: process.exe.clone(),
            user: account(process.euid, process.user.as_deref()),
            subject,
            service: process
                .unit
                .clone()
                .filter(|unit| unit.ends_with(".service") && unit.chars().all(plain)),
            in_container: process.pid_namespace.is_some(),
        })
    }

    /// An `[[except]]` table for the group's events at `paths` that led to `targets`.
    pub fn exception(
        &self,
        paths: &BTreeSet<String>,
        targets: &BTreeSet<String>,
        reason: &str,
    ) -> String {
        let kind = match self.subject {
            Subject::Culprit(_) => event::RACES,
            Subject::Call(_) => event::CALLS,
            Subject::Secret => event::SECRETS,
        };
        let mut lines = vec!["[[except]]".to_owned(), format!("kind = \"{kind}\"")];
        let mut list = |key: &str, values: Vec<String>| {
            let quoted: Vec<_> = values.iter().map(|value| quote(value)).collect();
            lines.extend((!quoted.is_empty()).then(|| format!("{key} = [{}]", quoted.join(", "))));
        };
        list("rules", vec![self.rule.clone()]);
        list("programs", cover(&BTreeSet::from([self.program.clone()])));
        list("users", vec![self.user.clone()]);
        list("units", self.service.iter().cloned().collect());
        match &self.subject {
            Subject::Culprit(culprit) => list("culprits", vec![culprit.clone()]),
            Subject::Call(call) => list("calls", call.iter().cloned().collect()),
            Subject::Secret => {}
        }
        // The kernel knows where a secret goes, but not its path.
        if self.subject != Subject::Secret {
            list("under", cover(paths));
        }
        // A plant's target is the text of the link, which need not be a path at all.
        if (targets != paths || self.subject == Subject::Secret) && self.rule != "plant" {
            list("targets", cover(targets));
        }
        if self.subject == Subject::Secret && cover(targets).is_empty() {
            lines.push("# This holds for every destination. `trusted_hosts` in the secrets' policy can name one.".into());
        }
        lines.extend(self.in_container.then(|| "containers = \"only\"".to_owned()));
        lines.push(format!("reason = {}\n", quote(reason)));
        lines.join("\n")
    }
}

/// Paths, as a policy spells them, at or beneath which all of `paths` lie. None if one is cut.
fn cover(paths: &BTreeSet<String>) -> Vec<String> {
    if paths.iter().any(|path| path.starts_with(ELLIPSIS) || !path.starts_with('/')) {
        return Vec::new();
    }
    let is_listed = |above: &Path| above.to_str().is_some_and(|above| paths.contains(above));
    let mut cover: Vec<&str> = paths.iter().map(String::as_str).collect();
    cover.retain(|path| !Path::new(path).ancestors().skip(1).any(is_listed));
    if cover.len() > LISTED_PATHS {
        let holds_all = |above: &&Path| paths.iter().all(|path| Path::new(path).starts_with(above));
        let shared = Path::new(cover[0]).ancestors().find(holds_all).and_then(Path::to_str);
        match shared {
            Some(shared) if !is_too_wide(shared) => cover = vec![shared],
            _ => cover.truncate(MOST_PATHS),
        }
    }
    cover.into_iter().map(spell).collect()
}

/// Whether a directory holds the files of many programs, or the system's own.
pub fn is_too_wide(directory: &str) -> bool {
    let names: Vec<_> = directory.split('/').filter(|name| !name.is_empty()).collect();
    matches!(
        names[..],
        [] | [_]
            | ["var" | "home", _]
            | ["etc" | "usr" | "root" | "boot", ..]
            | ["var", "spool", _]
    )
}

/// As it would stand in `[secrets]`.
pub fn trust_entry(Trust { key, value }: &Trust) -> String {
    let value = if key == "trusted_units" { value.clone() } else { spell(value) };
    format!("{key} = [{}]", quote(&value))
}

/// Escapes what the parser would refuse or trim.
pub fn spell(path: &str) -> String {
    let (kept, spaces) = path.split_at(path.trim_end().len());
    let spaces = spaces.bytes().map(|byte| format!("\\x{byte:02x}"));
    kept.replace('*', "\\x2a") + &spaces.collect::<String>()
}

/// An event's texts have no control characters, so these two are all that TOML needs escaped.
pub fn quote(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}
