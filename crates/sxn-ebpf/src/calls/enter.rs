//! Judges each call of a bound process as it enters the kernel.

use sxn_common::calls::judge::{self, CallAttempt, Facts, PASSES, WATCHED};
use sxn_common::calls::rows::{self, Row, flag, needs};
use sxn_common::calls::{Rule, index, machines, order, origin};
use sxn_common::control::{Counter, Mode, Word};
use sxn_common::limits::BINDINGS;
use sxn_common::verdict::Action;

use super::scratch::{self, Scratch};
use super::state::{self, PROCESSES_V1, Process, THREADS_V2, Thread, doom};
use super::{agents, backstop, callers, code, files, levers, scope};
use crate::control::{self, INSTANCE};
use crate::kernel::clock::now;
use crate::kernel::memory::{at_most, compare_and_swap};
use crate::kernel::program::{ALLOW, has_backstop, may_miss_signals};
use crate::kernel::signals::{Handler, kill_current};
use crate::kernel::syscall::Registers;
use crate::kernel::task::Task;
use crate::kernel::text::Bytes;

pub struct Kernel;

impl Facts for Kernel {
    #[inline(always)]
    fn row(&self, key: u64) -> Option<&Row> {
        state::row(key)
    }

    #[inline(always)]
    fn admits(&self, key: u64) -> bool {
        admits(key) != 0
    }
}

global! {
    fn admits(; key: u64) -> u32 {
        let (task, Some(row)) = (Task::current(), state::row(key)) else { return 0 };
        let arguments = task.registers().arguments(task.in_32_bit_call());
        judge::admits(key, row, &arguments, state::exists).into()
    }
}

program! {
    tp_btf trace_sys_enter(arguments) {
        let task = Task::current();
        let leader = task.leader();
        if !state::CALL_TASKS_V1.passes(leader) {
            return ALLOW;
        }
        let Some(process) = PROCESSES_V1.of(leader) else {
            if !PROCESSES_V1.delete(leader) {
                control::count(Counter::NoStorage);
            }
            return ALLOW;
        };
        if task.filter() == 0 || agents::was_judged() == 0 {
            enter(task, process, Registers(arguments.get::<0>()), arguments.get::<1>() as u32);
        }
        ALLOW
    }
}

#[inline(always)]
pub fn enter(task: Task<true>, process: &mut Process, registers: Registers<true>, number: u32) {
    let was_judged = process.is_judged();
    if has_backstop() && was_judged && backstop::note_start() == 0 {
        return;
    }
    let mut call = CallAttempt { index: task.call_index(number), ..CallAttempt::default() };
    if process.review | process.armed | process.prover != 0 {
        attend(process, call.index);
        if has_backstop() && !was_judged && process.is_judged() {
            backstop::note_start();
        }
    }
    if process.needs & needs::SITES != 0 {
        code::locate(process, &mut call, registers.ip().wrapping_sub(2));
        callers::check(process, &mut call);
    }
    let finding = if process.count == 1 {
        judge::judge(&process.bindings[0], &call, &Kernel)
    } else {
        judge_all(process, &mut call)
    };
    if finding != PASSES && control::holds(Word::Judge) {
        deliberate(process, &mut call, finding);
    }
    if matches!(call.index, index::MUNMAP | index::MREMAP | index::SIGRETURN) {
        follow(process, call.index);
    }
}

global! {
    /// Ends the thread's last call, and brings the process's bindings up to date.
    fn attend(process: &mut Process; index: u32) -> u32 {
        if process.armed != 0
            && let Some(thread) = THREADS_V2.of(Task::current())
            && thread.armed_by != 0
            && (thread.armed_by == INSTANCE.load() || control::holds(Word::Judge))
        {
            if thread.call.doom == doom::AT_ENTRY {
                control::count(Counter::OverrideSkipped);
                kill_current();
            }
            if thread.call.undecided != 0
                && let Some(scratch) = scratch::CALL_CASES.of(Task::current())
            {
                scratch::close(scratch);
            }
            // The hint for the file that it has mapped is missing, unless the call failed.
            process.adopted |= u32::from(has_backstop() && thread.call.mapping.object != 0);
            thread.disarm(process);
        }
        if process.review != 0
            && let Some(scratch) = scope::review(process, false)
            && scratch.newly_stale != 0
        {
            files::grow_stale(process, scratch, scratch.newly_stale, Action::Audit as u32);
        }
        if process.prover != 0 {
            levers::prove(process, index);
        }
        0
    }
}

global! {
    fn judge_one(process: &mut Process, call: &mut CallAttempt; slot: u32) -> u32 {
        judge::judge(process.binding(slot), call, &Kernel)
    }
}

