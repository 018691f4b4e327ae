//! The call rules' vocabulary and their pure parts.

pub mod callers;
pub mod glob;
pub mod index;
pub mod judge;
pub mod machines;
pub mod order;
pub mod rows;
pub mod trace;

use bytemuck::{Pod, Zeroable};

use crate::hash::mix;

crate::words! {
    /// Numbered after the race rules.
    Rule {
        Number = 16 "number",
        Site = 17 "site",
        Argument = 18 "argument",
        Path = 19 "path",
        Order = 20 "order",
        State = 21 "state",
        Stale = 22 "stale",
    }
}

/// Where a call comes from, when that is not a file with a known digest.
pub mod origin {
    /// Not in the process's table of code.
    pub const NOT_FOUND: u64 = 0;
    /// Another thread was changing the mappings, so they could not be read.
    pub const BUSY: u64 = 1;
    /// Memory that no file backs, or that has been written.
    pub const ANONYMOUS: u64 = 2;
    pub const VDSO: u64 = 3;
    /// A file that was mapped before sxn watched, and has not been identified since.
    pub const UNIDENTIFIED: u64 = 4;
    /// A file that is none of the profiles' objects.
    pub const OTHER_FILE: u64 = 5;
    /// Set in the identity of every object.
    pub const OBJECT: u64 = 1 << 63;
}

/// The identity of the object with a SHA-256 digest. The seed keeps it from being aimed at.
#[inline(always)]
pub fn object(seed: u64, digest: [u64; 4]) -> u64 {
    digest.into_iter().fold(seed, mix) | origin::OBJECT
}

/// The daemon's word on the file that one of its threads is mapping.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Voucher {
    pub thread: u64,
    /// The file's change time before it was hashed, in nanoseconds.
    pub changed: u64,
    /// As [`object`] gives it.
    pub object: u64,
}

/// Hashes a path up to the `.so` in its last component, which is what an update leaves alone.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct NameHasher {
    whole: u64,
    stem: u64,
    tail: u64,
}

impl NameHasher {
    #[inline(always)]
    pub const fn new(seed: u64) -> Self {
        Self { whole: seed, stem: 0, tail: 0 }
    }

    #[inline(always)]
    pub const fn add(&mut self, byte: u8) {
        self.whole = mix(self.whole, byte as u64);
        self.tail = (self.tail << 8 | byte as u64) & 0xff_ffff;
        if byte == b'/' {
            self.stem = 0;
        } else if self.stem == 0 && self.tail == u32::from_be_bytes(*b"\0.so") as u64 {
            self.stem = self.whole;
        }
    }

    #[inline(always)]
    pub const fn finish(&self) -> u64 {
        if self.stem != 0 { self.stem } else { self.whole }
    }

    pub fn of(seed: u64, path: &[u8]) -> u64 {
        let mut hasher = Self::new(seed);
        path.iter().for_each(|byte| hasher.add(*byte));
        hasher.finish()
    }
}

/// As the mode of `mkdir` or the pid of `getpgid`, this asks for a refusal. See `sxn_host::calls`.
/// As a mode it has no set-id bit, which the service's seccomp filter would refuse.
pub const PROOF: u32 = 0x7378_6000;
