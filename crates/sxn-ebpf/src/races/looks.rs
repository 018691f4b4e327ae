//! What the end of a walk in a shared directory means: a check, a probe, or the use of a swapped
//! name.

use sxn_common::NO_USER;
use sxn_common::control::Word;
use sxn_common::races::Rule;
use sxn_common::races::charge::Charge;
use sxn_common::races::names::{Visit, step};

use super::mark::could_gain;
use super::names;
use super::walks::{NO_TRAIL, Swap, Walker, begin_walk};
use crate::control;
use crate::kernel::fs::{Dentry, Mount, Walk};
use crate::kernel::idmap::IdMap;
use crate::kernel::task::Task;

/// The key of the name at which a walk found `dentry`. A mount's root has no such name, and
/// neither has what a link of procfs jumps to.
#[inline(always)]
pub fn key_of_result(walk: Walk<true>, dentry: Dentry<true>, mount: Mount<true>) -> Option<u64> {
    let name = walk.last()?;
    let directory = dentry.parent().inode();
    let named = dentry != mount.root() && dentry.name().length == name.length;
    (named && !directory.is_procfs()).then(|| names::key(directory, name))
}

global! {
    /// A walk found an object in a shared directory. Gives who has swapped it since a check, if
    /// anyone.
    pub fn check(; key: u64, sight: u32, stored_owner: u32, mount: u64) -> u32 {
        let owner = IdMap::of(Mount(mount)).uid(stored_owner);
        // A look ends the memory of a check. During an upgrade the new set looks first, and cannot
        // refuse until it is whole, which is when its proof begins.
        let is_in_charge = control::holds(Word::Reporter) || control::holds(Word::Prover);
        let mut visit =
            Visit::new(key, if is_in_charge { step::SEE } else { step::USE }, sight, owner);
        names::consult(&mut visit);
        if is_in_charge && owner != 0 && owner != Task::current().distrusted().own().principal() {
            names::remember(&mut visit);
        }
        visit.swapper
    }
}

/// The same for the walk under way, which is marked for a swap.
#[inline(always)]
pub fn see(key: u64, sight: u32, stored_owner: u32, mount: Mount) {
    suspect_swap(key, check(key, sight, stored_owner, mount.0), 1, NO_TRAIL);
}

global! {
    /// Marks a trail, or else the walk under way, if its last name was swapped, or was when this
    /// thread last tried it. A walk that `looks` may be a new check, after which the swap is
    /// forgiven.
    pub fn suspect_swap(; key: u64, swapper: u32, looks: u32, index: u32) -> u32 {
        let swapped = swapper != NO_USER && could_gain(swapper) != 0;
        let Some(walker) = (if swapped { Walker::needed() } else { Walker::existing() }) else {
            return 0;
        };
        let retried = walker.refused.name == key;
        if swapped || retried {
            let swap =
                if swapped { Swap { name: key, swapper: swapper.into() } } else { walker.refused };
            let index = if index == NO_TRAIL { begin_walk(walker) } else { index };
            let trail = walker.trail(index);
            trail.swap = swap;
            trail.mark.add(swap.swapper as u32, Charge(Rule::Swap.bit()));
        }
        if retried && looks != 0 {
            walker.refused.name = 0;
        }
        0
    }
}

global! {
    /// The walk under way ended in `ENOENT`.
    pub fn missed(; in_shared_directory: u32) -> u32 {
        if in_shared_directory != 0 {
            miss_last();
        }
        if let Some(walker) = Walker::existing() {
            let dangling = walker.walking().final_link;
            if dangling != 0 {
                names::note_missing(dangling);
            }
        }
        0
    }
}

global! {
    pub fn miss_last(;) -> u32 {
        let walk = Task::current().distrusted().walk();
        let directory = walk.inode();
        // The walk's note of the directory is valid only once it has reached the last component.
        let reached = directory.short_mode() == walk.directory_mode() && !directory.is_procfs();
        let name = walk.last_of_any_type();
        if reached && name.is_final() {
            names::note_missing(names::key(directory, name))
        } else {
            0
        }
    }
}
