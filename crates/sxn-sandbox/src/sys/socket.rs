//! Socket calls whose addresses are the kernel's own bytes.

use std::os::fd::{AsRawFd, OwnedFd};

use rustix::io::Result;

use super::{checked, owned};

pub const ADDRESS_BYTES: usize = size_of::<libc::sockaddr_storage>();

pub fn connect(socket: &OwnedFd, to: &[u8]) -> Result<i64> {
    // SAFETY: the kernel reads as many bytes as it is told.
    checked(unsafe { libc::syscall(libc::SYS_connect, socket.as_raw_fd(), to.as_ptr(), to.len()) })
}

pub fn bind(socket: &OwnedFd, at: &[u8]) -> Result<i64> {
    // SAFETY: the kernel reads as many bytes as it is told.
    checked(unsafe { libc::syscall(libc::SYS_bind, socket.as_raw_fd(), at.as_ptr(), at.len()) })
}

/// The connection, and its peer's address.
pub fn accept(socket: &OwnedFd, flags: i32) -> Result<(OwnedFd, Vec<u8>)> {
    let mut from = vec![0; ADDRESS_BYTES];
    let mut length = ADDRESS_BYTES as u32;
    // SAFETY: the kernel writes at most `length` bytes, and returns a new descriptor.
    let connection = unsafe {
        owned(libc::syscall(
            libc::SYS_accept4,
            socket.as_raw_fd(),
            from.as_mut_ptr(),
            &raw mut length,
            flags | libc::SOCK_CLOEXEC,
        ))
    }?;
    from.truncate(length as usize);
    Ok((connection, from))
}

pub fn send(socket: &OwnedFd, to: &[u8], data: &[u8], control: &[u8], flags: i32) -> Result<i64> {
    let mut vector = libc::iovec { iov_base: data.as_ptr().cast_mut().cast(), iov_len: data.len() };
    let message = libc::msghdr {
        msg_name: if to.is_empty() { std::ptr::null_mut() } else { to.as_ptr().cast_mut().cast() },
        msg_namelen: to.len() as u32,
        msg_iov: &raw mut vector,
        msg_iovlen: 1,
        msg_control: control.as_ptr().cast_mut().cast(),
        msg_controllen: control.len(),
        msg_flags: 0,
    };
    // SAFETY: each pointer goes with its own length, and the kernel only reads.
    checked(unsafe { libc::sendmsg(socket.as_raw_fd(), &raw const message, flags) } as i64)
}

/// Without privileges this can be done once, and not be undone.
pub fn bind_to_loopback(socket: &OwnedFd) -> Result<()> {
    const SO_BINDTOIFINDEX: i32 = 62;
    /// In every network namespace.
    const LOOPBACK: i32 = 1;
    let socket = socket.as_raw_fd();
    let mut index = 0_i32;
    let mut size = size_of::<i32>() as u32;
    let place = (&raw mut index).cast();
    // SAFETY: the kernel writes one number, and its size.
    let got = unsafe {
        libc::getsockopt(socket, libc::SOL_SOCKET, SO_BINDTOIFINDEX, place, &raw mut size)
    };
    checked(got.into())?;
    if index == LOOPBACK {
        return Ok(());
    }
    let wanted = std::ptr::from_ref(&LOOPBACK).cast();
    // SAFETY: the kernel reads one number.
    let set = unsafe { libc::setsockopt(socket, libc::SOL_SOCKET, SO_BINDTOIFINDEX, wanted, size) };
    checked(set.into()).map(drop)
}
