//! Files that the agent keeps by their names, whatever the grants say: secrets, and what would run
//! later. Unlike a limit, a protection needs no mount and no search, so a view can have wildcards
//! in it.

use memchr::memmem::Finder;
use sxn_policy::sandbox::{Pattern, Rights};

use super::case::Case;
use super::git::Repositories;
use super::names::{Name, within};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protection {
    /// It reads as its shadow.
    Shadow,
    /// It reads with a stand-in for each value.
    Values,
    /// A tool's settings, which read without their credentials.
    Credentials,
    /// It reads as it is, and cannot be made, changed or removed. Nor can those above.
    Guard,
    /// It can be read only if every user may read it.
    Public,
}

impl Protection {
    pub fn disguises(self) -> bool {
        matches!(self, Self::Shadow | Self::Values | Self::Credentials)
    }
}

/// A pattern that is quick to rule out. It runs at each open.
#[derive(Clone, Debug)]
struct Matcher {
    pattern: Pattern,
    literal: Finder<'static>,
}

impl Matcher {
    fn new(pattern: Pattern) -> Self {
        Self { literal: Finder::new(&pattern.literal()).into_owned(), pattern }
    }

    fn matches(&self, name: &[u8]) -> bool {
        within(name, &self.pattern.root).is_some_and(|rest| self.literal.find(rest).is_some())
            && self.pattern.matches(name)
    }
}

/// The names that some patterns match, and others do not. Each pattern's root is a name.
#[derive(Clone, Debug)]
pub struct PathSet {
    paths: Vec<Matcher>,
    except: Vec<Matcher>,
    /// That of `paths`. An exception holds only as it is spelled.
    case: Case,
}

impl PathSet {
    pub fn new(
        paths: impl IntoIterator<Item = Pattern>,
        except: impl IntoIterator<Item = Pattern>,
    ) -> Self {
        Self {
            paths: paths.into_iter().map(Matcher::new).collect(),
            except: except.into_iter().map(Matcher::new).collect(),
            case: Case::Kept,
        }
    }

    pub fn contains(&self, name: &[u8]) -> bool {
        let folded = self.case.name(name);
        self.paths.iter().any(|path| path.matches(&folded))
            && !self.except.iter().any(|path| path.matches(name))
    }

    fn leaves_out_all_in(&self, directory: &[u8]) -> bool {
        self.except.iter().any(|path| path.pattern.beneath && path.matches(directory))
    }

    /// Whether it has, or lacks, the same names in both directories.
    fn is_alike_in(&self, one: &[u8], other: &[u8]) -> bool {
        let is_alike = |pattern: &Pattern, case: Case| {
            let [one, other] = [one, other].map(|directory| pattern.reach(&case.name(directory)));
            !(one.is_above || other.is_above)
                && one.open == other.open
                && (one.matches == other.matches || !pattern.beneath)
        };
        // Where case is ignored, what moves to `Vendor` can then be reached through `vendor`.
        let excepts_alike = |Matcher { pattern, .. }: &Matcher| {
            is_alike(pattern, Case::Kept)
                && (self.case == Case::Kept || is_alike(&self.case.pattern(pattern), self.case))
        };
        self.leaves_out_all_in(one) && self.leaves_out_all_in(other)
            || self.paths.iter().all(|path| is_alike(&path.pattern, self.case))
                && self.except.iter().all(excepts_alike)
    }

    fn has_all_in(&self, directory: &[u8]) -> bool {
        let folded = self.case.name(directory);
        self.paths.iter().any(|path| path.pattern.beneath && path.matches(&folded))
            && !self.leaves_out_all_in(directory)
    }

