//! The foreign users who had a hand in where a path led.

use sxn_common::control::Counter;
use sxn_common::limits::SUSPECTS;
use sxn_common::races::Rule;

use crate::control;
use crate::kernel::fs::Dentry;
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
    /// A bit for each rule that the suspect is under.
    pub rules: u32,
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
    pub fn add(&mut self, uid: u32, rules: u32) -> Option<&mut Suspect> {
        if self.count >= SUSPECTS as u32 {
            control::count(Counter::TooManyLinks);
            return None;
        }
        let suspect = &mut self.suspects[at_most(self.count, SUSPECTS - 1)];
        self.count += 1;
        let gid = sxn_common::NO_USER;
        let directory = Dentry(0);
        let link = Span::default();
        *suspect = Suspect { uid, gid, rules, link_hash: 0, directory, link };
        Some(suspect)
    }
}

global! {
    /// Whether the walk has already followed a link of `uid`'s.
    pub fn has_link_of(mark: &mut LinkMark; uid: u32) -> u32 {
        for (index, suspect) in mark.suspects.iter().enumerate() {
            let followed = suspect.uid == uid && suspect.rules & Rule::Symlink.bit() != 0;
            if followed && (index as u32) < mark.count {
                return 1;
            }
        }
        0
    }
}

global! {
    /// Whether `uid` is neither root nor the current process. Trust is for the policies to apply.
    pub fn is_foreign(; uid: u32) -> u32 {
        let acting = Task::current().acting();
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
