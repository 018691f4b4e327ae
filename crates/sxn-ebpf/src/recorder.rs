//! Records the calls of some processes and their descendants. Each recording loads its own copy.
//!
//! Addresses go out as they are, with the mappings that explain them. A call goes out once, when it
//! has returned: by then the kernel has touched its strings, so they can be read.
//!
//! No LSM hook sees every call, so where the kernel can skip a tracing program, each has a *backup*
//! that runs after it. A trace is lost only if both are skipped.

use sxn_common::calls::index;
use sxn_common::calls::trace::{
    self, CUT, Kind, LIVE_THREADS, LOST, MADE_UP, Trace, UNREAD, UNSTARTED, target,
};
use sxn_common::limits::{DEPTH, NAME_BYTES, TEXT_BYTES};

use crate::kernel::code::{Area, EXECUTABLE, Launch};
use crate::kernel::fs::{Dentry, File, Mount, Place};
use crate::kernel::maps::{Array, RingBuffer, TaskStorage};
use crate::kernel::memory::{at_most, copy, fetch_add, string_from_user};
use crate::kernel::program::{ALLOW, Arguments, has_backstop, repeat};
use crate::kernel::task::{CLONE_THREAD, Handler, Node, Registers, Task, monotonic};
use crate::kernel::text::{Text, read_string};
use crate::named::naming;

map! {
    /// The daemon sets its size.
    static TRACES: RingBuffer<4096>;
}

map! {
    static COUNTERS: Array<u64, { trace::COUNTERS }>;
}

map! {
    /// For each native call, the positions of its two strings, each plus one and in four bits.
    static STRINGS: Array<u32, { index::I386 as usize }>;
}

map! {
    /// The name of the unit to follow.
    static UNIT: Array<[u8; NAME_BYTES], 1>;
}

map! {
    /// By a hash of the thread id: the thread and the step that a first program has just seen.
    static SEEN: Array<u64, SEEN_SLOTS>;
}

const SEEN_SLOTS: usize = 1 << 16;

map! {
    static FOLLOWED: TaskStorage<Followed>;
}

map! {
    static NOTES: TaskStorage<Notes>;
}

setting! {
    /// One of [`target`].
    static TARGET: u64;
}

setting! {
    static TARGET_PID: u64;
}

#[repr(C)]
struct Message {
    trace: Trace,
    texts: [u8; 2 * TEXT_BYTES + 8],
}

#[repr(C)]
struct Followed {
    /// Zero for the process whose children alone are recorded.
    recorded: u32,
    /// Set once the call under way has shown its program.
    launched: u32,
    /// Set for a new task until the hint of its fork comes.
    is_unannounced: u32,
    /// Set while it counts among [`LIVE_THREADS`].
    is_live: u32,
    /// Set while the end of a call may come with no start: a fork's, an exec's, or an older one's.
    is_mid_call: u64,
    /// Its kind is zero between calls.
    call: Message,
}

/// Room for the messages that are not calls, with the task that writes them.
#[repr(C)]
struct Notes {
    message: Message,
    text: Text,
    node: Node,
    inside_unit: u64,
}

#[inline(always)]
fn count(counter: u32, change: u64) {
    COUNTERS.get(counter).map(|count| fetch_add(count, change));
}

#[inline(always)]
fn send(message: &Message, text_bytes: u32) {
    if !TRACES.leave(message, size_of::<Trace>() as u32 + text_bytes) {
        count(LOST, 1);
    }
}

#[inline(always)]
fn recorded(task: Task<true>) -> Option<&'static mut Followed> {
    if task.storage() == 0 { None } else { FOLLOWED.of(task).filter(|found| found.recorded != 0) }
}

/// Gives whether the task is new to the recording.
#[inline(always)]
fn follow(task: Task<true>) -> bool {
    let Some(followed) = FOLLOWED.make(task) else {
        count(LOST, 1);
        return false;
    };
    let is_new = core::mem::replace(&mut followed.recorded, 1) == 0;
    if is_new {
        followed.is_live = 1;
        followed.is_mid_call = 1;
        count(LIVE_THREADS, 1);
    }
    is_new
}

/// The current task, if it is recorded. It is from its first call on, even if its fork went unseen.
#[inline(always)]
fn calling() -> Option<&'static mut Followed> {
    let task = Task::current();
    let followed = if task.storage() == 0 { None } else { FOLLOWED.of(task) }?;
    if core::mem::take(&mut followed.is_unannounced) != 0 && follow(task) {
        count(LOST, 1);
    }
    (followed.recorded != 0).then_some(followed)
}

