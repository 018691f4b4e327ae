//! The source of a bind mount, which no hook is shown.
//!
//! `open_tree` walks to its source and `move_mount` attaches it, so the walk is kept until then.
//! `mount` walks to its source after its only hook. But programs look at a source before they mount
//! it, so the last walk that had suspects is kept too. Without such a look, a link on the way to a
//! source passes only if its text shows that it stays in its owner's tree.

use sxn_common::limits::{DEPTH, NAME_BYTES};
use sxn_common::permission::{READ, WRITE};
use sxn_common::races::Operation;
use sxn_common::races::path_text::Extent;

use super::held::{self, AT_FDCWD, WORKING_DIRECTORY};
use super::judge::{Attempt, via};
use super::mark::{Clue, LinkMark};
use super::names;
use super::path_text::{PathText, find_shape};
use super::walks::Walker;
use crate::control::SEED;
use crate::kernel::fs::{Above, Dentry, File, Filename, Inode, Mount, Name, Place};
use crate::kernel::idmap::IdMap;
use crate::kernel::maps::TaskStorage;
use crate::kernel::memory::{assign, has_prefix, probe};
use crate::kernel::program::repeat;
use crate::kernel::task::Task;
use crate::kernel::text::Text;

map! {
    static LAST_LOOKS: TaskStorage<Look>;
}

/// A walk that had suspects.
#[repr(C)]
struct Look {
    /// The hash of its path's text.
    path: u64,
    end: Place,
    /// Of the inode at its end, which nothing keeps in the kernel's memory.
    identity: u64,
    /// As in its trail.
    links: [u32; 4],
    /// Set until the mount that was made from it is attached.
    is_cloned: u32,
    mark: LinkMark,
    home: Home,
}

/// The room to find the top of a user's tree.
#[repr(C)]
struct Home {
    at: Place,
    top: Place,
    /// How many steps that is above the link's directory.
    height: u32,
    path: Text,
}

#[inline(always)]
pub fn identity(link: Inode) -> u32 {
    link.hash(SEED.load()) as u32 | 1
}

global! {
    /// The walk under way has found an object along `filename`.
    pub fn keep_look(walker: &mut Walker; dentry: u64, mount: u64, filename: u64) -> u32 {
        let task = Task::current();
        let trail = walker.walking();
        let inherited = held::mark_at(trail.origin);
        if trail.mark.count == 0 && inherited.is_none() {
            return 0;
        }
        let Some(look) = LAST_LOOKS.make(task) else { return 0 };
        let is_cloned = task.clones_mount();
        if look.is_cloned != 0 && !is_cloned {
            return 0;
        }
        let Some(text) = PathText::room() else { return 0 };
        text.read_string(Filename::<false>(filename).text());
        look.path = text.hash();
        look.end = Place { dentry: Dentry(dentry), mount: Mount(mount) };
        look.identity = look.end.dentry.inode().hash(SEED.load());
        look.links = trail.links;
        look.is_cloned = is_cloned.into();
        match inherited {
            Some(mark) if trail.mark.count == 0 => assign(&mut look.mark, mark),
            _ => assign(&mut look.mark, &trail.mark),
        }
        0
    }
}

/// Ends the walk under way at `source`, which becomes the object of the walker's attempt.
#[inline(always)]
fn attempt(walker: &mut Walker, source: Place) -> u32 {
    walker.finish(Some(source));
    // Whoever gets the mount may well be root in a container.
    walker.attempt = Attempt::new(Operation::Bind, READ | WRITE, source, via::LAST_WALK);
    1
}

#[inline(always)]
fn replay(look: &mut Look) -> u32 {
    if look.end.dentry.inode().hash(SEED.load()) != look.identity {
        look.path = 0;
        return 0;
    }
    let Some(walker) = Walker::existing() else { return 0 };
    assign(&mut walker.walking().mark, &look.mark);
    attempt(walker, look.end)
}

