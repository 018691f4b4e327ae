//! The parts of ptrace and wait that no crate offers whole.

use std::io;
use std::mem::MaybeUninit;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr::{from_mut, from_ref};

use nix::errno::Errno;
use nix::libc::{self, c_uint, siginfo_t};
use nix::sys::ptrace as safe;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use nix::sys::signalfd::SignalFd;
use nix::unistd::Pid;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub type Registers = libc::user_regs_struct;

const NT_X86_XSTATE: usize = 0x202;
const XSTATE_BYTES: usize = 16 << 10;

/// A request whose arguments are plain numbers.
#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
pub enum Order {
    Seize = libc::PTRACE_SEIZE,
    SetOptions = libc::PTRACE_SETOPTIONS,
    Interrupt = libc::PTRACE_INTERRUPT,
    Listen = libc::PTRACE_LISTEN,
    Detach = libc::PTRACE_DETACH,
    /// Runs to the start or the end of a call.
    Step = libc::PTRACE_SYSCALL,
    /// Runs to the start of a call, which is then not made.
    Emulate = libc::PTRACE_SYSEMU,
}

/// # Safety
///
/// Whatever `request` takes for a pointer must be valid for what it reads or writes there.
unsafe fn ptrace(request: c_uint, tid: i32, address: usize, data: usize) -> nix::Result<()> {
    // SAFETY: the caller's promise.
    Errno::result(unsafe { libc::ptrace(request, tid, address, data) }).map(drop)
}

/// # Safety
///
/// `request` must write at most a `T`, for which zeros and any other bytes are valid.
unsafe fn fetch<T>(request: c_uint, tid: i32, address: usize) -> nix::Result<T> {
    let mut value = MaybeUninit::<T>::zeroed();
    // SAFETY: the caller's promise.
    unsafe {
        ptrace(request, tid, address, value.as_mut_ptr() as usize).map(|()| value.assume_init())
    }
}

pub fn order(order: Order, tid: i32, data: i32) -> nix::Result<()> {
    // SAFETY: none of these takes a pointer.
    unsafe { ptrace(order as c_uint, tid, 0, data as usize) }
}

pub fn registers(tid: i32) -> nix::Result<Registers> {
    safe::getregs(Pid::from_raw(tid))
}

pub fn no_registers() -> Registers {
    // SAFETY: they are integers.
    unsafe { std::mem::zeroed() }
}

pub fn set_registers(tid: i32, registers: &Registers) -> nix::Result<()> {
    safe::setregs(Pid::from_raw(tid), *registers)
}

/// At a call: whether it is its start, and whether it is an x86-64 one.
pub fn call_stop(tid: i32) -> nix::Result<(bool, bool)> {
    const X86_64: u32 = 0xc000_003e;
    // SAFETY: the kernel writes no more than the size that it is given.
    let [kind, architecture]: [u32; 2] = unsafe { fetch(libc::PTRACE_GET_SYSCALL_INFO, tid, 8) }?;
    Ok((kind as u8 == libc::PTRACE_SYSCALL_INFO_ENTRY, architecture == X86_64))
}

pub fn new_child(tid: i32) -> nix::Result<i32> {
    safe::getevent(Pid::from_raw(tid)).map(|pid| pid as i32)
}

/// The address of the words in which the kernel tells a thread its CPU, or zero.
pub fn cpu_words(tid: i32) -> nix::Result<u64> {
    // SAFETY: the kernel writes no more than the size that it is given.
    unsafe { fetch(libc::PTRACE_GET_RSEQ_CONFIGURATION, tid, 8) }
}

pub fn signal_details(tid: i32) -> nix::Result<siginfo_t> {
    safe::getsiginfo(Pid::from_raw(tid))
}

pub fn sender(details: &siginfo_t) -> i32 {
    // SAFETY: every member of the union is made of integers.
    unsafe { details.si_pid() }
}