global! {
    pub fn judge_all(process: &mut Process, call: &mut CallAttempt;) -> u32 {
        let mut findings = PASSES;
        for slot in 0..process.count.min(BINDINGS as u32) {
            findings |= judge_one(process, call, slot);
        }
        findings
    }
}

/// Set in a word of findings, a byte for each slot, by anything but [`WATCHED`].
pub const VIOLATIONS: u64 = u64::MAX / 0xff * 0xfe;

global! {
    /// For a call that does not simply pass. `suspicion` is above [`WATCHED`] if it seems wrong.
    fn deliberate(process: &mut Process, call: &mut CallAttempt; suspicion: u32) -> u32 {
        let mut findings = 0;
        if suspicion == WATCHED {
            findings = settle_all(process, call);
            if findings & VIOLATIONS == 0 {
                return 0;
            }
        }
        let Some(scratch) = scratch::open() else {
            // Nothing can be asked or reported, and the call must not get away with it.
            return u32::from(control::mode(now()) == Mode::Enforce as u32 && kill_current());
        };
        let same_rules = scratch::reopen(process, scratch, 1) != 0;
        scratch.call = *call;
        code::relocate(process, scratch);
        if scratch.call.object != call.object {
            callers::check(process, &mut scratch.call);
        }
        if scratch.call.object == origin::UNIDENTIFIED && process.adopted != 0 {
            doubt_sites(process, scratch);
        }
        if suspicion != WATCHED || !same_rules {
            findings = settle_all(process, &mut scratch.call);
        }
        if scratch.call.false_caller != 0 {
            // The event names the caller, since the wrapper is not at fault.
            scratch.hit.header.call.address = scratch.call.false_caller;
            scratch.call.object = origin::NOT_FOUND;
            scratch.query.target = Bytes::NOTHING;
            code::relocate(process, scratch);
        }
        scratch::begin(scratch);
        for slot in 0..BINDINGS as u32 {
            add_slot_finding(process, scratch, slot, (findings >> (8 * slot)) as u32 & 0xff);
        }
        if scratch.verdict.refuses() {
            levers::condemn(process, scratch);
        } else {
            for slot in 0..BINDINGS as u32 {
                let_pass(process, scratch.call.index, slot, (findings >> (8 * slot)) as u32 & 0xff);
            }
        }
        scratch::close(scratch)
    }
}

global! {
    fn add_slot_finding(
        process: &mut Process,
        scratch: &mut Scratch;
        slot: u32,
        finding: u32
    ) -> u32 {
        if finding > WATCHED {
            scratch::add_finding(scratch, finding, process.binding(slot));
        }
        0
    }
}

global! {
    /// A call that is out of order and is made all the same takes its place in the order.
    fn let_pass(process: &mut Process; index: u32, slot: u32, finding: u32) -> u32 {
        if finding == Rule::Order as u32
            && let Some(row) = state::row(rows::call(process.binding(slot).profile, index))
            && let Some(thread) = THREADS_V2.of(Task::current())
        {
            thread.order(process).advance(slot, row.place);
        }
        0
    }
}

/// A process that was taken hold of while running calls from a file that could not be read. That
/// may be any build of one of its objects.
#[inline(always)]
fn doubt_sites(process: &mut Process, scratch: &mut Scratch) {
    let slots = fresh_sites(process);
    if slots != 0 {
        scratch.query.path = scratch.query.target;
        files::grow_stale(process, scratch, slots, Action::Audit as u32);
    }
}

global! {
    /// A bit for each slot whose sites are checked.
    fn fresh_sites(process: &mut Process;) -> u32 {
        let checked = |needs: u32| u32::from(needs & (needs::SITES | needs::STALE) == needs::SITES);
        let slots =
            process.bindings.iter().rev().fold(0, |all, binding| all << 1 | checked(binding.needs));
        slots & ((1 << (process.count % 16)) - 1)
    }
}

global! {
    pub fn settle_all(process: &mut Process, call: &mut CallAttempt;) -> u64 {
        let mut findings = 0;
        for slot in 0..process.count.min(BINDINGS as u32) {
            findings |= u64::from(settle(process, call, slot)) << (8 * slot);
        }
        findings
    }
}

