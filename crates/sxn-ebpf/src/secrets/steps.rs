//! Tells the daemon how each label and taint came to be, so that it can store and explain them.

use sxn_common::limits::{STEP_BYTES, TEXT_BYTES};
use sxn_common::record::Part;
use sxn_common::secrets::{Deed, Identity, Step, Word, traits};

use super::marks::raise;
use super::scratch::{self, Scratch};
use super::scripts;
use crate::control;
use crate::kernel::maps::{RingBuffer, TaskStorage};
use crate::kernel::memory::at_most;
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
    texts: [u8; 4 * TEXT_BYTES],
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
        let mut end = scratch.path.length + program.length;
        let mut found = traits::IN_CONTAINER * u8::from(header.container != 0);
        if let Some(script) = scripts::own() {
            end += script.path().copy_to(&mut letter.texts, end);
            found |= traits::RUNS_SCRIPT * u8::from(script.is_running != 0);
        }
        letter.texts[at_most(end, 3 * TEXT_BYTES)] = 0;
        letter.texts[at_most(end + 1, 3 * TEXT_BYTES)] = found;
        end += 2;
        end += scratch.hit.texts[Part::Cgroup as usize].copy_to(&mut letter.texts, end);
        send(letter, size_of::<Step>() as u32 + end);
        letter.step.id
    }
}

/// For a deed whose process and path do not matter.
#[inline(always)]
pub fn tell_briefly(identity: Identity, deed: Deed) {
    send(&Step { identity, deed: deed as u32, ..Step::default() }, size_of::<Step>() as u32);
}
