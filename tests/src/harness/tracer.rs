//! Stops a process just before one of the calls with which it changes files.

use std::fs::File;
use std::os::unix::fs::FileExt;

use nix::libc::*;
use nix::sys::ptrace::{self, Options};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;

#[rustfmt::skip]
const CHANGES: [i64; 18] = [
    SYS_rename, SYS_renameat, SYS_renameat2, SYS_linkat, SYS_unlinkat, SYS_fallocate, SYS_ftruncate,
    SYS_copy_file_range, SYS_chown, SYS_chmod, SYS_fchmodat, SYS_setxattr, SYS_removexattr,
    SYS_utimensat, SYS_syncfs, SYS_fsync, SYS_mkdirat, SYS_write,
];

pub struct Tracer(Pid);

impl Tracer {
    pub fn attach(pid: Pid) -> Self {
        ptrace::seize(pid, Options::PTRACE_O_TRACESYSGOOD).unwrap();
        ptrace::interrupt(pid).unwrap();
        waitpid(pid, None).unwrap();
        Self(pid)
    }

    /// Stops it before its first change at which `is_there` holds. It must not exit before that.
    pub fn run_until(&self, is_there: impl Fn() -> bool) {
        while !is_there() {
            self.allow(0);
        }
    }

    /// Lets it make `count` changes. Gives their calls' numbers, which are fewer if it has exited.
    pub fn allow(&self, count: usize) -> Vec<i64> {
        let mut made = Vec::new();
        loop {
            ptrace::syscall(self.0, None).unwrap();
            match waitpid(self.0, None).unwrap() {
                WaitStatus::Exited(..) => return made,
                WaitStatus::PtraceSyscall(_) => {}
                _ => continue,
            }
            let registers = ptrace::getregs(self.0).unwrap();
            let call = registers.orig_rax as i64;
            let is_entry = registers.rax as i64 == -i64::from(ENOSYS);
            if is_entry && CHANGES.contains(&call) {
                if made.len() == count {
                    return made;
                }
                made.push(call);
            }
        }
    }

    /// Lets it run until it is about to make one of `calls` on a path that contains `text`.
    pub fn run_to(&self, calls: &[i64], text: &str) {
        loop {
            ptrace::syscall(self.0, None).unwrap();
            match waitpid(self.0, None).unwrap() {
                WaitStatus::Exited(..) => panic!("it has made no such call on {text}"),
                WaitStatus::PtraceSyscall(_) => {}
                _ => continue,
            }
            let registers = ptrace::getregs(self.0).unwrap();
            let is_entry = registers.rax as i64 == -i64::from(ENOSYS);
            let names_it = |address| self.string_at(address).contains(text);
            if is_entry
                && calls.contains(&(registers.orig_rax as i64))
                && (names_it(registers.rdi) || names_it(registers.rsi))
            {
                return;
            }
        }
    }

    /// Empty if the address is none.
    fn string_at(&self, address: u64) -> String {
        let mut bytes = [0; 256];
        _ = File::open(format!("/proc/{}/mem", self.0)).unwrap().read_at(&mut bytes, address);
        String::from_utf8_lossy(bytes.split(|byte| *byte == 0).next().unwrap()).into_owned()
    }

    pub fn release(self) {
        ptrace::detach(self.0, None).unwrap();
    }

    pub fn kill(self) {
        if kill(self.0, Signal::SIGKILL).is_ok() {
            _ = waitpid(self.0, None);
        }
    }
}
