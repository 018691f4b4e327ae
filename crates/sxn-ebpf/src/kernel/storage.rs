//! Values that the kernel keeps with a task.

use core::ffi::c_void;
use core::ptr;

use aya_ebpf::bindings::BPF_LOCAL_STORAGE_GET_F_CREATE;
use aya_ebpf::helpers::generated as helpers;

use super::clock::now;
use super::maps::{Array, SHARES_CALLS, TaskStorage, raw};
use super::program::{has_backstop, repeat};
use super::task::Task;

/// Linux 7.3 takes a map with larger values, and then never finds memory for one: a value and the
/// kernel's own header have to fit in 8 KiB.
const STORAGE_BYTES: usize = 8000;
const CREATE: u64 = BPF_LOCAL_STORAGE_GET_F_CREATE as u64;
/// A count and no time, since the task that is in the way may first need a turn on this CPU.
const TRIES: u32 = 1 << 17;
/// Once all tries have failed, memory is really short, and nobody tries twice for so long.
const REST_NANOSECONDS: u64 = 5_000_000_000;

map! {
    /// When that rest ends.
    static STORAGE_REST: Array<u64, 1>;
}

impl<V> TaskStorage<V> {
    #[inline(always)]
    pub fn of(&self, task: Task<true>) -> Option<&'static mut V> {
        // SAFETY: RCU keeps the value until the program ends.
        unsafe { storage(raw(self), task, 0).cast::<V>().as_mut() }
    }

    /// A new value starts as zeros.
    #[inline(always)]
    pub fn make(&self, task: Task<true>) -> Option<&'static mut V> {
        const { assert!(size_of::<V>() <= STORAGE_BYTES, "split this value") };
        // SAFETY: as in `of`.
        unsafe { make(raw(self), task).cast::<V>().as_mut() }
    }

    /// Gives false when the kernel's storage is busy, in which case lookups fail too on 6.1.
    #[inline(always)]
    pub fn delete(&self, task: Task<true>) -> bool {
        const EBUSY: i64 = -16;
        // SAFETY: the task is typed, and RCU keeps the value until the program ends.
        unsafe { helpers::bpf_task_storage_delete(raw(self), task.0 as _) != EBUSY }
    }
}

#[inline(always)]
fn storage(map: *mut c_void, task: Task<true>, flags: u64) -> *mut c_void {
    if SHARES_CALLS { shared_storage(map, task, flags) } else { call_helper(map, task, flags) }
}

#[inline(never)]
fn shared_storage(map: *mut c_void, task: Task<true>, flags: u64) -> *mut c_void {
    call_helper(map, task, flags)
}

#[inline(always)]
fn call_helper(map: *mut c_void, task: Task<true>, flags: u64) -> *mut c_void {
    // SAFETY: the task is typed, and the verifier checks the map.
    unsafe { helpers::bpf_task_storage_get(map, task.0 as _, ptr::null_mut(), flags) }
}

/// Inlined, it would enlarge frames that have no stack to spare on 6.1.
#[inline(never)]
fn make(map: *mut c_void, task: Task<true>) -> *mut c_void {
    let value = storage(map, task, CREATE);
    if !value.is_null() || !has_backstop() {
        return value;
    }
    keep_trying(map, task);
    storage(map, task, 0)
}

/// The kernel makes no storage while another task is in the way, however much memory is free.
/// Linux 7.3 only tries the allocator's locks, which any CPU may hold. Earlier kernels give up if a
/// task was preempted while it used its own storage. Both are kernels with the backstop.
#[inline(always)]
fn keep_trying(map: *mut c_void, task: Task<true>) {
    repeat(TRIES, move |round| {
        let Some(rest_end) = STORAGE_REST.get(0) else { return false };
        // No level of calls is left for `shared_storage`.
        if now() < *rest_end || !call_helper(map, task, CREATE).is_null() {
            return false;
        }
        if round == TRIES - 1 {
            *rest_end = now() + REST_NANOSECONDS;
        }
        true
    });
}
