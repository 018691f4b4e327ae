//! Tells which name a walk is about to look up, while it asks to search the directory.
//!
//! The kernel has not taken that name from the path yet. So this goes on from the one before it.

use sxn_common::layout::Field;
use sxn_common::limits::NAME_BYTES;

use super::fs::{Dentry, Name, Walk};
use super::memory::{offset, probe};
use super::program::repeat;
use super::task::Task;

const PATH_MAX: u32 = 4096;
const EACH_BYTE: u64 = u64::MAX / 0xff;

/// What [`next_name`] gives.
pub mod ahead {
    /// It is the first name in a link whose text is not kept with the inode.
    pub const UNKNOWN: u32 = 0;
    pub const INNER: u32 = 1;
    /// Nothing follows it in its path or link.
    pub const FINAL: u32 = 2;
}

structure! {
    /// A link that a walk is in the middle of.
    SavedLink {
        dentry: SavedLinkDentry => Dentry,
        /// What follows the link in the path.
        rest: SavedLinkRest as u64,
    }
}

#[inline(always)]
fn saved_link(walk: Walk<true>, index: u32) -> SavedLink {
    SavedLink(walk.pointer(walk.stack()) + u64::from(index) * offset(Field::SavedLinkBytes))
}

global! {
    fn after_slashes(; text: u64) -> u64 {
        let mut text = text;
        repeat(PATH_MAX, |_| {
            let is_slash = probe::<u8>(text) == b'/';
            text += u64::from(is_slash);
            is_slash
        });
        text
    }
}

/// The address of what the walk has yet to go through, or zero.
#[inline(always)]
fn rest(walk: Walk<true>) -> u64 {
    if walk.is_starting() {
        return after_slashes(walk.filename().untyped().text());
    }
    let link = saved_link(walk, walk.depth().saturating_sub(1));
    if walk.depth() != 0 && link.dentry().name_hash() == walk.last_hash() {
        return after_slashes(link.dentry().inode().link_text());
    }
    let last = walk.last_of_any_type();
    let next = after_slashes(last.address + u64::from(last.length));
    // After the end of a link's text, the walk goes on with what followed the link.
    if probe::<u8>(next) == 0 { link.rest() } else { next }
}

/// The top bit of each byte that is zero. Only the lowest of them is exact.
#[inline(always)]
const fn zero_bytes(word: u64) -> u64 {
    word.wrapping_sub(EACH_BYTE) & !word & EACH_BYTE << 7
}

/// How many bytes of a word come before a slash or a zero byte.
#[inline(always)]
const fn name_bytes(word: u64) -> u32 {
    let ends = zero_bytes(word) | zero_bytes(word ^ (EACH_BYTE * b'/' as u64));
    let before = (ends & ends.wrapping_neg()).wrapping_sub(1) >> 7 & EACH_BYTE;
    (before.wrapping_mul(EACH_BYTE) >> 56) as u32
}

#[inline(always)]
fn name_at(address: u64) -> Name {
    let mut length = 0;
    repeat(NAME_BYTES as u32 / 8, |index| {
        let bytes = name_bytes(probe(address + 8 * u64::from(index)));
        length = 8 * index + bytes;
        bytes == 8
    });
    Name { address, length }
}

global! {
    /// Fills in `name`, and gives one of [`ahead`].
    pub fn next_name(name: &mut Name;) -> u32 {
        *name = name_at(rest(Task::current().walk()));
        match name.length {
            0 => ahead::UNKNOWN,
            _ if name.is_final() => ahead::FINAL,
            _ => ahead::INNER,
        }
    }
}

global! {
    /// The address after the first name of `text`. Zero if it has none, and one if that is `.` or
    /// `..`.
    fn skip_name(; text: u64) -> u64 {
        let name = name_at(after_slashes(text));
        if name.length == 0 {
            return 0;
        }
        if name.is(b".") || name.is(b"..") { 1 } else { name.address + u64::from(name.length) }
    }
}

global! {
    /// How many names follow the one that the walk is at. Zero unless they only lead down.
    pub fn names_ahead(;) -> u32 {
        const COUNTED: u32 = 16;
        let last = Task::current().walk().last_of_any_type();
        let mut text = last.address + u64::from(last.length);
        for count in 0..COUNTED {
            text = skip_name(text);
            match text {
                0 => return count,
                1 => return 0,
                _ => {}
            }
        }
        0
    }
}
