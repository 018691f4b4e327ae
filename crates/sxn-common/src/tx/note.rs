//! What the kernel tells a keeper. A header is followed by a path and a program's path.

use bytemuck::{Pod, Zeroable};

crate::words! {
    Kind {
        /// A process has changed `path`, and so doomed the transaction. `inode` is the key, and
        /// `value` its aspects.
        Changed = 1 "changed",
        /// `path` led to something else when it was looked up again.
        Replaced = 2 "replaced",
        /// `path` was looked up while it may have been changing. The facts are of what was found.
        Unsure = 3 "unsure",
        /// `path` is about to be read, and others can write it unseen. `value`: whether it is
        /// mapped.
        Watch = 4 "watch",
        /// `value`: whether the lock is exclusive.
        Lock = 5 "lock",
        /// `value` is the signal, and `inode` the process that is to get it. The sender waits.
        Signal = 6 "signal",
        /// The same for a call that signals many, whose sender does not wait.
        GroupSignal = 7 "group signal",
        /// The keeper took too long over `Watch`.
        Unwatched = 8 "unwatched",
        /// `path` is about to be looked up while it may be changing. It is missing, unless `Unsure`
        /// follows.
        Presumed = 9 "presumed",
        /// A process is making or removing the name `path`, which is no conflict if it comes and
        /// goes. The key and the aspects are the name's, or those of a directory that was listed.
        Came = 10 "came",
        Went = 11 "went",
        /// A directory in which that has happened is listed again. `inode` is its key.
        Listed = 12 "listed",
        /// The extended attributes of `path` are being read. The keeper answers, but a member
        /// waits only if many answers are due.
        Xattrs = 13 "xattrs",
        /// A member looks at init's root, as `systemctl` does to find a chroot. It waits.
        InitsRoot = 14 "init's root",
        /// A member is locking `path`, which may be a package manager's. It waits.
        PackageLock = 15 "package lock",
        /// As [`Self::Came`], for a name that another file has.
        Overwritten = 21 "overwritten",
        /// A member is about to remove `path`, which is passed through. It waits.
        Removal = 22 "removal",
        Network = 16 "used the network",
        Mount = 17 "changed a mount",
        Device = 18 "opened a device for writing",
        Setting = 19 "opened a kernel setting for writing",
        Descriptor = 20 "changed a file through a descriptor from outside",
    }
}

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Note {
    pub id: u64,
    pub inode: u64,
    pub kind: u32,
    pub value: u32,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// The filesystem from whose root `path` goes. Zero if it is a path as the process has it.
    pub device: u32,
    /// The process, its thread, and its effective user.
    pub pid: u32,
    pub tid: u32,
    pub euid: u32,
    /// The start of `path` is missing.
    pub is_cut: u32,
    pub path_bytes: u32,
    pub program_bytes: u32,
}

const _: () = assert!(size_of::<Note>() == 64);
