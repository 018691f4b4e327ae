//! The components of a path.

use sxn_common::limits::NAME_BYTES;
use sxn_common::tx::keys;

use crate::kernel::memory::{at_most, has_prefix, probe};
use crate::kernel::program::repeat;

/// One component of a path, in kernel memory.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Name {
    pub address: u64,
    pub length: u32,
}

impl Name {
    /// As [`keys::name`] gives it.
    #[inline(always)]
    pub fn hash(self, directory: u64) -> u64 {
        let mut key = directory;
        repeat(at_most(self.length, NAME_BYTES - 1).div_ceil(8) as u32, |round| {
            let done = 8 * round;
            key = keys::name_step(
                key,
                probe(self.address + u64::from(done)),
                self.length.wrapping_sub(done),
            );
            true
        });
        key
    }

    /// `text` has at most eight bytes.
    #[inline(always)]
    pub fn starts_with(self, text: &[u8]) -> bool {
        self.length as usize >= text.len() && has_prefix(self.address, text)
    }

    /// `text` has at most eight bytes.
    #[inline(always)]
    pub fn is(self, text: &[u8]) -> bool {
        self.length as usize == text.len() && has_prefix(self.address, text)
    }

    /// Whether at most a slash follows it.
    #[inline(always)]
    pub fn ends_path(self) -> bool {
        let after = probe::<u16>(self.address + u64::from(self.length));
        after as u8 == 0 || after == u16::from(b'/')
    }

    /// Whether nothing follows it in the path or link that it comes from.
    #[inline(always)]
    pub fn is_final(self) -> bool {
        probe::<u8>(self.address + u64::from(self.length)) == 0
    }
}
