//! Follows a shadow into the *copy* that a tool writes, so that the copy does not take the secret's
//! place, as in `sed … f > new; mv new f`.
//!
//! `mv` and `install` can delete the secret before they open the copy, and rsync writes it in
//! another process. So while the copy exists, nothing in its writer's cgroup may destroy that
//! secret. Secrets, files and pipes go by their keys here.

use sxn_common::hash::mix;
use sxn_common::limits::SHADOW_COPIES;
use sxn_common::secrets::Word;

use super::marks::{key, word};
use crate::kernel::fs::{FIFO, FILE_TYPE, File, Inode, REGULAR, flag};
use crate::kernel::maps::{Cache, TaskStorage};
use crate::kernel::task::{Task, cgroup_id};

map! {
    /// The latest secret whose shadow a process has had, itself or from a pipe. At its first thread.
    static SHADOW_HOLDERS_V1: TaskStorage<u64>;
}

map! {
    /// The secret of each file or pipe that holds a copy.
    static COPIES_V1: Cache<u64, u64, SHADOW_COPIES>;
}

map! {
    /// The latest copy, by [`origin`].
    static COPY_ORIGINS_V1: Cache<u64, u64, SHADOW_COPIES>;
}

#[inline(always)]
pub fn may_exist() -> bool {
    word(Word::HasShadows) != 0
}

/// Stands for a secret and the current cgroup.
#[inline(always)]
fn origin(secret: u64) -> u64 {
    mix(secret, cgroup_id())
}

#[inline(always)]
fn secret_of(copy: u64) -> u64 {
    COPIES_V1.get(copy).map_or(0, |secret| *secret)
}

#[inline(always)]
pub fn hold(secret: u64) {
    if let Some(held) = SHADOW_HOLDERS_V1.make(Task::current().leader()) {
        *held = secret;
    }
}

global! {
    fn held(;) -> u64 {
        let leader = Task::current().leader();
        if leader.storage() == 0 { 0 } else { SHADOW_HOLDERS_V1.of(leader).map_or(0, |held| *held) }
    }
}

global! {
    /// The process is about to write to a file. A log that it appends to is no copy.
    pub fn write_copy(; file: u64) -> u32 {
        let secret = held();
        if secret == 0 {
            return 0;
        }
        let file = File::<false>(file);
        let inode = file.inode();
        let is_log = file.flags() & flag::APPEND != 0 && inode.size() != 0;
        let kind = inode.mode() & FILE_TYPE;
        if kind != FIFO && (kind != REGULAR || is_log) {
            return 0;
        }
        let copy = key(inode);
        COPIES_V1.set(copy, &secret);
        if kind == REGULAR {
            COPY_ORIGINS_V1.set(origin(secret), &copy);
        }
        0
    }
}

global! {
    /// The process is about to read from a pipe.
    pub fn read_copy(; inode: u64) -> u32 {
        let secret = secret_of(key(Inode::<false>(inode)));
        if secret != 0 {
            hold(secret);
        }
        0
    }
}

/// The file is being emptied, or has gone.
#[inline(always)]
pub fn forget<const TYPED: bool>(inode: Inode<TYPED>) {
    if may_exist() {
        COPIES_V1.remove(key(inode));
    }
}

global! {
    /// Whether a shadow may be what the process puts in a secret's place. `new` is the key of the
    /// file that it renames there, or zero.
    pub fn endanger(; secret: u64, new: u64) -> u32 {
        let is_copied_here =
            COPY_ORIGINS_V1.get(origin(secret)).is_some_and(|copy| secret_of(*copy) == secret);
        u32::from(is_copied_here || secret_of(new) == secret || held() == secret)
    }
}
