//! What each call reads and writes. A call that is not here ends its pair.

#![allow(non_upper_case_globals, reason = "the calls are spelt as libc spells them")]

use nix::libc::*;

use self::Argument::*;
use self::Size::*;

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

#[derive(Clone, Copy, Debug)]
pub enum Size {
    Bytes(u64),
    /// So many bytes for each that an argument counts.
    Each(usize, u64),
    /// A bit for each descriptor that the first argument counts.
    Bits,
}

/// Addresses are never compared, since the two heaps may differ.
#[derive(Clone, Copy, Debug)]
pub enum Argument {
    Any,
    Int,
    Long,
    Text,
    Texts,
    In(Size),
    /// Written on success.
    Out(Size),
    /// On success, so many bytes for each that the result counts, up to the next argument.
    Filled(u64),
    /// The same for directory entries.
    Entries,
    /// The same as `Filled`, up to the argument before.
    Counted(u64),
    /// Written if the result is more than zero.
    Found(u64),
    /// Written if it is interrupted.
    Left(u64),
    InOut(Size),
    /// A place whose length the next argument points to.
    Sized,
    /// The call's data, whose length or count is the next argument.
    Buffer,
    Vectors,
    Message,
    Messages,
    Polls,
}

const TIME: Size = Bytes(16);
const STAT: Size = Bytes(144);
const NEXT: Size = Each(2, 1);

fn control(request: u64) -> Option<&'static [Argument]> {
    Some(match request as u32 as u64 {
        TCGETS => &[Int, Int, Out(Bytes(36))],
        TCSETS | TCSETSW | TCSETSF => &[Int, Int, In(Bytes(36))],
        TCGETS2 => &[Int, Int, Out(Bytes(44))],
        TCSETS2 | TCSETSW2 | TCSETSF2 => &[Int, Int, In(Bytes(44))],
        TIOCGWINSZ => &[Int, Int, Out(Bytes(8))],
        TIOCGPGRP | FIONREAD | TIOCOUTQ => &[Int, Int, Out(Bytes(4))],
        TIOCSPGRP | FIONBIO | FIOASYNC => &[Int, Int, In(Bytes(4))],
        FIOCLEX | FIONCLEX => &[Int, Int],
        _ => return None,
    })
}

fn file_control(command: u64) -> Option<&'static [Argument]> {
    Some(match command as i32 {
        F_GETFD | F_GETFL | F_GETOWN | F_GETPIPE_SZ | F_GET_SEALS => &[Int, Int],
        F_DUPFD | F_DUPFD_CLOEXEC | F_SETFD | F_SETFL | F_SETOWN | F_SETPIPE_SZ | F_ADD_SEALS => {
            &[Int, Int, Int]
        }
        F_SETLK | F_SETLKW | F_OFD_SETLK | F_OFD_SETLKW => &[Int, Int, In(Bytes(24))],
        F_GETLK | F_OFD_GETLK => &[Int, Int, InOut(Bytes(32))],
        _ => return None,
    })
}

