//! The compiled call rules, as rows of one hash map.
//!
//! A policy's rows are keyed by its *profile*, a seeded hash of its name and rules. So two versions
//! stand side by side during a replacement, and one that does not change is not written again.

use bytemuck::{Pod, Zeroable};

use super::index;
use crate::hash::mix;
use crate::limits::MACHINES;

/// What a policy's rules need, in `table::Policy` and in [`Binding`].
pub mod needs {
    /// A call that is not listed is refused.
    pub const CLOSED: u32 = 1;
    pub const SITES: u32 = 2;
    /// Code that is in no listed file may make the listed calls.
    pub const JIT: u32 = 4;
    pub const ORDER: u32 = 8;
    pub const STALE_AUDITS: u32 = 16;
    pub const STALE_DENIES: u32 = 32;
    /// Only in a binding: the process runs another build of one of the objects.
    pub const STALE: u32 = 64;
    /// An update by root spares the process until the profile is rebound.
    pub const REBINDS: u32 = 128;
    /// The profile has every file of its program, so any other file of root's is an update too.
    pub const COMPLETE: u32 = 256;
    /// The callers of wrappers are checked.
    pub const CALLERS: u32 = 512;
    /// Only in a binding, and with [`STALE`]: the process runs such an update.
    pub const UPDATED: u32 = 1024;
    /// With that: it is only presumed to, while the daemon looks at its files.
    pub const PRESUMED: u32 = 2048;
}

/// A policy that applies to a process.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Binding {
    pub profile: u64,
    /// The policy's index in the table.
    pub policy: u32,
    pub needs: u32,
    /// See [`super::machines`].
    pub states: u64,
}

pub mod flag {
    /// On a site: its call's row has more to say.
    pub const MORE: u32 = 1;
    pub const DENIED: u32 = 2;
    /// Some site may make the call.
    pub const LISTED: u32 = 4;
    /// Any file's code may.
    pub const ANYWHERE: u32 = 8;
    pub const FROM_VDSO: u32 = 16;
    /// The kernel checks the caller itself.
    pub const FROM_KERNEL: u32 = 32;
    /// Some of `masks` are set.
    pub const CONSTRAINED: u32 = 64;
    pub const ORDERED: u32 = 128;
    pub const MACHINES: u32 = 256;
    /// The first path has patterns; the next bit is for the second.
    pub const PATTERNS: u32 = 512;
    /// On a lever: a hook stops the call if its arguments meet the row's constraints.
    pub const GUARDED: u32 = 1 << 16;
    /// On a lever: a kprobe stops the call.
    pub const OVERRIDDEN: u32 = 1 << 17;

    /// On a frame: its size counts from the frame pointer, and not from the stack pointer.
    pub const FROM_BP: u32 = 1 << 18;

    pub const WATCHED: u32 = ORDERED | MACHINES | PATTERNS | PATTERNS << 1;
}

/// The rules of a site or of a call. Many rows say all they have to say by being there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Row {
    pub flags: u32,
    /// A bit for each argument whose values are the forbidden ones.
    pub negated: u32,
    /// The bits of each argument that must have one of its values.
    pub masks: [u64; 6],
    /// The places of the calls that this one may follow, and its own; see [`super::order`].
    pub follows: u64,
    pub place: u32,
    /// How many patterns of each path have a wildcard.
    pub wildcards: [u16; 2],
    pub steps: [u64; MACHINES],
}

#[inline(always)]
const fn key(owner: u64, kind: u64, value: u64) -> u64 {
    mix(owner.wrapping_add(kind), value)
}

/// Both identities are secret and random, so the one key on the hot path needs no mixing.
#[inline(always)]
pub const fn site(profile: u64, object: u64, offset: u64, call: u32) -> u64 {
    (profile ^ object).wrapping_add(offset << index::BITS | call as u64)
}

#[inline(always)]
pub const fn call(profile: u64, call: u32) -> u64 {
    key(profile, 1, call as u64)
}

/// One of the values of an argument in the row `row`.
#[inline(always)]
pub const fn value(row: u64, argument: usize, value: u64) -> u64 {
    mix(mix(row, argument as u64), value)
}

/// A pattern without wildcards, by the hash of its text.
#[inline(always)]
pub const fn exact_path(row: u64, path: u32, hash: u64) -> u64 {
    value(row, 8 + path as usize, hash)
}

/// In the map of patterns.
#[inline(always)]
pub const fn wildcard(row: u64, path: u32, number: u32) -> u64 {
    value(row, 16 + path as usize, number as u64)
}

/// The profile is bound to this object.
#[inline(always)]
pub const fn build(profile: u64, object: u64) -> u64 {
    key(profile, 2, object)
}

/// The profile has an object of this name. With the seed for a profile: some profile has.
#[inline(always)]
pub const fn name(profile: u64, name: u64) -> u64 {
    key(profile, 3, name)
}

/// Some object has this size, so such a file is worth hashing.
#[inline(always)]
pub const fn size(seed: u64, bytes: u64) -> u64 {
    key(seed, 4, bytes)
}

/// The object has sites in some profile.
#[inline(always)]
pub const fn has_sites(seed: u64, object: u64) -> u64 {
    key(seed, 5, object)
}

/// Every profile that has the name is bound to the object.
#[inline(always)]
pub const fn current(name: u64, object: u64) -> u64 {
    key(name, 6, object)
}

/// What can stop a call.
#[inline(always)]
pub const fn lever(seed: u64, call: u32) -> u64 {
    key(seed, 7, call as u64)
}

/// How to find the caller of the function that is at `offset` in an object. The row's first mask is
/// the frame's size, and its second how far from the top the caller's frame pointer is saved.
#[inline(always)]
pub const fn frame(object: u64, offset: u64) -> u64 {
    key(object, 8, offset)
}
