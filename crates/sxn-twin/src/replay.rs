//! How the twin takes part in each call. The arguments come from the one table of calls; only those
//! that depend on another argument's value are described here. Any other call ends its pair.

#![allow(non_upper_case_globals, reason = "the calls are spelt as libc spells them")]

use std::collections::BTreeSet;
use std::sync::LazyLock;

use nix::libc::*;
use sxn_syscalls::memory::Memory::{self, In, InOut, Out};
use sxn_syscalls::memory::Size::Bytes;

use self::Argument::{Any, Int, Long, Place};

/// The calls of [`Kind::Plain`] that need no look at their arguments.
const PLAIN: &str = "
    getpid getppid gettid getuid geteuid getgid getegid getpgrp setsid sched_yield pause sync
    close dup fsync fdatasync syncfs fchdir umask alarm getpgid getsid epoll_create
    epoll_create1 setuid setgid inotify_init1 dup2 listen shutdown kill tkill flock fchmod
    setpgid eventfd2 timerfd_create getpriority pidfd_open setreuid setregid dup3 socket
    tgkill fchown close_range setpriority setresuid setresgid ftruncate lseek fadvise64
    fallocate mlock munlock msync set_robust_list chdir unlink rmdir access mkdir chmod creat
    memfd_create chown lchown truncate rename link symlink open openat faccessat2 faccessat
    mkdirat unlinkat fchmodat inotify_add_watch fchownat renameat renameat2 linkat symlinkat
    utimensat stat lstat fstat newfstatat statx statfs fstatfs readlink readlinkat getcwd
    getrandom getdents64 getxattr lgetxattr fgetxattr listxattr llistxattr flistxattr pipe
    pipe2 socketpair bind connect accept getsockname getpeername accept4 setsockopt getsockopt
    poll ppoll select pselect6 epoll_ctl epoll_wait epoll_pwait time gettimeofday
    clock_gettime clock_getres getrlimit nanosleep clock_nanosleep setitimer timerfd_settime
    times getrusage getcpu uname sysinfo prlimit64 sched_getaffinity getgroups setgroups
    getresuid getresgid rt_sigprocmask rt_sigsuspend rt_sigpending rt_sigtimedwait wait4";

static PLAIN_NUMBERS: LazyLock<BTreeSet<i64>> = LazyLock::new(|| {
    let calls = PLAIN.split_whitespace().filter_map(sxn_syscalls::by_name);
    calls.map(|call| call.number.into()).collect()
});

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// The process makes it, and the twin gets its results.
    Plain,
    /// The same for data from a descriptor, at its position or at the offset in an argument.
    Reads(Option<usize>),
    Writes,
    /// From the descriptor in one argument to that in another.
    Transfers {
        from: usize,
        to: usize,
    },
    /// It manages private memory. Each makes it whenever it likes.
    Own,
    /// It concerns signal handlers, which the twin needs too. Both make it.
    Both,
    Maps,
    Forks,
    Executes,
    Exits,
}

/// What is compared of an argument. Addresses never are, since the two heaps may differ.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Argument {
    Any,
    Int,
    Long,
    Text,
    Place(Memory),
}

fn from_table(call: i64) -> Option<Vec<Argument>> {
    let mut all = Vec::new();
    for argument in &sxn_syscalls::by_number(call as u64)?.arguments {
        // The length of the data is compared with the data.
        let is_length = matches!(all.last(), Some(Place(Memory::Buffer | Memory::Vectors)));
        all.push(match (argument.memory, argument.kind) {
            (Some(memory), _) => Place(memory),
            (None, sxn_syscalls::Kind::Ptr) => Any,
            _ if is_length => Any,
            (None, kind) if kind.is_string() => Argument::Text,
            (None, kind) if kind.mask() == u64::MAX => Long,
            _ => Int,
        });
    }
    Some(all)
}

/// The third argument of `ioctl`.
fn control(request: u64) -> Option<Argument> {
    Some(match request as u32 as u64 {
        TCGETS => Place(Out(Bytes(36))),
        TCSETS | TCSETSW | TCSETSF => Place(In(Bytes(36))),
        TCGETS2 => Place(Out(Bytes(44))),
        TCSETS2 | TCSETSW2 | TCSETSF2 => Place(In(Bytes(44))),
        TIOCGWINSZ => Place(Out(Bytes(8))),
        TIOCGPGRP | FIONREAD | TIOCOUTQ => Place(Out(Bytes(4))),
        TIOCSPGRP | FIONBIO | FIOASYNC => Place(In(Bytes(4))),
        FIOCLEX | FIONCLEX => Any,
        _ => return None,
    })
}

