//! The few calls that no crate offers safely.

pub mod ioctls;

use std::fs::File;
use std::io;
use std::num::NonZero;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr::NonNull;
use std::sync::atomic::AtomicU64;

use nix::errno::Errno;
use nix::libc;
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use nix::unistd::Pid;
use sxn_common::tx::TransactionTable;

#[repr(C)]
struct Handle {
    length: u32,
    kind: i32,
    bytes: [u8; 128],
}

impl Handle {
    fn of(file: impl AsFd) -> io::Result<Self> {
        let mut handle = Self { length: 128, kind: 0, bytes: [0; 128] };
        let mut mount = 0i32;
        let call = libc::SYS_name_to_handle_at;
        let file = file.as_fd().as_raw_fd();
        let flags = libc::AT_EMPTY_PATH;
        // SAFETY: the kernel writes one number, and no more of the handle than its `length`.
        Errno::result(unsafe {
            libc::syscall(call, file, c"".as_ptr(), &raw mut handle, &raw mut mount, flags)
        })?;
        Ok(handle)
    }
}

/// Has the calling thread run soon after it wakes, in short turns. Kernels before 6.12 ignore this.
pub fn shorten_turns() -> io::Result<()> {
    const TURN_NANOSECONDS: u64 = 100_000;
    let attributes = libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: libc::SCHED_OTHER as u32,
        sched_flags: libc::SCHED_FLAG_RESET_ON_FORK as u64,
        sched_nice: rustix::process::getpriority_process(None)?,
        sched_priority: 0,
        sched_runtime: TURN_NANOSECONDS,
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: the kernel only reads the structure, whose size is in it.
    Errno::result(unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) })?;
    Ok(())
}

/// What overlayfs's `origin` attribute would be for a copy of `file`, as far as [`open_origin`]
/// reads it.
pub fn origin_of(file: impl AsFd) -> io::Result<Vec<u8>> {
    let handle = Handle::of(file)?;
    let mut origin = vec![0, 0xfb, 0, 0, handle.kind as u8];
    origin.extend([0; 16]);
    origin.extend(handle.bytes.iter().take(handle.length as usize));
    Ok(origin)
}

/// Finds the file that overlayfs's `origin` attribute names, on the mount of `mount`.
pub fn open_origin(mount: &File, origin: &[u8]) -> io::Result<OwnedFd> {
    // A version, a magic number, a length, flags, the handle's type and the filesystem's UUID.
    let Some(([0, 0xfb, _, _, kind, ..], bytes @ [_, ..])) = origin.split_first_chunk::<21>()
    else {
        return Err(Errno::EINVAL.into());
    };
    let mut handle = Handle { length: bytes.len() as u32, kind: (*kind).into(), bytes: [0; 128] };
    handle.bytes.get_mut(..bytes.len()).ok_or(Errno::EINVAL)?.copy_from_slice(bytes);
    let call = libc::SYS_open_by_handle_at;
    let flags = libc::O_PATH | libc::O_CLOEXEC;
    // SAFETY: the handle has the kernel's layout and holds `length` bytes, and the descriptor is
    // new.
    unsafe {
        let opened = libc::syscall(call, mount.as_raw_fd(), &raw const handle, flags);
        Ok(OwnedFd::from_raw_fd(Errno::result(opened)? as i32))
    }
}

/// What a file's handle on Btrfs says of it.
pub struct BtrfsHandle {
    pub subvolume: u32,
    pub generation: u32,
}

impl BtrfsHandle {
    pub fn of(file: impl AsFd) -> io::Result<Self> {
        let handle = Handle::of(file)?;
        // The inode's number and the subvolume's have 64 bits each.
        let word = |at: usize| bytemuck::pod_read_unaligned(&handle.bytes[at..at + 4]);
        Ok(Self { subvolume: word(8), generation: word(16) })
    }
}

/// The transaction table, as the kernel's programs and other keepers have it too.
pub struct MappedTable(NonNull<TransactionTable<AtomicU64>>);

impl MappedTable {
    const BYTES: NonZero<usize> = NonZero::new(size_of::<TransactionTable<AtomicU64>>()).unwrap();

    pub fn new(map: impl AsFd) -> io::Result<Self> {
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: the kernel chooses a free address, and refuses more than the map has.
        Ok(Self(unsafe { mmap(None, Self::BYTES, access, MapFlags::MAP_SHARED, map, 0) }?.cast()))
    }
}

impl std::ops::Deref for MappedTable {
    type Target = TransactionTable<AtomicU64>;

    fn deref(&self) -> &Self::Target {
        // SAFETY: it stays mapped, and is nothing but atomic words.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for MappedTable {
    fn drop(&mut self) {
        // SAFETY: no reference outlives this.
        _ = unsafe { munmap(self.0.cast(), Self::BYTES.get()) };
    }
}

/// Has the new process take `step` before it starts its program.
pub fn before_exec(
    command: &mut Command,
    step: impl FnMut() -> io::Result<()> + Send + Sync + 'static,
) {
    // SAFETY: a keeper's other threads are stuck in a filesystem, if it has any, and hold no lock
    // of its own. So its child may do anything.
    unsafe { command.pre_exec(step) };
}

/// Lets a traced thread go on with a signal, or with zero. nix knows no real-time signals.
pub fn resume(thread: Pid, signal: i32, detaches: bool) {
    let request = if detaches { libc::PTRACE_DETACH } else { libc::PTRACE_CONT };
    // SAFETY: neither request touches memory.
    unsafe { libc::ptrace(request, thread.as_raw(), 0usize, signal as usize) };
}

/// Another process's limit on a resource, or with `new` this one's.
pub fn limit(pid: Pid, resource: u32, new: Option<&libc::rlimit>) -> io::Result<libc::rlimit> {
    let mut old = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: each pointer is null or a whole limit.
    Errno::result(unsafe {
        libc::prlimit(
            pid.as_raw(),
            resource,
            new.map_or(std::ptr::null(), std::ptr::from_ref),
            &raw mut old,
        )
    })?;
    Ok(old)
}

/// Sends any signal, a real-time one too, to the process of a pidfd.
pub fn send_signal(process: &OwnedFd, signal: i32) {
    // SAFETY: takes only numbers.
    unsafe {
        libc::syscall(libc::SYS_pidfd_send_signal, process.as_raw_fd(), signal, 0usize, 0u32)
    };
}

/// Takes a new, empty session keyring.
pub fn leave_keyring() -> io::Result<()> {
    // SAFETY: the name may be null.
    match Errno::result(unsafe {
        libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, 0usize)
    }) {
        Ok(_) | Err(Errno::ENOSYS) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
