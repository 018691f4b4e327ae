//! Judges a call whose `sys_enter` was skipped.
//!
//! Each thread of a bound process keeps the signature of its last judged call. A guard that meets
//! another call judges that itself, as far as its small program can. A call that passes goes on.
//! One that seems wrong needs the policies, so it is made again: `sys_exit` judges it on its way
//! out, or `sys_enter` on its way back in. A call that meets no guard is judged by `sys_exit`, once
//! it has run.

use sxn_common::calls::judge::{self, CallAttempt, Facts, PASSES, WATCHED};
use sxn_common::calls::rows::{Row, needs};
use sxn_common::control::{Counter, Mode, Word};
use sxn_common::limits::BINDINGS;
use sxn_common::verdict::Action;

use super::enter::{VIOLATIONS, judge_all, settle_all};
use super::state::{self, Process, THREADS_V2, Thread, doom};
use super::{code, levers};
use crate::kernel::clock::now;
use crate::kernel::maps::TaskStorage;
use crate::kernel::program::{PASS, has_backstop, repeat};
use crate::kernel::signals::{RESTART, prepare_restart};
use crate::kernel::task::Task;
use crate::{control, policy};

map! {
    static JUDGED_V1: TaskStorage<Judged>;
}

/// For how long a call is made again while both tracepoints are skipped. A real-time task has to
/// let the others run once a second, and so the one that is in the way.
const RESTART_TIMEOUT: u64 = 2_000_000_000;

mod stage {
    /// The thread was running before it was watched.
    pub const UNKNOWN: u32 = 0;
    pub const STARTED: u32 = 1;
    pub const ENDED: u32 = 2;
    /// It has been judged on its way out, and is going to be made again.
    pub const RESTARTING: u32 = 3;
    /// An exec changes the registers, so the signature is only the address of the call.
    pub const IN_EXEC: u32 = 4;
}

/// A thread's last judged call.
#[repr(C)]
struct Judged {
    signature: u64,
    /// When a guard first had the current call made again, or zero.
    restarted_at: u64,
    stage: u32,
    /// A bit for each slot whose machines moved for a call that may have failed.
    doubted_slots: u32,
}

#[inline(always)]
fn signature(task: Task<true>) -> u64 {
    let at = task.registers();
    let arguments = at.arguments(task.in_32_bit_call());
    let start = at.ip() ^ at.call() << 48;
    arguments.into_iter().fold(start, |all, one| all.wrapping_mul(0x9e37_79b1) ^ one)
}

impl Judged {
    #[inline(always)]
    fn covers(&self, task: Task<true>) -> bool {
        match self.stage {
            stage::ENDED => false,
            stage::IN_EXEC => self.signature == task.registers().ip(),
            _ => self.signature == signature(task),
        }
    }
}

#[inline(always)]
fn judged(task: Task<true>) -> Option<&'static mut Judged> {
    if has_backstop() { JUDGED_V1.of(task) } else { None }
}

#[inline(always)]
fn note(task: Task<true>, signature: u64, stage: u32) {
    if has_backstop()
        && let Some(judged) = JUDGED_V1.make(task)
    {
        judged.signature = signature;
        judged.stage = stage;
    }
}

/// The current thread's exec is past the point at which it can fail.
#[inline(always)]
pub fn note_exec(task: Task<true>) {
    note(task, task.registers().ip(), stage::IN_EXEC);
}

/// A new thread begins by returning from the current call.
#[inline(always)]
pub fn note_child(child: Task<true>) {
    note(child, signature(Task::current()), stage::STARTED);
}

global! {
    /// Notes that the current call is being judged. Gives zero if that has been done already.
    pub fn note_start(;) -> u32 {
        let task = Task::current();
        let Some(judged) = JUDGED_V1.make(task) else { return 1 };
        let signature = signature(task);
        let is_known = judged.stage == stage::RESTARTING && judged.signature == signature;
        if judged.stage == stage::STARTED
            && let Some(thread) = THREADS_V2.of(task)
        {
            judged.doubted_slots |= thread.call.stepped as u32;
        }
        judged.signature = signature;
        judged.stage = stage::STARTED;
        judged.restarted_at = 0;
        u32::from(!is_known)
    }
}

global! {
    /// Whether it is unknown if the call that last moved a slot's machines has failed. This ends
    /// the doubt.
    pub fn take_doubt(; slot: u32) -> u32 {
        let Some(judged) = judged(Task::current()) else { return 0 };
        let bit = 1 << (slot % 8);
        let doubt = judged.doubted_slots & bit;
        judged.doubted_slots &= !bit;
        doubt
    }
}

global! {
    /// Whether the thread may be in a signal handler: one blocks its own signal.
    pub fn may_be_in_handler(;) -> u32 {
        const SIGNALS: u32 = 64;
        let task = Task::current_untyped();
        let blocked = task.blocked_signals();
        let is_handled =
            |index: u32| blocked >> (index % SIGNALS) & 1 != 0 && task.handles(index + 1);
        repeat(SIGNALS + 1, |index| index == SIGNALS || !is_handled(index)).into()
    }
}

/// Whether what the thread is armed with is for the current call.
#[inline(always)]
pub fn is_current(task: Task<true>) -> bool {
    judged(task).is_none_or(|judged| judged.stage == stage::UNKNOWN || judged.covers(task))
}

/// For a guard. Gives the error that has the call made again, or [`PASS`].
#[inline(always)]
pub fn catch_up() -> u32 {
    if has_backstop()
        && let Some(process) = Process::current()
    {
        judge_unseen(process)
    } else {
        PASS
    }
}