#[rustfmt::skip]
fn plain(call: i64, arguments: &[u64; 6]) -> Option<&'static [Argument]> {
    Some(match call {
        SYS_getpid | SYS_getppid | SYS_gettid | SYS_getuid | SYS_geteuid | SYS_getgid | SYS_getegid | SYS_getpgrp
        | SYS_setsid | SYS_sched_yield | SYS_pause | SYS_sync => &[],
        SYS_close | SYS_dup | SYS_fsync | SYS_fdatasync | SYS_syncfs | SYS_fchdir | SYS_umask | SYS_alarm | SYS_getpgid
        | SYS_getsid | SYS_epoll_create | SYS_epoll_create1 | SYS_setuid | SYS_setgid | SYS_inotify_init1 => &[Int],
        SYS_dup2 | SYS_listen | SYS_shutdown | SYS_kill | SYS_tkill | SYS_flock | SYS_fchmod | SYS_setpgid | SYS_eventfd2
        | SYS_timerfd_create | SYS_getpriority | SYS_pidfd_open | SYS_setreuid | SYS_setregid => &[Int, Int],
        SYS_dup3 | SYS_socket | SYS_tgkill | SYS_fchown | SYS_close_range | SYS_setpriority | SYS_setresuid
        | SYS_setresgid => &[Int, Int, Int],
        SYS_ftruncate => &[Int, Long],
        SYS_lseek => &[Int, Long, Int],
        SYS_fadvise64 => &[Int, Long, Long, Int],
        SYS_fallocate => &[Int, Int, Long, Long],
        SYS_mlock | SYS_munlock | SYS_msync | SYS_set_robust_list => &[Any, Long],
        SYS_ioctl => control(arguments[1])?,
        SYS_fcntl => file_control(arguments[1])?,

        SYS_chdir | SYS_unlink | SYS_rmdir => &[Text],
        SYS_access | SYS_mkdir | SYS_chmod | SYS_creat | SYS_memfd_create => &[Text, Int],
        SYS_chown | SYS_lchown => &[Text, Int, Int],
        SYS_truncate => &[Text, Long],
        SYS_rename | SYS_link | SYS_symlink => &[Text, Text],
        SYS_open => &[Text, Int, Int],
        SYS_openat | SYS_faccessat2 => &[Int, Text, Int, Int],
        SYS_faccessat | SYS_mkdirat | SYS_unlinkat | SYS_fchmodat | SYS_inotify_add_watch => &[Int, Text, Int],
        SYS_fchownat => &[Int, Text, Int, Int, Int],
        SYS_renameat => &[Int, Text, Int, Text],
        SYS_renameat2 | SYS_linkat => &[Int, Text, Int, Text, Int],
        SYS_symlinkat => &[Text, Int, Text],
        SYS_utimensat => &[Int, Text, In(Bytes(32)), Int],
        SYS_stat | SYS_lstat => &[Text, Out(STAT)],
        SYS_fstat => &[Int, Out(STAT)],
        SYS_newfstatat => &[Int, Text, Out(STAT), Int],
        SYS_statx => &[Int, Text, Int, Int, Out(Bytes(256))],
        SYS_statfs => &[Text, Out(Bytes(120))],
        SYS_fstatfs => &[Int, Out(Bytes(120))],
        SYS_readlink => &[Text, Filled(1), Long],
        SYS_readlinkat => &[Int, Text, Filled(1), Long],
        SYS_getcwd | SYS_getrandom => &[Filled(1), Long],
        SYS_getdents64 => &[Int, Entries, Int],
        SYS_getxattr | SYS_lgetxattr => &[Text, Text, Filled(1), Long],
        SYS_fgetxattr => &[Int, Text, Filled(1), Long],
        SYS_listxattr | SYS_llistxattr => &[Text, Filled(1), Long],
        SYS_flistxattr => &[Int, Filled(1), Long],

        SYS_pipe => &[Out(Bytes(8))],
        SYS_pipe2 => &[Out(Bytes(8)), Int],
        SYS_socketpair => &[Int, Int, Int, Out(Bytes(8))],
        SYS_bind | SYS_connect => &[Int, In(NEXT), Int],
        SYS_accept | SYS_getsockname | SYS_getpeername => &[Int, Sized],
        SYS_accept4 => &[Int, Sized, Any, Int],
        SYS_setsockopt => &[Int, Int, Int, In(Each(4, 1)), Int],
        SYS_getsockopt => &[Int, Int, Int, Sized],
        SYS_poll => &[Polls, Int, Int],
        SYS_ppoll => &[Polls, Int, InOut(TIME), In(Bytes(8))],
        SYS_select | SYS_pselect6 => &[Int, InOut(Bits), InOut(Bits), InOut(Bits), InOut(TIME)],
        SYS_epoll_ctl if arguments[1] as i32 == EPOLL_CTL_DEL => &[Int, Int, Int],
        SYS_epoll_ctl => &[Int, Int, Int, In(Bytes(12))],
        SYS_epoll_wait | SYS_epoll_pwait => &[Int, Filled(12), Int, Int],

        SYS_time => &[Out(Bytes(8))],
        SYS_gettimeofday => &[Out(TIME), Out(Bytes(8))],
        SYS_clock_gettime | SYS_clock_getres | SYS_getrlimit => &[Int, Out(TIME)],
        SYS_nanosleep => &[In(TIME), Left(16)],
        SYS_clock_nanosleep if arguments[1] as i32 & TIMER_ABSTIME != 0 => &[Int, Int, In(TIME)],
        SYS_clock_nanosleep => &[Int, Int, In(TIME), Left(16)],
        SYS_setitimer => &[Int, In(Bytes(32)), Out(Bytes(32))],
        SYS_timerfd_settime => &[Int, Int, In(Bytes(32)), Out(Bytes(32))],
        SYS_times => &[Out(Bytes(32))],
        SYS_getrusage => &[Int, Out(Bytes(144))],
        SYS_getcpu => &[Out(Bytes(4)), Out(Bytes(4))],
        SYS_uname => &[Out(Bytes(390))],
        SYS_sysinfo => &[Out(Bytes(112))],
        SYS_prlimit64 => &[Int, Int, In(Bytes(16)), Out(Bytes(16))],
        SYS_sched_getaffinity => &[Int, Int, Counted(1)],
        SYS_getgroups => &[Int, Counted(4)],
        SYS_setgroups => &[Int, In(Each(0, 4))],
        SYS_getresuid | SYS_getresgid => &[Out(Bytes(4)), Out(Bytes(4)), Out(Bytes(4))],

        SYS_rt_sigprocmask => &[Int, In(Bytes(8)), Out(Bytes(8))],
        SYS_rt_sigsuspend => &[In(Bytes(8))],
        SYS_rt_sigpending => &[Out(Bytes(8))],
        SYS_rt_sigtimedwait => &[In(Bytes(8)), Found(128), In(TIME)],
        // With these flags it would find its twin.
        SYS_wait4 if arguments[2] as i32 & (__WALL | __WCLONE) == 0 => &[Int, Found(4), Int, Found(144)],
        SYS_futex => match arguments[1] as i32 & FUTEX_CMD_MASK {
            FUTEX_WAKE | FUTEX_WAKE_BITSET => &[Any, Int, Int],
            FUTEX_WAIT | FUTEX_WAIT_BITSET => &[Any, Int, Int, In(TIME)],
            _ => return None,
        },
        _ => return None,
    })
}