    fn lies_beneath(&self, directory: &[u8]) -> bool {
        let folded = self.case.name(directory);
        self.paths.iter().any(|path| path.pattern.reach(&folded).is_above)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Protections {
    /// The first that has a name decides how it reads.
    pub sets: Vec<(Protection, PathSet)>,
    pub git: Repositories,
}

impl Protections {
    pub fn add(&mut self, protection: Protection, set: PathSet) {
        if !set.paths.is_empty() {
            self.sets.push((protection, set));
        }
    }

    /// Makes those that have been added hold for every spelling, if any `directories` ignore case.
    pub fn ignore_case(&mut self, directories: &[Name]) {
        if directories.is_empty() {
            return;
        }
        let case = Case::Ignored;
        for (_, set) in &mut self.sets {
            set.case = case;
            for path in &mut set.paths {
                *path = Matcher::new(case.pattern(&path.pattern).into_owned());
            }
        }
        self.git.ignore_case(directories);
    }

    pub fn is_empty(&self) -> bool {
        self.sets.is_empty() && self.git.roots.is_empty()
    }

    /// Those of all the names that it may protect, and of the trees that it leaves out.
    pub(super) fn patterns(&self) -> impl Iterator<Item = Pattern> {
        let exceptions = self.unchangeable().flat_map(|set| &set.except);
        let trees = exceptions.filter(|matcher| matcher.pattern.beneath);
        let matchers = self.unchangeable().flat_map(|set| &set.paths).chain(trees);
        matchers.map(|matcher| matcher.pattern.clone()).chain(self.git.patterns())
    }

    fn first(&self, name: &[u8], counts: fn(Protection) -> bool) -> Option<Protection> {
        let mut sets = self.sets.iter().filter(|(protection, _)| counts(*protection));
        sets.find(|(_, set)| set.contains(name)).map(|(protection, _)| *protection)
    }

    fn unchangeable(&self) -> impl Iterator<Item = &PathSet> {
        let sets = self.sets.iter().filter(|(protection, _)| *protection != Protection::Public);
        sets.map(|(_, set)| set)
    }

    pub fn disguise(&self, name: &[u8]) -> Option<Protection> {
        self.first(name, Protection::disguises)
    }

    pub fn is_guarded(&self, name: &[u8]) -> bool {
        self.first(name, |protection| protection == Protection::Guard).is_some()
    }

    pub fn must_be_public(&self, name: &[u8]) -> bool {
        self.first(name, |protection| protection == Protection::Public).is_some()
    }

    /// The rights that it takes from a name.
    pub fn taken(&self, name: &[u8]) -> Rights {
        let by_git = self.git.taken(name);
        // A repository's configuration is in a set too, for its credentials.
        if self.git.is_configuration(name) && !by_git.is_empty() {
            return by_git;
        }
        if self.unchangeable().any(|set| set.contains(name)) { Rights::CHANGE } else { by_git }
    }

    /// Whether only a file of this name is protected, so that a directory may come and go.
    pub fn allows_directory(&self, name: &[u8]) -> bool {
        self.git.allows_directory(name) && !self.unchangeable().any(|set| set.has_all_in(name))
    }

    /// Whether a link of this name would lead a protected name to an unprotected file.
    pub fn takes_no_link(&self, name: &[u8]) -> bool {
        self.git.takes_no_link(name) || self.unchangeable().any(|set| set.lies_beneath(name))
    }

    /// Whether nothing in a directory gains or loses a protection by its move.
    ///
    /// `list` gives all the names in it, unless they are too many. That is enough only on the way
    /// to where nothing is protected, since no protected name can be made in it meanwhile.
    pub fn allows_move(
        &self,
        from: &[u8],
        to: &[u8],
        list: impl FnOnce() -> Option<Vec<Name>>,
    ) -> bool {
        let differing: Vec<_> =
            self.unchangeable().filter(|set| !set.is_alike_in(from, to)).collect();
        if !self.git.allows_move(from, to) || !differing.iter().all(|set| set.leaves_out_all_in(to))
        {
            return false;
        }
        let is_protected = |name: &Name| differing.iter().any(|set| set.contains(name));
        differing.is_empty() || list().is_some_and(|names| !names.iter().any(is_protected))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn patterns() -> impl Strategy<Value = Vec<Pattern>> {
        let pattern = r"(/[ab]){0,2}(/(\*|\*\*|a\*))?(/[ab]){0,2}(/\.)?";
        prop::collection::vec(
            pattern.prop_filter_map("empty", |text| Pattern::parse(&text).ok()),
            0..3,
        )
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(5000))]

        #[test]
        fn an_allowed_move_changes_no_protection(
            (paths, except) in (patterns(), patterns()),
            (from, to) in ("(/[ab]){1,2}", "(/[ab]){1,2}"),
            rest in "(/[ab]){1,3}",
        ) {
            let mut protections = Protections::default();
            protections.add(Protection::Guard, PathSet::new(paths.clone(), except.clone()));
            let [before, after] = [&from, &to].map(|directory| format!("{directory}{rest}").into_bytes());
            let has = |all: &[Pattern]| all.iter().any(|pattern| pattern.matches(&before));
            prop_assert_eq!(protections.taken(&before).is_empty(), !has(&paths) || has(&except));
            if protections.allows_move(from.as_bytes(), to.as_bytes(), || Some(vec![before.clone()])) {
                prop_assert_eq!(protections.taken(&before), protections.taken(&after));
            }
        }

        #[test]
        fn where_case_is_ignored_no_other_spelling_undoes_that(
            (paths, except) in (patterns(), patterns()),
            (from, to) in ("(/[abAB]){1,2}", "(/[abAB]){1,2}"),
            rest in "(/[ab]){1,3}",
        ) {
            let mut protections = Protections::default();
            protections.add(Protection::Guard, PathSet::new(paths, except));
            protections.ignore_case(&[Name::new()]);
            let taken = |directory: &str| {
                protections.taken(format!("{directory}{rest}").to_lowercase().as_bytes())
            };
            if protections.allows_move(from.as_bytes(), to.as_bytes(), || None) {
                prop_assert_eq!(taken(&from), taken(&to));
            }
        }
    }
}