global! {
    /// For `move_mount`, which attaches a mount of `dentry`. If that was reached through a suspect,
    /// this makes it the walker's attempt, with the walk that has led there, and gives nonzero.
    pub fn recall_cloned(; dentry: u64) -> u32 {
        let Some(look) = LAST_LOOKS.of(Task::current()) else { return 0 };
        if look.is_cloned == 0 || look.end.dentry != Dentry(dentry) {
            return 0;
        }
        replay(look)
    }
}

/// The mount is attached, so the look may give way.
#[inline(always)]
pub fn forget_cloned(dentry: Dentry) {
    if let Some(look) = LAST_LOOKS.of(Task::current())
        && look.end.dentry == dentry
    {
        look.is_cloned = 0;
    }
}

/// The origin of the marked descriptor or working directory from which a path starts.
#[inline(always)]
fn origin_of(path: u64) -> u64 {
    if probe::<u8>(path) != b'/' {
        return held::origin_of(AT_FDCWD);
    }
    if has_prefix(path, b"/proc/se") && has_prefix(path + 8, b"lf/fd/") {
        return held::origin_of(held::descriptor_named(probe::<u64>(path + 14).to_le_bytes()));
    }
    0
}

global! {
    /// As [`recall_cloned`], for a `mount` of `path`.
    pub fn recall_source(; path: u64) -> u32 {
        if let Some(look) = LAST_LOOKS.of(Task::current())
            && let Some(text) = PathText::room()
        {
            text.read_string(path);
            if look.path == text.hash() {
                return replay(look);
            }
        }
        let origin = origin_of(path);
        if origin == 0 {
            return 0;
        }
        let Some(walker) = Walker::needed() else { return 0 };
        let source = if origin == WORKING_DIRECTORY {
            Task::current_untyped().working_directory()
        } else {
            File::<false>(origin).place()
        };
        walker.walking().inherit(origin);
        attempt(walker, source)
    }
}

global! {
    fn rise(home: &mut Home; user: u32, height: u32) -> u32 {
        if IdMap::of(home.at.mount).uid(home.at.dentry.inode().uid()) == user {
            home.top = home.at;
            home.height = height;
        }
        let Above::Parent(parent) = home.at.above() else { return 0 };
        home.at.dentry = parent;
        1
    }
}

global! {
    /// Whether a link's text stays in the tree of its owner's in which it lies.
    fn stays_at_home(link: &mut Clue, home: &mut Home, text: &mut PathText;) -> u32 {
        home.at = Place { dentry: link.place.dentry.parent(), ..link.place };
        home.top = Place::NOWHERE;
        let user = link.uid;
        let climber = &mut *home;
        repeat(DEPTH, move |height| rise(climber, user, height) != 0);
        text.read_string(link.place.dentry.inode().link_text());
        find_shape(text);
        if home.top.dentry.is_null() || text.length == 0 || text.shape.winds != 0 {
            return 0;
        }
        if text.shape.is_absolute == 0 {
            return u32::from(text.shape.leading_ups <= home.height);
        }
        home.path.clear();
        let span = home.path.path(home.top);
        let top = home.path.bytes(span);
        let start = text.name(Extent { start: 0, length: top.length });
        let whole = Name { address: top.address, length: top.length };
        let is_beneath = top.length <= text.length.min(NAME_BYTES as u32)
            && matches!(text.byte(top.length), 0 | b'/')
            && names::hash_text(start) == names::hash_text(whole);
        is_beneath.into()
    }
}

global! {
    /// Whether the walk under way is to the source of a `mount`, and nothing vouches for a link
    /// that it is about to follow.
    pub fn is_unvouched(link: &mut Clue;) -> u32 {
        let task = Task::current();
        let Some(text) = PathText::room() else { return 0 };
        text.read_users_string(task.first_argument());
        let source = text.hash();
        text.read_string(task.distrusted().walk().filename().untyped().text());
        if source != text.hash() {
            return 0;
        }
        let Some(look) = LAST_LOOKS.make(task) else { return 0 };
        let own = identity(link.place.dentry.inode());
        // The hook has judged that look.
        if look.path == source && look.links.contains(&own) {
            return 0;
        }
        u32::from(stays_at_home(link, &mut look.home, text) == 0)
    }
}
