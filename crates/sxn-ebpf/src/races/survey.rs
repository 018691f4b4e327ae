//! Climbs from an object to the root to learn what a suspect could have done there.

use sxn_common::control::Counter;
use sxn_common::limits::DEPTH;
use sxn_common::permission::{AclCheck, EXECUTE, STICKY, mode_permits, tag};
use sxn_common::races::Rule;
use sxn_common::races::reach::Reach;

use super::judge::Attempt;
use super::mark::Suspect;
use crate::kernel::fs::{Above, Acl, DIRECTORY, Dentry, FILE_TYPE, Inode, Place};
use crate::kernel::idmap::IdMap;
use crate::kernel::program::repeat;
use crate::kernel::task::Task;
use crate::{control, policy};

#[repr(C)]
pub struct Survey {
    pub suspect: Suspect,
    /// The directory that the object must lie beneath; null once it is found, or if there is none.
    base: Dentry,
    /// How many names the object lies beneath that.
    pub depth: u32,
    at: Place,
    ids: IdMap,
    /// The bits of a [`Reach`].
    found: u32,
    on_first_mount: u32,
    /// Cleared above the directory of the suspect's link, which they evidently could get at.
    needs_search: u32,
    acl_index: u32,
    /// Null unless an ACL is being read.
    acl: Acl,
    acl_group: u32,
    acl_check: AclCheck,
}

global! {
    /// Gives the bits of a [`Reach`] for `survey.suspect`.
    pub fn reach(survey: &mut Survey, attempt: &mut Attempt; base: u64) -> u32 {
        survey.base = Dentry(base);
        survey.depth = u32::from(base != 0 && !attempt.entry.is_null());
        survey.at = attempt.object;
        survey.acl = Acl(0);
        survey.ids = IdMap::of(attempt.object.mount);
        survey.found = 0;
        survey.on_first_mount = 1;
        survey.needs_search = 1;
        inspect_object(survey, attempt);
        let climber = &mut *survey;
        if !repeat(DEPTH, move |_| climb(climber)) {
            control::count(Counter::TooDeep);
        }
        survey.found | if survey.base.is_null() { 0 } else { Reach::OUTSIDE }
    }
}

global! {
    fn inspect_object(survey: &mut Survey, attempt: &mut Attempt;) -> u32 {
        let inode = attempt.object.dentry.inode();
        let mode = inode.mode();
        let owner = survey.ids.uid(inode.uid());
        let suspect = survey.suspect.uid;
        let walker = Task::current_untyped().acting().fs_uid();
        // An owner can do everything, after a chmod.
        if owner != suspect {
            require(survey, inode.0, attempt.need);
        }
        if mode & FILE_TYPE != DIRECTORY {
            if owner != suspect && inode.links() > 1 {
                survey.found |= Reach::HARD_LINKED;
            }
        } else if owner == suspect {
            survey.found |= Reach::TERRITORY;
        }
        let replaced = attempt.entry.inode();
        let mut temporary_owner = owner;
        let mut directory_mode = 0;
        if attempt.entry.is_null() {
            directory_mode = attempt.object.dentry.parent().inode().mode();
        } else if !replaced.is_null() {
            temporary_owner = survey.ids.uid(replaced.uid());
            directory_mode = mode;
            if mode & STICKY != 0 && owner != suspect && temporary_owner != suspect {
                survey.found |= Reach::UNABLE;
            }
        }
        if directory_mode & STICKY != 0 && walker != 0 && temporary_owner == walker {
            survey.found |= Reach::WALKERS_TEMPORARY;
        }
        0
    }
}

/// Takes one step. Gives false at the root, or when nothing above can change the result.
///
/// ACL entries are steps of this loop, since the verifier allows only eight nested calls.
#[inline(always)]
fn climb(survey: &mut Survey) -> bool {
    if !survey.acl.is_null() {
        return read_acl_entry(survey) != 0;
    }
    if survey.at.dentry == survey.base {
        survey.base = Dentry(0);
    }
    let at_home = survey.found & (Reach::TERRITORY | Reach::HARD_LINKED) == Reach::TERRITORY;
    if at_home && survey.base.is_null() && !survey.suspect.charge.has(Rule::Swap.bit()) {
        return false;
    }
    step_up(survey) != 0
}

global! {
    fn step_up(survey: &mut Survey;) -> u32 {
        if survey.at.dentry == survey.suspect.directory {
            survey.needs_search = 0;
        }
        match survey.at.above() {
            Above::Nothing => return 0,
            Above::MountPoint(covered) => {
                survey.at = covered;
                survey.on_first_mount = 0;
                survey.ids = IdMap::of(covered.mount);
            }
            Above::Parent(parent) => {
                survey.at.dentry = parent;
                survey.depth += u32::from(!survey.base.is_null());
                let inode = parent.inode();
                if survey.ids.uid(inode.uid()) == survey.suspect.uid {
                    survey.found |= Reach::TERRITORY * survey.on_first_mount;
                } else if survey.needs_search != 0 {
                    require(survey, inode.0, EXECUTE);
                }
            }
        }
        1
    }
}

impl Survey {
    #[inline(always)]
    fn in_group(&self, gid: u32) -> bool {
        let gid = self.ids.gid(gid);
        let uid = self.suspect.uid;
        policy::is_member(uid, gid) || gid == self.suspect.gid && !policy::is_known(uid)
    }

    #[inline(always)]
    fn record(&mut self, permitted: bool) {
        if !permitted {
            self.found |= Reach::UNABLE;
        }
    }
}

global! {
    /// Checks that the suspect has `need` on somebody else's inode, or starts on its ACL.
    fn require(survey: &mut Survey; inode: u64, need: u32) -> u32 {
        let inode = Inode::<false>(inode);
        let mode = inode.mode();
        // Like the kernel, ignore an ACL whose mask grants nothing.
        if let Some(acl) = inode.acl()
            && mode & 0o070 != 0
        {
            survey.acl = acl;
            survey.acl_group = inode.gid();
            survey.acl_check = AclCheck::new(mode, need);
            survey.acl_index = 0;
        } else {
            let group_matters = (mode ^ mode >> 3) & need & 7 != 0;
            survey.record(mode_permits(mode, group_matters && survey.in_group(inode.gid()), need));
        }
        0
    }
}

global! {
    fn read_acl_entry(survey: &mut Survey;) -> u32 {
        let (entry_tag, granted, id) = survey.acl.entry(survey.acl_index);
        survey.acl_index += 1;
        let names_user = match entry_tag {
            tag::USER => survey.ids.uid(id) == survey.suspect.uid,
            tag::OWNING_GROUP | tag::GROUP => {
                survey.in_group(if entry_tag == tag::GROUP { id } else { survey.acl_group })
            }
            _ => false,
        };
        let result = survey.acl_check.step(entry_tag, granted, names_user);
        if result.is_some() || survey.acl_index >= survey.acl.count() {
            survey.acl = Acl(0);
            survey.record(result == Some(true));
        }
        1
    }
}
