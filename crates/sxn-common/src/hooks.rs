//! The kernel programs, in the order in which they are attached.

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
    /// Some kernels do this work in another hook, or lack the feature altogether.
    pub optional: bool,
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

const fn hook(attachment: Attachment, target: &'static str) -> Hook {
    Hook { attachment, role: attachment.role(), target, arguments: None, optional: false }
}

const fn lsm(target: &'static str) -> Hook {
    hook(Attachment::Lsm, target)
}

const fn function(attachment: Attachment, target: &'static str, arguments: usize) -> Hook {
    Hook { arguments: Some(arguments), ..hook(attachment, target) }
}

const fn optional(hook: Hook) -> Hook {
    Hook { optional: true, ..hook }
}

/// Programs that end a mark come before those that begin one, so no mark outlives its holder.
pub const RACES: &[Hook] = &[
    lsm("file_free_security"),
    lsm("task_free"),
    function(Attachment::Fexit, "path_lookupat", 3),
    function(Attachment::Fexit, "path_parentat", 3),
    function(Attachment::Fexit, "path_openat", 3),
    function(Attachment::Fentry, "set_fs_pwd", 2),
    optional(function(Attachment::Fentry, "io_fsetxattr", 2)),
    lsm("task_alloc"),
    lsm("inode_create"),
    lsm("inode_mknod"),
    lsm("inode_mkdir"),
    lsm("inode_link"),
    lsm("inode_rename"),
    lsm("inode_symlink"),
    lsm("file_open"),
    lsm("path_mknod"),
    lsm("path_mkdir"),
    lsm("path_symlink"),
    lsm("path_link"),
    lsm("path_unlink"),
    lsm("path_rmdir"),
    lsm("path_rename"),
    lsm("path_chroot"),
    lsm("path_notify"),
    lsm("inode_setattr"),
    lsm("inode_setxattr"),
    lsm("inode_removexattr"),
    lsm("inode_getxattr"),
    optional(lsm("inode_set_acl")),
    optional(lsm("inode_remove_acl")),
    lsm("file_ioctl"),
    optional(lsm("file_ioctl_compat")),
    lsm("sb_mount"),
    lsm("sb_umount"),
    lsm("sb_pivotroot"),
    lsm("move_mount"),
    lsm("unix_stream_connect"),
    lsm("unix_may_send"),
    lsm("inode_follow_link"),
];

/// A fully preemptible kernel skips an fentry or fexit while another task is preempted inside it, so there each
/// of the race rules' has a spare. The spares must run first, which is to be attached last.
pub fn spares() -> impl Iterator<Item = Hook> {
    RACES.iter().filter_map(|hook| match hook.attachment {
        Attachment::Fentry => Some(Hook { role: "fentry_spare", ..*hook }),
        Attachment::Fexit => Some(Hook { role: "fexit_spare", ..*hook }),
        _ => None,
    })
}

/// The one program of this name refuses a doomed call, at any number of LSM hooks.
pub const GUARD: &str = "guard";
/// The same at the entries of calls, where the kernel has `bpf_override_return`.
pub const OVERRIDE: &str = "override_call";

pub const fn guard(target: &'static str, optional: bool) -> Hook {
    Hook { role: GUARD, optional, ..lsm(target) }
}

pub const EACH_TASK: Hook = hook(Attachment::Iterator, "task");
pub const EACH_AREA: Hook = hook(Attachment::Iterator, "task_vma");
const NEW_AREA: Hook = function(Attachment::Fentry, "perf_event_mmap", 1);
const SIGNAL: Hook = hook(Attachment::Tracepoint, "signal_deliver");
const CALL_END: Hook = hook(Attachment::Tracepoint, "sys_exit");
const CALL_START: Hook = hook(Attachment::Tracepoint, "sys_enter");

