//! One call's findings, narrowed to one verdict and at most one event.

use sxn_common::NO_USER;
use sxn_common::calls::glob::Glob;
use sxn_common::calls::judge::CallAttempt;
use sxn_common::calls::rows::{Binding, needs};
use sxn_common::calls::{NameHasher, Rule};
use sxn_common::control::Counter;
use sxn_common::hash::mix;
use sxn_common::limits::TEXT_BYTES;
use sxn_common::record::Part;
use sxn_common::verdict::{Action, Verdict};

use super::state::{Process, Range};
use super::{scope, updates};
use crate::control;
use crate::events::process::{ProcessTexts, describe_process};
use crate::events::{self, Hit};
use crate::kernel::clock::now;
use crate::kernel::fs::{Dentry, Mount, Place};
use crate::kernel::maps::TaskStorage;
use crate::kernel::memory::copy_bytes;
use crate::kernel::signals::kill_current;
use crate::kernel::task::Task;
use crate::kernel::text::{Bytes, Text};
use crate::policy::{self, Query};

map! {
    pub static CALL_CASES: TaskStorage<Scratch>;
}

map! {
    /// The path of the file that a scratch's call comes from.
    static SITE_PATHS: TaskStorage<Text>;
}

/// Also the room for all work that the stack is too small for.
#[repr(C)]
pub struct Scratch {
    pub hit: Hit,
    pub verdict: Verdict,
    pub call: CallAttempt,
    /// Hashes of the process and of the path.
    dedup_key: u64,
    pub path_hash: u64,
    /// While binding: the count, needs and stamp so far, the count before, and a bit for each slot
    /// that has turned out stale.
    pub bound: Binding,
    pub slots_before: u32,
    pub newly_stale: u32,
    /// Set when `range` holds the area of the call's site.
    pub area: u64,
    pub range: Range,
    pub site_place: Place,
    /// Set when that area's file is one that others than root can change.
    pub is_site_foreign: u64,
    pub name: NameHasher,
    pub glob: Glob,
    pub matched: u64,
    pub query: Query,
    process: ProcessTexts,
    path: Text,
    pub path_bytes: [u8; TEXT_BYTES],
}

/// A scratch about the current process and its call, with no path or site yet.
#[inline(always)]
pub fn open() -> Option<&'static mut Scratch> {
    let Some(scratch) = CALL_CASES.make(Task::current()) else {
        control::count(Counter::NoStorage);
        return None;
    };
    scratch.query.path = Bytes::NOTHING;
    scratch.path_hash = 0;
    set_dedup_key(scratch);
    Some(scratch)
}

global! {
    fn set_dedup_key(scratch: &mut Scratch;) -> u32 {
        let task = Task::current();
        let registers = task.registers();
        let header = &mut scratch.hit.header;
        header.call.number = registers.call() as u32;
        header.operation = task.call_index(header.call.number);
        header.call.arguments = registers.arguments(task.in_32_bit_call());
        // Both `syscall` and `int 0x80` take two bytes.
        header.call.address = registers.ip().wrapping_sub(2);
        header.time = now();
        header.victim_uid = NO_USER;
        scratch.call = CallAttempt { index: header.operation, ..CallAttempt::default() };
        scratch.query.target = Bytes::NOTHING;
        scratch.is_site_foreign = 0;
        scratch.dedup_key = describe_process(&mut scratch.hit, &mut scratch.process);
        0
    }
}

global! {
    /// Prepares a scratch that has a path already for findings against the bindings in `slots`.
    /// Gives zero if their policies have just been replaced.
    pub fn reopen(process: &mut Process, scratch: &mut Scratch; slots: u32) -> u32 {
        set_dedup_key(scratch);
        if !scratch.query.open() {
            return 0;
        }
        let stamp = process.stamp;
        if scratch.query.table.generation != process.generation {
            scratch.slots_before = process.count;
            scratch.newly_stale = 0;
            scope::bind(process, scratch, 0);
        }
        if process.stamp == stamp { slots } else { 0 }
    }
}

global! {
    pub fn name_path(scratch: &mut Scratch; dentry: u64, mount: u64) -> u32 {
        scratch.path.clear();
        let span = scratch.path.path(Place { dentry: Dentry(dentry), mount: Mount(mount) });
        scratch.query.path = scratch.path.bytes(span);
        scratch.path_hash = dentry;
        0
    }
}

global! {
    pub fn name_site(scratch: &mut Scratch;) -> u32 {
        let Some(text) = SITE_PATHS.make(Task::current()) else {
            control::count(Counter::NoStorage);
            return 0;
        };
        text.clear();
        let span = text.path(scratch.site_place);
        scratch.query.target = text.bytes(span);
        0
    }
}

impl Scratch {
    /// Copies the path to `path_bytes`, and gives its length.
    #[inline(always)]
    pub fn load_path(&mut self) -> u32 {
        copy_bytes(&mut self.path_bytes, self.query.path.length, self.query.path.address);
        self.query.path.length
    }
}

#[inline(always)]
pub fn begin(scratch: &mut Scratch) {
    scratch.verdict = Verdict::default();
    scratch.hit.header.call.escaped = 0;
}

/// Adds a violation of a binding's rules.
#[inline(always)]
pub fn add_finding(scratch: &mut Scratch, rule: u32, binding: &Binding) {
    const SPARED: u32 = needs::STALE | needs::STALE_AUDITS;
    let asked = scratch.query.policy(binding.policy).map_or(0, |policy| policy.call_action);
    let is_spared = binding.needs & SPARED == SPARED || updates::excuses(binding, scratch, rule);
    let action = if is_spared { Action::Audit as u32 } else { asked };
    add_finding_of(scratch, rule, binding.policy, action);
}

global! {
    pub fn add_finding_of(scratch: &mut Scratch; rule: u32, policy: u32, action: u32) -> u32 {
        scratch.query.rule = rule;
        scratch.query.culprit = NO_USER;
        scratch.query.ceiling = Action::Kill as u32;
        policy::decide_by(&mut scratch.query, &mut scratch.hit, policy, action);
        if scratch.query.verdict.severity() > scratch.verdict.severity() {
            scratch.verdict = scratch.query.verdict;
            scratch.hit.header.rule = rule;
            scratch.query.policy_name(&mut scratch.hit.header.policy);
        }
        0
    }
}

global! {
    /// Reports the verdict, and kills if it says so.
    pub fn close(scratch: &mut Scratch;) -> u32 {
        let verdict = scratch.verdict;
        let hit = &mut scratch.hit;
        if verdict.action == Action::Allow as u32 {
            return 0;
        }
        let header = &mut hit.header;
        header.action = verdict.action;
        header.would = verdict.would;
        header.culprit = header.euid;
        if verdict.action == Action::Kill as u32 && !kill_current() {
            header.action =
                if header.call.escaped != 0 { Action::Audit } else { Action::Deny } as u32;
        }
        header.call.object = scratch.call.object;
        header.call.offset = scratch.call.offset;
        hit.texts[Part::Path as usize] = scratch.query.path;
        hit.texts[Part::Target as usize] = scratch.query.target;
        let finding = verdict.policy << 12 | verdict.severity() << 8 | header.rule;
        let call =
            u64::from(finding) << 32 | u64::from(header.operation << 1 | header.call.escaped);
        let site = if header.rule == Rule::Stale as u32 { 0 } else { header.call.address };
        hit.identity = mix(mix(mix(scratch.dedup_key, call), site), scratch.path_hash);
        events::report(hit)
    }
}
