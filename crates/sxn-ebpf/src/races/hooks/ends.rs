//! The tracing programs that see where walks end. No LSM hook does.

use sxn_common::NO_USER;
use sxn_common::permission::is_shared;

use super::in_shared_directory;
use super::open::settle_creation;
use crate::kernel::fs::{
    Component, Dentry, ECHILD, ENOENT, ESTALE, FILE_TYPE, File, LINK, Mount, Name, Path, Place,
    Walk, flag,
};
use crate::kernel::idmap::IdMap;
use crate::kernel::memory::number;
use crate::kernel::program::{ALLOW, Arguments, has_backstop};
use crate::kernel::task::Task;
use crate::races::indirect::{self, Spot, ending};
use crate::races::judge::{Attempt, keep_on_file, via};
use crate::races::looks::{key_of_result, miss_last, missed, see};
use crate::races::mark::{Clue, could_gain};
use crate::races::walks::Walker;
use crate::races::{backstop, held, moves, names, resolving, sources, sweep};

program! {
    /// The end of every walk to an object, except an ordinary open's.
    fexit fexit_path_lookupat(arguments) {
        let task = Task::current();
        let walk = Walk::<true>(arguments.get::<0>());
        let is_usual =
            !held::may_concern(task) && !in_shared_directory(walk, task) && !backstop::is_due(task);
        if is_usual || walk.is_internal() {
            return ALLOW;
        }
        backstop::end_walk(task);
        let task = task.distrusted();
        let shared = in_shared_directory(walk, task);
        let end = Path::<true>(arguments.get::<2>());
        let result = arguments.get::<3>() as i32;
        if held::may_concern(task) {
            let end = end.place();
            end_lookup(end.dentry.0, end.mount.0, result);
        }
        if result == ENOENT {
            missed(shared.into());
        } else if result == 0 && shared {
            let dentry = end.dentry();
            if let Some(key) = key_of_result(walk, dentry, end.mount())
                && let Some(inode) = dentry.positive()
            {
                see(key, names::sight_of(inode), inode.uid(), end.mount().untyped());
                if inode.mode() & FILE_TYPE == LINK && Task::current().in_readlink_call() {
                    expect_reading(dentry.untyped().0, end.mount().untyped().0);
                }
            }
        }
        finish(arguments, walk.filename().untyped().0);
        ALLOW
    }
}

global! {
    fn end_lookup(; dentry: u64, mount: u64, result: i32) -> u32 {
        let walk = Task::current().distrusted().walk();
        let name = walk.last_of_any_type();
        let how = match result {
            0 => ending::FOUND,
            ENOENT if name.is_final() => ending::MISSING,
            _ => return 0,
        };
        let spot = || match how {
            ending::FOUND => Spot::of(Place { dentry: Dentry(dentry), mount: Mount(mount) }),
            _ => {
                let dentry = walk.inode().untyped().only_dentry();
                Spot::named(Place { dentry, mount: Mount(0) }, name)
            }
        };
        indirect::end_walk(how, walk.filename().untyped().0, spot);
        0
    }
}

global! {
    /// The walk under way is to read a link in a shared directory.
    fn expect_reading(; dentry: u64, mount: u64) -> u32 {
        let walk = Task::current().distrusted().walk();
        // So do those who list a tree, and those who resolve a path with care.
        if walk.descriptor() != held::AT_FDCWD && !walk.filename().untyped().is_absolute() {
            return 0;
        }
        // It looks at one entry after another and opens none, so it can be made to look like any
        // resolver. It leaves links to the kernel.
        if Task::current_untyped().is_named(b"rsync\0") {
            return 0;
        }
        let place = Place { dentry: Dentry(dentry), mount: Mount(mount) };
        let inode = place.dentry.inode();
        let ids = IdMap::of(place.mount);
        let mut link = Clue { place, uid: moves::mover_of(inode.0), gid: NO_USER };
        if link.uid == NO_USER {
            link.uid = ids.uid(inode.uid());
            link.gid = ids.gid(inode.gid());
        }
        if could_gain(link.uid) != 0 { resolving::begin_resolution(&mut link) } else { 0 }
    }
}

program! {
    /// The only place at which the text of every link can be read.
    fexit fexit_vfs_readlink(arguments) {
        let length = arguments.get::<3>() as i32;
        if length > 0 && held::may_have_state(Task::current().distrusted()) {
            let link = Dentry::<true>(arguments.get::<0>()).untyped().inode();
            resolving::read_link(link.0, number(arguments.get::<1>()), length as u32);
        }
        ALLOW
    }
}

global! {
    /// A walk has led to the directory of a name that is to be made or removed.
    fn end_parent_walk(directory: &mut Place, name: &mut Name; filename: u64) -> u32 {
        indirect::end_walk(ending::USED, filename, || Spot::named(*directory, *name));
        0
    }
}

