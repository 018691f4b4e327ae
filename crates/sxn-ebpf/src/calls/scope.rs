//! Binds processes to policies. Whatever may change a process's scopes only marks it, and it is
//! judged at its own next call. So other processes' calls cost two loads.

use sxn_common::NO_USER;
use sxn_common::calls::machines;
use sxn_common::calls::rows::{Binding, needs};
use sxn_common::control::{Counter, Word};
use sxn_common::hash::mix;
use sxn_common::limits::{BINDINGS, POLICIES, RANGES};
use sxn_common::table::scope_bit;

use super::scratch::{self, Scratch};
use super::state::{CALL_TASKS_V1, PROCESSES_V1, Process, THREADS_V2, Thread};
use super::updates::Survey;
use super::{backstop, files, unscoped};
use crate::kernel::memory::{assign, at_most, publish};
use crate::kernel::program::{ALLOW, REFUSE, repeat};
use crate::kernel::task::{CLONE_THREAD, Task};
use crate::{control, policy};

global! {
    /// Binds the process by the open table. `fresh` says that its program is just starting.
    pub fn bind(process: &mut Process, scratch: &mut Scratch; fresh: u32) -> u32 {
        if fresh == 0 && process.count != 0 {
            scratch.hit.header.container = process.container;
        }
        process.container = scratch.hit.header.container;
        scratch.query.rule = NO_USER;
        scratch.query.culprit = NO_USER;
        scratch.query.select(&mut scratch.hit);
        scratch.bound = Binding::default();
        let inner = &mut *process;
        let again = &mut *scratch;
        repeat(again.query.table.policies.min(POLICIES as u32), move |index| {
            !again.query.selects(scope_bit(index)) || bind_policy(inner, again, index, fresh) == 0
        });
        // Other threads go on reading meanwhile, so the count comes last.
        process.needs = scratch.bound.needs;
        process.count = scratch.bound.policy;
        process.adopted |= u32::from(fresh == 0 && process.stamp != scratch.bound.profile);
        process.stamp = scratch.bound.profile;
        process.generation = scratch.query.table.generation;
        0
    }
}

global! {
    fn bind_policy(process: &mut Process, scratch: &mut Scratch; index: u32, fresh: u32) -> u32 {
        let Some(policy) = scratch.query.policy(index).filter(|policy| policy.profile != 0) else {
            return 0;
        };
        let mut profile = policy.profile;
        let mut needs = policy.call_needs;
        let mut slot = scratch.bound.policy;
        if slot >= BINDINGS as u32 {
            // With no rows, this refuses every call.
            control::count(Counter::TooManyPolicies);
            profile = !profile;
            needs = needs::CLOSED;
            slot = BINDINGS as u32 - 1;
        }
        if needs & needs::SITES != 0 && runs_other_builds(process, profile) != 0 {
            needs |= needs::STALE;
        }
        let old = *process.binding(slot);
        let previous = if slot < scratch.slots_before { old.needs } else { 0 };
        let same = old.profile == profile && slot < scratch.slots_before;
        if needs & needs::REBINDS != 0 && fresh == 0 {
            needs |= process.survey.needs(index, scratch.query.table.generation, previous, same);
        }
        let is_stale = |needs: u32| needs & (needs::STALE | needs::PRESUMED) == needs::STALE;
        if is_stale(needs) && !(same && is_stale(previous)) {
            scratch.newly_stale |= 1 << (slot % 8);
        }
        let binding = process.binding(slot);
        let states = match fresh {
            0 if same => binding.states,
            // Only the programs in charge follow the machines from their start.
            1.. if control::holds(Word::Judge) => machines::START,
            _ => machines::UNKNOWN,
        };
        *binding = Binding { profile, policy: index, needs, states };
        scratch.bound = Binding {
            profile: mix(scratch.bound.profile, profile),
            policy: slot + 1,
            needs: scratch.bound.needs | needs,
            states: 0,
        };
        0
    }
}

global! {
    fn runs_other_builds(process: &mut Process; profile: u64) -> u32 {
        let used = process.used.min(RANGES as u32);
        // A round after the last range, since an end in the very last round does not show.
        repeat(used + 1, move |index| {
            let range = &process.ranges[at_most(index, RANGES - 1)];
            index >= used || range.end == 0 || !files::is_stale(profile, range.identity)
        })
        .into()
    }
}

