//! Matches the objects that a call names against its patterns.

use sxn_common::calls::Rule;
use sxn_common::calls::glob::{self, Glob};
use sxn_common::calls::rows::{self, flag};
use sxn_common::hash::mix;
use sxn_common::limits::{ALL_WILDCARDS, BINDINGS, NAME_BYTES, TEXT_BYTES};

use super::scratch::{self, Scratch};
use super::state::{self, Process, Thread};
use super::{backstop, code};
use crate::control::SEED;
use crate::kernel::maps::Hash;
use crate::kernel::memory::at_most;
use crate::kernel::program::{errno, or_else, repeat};
use crate::kernel::task::Task;
use crate::named::naming;

map! {
    /// Each ends at its first zero byte.
    static PATTERNS_V1: Hash<u64, [u8; NAME_BYTES], { 2 * ALL_WILDCARDS }>;
}

/// Gives an error's number, or zero.
#[inline(always)]
pub fn see_path(naming: u32, dentry: u64, mount: u64) -> u32 {
    or_else(backstop::catch_up(), || {
        u32::from(judge_path(naming, dentry, mount) != 0) * errno::EPERM
    })
}

global! {
    /// Gives whether to refuse.
    fn judge_path(; naming: u32, dentry: u64, mount: u64) -> u32 {
        let Some(thread) = Thread::armed().filter(|thread| thread.call.watched != 0) else {
            return 0;
        };
        let index = thread.call.watched - 1;
        let path = naming & naming::SECOND;
        if naming == naming::PROGRAM {
            thread.call.watched = 0;
        }
        if thread.call.doom != 0 {
            return 1;
        }
        thread.call.undecided = 0;
        let (Some(process), Some(scratch)) =
            (Process::current(), scratch::CALL_CASES.make(Task::current()))
        else {
            return 1;
        };
        scratch::name_path(scratch, dentry, mount);
        hash_path(scratch);
        if offenders(process, scratch, index, path) == 0 {
            return 0;
        }
        scratch::reopen(process, scratch, 0);
        code::relocate(process, scratch);
        scratch::begin(scratch);
        let slots = offenders(process, scratch, index, path);
        for slot in 0..BINDINGS as u32 {
            add_path_finding(process, scratch, slot, slots);
        }
        let refuses = scratch.verdict.refuses();
        if naming == naming::PERHAPS_NEW {
            // The kernel ignores this refusal if the file is there, and `file_open` judges then.
            thread.call.undecided = refuses.into();
        } else if scratch.verdict.action > thread.call.reported {
            thread.call.reported = scratch.verdict.action;
            scratch::close(scratch);
        }
        refuses.into()
    }
}

global! {
    fn add_path_finding(
        process: &mut Process,
        scratch: &mut Scratch;
        slot: u32,
        slots: u32
    ) -> u32 {
        if slots >> (slot % 8) & 1 != 0 {
            scratch::add_finding(scratch, Rule::Path as u32, process.binding(slot));
        }
        0
    }
}

global! {
    fn hash_path(scratch: &mut Scratch;) -> u32 {
        scratch.path_hash = SEED.load();
        repeat(scratch.load_path(), move |index| {
            scratch.path_hash =
                mix(scratch.path_hash, scratch.path_bytes[at_most(index, TEXT_BYTES - 1)].into());
            true
        });
        0
    }
}

global! {
    /// A bit for each slot whose patterns the scratch's path does not match.
    fn offenders(process: &mut Process, scratch: &mut Scratch; index: u32, path: u32) -> u32 {
        let mut slots = 0;
        for slot in 0..process.count.min(BINDINGS as u32) {
            let binding = process.binding(slot);
            slots |= (offends(scratch, rows::call(binding.profile, index), path) & 1) << slot;
        }
        slots
    }
}

global! {
    fn offends(scratch: &mut Scratch; key: u64, path: u32) -> u32 {
        let Some(row) = state::row(key).filter(|row| row.flags & flag::PATTERNS << (path & 1) != 0)
        else {
            return 0;
        };
        if scratch.query.path.cut != 0 {
            return 1;
        }
        if state::exists(rows::exact_path(key, path, scratch.path_hash)) {
            return 0;
        }
        let wildcards = u32::from(row.wildcards[at_most(path, 1)]);
        scratch.matched = 0;
        let inner = &mut *scratch;
        repeat(wildcards, move |number| {
            match_pattern(inner, rows::wildcard(key, path, number)) == 0
        });
        u32::from(scratch.matched == 0)
    }
}

global! {
    fn match_pattern(scratch: &mut Scratch; key: u64) -> u32 {
        let Some(pattern) = PATTERNS_V1.get(key) else { return 0 };
        scratch.glob = Glob::default();
        let inner = &mut *scratch;
        repeat(glob::STEPS, move |_| {
            let bytes = &inner.path_bytes;
            let length = inner.query.path.length;
            let path = |at| if at < length { bytes[at_most(at, TEXT_BYTES - 1)] } else { 0 };
            let result = inner.glob.step(|at| pattern[at_most(at, NAME_BYTES - 1)], path);
            inner.matched = u64::from(result == Some(true));
            result.is_none()
        });
        scratch.matched as u32
    }
}
