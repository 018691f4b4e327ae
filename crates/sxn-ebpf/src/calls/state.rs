//! The rules, and what is kept for processes and threads.

use sxn_common::calls::order::{self, Order};
use sxn_common::calls::rows::{Binding, Row};
use sxn_common::control::{Counter, Word};
use sxn_common::limits::{BINDINGS, CALL_ROWS, RANGES};

use super::updates::Survey;
use crate::control::{self, INSTANCE};
use crate::kernel::filter::{BUCKETS, TaskFilter};
use crate::kernel::maps::{Hash, TaskStorage};
use crate::kernel::memory::{at_most, fetch_add};
use crate::kernel::task::Task;

pub const KNOWN_CALLERS: usize = 8;

map! {
    /// Has room for two versions of everything, and for the levers.
    static CALLS_V1: Hash<u64, Row, { 2 * CALL_ROWS + 4096 }>;
}

map! {
    /// Kept with the first thread. A process in no policy's scope has none.
    pub static PROCESSES_V1: TaskStorage<Process>;
}

map! {
    /// Of the tasks in `PROCESSES_V1`. Its size follows that map's, so an upgrade carries both or
    /// neither.
    pub static CALL_TASKS_V1: TaskFilter<{ BUCKETS + size_of::<Process>() / 8 }>;
}

map! {
    pub static THREADS_V2: TaskStorage<Thread>;
}

// Two sets of programs may share threads only if they share `Process::armed`, which counts them.
// Otherwise neither ends a call that the other has armed.
const _: () = assert!(
    size_of::<Process>() == 1664,
    "an upgrade will not carry the processes over, so raise the version of the threads' map too"
);

#[inline(always)]
pub fn row(key: u64) -> Option<&'static Row> {
    CALLS_V1.get(key).map(|row| &*row)
}

#[inline(always)]
pub fn exists(key: u64) -> bool {
    row(key).is_some()
}

/// What a mapped file is: an object's identity or an origin, and the hash of its name.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Identity {
    pub object: u64,
    pub name: u64,
}

/// Free while its end is zero.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Range {
    pub start: u64,
    pub end: u64,
    /// The address at which the file would start.
    pub base: u64,
    pub identity: Identity,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Process {
    /// Set when its scopes are to be judged again, at its next call.
    pub review: u64,
    /// How many of its threads are armed.
    pub armed: u64,
    /// Set when it has asked for the proof; see `sxn_host::calls`.
    pub prover: u64,
    /// Of `bindings`, and what they need together.
    pub count: u32,
    pub needs: u32,
    /// Of the table that the bindings come from.
    pub generation: u32,
    /// Set unless it has had its present bindings since it started its program.
    pub adopted: u32,
    /// Its PID namespace when it was first bound, so that it cannot leave a scope for a new one.
    pub container: u32,
    /// How many of `ranges` have ever been used.
    pub used: u32,
    /// A hash of the bindings.
    pub stamp: u64,
    /// Return addresses that have been found honest.
    pub callers: [u64; KNOWN_CALLERS],
    pub survey: Survey,
    pub bindings: [Binding; BINDINGS],
    pub ranges: [Range; RANGES],
}

impl Process {
    #[inline(always)]
    pub fn current() -> Option<&'static mut Self> {
        let leader = Task::current().leader();
        if CALL_TASKS_V1.passes(leader) { PROCESSES_V1.of(leader) } else { None }
    }

    /// Has the process that `leader` leads judged again.
    #[inline(always)]
    pub fn marked(leader: Task<true>) -> Option<&'static mut Self> {
        let Some(process) = PROCESSES_V1.make(leader) else {
            control::count(Counter::NoStorage);
            return None;
        };
        process.review = 1;
        CALL_TASKS_V1.note(leader);
        Some(process)
    }

    /// False while it only waits to be reviewed.
    #[inline(always)]
    pub fn is_judged(&self) -> bool {
        self.count != 0 || self.prover != 0
    }

    #[inline(always)]
    pub fn binding(&mut self, slot: u32) -> &mut Binding {
        &mut self.bindings[at_most(slot, BINDINGS - 1)]
    }
}

/// How the call under way is to end.
pub mod doom {
    /// Refused by the first hook that it meets.
    pub const AT_HOOK: u32 = 1;
    /// Refused by its kprobe, since no hook is sure to.
    pub const AT_ENTRY: u32 = 2;
}

#[repr(C)]
pub struct Thread {
    /// The set of programs that has put something in `call`, or zero.
    pub armed_by: u64,
    pub call: Underway,
    /// The process's stamp when `order` began.
    stamp: u64,
    order: Order,
    /// For each slot in `call.stepped`, its states before the call and after.
    pub steps: [[u32; 2]; BINDINGS],
    /// The signature of a call that has been judged ahead of seccomp, or zero.
    pub early: u64,
}

/// What lasts until the thread's next call.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Underway {
    pub doom: u32,
    /// The call's index and one, if its paths are to be judged.
    pub watched: u32,
    /// Set once it has its event.
    pub reported: u32,
    /// Set while a verdict on a creation waits to learn whether the file was really missing.
    pub undecided: u32,
    /// A bit for each slot whose machines it has moved.
    pub stepped: u64,
    /// The file that it is mapping.
    pub mapping: Identity,
}

impl Thread {
    #[inline(always)]
    pub fn needed(task: Task<true>) -> Option<&'static mut Self> {
        let thread = THREADS_V2.make(task);
        if thread.is_none() {
            control::count(Counter::NoStorage);
        }
        thread
    }

    /// The current thread, if this set of programs has armed it.
    #[inline(always)]
    pub fn armed() -> Option<&'static mut Self> {
        let task = Task::current();
        if task.storage() == 0 || !CALL_TASKS_V1.passes(task.leader()) {
            return None;
        }
        THREADS_V2.of(task).filter(|thread| thread.armed_by == INSTANCE.load())
    }

    #[inline(always)]
    pub fn arm(&mut self, process: &mut Process) -> &mut Underway {
        if self.armed_by == 0 {
            self.armed_by = INSTANCE.load();
            fetch_add(&mut process.armed, 1);
        }
        &mut self.call
    }

    #[inline(always)]
    pub fn disarm(&mut self, process: &mut Process) {
        let mapping = Identity { object: 0, name: 0 };
        self.call =
            Underway { doom: 0, watched: 0, reported: 0, undecided: 0, stepped: 0, mapping };
        self.armed_by = 0;
        if process.armed != 0 {
            fetch_add(&mut process.armed, u64::MAX);
        }
    }

    /// Only the programs in charge follow an order, so any others will have missed its start.
    #[inline(always)]
    pub fn start_order(&mut self, process: &Process) {
        let place = if control::holds(Word::Judge) { order::START } else { order::UNKNOWN };
        self.stamp = process.stamp;
        self.order = Order::at(place);
    }

    #[inline(always)]
    pub fn order(&mut self, process: &Process) -> &mut Order {
        if self.stamp != process.stamp {
            self.stamp = process.stamp;
            self.order = Order::at(order::UNKNOWN);
        }
        &mut self.order
    }
}
