//! Maps whose values are handed out as references.
//!
//! Other CPUs may change a shared value meanwhile. Values are plain integers, for which any mix of
//! bytes is valid, and whatever must be exact goes through an atomic instruction.

use core::ffi::c_void;
use core::ptr;

use aya_ebpf::bindings::bpf_map_type::*;
use aya_ebpf::bindings::{
    BPF_ANY, BPF_F_MMAPABLE, BPF_F_NO_PREALLOC, BPF_NOEXIST, BPF_RB_AVAIL_DATA, BPF_RB_CONS_POS,
    BPF_RB_NO_WAKEUP,
};
use aya_ebpf::helpers::generated as helpers;
use sxn_common::budget::Ring;

/// Declares a map. A name that ends in `_V<number>` is pinned and carried across restarts and
/// upgrades for as long as its number and its sizes stay the same: raise the number when the
/// meaning of its contents changes.
macro_rules! map {
    ($(#[$meta:meta])* $vis:vis static $name:ident: $type:ty;) => {
        $(#[$meta])*
        #[allow(unsafe_code)]
        #[unsafe(no_mangle)]
        #[unsafe(link_section = ".maps")]
        $vis static $name: $type = <$type>::new();
    };
}

/// A map's definition as BTF carries it: the numbers are lengths of arrays.
#[repr(C)]
pub struct Map<K, V, const TYPE: usize, const ENTRIES: usize, const FLAGS: usize> {
    r#type: *const [i32; TYPE],
    key: *const K,
    value: *const V,
    max_entries: *const [i32; ENTRIES],
    map_flags: *const [i32; FLAGS],
}

// SAFETY: the pointers are null; only their types matter.
unsafe impl<K, V, const T: usize, const E: usize, const F: usize> Sync for Map<K, V, T, E, F> {}

/// The verifier rewrites each call of these helpers, and copies the whole program to do so. A call
/// in a function that all callers share is rewritten once, but is a little slower and one level
/// deeper. The race rules take that for the boot's sake.
pub(super) const SHARES_CALLS: bool = cfg!(feature = "races");
const ON_DEMAND: usize = BPF_F_NO_PREALLOC as usize;

pub type Array<V, const ENTRIES: usize> = Map<u32, V, { BPF_MAP_TYPE_ARRAY as usize }, ENTRIES, 0>;
/// An array that user space can map into its memory.
pub type MappableArray<V, const ENTRIES: usize = 1> =
    Map<u32, V, { BPF_MAP_TYPE_ARRAY as usize }, ENTRIES, { BPF_F_MMAPABLE as usize }>;
pub type Hash<K, V, const ENTRIES: usize> =
    Map<K, V, { BPF_MAP_TYPE_HASH as usize }, ENTRIES, ON_DEMAND>;
/// A hash map that makes room by dropping what was used least recently.
pub type Cache<K, V, const ENTRIES: usize> =
    Map<K, V, { BPF_MAP_TYPE_LRU_HASH as usize }, ENTRIES, 0>;
/// A value for each task that asks for one, freed with the task.
pub type TaskStorage<V> = Map<i32, V, { BPF_MAP_TYPE_TASK_STORAGE as usize }, 0, ON_DEMAND>;

impl<K, V, const T: usize, const E: usize, const F: usize> Map<K, V, T, E, F> {
    pub const fn new() -> Self {
        Self {
            r#type: ptr::null(),
            key: ptr::null(),
            value: ptr::null(),
            max_entries: ptr::null(),
            map_flags: ptr::null(),
        }
    }

    #[inline(always)]
    pub fn get(&self, key: K) -> Option<&'static mut V> {
        // SAFETY: the key has the map's type, and RCU keeps the value until the program ends.
        unsafe { helpers::bpf_map_lookup_elem(raw(self), raw(&key)).cast::<V>().as_mut() }
    }

    /// The same for code that runs seldom; see [`SHARES_CALLS`].
    #[inline(always)]
    pub fn get_cold(&self, key: K) -> Option<&'static mut V> {
        if !SHARES_CALLS {
            return self.get(key);
        }
        // SAFETY: as in `get`.
        unsafe { shared_lookup(raw(self), raw(&key)).cast::<V>().as_mut() }
    }

    /// Fails when the key exists or the map is full.
    #[inline(always)]
    pub fn add(&self, key: K, value: &V) -> bool {
        // SAFETY: key and value have the map's types.
        unsafe {
            helpers::bpf_map_update_elem(raw(self), raw(&key), raw(value), BPF_NOEXIST.into()) == 0
        }
    }

    #[inline(always)]
    pub fn set(&self, key: K, value: &V) {
        // SAFETY: key and value have the map's types.
        unsafe { helpers::bpf_map_update_elem(raw(self), raw(&key), raw(value), BPF_ANY.into()) };
    }

    #[inline(always)]
    pub fn remove(&self, key: K) -> bool {
        // SAFETY: the key has the map's type.
        unsafe { helpers::bpf_map_delete_elem(raw(self), raw(&key)) == 0 }
    }
}

