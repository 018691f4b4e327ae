//! The kernel programs, in the order in which they are attached.
//!
//! Only LSM programs decide. A tracing program leaves *hints* for them, and a preemptible kernel
//! skips it while another task is inside it. On such a kernel, and on one that lacks a traced
//! function, the *backstop* is on: LSM programs notice each missing hint, and make up for it.

use self::Attachment::{Fentry, Fexit, Tracepoint};
use self::Otherwise::{Backstop, Fail, Lose, Nothing, Use};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attachment {
    Lsm,
    Fentry,
    Fexit,
    Tracepoint,
    /// Runs over the kernel's objects when its link is read.
    Iterator,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hook {
    pub attachment: Attachment,
    /// A program is named after this, an underscore and its target.
    pub role: &'static str,
    /// The LSM hook, kernel function, tracepoint or kind of object.
    pub target: &'static str,
    /// How many arguments the program expects; it finds an fexit's result after them.
    pub arguments: Option<usize>,
    pub otherwise: Otherwise,
    /// Whether it is attached only with the backstop.
    pub is_backstop: bool,
}

/// What happens on a kernel that lacks a hook.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Otherwise {
    /// Another hook does its job.
    Use(&'static Hook),
    /// The backstop does.
    Backstop,
    /// That kernel has no such job, or does it in a hook that is attached anyway.
    Nothing,
    /// The protection runs, but no longer covers this.
    Lose(&'static str),
    /// The protection cannot run.
    Fail,
}

impl Attachment {
    pub const fn role(self) -> &'static str {
        match self {
            Self::Lsm => "lsm",
            Self::Fentry => "fentry",
            Self::Fexit => "fexit",
            Self::Tracepoint => "trace",
            Self::Iterator => "each",
        }
    }
}

impl Hook {
    const fn or(self, otherwise: Otherwise) -> Self {
        Self { otherwise, ..self }
    }

    const fn in_backstop(self) -> Self {
        Self { is_backstop: true, ..self }
    }

    /// A second program at the same hook, for a job that no LSM program can make up for.
    const fn backup(self) -> Self {
        let role = if matches!(self.attachment, Fentry) { "fentry_backup" } else { "trace_backup" };
        Self { role, ..self }.or(Nothing).in_backstop()
    }

    /// This hook, and then those that can stand in for it.
    pub fn alternatives(self) -> impl Iterator<Item = Self> {
        core::iter::successors(Some(self), |hook| match hook.otherwise {
            Use(next) => Some(*next),
            _ => None,
        })
    }
}

const fn hook(attachment: Attachment, target: &'static str) -> Hook {
    let role = attachment.role();
    Hook { attachment, role, target, arguments: None, otherwise: Fail, is_backstop: false }
}

const fn lsm(target: &'static str) -> Hook {
    hook(Attachment::Lsm, target)
}

const fn function(attachment: Attachment, target: &'static str, arguments: usize) -> Hook {
    Hook { arguments: Some(arguments), ..hook(attachment, target) }
}

/// Linux 6.16 and later inline `path_parentat` into this. Linux 6.1 cannot trace seven arguments.
const PARENT_WALKS: Hook = function(Fexit, "__filename_parentat", 7).or(Backstop);

/// Programs that end a mark come before those that begin one, so no mark outlives its holder.
pub const RACES: &[Hook] = &[
    lsm("file_free_security").in_backstop(),
    function(Fexit, "dentry_open", 3).or(Backstop),
    lsm("task_free"),
    function(Fexit, "path_lookupat", 3).or(Backstop),
    function(Fexit, "path_parentat", 3).or(Use(&PARENT_WALKS)),
    function(Fexit, "path_openat", 3).or(Backstop),
    function(Fentry, "set_fs_pwd", 2).or(Backstop),
    function(Fentry, "io_fsetxattr", 2).or(Nothing),
    function(Fexit, "vfs_readlink", 3).or(Lose("programs that resolve links themselves")),
    lsm("task_alloc"),
    lsm("inode_create"),
    lsm("inode_mknod"),
    lsm("inode_mkdir"),
    lsm("inode_link"),
    lsm("inode_rename"),
    lsm("inode_symlink"),
    lsm("file_open"),
    lsm("path_mknod").or(Lose("the creation of files")),
    lsm("path_mkdir").or(Lose("mkdir")),
    lsm("path_symlink").or(Lose("symlink, and the plant rule")),
    lsm("path_link").or(Lose("link")),
    lsm("path_unlink").or(Lose("unlink")),
    lsm("path_rmdir").or(Lose("rmdir")),
    lsm("path_rename").or(Lose("rename")),
    lsm("path_chroot").or(Lose("chroot")),
    lsm("path_notify").or(Lose("inotify and fanotify")),
    lsm("inode_setattr").or(Lose("chmod, chown, truncate and utimes")),
    lsm("inode_setxattr").or(Lose("setxattr")),
    lsm("inode_removexattr").or(Lose("removexattr")),
    lsm("inode_getxattr").or(Lose("getxattr")),
    lsm("inode_set_acl").or(Nothing),
    lsm("inode_remove_acl").or(Nothing),
    lsm("file_ioctl").or(Lose("chattr")),
    lsm("file_ioctl_compat").or(Nothing),
    lsm("inode_file_setattr").or(Nothing),
    lsm("sb_mount").or(Lose("mount")),
    lsm("sb_umount").or(Lose("umount")),
    lsm("sb_pivotroot").or(Lose("pivot_root")),
    lsm("move_mount").or(Lose("move_mount")),
    lsm("unix_stream_connect").or(Lose("connections to Unix sockets")),
    lsm("unix_may_send").or(Lose("datagrams to Unix sockets")),
    lsm("inode_getattr").in_backstop(),
    lsm("inode_readlink").in_backstop(),
    lsm("inode_permission").in_backstop(),
    lsm("inode_follow_link").or(Lose("the symlink rule")),
];

/// The one program of this name refuses a doomed call, at any number of LSM hooks.
pub const GUARD: &str = "guard";
/// The same at the entries of calls, where the kernel has `bpf_override_return`.
pub const OVERRIDE: &str = "override_call";

/// Where a kernel lacks it, its calls are stopped as those that have no hook are.
pub const fn guard(target: &'static str) -> Hook {
    Hook { role: GUARD, ..lsm(target) }.or(Nothing)
}

pub const EACH_TASK: Hook = hook(Attachment::Iterator, "task");
pub const EACH_AREA: Hook = hook(Attachment::Iterator, "task_vma");
const NEW_AREA: Hook = function(Fentry, "perf_event_mmap", 1);
pub const SIGNAL: Hook = hook(Tracepoint, "signal_deliver");
const CALL_END: Hook = hook(Tracepoint, "sys_exit");
pub const CALL_START: Hook = hook(Tracepoint, "sys_enter");
const FORK: Hook = hook(Tracepoint, "sched_process_fork");
const SECCOMP: Hook = hook(Fentry, "__seccomp_permit_syscall").or(Backstop);

/// For any call rules.
pub const CALLS: &[Hook] = &[
    lsm("task_free"),
    lsm("task_alloc"),
    lsm("bprm_committed_creds"),
    lsm("task_fix_setuid"),
    hook(Tracepoint, "cgroup_attach_task").or(Lose("processes that are moved to another unit")),
    lsm("path_mkdir"),
    lsm("ptrace_access_check"),
    CALL_START,
    CALL_END.in_backstop(),
    hook(Fentry, "__secure_computing").or(Use(&SECCOMP)),
    EACH_TASK,
];
/// The only program that may sleep.
pub const DIGEST: Hook = Hook { role: "sha256", ..lsm("mmap_file") };
/// The kernel runs the later of two links first, so the digest is there for the other program.
pub const SITES: &[Hook] = &[
    lsm("mmap_file"),
    DIGEST,
    lsm("mmap_addr").in_backstop(),
    lsm("file_mprotect").in_backstop(),
    NEW_AREA.or(Backstop),
    EACH_AREA,
];
pub const ORDER: &[Hook] = &[SIGNAL.or(Backstop)];
pub const MACHINES: &[Hook] = &[CALL_END];

const fn named(target: &'static str) -> Hook {
    Hook { role: "named", ..lsm(target) }
}

/// Where the kernel shows the objects that a call's paths name.
pub const PATHS: &[Hook] = &[
    named("file_open"),
    named("bprm_check_security"),
    named("path_mknod"),
    named("path_mkdir"),
    named("path_symlink"),
    named("path_link"),
    named("path_unlink"),
    named("path_rmdir"),
    named("path_rename"),
    named("path_chmod"),
    named("path_chown"),
    named("path_truncate"),
    named("path_chroot"),
];

/// Where it shows the file that a sandbox's agent has opened for a call.
pub const DELEGATED_PATHS: &[Hook] = &[named("file_receive")];

const EXIT: Hook = hook(Tracepoint, "sched_process_exit");

/// Together with [`PATHS`]. A backup has to run second: the kernel runs the programs at a
/// tracepoint in the order of their links, and those at a function in the opposite order.
pub const RECORDER: &[Hook] = &[
    lsm("task_free"),
    EXIT,
    EXIT.backup(),
    lsm("task_alloc"),
    FORK,
    FORK.backup(),
    lsm("bprm_committed_creds"),
    NEW_AREA.backup(),
    NEW_AREA,
    SIGNAL,
    SIGNAL.backup(),
    CALL_END,
    CALL_END.backup(),
    CALL_START,
    CALL_START.backup(),
    EACH_TASK,
    EACH_AREA,
];

/// While transactions are open.
pub const TX: &[Hook] = &[
    lsm("sb_delete"),
    lsm("d_instantiate"),
    function(Fentry, "d_splice_alias", 2).or(Backstop),
    lsm("inode_permission"),
    lsm("inode_follow_link"),
    lsm("inode_getattr"),
    lsm("inode_copy_up"),
    lsm("file_open"),
    lsm("file_permission"),
    lsm("mmap_file"),
    lsm("file_lock"),
    lsm("file_ioctl"),
    lsm("file_ioctl_compat").or(Nothing),
    lsm("inode_file_setattr").or(Nothing),
    lsm("inode_create"),
    lsm("inode_mknod"),
    lsm("inode_mkdir"),
    lsm("inode_symlink"),
    lsm("inode_link"),
    lsm("inode_unlink"),
    lsm("inode_rmdir"),
    lsm("inode_rename"),
    lsm("inode_setattr"),
    lsm("inode_getxattr"),
    lsm("inode_listxattr"),
    lsm("inode_setxattr"),
    lsm("inode_removexattr"),
    lsm("inode_set_acl").or(Nothing),
    lsm("inode_remove_acl").or(Nothing),
    lsm("task_alloc"),
    lsm("path_chroot"),
    lsm("task_kill"),
    lsm("socket_connect"),
    lsm("socket_accept"),
    lsm("socket_sendmsg"),
    lsm("sb_mount"),
    lsm("sb_umount"),
    lsm("move_mount"),
];

/// Later kernels have split `pipe_read` into this and `fifo_pipe_read`.
const PIPE_READ: Hook = function(Fexit, "anon_pipe_read", 2).or(Backstop);
const SPLICE: Hook = function(Fentry, "get_pipe_info", 2);
const CORE: Hook = function(Fentry, "dump_emit", 3);

/// For any secrets. What ends or hands on a taint comes before what begins one.
pub const SECRETS: &[Hook] = &[
    lsm("task_free"),
    lsm("inode_free_security"),
    lsm("sk_free_security"),
    FORK.or(Backstop),
    lsm("task_alloc"),
    lsm("bprm_committed_creds"),
    lsm("bprm_check_security"),
    lsm("socket_sendmsg"),
    lsm("unix_may_send"),
    lsm("msg_queue_msgsnd").or(Nothing),
    lsm("ptrace_access_check"),
    SPLICE.or(Lose("tee, vmsplice, and splice from a pipe")),
    // No LSM hook sees data move between two pipes.
    SPLICE.backup(),
    // Nor does any see the kernel write a core. It comes here many times before it writes memory.
    CORE.or(Lose("cores that go to a pipe or a socket")),
    // A reader that is waiting when the label comes has passed its LSM hook.
    function(Fexit, "pipe_read", 2).or(Use(&PIPE_READ)),
    function(Fexit, "fifo_pipe_read", 2).or(Nothing),
    function(Fexit, "unix_stream_recvmsg", 4).or(Backstop),
    function(Fexit, "unix_dgram_recvmsg", 4).or(Backstop),
    function(Fexit, "unix_seqpacket_recvmsg", 4).or(Backstop),
    lsm("socket_recvmsg"),
    lsm("file_permission"),
    lsm("mmap_file"),
    lsm("inode_setattr"),
    lsm("path_link"),
    lsm("path_rename"),
    lsm("path_unlink"),
    lsm("inode_follow_link"),
    lsm("file_open"),
];