global! {
    /// Judges the call for one binding, and moves that binding's order and machines on.
    fn settle(process: &mut Process, call: &mut CallAttempt; slot: u32) -> u32 {
        let finding = judge_one(process, call, slot);
        if finding != WATCHED {
            return finding;
        }
        let Some(row) = state::row(rows::call(process.binding(slot).profile, call.index)) else {
            return PASSES;
        };
        let Some(thread) = Thread::needed(Task::current()) else { return Rule::State as u32 };
        if row.flags & (flag::PATTERNS | flag::PATTERNS << 1) != 0 {
            thread.arm(process).watched = call.index + 1;
        }
        if row.flags & flag::ORDERED != 0
            && take_place(process, thread, slot, row.follows, row.place) == 0
        {
            return Rule::Order as u32;
        }
        if row.flags & flag::MACHINES == 0 {
            return PASSES;
        }
        let is_in_doubt = has_backstop() && backstop::take_doubt(slot) != 0;
        for _ in 0..4 {
            let states = &mut process.binding(slot).states;
            let before = *states;
            let profile = process.binding(slot).profile;
            let mut after = step(before, call.index, profile);
            let [earlier, latest] = thread.steps[at_most(slot, BINDINGS - 1)];
            if after == machines::REFUSED && is_in_doubt && before == u64::from(latest) {
                after = step(earlier.into(), call.index, profile);
            }
            if after == machines::REFUSED {
                break;
            }
            if compare_and_swap(&mut process.binding(slot).states, before, after) {
                thread.steps[at_most(slot, BINDINGS - 1)] = [before as u32, after as u32];
                thread.arm(process).stepped |= 1 << (slot % 8);
                return PASSES;
            }
        }
        Rule::State as u32
    }
}

global! {
    /// Moves a slot's order on to a call's `place`. Gives zero if it may not follow the one before.
    fn take_place(
        process: &mut Process,
        thread: &mut Thread;
        slot: u32,
        follows: u64,
        place: u32
    ) -> u32 {
        let order = thread.order(process);
        let before = order.advance(slot, place);
        if order::allows(follows, place, before) {
            return 1;
        }
        // A refused call did not happen. Otherwise a second try would follow the first.
        order.advance(slot, before);
        // The hint that a handler has begun may be missing.
        let fits_handler = may_miss_signals() && order::allows(follows, place, order::SIGNAL);
        if !fits_handler || backstop::may_be_in_handler() == 0 {
            return 0;
        }
        order.enter_handler();
        order.advance(slot, place);
        1
    }
}

global! {
    fn step(; states: u64, index: u32, profile: u64) -> u64 {
        state::row(rows::call(profile, index))
            .map_or(states, |row| machines::step(states, &row.steps))
    }
}

global! {
    /// Keeps up with the calls that end a range of code or a signal handler.
    fn follow(process: &mut Process; index: u32) -> u32 {
        const FIXED: u64 = 2;
        let task = Task::current();
        let at = Task::current().registers();
        if index == index::SIGRETURN {
            let judges = process.needs & needs::ORDER != 0 && control::holds(Word::Judge);
            if judges && let Some(thread) = THREADS_V2.of(task) {
                thread.order(process).leave_handler();
            }
            return 0;
        }
        code::forget(process, at.di(), at.di().wrapping_add(at.si()));
        if index == index::MREMAP && at.r10() & FIXED != 0 {
            code::forget(process, at.r8(), at.r8().wrapping_add(at.dx()));
        }
        0
    }
}

program! {
    tp_btf trace_signal_deliver(arguments) {
        if Handler::<true>(arguments.get::<2>()).address() > 1
            && let Some(process) = Process::current()
            && control::holds(Word::Judge)
            && let Some(thread) = THREADS_V2.of(Task::current())
        {
            thread.order(process).enter_handler();
        }
        ALLOW
    }
}

program! {
    tp_btf trace_sys_exit(arguments) {
        let result = arguments.get::<1>() as i64;
        let has_failed = (-4095..0).contains(&result);
        if !has_failed && !has_backstop() {
            return ALLOW;
        }
        let Some(process) = Process::current() else { return ALLOW };
        let task = Task::current();
        // During an upgrade, the other set would take a call that this one has ended for an unseen
        // one.
        let is_in_charge = has_backstop() && control::holds(Word::Judge);
        let is_late = is_in_charge && process.is_judged() && backstop::is_unjudged(task, result);
        let is_restarting = is_late && backstop::is_restart(result);
        if is_late {
            enter(task, process, task.registers(), task.registers().call() as u32);
        }
        if is_in_charge {
            backstop::note_end(task, is_restarting);
        }
        if has_failed && !is_restarting && let Some(thread) = Thread::armed() {
            undo_steps(process, thread);
        }
        ALLOW
    }
}

global! {
    /// A call that fails, or that is going to be restarted, moves no machine.
    fn undo_steps(process: &mut Process, thread: &mut Thread;) -> u32 {
        for (slot, (binding, [before, after])) in
            process.bindings.iter_mut().zip(&thread.steps).enumerate()
        {
            if thread.call.stepped >> slot & 1 != 0 {
                compare_and_swap(&mut binding.states, (*after).into(), (*before).into());
            }
        }
        0
    }
}
