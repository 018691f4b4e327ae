//! The calls that take a path, and those that change a file through a descriptor.

#![allow(non_upper_case_globals)]

mod attributes;
mod blobs;
mod entries;
mod git;
mod looks;
mod open;
pub mod shadows;
pub mod terminals;

use libc::*;

use self::attributes::{Times, chmod, chown, remove_xattr, set_times, set_xattr, truncate};
use self::entries::{link, mkdir, mknod, rename, symlink, unlink};
use self::looks::{access, get_xattr, list_xattrs, observe_exec, readlink, stat};
pub use self::open::memory_file;
use self::open::open;
use super::call::{Notification, Reply, Result};
use super::resolve::Path;
use super::{Duties, Handler, Watch};

const FOLLOW: i32 = 0;
const STAY: i32 = AT_SYMLINK_NOFOLLOW;

/// The least [`Watch`] under which the agent has a call.
#[rustfmt::skip]
fn watch_for(number: c_long, duties: &Duties) -> Watch {
    match number {
        SYS_open | SYS_openat | SYS_creat | SYS_truncate | SYS_umask
        | SYS_mkdir | SYS_mkdirat | SYS_mknod | SYS_mknodat | SYS_symlink | SYS_symlinkat
        | SYS_unlink | SYS_unlinkat | SYS_rmdir | SYS_link | SYS_linkat
        | SYS_rename | SYS_renameat | SYS_renameat2
        | SYS_chmod | SYS_fchmod | SYS_fchmodat | SYS_fchmodat2
        | SYS_setxattr | SYS_lsetxattr | SYS_fsetxattr
        | SYS_removexattr | SYS_lremovexattr | SYS_fremovexattr => Watch::Changes,
        SYS_execve | SYS_execveat => Watch::Opens,
        SYS_fstat | SYS_newfstatat if duties.disguises => Watch::Opens,
        _ => Watch::Everything,
    }
}

