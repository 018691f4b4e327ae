//! The places to which a process has resolved foreign links. For a while, a walk that ends at one,
//! or beneath it, counts as having followed the link.

use sxn_common::control::Counter;
use sxn_common::hash::mix;
use sxn_common::limits::{DEPTH, RESOLVED_LINKS};
use sxn_common::races::charge::Charge;

use super::held::{self, RACE_TASKS_V1};
use super::indirect::{Spot, step_out};
use super::mark::{Clue, add_clue, could_gain};
use super::path_text::{PATH_MAX, PathText, has_name};
use super::walks::Walker;
use crate::control::{self, SEED};
use crate::kernel::clock::monotonic;
use crate::kernel::fs::{Above, FIFO, FILE_TYPE, File, Inode, Place, SOCKET};
use crate::kernel::maps::TaskStorage;
use crate::kernel::memory::{assign, at_most, probe};
use crate::kernel::program::repeat;
use crate::kernel::task::Task;

/// How far up a result is handed, as in `$(dirname $(realpath link))`.
const GENERATIONS: usize = 3;
/// A process that is older counts as a daemon.
const DAEMON_AGE: u64 = 60_000_000_000;

map! {
    /// Kept with the first thread.
    static RESOLVED: TaskStorage<Targets>;
}

/// Where one link leads.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Target {
    /// Of the resolution that has found it.
    pub tag: u64,
    /// That of a [`Spot`], or a mix of the last two names of a path.
    pub key: u64,
    pub until: u64,
    pub link: Clue,
    /// Of the link's inode. Nothing keeps the link in the kernel's memory.
    pub identity: u64,
    /// The topmost directory of the owner's above the link, which stands in once that has gone.
    pub tree: Place,
    pub tree_identity: u64,
    /// The hash of the last name of the place.
    pub name: u64,
    /// Where the arguments are of the program that has got the result.
    pub arguments: u64,
    pub charge: Charge,
    pub is_daemons: u16,
    /// Set if the program has come to an absolute path.
    pub is_absolute: u16,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Targets {
    /// When the last of them ends.
    until: u64,
    all: [Target; RESOLVED_LINKS],
}

#[inline(always)]
pub fn of(task: Task<true>) -> Option<&'static mut Targets> {
    if !held::may_have_state(task.distrusted().leader()) {
        return None;
    }
    RESOLVED.of(task.leader()).filter(|targets| monotonic() < targets.until)
}

global! {
    pub fn has_any(;) -> u32 {
        of(Task::current()).is_some().into()
    }
}

#[inline(always)]
fn make(leader: Task<true>) -> Option<&'static mut Targets> {
    let targets = RESOLVED.make(leader);
    match targets {
        Some(_) => RACE_TASKS_V1.note(leader),
        None => control::count(Counter::NoStorage),
    }
    targets
}

#[inline(always)]
pub fn hand_down(child: Task<true>) {
    if let Some(own) = of(Task::current())
        && let Some(childs) = make(child)
    {
        assign(childs, own);
    }
}

global! {
    /// It takes the place of the same resolution's earlier result, or else of the oldest.
    fn store_target(targets: &mut Targets, target: &mut Target;) -> u32 {
        let mut chosen = 0;
        let mut oldest = u64::MAX;
        for (index, other) in targets.all.iter().enumerate() {
            if other.tag == target.tag {
                chosen = index as u32;
                break;
            }
            if other.until < oldest {
                chosen = index as u32;
                oldest = other.until;
            }
        }
        replace_target(targets, target, chosen)
    }
}

global! {
    fn replace_target(targets: &mut Targets, target: &mut Target; index: u32) -> u32 {
        let slot = &mut targets.all[at_most(index, RESOLVED_LINKS - 1)];
        if target.until != 0 || slot.tag == target.tag {
            assign(slot, target);
            targets.until = targets.until.max(target.until);
        }
        0
    }
}

#[inline(always)]
fn output_of(process: Task) -> Inode {
    File::<false>(probe(process.files().table().slots() + 8)).inode()
}

global! {
    /// Whether the parent of a process may read what that has, or hand it on. `result` is the pipe
    /// to which the resolver writes.
    fn reports_to_parent(; process: u64, result: u64) -> u32 {
        let process = Task::<false>(process);
        let parent = process.parent();
        let output = output_of(process);
        // A script that has read the result keeps it. Its subshells only work for it.
        let hands_on = output == Inode(result) || process.is_mere_fork();
        u32::from(
            hands_on
                && matches!(output.mode() & FILE_TYPE, FIFO | SOCKET)
                && parent.pid() > 1
                && parent.session() == process.session()
                && parent.own().principal() == process.own().principal(),
        )
    }
}