pub fn set_signal_details(tid: i32, details: &siginfo_t) -> nix::Result<()> {
    safe::setsiginfo(Pid::from_raw(tid), details)
}

pub fn signal_mask(tid: i32) -> nix::Result<u64> {
    // SAFETY: the kernel writes the size that it is given.
    unsafe { fetch(libc::PTRACE_GETSIGMASK, tid, 8) }
}

pub fn set_signal_mask(tid: i32, mask: u64) -> nix::Result<()> {
    // SAFETY: the kernel reads the size that it is given.
    unsafe { ptrace(libc::PTRACE_SETSIGMASK, tid, 8, from_ref(&mask) as usize) }
}

fn transfer_vectors(request: c_uint, tid: i32, bytes: &mut Vec<u8>) -> nix::Result<()> {
    let mut place = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    // SAFETY: both requests stay within the vector.
    let mut transfer = |set| unsafe { ptrace(request, tid, set, from_mut(&mut place) as usize) };
    match transfer(NT_X86_XSTATE) {
        // A CPU without XSAVE, such as QEMU's default one.
        Err(Errno::ENODEV) => transfer(libc::NT_PRFPREG as usize),
        result => result,
    }?;
    bytes.truncate(place.iov_len);
    Ok(())
}

/// The floating-point and vector registers.
pub fn vectors(tid: i32) -> nix::Result<Vec<u8>> {
    let mut bytes = vec![0; XSTATE_BYTES];
    transfer_vectors(libc::PTRACE_GETREGSET, tid, &mut bytes).map(|()| bytes)
}

pub fn set_vectors(tid: i32, mut bytes: Vec<u8>) -> nix::Result<()> {
    transfer_vectors(libc::PTRACE_SETREGSET, tid, &mut bytes)
}

/// nix knows no real-time signals.
pub fn send_signal(pid: i32, signal: i32) -> nix::Result<()> {
    // SAFETY: takes only numbers.
    Errno::result(unsafe { libc::kill(pid, signal) }).map(drop)
}

fn wait(flags: i32) -> Option<(i32, i32)> {
    let mut status = 0;
    // SAFETY: the status is a valid place.
    let tid =
        unsafe { libc::waitpid(-1, &raw mut status, flags | libc::__WALL | libc::__WNOTHREAD) };
    (tid > 0).then_some((tid, status))
}

/// A tracee of this thread's that has stopped or ended, and its status.
pub fn ready_stop() -> Option<(i32, i32)> {
    wait(libc::WNOHANG)
}

/// The same after a wait. `None` if a signal comes first, or there is no tracee.
pub fn await_stop() -> Option<(i32, i32)> {
    wait(0)
}

pub fn readable(signals: SignalFd) -> io::Result<AsyncFd<SignalFd>> {
    // SAFETY: it owns its descriptor, which stays open and the same for as long as the result.
    Ok(unsafe { AsyncFd::register_with_interest(signals, Interest::READABLE) }?)
}

/// From now on `signal` ends a call that waits, and does nothing else.
pub fn interrupt_on(signal: Signal) -> nix::Result<()> {
    extern "C" fn do_nothing(_: i32) {}
    let action = SigAction::new(SigHandler::Handler(do_nothing), SaFlags::empty(), SigSet::empty());
    // SAFETY: the handler touches nothing.
    unsafe { sigaction(signal, &action) }.map(drop)
}

/// Has the command run as `id` alone, with no network and no way back to any privilege.
pub fn isolate(command: &mut Command, id: u32) {
    let drop_all = move || -> io::Result<()> {
        SigSet::empty().thread_set_mask()?;
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWNET)?;
        nix::sys::prctl::set_no_new_privs()?;
        nix::unistd::setgroups(&[])?;
        nix::unistd::setgid(id.into())?;
        Ok(nix::unistd::setuid(id.into())?)
    };
    // SAFETY: it makes only system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(drop_all) };
}
