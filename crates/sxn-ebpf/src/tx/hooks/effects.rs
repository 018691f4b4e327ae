//! Who is a member, and what a member does that no abort takes back.

use sxn_common::tx::note::Kind;

use crate::kernel::fs::{
    BLOCK_DEVICE, CHARACTER_DEVICE, Dentry, FILE_TYPE, File, INTERNAL_MOUNT, Path, Place, REGULAR,
};
use crate::kernel::magic;
use crate::kernel::memory::probe;
use crate::kernel::net::{Socket, family};
use crate::kernel::program::{Arguments, repeat};
use crate::kernel::task::Task;
use crate::tx::notes::Subject;
use crate::tx::{EACCES, PASS, members};

failing! { lsm_path_chroot(arguments) { members::enter(Path::<true>(arguments.get::<0>()).mount().untyped()) } }
failing! { lsm_task_alloc(arguments) { members::inherit(Task(arguments.get::<0>())) } }

failing! {
    lsm_task_kill(arguments) {
        members::signal(Task(arguments.get::<0>()), arguments.get::<2>() as u32)
    }
}

global! {
    fn is_sysctl(; dentry: u64) -> u32 {
        let mut top = Dentry::<false>(dentry);
        repeat(16, |_| {
            let parent = top.parent();
            let goes_on = parent.parent() != parent;
            top = if goes_on { parent } else { top };
            goes_on
        });
        u32::from(probe::<u32>(top.name_address()) == u32::from_le_bytes(*b"sys\0"))
    }
}

#[inline(always)]
pub fn opens(file: File<true>) -> u32 {
    if !file.is_for_writing() || members::current().is_none() {
        return PASS;
    }
    let inode = file.inode();
    let place = file.place();
    let kind = match inode.mode() & FILE_TYPE {
        BLOCK_DEVICE => Kind::Device,
        CHARACTER_DEVICE if !inode.is_harmless_device() => Kind::Device,
        REGULAR if magic::holds_settings(inode.filesystem().magic()) => Kind::Setting,
        REGULAR if inode.is_procfs() && is_sysctl(place.dentry.0) != 0 => Kind::Setting,
        _ => return PASS,
    };
    members::effect(kind, Some(place))
}

global! {
    /// What is passed through is mounted in the view, and standard output and error are meant to be
    /// outside.
    fn use_descriptor(; file: u64) -> u32 {
        let file = File::<false>(file);
        let place = file.place();
        let inode = file.inode();
        let namespace = place.mount.namespace();
        let own = Task::current_untyped().root().mount().namespace();
        if namespace == own
            || members::is_views(namespace)
            || namespace == INTERNAL_MOUNT
            || inode.links() == 0
            || members::is_own_stream(inode)
        {
            return PASS;
        }
        members::effect(Kind::Descriptor, Some(place))
    }
}

/// A member's write to a real file.
#[inline(always)]
pub fn writes(file: File<true>) -> u32 {
    use_descriptor(file.untyped().0)
}

/// Its change to a real name or attribute, whose hook has no mount. A call that goes through a
/// descriptor has that first, except for `symlinkat`.
#[inline(always)]
pub fn changes() -> u32 {
    const SYMLINKAT: u64 = 266;
    let task = Task::current();
    let first = task.first_argument();
    let second = task.registers().si();
    let descriptor = if task.registers().call() == SYMLINKAT { second } else { first };
    u32::try_from(descriptor).map_or(PASS, |descriptor| use_descriptor(task.file(descriptor).0))
}

/// `systemctl` takes a view for a chroot, and would claim success without doing anything.
#[inline(always)]
pub fn follows_in_proc(link: Dentry<true>) -> u32 {
    let link = link.untyped();
    if members::current().is_none() || !link.name().is(b"root") || !link.parent().name().is(b"1") {
        return PASS;
    }
    members::consult(&mut Subject::new(Kind::InitsRoot, 0, 0), EACCES)
}

/// The mounts of a namespace that a member has made, as a sandbox does, would end with it anyway.
#[inline(always)]
fn mounts(place: Option<Place>) -> u32 {
    if !members::is_views(Task::current_untyped().root().mount().namespace()) {
        return PASS;
    }
    members::effect(Kind::Mount, place)
}

#[inline(always)]
fn network(arguments: Arguments) -> u32 {
    let is_local = || {
        let sock = Socket::<true>(arguments.get::<0>()).inner();
        sock.is_null() || matches!(sock.family(), family::UNIX | family::NETLINK | family::CRYPTO)
    };
    if members::current().is_none() || is_local() {
        PASS
    } else {
        members::effect(Kind::Network, None)
    }
}

failing! { lsm_socket_connect(arguments) { network(arguments) } }
failing! { lsm_socket_accept(arguments) { network(arguments) } }
failing! { lsm_socket_sendmsg(arguments) { network(arguments) } }

failing! {
    lsm_sb_mount(arguments) {
        // Unbindable, private, slave and shared, which `unshare` sets.
        const PROPAGATION: u64 = 0xf << 17;
        match arguments.get::<3>() & PROPAGATION {
            0 => mounts(Some(Path::<true>(arguments.get::<1>()).place())),
            _ => PASS,
        }
    }
}

failing! {
    lsm_move_mount(arguments) {
        mounts(Some(Path::<true>(arguments.get::<1>()).place()))
    }
}

failing! { lsm_sb_umount(_arguments) { mounts(None) } }
