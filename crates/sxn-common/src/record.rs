//! What the kernel tells the daemon. Records wait across upgrades, so a change to these types
//! needs a new [`VERSION`], and the daemon goes on reading the old ones.

use bytemuck::{Pod, Zeroable};

use crate::limits::POLICY_NAME_BYTES;

pub const VERSION: u32 = 1;

/// The texts that follow a record's header, in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Path,
    Target,
    Program,
    Cgroup,
    /// Each argument ends in a zero byte.
    Arguments,
}

pub const PARTS: usize = 5;

#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    pub version: u32,
    /// The number of a rule of [`crate::races`], [`crate::calls`] or [`crate::secrets`].
    pub rule: u32,
    pub sequence: u64,
    /// Nanoseconds of `CLOCK_BOOTTIME`.
    pub time: u64,
    /// The number of a [`crate::races::Operation`], or a call's [`crate::calls::index`].
    pub operation: u32,
    /// Numbers of [`crate::verdict::Action`]s.
    pub action: u32,
    pub would: u32,
    pub culprit: u32,
    /// For `plant`, the process that saw the name missing. For a secret, the session's leader.
    pub victim_pid: u32,
    pub victim_uid: u32,
    pub pid: u32,
    pub ppid: u32,
    pub uid: u32,
    pub euid: u32,
    pub loginuid: u32,
    /// The inode number of the process's PID namespace; zero on the host.
    pub container: u32,
    /// A bit for each [`Part`] that was too long.
    pub cut: u32,
    pub lengths: [u32; PARTS],
    pub policy: [u8; POLICY_NAME_BYTES],
    pub call: RawCall,
}

/// The rest of a record about a system call. The target is the file that holds its site.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct RawCall {
    pub number: u32,
    /// Set when nothing is sure to have stopped the call.
    pub escaped: u32,
    pub arguments: [u64; 6],
    pub address: u64,
    /// As in [`crate::calls::judge::CallAttempt`].
    pub object: u64,
    pub offset: u64,
}

/// A record about a race has no call, and keeps these in its place.
impl Header {
    /// The number of a [`crate::races::Route`], and as [`crate::races::charge::Charge::depth`].
    pub const fn route_and_depth(&self) -> (u32, u32) {
        (self.call.number, self.call.escaped)
    }

    #[inline(always)]
    pub const fn set_route_and_depth(&mut self, route: u32, depth: u32) {
        self.call.number = route;
        self.call.escaped = depth;
    }
}

/// Names a count of hits that have no record of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct TallyKey {
    pub epoch: u32,
    /// Zero for repeats of a record, one for losses.
    pub lost: u32,
    /// The hash of the repeated event, or the account whose events were lost.
    pub subject: u64,
}

impl TallyKey {
    /// The daemon makes the tally of [`crate::NO_USER`] ahead, for when the map is full.
    #[inline(always)]
    pub const fn losses(epoch: u32, account: u32) -> Self {
        Self { epoch, lost: 1, subject: account as u64 }
    }
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Tally {
    /// The repeated record's number.
    pub sequence: u64,
    pub count: u64,
    /// The time of the latest hit.
    pub time: u64,
}

const _: () = assert!(size_of::<Header>() == 240);
const _: () = assert!(size_of::<TallyKey>() == 16 && size_of::<Tally>() == 24);
