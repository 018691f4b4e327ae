//! Names that come and go outside, such as an editor's swap file or git's `index.lock`. One that
//! has gone again by the commit, and that the transaction has not met, is no conflict.

use std::collections::HashMap;
use std::hash::Hash;

use crate::plan::Obstacle;

/// `N` is a name.
pub struct Transients<N> {
    /// By the key that the transaction holds: the name's own, or its directory's.
    all: HashMap<(u64, N), Transient>,
}

struct Transient {
    /// It names the process that has made the name.
    conflict: Obstacle,
    is_present: bool,
}

impl<N> Default for Transients<N> {
    fn default() -> Self {
        Self { all: HashMap::new() }
    }
}

impl<N: Eq + Hash> Transients<N> {
    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn came(&mut self, name: N, conflict: Obstacle) {
        self.all.insert((conflict.subject.0, name), Transient { conflict, is_present: true });
    }

    /// The name goes, or gets another file. That is a conflict unless it has come from outside.
    pub fn changed(&mut self, name: N, is_present: bool, conflict: Obstacle) -> Option<Obstacle> {
        let Some(known) = self.all.get_mut(&(conflict.subject.0, name)) else {
            return Some(conflict);
        };
        known.is_present = is_present;
        None
    }

    /// The transaction lists the directory with this key, and so meets what is there now.
    pub fn listed(&self, directory: u64) -> impl Iterator<Item = Obstacle> {
        let met =
            self.all.iter().filter(move |((key, _), one)| *key == directory && one.is_present);
        met.map(|(_, one)| one.conflict.clone())
    }

    /// Those that are still there. A note comes before its change, which can then fail.
    pub fn remaining(&self, exists: impl Fn(&N) -> bool) -> Vec<Obstacle> {
        let left = self.all.iter().filter(|((_, name), one)| one.is_present || exists(name));
        let mut left: Vec<_> = left.map(|(_, one)| one.conflict.clone()).collect();
        left.sort_by(|one, other| one.cause.cmp(&other.cause));
        left
    }

    pub fn forget_gone(&mut self, exists: impl Fn(&N) -> bool) {
        self.all.retain(|(_, name), one| one.is_present || exists(name));
    }

    pub fn all(&self) -> impl Iterator<Item = &Obstacle> {
        self.all.values().map(|one| &one.conflict)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        /// A name is made if it is missing, and removed otherwise. `None` lists the directory.
        #[test]
        fn no_conflict_means_that_every_listing_was_the_first(
            first: [bool; 3],
            steps in vec(proptest::option::weighted(0.8, 0..3usize), 0..12),
        ) {
            let mut present = first;
            let mut transients = Transients::default();
            let mut has_conflict = false;
            let mut listings = BTreeSet::from([first]);
            for step in &steps {
                let conflict = Obstacle::vague("").about(7, 0);
                let Some(name) = *step else {
                    listings.insert(present);
                    has_conflict |= transients.listed(7).next().is_some();
                    continue;
                };
                present[name] = !present[name];
                if present[name] {
                    transients.came(name, conflict);
                } else {
                    has_conflict |= transients.changed(name, false, conflict).is_some();
                }
            }
            listings.insert(present);
            has_conflict |= !transients.remaining(|name| present[*name]).is_empty();
            let is_old_one_touched = steps.iter().flatten().any(|name| first[*name]);
            prop_assert_eq!(has_conflict, listings.len() > 1 || is_old_one_touched);
        }
    }
}
