//! One operation's findings, narrowed to one verdict and at most one event.

use aya_log_ebpf::debug;
use sxn_common::control::{Counter, Word};
use sxn_common::hash::mix;
use sxn_common::races::Rule;
use sxn_common::races::charge::Charge;
use sxn_common::record::Part;
use sxn_common::verdict::{Action, Verdict};
use sxn_common::{NO_USER, PROOF_USER};

use super::judge::Attempt;
use crate::control;
use crate::events::process::{ProcessTexts, describe_process};
use crate::events::{self, Hit};
use crate::kernel::clock::now;
use crate::kernel::fs::Place;
use crate::kernel::maps::TaskStorage;
use crate::kernel::program::{ALLOW, REFUSE};
use crate::kernel::signals::kill_current;
use crate::kernel::task::Task;
use crate::kernel::text::{Bytes, Text};
use crate::policy::{self, Query};

map! {
    static SCRATCH: TaskStorage<Scratch>;
}

#[repr(C)]
pub struct Scratch {
    /// Describes the strictest finding so far.
    pub hit: Hit,
    verdict: Verdict,
    /// A hash of the link that the next finding is about.
    link_hash: u32,
    /// What its culprit is under.
    pub charge: Charge,
    /// A hash of the process, the operation and the object.
    dedup_key: u64,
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

/// The scratch of `attempt`, opened at its first finding.
#[inline(always)]
pub fn open(attempt: &mut Attempt) -> Option<&'static mut Scratch> {
    let Some(scratch) = SCRATCH.make(Task::current()) else {
        control::count(Counter::NoStorage);
        return None;
    };
    if attempt.has_finding == 0 {
        attempt.has_finding = 1;
        set_dedup_key(scratch, attempt);
    }
    Some(scratch)
}

global! {
    fn set_dedup_key(scratch: &mut Scratch, attempt: &mut Attempt;) -> u32 {
        scratch.verdict = Verdict::default();
        let header = &mut scratch.hit.header;
        header.time = now();
        header.operation = attempt.operation;
        header.victim_uid = NO_USER;
        let dentry = if attempt.entry.is_null() { attempt.object.dentry } else { attempt.entry };
        scratch.object.clear();
        let span = scratch.object.path(Place { dentry, ..attempt.object });
        scratch.query.target = scratch.object.bytes(span);
        scratch.query.path = scratch.query.target;
        scratch.link_hash = 0;
        scratch.charge = Charge(0);
        let process = describe_process(&mut scratch.hit, &mut scratch.process);
        scratch.dedup_key = mix(
            mix(mix(process, attempt.operation.into()), dentry.parent().0),
            dentry.name_hash().into(),
        );
        0
    }
}

impl Scratch {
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
    pub fn add_finding(scratch: &mut Scratch; rule: u32, culprit: u32, ceiling: u32) -> u32 {
        scratch.query.rule = rule;
        scratch.query.culprit = culprit;
        scratch.query.ceiling = ceiling;
        if culprit != PROOF_USER {
            policy::decide(&mut scratch.query, &mut scratch.hit);
        } else if control::holds(Word::Prover) && rule <= Rule::Swap as u32 {
            scratch.query.verdict =
                Verdict { action: Action::Deny as u32, would: Action::Deny as u32, policy: 0 };
        } else {
            return 0;
        }
        // Among equals the earlier rule wins, and then the later link, which is nearer the target.
        let new = scratch.query.verdict.severity();
        let old = scratch.verdict.severity();
        if new > old || new == old && scratch.query.rule <= scratch.hit.header.rule {
            adopt(scratch);
        }
        0
    }
}

global! {
    fn adopt(scratch: &mut Scratch;) -> u32 {
        let query = &scratch.query;
        let hit = &mut scratch.hit;
        scratch.verdict = query.verdict;
        hit.header.rule = query.rule;
        hit.header.culprit = query.culprit;
        hit.header.set_route_and_depth(scratch.charge.route(), scratch.charge.depth());
        hit.header.action = query.verdict.action;
        hit.header.would = query.verdict.would;
        hit.texts[Part::Path as usize] = query.path;
        hit.texts[Part::Target as usize] = query.target;
        query.policy_name(&mut hit.header.policy);
        let finding = query.verdict.policy << 8 | query.verdict.severity() << 4 | query.rule;
        let link = u64::from(query.culprit) << 32 | u64::from(scratch.link_hash);
        hit.identity = mix(mix(scratch.dedup_key, link), finding.into());
        0
    }
}

/// What [`close`] will do.
#[inline(always)]
pub fn pending_outcome() -> Outcome {
    SCRATCH.of(Task::current()).map_or(Outcome::PASSED, |scratch| scratch.outcome())
}

global! {
    /// Reports the verdict, kills if it says so, and gives the [`Outcome`]. When `quiet`, only a
    /// refusal is reported.
    pub fn close(; quiet: u32) -> u32 {
        let Some(scratch) = SCRATCH.of(Task::current()) else { return 0 };
        let header = &mut scratch.hit.header;
        debug!(
            (),
            "race rule {} against uid {}: action {}",
            header.rule,
            header.culprit,
            scratch.verdict.action
        );
        if scratch.verdict.action == Action::Kill as u32 && !kill_current() {
            header.action = Action::Deny as u32;
        }
        let audits = scratch.verdict.action != 0 && quiet == 0 && control::holds(Word::Reporter);
        if header.culprit != PROOF_USER && (audits || scratch.verdict.refuses()) {
            events::report(&mut scratch.hit);
        }
        scratch.outcome().0
    }
}
