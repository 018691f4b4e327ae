//! The calls that no crate offers safely, or not on raw bytes.

pub mod landlock;
pub mod process;
pub mod seccomp;
pub mod socket;

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use rustix::io::{Errno, Result};

fn checked(result: i64) -> Result<i64> {
    if result < 0 {
        Err(Errno::from_raw_os_error(nix::errno::Errno::last_raw()))
    } else {
        Ok(result)
    }
}

/// # Safety
///
/// `result` is that of a call which has just returned a new descriptor, or failed.
unsafe fn owned(result: i64) -> Result<OwnedFd> {
    // SAFETY: nothing else has the descriptor.
    checked(result).map(|number| unsafe { OwnedFd::from_raw_fd(number as i32) })
}

/// The kernel's `struct stat`.
pub fn stat(file: impl AsFd) -> Result<[u8; 144]> {
    let mut status = [0; size_of::<libc::stat>()];
    // SAFETY: the buffer has the size of the structure.
    checked(unsafe {
        libc::syscall(libc::SYS_fstat, file.as_fd().as_raw_fd(), status.as_mut_ptr())
    })?;
    Ok(status)
}

/// The kernel's `struct statx`.
pub fn statx(file: impl AsFd, flags: i32, mask: u32) -> Result<[u8; 256]> {
    let mut status = [0; size_of::<libc::statx>()];
    let file = file.as_fd().as_raw_fd();
    let flags = flags | libc::AT_EMPTY_PATH;
    // SAFETY: the buffer has the size of the structure, and the path ends.
    checked(unsafe {
        libc::syscall(libc::SYS_statx, file, c"".as_ptr(), flags, mask, status.as_mut_ptr())
    })?;
    Ok(status)
}

/// The kernel's `struct statfs`.
pub fn statfs(file: impl AsFd) -> Result<[u8; 120]> {
    let mut status = [0; size_of::<libc::statfs>()];
    // SAFETY: the buffer has the size of the structure.
    checked(unsafe {
        libc::syscall(libc::SYS_fstatfs, file.as_fd().as_raw_fd(), status.as_mut_ptr())
    })?;
    Ok(status)
}

/// Sets `MOUNT_ATTR_*` flags on a mount, and with `deep` on all beneath it.
pub fn restrict_mount(mount: impl AsFd, flags: u64, deep: bool) -> Result<()> {
    // What is set, what is cleared, the propagation, and a user namespace.
    let attributes = [flags, 0, 0, 0];
    let how = libc::AT_EMPTY_PATH | if deep { libc::AT_RECURSIVE } else { 0 };
    let mount = mount.as_fd().as_raw_fd();
    let size = size_of_val(&attributes);
    // SAFETY: the kernel reads `size` bytes, and a path that ends.
    checked(unsafe {
        libc::syscall(libc::SYS_mount_setattr, mount, c"".as_ptr(), how, attributes.as_ptr(), size)
    })
    .map(drop)
}
