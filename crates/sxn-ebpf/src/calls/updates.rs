//! Notices code that root has installed and that a profile does not know. Until the profile is
//! rebound, the calls that it lacks are only reported.

use sxn_common::calls::rows::{self, Binding, flag, needs};
use sxn_common::calls::{Rule, origin};
use sxn_common::layout::Field;
use sxn_common::limits::{BINDINGS, POLICIES};

use super::scratch::Scratch;
use super::state::{self, Process, exists};
use crate::kernel::fs::File;
use crate::kernel::magic;
use crate::kernel::memory::{at_most, read};
use crate::kernel::program::repeat;
use crate::kernel::task::Task;
use crate::policy;

const WORDS: usize = POLICIES / 64;
const SPARED: u32 = needs::UPDATED | needs::STALE;

/// For which policies a process runs an update, with a bit for each index. When the policies
/// change, the daemon has all its areas looked at, which makes a new answer beside the old.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Survey {
    answer: [u64; WORDS],
    draft: [u64; WORDS],
    /// Of the table that `answer` is for.
    generation: u32,
    is_under_way: u32,
}

#[inline(always)]
fn word(bits: &mut [u64; WORDS], policy: u32) -> &mut u64 {
    &mut bits[at_most(policy / 64, WORDS - 1)]
}

impl Survey {
    /// For a program that is just starting.
    #[inline(always)]
    pub fn empty(generation: u32) -> Self {
        Self { generation, ..Self::default() }
    }

    #[inline(always)]
    pub fn add(&mut self, policy: u32) {
        *word(&mut self.answer, policy) |= 1 << (policy % 64);
        *word(&mut self.draft, policy) |= 1 << (policy % 64);
    }

    #[inline(always)]
    pub fn finish(&mut self) {
        if self.is_under_way != 0
            && let Some(table) = policy::header()
        {
            self.answer = self.draft;
            self.generation = table.generation;
            self.is_under_way = 0;
        }
    }

    /// What a new binding to a policy gets. `previous` are the needs that its slot had before.
    #[inline(always)]
    pub fn needs(&mut self, policy: u32, generation: u32, previous: u32, is_same: bool) -> u32 {
        if self.generation == generation {
            return (*word(&mut self.answer, policy) >> (policy % 64) & 1) as u32 * SPARED;
        }
        let was_updated = previous & needs::UPDATED != 0;
        if is_same {
            u32::from(was_updated) * (SPARED | previous & needs::PRESUMED)
        } else {
            u32::from(was_updated || self.is_under_way != 0) * (SPARED | needs::PRESUMED)
        }
    }
}

global! {
    /// Whether only root can have changed a file. Nobody installs code in a directory such as /tmp.
    pub fn is_roots(; file: u64) -> u32 {
        let file = File::<false>(file);
        let inode = file.inode();
        let filesystem = inode.filesystem();
        let directory = file.dentry().parent();
        // The owner of a user namespace or of a FUSE server can make up a file's owner.
        let is_vouched_for = filesystem.magic() != magic::FUSE
            && read::<u32, false>(filesystem.namespace(), Field::NamespaceLevel) == 0;
        // A memfd is its own parent.
        let is_installed = directory != file.dentry() && directory.inode().mode() & 0o002 == 0;
        u32::from(is_vouched_for && is_installed && inode.uid() == 0 && inode.mode() & 0o022 == 0)
    }
}

global! {
    /// Whether a file of root's is an update for a profile with these needs.
    fn is_update(; profile: u64, needs: u32, object: u64, name: u64) -> u32 {
        u32::from(
            needs & needs::REBINDS != 0
                && !exists(rows::build(profile, object))
                && (needs & needs::COMPLETE != 0 || exists(rows::name(profile, name))),
        )
    }
}

global! {
    /// A bit for each slot for which a file of root's is an update.
    pub fn updated_slots(process: &mut Process; object: u64, name: u64) -> u32 {
        let mut slots = 0;
        for slot in 0..process.count.min(BINDINGS as u32) {
            let binding = process.binding(slot);
            slots |= is_update(binding.profile, binding.needs, object, name) << slot;
        }
        slots
    }
}

global! {
    /// Adds a file of root's that a running process has mapped to its survey.
    fn add_to_survey(process: &mut Process; policy: u32, object: u64, name: u64) -> u32 {
        let survey = &mut process.survey;
        if survey.is_under_way == 0 {
            survey.draft = [0; WORDS];
            survey.is_under_way = 1;
        }
        if let Some(rules) = policy::by_index(policy)
            && is_update(rules.profile, rules.call_needs, object, name) != 0
        {
            *word(&mut survey.draft, policy) |= 1 << (policy % 64);
        }
        0
    }
}

#[inline(always)]
pub fn survey(leader: Task<true>, object: u64, name: u64) {
    let Some(table) = policy::header() else { return };
    let Some(process) = Process::marked(leader) else { return };
    repeat(table.policies.min(POLICIES as u32), move |policy| {
        add_to_survey(process, policy, object, name) == 0
    });
}

/// Whether a finding is only reported, since the process runs an update. What the administrator
/// has written down holds all the same, and so does all for code that is not in root's files.
#[inline(always)]
pub fn excuses(binding: &Binding, scratch: &Scratch, rule: u32) -> bool {
    let call = &scratch.call;
    let is_files = call.object >= origin::UNIDENTIFIED && call.false_caller == 0;
    if binding.needs & needs::UPDATED == 0 || !is_files {
        return false;
    }
    if scratch.is_site_foreign != 0 && !exists(rows::build(binding.profile, call.object)) {
        return false;
    }
    let row = state::row(rows::call(binding.profile, call.index));
    let is_denied = row.is_some_and(|row| row.flags & flag::DENIED != 0);
    rule == Rule::Order as u32 || rule == Rule::Number as u32 && !is_denied
}
