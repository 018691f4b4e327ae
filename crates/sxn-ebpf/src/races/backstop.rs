//! Makes up for the hints about where a walk ended, when their programs were skipped.
//!
//! `inode_permission` sees each directory that a walk searches. From there this *watches* each walk
//! that matters: one that has a trail, or whose last name is in a shared directory. That name is
//! remembered as being looked up. The hint ends the watch, so a watch that is still open at a later
//! LSM hook shows that the hint is missing:
//!
//! - A hook of the same call has the object that the walk found, and does the hint's job with that.
//! - Otherwise the walk has failed, and the name stays in the memory as a probe.
//! - No hook sees a file that is opened with `O_PATH`. It gets its mark at the thread's next hook.

use sxn_common::permission::is_shared;
use sxn_common::races::Operation;

use super::judge::{Attempt, keep_on_file, via};
use super::walks::{NO_TRAIL, Walker, find_trail};
use super::{held, indirect, looks, names};
use crate::control;
use crate::kernel::fs::{File, Inode, Name, Place, Walk, flag};
use crate::kernel::lookahead::{ahead, next_name};
use crate::kernel::maps::TaskStorage;
use crate::kernel::program::has_backstop;
use crate::kernel::task::Task;
use sxn_common::control::Counter;

map! {
    static WATCHES: TaskStorage<Watch>;
}

#[repr(C)]
struct Watch {
    /// The signature of the call that made the latest watched walk.
    call: u64,
    /// The key of the name that is remembered as being looked up, or zero.
    name: u64,
    /// The last directory that the walk searched.
    directory: Place,
    /// Set until the walk's hint comes.
    is_open: u32,
    /// Set when an earlier walk of the same call has had no hint.
    has_missed: u32,
    /// One more than the descriptor that the walk is for, until the hint at the end of its open.
    descriptor: u32,
}

#[inline(always)]
fn watch_of(task: Task<true>) -> Option<&'static mut Watch> {
    if has_backstop() && task.storage() != 0 { WATCHES.of(task) } else { None }
}

/// Whether the thread has had a hint missing, or is waiting for one.
#[inline(always)]
pub fn is_due(task: Task<true>) -> bool {
    watch_of(task).is_some_and(|watch| watch.is_open | watch.has_missed | watch.descriptor != 0)
}

impl Watch {
    /// The lookup of its name has an outcome, so it is no probe.
    #[inline(always)]
    fn end_look(&mut self) {
        if self.name != 0 {
            names::forget_looking(self.name);
            self.name = 0;
        }
    }
}

/// The name that the walk was about to look up has turned out to be a link.
#[inline(always)]
pub fn end_look(task: Task<true>) {
    if let Some(watch) = watch_of(task) {
        watch.end_look();
    }
}

/// For the hint at the end of a walk.
#[inline(always)]
pub fn end_walk(task: Task<true>) {
    if let Some(watch) = watch_of(task) {
        end_watch(watch, 0);
    }
}

/// The same at the end of an open.
#[inline(always)]
pub fn end_open(task: Task<true>) {
    if let Some(watch) = watch_of(task) {
        end_watch(watch, 1);
    }
}

global! {
    fn end_watch(watch: &mut Watch; ends_open: u32) -> u32 {
        // A walk along an empty path searches nothing, so this may be an earlier call's watch.
        if watch.call != Task::current().call_signature() {
            return 0;
        }
        watch.end_look();
        watch.is_open = 0;
        if ends_open != 0 {
            watch.descriptor = 0;
            watch.has_missed = 0;
        }
        0
    }
}

global! {
    /// Watches the walk under way, with the key of the name that it is about to look up, or zero.
    fn watch_walk(; name: u64) -> u32 {
        let task = Task::current();
        let Some(watch) = WATCHES.make(task) else {
            control::count(Counter::NoStorage);
            return 0;
        };
        if watch.is_open == 0 {
            watch.is_open = 1;
            watch.call = task.call_signature();
            watch.descriptor = task.reserved_descriptor().map_or(0, |descriptor| descriptor + 1);
        }
        let directory = Place::new(task.walk().dentry(), task.walk().mount());
        watch.directory = directory;
        if let Some(walker) = Walker::existing() {
            walker.walking().directory = directory;
        }
        if name != 0 {
            watch.name = name;
            names::note_looking(name);
        }
        0
    }
}

/// Watches the walk under way if it has a trail.
#[inline(always)]
pub fn watch_trail(task: Task<true>) {
    if has_backstop() && held::may_have_state(task) && Walker::existing().is_some() {
        watch_walk(0);
    }
}

/// A walk is about to search its first directory. Its first try `holds_no_locks`.
#[inline(always)]
pub fn start_walk(task: Task<true>, holds_no_locks: bool) {
    if let Some(watch) = watch_of(task) {
        let is_same_call = watch.call == task.call_signature();
        let is_retry = is_same_call && watch.is_open != 0 && !holds_no_locks;
        if !is_retry {
            let has_missed = is_same_call && watch.is_open | watch.has_missed != 0;
            catch_up(watch);
            watch.has_missed = has_missed.into();
        }
        watch.end_look();
    }
    if !held::may_concern(task) {
        return;
    }
    indirect::check_climb(task.walk().descriptor(), task.walk().filename().untyped().0);
    let origin = held::origin_of_walk();
    if origin != 0
        && let Some(walker) = Walker::needed()
    {
        walker.walking().inherit(origin);
    }
}

