//! From the arguments that were seen to rules for them.

use std::collections::{BTreeMap, BTreeSet};

use nix::libc::{O_EXCL, PROT_EXEC};
use sxn_api::text::{ELLIPSIS, unescape};
use sxn_common::limits::{NAME_BYTES, WILDCARDS};
use sxn_policy::calls::meta::Meta;
use sxn_policy::calls::model::{CallSet, Constraint, Constraints, Pattern};
use sxn_policy::source::LIST_ENTRIES;
use sxn_syscalls::{Call, Kind, by_name};

use crate::recording;

/// Constrained even if no meta-policy says so: they matter most, and seldom differ between runs.
const USUAL: [(&str, &str); 3] = [("execve", "path"), ("execveat", "path"), ("socket", "domain")];
/// An argument with more values than this is not a constant.
const VALUES: usize = 64;
/// More files than this in one directory stand for any there.
const FILES: usize = 8;

/// A site that has never made memory executable may not.
pub fn at_site(call: &Call, values: &[u64]) -> Constraints {
    let mask = PROT_EXEC as u64;
    let position =
        call.position("prot").filter(|at| values.get(*at).is_some_and(|prot| prot & mask == 0));
    position
        .map(|at| (at, Constraint::Values { mask, negated: false, values: [0].into() }))
        .into_iter()
        .collect()
}

#[derive(Default)]
struct Seen {
    values: BTreeSet<u64>,
    /// The files' names by their directory. `None` stands for any.
    paths: BTreeMap<Vec<u8>, Option<BTreeSet<Vec<u8>>>>,
}

/// By call, for each argument.
#[derive(Default)]
pub struct Observed(BTreeMap<&'static Call, [Seen; 6]>);

impl Seen {
    fn add_path(&mut self, path: &[u8], is_temporary: bool) {
        let Some(slash) = path.iter().rposition(|byte| *byte == b'/') else { return };
        let names = self.paths.entry(path[..slash].to_vec()).or_insert(Some(BTreeSet::new()));
        names.iter_mut().for_each(|names| _ = names.insert(path[slash + 1..].to_vec()));
        names.take_if(|names| is_temporary || names.len() > FILES);
    }

    /// With at most `depth` directories spelled out, and `**` for the rest.
    fn patterns(&self, depth: usize) -> BTreeSet<Pattern> {
        let mut patterns = BTreeSet::new();
        for (directory, names) in &self.paths {
            let parts: Vec<_> = directory.split(|byte| *byte == b'/').collect();
            let is_pid = |part: &[u8]| {
                parts.get(1) == Some(&&b"proc"[..]) && part.iter().all(u8::is_ascii_digit)
            };
            let harmless = |part: &[u8]| {
                part.iter().map(|byte| if *byte == b'*' { b'?' } else { *byte }).collect()
            };
            let spelled = parts[1..]
                .iter()
                .take(depth)
                .map(|part| if is_pid(part) { b"*".to_vec() } else { harmless(part) });
            let start: Vec<_> =
                spelled.flat_map(|part: Vec<u8>| [&b"/"[..], &part].concat()).collect();
            let wild =
                |end: &[u8]| Pattern { bytes: [&start, &b"/"[..], end].concat(), wild: true };
            match names {
                _ if parts.len() - 1 > depth => _ = patterns.insert(wild(b"**")),
                None => _ = patterns.insert(wild(b"*")),
                Some(names) if start.contains(&b'*') => {
                    patterns.extend(names.iter().map(|name| wild(&harmless(name))))
                }
                Some(names) => {
                    let exact = |name: &Vec<u8>| Pattern {
                        bytes: [directory, &b"/"[..], name].concat(),
                        wild: false,
                    };
                    patterns.extend(names.iter().map(exact));
                }
            }
        }
        patterns
    }
}

impl Observed {
    pub fn add(&mut self, call: &'static Call, made: &recording::RecordedCall) {
        let all = self.0.entry(call).or_default();
        for ((seen, argument), value) in all.iter_mut().zip(&call.arguments).zip(&made.values) {
            if seen.values.len() <= VALUES {
                seen.values.insert(value & argument.kind.mask());
            }
        }
        // Such a name is usually made up for the occasion.
        let flags = if call.name.starts_with("open") { call.position("flags") } else { None };
        let is_temporary = flags
            .and_then(|at| made.values.get(at))
            .is_some_and(|flags| flags & O_EXCL as u64 != 0);
        for (position, path) in call.paths().zip(&made.paths) {
            if let Some(path) = path.as_ref().filter(|path| !path.starts_with(ELLIPSIS)) {
                all[position].add_path(&unescape(path), is_temporary);
            }
        }
    }

    pub fn has(&self, call: &Call) -> bool {
        self.0.contains_key(call)
    }

    /// `None` if nothing was seen, or too much.
    pub fn constraint(&self, call: &Call, position: usize) -> Option<Constraint> {
        let seen = &self.0.get(call)?[position];
        let kind = call.arguments[position].kind;
        if !matches!(kind, Kind::Path) {
            let values =
                Some(seen.values.clone()).filter(|values| (1..=VALUES).contains(&values.len()))?;
            return Some(Constraint::Values { mask: kind.mask(), negated: false, values });
        }
        let fits = |patterns: &BTreeSet<Pattern>| {
            let mut wild = patterns.iter().filter(|pattern| pattern.wild);
            (1..=LIST_ENTRIES).contains(&patterns.len())
                && wild.clone().count() <= WILDCARDS
                && wild.all(|pattern| pattern.bytes.len() < NAME_BYTES)
        };
        let depths = [usize::MAX].into_iter().chain((1..16).rev());
        depths.map(|depth| seen.patterns(depth)).find(fits).map(Constraint::Paths)
    }

    /// The usual ones and the meta-policy's. What it demands and was not seen is a hole.
    pub fn constraints(
        &self,
        meta: &Meta,
        listed: &CallSet,
    ) -> BTreeMap<&'static Call, Constraints> {
        let mut all = BTreeMap::<_, Constraints>::new();
        let usual = USUAL.iter().filter_map(|(call, name)| {
            by_name(call).and_then(|call| Some((call, call.position(name)?)))
        });
        for (call, position) in usual {
            if let Some(constraint) = self.constraint(call, position) {
                all.entry(call).or_default().insert(position, constraint);
            }
        }
        for (call, positions) in meta.arguments.iter().filter(|(call, _)| listed.contains(*call)) {
            let rule =
                |at: &usize| (*at, self.constraint(call, *at).unwrap_or(Constraint::Hole(0..0)));
            all.entry(call).or_default().extend(positions.iter().map(rule));
        }
        all
    }
}
