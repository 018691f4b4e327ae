//! Judges opens, and creations by open.

use sxn_common::NO_USER;
use sxn_common::permission::{EXECUTE, READ, WRITE};
use sxn_common::races::names::{Visit, step};
use sxn_common::races::{Operation, Rule};
use sxn_common::verdict::Action;

use super::in_shared_directory;
use crate::kernel::fs::{Dentry, FIFO, FILE_TYPE, File, Mount, Place, REGULAR, Walk, flag};
use crate::kernel::idmap::IdMap;
use crate::kernel::program::ALLOW;
use crate::kernel::task::Task;
use crate::races::indirect::{self, Spot, ending};
use crate::races::judge::{Attempt, examine, mark_to_keep, via};
use crate::races::looks::{key_of_result, see, suspect_swap};
use crate::races::mark::is_foreign;
use crate::races::scratch::{self, Outcome};
use crate::races::walks::{NO_TRAIL, Walker};
use crate::races::{backstop, held, names, sweep};

program! {
    lsm lsm_file_open(arguments) {
        let file = File::<true>(arguments.get::<0>());
        let task = Task::current();
        let walk = task.walk();
        let any_file = held::any_file();
        if any_file {
            sweep::note_new_file(file.untyped().0);
        }
        if walk.is_null() {
            return ALLOW;
        }
        if backstop::is_due(task) && !walk.is_internal() {
            backstop::settle_earlier_call(task);
            backstop::end_open(task);
        }
        let for_anyone = walk.directory_owner() != 0 || walk.directory_mode() & 0o022 != 0;
        if !for_anyone && !any_file && !held::process_may_have_state(task) {
            return ALLOW;
        }
        let file = file.distrusted();
        let task = task.distrusted();
        if !is_opened_by(file, walk) {
            return ALLOW;
        }
        let dentry = file.dentry();
        let inode = file.inode();
        if file.was_created() {
            if for_anyone && let Some(key) = key_of_result(walk, dentry, file.mount()) {
                names::place(key, 0);
            }
            return settle_creation();
        }
        let mut opened = Opened { file: file.untyped(), key: 0, sight: 0, planter: NO_USER, squatter: NO_USER, ceiling: 0 };
        if in_shared_directory(walk, task) && let Some(key) = key_of_result(walk, dentry, file.mount()) {
            opened.key = key;
            opened.sight = names::sight_of(inode);
            recall_opened(&mut opened);
        }
        let suspicious = opened.has_culprit() || held::may_concern(task);
        let outcome = if suspicious { judge_open(&mut opened) } else { Outcome::PASSED };
        if opened.key != 0 && !outcome.would_refuse() {
            see(opened.key, opened.sight, inode.uid(), file.mount().untyped());
        }
        outcome.result()
    }
}

/// False for the files that the kernel opens for itself meanwhile, such as overlayfs's layers.
#[inline(always)]
fn is_opened_by(file: File<true>, walk: Walk<true>) -> bool {
    let dentry = file.dentry();
    let at = walk.dentry();
    // Filesystems that look up and open in one step leave the walk at the directory.
    (dentry == at || dentry.parent() == at) && file.inode() == dentry.inode() && !walk.is_internal()
}

/// An existing file that is being opened.
#[repr(C)]
struct Opened {
    file: File,
    /// Zero unless the directory is shared.
    key: u64,
    sight: u32,
    /// The culprits under `tempfile` and `squat`, if any.
    planter: u32,
    squatter: u32,
    /// The strictest action that the `tempfile` finding can bear.
    ceiling: u32,
}

impl Opened {
    #[inline(always)]
    fn has_culprit(&self) -> bool {
        self.planter != NO_USER || self.squatter != NO_USER
    }
}

global! {
    fn recall_opened(opened: &mut Opened;) -> u32 {
        let mut visit = Visit::new(opened.key, step::USE, opened.sight, NO_USER);
        names::consult(&mut visit);
        suspect_swap(opened.key, visit.swapper, 0, NO_TRAIL);
        let flags = opened.file.flags();
        if flags & (flag::CREATE | flag::TRUNCATE) == 0 {
            return 0;
        }
        let inode = opened.file.inode();
        let walk = Task::current().distrusted().walk();
        let owner = IdMap::of(opened.file.mount()).uid(inode.uid());
        let kind = inode.mode() & FILE_TYPE;
        let foreign = is_foreign(owner) != 0;
        let world_writable = walk.directory_mode() & 0o002 != 0;
        if foreign
            && world_writable
            && flags & flag::CREATE != 0
            && (kind == REGULAR || kind == FIFO)
        {
            opened.squatter = owner;
        }
        let planter = if visit.placer != NO_USER { visit.placer } else { owner };
        if visit.missed != 0 && is_foreign(planter) != 0 {
            // A service that makes its own log in its own directory looks just like this.
            let own_file = planter == owner && owner == walk.directory_owner() && kind == REGULAR;
            opened.planter = planter;
            opened.ceiling = if own_file { Action::Audit } else { Action::Kill } as u32;
        }
        0
    }
}

