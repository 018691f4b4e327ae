//! The one call that no crate offers safely.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::errno::Errno;
use nix::libc;

#[repr(C)]
struct Handle {
    length: u32,
    kind: i32,
    bytes: [u8; 128],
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
    let (call, flags) = (libc::SYS_open_by_handle_at, libc::O_PATH | libc::O_CLOEXEC);
    // SAFETY: the handle has the kernel's layout and holds `length` bytes, and the descriptor is new.
    unsafe {
        let opened = libc::syscall(call, mount.as_raw_fd(), &raw const handle, flags);
        Ok(OwnedFd::from_raw_fd(Errno::result(opened)? as i32))
    }
}
