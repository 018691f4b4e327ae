//! One operation's findings, narrowed to one verdict and at most one event.

use aya_log_ebpf::debug;
use sxn_common::control::{Counter, Word};
use sxn_common::hash::mix;
use sxn_common::races::Rule;
use sxn_common::record::Part;
use sxn_common::verdict::{Action, Verdict};
use sxn_common::{NO_USER, PROOF_USER};

use super::judge::Attempt;
use crate::control;
use crate::events::process::{ProcessTexts, describe_process};
use crate::events::{self, Hit};
use crate::kernel::fs::Place;
use crate::kernel::maps::TaskStorage;
use crate::kernel::program::{ALLOW, REFUSE};
use crate::kernel::task::{Task, kill_current, now};
use crate::kernel::text::{Bytes, Text};
use crate::policy::{self, Query};

map! {
    static CASES: TaskStorage<Case>;
}

#[repr(C)]
pub struct Case {
    /// Describes the strictest finding so far.
    pub hit: Hit,
    verdict: Verdict,
    /// A hash of the link that the next finding is about.
    link_hash: u32,
    /// A hash of the process, the operation and the object.
    scene: u64,
    query: Query,
    process: ProcessTexts,
    object: Text,
}

/// What became of an operation: it passed, only audit mode spared it, or it was refused.
#[derive(Clone, Copy, PartialEq)]
pub struct Outcome(pub u32);

impl Outcome {
    pub const PASSED: Self = Self(0);
    const REFUSED: Self = Self(2);

    #[inline(always)]
    pub fn would_refuse(self) -> bool {
        self != Self::PASSED
    }

    #[inline(always)]
    pub fn result(self) -> i32 {
        if self == Self::REFUSED { REFUSE } else { ALLOW }
    }
}

/// The case of `attempt`, opened at its first finding.
#[inline(always)]
pub fn open(attempt: &mut Attempt) -> Option<&'static mut Case> {
    let Some(case) = CASES.make(Task::current()) else {
        control::count(Counter::NoStorage);
        return None;
    };
    if attempt.accused == 0 {
        attempt.accused = 1;
        set_scene(case, attempt);
    }
    Some(case)
}

global! {
    fn set_scene(case: &mut Case, attempt: &mut Attempt;) -> u32 {
        case.verdict = Verdict::default();
        let header = &mut case.hit.header;
        (header.time, header.operation, header.victim_uid) = (now(), attempt.operation, NO_USER);
        let dentry = if attempt.entry.is_null() { attempt.object.dentry } else { attempt.entry };
        case.object.clear();
        let span = case.object.path(Place { dentry, ..attempt.object });
        case.query.target = case.object.bytes(span);
        (case.query.path, case.link_hash) = (case.query.target, 0);
        let process = describe_process(&mut case.hit, &mut case.process);
        case.scene = mix(mix(mix(process, attempt.operation.into()), dentry.parent().0), dentry.name_hash().into());
        0
    }
}

impl Case {
    /// Says which link the next findings are about. With none, they are about the object.
    #[inline(always)]
    pub fn name_link(&mut self, link: Bytes, hash: u32) {
        self.query.path = if link.length | link.cut == 0 { self.query.target } else { link };
        self.link_hash = hash;
    }

    /// For a new link: the object is the link, and `target` is what it says.
    #[inline(always)]
    pub fn name_target(&mut self, target: Bytes) {
        self.query.target = target;
    }

    #[inline(always)]
    fn outcome(&self) -> Outcome {
        Outcome(u32::from(self.verdict.would_refuse()) + u32::from(self.verdict.refuses()))
    }
}

global! {
    /// Adds a finding, which can bear at most the action `ceiling`.
    pub fn accuse(case: &mut Case; rule: u32, culprit: u32, ceiling: u32) -> u32 {
        (case.query.rule, case.query.culprit, case.query.ceiling) = (rule, culprit, ceiling);
        if culprit != PROOF_USER {
            policy::decide(&mut case.query, &mut case.hit);
        } else if control::holds(Word::Prover) && rule <= Rule::Swap as u32 {
            case.query.verdict = Verdict { action: Action::Deny as u32, would: Action::Deny as u32, policy: 0 };
        } else {
            return 0;
        }
        // Among equals the earlier rule wins, and then the later link, which is nearer the target.
        let (new, old) = (case.query.verdict.severity(), case.verdict.severity());
        if new > old || new == old && case.query.rule <= case.hit.header.rule {
            adopt(case);
        }
        0
    }
}

global! {
    fn adopt(case: &mut Case;) -> u32 {
        let (query, hit) = (&case.query, &mut case.hit);
        case.verdict = query.verdict;
        (hit.header.rule, hit.header.culprit) = (query.rule, query.culprit);
        (hit.header.action, hit.header.would) = (query.verdict.action, query.verdict.would);
        hit.texts[Part::Path as usize] = query.path;
        hit.texts[Part::Target as usize] = query.target;
        query.policy_name(&mut hit.header.policy);
        let finding = query.verdict.policy << 8 | query.verdict.severity() << 4 | query.rule;
        let link = u64::from(query.culprit) << 32 | u64::from(case.link_hash);
        hit.identity = mix(mix(case.scene, link), finding.into());
        0
    }
}

/// What [`close`] will do.
#[inline(always)]
pub fn pending_outcome() -> Outcome {
    CASES.of(Task::current()).map_or(Outcome::PASSED, |case| case.outcome())
}

global! {
    /// Reports the verdict, kills if it says so, and gives the [`Outcome`]. When `quiet`, only a
    /// refusal is reported.
    pub fn close(; quiet: u32) -> u32 {
        let Some(case) = CASES.of(Task::current()) else { return 0 };
        let header = &mut case.hit.header;
        debug!((), "race rule {} against uid {}: action {}", header.rule, header.culprit, case.verdict.action);
        if case.verdict.action == Action::Kill as u32 && !kill_current() {
            header.action = Action::Deny as u32;
        }
        let audits = case.verdict.action != 0 && quiet == 0 && control::holds(Word::Reporter);
        if header.culprit != PROOF_USER && (audits || case.verdict.refuses()) {
            events::report(&mut case.hit);
        }
        case.outcome().0
    }
}
