//! Calls that belong together.

#![cfg_attr(rustfmt, rustfmt::skip)]

/// What the vDSO falls back on, at offsets that depend on the kernel.
pub const VDSO: &[&str] =
    &["clock_getres", "clock_gettime", "getcpu", "getrandom", "gettimeofday", "time"];

/// The kernel makes these itself, from code that it has put in the process.
pub const KERNELS_OWN: &[&str] = &["uprobe", "uretprobe"];

/// After a stop these go on as `restart_syscall`, at the same site.
pub const RESTARTING: &[&str] = &["clock_nanosleep", "futex", "nanosleep", "poll"];

/// A program cannot carry on after one of these has failed.
pub const FINAL: &[&str] = &["exit", "exit_group", "rt_sigreturn"];

/// Their result is an address.
pub const GIVE_ADDRESSES: &[&str] = &["brk", "mmap", "mremap", "shmat"];

/// Whether a run makes these depends on its timing and on the size of its input.
pub const AMBIENT: &[&str] = &[
    "brk", "clock_getres", "clock_gettime", "clock_nanosleep", "exit", "exit_group", "futex",
    "gettimeofday", "madvise", "mmap", "mprotect", "mremap", "munmap", "nanosleep", "rt_sigreturn",
    "sched_yield", "time",
];

/// The calls whose order is learned: they change who a process is, or the world outside it.
pub const SENSITIVE: &[&str] = &[
    "bind", "bpf", "capset", "chmod", "chown", "chroot", "connect", "delete_module", "execve",
    "execveat", "fchmod", "fchmodat", "fchmodat2", "fchown", "fchownat", "fchroot", "finit_module",
    "init_module", "lchown", "link", "linkat", "listen", "mkdir", "mkdirat", "mknod", "mknodat",
    "mount", "pivot_root", "ptrace", "rename", "renameat", "renameat2", "rmdir", "setgid",
    "setgroups", "setns", "setregid", "setresgid", "setresuid", "setreuid", "setuid", "socket",
    "symlink", "symlinkat", "truncate", "umount2", "unlink", "unlinkat", "unshare",
];

/// glibc repeats these in every thread, from a signal handler that takes the number from memory.
pub const SET_IDS: &[&str] =
    &["setgid", "setgroups", "setregid", "setresgid", "setresuid", "setreuid", "setuid"];

/// io_uring does their work with no system call.
pub const IN_IO_URING: &[&str] = &[
    "accept", "accept4", "bind", "close", "connect", "creat", "epoll_ctl", "epoll_pwait",
    "epoll_pwait2", "epoll_wait", "fadvise64", "fallocate", "fdatasync", "fgetxattr", "fsetxattr",
    "fsync", "ftruncate", "futex", "futex_wait", "futex_waitv", "futex_wake", "getpeername",
    "getsockname", "getsockopt", "getxattr", "link", "linkat", "listen", "madvise", "mkdir",
    "mkdirat", "open", "openat", "openat2", "pipe", "pipe2", "pread64", "preadv", "preadv2",
    "pwrite64", "pwritev", "pwritev2", "read", "readv", "recvfrom", "recvmsg", "rename", "renameat",
    "renameat2", "rmdir", "sendmsg", "sendto", "setsockopt", "setxattr", "shutdown", "socket",
    "splice", "statx", "symlink", "symlinkat", "sync_file_range", "tee", "unlink", "unlinkat",
    "waitid", "write", "writev",
];

/// Within each of these, one call can stand in for another.
pub const FAMILIES: &[&[&str]] = &[
    &["accept", "accept4"],
    &["chmod", "fchmod", "fchmodat", "fchmodat2"],
    &["chown", "fchown", "fchownat", "lchown"],
    &["clone", "clone3", "fork", "vfork"],
    &["creat", "open", "openat", "openat2"],
    &["dup2", "dup3"],
    &["execve", "execveat"],
    &["finit_module", "init_module"],
    &["fsmount", "mount", "move_mount"],
    &["link", "linkat"],
    &["mkdir", "mkdirat"],
    &["mknod", "mknodat"],
    &["mprotect", "pkey_mprotect"],
    &["open_tree", "open_tree_attr"],
    &["rename", "renameat", "renameat2"],
    &["rmdir", "unlinkat"],
    &["setgid", "setregid", "setresgid"],
    &["setresuid", "setreuid", "setuid"],
    &["symlink", "symlinkat"],
    &["unlink", "unlinkat"],
];
