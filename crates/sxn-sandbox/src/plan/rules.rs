//! The verdicts on names, as pure functions.

use std::collections::{BTreeMap, BTreeSet};

use sxn_policy::sandbox::{Pattern, Reach, Rights};

use super::TMP;
use super::case::{Case, has_short_name};
use super::names::{Name, within};

#[derive(Clone, Debug, Default)]
pub struct Rules {
    pub grants: Vec<(Pattern, Rights)>,
    /// What `hide` and `readonly` take away.
    pub limits: Vec<(Pattern, Rights)>,
    /// From the name inside to the real one.
    pub remaps: BTreeMap<Name, Name>,
    /// The links through which rules name their paths, with their texts.
    pub links: BTreeMap<Name, Vec<u8>>,
    /// Directories that can be entered though no rule leads there.
    pub ways: BTreeSet<Name>,
    /// Set if /tmp is remapped to a directory of the run's own.
    pub has_private_tmp: bool,
    /// Set for a thread whose working directory is a view's root, and that opens files there.
    pub is_in_view: bool,
    /// Whether the limits hold for a name however it is spelled.
    pub case: Case,
    /// The directories, folded, that have been found to ignore case.
    pub without_case: Vec<Name>,
    /// Those of them in which a short name can stand for any other.
    pub with_short_names: Vec<Name>,
}

/// A grant that names something inside a limit's directory is an exception to it.
pub fn overrides(grant: &Pattern, limit: &Pattern) -> bool {
    !limit.has_wildcards()
        && within(&grant.root, &limit.root)
            .is_some_and(|rest| !rest.is_empty() || grant.has_wildcards())
}

impl Rules {
    pub fn reach(&self, limit: &Pattern, name: &[u8]) -> Reach {
        self.case.pattern(limit).reach(&self.case.name(name))
    }

    /// Whether it may lead to a file of any other name.
    pub fn is_alias(&self, name: &[u8]) -> bool {
        let mut directories = self.with_short_names.iter();
        directories
            .any(|directory| within(&self.case.name(name), directory).is_some_and(has_short_name))
    }

    /// What the limits take from `grant` at `name`.
    pub fn taken(&self, grant: &Pattern, name: &[u8]) -> Rights {
        // What has stayed in the real /tmp has only the rights of its own rule.
        if self.has_private_tmp && grant.root == TMP && self.real(name) == name {
            return Rights::ALL;
        }
        if self.is_alias(name) {
            return Rights::ALL;
        }
        let limits = self.limits.iter();
        limits
            .filter(|(limit, _)| self.reach(limit, name).matches && !overrides(grant, limit))
            .fold(Rights::NONE, |taken, (_, rights)| taken | *rights)
    }

    fn granted(&self, name: &[u8], counts: impl Fn(&Pattern) -> bool) -> Rights {
        self.grants.iter().fold(Rights::NONE, |all, (grant, rights)| {
            let adds = !all.has(*rights) && counts(grant) && grant.matches(name);
            if adds { all | (*rights - self.taken(grant, name)) } else { all }
        })
    }

    pub fn rights(&self, name: &[u8]) -> Rights {
        self.granted(name, |_| true)
    }

    /// The rights that pass on to what lies beneath `name`.
    pub fn inherited(&self, name: &[u8]) -> Rights {
        self.granted(name, |grant| grant.beneath)
    }

    /// Whether a directory or a link of this name leads to something that was given.
    pub fn is_way(&self, name: &[u8]) -> bool {
        let leads = |(grant, rights): &(Pattern, Rights)| {
            let reach = grant.reach(name);
            reach.is_above || reach.open != 0 && !(*rights - self.taken(grant, name)).is_empty()
        };
        name.is_empty()
            || self.grants.iter().any(leads)
            || self.ways.iter().chain(self.links.keys()).any(|way| within(way, name).is_some())
    }

    pub fn is_visible(&self, name: &[u8]) -> bool {
        !self.rights(name).is_empty() || self.is_way(name)
    }

    /// The path by which the agent reaches a name inside.
    pub fn host(&self, name: &[u8]) -> Name {
        if self.is_in_view { [b".", name].concat() } else { self.real(name) }
    }

    /// The real name of one inside.
    pub fn real(&self, name: &[u8]) -> Name {
        let mut remaps = self.remaps.iter().rev();
        let found = remaps.find_map(|(inside, real)| Some([real, within(name, inside)?].concat()));
        found.unwrap_or_else(|| name.to_vec())
    }

    /// The name inside of a real one. One that was given as itself keeps its own.
    pub fn inside(&self, host: Name) -> Name {
        if self.is_in_view {
            return host;
        }
        let mut remaps = self.remaps.iter();
        let found = remaps.find_map(|(inside, real)| Some([inside, within(&host, real)?].concat()));
        match found {
            Some(found) if self.rights(&host).is_empty() || self.host(&host) != host => found,
            _ => host,
        }
    }

    /// Whether a file would gain a right under another name. Whoever can read a file and write
    /// where programs run can copy it there, so `exec` is no gain.
    pub fn file_gains(&self, from: &[u8], to: &[u8]) -> bool {
        !self.rights(from).has(self.rights(to) - Rights::EXEC)
    }

    /// Whether anything that might lie in a directory would gain a right, or pass a limit, by its
    /// move.
    pub fn directory_gains(&self, from: &[u8], to: &[u8]) -> bool {
        let kept = self.inherited(from) | Rights::EXEC;
        let limit_differs = |(limit, _): &(Pattern, Rights)| {
            let [from, to] = [from, to].map(|name| self.reach(limit, name));
            from.is_above || to.is_above || from.open != to.open || from.matches && !to.matches
        };
        let grant_adds = |(grant, rights): &(Pattern, Rights)| {
            // A limit on the directory alone takes nothing from what is in it.
            let is_taken = |(limit, taken): &(Pattern, Rights)| {
                limit.beneath
                    && limit.matches(to)
                    && !overrides(grant, limit)
                    && (kept | *taken).has(*rights)
            };
            let covers = grant.beneath && grant.matches(to) && !self.limits.iter().any(is_taken);
            let [from, to] = [from, to].map(|name| grant.reach(name));
            !kept.has(*rights) && (covers || to.is_above || to.open & !from.open != 0)
        };
        self.file_gains(from, to)
            || self.limits.iter().any(limit_differs)
            || self.grants.iter().any(grant_adds)
    }

    /// Whether a link of this name would lead a rule elsewhere in the next run, with nothing to
    /// show that it is not the user's own.
    pub fn takes_no_link(&self, name: &[u8]) -> bool {
        let is_own = |grant: &Pattern| grant.root == name;
        !self.granted(name, |grant| !is_own(grant)).has(Rights::WRITE)
    }

    /// Whether a view would have a mount at this name or beneath it, which keeps it in its place.
    pub fn is_fixed(&self, name: &[u8]) -> bool {
        self.remaps.keys().any(|inside| within(inside, name).is_some())
            || self.limits.iter().any(|(limit, _)| self.reach(limit, name).is_above)
    }
}
