//! Matches `*` and `?` in unit names, in steps that a BPF loop can drive.

use bytemuck::{Pod, Zeroable};

use crate::limits::NAME_BYTES;

/// Steps after which any match of two names has ended.
pub const STEPS: u32 = (NAME_BYTES * NAME_BYTES) as u32;

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Matcher {
    pub in_pattern: u32,
    pub in_name: u32,
    /// The position after the latest `*`, or zero.
    after_star: u32,
    /// Where the part of the name that this `*` took ends.
    star_end: u32,
}

impl Matcher {
    /// Takes the bytes at `in_pattern` and `in_name`, zero at the end. Gives the result once known.
    #[inline(always)]
    pub fn step(&mut self, pattern: u8, name: u8) -> Option<bool> {
        if pattern == b'*' {
            self.in_pattern += 1;
            self.after_star = self.in_pattern;
            self.star_end = self.in_name;
        } else if name == 0 {
            return Some(pattern == 0);
        } else if pattern == name || pattern == b'?' {
            self.in_pattern += 1;
            self.in_name += 1;
        } else if self.after_star != 0 {
            self.star_end += 1;
            self.in_pattern = self.after_star;
            self.in_name = self.star_end;
        } else {
            return Some(false);
        }
        None
    }
}