pub fn describe(call: i64, arguments: &[u64; 6]) -> Option<(Kind, &'static [Argument])> {
    let is_private_memory = arguments[3] as i32 & (MAP_ANONYMOUS | MAP_SHARED) == MAP_ANONYMOUS;
    // With this flag the result counts bytes that were not stored.
    let truncates = |index: usize| arguments[index] as i32 & MSG_TRUNC != 0;
    Some(match call {
        SYS_read => (Kind::Reads(None), &[Int, Buffer]),
        SYS_readv => (Kind::Reads(None), &[Int, Vectors]),
        SYS_pread64 => (Kind::Reads(Some(3)), &[Int, Buffer, Any, Long]),
        SYS_preadv => (Kind::Reads(Some(3)), &[Int, Vectors, Any, Long]),
        SYS_recvfrom if !truncates(3) => (Kind::Reads(None), &[Int, Buffer, Any, Int, Sized]),
        SYS_recvmsg if !truncates(2) => (Kind::Reads(None), &[Int, Message, Int]),
        SYS_write => (Kind::Writes, &[Int, Buffer]),
        SYS_writev => (Kind::Writes, &[Int, Vectors]),
        SYS_pwrite64 => (Kind::Writes, &[Int, Buffer, Any, Long]),
        SYS_pwritev => (Kind::Writes, &[Int, Vectors, Any, Long]),
        SYS_sendto => (Kind::Writes, &[Int, Buffer, Any, Int, In(Each(5, 1))]),
        SYS_sendmsg => (Kind::Writes, &[Int, Message, Int]),
        SYS_sendmmsg => (Kind::Writes, &[Int, Messages, Int, Int]),
        SYS_sendfile => (Kind::Transfers { from: 1, to: 0 }, &[Int, Int, InOut(Bytes(8)), Long]),
        SYS_copy_file_range => (
            Kind::Transfers { from: 0, to: 2 },
            &[Int, InOut(Bytes(8)), Int, InOut(Bytes(8)), Long],
        ),
        SYS_mmap if is_private_memory => (Kind::Own, &[]),
        SYS_mmap => (Kind::Maps, &[Any, Long, Int, Int, Int, Long]),
        SYS_brk | SYS_munmap | SYS_mprotect | SYS_mremap | SYS_madvise => (Kind::Own, &[]),
        SYS_rt_sigaction => (Kind::Both, &[Int, In(Bytes(8))]),
        SYS_sigaltstack => (Kind::Both, &[In(Bytes(8))]),
        SYS_rt_sigreturn => (Kind::Both, &[]),
        SYS_fork | SYS_vfork => (Kind::Forks, &[]),
        SYS_clone => (Kind::Forks, &[Long]),
        SYS_clone3 => (Kind::Forks, &[In(Bytes(8))]),
        SYS_execve => (Kind::Executes, &[Text, Texts, Texts]),
        SYS_execveat => (Kind::Executes, &[Int, Text, Texts, Texts, Int]),
        SYS_exit | SYS_exit_group => (Kind::Exits, &[]),
        _ => (Kind::Plain, plain(call, arguments)?),
    })
}
