//! Who may taint whom. No ordinary user may reach a system file, a service or another user that
//! way.

use crate::NO_USER;

#[derive(Clone, Copy, Debug)]
pub struct Process {
    pub uid: u32,
    pub euid: u32,
    pub loginuid: u32,
}

impl Process {
    /// Who is behind it, if its taint is `by` someone. That lasts through `sudo` and setuid
    /// programs.
    #[inline(always)]
    pub const fn actor(self, by: u32) -> u32 {
        if by != 0 { by } else { self.uid }
    }

    /// Whether what is `by` someone may taint it. Root in a login session answers for what it
    /// reads.
    #[inline(always)]
    pub const fn may_take(self, by: u32) -> bool {
        by == 0 || by == self.uid || by == self.euid || self.euid == 0 && self.loginuid != NO_USER
    }
}

#[inline(always)]
pub const fn may_label(actor: u32, owner: u32) -> bool {
    actor == 0 || actor == owner
}

/// Whether a pattern labels a file. Whoever can write in a directory may have linked a stranger's
/// file there, which then has another name too.
#[inline(always)]
pub const fn may_match(
    file_owner: u32,
    links: u32,
    directory_owner: u32,
    directory_mode: u32,
) -> bool {
    let is_owners_doing = match directory_owner {
        0 => directory_mode & 0o022 == 0,
        _ => file_owner == directory_owner,
    };
    is_owners_doing || links <= 1
}

/// The policies that taint a reader. It is `spared` only for a policy's own secrets, and for those
/// a policy's own label outweighs a derived one, as after an editor has saved a key.
#[inline(always)]
pub const fn tainting(own: u64, derived: u64, spared: u64) -> u64 {
    own & !spared | derived & !own
}
