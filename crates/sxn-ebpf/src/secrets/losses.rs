//! Keeps a process from destroying a file because of what sxn has done to that process. One that
//! was served a shadow takes it for the real file. One whose writes to a history are refused would
//! leave that empty.

use sxn_common::limits::SHADOW_COPIES;
use sxn_common::secrets::rows::List;
use sxn_common::secrets::{Mark, Operation, Rule, Word};

use super::marks::{LABELS_V1, key, may_be_labelled, own_taint, set_word, word};
use super::patterns::matching;
use super::scratch::{self, Scratch};
use super::{copies, views};
use crate::kernel::fs::{FILE_TYPE, Inode, Place, REGULAR};
use crate::kernel::maps::{Cache, TaskStorage};
use crate::kernel::program::PASS;
use crate::kernel::task::Task;

map! {
    /// The policies whose shadows a process has had, at its first thread.
    static SHADOWED_V1: TaskStorage<u64>;
}

map! {
    /// When it had the latest of them.
    static SHADOW_TIMES_V1: TaskStorage<u64>;
}

map! {
    /// When each of the latest files was labelled by a write, by its key.
    static LABEL_TIMES_V1: Cache<u64, u64, SHADOW_COPIES>;
}

#[inline(always)]
fn shadowed() -> u64 {
    if word(Word::HasShadows) == 0 {
        return 0;
    }
    let leader = Task::current().leader();
    if leader.storage() == 0 { 0 } else { SHADOWED_V1.of(leader).map_or(0, |policies| *policies) }
}

global! {
    /// The time of the current process's latest shadow. If that is not known, it is later than any.
    fn shadow_time(;) -> u64 {
        SHADOW_TIMES_V1.of(Task::current().leader()).map_or(u64::MAX, |time| *time)
    }
}

/// The process that `leader` leads gets a shadow at `time`, or takes one for sent.
#[inline(always)]
pub fn note_shadow(leader: Task<true>, policies: u64, time: u64) {
    let Some(known) = SHADOWED_V1.make(leader) else { return };
    *known |= policies;
    set_word(Word::HasShadows, 1);
    if let Some(latest) = SHADOW_TIMES_V1.make(leader) {
        *latest = time;
    }
}

#[inline(always)]
pub fn inherit(child: Task<true>) {
    let policies = shadowed();
    if policies != 0 {
        note_shadow(child, policies, shadow_time());
    }
}

global! {
    /// A write gives the file `scratch.thing` its first label. A view's copy has the data of an older file.
    pub fn note_label(scratch: &mut Scratch;) -> u32 {
        let thing = &scratch.thing;
        if copies::may_exist() && !views::is_being_copied(Inode(thing.inner)) {
            // Linux 6.1 copies into a map from the stack, but not from an argument.
            let time = scratch.hit.header.time;
            LABEL_TIMES_V1.set(thing.key, &time);
        }
        0
    }
}

/// A process can have had no shadow of a file that was labelled after its latest.
#[inline(always)]
fn is_newer_than_shadows(key: u64) -> bool {
    LABEL_TIMES_V1.get(key).is_some_and(|time| *time > shadow_time())
}

global! {
    fn examine_loss(scratch: &mut Scratch; empties: u32, new: u64) -> u32 {
        if let Some(label) = LABELS_V1.get(scratch.thing.key) {
            let mut policies = label.own | label.derived.policies;
            if copies::endanger(scratch.thing.key, new) == 0 {
                policies &= shadowed();
                if label.own == 0 && is_newer_than_shadows(scratch.thing.key) {
                    return 0;
                }
            }
            if policies != 0 {
                scratch.mark = Mark { policies, secret: scratch.thing.key, ..Mark::default() };
                scratch.add_finding(Rule::Shadow, Operation::Replace, policies);
            }
            return 0;
        }
        let Some(taint) = own_taint() else { return 0 };
        scratch::name(scratch);
        if empties == 0 || matching(scratch, List::Histories, scratch.path) == 0 {
            return 0;
        }
        let policies = taint.mark.policies & !matching(scratch, List::Sinks, scratch.path);
        if policies != 0 {
            scratch.mark = taint.mark;
            scratch.add_finding(Rule::History, Operation::Write, policies);
        }
        0
    }
}

/// False for nearly all files that have no label. A view's file stands for another.
#[inline(always)]
pub fn may_lose_label<const TYPED: bool>(inode: Inode<TYPED>) -> bool {
    may_be_labelled(inode) || views::is_overlaid(inode)
}

/// The process is about to do away with what is at `place`, if anything. With `empties` it leaves
/// an empty file there.
#[inline(always)]
pub fn judge(place: Place, empties: bool) -> u32 {
    judge_with(place, empties, || 0)
}

/// The same where the file `new` is renamed there.
#[inline(always)]
pub fn judge_replacement(place: Place, new: Inode) -> u32 {
    judge_with(place, new.size() == 0, || key(new))
}

#[inline(always)]
fn judge_with(place: Place, empties: bool, new: impl FnOnce() -> u64) -> u32 {
    let may_empty_history = empties && own_taint().is_some();
    if !may_empty_history && !copies::may_exist() {
        return PASS;
    }
    let inode = place.dentry.inode();
    if inode.mode() & FILE_TYPE != REGULAR {
        return PASS;
    }
    if !may_empty_history && !may_lose_label(inode) {
        return PASS;
    }
    scratch::with(|scratch| {
        scratch::take_up(scratch, place.dentry.0, place.mount.0, inode.0);
        examine_loss(scratch, empties.into(), new());
        scratch.judge()
    })
}
