//! Which sensitive call a thread made last. A signal handler starts afresh, and leaves no trace.

use bytemuck::{Pod, Zeroable};

use crate::limits::BINDINGS;

/// The places that are no call's: the start of a program, process or thread, and of a handler.
pub const START: u32 = 0;
pub const SIGNAL: u32 = 1;
pub const FIRST_CALL: u32 = 2;
pub const PLACES: u32 = 64;
/// The thread was running before it was watched, so anything may follow.
pub const UNKNOWN: u32 = 0xff;

const EVERY_SLOT: u64 = u64::MAX / 0xff;
const _: () = assert!(BINDINGS <= size_of::<u64>());

/// A stack with one level for each handler that is running, and a byte in it for each policy.
/// Handlers that leave by `longjmp` only push the oldest levels out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Order([u64; 6]);

impl Order {
    #[inline(always)]
    pub const fn at(place: u32) -> Self {
        let unknown = UNKNOWN as u64 * EVERY_SLOT;
        Self([place as u64 * EVERY_SLOT, unknown, unknown, unknown, unknown, unknown])
    }

    /// Notes a call at `place`, and gives the place of the one before.
    #[inline(always)]
    pub const fn advance(&mut self, slot: u32, place: u32) -> u32 {
        let shift = 8 * (slot % 8);
        let before = (self.0[0] >> shift) as u32 & 0xff;
        self.0[0] ^= ((before ^ place & 0xff) as u64) << shift;
        before
    }

    #[inline(always)]
    pub const fn enter_handler(&mut self) {
        let [a, b, c, d, e, _] = self.0;
        self.0 = [SIGNAL as u64 * EVERY_SLOT, a, b, c, d, e];
    }

    #[inline(always)]
    pub const fn leave_handler(&mut self) {
        let [_, a, b, c, d, e] = self.0;
        self.0 = [a, b, c, d, e, UNKNOWN as u64 * EVERY_SLOT];
    }
}

/// A call may always follow itself, since that is how a restarted one looks.
#[inline(always)]
pub const fn allows(follows: u64, place: u32, before: u32) -> bool {
    before == UNKNOWN || before == place || follows >> (before % PLACES) & 1 != 0
}
