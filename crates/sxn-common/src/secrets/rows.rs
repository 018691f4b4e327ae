//! The `[secrets]` tables, as rows of the policy table.

use bytemuck::{Pod, Zeroable};

use crate::limits::NAME_BYTES;

/// Each is a list of rows, numbered from zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum List {
    /// [`Pattern`]s for the directories in which a path can match, with a slash at their ends.
    Directories,
    Paths,
    Excluded,
    TrustedPrograms,
    Sinks,
    /// [`Network`]s.
    TrustedHosts,
    /// [`Terms`].
    Policies,
    TrustedUnits,
    TrustedRootPrograms,
    TrustedJobs,
    /// [`Pattern`]s for the symbolic links through which a path can match.
    Links,
    Histories,
}

/// The table's header has the lengths of so many lists.
pub const LISTS: usize = 8;

/// In place of a policy's index, for what is always in force.
pub const ALWAYS: u32 = u32::MAX;

/// The value in a row's key.
#[inline(always)]
pub const fn place(list: u32, index: u32) -> u64 {
    (list as u64) << 32 | index as u64
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Pattern {
    pub bits: u64,
    pub policy: u64,
    /// Ends at its first zero byte.
    pub text: [u8; NAME_BYTES],
}

/// As IPv6, in network order.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Network {
    pub bits: u64,
    pub policy: u64,
    pub address: [u64; 2],
    pub mask: [u64; 2],
}

impl Network {
    #[inline(always)]
    pub const fn holds(&self, address: &[u64; 2]) -> bool {
        (address[0] ^ self.address[0]) & self.mask[0]
            | (address[1] ^ self.address[1]) & self.mask[1]
            == 0
    }
}

/// An IPv4 address, as it lies in memory, as IPv6 has it.
#[inline(always)]
pub const fn mapped(address: u32) -> [u64; 2] {
    [0, (address as u64) << 32 | 0xffff_0000]
}

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Terms {
    pub bits: u64,
    pub policy: u32,
    /// The number of a [`crate::verdict::Action`].
    pub action: u16,
    pub closes: u16,
    /// The bits of [`super::pair::ticket`] that may make up for a leak.
    pub remedies: u32,
    pub has_twins: u16,
    pub swaps_at_read: u16,
    /// Only those that it trusts may open its secrets.
    pub guards: u32,
    /// A process that accepts connections may not open what would taint it.
    pub refuses_servers: u32,
}
