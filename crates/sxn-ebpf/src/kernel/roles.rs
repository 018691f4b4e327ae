//! How one protection's programs know another's processes and mounts.

use sxn_common::layout::Field;
use sxn_common::tx::{KEEPER_GROUP, SOURCE};

use super::fs::Mount;
use super::memory::{has_prefix, offset, read};
use super::program::repeat;
use super::task::{Credentials, Task};

/// More seccomp filters than the kernel lets a task have.
const FILTERS: u32 = 1 << 13;
/// How many of a task's ancestors are looked at.
const ANCESTORS: usize = 32;

impl Task {
    /// For a PID namespace's init. What is in the namespace cannot choose that one's parent.
    #[inline(always)]
    pub fn is_reaper(self) -> bool {
        has_prefix(self.parent().memory().program().dentry().name_address(), b"sxnctl\0")
    }

    /// Whether seccomp hands some of its calls to another process, as in a sandbox.
    #[inline(always)]
    pub fn has_agent(self) -> bool {
        has_listener(self.filter()) != 0
    }

    #[inline(always)]
    pub fn descends_from(self, pid: u32) -> bool {
        has_ancestor(self.0, pid) != 0
    }
}

global! {
    fn has_listener(; filter: u64) -> u32 {
        let mut filter = filter;
        repeat(FILTERS, |_| {
            let goes_on = filter != 0 && read::<u64, false>(filter, Field::FilterListener) == 0;
            if goes_on {
                filter = read::<_, false>(filter, Field::FilterPrevious);
            }
            goes_on
        });
        u32::from(filter != 0)
    }
}

global! {
    fn has_ancestor(; task: u64, pid: u32) -> u32 {
        let mut task = Task::<false>(task);
        (0..ANCESTORS)
            .any(|_| {
                task = task.parent();
                task.pid() == pid
            })
            .into()
    }
}

impl<const TYPED: bool> Task<TYPED> {
    /// As while overlayfs works in its layers, with its mounter's credentials.
    #[inline(always)]
    pub fn acts_for_another(self) -> bool {
        self.acting().untyped() != self.own().untyped()
    }
}

impl<const TYPED: bool> Credentials<TYPED> {
    #[inline(always)]
    pub fn is_keepers(self) -> bool {
        self.gid() == KEEPER_GROUP && self.fs_uid() == 0
    }

    /// Whether a group is all that it has over the user who has started it.
    #[inline(always)]
    pub fn is_setgid(self) -> bool {
        self.gid() != self.saved_gid() && self.uid() == self.saved_uid()
    }

    /// The user from whom it has nothing to fear, besides root. A setuid program that drops its
    /// rights for a check keeps them in the saved id, and a setgid program has no such user.
    #[inline(always)]
    pub fn principal(self) -> u32 {
        if self.is_setgid() { 0 } else { self.saved_uid() }
    }

    /// Who answers for a change to a directory. What a commit does is its user's doing.
    #[inline(always)]
    pub fn author(self) -> u32 {
        if self.is_keepers() { self.saved_gid() } else { self.fs_uid() }
    }
}

impl Mount {
    /// Whether it is a transaction's overlay.
    #[inline(always)]
    pub fn is_view(self) -> bool {
        let source = read::<_, false>(self.0 - offset(Field::MountPublic), Field::MountSource);
        has_prefix(source, SOURCE.as_bytes())
    }
}

impl Task<true> {
    /// Whether it is in one of the calls with which an agent gets at memory and descriptors.
    #[inline(always)]
    pub fn is_reaching(self) -> bool {
        // process_vm_readv, process_vm_writev and pidfd_getfd.
        matches!(self.registers().call(), 310 | 311 | 438) && !self.in_32_bit_call()
    }
}
