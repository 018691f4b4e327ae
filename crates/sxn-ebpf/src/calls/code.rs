//! Each process's table of where its code lies.
//!
//! The kernel's own areas cannot be read while another thread changes them, so the ranges that
//! matter are noted as they are made. The kernel is asked only about a call that seems wrong.

use sxn_common::calls::judge::CallAttempt;
use sxn_common::calls::origin;
use sxn_common::calls::rows::{self, needs};
use sxn_common::control::{Counter, Word};
use sxn_common::limits::RANGES;

use super::scratch::{self, Scratch};
use super::state::{Identity, Process, Range, THREADS_V2, exists};
use super::{callers, files, updates};
use crate::control::{self, SEED};
use crate::kernel::code::{Area, EXECUTABLE, WRITABLE, find_area};
use crate::kernel::fs::{File, Inode};
use crate::kernel::magic;
use crate::kernel::memory::{at_most, compare_and_swap, publish};
use crate::kernel::program::{ALLOW, has_backstop, repeat};
use crate::kernel::task::Task;

/// How often to ask for an area while a thread on another CPU changes them.
const TRIES: u32 = 2048;

global! {
    /// Fills in where the instruction at `address` lies.
    pub fn locate(process: &mut Process, call: &mut CallAttempt; address: u64) -> u32 {
        for (index, range) in process.ranges.iter().enumerate() {
            if address < range.end && range.start <= address {
                call.object = range.identity.object;
                call.offset = address - range.base;
                return 0;
            }
            if index as u32 >= process.used {
                break;
            }
        }
        let memory = Task::current_untyped().memory();
        if address.wrapping_sub(memory.vdso()) < memory.vdso_image().size() {
            call.object = origin::VDSO;
        }
        0
    }
}

global! {
    pub fn forget(process: &mut Process; start: u64, end: u64) -> u32 {
        callers::forget(process, start, end);
        let used = process.used;
        for (index, range) in process.ranges.iter_mut().enumerate() {
            if index as u32 >= used {
                break;
            }
            if range.start < end && start < range.end {
                range.end = 0;
            }
        }
        0
    }
}

global! {
    /// Replaces what the table says of `new`'s addresses. Other threads may be reading it.
    fn enter_range(process: &mut Process, new: &mut Range;) -> u32 {
        for range in &mut process.ranges {
            let same = (range.start ^ new.start) | (range.end ^ new.end) | (range.base ^ new.base);
            if same | (range.identity.object ^ new.identity.object) == 0 {
                range.identity.name = new.identity.name;
                return 0;
            }
        }
        forget(process, new.start, new.end);
        let index = claim_range(process);
        process.used = process.used.max(index + 1);
        let range = &mut process.ranges[at_most(index, RANGES - 1)];
        range.start = new.start;
        range.base = new.base;
        range.identity = new.identity;
        publish(&mut range.end, new.end);
        0
    }
}

global! {
    /// A range that ends at 1 is taken, and holds no address.
    fn claim_range(process: &mut Process;) -> u32 {
        for (index, range) in process.ranges.iter_mut().enumerate() {
            if range.end == 0 && compare_and_swap(&mut range.end, 0, 1) {
                return index as u32;
            }
        }
        publish(&mut process.ranges[RANGES - 1].end, 1);
        RANGES as u32 - 1
    }
}

#[inline(always)]
fn range_of(area: Area, identity: Identity) -> Range {
    let start = area.start();
    Range { start, end: area.end(), base: start.wrapping_sub(area.offset()), identity }
}

global! {
    /// Whether an object has sites, or makes some profile stale.
    fn matters(; object: u64, name: u64) -> u32 {
        let seed = SEED.load();
        let stale = || exists(rows::name(seed, name)) && !exists(rows::current(name, object));
        u32::from(exists(rows::has_sites(seed, object)) || stale())
    }
}

/// The inode under which a mapped file has been identified. For a file in an overlay, only the hint
/// carries that over from the overlay's inode to the layer's.
#[inline(always)]
fn identified_inode(file: File) -> Inode {
    let is_known = !has_backstop() || files::recall(file.inode()).is_some();
    if is_known { file.inode() } else { file.visible_place().dentry.inode() }
}

/// The origin of an area that no `mmap` has just made, or zero if its file is known.
#[inline(always)]
fn doubt(area: Area, inode: Inode) -> u64 {
    if area.file().is_null() || area.flags() & WRITABLE != 0 || area.copies() != 0 {
        return origin::ANONYMOUS;
    }
    // Shared anonymous memory and a memfd are files on tmpfs that never had a name.
    match files::recall(inode) {
        Some(identity) if identity.object != origin::OTHER_FILE || identity.name != 0 => 0,
        _ if inode.links() == 0 && inode.filesystem().magic() == magic::TMPFS => origin::ANONYMOUS,
        Some(_) => 0,
        None => origin::UNIDENTIFIED,
    }
}

