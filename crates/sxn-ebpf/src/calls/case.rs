//! One call's findings, narrowed to one verdict and at most one event.

use sxn_common::NO_USER;
use sxn_common::calls::glob::Glob;
use sxn_common::calls::judge::Call;
use sxn_common::calls::rows::{Binding, needs};
use sxn_common::calls::{NameHasher, Rule};
use sxn_common::control::Counter;
use sxn_common::hash::mix;
use sxn_common::limits::TEXT_BYTES;
use sxn_common::record::Part;
use sxn_common::verdict::{Action, Verdict};

use super::scope;
use super::state::{Process, Range};
use crate::control;
use crate::events::process::{ProcessTexts, describe_process};
use crate::events::{self, Hit};
use crate::kernel::fs::{Dentry, Mount, Place};
use crate::kernel::maps::TaskStorage;
use crate::kernel::memory::copy_bytes;
use crate::kernel::task::{Task, kill_current, now};
use crate::kernel::text::{Bytes, Text};
use crate::policy::{self, Query};

map! {
    pub static CALL_CASES: TaskStorage<Case>;
}

map! {
    /// The path of the file that a case's call comes from.
    static SITE_PATHS: TaskStorage<Text>;
}

/// Also the room for all work that the stack is too small for.
#[repr(C)]
pub struct Case {
    pub hit: Hit,
    pub verdict: Verdict,
    pub call: Call,
    /// Hashes of the process and of the path.
    scene: u64,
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
    pub name: NameHasher,
    pub glob: Glob,
    pub matched: u64,
    pub query: Query,
    process: ProcessTexts,
    path: Text,
    pub path_bytes: [u8; TEXT_BYTES],
}

/// A case about the current process and its call, with no path or site yet.
#[inline(always)]
pub fn open() -> Option<&'static mut Case> {
    let Some(case) = CALL_CASES.make(Task::current()) else {
        control::count(Counter::NoStorage);
        return None;
    };
    (case.query.path, case.path_hash) = (Bytes::NOTHING, 0);
    set_scene(case);
    Some(case)
}

global! {
    fn set_scene(case: &mut Case;) -> u32 {
        let task = Task::current();
        let (registers, header) = (task.registers(), &mut case.hit.header);
        header.call.number = registers.call() as u32;
        header.operation = task.call_index(header.call.number);
        header.call.arguments = registers.arguments(task.in_32_bit_call());
        // Both `syscall` and `int 0x80` take two bytes.
        header.call.address = registers.ip().wrapping_sub(2);
        (header.time, header.victim_uid) = (now(), NO_USER);
        (case.call, case.query.target) = (Call { index: header.operation, ..Call::default() }, Bytes::NOTHING);
        case.scene = describe_process(&mut case.hit, &mut case.process);
        0
    }
}

global! {
    /// Prepares a case that has a path already for findings against the bindings in `slots`. Gives
    /// zero if their policies have just been replaced.
    pub fn reopen(process: &mut Process, case: &mut Case; slots: u32) -> u32 {
        set_scene(case);
        if !case.query.open() {
            return 0;
        }
        let stamp = process.stamp;
        if case.query.table.generation != process.generation {
            (case.slots_before, case.newly_stale) = (process.count, 0);
            scope::bind(process, case, 0);
        }
        if process.stamp == stamp { slots } else { 0 }
    }
}

global! {
    pub fn name_path(case: &mut Case; dentry: u64, mount: u64) -> u32 {
        case.path.clear();
        let span = case.path.path(Place { dentry: Dentry(dentry), mount: Mount(mount) });
        (case.query.path, case.path_hash) = (case.path.bytes(span), dentry);
        0
    }
}

global! {
    pub fn name_site(case: &mut Case;) -> u32 {
        let Some(text) = SITE_PATHS.make(Task::current()) else {
            control::count(Counter::NoStorage);
            return 0;
        };
        text.clear();
        let span = text.path(case.site_place);
        case.query.target = text.bytes(span);
        0
    }
}

impl Case {
    /// Copies the path to `path_bytes`, and gives its length.
    #[inline(always)]
    pub fn load_path(&mut self) -> u32 {
        copy_bytes(&mut self.path_bytes, self.query.path.length, self.query.path.address);
        self.query.path.length
    }
}

#[inline(always)]
pub fn begin(case: &mut Case) {
    (case.verdict, case.hit.header.call.escaped) = (Verdict::default(), 0);
}

/// Adds a violation of a binding's rules.
#[inline(always)]
pub fn accuse(case: &mut Case, rule: u32, binding: &Binding) {
    const SPARED: u32 = needs::STALE | needs::STALE_AUDITS;
    let asked = case.query.policy(binding.policy).map_or(0, |policy| policy.call_action);
    let action = if binding.needs & SPARED == SPARED { Action::Audit as u32 } else { asked };
    accuse_of(case, rule, binding.policy, action);
}

global! {
    pub fn accuse_of(case: &mut Case; rule: u32, policy: u32, action: u32) -> u32 {
        (case.query.rule, case.query.culprit, case.query.ceiling) = (rule, NO_USER, Action::Kill as u32);
        policy::decide_by(&mut case.query, &mut case.hit, policy, action);
        if case.query.verdict.severity() > case.verdict.severity() {
            (case.verdict, case.hit.header.rule) = (case.query.verdict, rule);
            case.query.policy_name(&mut case.hit.header.policy);
        }
        0
    }
}

global! {
    /// Reports the verdict, and kills if it says so.
    pub fn close(case: &mut Case;) -> u32 {
        let (verdict, hit) = (case.verdict, &mut case.hit);
        if verdict.action == Action::Allow as u32 {
            return 0;
        }
        let header = &mut hit.header;
        (header.action, header.would, header.culprit) = (verdict.action, verdict.would, header.euid);
        if verdict.action == Action::Kill as u32 && !kill_current() {
            header.action = if header.call.escaped != 0 { Action::Audit } else { Action::Deny } as u32;
        }
        (header.call.object, header.call.offset) = (case.call.object, case.call.offset);
        hit.texts[Part::Path as usize] = case.query.path;
        hit.texts[Part::Target as usize] = case.query.target;
        let finding = verdict.policy << 12 | verdict.severity() << 8 | header.rule;
        let call = u64::from(finding) << 32 | u64::from(header.operation << 1 | header.call.escaped);
        let site = if header.rule == Rule::Stale as u32 { 0 } else { header.call.address };
        hit.identity = mix(mix(mix(case.scene, call), site), case.path_hash);
        events::report(hit)
    }
}
