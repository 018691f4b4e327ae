//! Watches the links that path walks follow.

use sxn_common::NO_USER;
use sxn_common::permission::{OWN, is_shared};
use sxn_common::races::names::{IS_LINK, Visit, step};
use sxn_common::races::{Operation, Rule};
use sxn_common::verdict::Action;

use crate::kernel::fs::{Dentry, Inode, Name, Place};
use crate::kernel::idmap::IdMap;
use crate::kernel::memory::copy_bytes;
use crate::kernel::program::ALLOW;
use crate::kernel::task::Task;
use crate::races::judge::{Attempt, via};
use crate::races::mark::{has_link_of, is_foreign};
use crate::races::scratch::{self, Outcome};
use crate::races::walks::Walker;
use crate::races::{backstop, held, names};

program! {
    lsm lsm_inode_follow_link(arguments) {
        let link = Dentry::<true>(arguments.get::<0>());
        let inode = Inode::<true>(arguments.get::<1>());
        let task = Task::current();
        let walk = task.walk();
        if walk.is_null() || walk.is_internal() {
            return ALLOW;
        }
        if held::may_have_state(task) && let Some(walker) = Walker::existing() {
            // What looked like a name to create has turned out to be a link.
            walker.undecided = 0;
        }
        if inode.is_procfs() {
            if held::may_concern(task) {
                follow_proc_link(link.name().address, link.name().length);
                backstop::watch_trail(task);
            }
            return ALLOW;
        }
        let mount = walk.mount().untyped();
        let ids = IdMap::of(mount);
        let directory = link.parent().inode();
        let owner = ids.uid(inode.uid());
        let shared = is_shared(ids.uid(directory.uid()), directory.mode(), task.own().saved_uid());
        if shared || owner != 0 {
            let mut link = Link {
                place: Place { dentry: link.untyped(), mount },
                key: 0,
                sight: 0,
                owner,
                group: ids.gid(inode.gid()),
                world_writable: directory.mode() & 0o002,
            };
            if shared && let Some(name) = walk.last() {
                link.key = names::key(directory, name);
                link.sight = names::sight_of(inode);
            }
            backstop::end_look(task);
            let is_suspect = follow(&mut link) != 0;
            backstop::watch_trail(task);
            if is_suspect && task.reconfigures_mount() {
                return Outcome(refuse_link(&mut link)).result();
            }
        }
        ALLOW
    }
}

#[repr(C)]
struct Link {
    place: Place,
    /// Zero unless the directory is shared.
    key: u64,
    sight: u32,
    owner: u32,
    group: u32,
    world_writable: u32,
}

global! {
    /// Gives the rules that the link's owner is under.
    fn follow(link: &mut Link;) -> u32 {
        let foreign = is_foreign(link.owner) != 0;
        let mut rules = if foreign { Rule::Symlink.bit() } else { 0 };
        if link.key != 0 {
            rules |= recall(link, foreign.into());
        }
        if rules != 0 {
            add_suspect(link, rules);
        }
        rules
    }
}

global! {
    /// For a call that shows its object to no hook. It takes root's rights wherever the link leads.
    fn refuse_link(link: &mut Link;) -> u32 {
        let mut attempt = Attempt::new(Operation::Mount, OWN, link.place, via::LAST_WALK);
        let Some(scratch) = scratch::open(&mut attempt) else { return Outcome::PASSED.0 };
        scratch::add_finding(scratch, Rule::Symlink as u32, link.owner, Action::Kill as u32);
        scratch::close(0)
    }
}

global! {
    /// The rules that the name memory brings on a link. It may also name who put the link there.
    fn recall(link: &mut Link; foreign: u32) -> u32 {
        let walk = Task::current().walk();
        let is_final = walk.depth() == 1 && walk.last().is_some_and(Name::is_final);
        let mut visit = Visit::new(link.key, step::USE, link.sight, link.owner);
        names::consult(&mut visit);
        if foreign == 0 {
            link.owner = if visit.placer != NO_USER { visit.placer } else { visit.swapper };
            if link.owner == NO_USER || is_foreign(link.owner) == 0 {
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
    fn add_suspect(link: &mut Link; rules: u32) -> u32 {
        let Some(walker) = Walker::needed() else { return 0 };
        let mark = &mut walker.walking().mark;
        if rules == Rule::Symlink.bit() && has_link_of(mark, link.owner) != 0 {
            return 0;
        }
        let span = mark.links.path(link.place);
        if let Some(suspect) = mark.add(link.owner, rules) {
            suspect.gid = link.group;
            suspect.link = span;
            suspect.directory = link.place.dentry.parent();
            suspect.link_hash = link.place.dentry.name_hash();
        }
        0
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
            let digits = text.iter().take_while(|byte| **byte != 0);
            digits.fold(0u32, |number, digit| {
                number.wrapping_mul(10).wrapping_add(u32::from(digit & 0xf))
            })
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
