//! The part of a transaction's changes that is to be committed.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use anyhow::{Result, bail};
use sxn_api::tx::{Change, How};

use crate::plan::Obstacle;

/// Its paths are as [`crate::layout::Layer::show`] gives them. By default it is everything.
#[derive(Clone, Default)]
pub struct Selection {
    pub only: Vec<String>,
    pub except: Vec<String>,
}

/// Tells which conflicts do not concern what is selected.
pub struct Waiver {
    pub selection: Selection,
    /// The aspects of each key on which the selected changes rest.
    pub relied: HashMap<u64, u64>,
}

fn is_beneath(path: &str, top: &str) -> bool {
    Path::new(path).starts_with(top)
}

impl Selection {
    pub fn is_everything(&self) -> bool {
        self.only.is_empty() && self.except.is_empty()
    }

    fn excepts(&self, path: &str) -> bool {
        self.except.iter().any(|top| is_beneath(path, top))
    }

    pub fn includes(&self, path: &str) -> bool {
        let is_wanted = self.only.is_empty() || self.only.iter().any(|top| is_beneath(path, top));
        is_wanted && !self.excepts(path)
    }

    /// Whether something that is selected can lie beneath a directory that is not.
    pub fn leads_through(&self, directory: &str) -> bool {
        self.only.iter().any(|top| is_beneath(top, directory)) && !self.excepts(directory)
    }

    /// Refuses a path that concerns none of `known`, as after a typing error.
    pub fn check_paths<'a>(&self, known: impl Iterator<Item = &'a str> + Clone) -> Result<()> {
        for top in self.only.iter().chain(&self.except) {
            if !known.clone().any(|path| is_beneath(path, top)) {
                bail!("it has no change and no conflict at or beneath {top}");
            }
        }
        Ok(())
    }

    /// Makes sure that `part` has just those of all changes that are selected, and the new
    /// directories that hold them.
    pub fn check_split(&self, all: &[Change], part: &[Change]) -> Result<()> {
        for change in all {
            if let Some(from) = &change.from
                && self.includes(from) != self.includes(&change.path)
            {
                bail!("{from} is moved to {}, so choose both or neither", change.path);
            }
        }
        let wanted = all.iter().filter(|change| self.includes(&change.path));
        let wanted: HashSet<_> = wanted.map(|change| (&change.path, change.change)).collect();
        let is_holder = |change: &Change| {
            change.change == How::Added
                && change.r#type == "directory"
                && self.leads_through(&change.path)
        };
        let found = part.iter().filter(|change| self.includes(&change.path) || !is_holder(change));
        let found: HashSet<_> = found.map(|change| (&change.path, change.change)).collect();
        if let Some((path, _)) = wanted.symmetric_difference(&found).min() {
            bail!(
                "{path} cannot be chosen apart from a directory that is deleted or moved as a \
                 whole, or from another name of the same file"
            );
        }
        Ok(())
    }
}

impl Waiver {
    pub fn covers(&self, obstacle: &Obstacle) -> bool {
        let Some(rival) = &obstacle.rival else { return false };
        let (key, aspects) = obstacle.subject;
        let is_relied_on = self.relied.get(&key).is_some_and(|relied| relied & aspects != 0);
        !self.selection.includes(&rival.path) && !is_relied_on
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    const PATH: &str = "(/(a|b|ab)){1,3}";

    proptest! {
        /// The planner enters only the directories that are included or lead to something.
        #[test]
        fn all_that_is_included_can_be_reached(
            only in vec(PATH, 0..3),
            except in vec(PATH, 0..3),
            path in PATH,
        ) {
            let selection = Selection { only, except };
            if selection.includes(&path) {
                for above in Path::new(&path).ancestors().filter_map(Path::to_str) {
                    prop_assert!(selection.includes(above) || selection.leads_through(above));
                    prop_assert!(!selection.except.iter().any(|top| top == above));
                }
            }
        }
    }
}