/// A message about `task`, to be filled in and given to [`send_note`].
#[inline(always)]
fn note(kind: Kind, task: Task<true>) -> Option<&'static mut Notes> {
    let Some(notes) = NOTES.make(Task::current()) else {
        count(LOST, 1);
        return None;
    };
    let kind = kind as u16;
    let pid = task.pid();
    let tid = task.tid();
    let time = monotonic();
    notes.message.trace = Trace { kind, pid, tid, time, ..Trace::default() };
    Some(notes)
}

global! {
    /// Adds the path of a place, unless its dentry is null.
    fn send_note(notes: &mut Notes; dentry: u64, mount: u64) -> u32 {
        let mut length = 0;
        if dentry != 0 {
            notes.text.clear();
            let span = notes.text.path(Place { dentry: Dentry(dentry), mount: Mount(mount) });
            let path = notes.text.bytes(span);
            length = path.length;
            copy(&mut notes.message.texts[..at_most(length, TEXT_BYTES)], path.address);
            notes.message.trace.lengths[0] = length as u16 | if path.cut != 0 { CUT } else { 0 };
        }
        send(&notes.message, length);
        0
    }
}

#[inline(always)]
fn send_with_file(notes: &mut Notes, file: File) {
    let place = file.visible_place();
    send_note(notes, if file.is_null() { 0 } else { place.dentry.0 }, place.mount.0);
}

/// Positions in [`trace::SKIPPABLE`].
mod step {
    pub const START: u32 = 0;
    pub const END: u32 = 1;
    pub const MAPPING: u32 = 2;
    pub const SIGNAL: u32 = 3;
}

/// Whether this program is the one to record the current thread's `step`. A backup counts each skip
/// that it makes up for, also of threads that are not recorded, since the kernel counts those too.
#[inline(always)]
fn is_due(step: u32, is_backup: bool) -> bool {
    if !has_backstop() {
        return true;
    }
    let tid = Task::current().tid();
    // Neighbouring threads get different cache lines.
    let Some(seen) = SEEN.get(tid.wrapping_mul(17) % SEEN_SLOTS as u32) else { return true };
    let token = u64::from(tid) << 32 | u64::from(step + 1);
    if !is_backup {
        *seen = token;
        return true;
    }
    let was_skipped = core::mem::take(seen) != token;
    if was_skipped {
        count(MADE_UP + step, 1);
    }
    was_skipped
}

#[inline(always)]
fn due_for(step: u32, is_backup: bool) -> Option<&'static mut Followed> {
    if is_due(step, is_backup) { calling() } else { None }
}

#[inline(always)]
fn start_call(arguments: Arguments, is_backup: bool) -> i32 {
    let task = Task::current();
    let Some(followed) = due_for(step::START, is_backup) else { return ALLOW };
    if followed.call.trace.kind != 0 {
        // The end of its last call was skipped.
        count(LOST, 1);
    }
    followed.is_mid_call = 0;
    let registers = Registers::<true>(arguments.get::<0>());
    let number = arguments.get::<1>() as u32;
    let trace = &mut followed.call.trace;
    let [a, b, c, d, e, f] = registers.arguments(task.in_32_bit_call());
    trace.values = [a, b, c, d, e, f, registers.ip(), 0, 0];
    trace.kind = Kind::Call as u16;
    trace.index = task.call_index(number) as u16;
    trace.number = number.into();
    trace.pid = task.pid();
    trace.tid = task.tid();
    trace.lengths = [0; 2];
    trace.time = monotonic();
    followed.launched = 0;
    ALLOW
}

#[inline(always)]
fn end_call(arguments: Arguments, is_backup: bool) -> i32 {
    let Some(followed) = due_for(step::END, is_backup) else { return ALLOW };
    let was_mid_call = core::mem::take(&mut followed.is_mid_call) != 0;
    let call = &mut followed.call;
    if call.trace.kind != 0 {
        call.trace.values[7] = arguments.get::<1>();
        let length = read_strings(call);
        finish(call, length);
    } else if !was_mid_call {
        count(UNSTARTED, 1);
    }
    ALLOW
}

program! { tp_btf trace_sys_enter(arguments) { start_call(arguments, false) } }
program! { tp_btf trace_backup_sys_enter(arguments) { start_call(arguments, true) } }
program! { tp_btf trace_sys_exit(arguments) { end_call(arguments, false) } }
program! { tp_btf trace_backup_sys_exit(arguments) { end_call(arguments, true) } }

#[inline(always)]
fn finish(call: &mut Message, text_bytes: u32) {
    call.trace.values[8] = monotonic() - call.trace.time;
    send(call, text_bytes);
    call.trace.kind = 0;
}

