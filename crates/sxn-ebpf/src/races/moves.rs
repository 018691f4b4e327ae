//! Remembers the links and the directories that users have moved.
//!
//! A link leads where its owner chose, but lies where its mover did. And `..` leads out of a
//! directory to wherever that is now, which whoever has walked into it does not know.

use sxn_common::NO_USER;
use sxn_common::limits::{DEPTH, MOVES, PARENT_SECONDS};
use sxn_common::races::charge::Charge;
use sxn_common::races::names::{MISSING, Visit, step};
use sxn_common::races::{Route, Rule};

use super::held::{self, AT_FDCWD};
use super::mark::{Clue, add_clue, could_gain};
use super::names;
use super::path_text::{PathText, find_shape};
use super::walks::Walker;
use crate::control::SEED;
use crate::kernel::clock::monotonic;
use crate::kernel::fs::{Above, Dentry, Filename, Inode, Place};
use crate::kernel::maps::Array;
use crate::kernel::memory::probe;
use crate::kernel::program::repeat;
use crate::kernel::task::Task;

map! {
    /// Each is at the place that its inode's hash picks, and pushes out what was there.
    static MOVED_LINKS_V1: Array<MovedLink, MOVES>;
}

map! {
    static MOVED_DIRECTORIES: Array<MovedDirectory, MOVES>;
}

map! {
    /// When the last move of a directory ends to count.
    static MOVES_UNTIL: Array<u64, 1>;
}

#[repr(C)]
struct MovedLink {
    identity: u64,
    mover: u64,
}

#[repr(C)]
struct MovedDirectory {
    identity: u64,
    /// The key of the name at which another user's process has seen it, and that name's directory.
    name: u64,
    parent: u64,
    until: u64,
    mover: u64,
}

#[inline(always)]
fn identity(inode: Inode) -> u64 {
    inode.hash(SEED.load())
}

#[inline(always)]
fn index(identity: u64) -> u32 {
    identity as u32 % MOVES as u32
}

global! {
    /// `actor` gives a link another name. Root and its owner take the link back by that.
    pub fn note_moved_link(; link: u64, actor: u32) -> u32 {
        let link = Inode::<false>(link);
        let identity = identity(link);
        let Some(slot) = MOVED_LINKS_V1.get(index(identity)) else { return 0 };
        if actor != 0 && actor != link.uid() {
            *slot = MovedLink { identity, mover: actor.into() };
        } else if slot.identity == identity {
            slot.identity = 0;
        }
        0
    }
}

global! {
    /// Who has put somebody else's link where it is, or [`NO_USER`].
    pub fn mover_of(; link: u64) -> u32 {
        let identity = identity(Inode(link));
        match MOVED_LINKS_V1.get(index(identity)) {
            Some(slot) if slot.identity == identity => slot.mover as u32,
            _ => NO_USER,
        }
    }
}

global! {
    /// A user who is not root moves a directory into `to`. That matters only if another user's
    /// process has seen it.
    pub fn note_moved_directory(; dentry: u64, to: u64, actor: u32) -> u32 {
        let dentry = Dentry::<false>(dentry);
        let from = dentry.parent().inode();
        let name = names::key(from, dentry.name());
        let mut visit = Visit::new(name, step::USE, names::sight_of(dentry.inode()), NO_USER);
        names::consult(&mut visit);
        let own = identity(dentry.inode());
        let Some(slot) = MOVED_DIRECTORIES.get_cold(index(own)) else { return 0 };
        let now = monotonic();
        if slot.identity != own || slot.until <= now {
            if visit.is_watched == 0 {
                return 0;
            }
            slot.identity = own;
            slot.name = name;
            slot.parent = identity(from);
        }
        slot.mover = actor.into();
        slot.until = now + u64::from(PARENT_SECONDS) * 1_000_000_000;
        if identity(Inode(to)) != slot.parent
            && let Some(until) = MOVES_UNTIL.get_cold(0)
        {
            *until = slot.until;
            held::note_moves();
        }
        0
    }
}

/// Its move, if a directory is away from where it was seen.
#[inline(always)]
fn move_of(dentry: Dentry) -> Option<&'static mut MovedDirectory> {
    let own = identity(dentry.inode());
    let slot = MOVED_DIRECTORIES.get_cold(index(own))?;
    let is_away = slot.identity == own && slot.parent != identity(dentry.parent().inode());
    (is_away && monotonic() < slot.until).then_some(slot)
}

global! {
    /// Takes one `..` from `place`, unless that has been moved. Gives zero if another may follow.
    fn climb_once(clue: &mut Clue;) -> u32 {
        if let Some(moved) = move_of(clue.place.dentry) {
            clue.uid = moved.mover as u32;
            return 1;
        }
        let Above::Parent(parent) = clue.place.above() else { return 1 };
        clue.place.dentry = parent;
        0
    }
}

global! {
    /// Whether the current process has seen an object at a name.
    fn has_seen(; name: u64, sight: u32) -> u32 {
        let mut visit = Visit::new(name, step::USE, MISSING, NO_USER);
        names::consult(&mut visit);
        u32::from(visit.checked == sight)
    }
}

/// Whether the current process knows a moved directory only from before its move.
#[inline(always)]
fn is_misled_by(dentry: Dentry) -> bool {
    let Some(moved) = move_of(dentry) else { return false };
    let sight = names::sight_of(dentry.inode());
    let new_name = names::key(dentry.parent().inode(), dentry.name());
    has_seen(moved.name, sight) != 0 && has_seen(new_name, sight) == 0
}

global! {
    /// Adds a suspect to the walk under way, if its path starts by climbing out of a directory that
    /// has been moved.
    pub fn suspect_climb(; descriptor: u32, filename: u64) -> u32 {
        if MOVES_UNTIL.get_cold(0).is_none_or(|until| *until <= monotonic()) {
            held::forget_moves();
            return 0;
        }
        let path = Filename::<false>(filename).text();
        if !matches!(&probe::<u16>(path).to_le_bytes(), b".." | b"./") {
            return 0;
        }
        let Some(text) = PathText::room() else { return 0 };
        text.read_string(path);
        find_shape(text);
        let task = Task::current();
        let place: Place = if descriptor == AT_FDCWD {
            task.untyped().working_directory()
        } else {
            task.file(descriptor).place()
        };
        let mut clue = Clue { place, uid: NO_USER, gid: NO_USER };
        let climber = &mut clue;
        repeat(text.shape.leading_ups.min(DEPTH), move |_| climb_once(climber) == 0);
        if clue.uid != NO_USER
            && could_gain(clue.uid) != 0
            && is_misled_by(clue.place.dentry)
            && let Some(walker) = Walker::needed()
        {
            let charge = Charge::new(Rule::Swap.bit(), Route::MovedDirectory);
            add_clue(&mut walker.walking().mark, &mut clue, charge.0);
        }
        0
    }
}
