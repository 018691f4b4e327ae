//! The foreign users who had a hand in where a path led.

use sxn_common::control::Counter;
use sxn_common::limits::SUSPECTS;
use sxn_common::races::charge::Charge;

use crate::control;
use crate::kernel::fs::{Dentry, Place};
use crate::kernel::idmap;
use crate::kernel::memory::at_most;
use crate::kernel::task::Task;
use crate::kernel::text::{Span, Text};

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Suspect {
    pub uid: u32,
    /// Stands in for the groups of a user whom the daemon does not know.
    pub gid: u32,
    pub charge: Charge,
    /// Tells this link from others when events fold.
    pub link_hash: u32,
    /// Where the suspect's link is; null when they swapped the object itself.
    pub directory: Dentry,
    pub link: Span,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct LinkMark {
    pub count: u32,
    /// On a descriptor: whose quota the mark uses.
    pub share: u32,
    /// On a descriptor or working directory: the mark holds only here and beneath.
    pub base: Dentry,
    pub suspects: [Suspect; SUSPECTS],
    pub links: Text,
}

impl LinkMark {
    #[inline(always)]
    pub fn clear(&mut self) {
        self.count = 0;
        self.base = Dentry(0);
        self.links.clear();
    }

    #[inline(always)]
    pub fn suspect(&self, index: u32) -> &Suspect {
        &self.suspects[at_most(index, SUSPECTS - 1)]
    }

    /// Adds a suspect who has no link, for the caller to give one.
    #[inline(always)]
    pub fn add(&mut self, uid: u32, charge: Charge) -> Option<&mut Suspect> {
        if self.count >= SUSPECTS as u32 {
            control::count(Counter::TooManyLinks);
            return None;
        }
        let suspect = &mut self.suspects[at_most(self.count, SUSPECTS - 1)];
        self.count += 1;
        let gid = sxn_common::NO_USER;
        let directory = Dentry(0);
        let link = Span::default();
        *suspect = Suspect { uid, gid, charge, link_hash: 0, directory, link };
        Some(suspect)
    }
}

/// A link, or a directory, through which a user has had a hand in where a path led.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Clue {
    /// Nowhere if it has gone.
    pub place: Place,
    pub uid: u32,
    pub gid: u32,
}

global! {
    /// The index of the suspect whose link the walk has followed already, or [`SUSPECTS`].
    fn find_earlier_link(mark: &mut LinkMark; uid: u32) -> u32 {
        for (index, suspect) in mark.suspects.iter().enumerate() {
            if suspect.uid == uid && suspect.charge.is_plain_link() && (index as u32) < mark.count {
                return index as u32;
            }
        }
        SUSPECTS as u32
    }
}

global! {
    /// Of one user's links, the mark names the last, since that is the one that leads away.
    pub fn add_clue(mark: &mut LinkMark, clue: &mut Clue; charge: u32) -> u32 {
        let charge = Charge(charge);
        let mut index = find_earlier_link(mark, clue.uid);
        if charge.is_plain_link() && index < SUSPECTS as u32 {
            mark.links.take_back(mark.suspect(index).link);
        } else {
            index = mark.count;
            let Some(suspect) = mark.add(clue.uid, charge) else { return 0 };
            suspect.gid = clue.gid;
            suspect.directory = clue.place.dentry.parent();
        }
        let link =
            if clue.place.dentry.is_null() { Span::default() } else { mark.links.path(clue.place) };
        let suspect = &mut mark.suspects[at_most(index, SUSPECTS - 1)];
        suspect.charge = charge;
        suspect.link = link;
        suspect.link_hash = clue.place.dentry.name_hash();
        0
    }
}

global! {
    /// After another link, nothing says how far beneath the earlier ones the walk ends.
    pub fn forget_depths(mark: &mut LinkMark;) -> u32 {
        for suspect in &mut mark.suspects {
            suspect.charge.0 &= !Charge(0).at_depth(u32::MAX).0;
        }
        0
    }
}

global! {
    /// Whether `uid` could gain by misleading the current process: it is foreign, or has started
    /// this setgid program.
    pub fn could_gain(; uid: u32) -> u32 {
        let acting = Task::current().distrusted().acting();
        if uid != acting.fs_uid() {
            return is_foreign(uid);
        }
        u32::from(acting.fs_gid() != acting.gid() && uid != 0 && acting.is_setgid())
    }
}

global! {
    /// Whether `uid` is neither root nor the current process. Trust is for the policies to apply.
    pub fn is_foreign(; uid: u32) -> u32 {
        let acting = Task::current().distrusted().acting();
        let own = acting.fs_uid();
        if uid == 0 || uid == own {
            return 0;
        }
        // The owner and the root of a user namespace already control the processes in it.
        let namespace = acting.namespace();
        let controlled = own != 0
            && namespace.level() != 0
            && (uid == namespace.owner() || uid == idmap::root_of(namespace.untyped().0));
        u32::from(!controlled)
    }
}