#[inline(always)]
fn judge_open(opened: &mut Opened) -> Outcome {
    end_open_walk(opened.file.dentry().0, opened.file.mount().0, 0);
    let Some(walker) = open_walker(opened.has_culprit().into()) else {
        return Outcome::PASSED;
    };
    describe_open(walker, opened);
    let has_finding = examine::<true>(walker) != 0;
    let outcome = if has_finding { Outcome(scratch::close(0)) } else { Outcome::PASSED };
    let kept_open =
        walker.attempt.operation != Operation::Execute as u32 && !outcome.would_refuse();
    if kept_open && let Some(mark) = mark_to_keep(walker) {
        held::mark_file(mark, opened.file.0);
    }
    outcome
}

global! {
    /// `entry` is zero unless the open is to create that name in the directory `dentry`.
    fn end_open_walk(; dentry: u64, mount: u64, entry: u64) -> u32 {
        let walk = Task::current().distrusted().walk();
        let place = Place { dentry: Dentry(dentry), mount: Mount(mount) };
        let spot = || match entry {
            0 => Spot::of(place),
            _ => Spot::named(place, Dentry::<false>(entry).name()),
        };
        indirect::end_walk(ending::USED, walk.filename().untyped().0, spot);
        0
    }
}

/// The task's state, if this open gives it anything to judge.
#[inline(always)]
fn open_walker(needed: u64) -> Option<&'static mut Walker> {
    let walk = Task::current().distrusted().walk();
    indirect::check_climb(walk.descriptor(), walk.filename().untyped().0);
    let origin = held::origin_of_walk();
    let walker = if origin | needed != 0 { Walker::needed() } else { Walker::existing() }?;
    walker.undecided = 0;
    let trail = walker.walking();
    trail.inherit(origin);
    (trail.origin | needed != 0 || trail.mark.count != 0).then_some(walker)
}

global! {
    fn describe_open(walker: &mut Walker, opened: &mut Opened;) -> u32 {
        let flags = opened.file.flags();
        let (operation, mut need) = match flags & flag::ACCESS_MODE {
            _ if flags & flag::EXECUTE != 0 => (Operation::Execute, EXECUTE),
            0 => (Operation::Open, READ),
            1 => (Operation::Open, WRITE),
            _ => (Operation::Open, READ | WRITE),
        };
        if flags & flag::TRUNCATE != 0 {
            need |= WRITE;
        }
        walker.attempt = Attempt::new(operation, need, opened.file.place(), via::OPEN);
        walker.attempt.overwrites = flags & (flag::CREATE | flag::TRUNCATE);
        if opened.has_culprit()
            && let Some(scratch) = scratch::open(&mut walker.attempt)
        {
            if opened.planter != NO_USER {
                scratch::add_finding(
                    scratch,
                    Rule::Tempfile as u32,
                    opened.planter,
                    opened.ceiling,
                );
            }
            if opened.squatter != NO_USER {
                scratch::add_finding(
                    scratch,
                    Rule::Squat as u32,
                    opened.squatter,
                    Action::Kill as u32,
                );
            }
        }
        0
    }
}

/// Prepares to judge the creation of `entry` by the open under way.
#[inline(always)]
pub fn creation_walker(directory: Place, entry: Dentry) -> Option<&'static mut Walker> {
    end_open_walk(directory.dentry.0, directory.mount.0, entry.0);
    let walker = open_walker(0)?;
    let attempt = Attempt::new(Operation::Create, WRITE | EXECUTE, directory, via::OPEN);
    walker.attempt = Attempt { entry, overwrites: 1, ..attempt };
    Some(walker)
}

/// Reports the verdict on a creation, now that no existing file has turned up in its place.
#[inline(always)]
pub fn settle_creation() -> i32 {
    match Walker::existing() {
        Some(walker) if walker.undecided != 0 => {
            walker.undecided = 0;
            Outcome(scratch::close(0)).result()
        }
        _ => ALLOW,
    }
}