impl<K, V, const ENTRIES: usize> Hash<K, V, ENTRIES> {
    /// `visit` may remove the entry that it is given.
    #[inline(always)]
    pub fn for_each<F: FnMut(&K, &V)>(&self, mut visit: F) {
        extern "C" fn callback<K, V, F: FnMut(&K, &V)>(
            _map: *mut c_void,
            key: *const K,
            value: *const V,
            visit: *mut F,
        ) -> u64 {
            // SAFETY: the helper gives an entry, and the closure below, which outlives the loop.
            unsafe { (*visit)(&*key, &*value) };
            super::memory::opaque(0) & 1
        }
        let callback = callback::<K, V, F> as *mut c_void;
        // SAFETY: the callback has the signature that the helper calls, and `visit` is on the stack.
        unsafe { helpers::bpf_for_each_map_elem(raw(self), callback, (&raw mut visit).cast(), 0) };
    }
}

#[inline(never)]
fn shared_lookup(map: *mut c_void, key: *mut c_void) -> *mut c_void {
    // SAFETY: the verifier checks the key against the map, for each caller.
    unsafe { helpers::bpf_map_lookup_elem(map, key) }
}

#[repr(C)]
pub struct RingBuffer<const BYTES: usize> {
    r#type: *const [i32; BPF_MAP_TYPE_RINGBUF as usize],
    max_entries: *const [i32; BYTES],
}

// SAFETY: the pointers are null; only their types matter.
unsafe impl<const BYTES: usize> Sync for RingBuffer<BYTES> {}

impl<const BYTES: usize> RingBuffer<BYTES> {
    pub const fn new() -> Self {
        Self { r#type: ptr::null(), max_entries: ptr::null() }
    }

    /// Sends the first `bytes` of `value`. Fails when the ring is full.
    #[inline(always)]
    pub fn send<T>(&self, value: &T, bytes: u32) -> bool {
        self.output(value, bytes, 0)
    }

    /// The same for a reader that comes by itself. Waking one costs more than the rest.
    #[inline(always)]
    pub fn leave<T>(&self, value: &T, bytes: u32) -> bool {
        self.output(value, bytes, BPF_RB_NO_WAKEUP.into())
    }

    #[inline(always)]
    fn output<T>(&self, value: &T, bytes: u32, flags: u64) -> bool {
        let bytes = super::memory::at_most(bytes, size_of::<T>()) as u64;
        // SAFETY: the helper reads no more than the value.
        unsafe { helpers::bpf_ringbuf_output(raw(self), raw(value), bytes, flags) == 0 }
    }

    #[inline(always)]
    pub fn state(&self) -> Ring {
        // SAFETY: only reads the ring's positions.
        let query = |what: u32| unsafe { helpers::bpf_ringbuf_query(raw(self), what.into()) };
        Ring { waiting_bytes: query(BPF_RB_AVAIL_DATA), read_position: query(BPF_RB_CONS_POS) }
    }
}

/// Rings that user space adds as it needs them.
#[repr(C)]
pub struct Rings<const BYTES: usize, const ENTRIES: usize> {
    r#type: *const [i32; BPF_MAP_TYPE_ARRAY_OF_MAPS as usize],
    key: *const u32,
    value: *const u32,
    max_entries: *const [i32; ENTRIES],
    values: [*const RingBuffer<BYTES>; 0],
}

// SAFETY: the pointers are null; only their types matter.
unsafe impl<const B: usize, const E: usize> Sync for Rings<B, E> {}

impl<const BYTES: usize, const ENTRIES: usize> Rings<BYTES, ENTRIES> {
    pub const fn new() -> Self {
        let key = ptr::null();
        let value = ptr::null();
        Self { r#type: ptr::null(), key, value, max_entries: ptr::null(), values: [] }
    }

    #[inline(always)]
    pub fn get(&self, index: u32) -> Option<&'static RingBuffer<BYTES>> {
        // SAFETY: the result is the ring's map, of which only the address is ever used.
        unsafe {
            helpers::bpf_map_lookup_elem(raw(self), raw(&index))
                .cast::<RingBuffer<BYTES>>()
                .as_ref()
        }
    }
}

#[inline(always)]
pub(super) fn raw<T>(place: &T) -> *mut c_void {
    ptr::from_ref(place).cast_mut().cast()
}
