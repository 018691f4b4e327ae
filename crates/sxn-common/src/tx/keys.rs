//! Keys for real files and their names, which the kernel and the keepers compute alike.

use crate::hash::mix;
use crate::limits::RECENT_CHANGES;

/// `device` is the superblock's, as the kernel numbers it. `subvolume` is zero except on Btrfs,
/// which repeats inode numbers. Without its layout, the file's generation stands in for that.
#[inline(always)]
pub const fn object(seed: u64, device: u32, subvolume: u32, inode: u64) -> u64 {
    mix(mix(seed, (device as u64) << 32 | subvolume as u64), inode)
}

/// Folds in the next eight bytes of a name, of which `left` are yet to come.
#[inline(always)]
pub const fn name_step(state: u64, word: u64, left: u32) -> u64 {
    mix(state, if left < 8 { word & !(u64::MAX << (8 * left)) } else { word })
}

pub fn name(directory: u64, name: &[u8]) -> u64 {
    name.chunks(8).fold(directory, |state, chunk| {
        let mut word = [0; 8];
        word[..chunk.len()].copy_from_slice(chunk);
        name_step(state, u64::from_le_bytes(word), 8)
    })
}

/// Under this, a transaction holds an object or a name.
#[inline(always)]
pub const fn held(key: u64, id: u64) -> u64 {
    key ^ id
}

/// Under this, an object lies behind a transaction's fence.
#[inline(always)]
pub const fn fenced(key: u64, id: u64) -> u64 {
    !key ^ id
}

#[inline(always)]
pub const fn bucket(key: u64) -> u32 {
    key as u32 % RECENT_CHANGES as u32
}

#[inline(always)]
pub const fn stamp(key: u64, ticks: u32) -> u64 {
    key & !(u32::MAX as u64) | ticks as u64
}

/// Whether `stamp` is for `key`, and at most `span` ticks old.
#[inline(always)]
pub const fn is_recent(stamp: u64, key: u64, ticks: u32, span: u32) -> bool {
    (stamp ^ key) >> 32 == 0 && ticks.wrapping_sub(stamp as u32) <= span
}