/// A walk is about to search `directory`.
#[inline(always)]
pub fn search(task: Task<true>, walk: Walk<true>, directory: Inode<true>, is_shared: bool) {
    // What was the last name of a link is not the last of the walk.
    if walk.links_followed() != 0 {
        end_look(task);
    }
    let mut name = Name::default();
    let position = if is_shared { next_name(&mut name) } else { ahead::INNER };
    match position {
        ahead::INNER => watch_trail(task),
        ahead::FINAL => _ = watch_walk(names::key(directory, name)),
        _ => _ = watch_walk(0),
    }
}

global! {
    fn start_attempt(walker: &mut Walker; file: u64, call: u64) -> u32 {
        walker.attempt = Attempt::keeping(File::<false>(file).place(), via::LAST_WALK);
        walker.attempt.call = call;
        0
    }
}

global! {
    /// Settles the last walk that was watched. No hook of its own call is still to come.
    fn catch_up(watch: &mut Watch;) -> u32 {
        let descriptor = core::mem::take(&mut watch.descriptor);
        let file = if descriptor == 0 { File(0) } else { Task::current().file(descriptor - 1) };
        if file.flags() & flag::PATH != 0
            && held::mark_at(file.0).is_none()
            && let Some(walker) = Walker::needed()
        {
            // The stack has no room for it.
            start_attempt(walker, file.0, watch.call);
            replay_walk(watch, &mut walker.attempt);
            keep_on_file(walker, file);
        }
        if let Some(walker) = Walker::existing() {
            let dangling = walker.finish_unseen();
            if watch.is_open != 0 && dangling != 0 {
                names::note_missing(dangling);
            }
        }
        watch.name = 0;
        watch.is_open = 0;
        watch.has_missed = 0;
        0
    }
}

/// For a hook that may be the first since an earlier call's hint went missing.
#[inline(always)]
pub fn settle_earlier_call(task: Task<true>) {
    if let Some(watch) = watch_of(task)
        && watch.is_open | watch.has_missed | watch.descriptor != 0
        && watch.call != task.call_signature()
    {
        catch_up(watch);
    }
}

/// The key of an object's name, if its directory is shared.
#[inline(always)]
fn key_if_shared(object: Place) -> Option<u64> {
    let parent = object.dentry.parent();
    let directory = parent.inode();
    let is_named = parent != object.dentry && object.dentry != object.mount.root();
    let is_shared_with = |user| is_shared(directory.uid(), directory.mode(), user);
    if !is_named || directory.is_procfs() || !is_shared_with(0) {
        return None;
    }
    let user = Task::current_untyped().own().principal();
    is_shared_with(user).then(|| names::key(directory, object.dentry.name()))
}

global! {
    /// Does what the hint would have done for a walk that has led to the attempt's object.
    fn replay_walk(watch: &mut Watch, attempt: &mut Attempt;) -> u32 {
        if watch.is_open | watch.has_missed == 0 {
            return 0;
        }
        // Whoever removes a name takes it to be free afterwards, so that one stays as a probe.
        if attempt.operation != Operation::Unlink as u32 {
            watch.end_look();
        }
        watch.name = 0;
        watch.is_open = 0;
        watch.has_missed = u32::from(attempt.via == via::FIRST_WALK);
        let mut index = NO_TRAIL;
        if let Some(walker) = Walker::existing() {
            walker.finish_unseen();
            walker.attempt = *attempt;
            index = find_trail(walker);
        }
        // A walk that ends in `.` or `..` has looked at no name.
        let searched = watch.directory.dentry;
        let is_dots = attempt.object.dentry == searched || attempt.object.dentry == searched.parent();
        if !attempt.entry.is_null() || is_dots {
            return 0;
        }
        let Some(key) = key_if_shared(attempt.object) else { return 0 };
        let inode = attempt.object.dentry.inode();
        let mount = if attempt.object.mount.is_null() { watch.directory.mount } else { attempt.object.mount };
        let swapper = looks::check(key, names::sight_of(inode), inode.uid(), mount.0);
        looks::suspect_swap(key, swapper, 1, index);
        if index == NO_TRAIL
            && let Some(walker) = Walker::existing()
        {
            walker.walking().signature = attempt.call;
            walker.finish(Some(Place { mount, ..attempt.object }));
        }
        0
    }
}

/// For a hook that has the object of the current call's walk.
#[inline(always)]
pub fn replay(task: Task<true>, attempt: &mut Attempt) {
    if let Some(watch) = watch_of(task)
        && watch.call == attempt.call
    {
        replay_walk(watch, attempt);
    }
}

/// The same before a judgement, which may be about a descriptor that has yet to get its mark.
#[inline(always)]
pub fn make_up_for(attempt: &mut Attempt) {
    settle_earlier_call(Task::current());
    replay(Task::current(), attempt);
}

global! {
    /// The same for `access`, whose hook has no name.
    pub fn replay_access(; inode: u64) -> u32 {
        let task = Task::current();
        let inode = Inode::<false>(inode);
        let Some(watch) = watch_of(task) else { return 0 };
        // overlayfs asks about the file in its layer first.
        let is_layer = inode.filesystem() != watch.directory.mount.filesystem();
        if watch.is_open == 0 || watch.call != task.call_signature() || is_layer {
            return 0;
        }
        let name = watch.name;
        end_watch(watch, 1);
        if name != 0 {
            looks::see(name, names::sight_of(inode), inode.uid(), watch.directory.mount);
        }
        if let Some(walker) = Walker::existing() {
            walker.abandon();
        }
        0
    }
}
