//! An earlier run may have left a link where a rule expects a path, and this run may take one away.

use sxn_policy::sandbox::{Pattern, Rights};

use super::names::{Name, shown};
use super::rules::Rules;
use crate::Unenforceable;

/// What a path in a policy is for.
#[derive(Clone, Copy)]
pub enum Purpose {
    Grant(Rights),
    /// A remap or a socket, which no other rule can vouch for.
    Passage,
    Limit,
    /// It gives nothing.
    Place,
}

/// A path in a policy, with its links followed.
pub struct Resolved {
    pub pattern: Pattern,
    pub purpose: Purpose,
    pub links: Vec<Name>,
}

/// A link that the sandbox can change counts only in a grant that the other rules give anyway.
pub fn check(rules: &Rules, paths: &[Resolved]) -> Result<(), Unenforceable> {
    // A limit that has been led astray must not clear a link.
    let unlimited = Rules { limits: Vec::new(), ..rules.clone() };
    let can_change = |link: &&Name| {
        let rights = unlimited.rights(link) | unlimited.rights(&rules.inside(link.to_vec()));
        !(rights & Rights::CHANGE).is_empty()
    };
    let mut others = Rules { grants: Vec::new(), ..rules.clone() };
    let mut suspects = Vec::new();
    for path in paths {
        match (path.links.iter().find(can_change), path.purpose) {
            (Some(link), _) => suspects.push((link, path)),
            (None, Purpose::Grant(rights)) => others.grants.push((path.pattern.clone(), rights)),
            (None, _) => {}
        }
    }
    let harmful = suspects.into_iter().find(|(_, path)| match path.purpose {
        Purpose::Grant(rights) => !others.inherited(&path.pattern.root).has(rights),
        Purpose::Passage | Purpose::Limit => true,
        Purpose::Place => false,
    });
    harmful.map_or(Ok(()), |(link, path)| {
        Err(Unenforceable(format!(
            "{} is a link that the sandbox itself could have made, and could change; \
             if you mean {}, where it leads, name that instead",
            shown(link),
            shown(&path.pattern.root)
        )))
    })
}