global! {
    fn judge_unseen(process: &mut Process;) -> u32 {
        let task = Task::current();
        if !process.is_judged() || !task.is_in_call() || !control::holds(Word::Judge) {
            return PASS;
        }
        let Some(judged) = JUDGED_V1.make(task) else { return PASS };
        if judged.stage == stage::UNKNOWN {
            // Its call may be older than its rules.
            note_start();
        }
        if judged.covers(task) {
            return PASS;
        }
        let restarted_at = judged.restarted_at;
        note_start();
        if let Some(thread) = THREADS_V2.of(task)
            && thread.armed_by != 0
        {
            thread.disarm(process);
        }
        if seems_wrong(process) == 0 {
            return PASS;
        }
        let since = if restarted_at == 0 { now() } else { restarted_at };
        if now() - since < RESTART_TIMEOUT && prepare_restart() {
            judged.restarted_at = since;
            judged.stage = stage::ENDED;
            return RESTART;
        }
        control::count(Counter::Unjudged);
        if is_enforced(process) != 0
            && let Some(thread) = Thread::needed(task)
        {
            thread.arm(process).doom = doom::AT_HOOK;
        }
        PASS
    }
}

global! {
    /// If it does not, the call has taken its place in the order and the machines.
    fn seems_wrong(process: &mut Process;) -> u32 {
        let task = Task::current();
        let at = task.registers();
        let mut call =
            CallAttempt { index: task.call_index(at.call() as u32), ..CallAttempt::default() };
        if process.prover != 0 && levers::is_proof(call.index) {
            return 1;
        }
        if process.needs & needs::SITES != 0 {
            code::locate(process, &mut call, at.ip().wrapping_sub(2));
            super::callers::check(process, &mut call);
        }
        match judge_all(process, &mut call) {
            PASSES => 0,
            WATCHED => u32::from(settle_all(process, &mut call) & VIOLATIONS != 0),
            _ => 1,
        }
    }
}

global! {
    /// Whether any policy of the process's refuses a call that breaks its rules.
    fn is_enforced(process: &mut Process;) -> u32 {
        let now = now();
        let count = process.count.min(BINDINGS as u32);
        let refuses = |slot| {
            let policy = policy::by_index(process.binding(slot).policy);
            policy.is_some_and(|policy| {
                policy.enforcing(now) && policy.call_action >= Action::Deny as u32
            })
        };
        u32::from(control::mode(now) == Mode::Enforce as u32 && any_slot(count, refuses))
    }
}

#[inline(always)]
fn any_slot(count: u32, mut test: impl FnMut(u32) -> bool) -> bool {
    repeat(count + 1, |slot| slot >= count || !test(slot))
}

/// For `sys_exit`: whether the call that ends with `result` has yet to be judged.
#[inline(always)]
pub fn is_unjudged(task: Task<true>, result: i64) -> bool {
    let Some(judged) = judged(task) else { return false };
    let number = task.registers().call() as i64;
    let is_exempt = matches!(judged.stage, stage::UNKNOWN | stage::IN_EXEC) || number < 0;
    if is_exempt || judged.covers(task) {
        return false;
    }
    if is_restart(result) {
        return true;
    }
    // A call that a seccomp filter or a tracer has turned away has no `sys_enter` either.
    let may_be_filtered = task.filter() != 0 && (result < 0 || result == number);
    !may_be_filtered && task.traced() == 0
}

#[inline(always)]
pub fn is_restart(result: i64) -> bool {
    result == -i64::from(RESTART)
}

/// Whether the current call has run already, so that nothing can stop it.
#[inline(always)]
pub fn has_run() -> bool {
    let task = Task::current();
    has_backstop() && !task.is_in_call() && !is_restart(task.registers().result() as i64)
}

/// For `sys_exit`. A call that it has just judged `is_restarting` if a guard has had it made again.
#[inline(always)]
pub fn note_end(task: Task<true>, is_restarting: bool) {
    if let Some(judged) = judged(task) {
        judged.stage = if is_restarting { stage::RESTARTING } else { stage::ENDED };
    }
}

/// A call of another thread's.
#[repr(C)]
struct Foreign {
    arguments: [u64; 6],
    call: CallAttempt,
}

impl Facts for Foreign {
    #[inline(always)]
    fn row(&self, key: u64) -> Option<&Row> {
        state::row(key)
    }

    #[inline(always)]
    fn admits(&self, key: u64) -> bool {
        admits_foreign(&mut { self.arguments }, key) != 0
    }
}

global! {
    fn admits_foreign(arguments: &mut [u64; 6]; key: u64) -> u32 {
        state::row(key).is_some_and(|row| judge::admits(key, row, arguments, state::exists)).into()
    }
}

global! {
    fn judge_foreign(process: &mut Process, foreign: &mut Foreign; slot: u32) -> u32 {
        judge::judge(process.binding(slot), &foreign.call, foreign)
    }
}

/// For a thread that waits for its agent: whether its call has had no judgement.
#[inline(always)]
pub fn has_missed(other: Task<true>) -> bool {
    judged(other).is_some_and(|it| it.stage != stage::UNKNOWN && !it.covers(other))
}

/// Whether to refuse such a call. Its agent cannot have it made again.
#[inline(always)]
pub fn refuses_foreign(other: Task<true>, process: &mut Process) -> bool {
    let at = other.registers();
    let call = CallAttempt { index: other.call_index(at.call() as u32), ..CallAttempt::default() };
    let mut foreign = Foreign { arguments: at.arguments(other.in_32_bit_call()), call };
    code::locate(process, &mut foreign.call, at.ip().wrapping_sub(2));
    let count = process.count.min(BINDINGS as u32);
    if !any_slot(count, |slot| judge_foreign(process, &mut foreign, slot) > WATCHED) {
        return false;
    }
    control::count(Counter::Unjudged);
    is_enforced(process) != 0
}