#[rustfmt::skip]
pub fn handler(number: c_long, duties: &Duties) -> Option<Handler> {
    if duties.watch < watch_for(number, duties) {
        return None;
    }
    Some(match number {
        SYS_openat => |c| open(c, c.path_at(1, FOLLOW)?, c.int(2), c.int(3)),
        SYS_open => |c| open(c, c.path(0, FOLLOW)?, c.int(1), c.int(2)),
        SYS_creat => |c| open(c, c.path(0, FOLLOW)?, O_CREAT | O_WRONLY | O_TRUNC, c.int(1)),

        SYS_stat => |c| stat(c, c.path(0, FOLLOW)?, 1),
        SYS_lstat => |c| stat(c, c.path(0, STAY)?, 1),
        SYS_fstat if duties.emulates_ids || duties.disguises => |c| stat(c, Path::held(c.int(0)), 1),
        SYS_newfstatat => |c| stat(c, c.path_at(1, c.int(3))?, 2),
        SYS_statx => looks::statx,
        SYS_statfs => looks::statfs,
        SYS_access => |c| access(c, c.path(0, FOLLOW)?, c.int(1)),
        SYS_faccessat => |c| access(c, c.path_at(1, FOLLOW)?, c.int(2)),
        SYS_faccessat2 => |c| access(c, c.path_at(1, c.int(3))?, c.int(2)),
        SYS_readlink => |c| readlink(c, Path::new(AT_FDCWD, c.unconfirmed_text(0)?, STAY)?, 1),
        SYS_readlinkat => |c| readlink(c, c.path_at(1, STAY | AT_EMPTY_PATH)?, 2),
        SYS_getxattr => |c| get_xattr(c, c.path(0, FOLLOW)?),
        SYS_lgetxattr => |c| get_xattr(c, c.path(0, STAY)?),
        SYS_listxattr => |c| list_xattrs(c, c.path(0, FOLLOW)?),
        SYS_llistxattr => |c| list_xattrs(c, c.path(0, STAY)?),
        SYS_inotify_add_watch => looks::watch,
        SYS_getcwd if duties.remaps => looks::getcwd,
        SYS_execve => |c| observe_exec(c, c.path(0, FOLLOW)),
        SYS_execveat => |c| observe_exec(c, c.path_at(1, c.int(4))),

        SYS_mkdir => |c| mkdir(c, c.path(0, STAY)?, c.int(1)),
        SYS_mkdirat => |c| mkdir(c, c.path_at(1, STAY)?, c.int(2)),
        SYS_mknod => |c| mknod(c, c.path(0, STAY)?, c.int(1)),
        SYS_mknodat => |c| mknod(c, c.path_at(1, STAY)?, c.int(2)),
        SYS_symlink => |c| symlink(c, c.path(1, STAY)?),
        SYS_symlinkat => |c| symlink(c, c.path_at(2, STAY)?),
        SYS_unlink => |c| unlink(c, c.path(0, STAY)?, 0),
        SYS_rmdir => |c| unlink(c, c.path(0, STAY)?, AT_REMOVEDIR),
        SYS_unlinkat => |c| unlink(c, c.path_at(1, STAY)?, c.int(2)),
        SYS_rename => |c| rename(c, c.path(0, STAY)?, c.path(1, STAY)?, 0),
        SYS_renameat => |c| rename(c, c.path_at(1, STAY)?, c.path_at(3, STAY)?, 0),
        SYS_renameat2 => |c| rename(c, c.path_at(1, STAY)?, c.path_at(3, STAY)?, c.int(4)),
        SYS_link => |c| link(c, c.path(0, STAY)?, c.path(1, STAY)?),
        SYS_linkat => |c| {
            let how = if c.int(4) & AT_SYMLINK_FOLLOW == 0 { STAY } else { FOLLOW };
            link(c, c.path_at(1, how | c.int(4) & AT_EMPTY_PATH)?, c.path_at(3, STAY)?)
        },

        SYS_chmod => |c| chmod(c, c.path(0, FOLLOW)?, c.int(1)),
        SYS_fchmod => |c| chmod(c, Path::held(c.int(0)), c.int(1)),
        SYS_fchmodat => |c| chmod(c, c.path_at(1, FOLLOW)?, c.int(2)),
        SYS_fchmodat2 => |c| chmod(c, c.path_at(1, c.int(3))?, c.int(2)),
        SYS_chown => |c| chown(c, c.path(0, FOLLOW)?, 1),
        SYS_lchown => |c| chown(c, c.path(0, STAY)?, 1),
        SYS_fchown => |c| chown(c, Path::held(c.int(0)), 1),
        SYS_fchownat => |c| chown(c, c.path_at(1, c.int(4))?, 2),
        SYS_truncate => truncate,
        SYS_utime => |c| set_times(c, c.path(0, FOLLOW)?, 1, Times::Seconds),
        SYS_utimes => |c| set_times(c, c.path(0, FOLLOW)?, 1, Times::Micro),
        SYS_futimesat => |c| set_times(c, path_or_held(c, FOLLOW)?, 2, Times::Micro),
        SYS_utimensat => |c| set_times(c, path_or_held(c, c.int(3))?, 2, Times::Nano),
        SYS_setxattr => |c| set_xattr(c, c.path(0, FOLLOW)?),
        SYS_lsetxattr => |c| set_xattr(c, c.path(0, STAY)?),
        SYS_fsetxattr => |c| set_xattr(c, Path::held(c.int(0))),
        SYS_removexattr => |c| remove_xattr(c, c.path(0, FOLLOW)?),
        SYS_lremovexattr => |c| remove_xattr(c, c.path(0, STAY)?),
        SYS_fremovexattr => |c| remove_xattr(c, Path::held(c.int(0))),

        SYS_umask => |c| {
            c.agent.umasks.note(c.thread, c.int(0) as u32);
            Ok(Reply::Run)
        },
        _ => return None,
    })
}

/// For the calls in which a null path stands for the descriptor.
fn path_or_held(call: &Notification, flags: i32) -> Result<Path> {
    if call.arguments[1] == 0 { Ok(Path::held(call.int(0))) } else { call.path_at(1, flags) }
}
