//! Changes the outcome of a call that a member keeps restarting. A hook can only make one fail.

use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::libc::{self, user_regs_struct};
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;
use rustix::process::{self, WaitOptions};

use crate::sys;

const TIMEOUT: Duration = Duration::from_secs(5);
/// `-ERESTARTNOINTR`.
const RESTARTING: i64 = -513;

/// Has the thread's process exit with `code`.
pub fn exit(thread: u32, code: u8, done: impl FnOnce(bool)) {
    let call_exit = |at| {
        Some(user_regs_struct { orig_rax: libc::SYS_exit_group as u64, rdi: code.into(), ..at })
    };
    steer(thread, call_exit, done);
}

/// Has the thread's process start its program afresh.
pub fn execute_again(thread: u32, done: impl FnOnce(bool)) {
    let Ok(start) = sxn_proc::Start::of(thread) else { return done(false) };
    let call_execve = |at| {
        Some(user_regs_struct {
            orig_rax: libc::SYS_execve as u64,
            rdi: start.path,
            rsi: start.arguments,
            rdx: start.environment,
            ..at
        })
    };
    steer(thread, call_execve, done);
}

/// `change` gives the registers with which the thread goes on, if it is in the right call. `done`
/// learns whether that worked, and runs before the thread does.
pub fn steer(
    thread: u32,
    change: impl Fn(user_regs_struct) -> Option<user_regs_struct>,
    done: impl FnOnce(bool),
) {
    let thread = Pid::from_raw(thread as i32);
    let start = Instant::now();
    if ptrace::seize(thread, Options::empty()).is_err() {
        return done(false);
    }
    let options = WaitOptions::NOHANG | WaitOptions::from_bits_retain(libc::__WALL as u32);
    loop {
        _ = ptrace::interrupt(thread);
        let status = loop {
            match process::waitpid(process::Pid::from_raw(thread.as_raw()), options) {
                Ok(None) if start.elapsed() < 2 * TIMEOUT => sleep(Duration::from_micros(200)),
                found => break found.ok().flatten().map(|(_, status)| status),
            }
        };
        let Some((signal, status)) =
            status.and_then(|status| Some((status.stopping_signal()?, status)))
        else {
            return done(false);
        };
        // A stop with an event's number is for no signal.
        let signal = if status.as_raw() >> 16 == 0 { signal } else { 0 };
        let waiting = ptrace::getregs(thread).ok().filter(|at| at.rax as i64 == RESTARTING);
        let changed = waiting.and_then(&change);
        if changed.is_some() || start.elapsed() >= TIMEOUT {
            done(changed.is_some_and(|changed| ptrace::setregs(thread, changed).is_ok()));
            return sys::resume(thread, signal, true);
        }
        sys::resume(thread, signal, false);
        sleep(Duration::from_millis(1));
    }
}
