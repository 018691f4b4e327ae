//! Tells a transaction's keeper what only it can follow up.

use sxn_common::limits::{ANSWER_SECONDS, NOTE_BYTES, TEXT_BYTES, TRANSACTIONS};
use sxn_common::tx::note::{Kind, Note};
use sxn_common::tx::state::Phase;

use super::table::{Slot, doom, slot};
use crate::kernel::clock::now;
use crate::kernel::fs::{Dentry, Inode, Mount, Name, Place};
use crate::kernel::maps::{Rings, TaskStorage};
use crate::kernel::memory::{fetch_add, load};
use crate::kernel::task::Task;
use crate::kernel::text::Text;

map! {
    static NOTES: Rings<NOTE_BYTES, TRANSACTIONS>;
}

map! {
    static DRAFTS: TaskStorage<Draft>;
}

#[repr(C)]
struct Draft {
    text: Text,
    letter: Letter,
}

#[repr(C)]
struct Letter {
    note: Note,
    texts: [u8; 2 * TEXT_BYTES],
}

/// What a note is about.
#[repr(C)]
pub struct Subject {
    /// Without a mount, its path goes from the root of its filesystem.
    pub place: Place,
    /// Unless this is empty, the name that is meant in the directory `place`.
    pub child: Name,
    /// What was found there, or the process that is to get a signal.
    pub found: u64,
    pub kind: Kind,
    pub value: u32,
}

impl Subject {
    #[inline(always)]
    pub fn new(kind: Kind, dentry: u64, value: u32) -> Self {
        let place = Place { dentry: Dentry(dentry), mount: Mount(0) };
        Self { place, child: Name::default(), found: 0, kind, value }
    }
}

global! {
    fn write(subject: &mut Subject; index: u32, id: u64) -> u32 {
        let Some(Draft { text, letter }) = DRAFTS.make(Task::current()) else { return 0 };
        let task = Task::current_untyped();
        let note = &mut letter.note;
        let place = subject.place;
        note.id = id;
        note.kind = subject.kind as u32;
        note.value = subject.value;
        note.pid = task.pid();
        note.tid = task.tid();
        note.euid = task.own().effective_uid();
        note.inode = subject.found;
        if matches!(subject.kind, Kind::Unsure | Kind::Watch) {
            let found = Inode::<false>(subject.found);
            note.inode = found.number();
            note.mode = found.mode();
            note.uid = found.uid();
            note.gid = found.gid();
        }
        let filesystem = place.dentry.filesystem();
        note.device = if place.mount.is_null() { filesystem.device() } else { 0 };
        text.clear();
        let span = if subject.child.length == 0 {
            text.path(place)
        } else {
            text.path_in(place, subject.child)
        };
        let path = text.bytes(span);
        letter.note.is_cut = path.cut;
        letter.note.path_bytes = path.copy_to(&mut letter.texts, 0);
        text.clear();
        let span = text.path(task.memory().program().place());
        letter.note.program_bytes = text.bytes(span).copy_to(&mut letter.texts, path.length);
        let bytes = size_of::<Note>() as u32 + path.length + letter.note.program_bytes;
        u32::from(NOTES.get(index).is_some_and(|ring| ring.send(letter, bytes)))
    }
}

/// A transaction whose keeper cannot be told has lost.
#[inline(always)]
pub fn send(subject: &mut Subject, index: u32) -> bool {
    let Some(slot) = slot(index) else { return false };
    let is_sent = write(subject, index, slot.id) != 0;
    if !is_sent {
        doom(slot, Phase::Doomed);
    }
    is_sent
}

/// Comes before a note for whose answer a member is going to wait.
#[inline(always)]
pub fn ask(slot: &mut Slot) {
    slot.asked_until = now() + ANSWER_SECONDS * 1_000_000_000;
    fetch_add(&mut slot.asked, 1);
}

#[inline(always)]
pub fn is_unanswered(slot: &Slot) -> bool {
    load(&slot.answered) < load(&slot.asked)
}