/// For any call rules.
pub const CALLS: &[Hook] = &[
    lsm("task_free"),
    lsm("task_alloc"),
    lsm("bprm_committed_creds"),
    lsm("task_fix_setuid"),
    hook(Attachment::Tracepoint, "cgroup_attach_task"),
    lsm("path_mkdir"),
    lsm("ptrace_access_check"),
    CALL_START,
    hook(Attachment::Fentry, "__secure_computing"),
    EACH_TASK,
];
/// The only program that may sleep.
pub const DIGEST: Hook = Hook { role: "sha256", ..lsm("mmap_file") };
/// The kernel runs the later of two links first, so the digest comes before the hub that seats the other.
pub const SITES: &[Hook] = &[lsm("mmap_file"), DIGEST, NEW_AREA, EACH_AREA];
pub const ORDER: &[Hook] = &[SIGNAL];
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

/// Together with [`PATHS`].
pub const RECORDER: &[Hook] = &[
    hook(Attachment::Tracepoint, "sched_process_exit"),
    hook(Attachment::Tracepoint, "sched_process_fork"),
    lsm("bprm_committed_creds"),
    NEW_AREA,
    SIGNAL,
    CALL_END,
    CALL_START,
    EACH_TASK,
    EACH_AREA,
];

/// The kernel may skip this one, and then a name that was found missing is not held.
pub const MISSING_NAME: Hook = function(Attachment::Fentry, "d_splice_alias", 2);

/// While transactions are open.
pub const TX: &[Hook] = &[
    lsm("sb_delete"),
    lsm("d_instantiate"),
    MISSING_NAME,
    lsm("inode_permission"),
    lsm("inode_follow_link"),
    lsm("inode_getattr"),
    lsm("inode_copy_up"),
    lsm("file_open"),
    lsm("file_permission"),
    lsm("mmap_file"),
    lsm("file_lock"),
    lsm("file_ioctl"),
    optional(lsm("file_ioctl_compat")),
    lsm("inode_create"),
    lsm("inode_mknod"),
    lsm("inode_mkdir"),
    lsm("inode_symlink"),
    lsm("inode_link"),
    lsm("inode_unlink"),
    lsm("inode_rmdir"),
    lsm("inode_rename"),
    lsm("inode_setattr"),
    lsm("inode_setxattr"),
    lsm("inode_removexattr"),
    optional(lsm("inode_set_acl")),
    optional(lsm("inode_remove_acl")),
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

/// A reader that is waiting when the label comes has passed its LSM hook. Later kernels have split the
/// first of these into the other two.
pub const PIPE_READS: [Hook; 3] = [
    optional(function(Attachment::Fexit, "pipe_read", 2)),
    optional(function(Attachment::Fexit, "anon_pipe_read", 2)),
    optional(function(Attachment::Fexit, "fifo_pipe_read", 2)),
];

/// For any secrets. What ends or hands on a taint comes before what begins one.
pub const SECRETS: &[Hook] = &[
    lsm("task_free"),
    lsm("inode_free_security"),
    lsm("sk_free_security"),
    hook(Attachment::Tracepoint, "sched_process_fork"),
    lsm("task_alloc"),
    NEW_AREA,
    EACH_AREA,
    lsm("socket_sendmsg"),
    lsm("unix_may_send"),
    lsm("msg_queue_msgsnd"),
    lsm("ptrace_access_check"),
    function(Attachment::Fentry, "get_pipe_info", 2),
    PIPE_READS[0],
    PIPE_READS[1],
    PIPE_READS[2],
    function(Attachment::Fexit, "unix_stream_recvmsg", 4),
    function(Attachment::Fexit, "unix_dgram_recvmsg", 4),
    function(Attachment::Fexit, "unix_seqpacket_recvmsg", 4),
    lsm("socket_recvmsg"),
    lsm("file_permission"),
    lsm("mmap_file"),
    lsm("inode_setattr"),
    lsm("path_link"),
    lsm("path_rename"),
    lsm("file_open"),
];
