//! Finds which rules an operation breaks.

use sxn_common::limits::SUSPECTS;
use sxn_common::permission::{OWN, WRITE};
use sxn_common::races::charge::Charge;
use sxn_common::races::reach::Reach;
use sxn_common::races::{Operation, Route, Rule};
use sxn_common::verdict::Action;

use super::mark::LinkMark;
use super::scratch::{self, Outcome};
use super::walks::{NO_TRAIL, Walker, begin_walk, find_trail};
use super::{backstop, held, survey};
use crate::kernel::fs::{Dentry, File, Place};
use crate::kernel::program::{ALLOW, repeat};
use crate::kernel::task::Task;

/// How a system call came to its object.
pub mod via {
    /// By the walk of an open, which is still under way.
    pub const OPEN: u32 = 0;
    /// By the last walk, or else by a descriptor among the call's arguments.
    pub const LAST_WALK: u32 = 1;
    /// The same for the first of two walks.
    pub const FIRST_WALK: u32 = 2;
}

/// An operation on an object.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Attempt {
    pub object: Place,
    /// When the object is a directory in which a name is made or removed: that name.
    pub entry: Dentry,
    /// The number of an [`Operation`]; zero to learn which marks to keep, and add no finding.
    pub operation: u32,
    /// The permissions that the operation takes.
    pub need: u32,
    pub via: u32,
    /// Set for an open with `O_CREAT` or `O_TRUNC`.
    pub overwrites: u32,
    /// Set once a rule has fired, and so the scratch is open.
    pub has_finding: u32,
    /// The index of the walk that led here.
    pub trail: u32,
    /// Whose mark a descriptor for the object must keep: nobody's, [`OWN_MARK`], or an origin's.
    pub keep: u64,
    /// The signature of the system call.
    pub call: u64,
}

pub const OWN_MARK: u64 = u64::MAX;

impl Attempt {
    #[inline(always)]
    pub fn new(operation: Operation, need: u32, object: Place, via: u32) -> Self {
        Self { operation: operation as u32, need, ..Self::keeping(object, via) }
    }

    /// The object only becomes a descriptor or the working directory.
    #[inline(always)]
    pub fn keeping(object: Place, via: u32) -> Self {
        Self {
            object,
            entry: Dentry(0),
            operation: 0,
            need: 0,
            via,
            overwrites: 0,
            has_finding: 0,
            trail: NO_TRAIL,
            keep: 0,
            call: Task::current().call_signature(),
        }
    }
}

/// Judges an operation that neither opens nor creates through an open.
#[inline(always)]
pub fn guard(attempt: impl FnOnce() -> Attempt, quiet: bool) -> Outcome {
    let task = Task::current();
    let is_due = backstop::is_due(task);
    let task = task.distrusted();
    if !is_due && !held::may_have_state(task) && !held::any_file() {
        return Outcome::PASSED;
    }
    // What happens in the middle of an open is the kernel's own work, such as overlayfs's copying.
    if !task.walk().is_null() {
        return Outcome::PASSED;
    }
    let mut attempt = attempt();
    if is_due {
        backstop::make_up_for(&mut attempt);
    }
    let Some(walker) = walker_for(&attempt) else { return Outcome::PASSED };
    walker.attempt = attempt;
    attempt.has_finding = examine::<true>(walker);
    if attempt.has_finding == 0 {
        return Outcome::PASSED;
    }
    let outcome = Outcome(scratch::close(quiet.into()));
    if outcome.would_refuse() && walker.attempt.trail != NO_TRAIL {
        walker.refused = walker.trail(walker.attempt.trail).swap;
    }
    outcome
}

/// Judges both ends of one call. Audit mode reports no more than enforce mode would.
#[inline(always)]
pub fn guard_both(first: impl FnOnce() -> Attempt, second: impl FnOnce() -> Attempt) -> i32 {
    let outcome = guard(first, false);
    if outcome.result() != ALLOW {
        return outcome.result();
    }
    guard(second, outcome.would_refuse()).result()
}

/// A task without state gets some only when its call names a marked descriptor.
#[inline(always)]
pub fn walker_for(attempt: &Attempt) -> Option<&'static mut Walker> {
    Walker::existing().or_else(|| {
        let is_marked = descriptor_origin(attempt.object.dentry.0) != 0;
        if is_marked { Walker::needed() } else { None }
    })
}

global! {
    /// The file of a descriptor, if that is marked and open on `dentry`.
    fn marked_file(; descriptor: u32, dentry: u64) -> u64 {
        let origin = held::origin_of_descriptor(descriptor);
        if origin != 0 && File::<false>(origin).dentry().0 == dentry { origin } else { 0 }
    }
}

global! {
    /// The marked file among the call's arguments, if it is open on `dentry`.
    fn descriptor_origin(; dentry: u64) -> u64 {
        const MOVE_MOUNT: u64 = 429;
        let task = Task::current();
        let first = marked_file(task.first_argument() as u32, dentry);
        if first != 0 || !held::any_file() {
            return first;
        }
        if task.registers().call() == MOVE_MOUNT {
            return marked_file(task.third_argument() as u32, dentry);
        }
        0
    }
}

