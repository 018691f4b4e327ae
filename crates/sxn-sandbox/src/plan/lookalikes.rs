//! Names that miss a rule with wildcards only by their spelling, as `.ENV` misses `**/.env`. No
//! search finds every directory beneath a wildcard that ignores case, so the agent looks at the
//! directories of such a name when it is used.

use std::collections::BTreeMap;

use memchr::memmem::Finder;
use sxn_policy::sandbox::Pattern;

use super::case::{Case, has_short_name};
use super::names::{self, Name, within};
use super::protections::Protections;
use super::rules::Rules;

/// A pattern without its root.
#[derive(Debug)]
struct Tail {
    spelled: Pattern,
    folded: Pattern,
    /// Without this in a folded name, neither pattern gets anywhere.
    start: Finder<'static>,
}

impl Tail {
    fn new(pattern: &Pattern) -> Self {
        let spelled = pattern.at(Name::new());
        let folded = Case::Ignored.pattern(&spelled).into_owned();
        let start = Finder::new(&folded.first_literal()).into_owned();
        Self { spelled, folded, start }
    }

    fn depends_on_case(&self, rest: &[u8], folded: &[u8]) -> bool {
        self.start.find(folded).is_some() && self.folded.reach(folded) != self.spelled.reach(rest)
    }
}

/// The patterns that have one root.
#[derive(Debug, Default)]
struct Tails {
    /// Those that folding changes, such as `**/AGENTS.md`.
    changed: Vec<Tail>,
    unchanged: Vec<Tail>,
}

impl Tails {
    fn add(&mut self, tail: Tail) {
        let all = if tail.folded == tail.spelled { &mut self.unchanged } else { &mut self.changed };
        if !all.iter().any(|known| known.spelled == tail.spelled) {
            all.push(tail);
        }
    }

    fn has_lookalike(&self, rest: &[u8]) -> bool {
        let folded = Case::Ignored.name(rest);
        let depends = |tail: &Tail| tail.depends_on_case(rest, &folded);
        has_short_name(rest)
            || self.changed.iter().any(depends)
            || *folded != *rest && self.unchanged.iter().any(depends)
    }
}

#[derive(Debug, Default)]
pub struct Lookalikes {
    by_root: BTreeMap<Name, Tails>,
}

impl Lookalikes {
    pub fn new(rules: &Rules, protections: &Protections) -> Self {
        // The rules then hold for every spelling already.
        if rules.case == Case::Ignored {
            return Self::default();
        }
        let limits = rules.limits.iter().map(|(limit, _)| limit.clone());
        Self::of(limits.chain(protections.patterns()))
    }

    fn of(patterns: impl IntoIterator<Item = Pattern>) -> Self {
        let mut by_root: BTreeMap<Name, Tails> = BTreeMap::new();
        for pattern in patterns.into_iter().filter(Pattern::has_wildcards) {
            by_root.entry(pattern.root.clone()).or_default().add(Tail::new(&pattern));
        }
        Self { by_root }
    }

    /// For a lookalike, how many of its last parts have to be stored as they are spelled.
    pub fn depth(&self, name: &[u8]) -> Option<usize> {
        self.by_root.iter().find_map(|(root, tails)| {
            let rest = within(name, root)?;
            tails.has_lookalike(rest).then(|| names::parts(rest).count())
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn only_a_name_that_misses_by_its_spelling_is_one() {
        let texts = ["/P/**/.env", "/P/**/AGENTS.md", "/P/**/.ssh/id_*", "/P/fixed"];
        let lookalikes = Lookalikes::of(texts.map(|text| Pattern::parse(text).unwrap()));
        let depth = |name: &str| lookalikes.depth(name.as_bytes());
        for name in ["/P/a/.ENV", "/P/a/.env.", "/P/a/ENV~1", "/P/a/agents.md", "/P/a/.SSH"] {
            assert_eq!(depth(name), Some(2), "{name}");
        }
        for name in ["/P", "/P/A/.env", "/P/AGENTS.md", "/P/README.md", "/P/FIXED", "/q/.ENV"] {
            assert_eq!(depth(name), None, "{name}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(5000))]

        #[test]
        fn no_shortcut_hides_a_difference(
            text in r"/r/(\*|\*\*|[aA]\*|\*[bB]|\?)(/([aAbB]{1,2}|\*\*|\*a)){0,2}(/\.)?",
            name in "/r(/[aAbB]{1,2}){0,4}",
        ) {
            let pattern = Pattern::parse(&text).unwrap();
            let name = name.as_bytes();
            let folded = Case::Ignored.pattern(&pattern).reach(&Case::Ignored.name(name));
            let differs = folded != pattern.reach(name);
            prop_assert_eq!(Lookalikes::of([pattern]).depth(name).is_some(), differs);
        }
    }
}
