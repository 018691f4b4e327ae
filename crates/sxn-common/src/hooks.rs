//! The kernel programs, in the order in which they are attached.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attachment {
    Lsm,
    Fentry,
    Fexit,
}

#[derive(Clone, Copy, Debug)]
pub struct Hook {
    pub attachment: Attachment,
    /// The LSM hook or kernel function.
    pub target: &'static str,
    /// How many arguments the program expects; it finds an fexit's result after them.
    pub arguments: Option<usize>,
    /// Some kernels do this work in another hook, or lack the feature altogether.
    pub optional: bool,
}

impl Attachment {
    /// A program is named after this, an underscore and its target.
    pub const fn prefix(self) -> &'static str {
        match self {
            Self::Lsm => "lsm",
            Self::Fentry => "fentry",
            Self::Fexit => "fexit",
        }
    }
}

const fn lsm(target: &'static str) -> Hook {
    Hook { attachment: Attachment::Lsm, target, arguments: None, optional: false }
}

const fn function(attachment: Attachment, target: &'static str, arguments: usize) -> Hook {
    Hook { attachment, target, arguments: Some(arguments), optional: false }
}

const fn optional(hook: Hook) -> Hook {
    Hook { optional: true, ..hook }
}

/// Programs that end a mark come before those that begin one, so no mark outlives its holder.
pub const RACES: &[Hook] = &[
    lsm("file_free_security"),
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