program! {
    /// The kernel tells perf of each area that it makes or whose protection it changes.
    fentry fentry_perf_event_mmap(arguments) {
        let area = Area::<true>(arguments.get::<0>());
        if area.flags() & EXECUTABLE == 0 {
            return ALLOW;
        }
        let Some(process) = Process::current() else { return ALLOW };
        let area = area.untyped();
        let inode = area.file().inode();
        let mut mapped = None;
        if let Some(thread) = THREADS_V2.of(Task::current()) && thread.call.mapping.object != 0 {
            mapped = (!area.file().is_null()).then_some(thread.call.mapping);
            // During an upgrade the old set runs second, and may keep its own digests.
            if control::holds(Word::Judge) {
                thread.call.mapping.object = 0;
            }
        }
        let (identity, kept) = if let Some(identity) = mapped {
            files::remember(process, inode.0, files::NOT_HASHED, identity.object, identity.name);
            (identity, area.flags() & WRITABLE == 0 && matters(identity.object, identity.name) != 0)
        } else {
            // Lest it be taken for a file that was there before sxn.
            let unknown = process.needs & needs::SITES != 0 && doubt(area, inode) == origin::UNIDENTIFIED;
            (Identity { object: origin::OTHER_FILE, name: 0 }, unknown)
        };
        let mut range = range_of(area, identity);
        if kept {
            enter_range(process, &mut range);
        } else {
            forget(process, range.start, range.end);
        }
        ALLOW
    }
}

program! {
    /// The backstop for an area that takes the place of known code. The kernel is asked about it
    /// later.
    lsm lsm_mmap_addr(arguments) {
        let Some(process) = Process::current() else { return ALLOW };
        let task = Task::current();
        let start = arguments.get::<0>();
        let length = if task.in_mmap_call() { task.registers().arguments(task.in_32_bit_call())[1] } else { 1 };
        forget(process, start, start.wrapping_add(length));
        ALLOW
    }
}

program! {
    /// The same for code that becomes writable.
    lsm lsm_file_mprotect(arguments) {
        if arguments.get::<2>() & WRITABLE != 0 && let Some(process) = Process::current() {
            let area = Area::<true>(arguments.get::<0>());
            forget(process, area.start(), area.end());
        }
        ALLOW
    }
}

program! {
    /// The daemon runs this after a change of policies, when it has had the files identified.
    iter each_task_vma(arguments) {
        let task = Task::<true>(arguments.get::<1>());
        let area = Area::<true>(arguments.get::<2>());
        if task.is_null() || area.is_null() || area.flags() & (EXECUTABLE | WRITABLE) != EXECUTABLE {
            return ALLOW;
        }
        let area = area.untyped();
        if !area.file().is_null()
            && let Some(identity) = files::recall(area.file().inode())
            && matters(identity.object, identity.name) != 0
            && let Some(process) = Process::marked(task.leader())
        {
            enter_range(process, &mut range_of(area, identity));
            publish(&mut process.review, 1);
        }
        if !area.file().is_null() && updates::is_roots(area.file().0) != 0 {
            let unknown = Identity { object: origin::OTHER_FILE, name: 0 };
            let identity = files::recall(identified_inode(area.file())).unwrap_or(unknown);
            updates::survey(task.leader(), identity.object, identity.name);
        }
        ALLOW
    }
}

global! {
    /// Asks the kernel where the scratch's call comes from, and names that file as its target.
    pub fn relocate(process: &mut Process, scratch: &mut Scratch;) -> u32 {
        if scratch.call.object == origin::VDSO {
            return 0;
        }
        let address = scratch.hit.header.call.address;
        let tries = if scratch.call.object == origin::NOT_FOUND { TRIES } else { 2 };
        scratch.site_place.dentry.0 = 0;
        let inner = &mut *process;
        let again = &mut *scratch;
        let found = repeat(tries, move |_| try_area(inner, again, address) == 0);
        if !scratch.site_place.dentry.is_null() {
            scratch::name_site(scratch);
        }
        if !found && scratch.call.object == origin::NOT_FOUND {
            scratch.call.object = origin::BUSY;
            if process.needs & (needs::SITES | needs::STALE) == needs::SITES {
                control::count(Counter::SiteBusy);
            }
        }
        0
    }
}

global! {
    fn try_area(process: &mut Process, scratch: &mut Scratch; address: u64) -> u32 {
        scratch.area = 0;
        let inner = &mut *scratch;
        if !find_area(address, move |area| _ = read_area(inner, area.0)) {
            return 0;
        }
        let noted = scratch.call.object == origin::OTHER_FILE
            && scratch.range.identity.object == origin::UNIDENTIFIED;
        if scratch.area != 0 && !noted {
            scratch.call.object = scratch.range.identity.object;
            scratch.call.offset = address.wrapping_sub(scratch.range.base);
            if scratch.call.object >= origin::OTHER_FILE && process.needs & needs::SITES != 0 {
                enter_range(process, &mut scratch.range);
            }
        }
        1
    }
}

global! {
    fn read_area(scratch: &mut Scratch; area: u64) -> u32 {
        let area = Area::<false>(area);
        let inode = identified_inode(area.file());
        let object = doubt(area, inode);
        let known = if object == 0 { files::recall(inode) } else { None };
        scratch.area = 1;
        scratch.range = range_of(area, known.unwrap_or(Identity { object, name: 0 }));
        if !area.file().is_null() {
            scratch.site_place = area.file().visible_place();
            scratch.is_site_foreign = u64::from(updates::is_roots(area.file().0) == 0);
        }
        0
    }
}
