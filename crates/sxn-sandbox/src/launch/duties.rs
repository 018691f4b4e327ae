//! What the agent has to do for a plan under an engine, and the rules by which it does that.

use std::path::Path;

use sxn_policy::sandbox::{Pattern, Rights};

use super::Way;
use super::scratch::Scratch;
use crate::agent::Watch;
use crate::plan::layout::Mount;
use crate::plan::protections::Protections;
use crate::plan::rules::Rules;
use crate::plan::{PTMX, PTS, Plan, SHM, names};

/// Whether a limit takes something from a grant around it.
fn is_exposed(plan: &Plan, limit: &Pattern, taken: Rights) -> bool {
    !(plan.rules.inherited(names::split(&limit.root).0) & taken).is_empty()
}

pub fn watch(plan: &Plan, way: &Way, protections: &Protections, lists_refusals: bool) -> Watch {
    let given = &plan.given;
    let hides = given.hide.iter().any(|limit| is_exposed(plan, limit, Rights::ALL));
    match way {
        Way::Delegate(_) => Watch::Everything,
        _ if hides || lists_refusals || !protections.is_empty() => Watch::Opens,
        _ if given.readonly.iter().any(|limit| is_exposed(plan, limit, Rights::CHANGE)) => {
            Watch::Changes
        }
        _ => Watch::Nothing,
    }
}

/// The plan's rules, with what a view has of its own.
pub fn view_rules(plan: &Plan, way: &Way) -> Rules {
    let mut rules = Rules { is_in_view: true, ..plan.rules.clone() };
    let Way::View(layout) = way else { return rules };
    if layout.mounts.get(SHM) == Some(&Mount::Shm) {
        rules.grants.push((Pattern::tree(SHM), Rights::READ | Rights::CHANGE));
    }
    if layout.mounts.get(PTS) == Some(&Mount::Pts) {
        rules.grants.push((Pattern::tree(PTS), Rights::READ | Rights::WRITE));
        rules.links.insert(PTMX.to_vec(), b"pts/ptmx".to_vec());
    }
    rules
}

/// The plan's rules with what the delegate engine adds, and the directory that is its /dev/shm.
pub fn delegated_rules(plan: &Plan) -> (Rules, Option<Scratch>) {
    let mut rules = plan.rules.clone();
    let shm = if plan.has_own_shm() { Scratch::new(Path::new("/dev/shm")).ok() } else { None };
    if let Some(shm) = &shm {
        rules.remaps.insert(SHM.to_vec(), shm.name.clone());
        rules.grants.push((Pattern::tree(SHM), Rights::READ | Rights::CHANGE));
    }
    rules.grants.push((Pattern::tree(PTMX), Rights::READ | Rights::WRITE));
    rules.ways.insert(PTS.to_vec());
    (rules, shm)
}
