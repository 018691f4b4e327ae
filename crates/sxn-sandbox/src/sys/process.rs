//! Processes and signals.

use std::os::fd::{AsFd, AsRawFd};
use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use rustix::io::Result;

use super::checked;

/// Ends a blocked call of one of the agent's threads.
pub const INTERRUPT: Signal = Signal::SIGURG;

/// Runs `child` in a copy of this process, made with `flags` of `clone` that share no memory. Any
/// other thread must be waiting, and holding no lock.
pub fn fork(flags: i32, child: impl FnOnce() -> i32) -> Result<i32> {
    // SAFETY: with no stack and no shared memory this is fork(2). No other thread holds a lock.
    let pid = checked(unsafe {
        match flags {
            0 => libc::fork().into(),
            _ => libc::syscall(
                libc::SYS_clone,
                flags | libc::SIGCHLD,
                0usize,
                0usize,
                0usize,
                0usize,
            ),
        }
    })?;
    if pid == 0 {
        let code = catch_unwind(AssertUnwindSafe(child)).unwrap_or(125);
        // SAFETY: it ends the process without running the parent's destructors.
        unsafe { libc::_exit(code) }
    }
    Ok(pid as i32)
}

/// For a child of [`fork`]: closes what it has inherited, except for the first three and `kept`.
pub fn close_all_but(mut kept: Vec<i32>) -> Result<()> {
    kept.sort_unstable();
    let mut first = 3;
    for next in kept.into_iter().chain([i32::MAX]) {
        if first < next {
            // SAFETY: such a child ends without returning to the frames that own these descriptors.
            checked(unsafe { libc::syscall(libc::SYS_close_range, first, next - 1, 0) })?;
        }
        first = first.max(next.saturating_add(1));
    }
    Ok(())
}

/// Whether this thread passes the kernel's check for tracing that one.
pub fn may_trace(thread: i32) -> bool {
    let mut head = 0_usize;
    let mut size = 0_usize;
    // SAFETY: the kernel writes one word to each.
    unsafe { libc::syscall(libc::SYS_get_robust_list, thread, &raw mut head, &raw mut size) == 0 }
}

/// Gives a process's soft and hard limits on file locks, and sets them if there are `new` ones.
pub fn lock_limit(thread: i32, new: Option<[u64; 2]>) -> Result<[u64; 2]> {
    let mut old = [0; 2];
    let new = new.as_ref().map_or(std::ptr::null(), |new| new.as_ptr());
    // SAFETY: each is null, or has the two words of a `struct rlimit`.
    checked(unsafe {
        libc::syscall(libc::SYS_prlimit64, thread, libc::RLIMIT_LOCKS, new, old.as_mut_ptr())
    })?;
    Ok(old)
}

/// `kill`, for any signal.
pub fn signal(target: i32, signal: i32) -> Result<()> {
    // SAFETY: the call takes no memory.
    checked(unsafe { libc::kill(target, signal) }.into()).map(drop)
}

/// Makes [`INTERRUPT`] end calls, and undoes an inherited SIG_IGN for children, who could not be
/// waited for.
pub fn prepare_signals() -> nix::Result<()> {
    extern "C" fn nothing(_: i32) {}
    let action = |handler| SigAction::new(handler, SaFlags::empty(), SigSet::empty());
    // SAFETY: the handler does nothing, and the old ones are not used.
    unsafe {
        sigaction(INTERRUPT, &action(SigHandler::Handler(nothing)))?;
        sigaction(Signal::SIGCHLD, &action(SigHandler::SigDfl))?;
    }
    SigSet::from(INTERRUPT).thread_unblock()
}

/// Unlike nix's, it takes real-time signals and zero.
pub fn signal_thread(process: i32, thread: i32, signal: i32) -> Result<()> {
    // SAFETY: the call takes no memory.
    checked(unsafe { libc::syscall(libc::SYS_tgkill, process, thread, signal) }).map(drop)
}

pub fn signal_pidfd(process: impl AsFd, signal: i32, details: Option<&[u8; 128]>) -> Result<()> {
    let details = details.map_or(std::ptr::null(), |details| details.as_ptr());
    // SAFETY: the kernel reads nothing, or a `siginfo_t` of 128 bytes.
    checked(unsafe {
        libc::syscall(libc::SYS_pidfd_send_signal, process.as_fd().as_raw_fd(), signal, details, 0)
    })
    .map(drop)
}

/// The pid and the raw status of a child that has changed.
pub fn wait(pid: i32, options: i32) -> Result<Option<(i32, i32)>> {
    let mut status = 0;
    // SAFETY: the kernel writes one number.
    let pid =
        checked(unsafe { libc::waitpid(pid, &raw mut status, options | libc::__WALL) }.into())?;
    Ok((pid != 0).then_some((pid as i32, status)))
}
