//! Adds the calls that the recorded programs can make on paths that no run took, such as after an
//! error.

use std::collections::BTreeSet;

use sxn_common::calls::NameHasher;
use sxn_policy::calls::meta::Meta;
use sxn_policy::calls::model::{CallSet, Calls, Object};
use sxn_policy::model::Path;
use sxn_syscalls::{by_name, groups};

use crate::analysis::{Files, analyze};
use crate::elf::root::{Root, from_bytes};

/// A program that has used no call of such a group is not given one.
const WITHHELD: [&[&str]; 5] = [
    &["execve", "execveat"],
    groups::SET_IDS,
    &["ptrace", "process_vm_readv", "process_vm_writev"],
    &["mount", "umount2", "fsopen", "fsmount", "move_mount", "open_tree", "pivot_root"],
    &["bpf", "init_module", "finit_module", "kexec_load"],
];

/// A site that `objects` has keeps its own rules.
pub fn merge(objects: &mut Vec<Object>, analysed: Vec<Object>) {
    let name = |object: &Object| NameHasher::of(0, &object.path);
    for new in analysed {
        if let Some(own) = objects.iter_mut().find(|own| own.sha256 == new.sha256) {
            new.sites.into_iter().for_each(|(key, site)| _ = own.sites.entry(key).or_insert(site));
        } else if objects.iter().all(|own| name(own) != name(&new)) {
            objects.push(new);
        }
    }
}

/// Gives a note for the user.
pub fn add(root: &Root, programs: &BTreeSet<Path>, calls: &mut Calls) -> Option<String> {
    let files = Files {
        programs: programs.iter().map(|path| from_bytes(path).into()).collect(),
        seen: calls.objects.iter().map(|object| from_bytes(&object.path).into()).collect(),
        modules: Vec::new(),
    };
    let analysed = match analyze(root, &files, &Meta::default()) {
        Ok(draft) => draft.calls.objects,
        Err(error) => return Some(format!("it lacks the calls of rare paths: {error:#}")),
    };
    let made = calls.listed();
    merge(&mut calls.objects, analysed);
    calls.share_sites();
    let reachable = calls.listed();
    for group in WITHHELD {
        let group: CallSet = group.iter().filter_map(|name| by_name(name)).collect();
        if group.is_disjoint(&made) {
            calls.deny.extend(group.intersection(&reachable));
        }
    }
    let denied: Vec<_> = calls.deny.iter().map(|call| call.name).collect();
    let denied = denied.join(", ");
    (!denied.is_empty()).then(|| {
        format!("its code can make these calls too, but no run did, so `deny` has them: {denied}")
    })
}
