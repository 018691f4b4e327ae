//! Labels the file that a policy's path leads to through a symbolic link.
//!
//! At the first link of a walk, the link's path and the rest of the caller's make the path as it
//! would be written in a policy. If that matches, the file that the walk opens is labelled. Root's
//! link may lead to any file, and a user's only to their own.

use sxn_common::limits::NAME_BYTES;
use sxn_common::secrets::Deed;
use sxn_common::secrets::rows::List;

use super::marks::{LABELS_V1, key};
use super::patterns::matching;
use super::scratch::{self, Scratch};
use super::{naming, steps};
use crate::kernel::fs::{Dentry, Inode, Mount, Name, Place};
use crate::kernel::maps::TaskStorage;
use crate::kernel::memory::probe;
use crate::kernel::program::repeat;
use crate::kernel::task::Task;
use crate::kernel::text::{Bytes, Text, read_string};

map! {
    static LINKED_PATHS: TaskStorage<LinkedPath>;
}

#[repr(C)]
struct LinkedPath {
    /// Those that name it; none if the walk has not matched.
    policies: u64,
    /// The signature of the call that walks.
    call: u64,
    /// The one user besides root whose links the walk has followed, or zero.
    user: u64,
    path: Bytes,
    rest: [u8; NAME_BYTES],
    text: Text,
}

#[inline(always)]
fn stored() -> Option<&'static mut LinkedPath> {
    let task = Task::current();
    if task.storage() == 0 { None } else { LINKED_PATHS.of(task) }
}

/// Whether the walk under way, which has followed a link, has matched a policy.
#[inline(always)]
pub fn has_matched() -> bool {
    stored().is_some_and(|linked| {
        linked.policies != 0 && linked.call == Task::current().call_signature()
    })
}

/// The walk under way is about to follow a link.
#[inline(always)]
pub fn follow(dentry: Dentry, link: Inode<true>) {
    let walk = Task::current().walk();
    let is_first = walk.links_followed() == 1;
    let owner = u64::from(link.uid());
    if let Some(linked) = stored() {
        let is_strangers = owner != 0 && linked.user != 0 && owner != linked.user;
        if is_first || is_strangers {
            linked.policies = 0;
        }
        linked.user |= owner;
    }
    let mount = walk.mount().untyped();
    if is_first && !link.is_procfs() && !naming::is_dull(key(link), mount.0) {
        let rest = walk.pointer(walk.last_address());
        scratch::with(|scratch| match_link(scratch, dentry.0, mount.0, rest));
    }
}

/// Whether its owner has put the link where it is. A user can rename root's in their own
/// directory, which sets its time of change.
#[inline(always)]
fn is_in_place(dentry: Dentry) -> bool {
    let link = dentry.inode();
    let directory = dentry.parent().inode();
    let is_roots_alone = directory.uid() == 0 && directory.mode() & 0o022 == 0;
    link.uid() != 0 || is_roots_alone || link.changed().wrapping_sub(link.modified()) <= 1
}

/// Whether the path at `address` has a `..` in it.
#[inline(always)]
fn climbs(address: u64, length: u32) -> bool {
    const WITHIN: u32 = u32::from_le_bytes(*b"/../");
    const AT_END: u32 = u32::from_le_bytes(*b"/..\0");
    repeat(length, move |index| !matches!(probe(address + u64::from(index)), WITHIN | AT_END))
}

global! {
    /// `rest` is the address of the caller's path, from the link's name on.
    fn match_link(scratch: &mut Scratch; dentry: u64, mount: u64, rest: u64) -> u32 {
        let dentry = Dentry::<false>(dentry);
        let mount = Mount::<false>(mount);
        scratch::take_up(scratch, dentry.0, mount.0, dentry.inode().0);
        let tag = naming::directory_tag(scratch.thing.key, mount.0);
        scratch::name(scratch);
        if !mount.is_roots() || matching(scratch, List::Links, scratch.path) == 0 {
            naming::note_dull(scratch.thing.key, mount.0, tag);
            return 0;
        }
        if Task::current_untyped().container() != 0 || !is_in_place(dentry) {
            return 0;
        }
        let Some(linked) = LINKED_PATHS.make(Task::current()) else { return 0 };
        let length = read_string::<NAME_BYTES>(&mut linked.rest, rest);
        if length >= NAME_BYTES as u32 - 1 || climbs(rest, length) {
            return 0;
        }
        linked.text.clear();
        let directory = Place { dentry: dentry.parent(), mount };
        let span = linked.text.path_in(directory, Name { address: rest, length });
        linked.path = linked.text.bytes(span);
        linked.user = scratch.thing.owner.into();
        linked.call = Task::current().call_signature();
        linked.policies = matching(scratch, List::Paths, linked.path);
        linked.policies &= !matching(scratch, List::Excluded, linked.path);
        0
    }
}

global! {
    /// Labels `scratch.thing`, at which a walk that has matched ends. Gives the policies.
    pub fn claim_linked(scratch: &mut Scratch;) -> u64 {
        let Some(linked) = stored() else { return 0 };
        let is_allowed = linked.user == 0 || linked.user == u64::from(scratch.thing.owner);
        if !is_allowed || !naming::may_be_named(scratch) {
            return 0;
        }
        let known = LABELS_V1.get(scratch.thing.key).map_or(0, |label| label.own);
        if linked.policies & !known != 0 {
            // The label lasts for as long as a policy names this path. The file is at another.
            scratch.path = linked.path;
            naming::claim_or_refuse(scratch, linked.policies);
            scratch.path = Bytes::NOTHING;
            steps::tell(scratch, Deed::Moved as u32);
        }
        linked.policies
    }
}
