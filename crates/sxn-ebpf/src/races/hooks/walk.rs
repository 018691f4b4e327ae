//! Watches the links that path walks follow.

use sxn_common::NO_USER;
use sxn_common::permission::{OWN, is_shared};
use sxn_common::races::charge::Charge;
use sxn_common::races::names::{IS_LINK, Visit, step};
use sxn_common::races::{Operation, Route, Rule};
use sxn_common::verdict::Action;

use crate::kernel::fs::{Dentry, Inode, Name, Place};
use crate::kernel::idmap::IdMap;
use crate::kernel::lookahead::names_ahead;
use crate::kernel::memory::copy_bytes;
use crate::kernel::program::ALLOW;
use crate::kernel::task::Task;
use crate::races::judge::{Attempt, via};
use crate::races::mark::{Clue, add_clue, could_gain, forget_depths};
use crate::races::scratch::{self, Outcome};
use crate::races::walks::Walker;
use crate::races::{backstop, held, moves, names, sources};

program! {
    lsm lsm_inode_follow_link(arguments) {
        let link = Dentry::<true>(arguments.get::<0>()).distrusted();
        let inode = Inode::<true>(arguments.get::<1>()).distrusted();
        let task = Task::current();
        let reader = task.distrusted();
        let walk = reader.walk();
        if walk.is_null() || walk.is_internal() {
            return ALLOW;
        }
        if held::may_have_state(reader) && let Some(walker) = Walker::existing() {
            // What looked like a name to create has turned out to be a link.
            walker.undecided = 0;
            forget_depths(&mut walker.latest().mark);
        }
        if inode.is_procfs() {
            if held::may_concern(reader) {
                follow_proc_link(link.name().address, link.name().length);
                backstop::watch_trail(task);
            }
            return ALLOW;
        }
        let mount = walk.mount().untyped();
        let ids = IdMap::of(mount);
        let directory = link.parent().inode();
        let owner = ids.uid(inode.uid());
        let shared = is_shared(ids.uid(directory.uid()), directory.mode(), reader.own().principal());
        if shared || owner != 0 {
            let mut link = Link {
                clue: Clue {
                    place: Place { dentry: link.untyped(), mount },
                    uid: owner,
                    gid: ids.gid(inode.gid()),
                },
                key: 0,
                sight: 0,
                world_writable: directory.mode() & 0o002,
            };
            if shared && let Some(name) = walk.last() {
                link.key = names::key(directory, name);
                link.sight = names::sight_of(inode);
            }
            backstop::end_look(task);
            let is_suspect = follow(&mut link) != 0;
            backstop::watch_trail(task);
            if is_suspect {
                return Outcome(judge_link(&mut link.clue)).result();
            }
        }
        ALLOW
    }
}

#[repr(C)]
struct Link {
    clue: Clue,
    /// Zero unless the directory is shared.
    key: u64,
    sight: u32,
    world_writable: u32,
}

global! {
    /// Gives nonzero if the link has a suspect, who is then its clue's user.
    fn follow(link: &mut Link;) -> u32 {
        let foreign = could_gain(link.clue.uid);
        let mut rules = if foreign != 0 { Rule::Symlink.bit() } else { 0 };
        let mut mover = NO_USER;
        if link.key != 0 {
            rules |= recall(link, foreign);
            mover = moves::mover_of(link.clue.place.dentry.inode().0);
        }
        if rules != 0 {
            add_suspect(link, rules);
        }
        if mover == NO_USER || could_gain(mover) == 0 {
            return rules;
        }
        link.clue.uid = mover;
        link.clue.gid = NO_USER;
        // A swap or a probe that has been charged to the mover says more.
        if foreign != 0 || rules & Rule::Swap.bit() == 0 {
            add_suspect(link, Charge::new(Rule::Symlink.bit(), Route::MovedLink).0);
        }
        1
    }
}

global! {
    /// For the calls that show their object to no hook. They take root's rights wherever the link
    /// leads.
    fn judge_link(link: &mut Clue;) -> u32 {
        let task = Task::current();
        let operation = if task.reconfigures_mount() {
            Operation::Mount
        } else if task.mounts_a_path() && sources::is_unvouched(link) != 0 {
            Operation::Bind
        } else {
            return Outcome::PASSED.0;
        };
        let mut attempt = Attempt::new(operation, OWN, link.place, via::LAST_WALK);
        let Some(scratch) = scratch::open(&mut attempt) else { return Outcome::PASSED.0 };
        scratch::add_finding(scratch, Rule::Symlink as u32, link.uid, Action::Kill as u32);
        scratch::close(0)
    }
}

global! {
    /// The rules that the name memory brings on a link. It may also name who put the link there.
    fn recall(link: &mut Link; foreign: u32) -> u32 {
        let walk = Task::current().distrusted().walk();
        let is_final = walk.depth() == 1 && walk.last().is_some_and(Name::is_final);
        let mut visit = Visit::new(link.key, step::USE, link.sight, link.clue.uid);
        names::consult(&mut visit);
        if foreign == 0 {
            link.clue.uid = if visit.placer != NO_USER { visit.placer } else { visit.swapper };
            if link.clue.uid == NO_USER || could_gain(link.clue.uid) == 0 {
                return 0;
            }
        }
        let mut rules = 0;
        if is_final && visit.missed != 0 {
            rules |= Rule::Tempfile.bit();
        }
        // One link in place of another is how releases are switched.
        if visit.swapper != NO_USER && (visit.checked & IS_LINK == 0 || visit.setuid != 0) {
            rules |= Rule::Swap.bit();
        }
        if is_final && foreign != 0 && rules == 0 {
            visit.step = step::MISS;
            visit.known = 0;
            names::consult(&mut visit);
            names::remember(&mut visit);
            if link.world_writable != 0
                && let Some(walker) = Walker::needed()
            {
                walker.walking().final_link = link.key;
            }
        }
        rules
    }
}

global! {
    fn add_suspect(link: &mut Link; charge: u32) -> u32 {
        let Some(walker) = Walker::needed() else { return 0 };
        let charge = Charge(charge).at_depth(names_ahead());
        let trail = walker.walking();
        let [first, second, third, _] = trail.links;
        trail.links = [sources::identity(link.clue.place.dentry.inode()), first, second, third];
        add_clue(&mut trail.mark, &mut link.clue, charge.0)
    }
}

global! {
    /// `/proc/self/fd/N` and `/proc/self/cwd` pass on the mark of what they stand for. Under
    /// another process's number the wrong mark is taken, but holds only beneath its own base.
    fn follow_proc_link(; name: u64, length: u32) -> u32 {
        let mut text = [0u8; 8];
        copy_bytes(&mut text, length, name);
        let descriptor = if text == *b"cwd\0\0\0\0\0" {
            held::AT_FDCWD
        } else if text[0].is_ascii_digit() {
            held::descriptor_named(text)
        } else {
            return 0;
        };
        let origin = held::origin_of(descriptor);
        if origin != 0
            && let Some(walker) = Walker::needed()
        {
            walker.walking().origin = origin;
        }
        0
    }
}
