//! Records the calls of some processes and their descendants. Each recording loads its own copy.

mod backups;
mod calls;
mod mappings;
mod processes;
mod targets;

use sxn_common::calls::trace::{self, CUT, Kind, LIVE_THREADS, LOST, Trace};
use sxn_common::limits::TEXT_BYTES;

use crate::kernel::clock::monotonic;
use crate::kernel::fs::{Dentry, File, Mount, Place};
use crate::kernel::maps::{Array, RingBuffer, TaskStorage};
use crate::kernel::memory::{at_most, copy, fetch_add};
use crate::kernel::task::{Node, Task};
use crate::kernel::text::Text;

map! {
    /// The daemon sets its size.
    static TRACES: RingBuffer<4096>;
}

map! {
    static COUNTERS: Array<u64, { trace::COUNTERS }>;
}

map! {
    static FOLLOWED: TaskStorage<Followed>;
}

map! {
    static NOTES: TaskStorage<Notes>;
}

#[repr(C)]
struct Message {
    trace: Trace,
    texts: [u8; 2 * TEXT_BYTES + 8],
}

#[repr(C)]
struct Followed {
    /// Zero for the process whose children alone are recorded.
    recorded: u32,
    /// Set once the call under way has shown its program.
    launched: u32,
    /// Set for a new task until the hint of its fork comes.
    is_unannounced: u32,
    /// Set while it counts among [`LIVE_THREADS`].
    is_live: u32,
    /// Set while the end of a call may come with no start: a fork's, an exec's, or an older one's.
    is_mid_call: u64,
    /// Its kind is zero between calls.
    call: Message,
}

/// Room for the messages that are not calls, with the task that writes them.
#[repr(C)]
struct Notes {
    message: Message,
    text: Text,
    node: Node,
    inside_unit: u64,
}

#[inline(always)]
fn count(counter: u32, change: u64) {
    COUNTERS.get(counter).map(|count| fetch_add(count, change));
}

#[inline(always)]
fn send(message: &Message, text_bytes: u32) {
    if !TRACES.leave(message, size_of::<Trace>() as u32 + text_bytes) {
        count(LOST, 1);
    }
}

#[inline(always)]
fn recorded(task: Task<true>) -> Option<&'static mut Followed> {
    if task.storage() == 0 { None } else { FOLLOWED.of(task).filter(|found| found.recorded != 0) }
}

/// Gives whether the task is new to the recording.
#[inline(always)]
fn follow(task: Task<true>) -> bool {
    let Some(followed) = FOLLOWED.make(task) else {
        count(LOST, 1);
        return false;
    };
    let is_new = core::mem::replace(&mut followed.recorded, 1) == 0;
    if is_new {
        followed.is_live = 1;
        followed.is_mid_call = 1;
        count(LIVE_THREADS, 1);
    }
    is_new
}

/// The current task, if it is recorded. It is from its first call on, even if its fork went unseen.
#[inline(always)]
fn calling() -> Option<&'static mut Followed> {
    let task = Task::current();
    let followed = if task.storage() == 0 { None } else { FOLLOWED.of(task) }?;
    if core::mem::take(&mut followed.is_unannounced) != 0 && follow(task) {
        count(LOST, 1);
    }
    (followed.recorded != 0).then_some(followed)
}

/// A message about `task`, to be filled in and given to [`send_note`].
#[inline(always)]
fn note(kind: Kind, task: Task<true>) -> Option<&'static mut Notes> {
    let Some(notes) = NOTES.make(Task::current()) else {
        count(LOST, 1);
        return None;
    };
    let kind = kind as u16;
    let pid = task.pid();
    let tid = task.tid();
    let time = monotonic();
    notes.message.trace = Trace { kind, pid, tid, time, ..Trace::default() };
    Some(notes)
}

global! {
    /// Adds the path of a place, unless its dentry is null.
    fn send_note(notes: &mut Notes; dentry: u64, mount: u64) -> u32 {
        let mut length = 0;
        if dentry != 0 {
            notes.text.clear();
            let span = notes.text.path(Place { dentry: Dentry(dentry), mount: Mount(mount) });
            let path = notes.text.bytes(span);
            length = path.length;
            copy(&mut notes.message.texts[..at_most(length, TEXT_BYTES)], path.address);
            notes.message.trace.lengths[0] = length as u16 | if path.cut != 0 { CUT } else { 0 };
        }
        send(&notes.message, length);
        0
    }
}

#[inline(always)]
fn send_with_file(notes: &mut Notes, file: File) {
    let place = file.visible_place();
    send_note(notes, if file.is_null() { 0 } else { place.dentry.0 }, place.mount.0);
}
