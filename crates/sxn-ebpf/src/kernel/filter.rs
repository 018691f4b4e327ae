//! Tells cheaply that a task has none of one protection's storage.
//!
//! The kernel shows only whether a task has any at all, and under a policy for secrets most have
//! some.

use super::maps::Array;
use super::memory::{compare_and_swap, load, publish};
use super::task::Task;

pub const BUCKETS: usize = 1024;
/// In the first word of a bucket that has overflowed. From then on all its tasks pass.
const ANY: u64 = 1;

/// The addresses of the tasks that may have storage. Entries beyond [`BUCKETS`] are not used.
pub type TaskFilter<const ENTRIES: usize = BUCKETS> = Array<[u64; 4], ENTRIES>;

impl<const ENTRIES: usize> TaskFilter<ENTRIES> {
    #[inline(always)]
    fn bucket(&self, address: u64) -> Option<&'static mut [u64; 4]> {
        self.get((address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - BUCKETS.ilog2())) as u32)
    }

    #[inline(always)]
    fn has(&self, address: u64) -> bool {
        self.bucket(address).is_none_or(|[first, second, third, fourth]| {
            let first = load(first);
            first == address
                || first == ANY
                || load(second) == address
                || load(third) == address
                || load(fourth) == address
        })
    }

    #[inline(always)]
    pub fn passes(&self, task: Task<true>) -> bool {
        task.storage() != 0 && self.has(task.untyped().0)
    }

    /// After its storage has been made.
    #[inline(always)]
    pub fn note(&self, task: Task<true>) {
        let address = task.untyped().0;
        if !self.has(address)
            && let Some(bucket) = self.bucket(address)
            && !bucket.iter_mut().any(|word| compare_and_swap(word, 0, address))
        {
            publish(&mut bucket[0], ANY);
        }
    }

    /// Before its storage is deleted.
    #[inline(always)]
    pub fn forget(&self, task: Task<true>) {
        let address = task.untyped().0;
        self.bucket(address)
            .into_iter()
            .flatten()
            .for_each(|word| _ = compare_and_swap(word, address, 0));
    }
}
