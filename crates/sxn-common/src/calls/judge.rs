//! Whether one policy allows a call, as far as its number, site and arguments tell.

use super::rows::{self, Binding, Row, flag, needs};
use super::{Rule, origin};

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct CallAttempt {
    /// The identity of the code that makes the call, or one of [`origin`].
    pub object: u64,
    /// Of the instruction, in that object's file.
    pub offset: u64,
    /// Where its wrapper is going to return, if no file's code has called that. Otherwise zero.
    pub false_caller: u64,
    pub index: u32,
}

/// A finding is one of these two, or the number of a [`Rule`].
pub const PASSES: u32 = 0;
/// It passes so far, but has an order, a state machine or patterns to answer to.
pub const WATCHED: u32 = 1;

pub trait Facts {
    fn row(&self, key: u64) -> Option<&Row>;

    /// [`admits`] for the row at `key`. The kernel has it verified only once.
    fn admits(&self, key: u64) -> bool;
}

/// Whether a call's arguments meet the constraints of the row at `key`.
#[inline(always)]
pub fn admits(key: u64, row: &Row, arguments: &[u64; 6], exists: impl Fn(u64) -> bool) -> bool {
    for (position, (mask, argument)) in row.masks.iter().zip(arguments).enumerate() {
        let forbidden = row.negated >> position & 1 != 0;
        if *mask != 0 && exists(rows::value(key, position, argument & mask)) == forbidden {
            return false;
        }
    }
    true
}

#[inline(always)]
pub fn judge(binding: &Binding, call: &CallAttempt, facts: &impl Facts) -> u32 {
    if call.false_caller != 0 && binding.needs & (needs::CALLERS | needs::JIT) == needs::CALLERS {
        return Rule::Site as u32;
    }
    let stale = binding.needs & needs::STALE != 0;
    let mut placed = binding.needs & needs::SITES == 0;
    if !placed && !stale && call.object & origin::OBJECT != 0 {
        let key = rows::site(binding.profile, call.object, call.offset, call.index);
        if let Some(site) = facts.row(key) {
            if site.flags & flag::CONSTRAINED != 0 && !facts.admits(key) {
                return Rule::Argument as u32;
            }
            if site.flags & flag::MORE == 0 {
                return PASSES;
            }
            placed = true;
        }
    }
    let key = rows::call(binding.profile, call.index);
    let flags = facts.row(key).map_or(0, |row| row.flags);
    if flags & flag::DENIED != 0 {
        return Rule::Number as u32;
    }
    if flags & flag::FROM_KERNEL != 0 || flags & flag::FROM_VDSO != 0 && call.object == origin::VDSO
    {
        return PASSES;
    }
    if binding.needs & needs::CLOSED != 0 && flags & flag::LISTED == 0 {
        return Rule::Number as u32;
    }
    if !placed && !may_come_from(call.object, binding.needs, flags) {
        return Rule::Site as u32;
    }
    match flags {
        _ if flags & flag::CONSTRAINED != 0 && !facts.admits(key) => Rule::Argument as u32,
        _ if flags & flag::WATCHED != 0 => WATCHED,
        _ => PASSES,
    }
}

/// For a listed call that is not at one of its sites.
#[inline(always)]
fn may_come_from(object: u64, needs: u32, flags: u32) -> bool {
    let jit = needs & needs::JIT != 0;
    let stale = needs & needs::STALE != 0;
    match object {
        origin::NOT_FOUND | origin::ANONYMOUS => jit,
        origin::BUSY => jit || stale,
        origin::VDSO => false,
        _ => stale || flags & flag::ANYWHERE != 0 || jit && object & origin::OBJECT == 0,
    }
}
