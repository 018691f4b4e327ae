//! What may be run under the delegate engine. The agent cannot perform an `execve`, so Landlock
//! judges it, and Landlock knows only whole trees and single files.

use rustix::fs::FileType;
use sxn_policy::sandbox::{Pattern, Rights};

use super::names::{self, Name, within};
use super::rules::{Rules, overrides};
use super::{DEV, PROC, TMP};

/// Names that are looked at for one policy.
const SEARCH: usize = 200_000;

struct Search<'a> {
    rules: &'a Rules,
    grant: &'a Pattern,
    left: &'a mut usize,
    found: &'a mut Vec<Name>,
}

impl Search<'_> {
    /// Adds what the grant covers of `name`, and tells whether that is all of it.
    fn visit(&mut self, name: &[u8], kind: FileType) -> Result<bool, String> {
        let too_many = || {
            format!(
                "exec {} takes a search of more than {SEARCH} names: start its pattern, and those of `hide`, further down",
                self.grant
            )
        };
        *self.left = self.left.checked_sub(1).ok_or_else(too_many)?;
        let reach = self.grant.reach(name);
        // A link is judged by what it leads to, and nothing in /proc is a program.
        if kind == FileType::Symlink || name == PROC {
            return Ok(true);
        } else if self.rules.taken(self.grant, name).has(Rights::EXEC) {
            return Ok(false);
        }
        let is_directory = kind == FileType::Directory;
        let is_whole = reach.matches && (self.grant.beneath || !is_directory);
        let may_hide = |(limit, taken): &(Pattern, Rights)| {
            let reach = limit.reach(name);
            taken.has(Rights::EXEC)
                && !overrides(self.grant, limit)
                && (reach.is_above || reach.open != 0)
        };
        let hiders: Vec<_> =
            self.rules.limits.iter().filter(|limit| is_directory && may_hide(limit)).collect();
        let before = self.found.len();
        if is_directory && (reach.open != 0 || is_whole && !hiders.is_empty()) {
            // What is hidden by its name must stay so if it appears later.
            let mut has_all = hiders.iter().all(|(limit, _)| !limit.reach(name).is_above);
            for (entry, kind) in names::entries(name).unwrap_or_default() {
                has_all &= self.visit(&entry, kind)?;
            }
            if !(is_whole && has_all) {
                return Ok(false);
            }
        }
        if is_whole {
            self.found.truncate(before);
            self.found.push(name.to_vec());
        }
        Ok(is_whole)
    }
}

pub fn find(rules: &Rules) -> Result<Vec<Name>, String> {
    let mut found = Vec::new();
    let mut left = SEARCH;
    for (grant, _) in rules.grants.iter().filter(|(_, rights)| rights.has(Rights::EXEC)) {
        // A private /tmp runs programs under its real name, which has a grant of its own.
        let is_private = |name: &[u8]| rules.has_private_tmp && within(name, TMP).is_some();
        if is_private(&grant.root) && grant.root == TMP {
            continue;
        }
        let is_remapped = |inside: &&Name| {
            within(inside, DEV).is_none()
                && !is_private(inside)
                && grant.reach(inside) != Default::default()
        };
        if let Some(inside) = rules.remaps.keys().find(is_remapped) {
            return Err(format!("remap {} lies where programs may run", names::shown(inside)));
        }
        if let Some(kind) = names::kind(&grant.root) {
            Search { rules, grant, left: &mut left, found: &mut found }.visit(&grant.root, kind)?;
        }
    }
    Ok(found)
}
