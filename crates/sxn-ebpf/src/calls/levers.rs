//! Stops a doomed call. A signal alone would not: the call runs before the signal is looked at.

use sxn_common::calls::judge::Facts;
use sxn_common::calls::rows::{self, flag};
use sxn_common::calls::{PROOF, index};
use sxn_common::control::{Counter, Word};
use sxn_common::verdict::Action;

use super::backstop;
use super::enter::Kernel;
use super::scratch::Scratch;
use super::state::{self, Process, Thread, doom};
use crate::control::{self, SEED};
use crate::kernel::program::{ALLOW, PASS, errno, or_else};
use crate::kernel::task::Task;

global! {
    /// Dooms the scratch's call. If nothing is sure to stop it, the process has to die after it.
    pub fn condemn(process: &mut Process, scratch: &mut Scratch;) -> u32 {
        let key = rows::lever(SEED.load(), scratch.call.index);
        let has_run = backstop::has_run();
        if has_run {
            control::count(Counter::JudgedLate);
        }
        let lever = if has_run { 0 } else { state::row(key).map_or(0, |row| row.flags) };
        let guarded = lever & flag::GUARDED != 0 && Kernel.admits(key);
        let overridden = lever & flag::OVERRIDDEN != 0;
        if let Some(thread) = Thread::needed(Task::current()) {
            thread.arm(process).doom =
                if overridden && !guarded { doom::AT_ENTRY } else { doom::AT_HOOK };
            if guarded || overridden {
                return 0;
            }
        }
        scratch.verdict.action = Action::Kill as u32;
        scratch.hit.header.call.escaped = 1;
        0
    }
}

#[inline(always)]
fn refusal() -> u32 {
    or_else(backstop::catch_up(), || match Thread::armed() {
        Some(thread) if thread.call.doom != 0 => errno::EPERM,
        _ => PASS,
    })
}

failing! {
    guard(_arguments) {
        refusal()
    }
}

program! {
    kprobe override_call(arguments) {
        if let Some(thread) = Thread::armed() && thread.call.doom != 0 && backstop::is_current(Task::current()) {
            thread.call.doom = doom::AT_HOOK;
            arguments.refuse_function();
        }
        ALLOW
    }
}

failing! {
    /// A guard that also lets root ask for the proof.
    lsm_path_mkdir(_arguments) {
        let task = Task::current();
        if task.registers().si() as u32 == PROOF && task.own().effective_uid() == 0
            && let Some(process) = Process::marked(task.leader())
        {
            process.prover = 1;
        }
        refusal()
    }
}

/// Whether the current call is one of the two with which a prover tries the levers.
#[inline(always)]
pub fn is_proof(index: u32) -> bool {
    let at = Task::current().registers();
    index == index::MKDIR && at.si() as u32 == PROOF
        || index == index::GETPGID && at.di() as u32 == PROOF
}

global! {
    /// Dooms those two calls.
    pub fn prove(process: &mut Process; index: u32) -> u32 {
        if is_proof(index)
            && control::holds(Word::Judge)
            && let Some(thread) = Thread::needed(Task::current())
        {
            thread.arm(process).doom = doom::AT_HOOK;
        }
        0
    }
}