/// Gives their length together.
#[inline(always)]
fn read_strings(call: &mut Message) -> u32 {
    let positions = STRINGS.get(call.trace.index.into()).map_or(0, |positions| *positions);
    let mut used = 0;
    for text in 0..2 {
        let position = positions >> (4 * text) & 0xf;
        if position == 0 {
            break;
        }
        let room = &mut call.texts[at_most(used, TEXT_BYTES)..][..TEXT_BYTES + 2];
        let read = string_from_user(room, call.trace.values[at_most(position - 1, 5)]);
        let length = (read.max(1) as u32 - 1).min(TEXT_BYTES as u32);
        let flags = if read <= 0 {
            UNREAD
        } else if read > TEXT_BYTES as i64 + 1 {
            CUT
        } else {
            0
        };
        call.trace.lengths[text] = length as u16 | flags;
        used += length;
    }
    used
}

program! {
    /// The old program's memory is gone, and the new one's is not mapped yet.
    lsm lsm_bprm_committed_creds(arguments) {
        let task = Task::current();
        if TARGET.load() == target::UNIT && is_in_unit(task.untyped().0) != 0 {
            follow(task);
        }
        let Some(followed) = calling() else { return ALLOW };
        let call = &mut followed.call;
        if call.trace.kind != 0 {
            followed.is_mid_call = 1;
            let name = Launch::<true>(arguments.get::<0>()).untyped().name();
            let length = read_string::<TEXT_BYTES>(&mut call.texts, name);
            call.trace.lengths[0] = length as u16;
            finish(call, length);
        }
        if let Some(notes) = note(Kind::Program, task) {
            send_with_file(notes, task.untyped().memory().program());
        }
        ALLOW
    }
}

program! {
    /// The child has no pid yet, so it is announced later.
    lsm lsm_task_alloc(arguments) {
        let parent = Task::current();
        let Some(followed) = (if parent.storage() == 0 { None } else { FOLLOWED.of(parent) }) else { return ALLOW };
        if followed.recorded | followed.is_unannounced != 0 || arguments.get::<1>() & CLONE_THREAD == 0 {
            match FOLLOWED.make(Task(arguments.get::<0>())) {
                Some(child) => child.is_unannounced = 1,
                None => count(LOST, 1),
            }
        }
        ALLOW
    }
}

#[inline(always)]
fn announce_child(arguments: Arguments) -> i32 {
    let child = Task::<true>(arguments.get::<1>());
    let Some(followed) = (if child.storage() == 0 { None } else { FOLLOWED.of(child) }) else {
        return ALLOW;
    };
    if core::mem::take(&mut followed.is_unannounced) != 0
        && follow(child)
        && let Some(notes) = note(Kind::Fork, Task::current())
    {
        notes.message.trace.values[0] = child.pid().into();
        notes.message.trace.values[1] = child.tid().into();
        send_note(notes, 0, 0);
    }
    ALLOW
}

#[inline(always)]
fn announce_exit() -> i32 {
    let task = Task::current();
    let Some(followed) = recorded(task).filter(|followed| followed.is_live != 0) else {
        return ALLOW;
    };
    if followed.call.trace.kind != 0 {
        followed.call.trace.kind = Kind::Unfinished as u16;
        finish(&mut followed.call, 0);
    }
    if let Some(notes) = note(Kind::Exit, task) {
        send_note(notes, 0, 0);
    }
    followed.is_live = 0;
    count(LIVE_THREADS, u64::MAX);
    ALLOW
}

program! { tp_btf trace_sched_process_fork(arguments) { announce_child(arguments) } }
program! { tp_btf trace_backup_sched_process_fork(arguments) { announce_child(arguments) } }
program! { tp_btf trace_sched_process_exit(_arguments) { announce_exit() } }
program! { tp_btf trace_backup_sched_process_exit(_arguments) { announce_exit() } }

program! {
    /// Lets the recording end even if the hint of a task's exit is missing.
    lsm lsm_task_free(arguments) {
        let task = Task::<true>(arguments.get::<0>());
        if recorded(task).is_some_and(|followed| followed.is_live != 0) {
            count(LOST, 1);
            count(LIVE_THREADS, u64::MAX);
        }
        ALLOW
    }
}

#[inline(always)]
fn announce_signal(arguments: Arguments, is_backup: bool) -> i32 {
    let signal = u64::from(arguments.get::<0>() as u32);
    if is_due(step::SIGNAL, is_backup)
        && Handler::<true>(arguments.get::<2>()).address() > 1
        && recorded(Task::current()).is_some()
        && let Some(notes) = note(Kind::Signal, Task::current())
    {
        notes.message.trace.values[0] = signal;
        send_note(notes, 0, 0);
    }
    ALLOW
}