/// The third argument of `fcntl`.
fn file_control(command: u64) -> Option<Argument> {
    Some(match command as i32 {
        F_GETFD | F_GETFL | F_GETOWN | F_GETPIPE_SZ | F_GET_SEALS => Any,
        F_DUPFD | F_DUPFD_CLOEXEC | F_SETFD | F_SETFL | F_SETOWN | F_SETPIPE_SZ | F_ADD_SEALS => {
            Int
        }
        F_SETLK | F_SETLKW | F_OFD_SETLK | F_OFD_SETLKW => Place(In(Bytes(24))),
        F_GETLK | F_OFD_GETLK => Place(InOut(Bytes(32))),
        _ => return None,
    })
}

fn kind(call: i64, arguments: &[u64; 6]) -> Option<Kind> {
    let has = |index: usize, flags: i32| arguments[index] as i32 & flags != 0;
    Some(match call {
        // With this flag the result counts bytes that were not stored.
        SYS_recvfrom if has(3, MSG_TRUNC) => return None,
        SYS_recvmsg if has(2, MSG_TRUNC) => return None,
        // With these it would find its twin.
        SYS_wait4 if has(2, __WALL | __WCLONE) => return None,
        SYS_read | SYS_readv | SYS_recvfrom | SYS_recvmsg => Kind::Reads(None),
        SYS_pread64 | SYS_preadv => Kind::Reads(Some(3)),
        SYS_write | SYS_writev | SYS_pwrite64 | SYS_pwritev => Kind::Writes,
        SYS_sendto | SYS_sendmsg | SYS_sendmmsg => Kind::Writes,
        SYS_sendfile => Kind::Transfers { from: 1, to: 0 },
        SYS_copy_file_range => Kind::Transfers { from: 0, to: 2 },
        SYS_mmap if has(3, MAP_ANONYMOUS) && !has(3, MAP_SHARED) => Kind::Own,
        SYS_mmap => Kind::Maps,
        SYS_brk | SYS_munmap | SYS_mprotect | SYS_mremap | SYS_madvise => Kind::Own,
        SYS_rt_sigaction | SYS_sigaltstack | SYS_rt_sigreturn => Kind::Both,
        SYS_fork | SYS_vfork | SYS_clone | SYS_clone3 => Kind::Forks,
        SYS_execve | SYS_execveat => Kind::Executes,
        SYS_exit | SYS_exit_group => Kind::Exits,
        SYS_ioctl | SYS_fcntl | SYS_futex => Kind::Plain,
        _ if PLAIN_NUMBERS.contains(&call) => Kind::Plain,
        _ => return None,
    })
}

pub fn describe(call: i64, arguments: &[u64; 6]) -> Option<(Kind, Vec<Argument>)> {
    let kind = kind(call, arguments)?;
    let second = arguments[1] as i32;
    let time = Place(In(Bytes(16)));
    // A handler, a stack or some flags. The rest of the structure holds addresses.
    let first_word = Place(In(Bytes(8)));
    let shape = match call {
        _ if matches!(kind, Kind::Own | Kind::Exits) => Vec::new(),
        SYS_ioctl => vec![Int, Int, control(arguments[1])?],
        SYS_fcntl => vec![Int, Int, file_control(arguments[1])?],
        SYS_futex => match second & FUTEX_CMD_MASK {
            FUTEX_WAKE | FUTEX_WAKE_BITSET => vec![Any, Int, Int],
            FUTEX_WAIT | FUTEX_WAIT_BITSET => vec![Any, Int, Int, time],
            _ => return None,
        },
        SYS_epoll_ctl if second == EPOLL_CTL_DEL => vec![Int, Int, Int],
        SYS_clock_nanosleep if second & TIMER_ABSTIME != 0 => vec![Int, Int, time],
        SYS_rt_sigaction => vec![Int, first_word],
        SYS_sigaltstack | SYS_clone3 => vec![first_word],
        SYS_clone => vec![Long],
        _ => from_table(call)?,
    };
    Some((kind, shape))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Without a description, what the kernel writes there would not reach the twin.
    #[test]
    fn each_pointer_of_a_plain_call_is_described() {
        let mut bare = Vec::new();
        for name in PLAIN.split_whitespace() {
            let (_, shape) =
                describe(sxn_syscalls::by_name(name).unwrap().number.into(), &[0; 6]).unwrap();
            let is_bare = |pair: &[Argument]| pair[1] == Any && pair[0] != Place(Memory::Sized);
            if [&[Int], &shape[..]].concat().windows(2).any(is_bare) {
                bare.push(name);
            }
        }
        bare.sort_unstable();
        // These have only an address, or a mask of signals that the kernel reads.
        assert_eq!(
            bare,
            ["epoll_pwait", "mlock", "msync", "munlock", "pselect6", "set_robust_list"]
        );
    }
}
