//! A call goes out once, when it has returned: by then the kernel has touched its strings, so they
//! can be read.

use sxn_common::calls::index;
use sxn_common::calls::trace::{CUT, Kind, LOST, UNREAD, UNSTARTED};
use sxn_common::limits::TEXT_BYTES;

use super::backups::{due_for, step};
use super::{Message, count, note, recorded, send, send_note};
use crate::kernel::clock::monotonic;
use crate::kernel::maps::Array;
use crate::kernel::memory::{at_most, string_from_user};
use crate::kernel::program::{ALLOW, Arguments};
use crate::kernel::syscall::Registers;
use crate::kernel::task::Task;
use crate::named::naming;

map! {
    /// For each native call, the positions of its two strings, each plus one and in four bits.
    static STRINGS: Array<u32, { index::I386 as usize }>;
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
pub fn finish(call: &mut Message, text_bytes: u32) {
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