global! {
    fn note_holder(target: &mut Target; process: u64) -> u32 {
        let process = Task::<false>(process);
        target.is_daemons = (monotonic() - process.start_time() > DAEMON_AGE).into();
        target.arguments = process.memory().arguments_start();
        0
    }
}

global! {
    /// Fills in [`Target::tree`].
    pub fn find_tree(target: &mut Target;) -> u32 {
        target.tree = target.link.place;
        repeat(DEPTH, |depth| climb_tree(target, depth) != 0);
        target.tree_identity = target.tree.dentry.inode().hash(SEED.load());
        0
    }
}

global! {
    fn climb_tree(target: &mut Target; depth: u32) -> u32 {
        let Above::Parent(parent) = target.tree.above() else { return 0 };
        if depth != 0 && parent.inode().uid() != target.link.uid {
            return 0;
        }
        target.tree.dentry = parent;
        1
    }
}

global! {
    /// Whether the current program can have the result. One that was started later needs it in
    /// its arguments.
    fn has_result(target: &mut Target;) -> u32 {
        let memory = Task::current_untyped().memory();
        let start = memory.arguments_start();
        if start == target.arguments {
            return 1;
        }
        let Some(arguments) = PathText::room() else { return 1 };
        let length = (memory.arguments_end() - start) as u32;
        arguments.read_users_bytes(start, length);
        if length > PATH_MAX as u32 || arguments.length == 0 {
            return 1;
        }
        has_name(arguments, target.name).into()
    }
}

global! {
    /// For the current process, and for the script that reads its output, as in `$(realpath link)`.
    pub fn remember_target(target: &mut Target;) -> u32 {
        let mut process = Task::current().leader();
        let result = output_of(process.untyped());
        for _ in 0..=GENERATIONS {
            let targets = if target.until == 0 { RESOLVED.of(process) } else { make(process) };
            if let Some(targets) = targets {
                note_holder(target, process.untyped().0);
                store_target(targets, target);
            }
            // A daemon's output is its log.
            if target.is_daemons != 0 || reports_to_parent(process.untyped().0, result.0) == 0 {
                break;
            }
            process = process.parent().leader();
        }
        0
    }
}

global! {
    fn suspect_owner(target: &mut Target; depth: u32, is_absolute: u32) -> u32 {
        if monotonic() >= target.until || could_gain(target.link.uid) == 0 {
            return 0;
        }
        if has_result(target) == 0 {
            return 0;
        }
        let Some(walker) = Walker::needed() else { return 0 };
        let mut link = target.link;
        if link.place.dentry.inode().hash(SEED.load()) != target.identity {
            let is_there = target.tree.dentry.inode().hash(SEED.load()) == target.tree_identity;
            link.place = if is_there { target.tree } else { Place::NOWHERE };
        }
        let mut charge = target.charge.at_depth(depth);
        // A program may have resolved a link only to reject it, or to list it. Anyone could then keep
        // it from all its own files, with a link to `/var`.
        if depth > 1 || target.is_daemons != 0 && depth != 0 {
            charge.0 |= Charge::ONLY_AUDIT;
        }
        // The program may have its own way there, as a script that checks its work has.
        if target.is_absolute != 0 && is_absolute == 0 {
            charge.0 |= Charge::ONLY_CHANGES;
        }
        add_clue(&mut walker.walking().mark, &mut link, charge.0)
    }
}

/// A climb from the end of a walk, to the nearest place to which a link leads.
#[repr(C)]
struct Search {
    spot: Spot,
    /// The two keys that the place below `spot` can have.
    keys: [u64; 2],
    depth: u32,
}

impl Search {
    #[inline(always)]
    fn has_found(&self, target: &Target) -> bool {
        target.key == self.keys[0] || target.key == self.keys[1]
    }
}

global! {
    /// Takes one step. Gives nonzero if a link leads to the place that it has left.
    fn search_step(search: &mut Search, targets: &mut Targets; depth: u32) -> u32 {
        let key = search.spot.key();
        let name = search.spot.name;
        step_out(&mut search.spot);
        search.keys = [key, mix(search.spot.name, name)];
        search.depth = depth;
        let now = monotonic();
        targets.all.iter().any(|target| search.has_found(target) && now < target.until).into()
    }
}

global! {
    /// The walk under way has ended at `spot`.
    pub fn suspect_resolved(spot: &mut Spot; is_absolute: u32) -> u32 {
        let Some(targets) = of(Task::current()) else { return 0 };
        let mut search = Search { spot: *spot, keys: [u64::MAX; 2], depth: 0 };
        repeat(DEPTH, |depth| search.spot.name != 0 && search_step(&mut search, targets, depth) == 0);
        for target in &mut targets.all {
            if search.has_found(target) {
                suspect_owner(target, search.depth, is_absolute);
            }
        }
        0
    }
}