program! {
    /// The end of every walk to a directory in which a name is to be made or removed.
    fexit fexit_path_parentat(arguments) {
        let walk = Walk::<true>(arguments.get::<0>());
        let task = Task::current();
        if walk.is_internal() {
            return ALLOW;
        }
        backstop::end_walk(task);
        // Whether or not unlink finds the name, its caller takes the name to be free afterwards.
        let arrived = arguments.get::<3>() as i32 == 0;
        let unlinks = arrived && task.in_unlink_call();
        let task = task.distrusted();
        if unlinks && in_shared_directory(walk, task) {
            miss_last();
        }
        if arrived && held::may_concern(task) {
            let mut end = Path::<true>(arguments.get::<2>()).place();
            let filename = walk.filename().untyped().0;
            end_parent_walk(&mut end, &mut walk.last_of_any_type(), filename);
        }
        finish(arguments, 0);
        ALLOW
    }
}

program! {
    /// The same where that function is inlined. The walk is over by now, so the arguments tell.
    fexit fexit___filename_parentat(arguments) {
        let task = Task::current();
        let has_own_root = number(arguments.get::<6>()) != 0;
        if has_own_root || !task.distrusted().walk().is_null() {
            return ALLOW;
        }
        backstop::end_walk(task);
        let result = arguments.get::<7>() as i32;
        let mut end = Path::<true>(arguments.get::<3>()).place();
        if result == 0 && task.in_unlink_call() {
            miss_name(end.dentry.0, end.mount.0, number(arguments.get::<4>()));
        }
        if held::may_concern(task.distrusted()) {
            let filename = number(arguments.get::<1>());
            let descriptor = arguments.get::<0>() as u32;
            if result == 0 {
                let component = Component::<false>(number(arguments.get::<4>()));
                let mut name = Name { address: component.text(), length: component.length() };
                end_parent_walk(&mut end, &mut name, filename);
                indirect::check_climb(descriptor, filename);
            }
            let origin = held::origin_of_path(descriptor, filename);
            finish_walk(end.dentry.0, end.mount.0, result, origin, 0);
        }
        ALLOW
    }
}

global! {
    /// Remembers a name as missing, if its directory is shared.
    fn miss_name(; directory: u64, mount: u64, component: u64) -> u32 {
        let directory = Dentry::<false>(directory).inode();
        let owner = IdMap::of(Mount(mount)).uid(directory.uid());
        let mode = directory.mode();
        let user = || Task::current().distrusted().own().principal();
        if !is_shared(owner, mode, 0) || !is_shared(owner, mode, user()) {
            return 0;
        }
        let component = Component::<false>(component);
        let name = Name { address: component.text(), length: component.length() };
        if name.is_final() { names::note_missing(names::key(directory, name)) } else { 0 }
    }
}

/// `filename` is zero unless the walk was to an object.
#[inline(always)]
fn finish(arguments: Arguments, filename: u64) {
    let task = Task::current().distrusted();
    if held::may_concern(task) {
        let end = Path::<true>(arguments.get::<2>()).place();
        let result = arguments.get::<3>() as i32;
        if result == 0 {
            indirect::check_climb(task.walk().descriptor(), task.walk().filename().untyped().0);
        }
        finish_walk(end.dentry.0, end.mount.0, result, held::origin_of_walk(), filename);
    }
}

global! {
    fn finish_walk(; dentry: u64, mount: u64, result: i32, origin: u64, filename: u64) -> u32 {
        let inherits = origin != 0 && result == 0;
        let walker = if inherits { Walker::needed() } else { Walker::existing() };
        let Some(walker) = walker else { return 0 };
        if result == ECHILD || result == ESTALE {
            walker.abandon();
            return 0;
        }
        walker.walking().inherit(origin);
        if result == 0 && filename != 0 {
            sources::keep_look(walker, dentry, mount, filename);
        }
        let end = Place { dentry: Dentry(dentry), mount: Mount(mount) };
        walker.finish((result == 0).then_some(end));
        0
    }
}

program! {
    /// The end of every open: sees probes by failed opens, and `O_PATH`.
    fexit fexit_path_openat(arguments) {
        let task = Task::current();
        let is_missing = || arguments.get::<3>() as i64 == ENOENT.into();
        let is_concerned = held::may_have_state(task) || is_missing();
        let has_work = || if has_backstop() { backstop::is_due(task) } else { held::any_file() };
        if !is_concerned && !has_work() {
            return ALLOW;
        }
        let is_concerned = is_concerned || has_backstop();
        let walk = Walk::<true>(arguments.get::<0>());
        let file = File::<false>(number(arguments.get::<3>()));
        let is_error = file.0 >= -4095i64 as u64;
        let is_path = !is_error && file.flags() & flag::PATH != 0;
        if is_path && held::any_file() {
            sweep::note_new_file(file.0);
        }
        if !is_concerned || walk.is_internal() {
            return ALLOW;
        }
        if is_error && !has_backstop() {
            settle_creation();
        }
        let mut attempt = Attempt::keeping(Place::NOWHERE, via::LAST_WALK);
        if is_path {
            attempt.object = file.place();
            backstop::replay(task, &mut attempt);
        }
        backstop::end_open(task);
        if is_missing() {
            missed(in_shared_directory(walk, task.distrusted()).into());
        }
        let Some(walker) = Walker::existing() else { return ALLOW };
        walker.abandon();
        if is_path {
            walker.attempt = attempt;
            keep_on_file(walker, file);
        }
        ALLOW
    }
}
