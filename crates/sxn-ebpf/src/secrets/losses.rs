//! Keeps a process from destroying a file because of what sxn has done to that process. One that
//! was served a shadow takes it for the real file. One whose writes to a history are refused would
//! leave that empty.
//!
//! What such a process writes is a *copy* of the shadow. That may not take a labelled file's place
//! either, nor may a process that has read it write one.

use sxn_common::limits::SHADOW_COPIES;
use sxn_common::secrets::rows::List;
use sxn_common::secrets::{Mark, Operation, Rule, Word};

use super::marks::{LABELS_V1, key, own_taint, set_word, word};
use super::patterns::matching;
use super::scratch::{self, Scratch};
use crate::kernel::fs::{FIFO, FILE_TYPE, Inode, Place, REGULAR};
use crate::kernel::maps::{Cache, TaskStorage};
use crate::kernel::program::PASS;
use crate::kernel::task::Task;

map! {
    /// The policies whose shadows a process has had, at its first thread.
    static SHADOWED_V1: TaskStorage<u64>;
}

map! {
    /// The same for the copies that it has read. Its children do not inherit these, since a shell
    /// reads the output of many commands.
    static COPY_READERS_V1: TaskStorage<u64>;
}

map! {
    /// The policies of each copy, by the key of its file or pipe.
    static COPIES_V1: Cache<u64, u64, SHADOW_COPIES>;
}

#[inline(always)]
pub fn shadowed() -> u64 {
    if word(Word::HasShadows) == 0 {
        return 0;
    }
    let leader = Task::current().leader();
    if leader.storage() == 0 { 0 } else { SHADOWED_V1.of(leader).map_or(0, |policies| *policies) }
}

/// The process that `leader` leads gets a shadow, or takes one for sent.
#[inline(always)]
pub fn note_shadow(leader: Task<true>, policies: u64) {
    if policies != 0
        && let Some(known) = SHADOWED_V1.make(leader)
    {
        *known |= policies;
        set_word(Word::HasShadows, 1);
    }
}

global! {
    /// The policies whose shadows the process has had, itself or in a copy.
    fn misled(;) -> u64 {
        let leader = Task::current().leader();
        if leader.storage() == 0 {
            return 0;
        }
        let of = |storage: &TaskStorage<u64>| storage.of(leader).map_or(0, |policies| *policies);
        of(&SHADOWED_V1) | of(&COPY_READERS_V1)
    }
}

global! {
    /// The policies of which a file or a pipe holds a copy.
    fn copy_in(; inode: u64) -> u64 {
        COPIES_V1.get(key(Inode::<false>(inode))).map_or(0, |policies| *policies)
    }
}

global! {
    /// The process is about to write to a file, and not only to append.
    pub fn write_copy(; inode: u64) -> u32 {
        let policies = misled();
        let file = Inode::<false>(inode);
        if policies != 0 && matches!(file.mode() & FILE_TYPE, REGULAR | FIFO) {
            COPIES_V1.set(key(file), &(policies | copy_in(inode)));
        }
        0
    }
}

/// The process opens a file for reading, or reads from a pipe.
#[inline(always)]
pub fn read_copy(inode: Inode) {
    if word(Word::HasShadows) != 0 {
        note_copy_reader(inode.0);
    }
}

global! {
    fn note_copy_reader(; inode: u64) -> u32 {
        let policies = copy_in(inode);
        if policies != 0
            && !Task::current_untyped().own().is_keepers()
            && let Some(known) = COPY_READERS_V1.make(Task::current().leader())
        {
            *known |= policies;
        }
        0
    }
}

/// The file is being emptied.
#[inline(always)]
pub fn forget_copy(inode: Inode) {
    if word(Word::HasShadows) != 0 {
        COPIES_V1.remove(key(inode));
    }
}

global! {
    fn examine_loss(scratch: &mut Scratch; shadows: u64, empties: u32) -> u32 {
        if let Some(label) = LABELS_V1.get(scratch.thing.key) {
            let policies = (label.own | label.derived.policies) & shadows;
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

/// The process is about to do away with what is at `place`, if anything. With `empties` it leaves
/// an empty file there.
#[inline(always)]
pub fn judge(place: Place, empties: bool) -> u32 {
    let shadows = if word(Word::HasShadows) == 0 { 0 } else { misled() };
    judge_with(place, shadows, empties)
}

/// The same where the file `new` takes that place.
#[inline(always)]
pub fn judge_replacement(place: Place, new: Inode) -> u32 {
    let shadows = if word(Word::HasShadows) == 0 { 0 } else { misled() | copy_in(new.0) };
    judge_with(place, shadows, new.size() == 0)
}

#[inline(always)]
fn judge_with(place: Place, shadows: u64, empties: bool) -> u32 {
    if shadows == 0 && !(empties && own_taint().is_some()) {
        return PASS;
    }
    let inode = place.dentry.inode();
    if inode.mode() & FILE_TYPE != REGULAR {
        return PASS;
    }
    scratch::with(|scratch| {
        scratch::take_up(scratch, place.dentry.0, place.mount.0, inode.0);
        examine_loss(scratch, shadows, empties.into());
        scratch.judge()
    })
}
