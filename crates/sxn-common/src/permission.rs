//! Unix permissions, for a user who is not the caller.

use bytemuck::{Pod, Zeroable};

pub const EXECUTE: u32 = 1;
pub const WRITE: u32 = 2;
pub const READ: u32 = 4;
/// What only an object's owner may do. No mode bit or ACL entry grants it.
pub const OWN: u32 = 8;

pub const STICKY: u32 = 0o1000;

/// Whether the mode bits give `need` to someone other than the owner.
#[inline(always)]
pub const fn mode_permits(mode: u32, in_group: bool, need: u32) -> bool {
    let granted = if in_group { mode >> 3 } else { mode } & 7;
    need & !granted == 0
}

/// Whether a user besides root and `uid` may be able to write a directory. An ACL's grants show in
/// the group bits.
#[inline(always)]
pub const fn is_shared(owner: u32, mode: u32, uid: u32) -> bool {
    mode & 0o022 != 0 || (owner != 0 && owner != uid)
}

/// The tags of POSIX ACL entries.
pub mod tag {
    pub const USER: u32 = 0x02;
    pub const OWNING_GROUP: u32 = 0x04;
    pub const GROUP: u32 = 0x08;
    pub const OTHER: u32 = 0x20;
}

/// Reads an ACL an entry at a time, in the kernel's order, for someone other than the owner.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct AclCheck {
    need: u32,
    /// The ACL's mask, which the mode's group bits mirror.
    mask: u32,
    in_a_group: u32,
}

impl AclCheck {
    #[inline(always)]
    pub const fn new(mode: u32, need: u32) -> Self {
        Self { need, mask: mode >> 3 & 7, in_a_group: 0 }
    }

    /// `names_user` says that the entry names the user or a group of theirs. Gives the result once
    /// known.
    #[inline(always)]
    pub fn step(&mut self, entry_tag: u32, granted: u32, names_user: bool) -> Option<bool> {
        let enough = self.need & !granted == 0;
        let unmasked = self.need & !self.mask == 0;
        if entry_tag == tag::OTHER {
            return Some(self.in_a_group == 0 && enough);
        }
        if !names_user {
            return None;
        }
        if enough || entry_tag == tag::USER {
            return Some(enough && unmasked);
        }
        self.in_a_group = 1;
        None
    }
}
