//! Tells the daemon how each label and taint came to be, so that it can store and explain them.

use sxn_common::limits::{STEP_BYTES, TEXT_BYTES};
use sxn_common::secrets::{Deed, Identity, Step, Word};

use super::marks::raise;
use super::scratch::{self, Scratch};
use crate::control;
use crate::kernel::maps::{RingBuffer, TaskStorage};
use crate::kernel::task::Task;

map! {
    static STEPS_V1: RingBuffer<STEP_BYTES>;
}

map! {
    static LETTERS: TaskStorage<Letter>;
}

#[repr(C)]
struct Letter {
    step: Step,
    texts: [u8; 2 * TEXT_BYTES],
}

#[inline(always)]
fn send<T>(letter: &T, bytes: u32) {
    if !STEPS_V1.send(letter, bytes) {
        raise(Word::LostSteps);
    }
}

/// About `scratch.thing`, and what comes `scratch.from`. Gives the step's id.
#[inline(always)]
pub fn tell(scratch: &mut Scratch, deed: u32) -> u64 {
    scratch::describe(scratch);
    scratch::name(scratch);
    tell_known(scratch, deed)
}

global! {
    /// The same, once the process has been described and the thing named.
    pub fn tell_known(scratch: &mut Scratch; deed: u32) -> u64 {
        let Some(letter) = LETTERS.make(Task::current()) else {
            raise(Word::LostSteps);
            return control::next_sequence();
        };
        let program = scratch.program();
        let header = &scratch.hit.header;
        let step = &mut letter.step;
        step.id = control::next_sequence();
        step.from = scratch.from;
        step.time = header.time;
        step.identity = scratch.thing.identity;
        step.deed = deed;
        step.object = scratch.thing.object;
        step.pid = header.pid;
        step.uid = header.euid;
        letter.step.path_bytes = scratch.path.copy_to(&mut letter.texts, 0);
        letter.step.program_bytes = program.copy_to(&mut letter.texts, scratch.path.length);
        send(letter, size_of::<Step>() as u32 + scratch.path.length + program.length);
        letter.step.id
    }
}

/// A file's label has gone, or its derived one.
#[inline(always)]
pub fn dropped(identity: Identity) {
    send(
        &Step { identity, deed: Deed::Dropped as u32, ..Step::default() },
        size_of::<Step>() as u32,
    );
}