program! { tp_btf trace_signal_deliver(arguments) { announce_signal(arguments, false) } }
program! { tp_btf trace_backup_signal_deliver(arguments) { announce_signal(arguments, true) } }

#[inline(always)]
fn send_mapping(task: Task<true>, area: Area<true>) {
    if area.flags() & EXECUTABLE != 0
        && recorded(task).is_some()
        && let Some(notes) = note(Kind::Mapping, task)
    {
        let area = area.untyped();
        let values = &mut notes.message.trace.values;
        values[0] = area.start();
        values[1] = area.end();
        values[2] = area.offset();
        values[3] = area.file().inode().size();
        values[4] = u64::from(area.operations() != 0);
        values[5] = area.file().inode().number();
        send_with_file(notes, area.file());
    }
}

#[inline(always)]
fn announce_mapping(arguments: Arguments, is_backup: bool) -> i32 {
    if is_due(step::MAPPING, is_backup) {
        send_mapping(Task::current(), Area(arguments.get::<0>()));
    }
    ALLOW
}

program! { fentry fentry_perf_event_mmap(arguments) { announce_mapping(arguments, false) } }
program! { fentry fentry_backup_perf_event_mmap(arguments) { announce_mapping(arguments, true) } }

program! {
    iter each_task_vma(arguments) {
        let task = Task::<true>(arguments.get::<1>());
        let area = Area::<true>(arguments.get::<2>());
        if !task.is_null() && !area.is_null() {
            send_mapping(task, area);
        }
        ALLOW
    }
}

program! {
    /// Starts the recording.
    iter each_task(arguments) {
        let task = Task::<true>(arguments.get::<1>());
        if task.is_null() || !task.makes_calls() {
            return ALLOW;
        }
        let chosen = match TARGET.load() {
            target::UNIT => is_in_unit(task.untyped().0) != 0,
            _ => u64::from(task.pid()) == TARGET_PID.load(),
        };
        if chosen && TARGET.load() == target::CHILDREN {
            FOLLOWED.make(task);
        } else if chosen && follow(task) && let Some(notes) = note(Kind::Program, task) {
            notes.message.trace.values[0] = 1;
            send_with_file(notes, task.untyped().memory().program());
        }
        ALLOW
    }
}

global! {
    /// Whether the unit is the first part of the task's cgroup that is not a slice. A user can name
    /// what lies deeper.
    fn is_in_unit(; task: u64) -> u32 {
        let Some(notes) = NOTES.make(Task::current()) else { return 0 };
        notes.node = Task::<false>(task).cgroups().unified().node();
        notes.inside_unit = 0;
        let inner = &mut *notes;
        repeat(DEPTH, move |_| climb_cgroup(inner) != 0);
        let inside = notes.inside_unit as u32;
        if inside == 0 && recorded(Task::current()).is_none() {
            NOTES.delete(Task::current());
        }
        inside
    }
}

global! {
    fn climb_cgroup(notes: &mut Notes;) -> u32 {
        let (node, Some(unit)) = (notes.node, UNIT.get(0)) else { return 0 };
        notes.node = node.parent();
        if notes.node.is_null() {
            return 0;
        }
        let name = &mut notes.message.texts;
        let length = read_string::<NAME_BYTES>(name, node.name_address());
        let end = &name[at_most(length.wrapping_sub(6), NAME_BYTES)..][..6];
        if length < 6 || !end.iter().zip(b".slice").all(|(found, wanted)| found == wanted) {
            let differs = repeat(length + 2, |at| {
                let position = at_most(at, NAME_BYTES - 1);
                at > length || name[position] == unit[position]
            });
            notes.inside_unit = u64::from(!differs);
        }
        1
    }
}

global! {
    fn send_path(; naming: u32, dentry: u64, mount: u64) -> u32 {
        let task = Task::current();
        let Some(followed) = recorded(task) else { return 0 };
        let trace = &followed.call.trace;
        let has_strings = STRINGS.get(trace.index.into()).is_some_and(|positions| *positions != 0);
        if trace.kind != 0
            && has_strings
            && followed.launched == 0
            && let Some(notes) = note(Kind::Path, task)
        {
            followed.launched = naming & naming::PROGRAM;
            notes.message.trace.values[0] = (naming & naming::SECOND).into();
            send_note(notes, dentry, mount);
        }
        0
    }
}

named_programs!(super::send_path);
