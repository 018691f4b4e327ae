//! Labels a file when it is met at a path that a policy names, so none has to be found first.

use sxn_common::hash::mix;
use sxn_common::limits::DULL_DIRECTORIES;
use sxn_common::secrets::rows::List;
use sxn_common::secrets::spread::may_match;
use sxn_common::secrets::{Deed, Mark, Operation, Rule, Word};

use super::marks::{LABELS_V1, key, word};
use super::patterns::{matching, matching_among};
use super::scratch::{self, Scratch};
use super::{long_paths, outflow, steps};
use crate::kernel::clock::{TICKS_PER_SECOND, ticks};
use crate::kernel::fs::{Dentry, INTERNAL_MOUNT, Inode};
use crate::kernel::maps::Array;
use crate::kernel::memory::fetch_or;
use crate::kernel::task::Task;
use crate::kernel::text::Bytes;

map! {
    /// The directories and links through which no pattern can match, as [`directory_tag`] gives them.
    static DULL: Array<u64, DULL_DIRECTORIES>;
}

/// Changes when a directory is renamed or the policies are, and every few seconds for what no hook
/// tells.
#[inline(always)]
pub fn directory_tag(directory_key: u64, mount: u64) -> u64 {
    mix(directory_key ^ mount, word(Word::DirectoryEpoch) << 32 | u64::from(ticks() >> 10))
}

#[inline(always)]
fn place(directory_key: u64, mount: u64) -> Option<&'static mut u64> {
    DULL.get((directory_key ^ mount >> 6) as u32 % DULL_DIRECTORIES as u32)
}

#[inline(always)]
pub fn is_dull(directory_key: u64, mount: u64) -> bool {
    place(directory_key, mount).is_some_and(|tag| *tag == directory_tag(directory_key, mount))
}

/// `tag` is from before the look at the path.
#[inline(always)]
pub fn note_dull(directory_key: u64, mount: u64, tag: u64) {
    // A rename comes to pass just after its hook.
    let since_rename = ticks().wrapping_sub(word(Word::RenamedAt) as u32);
    if let Some(place) = place(directory_key, mount)
        && since_rename > TICKS_PER_SECOND.load() as u32 / 10
    {
        *place = tag;
    }
}

global! {
    /// The policies for which a file was added under the name of `dentry`.
    pub fn added_as(; dentry: u64) -> u64 {
        let dentry = Dentry::<false>(dentry);
        if word(Word::HasNames) == 0 {
            return 0;
        }
        LABELS_V1.get(dentry.name().hash(key(dentry.parent().inode()))).map_or(0, |label| label.own)
    }
}

#[inline(always)]
pub fn may_be_named(scratch: &Scratch) -> bool {
    let file = Inode::<false>(scratch.thing.inner);
    let dentry = scratch.thing.place.dentry;
    let directory = dentry.parent().inode();
    // A name that has been removed can still be opened through /proc.
    let is_removed = dentry.hashed() == 0;
    may_match(file.uid(), file.links() + u32::from(is_removed), directory.uid(), directory.mode())
}

global! {
    /// The policies whose patterns `scratch.thing` matches where it is.
    pub fn by_path(scratch: &mut Scratch;) -> u64 {
        let dentry = scratch.thing.place.dentry;
        let mount = scratch.thing.place.mount;
        let directory = key(dentry.parent().inode());
        let tag = directory_tag(directory, mount.0);
        let is_hosts = Task::current_untyped().container() == 0;
        // In a namespace of their own, such as a sandbox's, a user could mount anything at any
        // path.
        let is_own = || {
            mount.namespace() != INTERNAL_MOUNT
                && dentry.parent().inode().uid() == Task::current_untyped().own().uid()
        };
        let is_eligible = mount.is_roots() || is_hosts && is_own();
        if !is_eligible {
            note_dull(directory, mount.0, tag);
            return 0;
        }
        scratch::name(scratch);
        let is_long = scratch.path.cut != 0;
        if is_long {
            long_paths::abridge(scratch);
        }
        let path = scratch.path;
        if is_long {
            // No event is to show it so.
            scratch.path = Bytes::NOTHING;
        }
        let above = Bytes { length: path.length.saturating_sub(dentry.name_length()), ..path };
        if matching(scratch, List::Directories, above) == 0 {
            note_dull(directory, mount.0, tag);
            return 0;
        }
        if !is_hosts || !may_be_named(scratch) {
            return 0;
        }
        let named = matching(scratch, List::Paths, path);
        named & !matching_among(scratch, List::Excluded, path, named)
    }
}

global! {
    /// Makes `scratch.thing` a secret of `policies`. Gives zero if there is no room for its label.
    pub fn claim(scratch: &mut Scratch; policies: u64) -> u32 {
        if policies == 0 {
            return 1;
        }
        let Some(label) = outflow::label_of(scratch, scratch.thing.owner) else { return 0 };
        if policies & !fetch_or(&mut label.own, policies) != 0 {
            outflow::alert_mappers(scratch);
            scratch.from = Mark::default();
            steps::tell(scratch, Deed::Matched as u32);
        }
        1
    }
}

/// The same, with a finding if there is no room.
#[inline(always)]
pub fn claim_or_refuse(scratch: &mut Scratch, policies: u64) {
    if claim(scratch, policies) == 0 {
        scratch.mark.secret = scratch.thing.key;
        scratch.mark.step = 0;
        scratch.add_finding(Rule::Quota, Operation::Read, policies);
    }
}
