//! Mounts, and where in them a file lies.

use sxn_common::layout::Field;

use super::{Dentry, File, Filesystem};
use crate::kernel::memory::{offset, read};

/// In place of a namespace, for a mount that the kernel keeps for itself.
pub const INTERNAL_MOUNT: u64 = -22i64 as u64;

structure! {
    /// A `vfsmount`.
    Mount {
        root: MountRoot => Dentry,
        filesystem: MountFilesystem => Filesystem,
    }
}

impl Mount {
    #[inline(always)]
    pub fn id(self) -> u32 {
        read::<_, false>(self.0 - offset(Field::MountPublic), Field::MountId)
    }

    #[inline(always)]
    pub fn namespace(self) -> u64 {
        read::<_, false>(self.0 - offset(Field::MountPublic), Field::MountNamespace)
    }

    /// Whether it is in a mount namespace that only root can have arranged.
    #[inline(always)]
    pub fn is_roots(self) -> bool {
        let namespace = self.namespace();
        let owner = read::<u64, false>(namespace, Field::NamespaceOfMountsOwner);
        namespace != INTERNAL_MOUNT
            && owner != 0
            && read::<u32, false>(owner, Field::NamespaceLevel) == 0
    }
}

structure! {
    Path {
        mount: PathMount => Mount,
        dentry: PathDentry => Dentry,
    }
}

/// A dentry as seen through a mount, which may be unknown.
#[derive(Clone, Copy, PartialEq)]
#[repr(C)]
pub struct Place {
    pub dentry: Dentry,
    pub mount: Mount,
}

pub enum Above {
    Parent(Dentry),
    /// The place is the root of a mount, which covers this.
    MountPoint(Place),
    Nothing,
}

impl Place {
    pub const NOWHERE: Self = Self { dentry: Dentry(0), mount: Mount(0) };

    #[inline(always)]
    pub fn new(dentry: Dentry<true>, mount: Mount<true>) -> Self {
        Self { dentry: dentry.untyped(), mount: mount.untyped() }
    }

    /// For hooks that get no mount.
    #[inline(always)]
    pub fn bare(dentry: Dentry<true>) -> Self {
        Self { dentry: dentry.untyped(), mount: Mount(0) }
    }

    #[inline(always)]
    pub fn above(self) -> Above {
        if !self.mount.is_null() && self.dentry == self.mount.root() {
            let private = self.mount.0 - offset(Field::MountPublic);
            let parent = read::<u64, false>(private, Field::MountParent);
            if parent == private {
                return Above::Nothing;
            }
            let dentry = Dentry(read::<u64, false>(private, Field::MountPoint));
            let mount = Mount(parent + offset(Field::MountPublic));
            return Above::MountPoint(Self { dentry, mount });
        }
        let parent = self.dentry.parent();
        if parent == self.dentry { Above::Nothing } else { Above::Parent(parent) }
    }
}

impl Path<true> {
    #[inline(always)]
    pub fn place(self) -> Place {
        let path = self.distrusted();
        Place::new(path.dentry(), path.mount())
    }
}

impl<const TYPED: bool> File<TYPED> {
    #[inline(always)]
    pub fn place(self) -> Place {
        Place { dentry: self.dentry().untyped(), mount: self.mount().untyped() }
    }
}
