//! Which files the policies and `secret add` name as secrets, and who may read them.

use std::collections::BTreeMap;

use sxn_api::secrets::Reader;
use sxn_api::text::unescape;
use sxn_policy::secrets::trust::Trusted;
use sxn_policy::secrets::{Pattern, matches};
use sxn_twin::Scrubber;

use crate::policies::Desired;

#[derive(Clone, PartialEq)]
struct PolicyPatterns {
    bit: u64,
    patterns: Vec<Pattern>,
    /// The forms of those, and of what the policy excludes.
    forms: Vec<Vec<u8>>,
    excluded: Vec<Vec<u8>>,
}

#[derive(Clone, Default, PartialEq)]
pub struct Naming {
    policies: Vec<PolicyPatterns>,
    /// The bit of each file that has been added, by its path.
    pub files: BTreeMap<String, u64>,
    /// Whom each policy that is in force trusts, by its bit.
    pub trusted: BTreeMap<u64, Trusted>,
}

fn spellings<'a>(
    patterns: impl IntoIterator<Item = &'a Pattern>,
    desired: &Desired,
) -> Vec<Pattern> {
    patterns.into_iter().flat_map(|pattern| pattern.spellings(&*desired.facts)).collect()
}

fn forms(patterns: &[Pattern]) -> Vec<Vec<u8>> {
    patterns.iter().flat_map(Pattern::forms).collect()
}

/// The policies' own scrubbers, in the order in which they are tried.
pub fn scrubbers(desired: &Desired) -> Vec<Scrubber> {
    let mut all = Vec::new();
    for one in desired.policies.schedule() {
        for (pattern, command) in one.policy.secrets.iter().flat_map(|secrets| &secrets.scrubbers) {
            let forms = forms(&spellings([pattern], desired));
            all.push(Scrubber { bit: one.standing.bit, forms, command: command.clone() });
        }
    }
    all
}

impl Naming {
    pub fn new(desired: &Desired) -> Self {
        let set = &desired.policies;
        let mut naming = Self::default();
        for one in set.schedule() {
            let Some(secrets) = &one.policy.secrets else { continue };
            // A timed policy comes after the one that it stands in for.
            naming.trusted.insert(one.standing.bit, Trusted::new(secrets, &*desired.facts));
            let patterns =
                spellings(secrets.paths.iter().chain(&one.standing.directories), desired);
            naming.policies.push(PolicyPatterns {
                bit: one.standing.bit,
                forms: forms(&patterns),
                excluded: forms(&spellings(&secrets.exclude, desired)),
                patterns,
            });
        }
        for added in set.added().filter(|added| !added.is_directory) {
            naming.files.insert(added.path.clone(), set.bit_of(set.policy_of(added)));
        }
        naming
    }

    /// The policies that name this path.
    pub fn of(&self, path: &str) -> u64 {
        let bytes = unescape(path);
        let is_in = |forms: &[Vec<u8>]| forms.iter().any(|form| matches(form, &bytes));
        let mut bits = self.files.get(path).copied().unwrap_or(0);
        for policy in &self.policies {
            if is_in(&policy.forms) && !is_in(&policy.excluded) {
                bits |= policy.bit;
            }
        }
        bits
    }

    /// Those of the policies in force that name none of `paths` any more, if there are any paths.
    pub fn lost_by<'a>(&self, paths: impl Iterator<Item = &'a str>) -> u64 {
        let in_force = self.policies.iter().fold(0, |all, policy| all | policy.bit);
        let named = paths.map(|path| self.of(path)).reduce(|all, bits| all | bits);
        named.map_or(0, |named| in_force & !named)
    }

    /// The policies that trust `reader`.
    pub fn trusting(&self, reader: &Reader) -> u64 {
        self.trusted.iter().filter(|(_, trusted)| trusted.has(reader)).map(|(bit, _)| bit).sum()
    }

    pub fn patterns(&self) -> impl Iterator<Item = &Pattern> {
        self.policies.iter().flat_map(|policy| &policy.patterns)
    }

    pub fn has_same_patterns(&self, other: &Self) -> bool {
        self.policies == other.policies
    }
}
