//! Stops a doomed call. A signal alone would not: the call runs before the signal is looked at.

use sxn_common::calls::judge::Facts;
use sxn_common::calls::rows::{self, flag};
use sxn_common::calls::{PROOF, index};
use sxn_common::control::Word;
use sxn_common::verdict::Action;

use super::case::Case;
use super::enter::Kernel;
use super::state::{self, Process, Thread, doom};
use crate::control::{self, SEED};
use crate::kernel::program::{ALLOW, REFUSE};
use crate::kernel::task::Task;

global! {
    /// Dooms the case's call. If nothing is sure to stop it, the process has to die after it.
    pub fn condemn(process: &mut Process, case: &mut Case;) -> u32 {
        let key = rows::lever(SEED.load(), case.call.index);
        let lever = state::row(key).map_or(0, |row| row.flags);
        let guarded = lever & flag::GUARDED != 0 && Kernel.admits(key);
        let overridden = lever & flag::OVERRIDDEN != 0;
        if let Some(thread) = Thread::needed(Task::current()) {
            thread.arm(process).doom = if overridden && !guarded { doom::AT_ENTRY } else { doom::AT_HOOK };
            if guarded || overridden {
                return 0;
            }
        }
        (case.verdict.action, case.hit.header.call.escaped) = (Action::Kill as u32, 1);
        0
    }
}

#[inline(always)]
fn refusal() -> i32 {
    if Thread::armed().is_some_and(|thread| thread.call.doom != 0) { REFUSE } else { ALLOW }
}

program! {
    lsm guard(_arguments) {
        refusal()
    }
}

program! {
    kprobe override_call(arguments) {
        if let Some(thread) = Thread::armed() && thread.call.doom != 0 {
            thread.call.doom = doom::AT_HOOK;
            arguments.refuse_function();
        }
        ALLOW
    }
}

program! {
    /// A guard that also lets root ask for the proof.
    lsm lsm_path_mkdir(_arguments) {
        let task = Task::current();
        if task.registers().si() as u32 == PROOF && task.own().effective_uid() == 0
            && let Some(process) = Process::marked(task.leader())
        {
            process.prover = 1;
        }
        refusal()
    }
}

global! {
    /// Dooms the two calls with which a prover tries the levers.
    pub fn prove(process: &mut Process; index: u32) -> u32 {
        let (task, at) = (Task::current(), Task::current().registers());
        let (first, second) = (at.di() as u32, at.si() as u32);
        let asked = index == index::MKDIR && second == PROOF || index == index::GETPGID && first == PROOF;
        if asked && control::holds(Word::Judge) && let Some(thread) = Thread::needed(task) {
            thread.arm(process).doom = doom::AT_HOOK;
        }
        0
    }
}
