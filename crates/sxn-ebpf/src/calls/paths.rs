//! Matches the objects that a call names against its patterns.

use sxn_common::calls::Rule;
use sxn_common::calls::glob::{self, Glob};
use sxn_common::calls::rows::{self, flag};
use sxn_common::hash::mix;
use sxn_common::limits::{ALL_WILDCARDS, BINDINGS, NAME_BYTES, TEXT_BYTES};

use super::case::{self, Case};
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
        let Some(thread) = Thread::armed().filter(|thread| thread.call.watched != 0) else { return 0 };
        let (index, path) = (thread.call.watched - 1, naming & naming::SECOND);
        if naming == naming::PROGRAM {
            thread.call.watched = 0;
        }
        if thread.call.doom != 0 {
            return 1;
        }
        thread.call.undecided = 0;
        let (Some(process), Some(case)) = (Process::current(), case::CALL_CASES.make(Task::current())) else {
            return 1;
        };
        case::name_path(case, dentry, mount);
        hash_path(case);
        if offenders(process, case, index, path) == 0 {
            return 0;
        }
        case::reopen(process, case, 0);
        code::relocate(process, case);
        case::begin(case);
        let slots = offenders(process, case, index, path);
        for slot in 0..BINDINGS as u32 {
            accuse_path(process, case, slot, slots);
        }
        let refuses = case.verdict.refuses();
        if naming == naming::PERHAPS_NEW {
            // The kernel ignores this refusal if the file is there, and `file_open` judges then.
            thread.call.undecided = refuses.into();
        } else if case.verdict.action > thread.call.reported {
            thread.call.reported = case.verdict.action;
            case::close(case);
        }
        refuses.into()
    }
}

global! {
    fn accuse_path(process: &mut Process, case: &mut Case; slot: u32, slots: u32) -> u32 {
        if slots >> (slot % 8) & 1 != 0 {
            case::accuse(case, Rule::Path as u32, process.binding(slot));
        }
        0
    }
}

global! {
    fn hash_path(case: &mut Case;) -> u32 {
        case.path_hash = SEED.load();
        repeat(case.load_path(), move |index| {
            case.path_hash = mix(case.path_hash, case.path_bytes[at_most(index, TEXT_BYTES - 1)].into());
            true
        });
        0
    }
}

global! {
    /// A bit for each slot whose patterns the case's path does not match.
    fn offenders(process: &mut Process, case: &mut Case; index: u32, path: u32) -> u32 {
        let mut slots = 0;
        for slot in 0..process.count.min(BINDINGS as u32) {
            let binding = process.binding(slot);
            slots |= (offends(case, rows::call(binding.profile, index), path) & 1) << slot;
        }
        slots
    }
}

global! {
    fn offends(case: &mut Case; key: u64, path: u32) -> u32 {
        let Some(row) = state::row(key).filter(|row| row.flags & flag::PATTERNS << (path & 1) != 0) else {
            return 0;
        };
        if case.query.path.cut != 0 {
            return 1;
        }
        if state::exists(rows::exact_path(key, path, case.path_hash)) {
            return 0;
        }
        let wildcards = u32::from(row.wildcards[at_most(path, 1)]);
        case.matched = 0;
        let inner = &mut *case;
        repeat(wildcards, move |number| match_pattern(inner, rows::wildcard(key, path, number)) == 0);
        u32::from(case.matched == 0)
    }
}

global! {
    fn match_pattern(case: &mut Case; key: u64) -> u32 {
        let Some(pattern) = PATTERNS_V1.get(key) else { return 0 };
        case.glob = Glob::default();
        let inner = &mut *case;
        repeat(glob::STEPS, move |_| {
            let (bytes, length) = (&inner.path_bytes, inner.query.path.length);
            let path = |at| if at < length { bytes[at_most(at, TEXT_BYTES - 1)] } else { 0 };
            let result = inner.glob.step(|at| pattern[at_most(at, NAME_BYTES - 1)], path);
            inner.matched = u64::from(result == Some(true));
            result.is_none()
        });
        case.matched as u32
    }
}
