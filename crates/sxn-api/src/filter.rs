//! Picks events.

use globset::{GlobBuilder, GlobMatcher};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::event::Event;

/// The longest pattern that a filter takes.
pub const PATTERN_BYTES: usize = 1024;

/// Every condition that is given must hold.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Filter {
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub kind: Option<String>,
    pub rule: Option<String>,
    pub action: Option<String>,
    /// The name or uid of the process's user or of the culprit.
    pub user: Option<String>,
    /// A pattern for the unit.
    pub unit: Option<String>,
    /// A pattern for the path or the target. `*` matches slashes too.
    pub path: Option<String>,
}

pub struct Matcher {
    filter: Filter,
    unit: Option<GlobMatcher>,
    path: Option<GlobMatcher>,
}

impl Filter {
    pub fn compile(self) -> Result<Matcher, String> {
        let glob = |pattern: &Option<String>| {
            let Some(pattern) = pattern else { return Ok(None) };
            if pattern.len() > PATTERN_BYTES || pattern.matches('{').count() > 16 {
                return Err(format!(
                    "a pattern may have at most {PATTERN_BYTES} bytes and 16 pairs of braces"
                ));
            }
            let glob = GlobBuilder::new(pattern).backslash_escape(false).build();
            glob.map(|glob| Some(glob.compile_matcher())).map_err(|error| error.to_string())
        };
        Ok(Matcher { unit: glob(&self.unit)?, path: glob(&self.path)?, filter: self })
    }
}

impl Matcher {
    pub fn matches(&self, event: &Event) -> bool {
        let Filter { since, until, kind, rule, action, user, .. } = &self.filter;
        let is = |wanted: &Option<String>, value: &str| {
            wanted.as_ref().is_none_or(|wanted| wanted.eq_ignore_ascii_case(value))
        };
        let any = |glob: &Option<GlobMatcher>, values: &[Option<&String>]| {
            glob.as_ref()
                .is_none_or(|glob| values.iter().flatten().any(|value| glob.is_match(value)))
        };
        let process = event.process.as_ref();
        since.is_none_or(|since| event.time >= since)
            && until.is_none_or(|until| event.time <= until)
            && is(kind, &event.kind)
            && is(rule, &event.rule)
            && is(action, &event.action)
            && user.as_ref().is_none_or(|user| involves(event, user))
            && any(&self.unit, &[process.and_then(|process| process.unit.as_ref())])
            && any(&self.path, &[event.path.as_ref(), event.target.as_ref()])
    }
}

fn involves(event: &Event, user: &str) -> bool {
    let is =
        |uid: u32, name: &Option<String>| user.parse() == Ok(uid) || name.as_deref() == Some(user);
    event.culprit.as_ref().is_some_and(|culprit| is(culprit.uid, &culprit.user))
        || event
            .process
            .as_ref()
            .is_some_and(|process| is(process.euid, &process.user) || is(process.uid, &None))
}
