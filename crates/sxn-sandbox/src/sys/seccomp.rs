//! A seccomp filter, and the listener at which its calls wait.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Result;

use super::{checked, owned};

/// The listener's descriptor closes at `execve`. Once a call has been received, only a fatal signal
/// ends its wait, so none is made twice.
pub fn install(program: &[libc::sock_filter]) -> Result<OwnedFd> {
    let program =
        libc::sock_fprog { len: program.len() as u16, filter: program.as_ptr().cast_mut() };
    let flags =
        libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV;
    // SAFETY: the kernel only reads the instructions, and returns a new descriptor.
    unsafe {
        owned(libc::syscall(
            libc::SYS_seccomp,
            libc::SECCOMP_SET_MODE_FILTER,
            flags,
            &raw const program,
        ))
    }
}

pub struct Listener(pub OwnedFd);

impl Listener {
    /// # Safety
    ///
    /// `T` is what `request` takes.
    unsafe fn ask<T>(&self, request: libc::Ioctl, argument: &mut T) -> Result<i64> {
        // SAFETY: the caller's promise.
        checked(
            unsafe { libc::ioctl(self.0.as_raw_fd(), request, std::ptr::from_mut(argument)) }
                .into(),
        )
    }

    /// Has a caller and the agent hand their CPU to each other. Kernels before 6.6 cannot.
    pub fn hand_over(&self) -> Result<()> {
        const SET_FLAGS: libc::Ioctl = 0x4008_2104;
        // SAFETY: the argument is a number.
        checked(unsafe { libc::ioctl(self.0.as_raw_fd(), SET_FLAGS, 1usize) }.into()).map(drop)
    }

    pub fn receive(&self) -> Result<libc::seccomp_notif> {
        let data = libc::seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
        let mut call = libc::seccomp_notif { id: 0, pid: 0, flags: 0, data };
        // SAFETY: this is the request's type.
        unsafe { self.ask(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) }.map(|_| call)
    }

    /// Whether every process under the filter has gone.
    pub fn is_deserted(&self) -> bool {
        let mut waits = [PollFd::new(&self.0, PollFlags::empty())];
        poll(&mut waits, Some(&Timespec::default())).is_ok()
            && waits[0].revents().contains(PollFlags::HUP)
    }

    /// Fails if the caller has died, after which its thread id may be another's.
    pub fn is_waiting(&self, mut id: u64) -> Result<()> {
        // SAFETY: this is the request's type.
        unsafe { self.ask(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut id) }.map(drop)
    }

    pub fn answer(&self, id: u64, val: i64, errno: i32, flags: u32) -> Result<()> {
        let mut answer = libc::seccomp_notif_resp { id, val, error: -errno, flags };
        // SAFETY: this is the request's type.
        unsafe { self.ask(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut answer) }.map(drop)
    }

    /// Gives the caller a copy of `file` as its call's result, at `number` or else the lowest.
    pub fn give(
        &self,
        id: u64,
        file: BorrowedFd,
        closes_at_exec: bool,
        number: Option<i32>,
    ) -> Result<()> {
        let placing = if number.is_some() { libc::SECCOMP_ADDFD_FLAG_SETFD } else { 0 };
        let mut gift = libc::seccomp_notif_addfd {
            id,
            flags: (libc::SECCOMP_ADDFD_FLAG_SEND | placing) as u32,
            srcfd: file.as_raw_fd() as u32,
            newfd: number.unwrap_or(0) as u32,
            newfd_flags: if closes_at_exec { libc::O_CLOEXEC as u32 } else { 0 },
        };
        // SAFETY: this is the request's type.
        unsafe { self.ask(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut gift) }.map(drop)
    }
}
