//! Tells the daemon how each label and taint came to be, so that it can store and explain them.

use sxn_common::limits::{STEP_BYTES, TEXT_BYTES};
use sxn_common::secrets::{Deed, Identity, Step, Word};

use super::case::{self, Case};
use super::marks::raise;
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

/// About `case.thing`, and what comes `case.from`. Gives the step's id.
#[inline(always)]
pub fn tell(case: &mut Case, deed: u32) -> u64 {
    case::describe(case);
    case::name(case);
    tell_known(case, deed)
}

global! {
    /// The same, once the process has been described and the thing named.
    pub fn tell_known(case: &mut Case; deed: u32) -> u64 {
        let Some(letter) = LETTERS.make(Task::current()) else {
            raise(Word::LostSteps);
            return control::next_sequence();
        };
        let (program, header) = (case.program(), &case.hit.header);
        let step = &mut letter.step;
        (step.id, step.from, step.time) = (control::next_sequence(), case.from, header.time);
        (step.identity, step.deed, step.object) = (case.thing.identity, deed, case.thing.object);
        (step.pid, step.uid) = (header.pid, header.euid);
        letter.step.path_bytes = case.path.copy_to(&mut letter.texts, 0);
        letter.step.program_bytes = program.copy_to(&mut letter.texts, case.path.length);
        send(letter, size_of::<Step>() as u32 + case.path.length + program.length);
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
