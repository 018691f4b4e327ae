//! Watches path walks: the links that they follow, and what they find at their end.

use sxn_common::NO_USER;
use sxn_common::control::Word;
use sxn_common::permission::is_shared;
use sxn_common::races::Rule;
use sxn_common::races::names::{IS_LINK, Visit, step};

use super::in_shared_directory;
use super::spare::once;
use crate::control;
use crate::kernel::fs::{Dentry, ECHILD, ENOENT, ESTALE, Inode, Mount, Name, Path, Place, Walk};
use crate::kernel::idmap::IdMap;
use crate::kernel::memory::{copy_bytes, number};
use crate::kernel::program::{ALLOW, Arguments};
use crate::kernel::task::Task;
use crate::races::mark::{has_link_of, is_foreign};
use crate::races::walks::{Swap, Walker};
use crate::races::{held, names};

program! {
    lsm lsm_inode_follow_link(arguments) {
        let (link, inode) = (Dentry::<true>(arguments.get::<0>()), Inode::<true>(arguments.get::<1>()));
        let task = Task::current();
        let walk = task.walk();
        if walk.is_null() || walk.is_internal() {
            return ALLOW;
        }
        if held::may_have_state(task) && let Some(walker) = Walker::existing() {
            // What looked like a name to create has turned out to be a link.
            walker.undecided = 0;
        }
        if inode.is_procfs() {
            if held::may_concern(task) {
                follow_proc_link(link.name_address(), link.name().length);
            }
            return ALLOW;
        }
        let mount = walk.mount().untyped();
        let ids = IdMap::of(mount);
        let directory = link.parent().inode();
        let owner = ids.uid(inode.uid());
        let shared = is_shared(ids.uid(directory.uid()), directory.mode(), task.own().saved_uid());
        if shared || owner != 0 {
            let mut link = Link {
                place: Place { dentry: link.untyped(), mount },
                key: 0,
                sight: 0,
                owner,
                group: ids.gid(inode.gid()),
                world_writable: directory.mode() & 0o002,
            };
            if shared && let Some(name) = walk.last() {
                (link.key, link.sight) = (names::key(directory, name), names::sight_of(inode));
            }
            follow(&mut link);
        }
        ALLOW
    }
}

#[repr(C)]
struct Link {
    place: Place,
    /// Zero unless the directory is shared.
    key: u64,
    sight: u32,
    owner: u32,
    group: u32,
    world_writable: u32,
}

global! {
    fn follow(link: &mut Link;) -> u32 {
        let foreign = is_foreign(link.owner) != 0;
        let mut rules = if foreign { Rule::Symlink.bit() } else { 0 };
        if link.key != 0 {
            rules |= recall(link, foreign.into());
        }
        if rules != 0 {
            add_suspect(link, rules);
        }
        0
    }
}

global! {
    /// The rules that the name memory brings on a link. It may also name who put the link there.
    fn recall(link: &mut Link; foreign: u32) -> u32 {
        let walk = Task::current().walk();
        let is_final = walk.depth() == 1 && walk.last().is_some_and(Name::is_final);
        let mut visit = Visit::new(link.key, step::USE, link.sight, link.owner);
        names::consult(&mut visit);
        if foreign == 0 {
            link.owner = if visit.placer != NO_USER { visit.placer } else { visit.swapper };
            if link.owner == NO_USER || is_foreign(link.owner) == 0 {
                return 0;
            }
        }
        let mut rules = 0;
        if is_final && visit.missed != 0 {
            rules |= Rule::Tempfile.bit();
        }
        // One link in place of another is how releases are switched.
        if visit.swapper != NO_USER && (visit.checked & IS_LINK == 0 || visit.setuid != 0) {
            rules |= Rule::Swap.bit();
        }
        if is_final && foreign != 0 && rules == 0 {
            (visit.step, visit.known) = (step::MISS, 0);
            names::consult(&mut visit);
            names::remember(&mut visit);
            if link.world_writable != 0 && let Some(walker) = Walker::needed() {
                walker.walking().final_link = link.key;
            }
        }
        rules
    }
}

global! {
    fn add_suspect(link: &mut Link; rules: u32) -> u32 {
        let Some(walker) = Walker::needed() else { return 0 };
        let mark = &mut walker.walking().mark;
        if rules == Rule::Symlink.bit() && has_link_of(mark, link.owner) != 0 {
            return 0;
        }
        let span = mark.links.path(link.place);
        if let Some(suspect) = mark.add(link.owner, rules) {
            (suspect.gid, suspect.link) = (link.group, span);
            suspect.directory = link.place.dentry.parent();
            suspect.link_hash = link.place.dentry.name_hash();
        }
        0
    }
}

global! {
    /// `/proc/self/fd/N` and `/proc/self/cwd` pass on the mark of what they stand for. Under
    /// another process's number the wrong mark is taken, but holds only beneath its own base.
    fn follow_proc_link(; name: u64, length: u32) -> u32 {
        let mut text = [0u8; 8];
        copy_bytes(&mut text, length, name);
        let descriptor = if text == *b"cwd\0\0\0\0\0" {
            held::AT_FDCWD
        } else if text[0].is_ascii_digit() {
            let digits = text.iter().take_while(|byte| **byte != 0);
            digits.fold(0u32, |number, digit| number.wrapping_mul(10).wrapping_add(u32::from(digit & 0xf)))
        } else {
            return 0;
        };
        let origin = held::origin_of(descriptor);
        if origin != 0 && let Some(walker) = Walker::needed() {
            walker.walking().origin = origin;
        }
        0
    }
}

