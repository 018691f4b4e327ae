//! Checks who has called a wrapper of the C library. Injected code that calls one, or returns into
//! one, makes its system call from an honest site.
//!
//! A profile describes the library's own frames. They are followed up the stack until a return
//! address has no description. That one has to be in a file's code, just after a call.

use sxn_common::calls::callers::{Check, check_of, is_return_point};
use sxn_common::calls::judge::CallAttempt;
use sxn_common::calls::origin;
use sxn_common::calls::rows::{self, flag, needs};

use super::code;
use super::state::{self, KNOWN_CALLERS, Process};
use crate::kernel::code::{Area, EXECUTABLE, WRITABLE, find_area};
use crate::kernel::fs::INTERNAL_MOUNT;
use crate::kernel::magic;
use crate::kernel::memory::{at_most, copy_from_user};
use crate::kernel::program::repeat;
use crate::kernel::task::Task;

const FRAMES: u32 = 8;
/// How often to ask for an area while a thread on another CPU changes them.
const TRIES: u32 = 256;

/// The state of a function that is waiting for another to return.
#[repr(C)]
struct Frame {
    /// Where it is, as far as the process's table of code tells.
    place: CallAttempt,
    /// Its return address is yet to be checked, unless this is zero.
    address: u64,
    sp: u64,
    bp: u64,
}

/// `None` where the page is not resident, which says nothing against the process.
#[inline(always)]
fn user_word(address: u64) -> Option<u64> {
    let mut bytes = [0; 8];
    copy_from_user(&mut bytes, address).then_some(u64::from_le_bytes(bytes))
}

#[inline(always)]
fn known_caller(process: &mut Process, address: u64) -> &mut u64 {
    let index = (address ^ address >> 4) as u32 % KNOWN_CALLERS as u32;
    &mut process.callers[at_most(index, KNOWN_CALLERS - 1)]
}

global! {
    /// Moves on to the caller's frame. Gives zero if there is none to follow.
    fn unwind(process: &mut Process, frame: &mut Frame;) -> u32 {
        let Some(row) = state::row(rows::frame(frame.place.object, frame.place.offset)) else {
            return 0;
        };
        let [size, saved_bp, ..] = row.masks;
        let base = if row.flags & flag::FROM_BP != 0 { frame.bp } else { frame.sp };
        frame.sp = base.wrapping_add(size);
        frame.address = 0;
        let Some(address) = user_word(frame.sp.wrapping_sub(8)) else { return 0 };
        if *known_caller(process, address) == address && address != 0 {
            return 0;
        }
        if saved_bp != 0 {
            let Some(bp) = user_word(frame.sp.wrapping_sub(saved_bp)) else { return 0 };
            frame.bp = bp;
        }
        // No code is at either address.
        frame.address = address.max(1);
        frame.place.object = origin::NOT_FOUND;
        code::locate(process, &mut frame.place, address);
        1
    }
}

#[inline(always)]
fn holds_files_code(area: u64) -> u32 {
    // The kernel's trampoline for a probe of a function's return.
    const KERNELS_OWN: u64 = 0x4000;
    // It has been writable. A debugger's breakpoint makes a copy too, but does not set this.
    const ACCOUNTED: u64 = 0x10_0000;
    let area = Area::<false>(area);
    let flags = area.flags();
    let file = area.file();
    if flags & KERNELS_OWN != 0 {
        return TRAMPOLINE;
    }
    let is_written = flags & WRITABLE != 0 || flags & ACCOUNTED != 0 && area.copies() != 0;
    if flags & EXECUTABLE == 0 || file.is_null() || is_written {
        return NO_CODE;
    }
    // Shared anonymous memory, or a memfd.
    let is_memory = file.inode().filesystem().magic() == magic::TMPFS
        && file.mount().namespace() == INTERNAL_MOUNT
        && file.inode().links() == 0;
    if is_memory { NO_CODE } else { CODE }
}

const NO_CODE: u32 = 0;
const CODE: u32 = 1;
const TRAMPOLINE: u32 = 2;

global! {
    /// Gives zero while another thread changes the areas, and otherwise one more than what the area
    /// holds.
    fn look_at(; address: u64) -> u32 {
        let mut found = NO_CODE;
        let inner = &mut found;
        if find_area(address, move |area| *inner = holds_files_code(area.0)) { found + 1 } else { 0 }
    }
}

global! {
    /// What cannot be told counts as honest.
    fn is_honest(process: &mut Process; address: u64) -> u32 {
        let mut found = 0;
        repeat(TRIES, |_| {
            found = look_at(address);
            found == 0
        });
        if found != CODE + 1 {
            return u32::from(found != NO_CODE + 1);
        }
        let Some(before) = user_word(address.wrapping_sub(8)) else { return 1 };
        let Some(after) = user_word(address) else { return 1 };
        if !is_return_point(before, after) {
            return 0;
        }
        *known_caller(process, address) = address;
        1
    }
}

#[inline(always)]
fn find_false_caller(process: &mut Process, call: &mut CallAttempt) {
    let registers = Task::current().registers();
    let mut frame = Frame { place: *call, address: 0, sp: registers.sp(), bp: registers.bp() };
    for _ in 0..FRAMES {
        if unwind(process, &mut frame) == 0 {
            break;
        }
    }
    if frame.address != 0 && is_honest(process, frame.address) == 0 {
        call.false_caller = frame.address;
    }
}

/// Fills in `call.false_caller`, once the call's site is known.
#[inline(always)]
pub fn check(process: &mut Process, call: &mut CallAttempt) {
    if process.needs & needs::CALLERS != 0 {
        check_if_sensitive(process, call);
    }
}

global! {
    fn check_if_sensitive(process: &mut Process, call: &mut CallAttempt;) -> u32 {
        let is_checked = match check_of(call.index) {
            Check::Never => false,
            Check::Always => true,
            Check::With(position, bits) => {
                let registers = Task::current().registers();
                let second = registers.si();
                let third = registers.dx();
                (if position == 1 { second } else { third }) as u32 & bits != 0
            }
        };
        if is_checked {
            find_false_caller(process, call);
        }
        0
    }
}

/// The code between two addresses has gone, or has changed.
#[inline(always)]
pub fn forget(process: &mut Process, start: u64, end: u64) {
    let length = end.wrapping_sub(start);
    for address in &mut process.callers {
        if address.wrapping_sub(start) < length {
            *address = 0;
        }
    }
}
