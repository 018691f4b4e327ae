//! The tree of the current process's memory areas.

use sxn_common::areas::{NODE_WORDS, Tree};
use sxn_common::layout::Field;

use super::code::Area;
use super::memory::{copy, offset};
use super::task::{Memory, Task};

impl Memory {
    /// Null for a thread of the kernel's, and for one that is ending.
    #[inline(always)]
    pub fn current() -> Self {
        Task::current_untyped().memory()
    }
}

impl Tree for Memory {
    #[inline(always)]
    fn root(&self) -> u64 {
        self.areas()
    }

    #[inline(always)]
    fn first_slot(&self, is_allocation_range: bool) -> u32 {
        let bytes = if is_allocation_range {
            offset(Field::AllocationNodeSlots)
        } else {
            offset(Field::NodeSlots)
        };
        bytes as u32 / 8
    }

    #[inline(always)]
    fn copy_node(&self, address: u64, to: &mut [u64; NODE_WORDS]) {
        copy(to, address);
    }

    #[inline(always)]
    fn start_of(&self, area: u64) -> Option<u64> {
        let area = Area::<false>(area);
        (area.memory() == *self).then(|| area.start())
    }
}