with_spare!(fexit fexit_path_lookupat, fexit_spare_path_lookupat: end_lookup);

/// The end of every walk to an object, except an ordinary open's.
#[inline(always)]
fn end_lookup<const IS_SPARE: bool>(arguments: Arguments) -> i32 {
    let (walk, task) = (Walk::<true>(arguments.get::<0>()), Task::current());
    let shared = in_shared_directory(walk, task);
    if !shared && !held::may_concern(task) || walk.is_internal() {
        return ALLOW;
    }
    once::<IS_SPARE>(task, outcome(arguments), || {
        let (end, result) = (Path::<true>(arguments.get::<2>()), arguments.get::<3>() as i32);
        if result == ENOENT {
            missed(shared.into());
        } else if result == 0 && shared {
            let (dentry, mount) = (end.dentry(), end.mount());
            if let Some(key) = key_of_result(walk, dentry, mount) {
                let inode = dentry.inode();
                see(key, names::sight_of(inode), inode.uid(), number(mount.0));
            }
        }
        finish(arguments, task);
    })
}

with_spare!(fexit fexit_path_parentat, fexit_spare_path_parentat: end_parent_walk);

/// The end of every walk to a directory in which a name is to be made or removed.
#[inline(always)]
fn end_parent_walk<const IS_SPARE: bool>(arguments: Arguments) -> i32 {
    let (walk, task) = (Walk::<true>(arguments.get::<0>()), Task::current());
    if walk.is_internal() {
        return ALLOW;
    }
    once::<IS_SPARE>(task, outcome(arguments), || {
        // Whether or not unlink finds the name, its caller takes the name to be free afterwards.
        let arrived = arguments.get::<3>() as i32 == 0;
        if arrived && task.in_unlink_call() && in_shared_directory(walk, task) {
            miss_last();
        }
        finish(arguments, task);
    })
}

#[inline(always)]
fn outcome(arguments: Arguments) -> u64 {
    Path::<true>(arguments.get::<2>()).place().dentry.0 ^ number(arguments.get::<3>())
}

#[inline(always)]
fn finish(arguments: Arguments, task: Task<true>) {
    if held::may_concern(task) {
        let end = Path::<true>(arguments.get::<2>()).place();
        finish_walk(end.dentry.0, end.mount.0, arguments.get::<3>() as i32);
    }
}

global! {
    fn finish_walk(; dentry: u64, mount: u64, result: i32) -> u32 {
        let origin = if result == 0 { held::origin_of_walk() } else { 0 };
        let walker = if origin != 0 { Walker::needed() } else { Walker::existing() };
        let Some(walker) = walker else { return 0 };
        if result == ECHILD || result == ESTALE {
            walker.abandon();
            return 0;
        }
        walker.walking().inherit(origin);
        walker.finish((result == 0).then_some(Place { dentry: Dentry(dentry), mount: Mount(mount) }));
        0
    }
}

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
    /// The walk under way found an object in a shared directory.
    pub fn see(; key: u64, sight: u32, stored_owner: u32, mount: u64) -> u32 {
        let owner = IdMap::of(Mount(mount)).uid(stored_owner);
        // A look ends the memory of a check. During an upgrade the new set looks first, and cannot refuse
        // until it is whole, which is when its proof begins.
        let is_in_charge = control::holds(Word::Reporter) || control::holds(Word::Prover);
        let mut visit = Visit::new(key, if is_in_charge { step::SEE } else { step::USE }, sight, owner);
        names::consult(&mut visit);
        if is_in_charge && owner != 0 && owner != Task::current().own().saved_uid() {
            names::remember(&mut visit);
        }
        suspect_swap(key, visit.swapper, 1)
    }
}

global! {
    /// Marks the walk under way if its last name was swapped, or was when this thread last tried
    /// it. A walk that `looks` may be a new check, after which the swap is forgiven.
    pub fn suspect_swap(; key: u64, swapper: u32, looks: u32) -> u32 {
        let swapped = swapper != NO_USER && is_foreign(swapper) != 0;
        let Some(walker) = (if swapped { Walker::needed() } else { Walker::existing() }) else { return 0 };
        let retried = walker.refused.name == key;
        if swapped || retried {
            let swap = if swapped { Swap { name: key, swapper: swapper.into() } } else { walker.refused };
            let trail = walker.walking();
            trail.swap = swap;
            trail.mark.add(swap.swapper as u32, Rule::Swap.bit());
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
    fn miss_last(;) -> u32 {
        let walk = Task::current().walk();
        let directory = walk.inode();
        // The walk's note of the directory is valid only once it has reached the last component.
        let reached = directory.short_mode() == walk.directory_mode() && !directory.is_procfs();
        let name = walk.last_of_any_type();
        if reached && name.is_final() { names::note_missing(names::key(directory, name)) } else { 0 }
    }
}