global! {
    /// Any marked file of the process's that is open on `dentry`.
    pub fn any_marked_file(; dentry: u64) -> u64 {
        let mut origin = 0;
        repeat(Task::current().distrusted().files().table().size(), |descriptor| {
            origin = marked_file(descriptor, dentry);
            origin == 0
        });
        origin
    }
}

global! {
    /// Finds the walk behind `walker.attempt`, and gives the origin whose mark it inherits.
    fn trace(walker: &mut Walker;) -> u64 {
        let is_open = walker.attempt.via == via::OPEN;
        let index = if is_open { begin_walk(walker) } else { find_trail(walker) };
        walker.attempt.trail = index;
        let mut origin = 0;
        if index != NO_TRAIL {
            let trail = walker.trail(index);
            let mount = trail.end.mount;
            origin = trail.origin;
            if walker.attempt.object.mount.is_null() {
                walker.attempt.object.mount = mount;
            }
        }
        if origin != 0 || is_open {
            return origin;
        }
        origin = descriptor_origin(walker.attempt.object.dentry.0);
        if walker.attempt.object.mount.is_null() {
            walker.attempt.object.mount = File::<false>(origin).mount();
        }
        origin
    }
}

/// Weighs the marks on `walker.attempt`. Gives whether a rule fired.
///
/// Without `ADDS_FINDINGS`, a program carries none of the code behind verdicts and events.
#[inline(always)]
pub fn examine<const ADDS_FINDINGS: bool>(walker: &mut Walker) -> u32 {
    let weigh = if ADDS_FINDINGS { weigh_and_report } else { weigh_only };
    let origin = trace(walker);
    if let Some(inherited) = held::mark_at(origin)
        && weigh(walker, inherited) != 0
    {
        walker.attempt.keep = origin;
    }
    if walker.attempt.trail != NO_TRAIL
        && let Some(own) = Walker::existing()
        && weigh(walker, &mut own.trail(walker.attempt.trail).mark) != 0
    {
        walker.attempt.keep = OWN_MARK;
    }
    walker.attempt.has_finding
}

/// The mark that [`examine`] says to keep.
#[inline(always)]
pub fn mark_to_keep(walker: &mut Walker) -> Option<&mut LinkMark> {
    if walker.attempt.keep != OWN_MARK {
        return held::mark_at(walker.attempt.keep);
    }
    let base = walker.attempt.object.dentry;
    let mark = &mut walker.trail(walker.attempt.trail).mark;
    mark.base = base;
    Some(mark)
}

/// Gives a file that was opened with `O_PATH` the mark of its walk, if a later use could break a
/// rule.
#[inline(always)]
pub fn keep_on_file(walker: &mut Walker, file: File) {
    examine::<false>(walker);
    if let Some(mark) = mark_to_keep(walker) {
        held::mark_file(mark, file.0);
    }
}

global! {
    fn weigh_and_report(walker: &mut Walker, mark: &mut LinkMark;) -> u32 {
        weigh::<true>(walker, mark)
    }
}

global! {
    fn weigh_only(walker: &mut Walker, mark: &mut LinkMark;) -> u32 {
        weigh::<false>(walker, mark)
    }
}

/// Gives nonzero when a later operation on the same object could break a rule.
#[inline(always)]
fn weigh<const ADDS_FINDINGS: bool>(walker: &mut Walker, mark: &mut LinkMark) -> u32 {
    let mut live = 0;
    for index in 0..SUSPECTS as u32 {
        if index >= mark.count {
            break;
        }
        walker.survey.suspect = *mark.suspect(index);
        let charge = walker.survey.suspect.charge;
        // A walker that has been led astray by `..` goes on climbing.
        let base = if charge.route() == Route::MovedDirectory as u32 { 0 } else { mark.base.0 };
        let reach = Reach(survey::reach(&mut walker.survey, &mut walker.attempt, base));
        live |= reach.live(walker.survey.suspect.charge.rules());
        if ADDS_FINDINGS {
            add_suspect_finding(walker, mark, reach.0);
        }
    }
    live
}

global! {
    fn add_suspect_finding(walker: &mut Walker, mark: &mut LinkMark; reach: u32) -> u32 {
        let suspect = &walker.survey.suspect;
        let attempt = &mut walker.attempt;
        let charge = suspect.charge;
        let mut rules = Reach(reach).fired(charge.rules());
        if attempt.overwrites != 0 && mark.base.is_null() {
            rules |= charge.rules() & Rule::Tempfile.bit();
        }
        if rules == 0 || charge.has(Charge::ONLY_CHANGES) && attempt.need & (WRITE | OWN) == 0 {
            return 0;
        }
        let Some(scratch) = scratch::open(attempt) else { return 0 };
        scratch.name_link(mark.links.bytes(suspect.link), suspect.link_hash);
        scratch.charge = charge.at_depth(charge.depth() + walker.survey.depth);
        let ceiling = if charge.has(Charge::ONLY_AUDIT) { Action::Audit } else { Action::Kill };
        for rule in [Rule::Tempfile, Rule::Symlink, Rule::Swap] {
            if rules & rule.bit() != 0 {
                scratch::add_finding(scratch, rule as u32, suspect.uid, ceiling as u32);
            }
        }
        0
    }
}
