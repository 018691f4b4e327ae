//! Matches a path against `?`, `*` and `**`, in steps that a BPF loop can drive. Only `**` matches
//! a slash.

use bytemuck::{Pod, Zeroable};

/// A match that takes more steps than this fails.
pub const STEPS: u32 = 1 << 18;

/// Where to go on if a wildcard takes one more byte; zero before the first.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
struct Retry {
    in_pattern: u32,
    in_path: u32,
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Glob {
    pub in_pattern: u32,
    pub in_path: u32,
    star: Retry,
    stars: Retry,
}

impl Glob {
    /// `pattern` and `path` give the byte at a position, zero at the end. Gives the result once
    /// known.
    #[inline(always)]
    pub fn step(&mut self, pattern: impl Fn(u32) -> u8, path: impl Fn(u32) -> u8) -> Option<bool> {
        let wanted = pattern(self.in_pattern);
        let found = path(self.in_path);
        if wanted == b'*' {
            self.in_pattern += 1;
            self.star = Retry { in_pattern: self.in_pattern, in_path: self.in_path };
            if pattern(self.in_pattern) == b'*' {
                self.in_pattern += 1;
                self.stars = Retry { in_pattern: self.in_pattern, in_path: self.in_path };
                self.star = Retry::default();
            }
        } else if found == 0 && wanted == 0 {
            return Some(true);
        } else if wanted == found || wanted == b'?' && found != 0 && found != b'/' {
            self.in_pattern += 1;
            self.in_path += 1;
        } else if self.star.in_pattern != 0 && !matches!(path(self.star.in_path), 0 | b'/') {
            self.star.in_path += 1;
            self.in_pattern = self.star.in_pattern;
            self.in_path = self.star.in_path;
        } else if self.stars.in_pattern != 0 && path(self.stars.in_path) != 0 {
            self.stars.in_path += 1;
            self.in_pattern = self.stars.in_pattern;
            self.in_path = self.stars.in_path;
            self.star = Retry::default();
        } else {
            return Some(false);
        }
        None
    }
}
