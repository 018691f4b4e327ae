//! Matches a path against one of the policies' lists of patterns.

use sxn_common::calls::glob::{Glob, STEPS};
use sxn_common::limits::{NAME_BYTES, TEXT_BYTES};
use sxn_common::secrets::rows::{List, Pattern};

use super::scratch::Scratch;
use crate::kernel::memory::{assign, at_most, copy_bytes};
use crate::kernel::program::repeat;
use crate::kernel::text::Bytes;

#[repr(C)]
pub struct Matcher {
    matched: u64,
    glob: Glob,
    length: u32,
    /// The index of the next pattern, and whether `pattern` is still being matched.
    next: u32,
    is_busy: u64,
    pattern: Pattern,
    bytes: [u8; TEXT_BYTES],
}

/// The policies that have a pattern for it in `list`. A path whose start was cut off matches
/// nothing.
#[inline(always)]
pub fn matching(scratch: &mut Scratch, list: List, path: Bytes) -> u64 {
    matching_among(scratch, list, path, u64::MAX)
}

/// The same, but only of `policies`.
#[inline(always)]
pub fn matching_among(scratch: &mut Scratch, list: List, path: Bytes, policies: u64) -> u64 {
    match_list(scratch, list as u32, path.address, path.length & path.cut.wrapping_sub(1), policies)
}

global! {
    /// One loop runs through all patterns, since the verifier allows only eight nested calls.
    fn match_list(scratch: &mut Scratch; list: u32, address: u64, length: u32, policies: u64) -> u64 {
        if policies == 0 || length == 0 {
            return 0;
        }
        let matcher = &mut scratch.matcher;
        copy_bytes(&mut matcher.bytes, length, address);
        matcher.length = length;
        matcher.next = 0;
        matcher.is_busy = 0;
        matcher.matched = !policies;
        let again = &mut *scratch;
        repeat(STEPS, move |_| {
            if again.matcher.is_busy != 0 {
                again.matcher.step();
                return true;
            }
            // Past the end of the list there is no row.
            let Some(pattern) = again.row::<Pattern>(list, again.matcher.next) else {
                return false;
            };
            again.matcher.next += 1;
            if pattern.bits & !again.matcher.matched != 0
                && again.is_in_force(pattern.policy as u32)
            {
                assign(&mut again.matcher.pattern, pattern);
                again.matcher.glob = Glob::default();
                again.matcher.is_busy = 1;
            }
            again.matcher.matched != u64::MAX
        });
        scratch.matcher.matched & policies
    }
}

impl Matcher {
    #[inline(always)]
    fn step(&mut self) {
        let Self { glob, pattern, bytes, length, .. } = self;
        let wanted = |at| pattern.text[at_most(at, NAME_BYTES - 1)];
        let found = |at| if at < *length { bytes[at_most(at, TEXT_BYTES - 1)] } else { 0 };
        if let Some(matches) = glob.step(wanted, found) {
            self.matched |= if matches { pattern.bits } else { 0 };
            self.is_busy = 0;
        }
    }
}
