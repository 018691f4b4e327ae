//! The backstop for a reader that is waiting when its pipe or socket is labelled.
//!
//! It has passed its LSM hook by then, and only a hint at the end of the read sees the label. So
//! the hook notes the read, and the hint takes the note back. Before any output, the process looks
//! at the labels of the reads that are still noted.

use sxn_common::secrets::{Label, Mark, Object, Word};

use super::marks::{LABELS_V1, raise, word};
use super::{intake, scratch};
use crate::kernel::maps::{Cache, TaskStorage};
use crate::kernel::memory::{at_most, compare_and_swap, load};
use crate::kernel::program::{PASS, has_backstop, repeat};
use crate::kernel::task::Task;

/// Of one process. Further threads that wait at once have only the hint.
const READS: usize = 8;

map! {
    /// At the process's first thread.
    static READS_V1: TaskStorage<Reads>;
}

map! {
    /// The labels of pipes and sockets that have been closed.
    static CLOSED_V1: Cache<u64, Closed, 1024>;
}

#[repr(C)]
struct Reads {
    /// The [`Word::ChannelEpoch`] at which none had a label that the process lacked.
    seen: u64,
    all: [Read; READS],
}

#[repr(C)]
struct Read {
    /// Zero while it is free.
    thread: u64,
    key: u64,
    /// The [`Word::ChannelEpoch`] at its start.
    epoch: u64,
}

#[repr(C)]
struct Closed {
    derived: Mark,
    object: u64,
    epoch: u64,
}

#[inline(always)]
fn own() -> Option<&'static mut Reads> {
    let leader = Task::current().leader();
    if has_backstop() && leader.storage() != 0 { READS_V1.of(leader) } else { None }
}

/// The current thread is about to read a pipe or a socket. This comes before the look at its label.
#[inline(always)]
pub fn begin(key: impl FnOnce() -> u64) {
    if has_backstop() {
        catch_up();
        claim_read(key());
    }
}

global! {
    fn claim_read(; key: u64) -> u32 {
        let task = Task::current();
        let Some(reads) = READS_V1.make(task.leader()) else { return 0 };
        let thread = u64::from(task.tid());
        free_read(reads, thread);
        for read in &mut reads.all {
            if read.thread == 0 && compare_and_swap(&mut read.thread, 0, thread) {
                read.key = key;
                read.epoch = word(Word::ChannelEpoch);
                break;
            }
        }
        0
    }
}

global! {
    fn free_read(reads: &mut Reads; thread: u64) -> u32 {
        if let Some(read) = reads.all.iter_mut().find(|read| read.thread == thread) {
            read.key = 0;
            read.thread = 0;
        }
        0
    }
}

/// For the hint at the end of the read, when it has looked at the label.
#[inline(always)]
pub fn end() {
    if let Some(reads) = own() {
        free_read(reads, Task::current().tid().into());
    }
}

/// A pipe or a socket has just been labelled.
#[inline(always)]
pub fn alert_readers() {
    if has_backstop() {
        raise(Word::ChannelEpoch);
    }
}

/// A pipe or a socket is about to lose its label. Its last reader may not have looked yet.
#[inline(always)]
pub fn keep_closed(key: u64, label: &Label) {
    if has_backstop() && label.derived.policies != 0 {
        raise(Word::ChannelEpoch);
        let epoch = word(Word::ChannelEpoch);
        CLOSED_V1.set(key, &Closed { derived: label.derived, object: label.object.into(), epoch });
    }
}

global! {
    /// Gathers in `scratch.label` what the noted reads have met. Gives the kind of the last of
    /// those.
    fn gather(scratch: &mut scratch::Scratch, reads: &mut Reads;) -> u32 {
        scratch.label.derived.policies = 0;
        scratch.label.object = Object::Pipe as u32;
        let found = &mut scratch.label;
        repeat(READS as u32, move |index| {
            let read = &reads.all[at_most(index, READS - 1)];
            let key = load(&read.key);
            let (derived, object) = match (LABELS_V1.get(key), CLOSED_V1.get(key)) {
                _ if key == 0 => return true,
                (Some(label), _) => (&label.derived, label.object),
                (None, Some(closed)) if closed.epoch > read.epoch => {
                    (&closed.derived, closed.object as u32)
                }
                _ => return true,
            };
            if derived.policies != 0 {
                found.derived.absorb(derived, u64::MAX);
                found.object = object;
            }
            true
        });
        scratch.label.object
    }
}

/// Taints the process with what its noted reads may have given it.
#[inline(always)]
pub fn catch_up() {
    let Some(reads) = own() else { return };
    let epoch = word(Word::ChannelEpoch);
    if reads.seen == epoch {
        return;
    }
    if has_reads(reads) == 0 {
        reads.seen = epoch;
        return;
    }
    scratch::with(|scratch| {
        let object = gather(scratch, reads);
        let derived = scratch.label.derived;
        scratch.take_up_other(
            if object == Object::Socket as u32 { Object::Socket } else { Object::Pipe },
            0,
        );
        intake::has_read(scratch, 0, &derived);
        reads.seen = epoch;
        PASS
    });
}

global! {
    fn has_reads(reads: &mut Reads;) -> u32 {
        u32::from(reads.all.iter().fold(0, |all, read| all | read.key) != 0)
    }
}