/// Binds the current process, and gives its scratch unless it is in no scope.
#[inline(always)]
pub fn review(process: &mut Process, fresh: bool) -> Option<&'static mut Scratch> {
    let scratch = scratch::open()?;
    publish(&mut process.review, 0);
    scratch.slots_before = process.count;
    scratch.newly_stale = 0;
    if scratch.query.open() {
        bind(process, scratch, fresh.into());
    }
    if process.count != 0 || process.prover != 0 {
        return Some(scratch);
    }
    release(process.generation);
    None
}

global! {
    /// Frees all of an unbound process's state, so that its calls pass the first test again.
    fn release(; generation: u32) -> u32 {
        let task = Task::current();
        scratch::CALL_CASES.delete(task);
        THREADS_V2.delete(task);
        CALL_TASKS_V1.forget(task.leader());
        PROCESSES_V1.delete(task.leader());
        // The daemon may have marked the process while it was being judged.
        if policy::header().is_some_and(|table| table.generation != generation) {
            Process::marked(task.leader());
        }
        0
    }
}

/// For a thread that is alone in its process.
#[inline(always)]
fn has_state(task: Task<true>) -> bool {
    task.storage() != 0 && (PROCESSES_V1.of(task).is_some() || THREADS_V2.of(task).is_some())
}

program! {
    /// The program and the credentials are the new ones, and nothing is mapped yet.
    lsm lsm_bprm_committed_creds(_arguments) {
        let task = Task::current();
        let fingerprint = unscoped::fingerprint();
        if !has_state(task) && unscoped::is_known(fingerprint) {
            return ALLOW;
        }
        let Some(process) = Process::marked(task) else { return ALLOW };
        process.used = 0;
        process.adopted = 0;
        process.prover = 0;
        process.ranges.iter_mut().for_each(|range| range.end = 0);
        if review(process, true).is_none() {
            // One that could not be judged is still marked.
            if !has_state(task) {
                unscoped::remember(fingerprint);
            }
            return ALLOW;
        }
        process.callers = [0; _];
        process.survey = Survey::empty(process.generation);
        backstop::note_exec(task);
        if process.needs & needs::ORDER != 0 && let Some(thread) = Thread::needed(task) {
            thread.start_order(process);
        }
        ALLOW
    }
}

program! {
    lsm lsm_task_alloc(arguments) {
        const NEW_PIDS_OR_CGROUP: u64 = 0x2000_0000 | 0x2_0000_0000;
        let child = Task::<true>(arguments.get::<0>());
        let flags = arguments.get::<1>();
        let Some(parent) = Process::current() else {
            if flags & NEW_PIDS_OR_CGROUP != 0 && flags & CLONE_THREAD == 0 {
                Process::marked(child);
            }
            return ALLOW;
        };
        let failure = if parent.count != 0 { REFUSE } else { ALLOW };
        if flags & CLONE_THREAD == 0 {
            let Some(copy) = Process::marked(child) else { return failure };
            assign(copy, parent);
            copy.armed = 0;
            copy.prover = 0;
            copy.review |= flags & NEW_PIDS_OR_CGROUP | u64::from(copy.count == 0);
        }
        if parent.count != 0 {
            backstop::note_child(child);
        }
        if parent.needs & needs::ORDER != 0 {
            let Some(thread) = Thread::needed(child) else { return failure };
            thread.start_order(parent);
        }
        ALLOW
    }
}

program! {
    lsm lsm_task_free(arguments) {
        CALL_TASKS_V1.forget(Task(arguments.get::<0>()));
        ALLOW
    }
}

program! {
    lsm lsm_task_fix_setuid(_arguments) {
        Process::marked(Task::current().leader());
        ALLOW
    }
}

program! {
    tp_btf trace_cgroup_attach_task(arguments) {
        let task = Task::<true>(arguments.get::<2>());
        if task.makes_calls() {
            Process::marked(task.leader());
        }
        ALLOW
    }
}

program! {
    /// The daemon runs this after a change of policies.
    iter each_task(arguments) {
        let task = Task::<true>(arguments.get::<1>());
        if !task.is_null() && task.makes_calls() && let Some(process) = Process::marked(task.leader()) {
            process.survey.finish();
            publish(&mut process.review, 1);
        }
        ALLOW
    }
}
