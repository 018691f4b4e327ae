//! Taints a process that reads something labelled.

use sxn_common::NO_USER;
use sxn_common::control::Counter;
use sxn_common::secrets::rows::List;
use sxn_common::secrets::spread::tainting;
use sxn_common::secrets::{Deed, Label, Mark, Operation, Rule, Word};
use sxn_common::table::scope_bit;

use super::case::{self, Case};
use super::marks::{LABELS_V1, Stock, TAINTS_V1, account, add_taint, own_taint, word};
use super::patterns::matching;
use super::{heirs, mappings, steps, twins, waiting};
use crate::control;
use crate::kernel::memory::{assign, fetch_or};
use crate::kernel::program::PASS;
use crate::kernel::task::{RESTART, Task};
use crate::kernel::text::Bytes;

#[inline(always)]
pub fn is_labelled(key: u64) -> bool {
    LABELS_V1.get(key).is_some()
}

#[inline(always)]
fn is_new(label: &Label) -> bool {
    let known = own_taint().map_or(0, |taint| taint.mark.policies);
    (label.own | label.derived.policies) & !known != 0
}

/// The label with this key, if the current process lacks any of it.
#[inline(always)]
pub fn news(key: u64) -> Option<&'static Label> {
    let label = LABELS_V1.get(key)?;
    is_new(label).then_some(label)
}

/// The same, or any label if the process has a twin, which must not be given what that is on.
#[inline(always)]
pub fn notable(key: u64) -> Option<&'static Label> {
    let label = LABELS_V1.get(key)?;
    (is_new(label) || twins::own_pair().is_some()).then_some(label)
}

/// Whether `case.thing`, with this label, would taint the process. `case.mark` is then its new taint.
#[inline(always)]
pub fn would_taint(case: &mut Case, own: u64, derived: &Mark) -> bool {
    (case.from, case.carried) = (*derived, 0);
    if !admit(case, own) {
        return false;
    }
    case::describe(case);
    if own != 0 {
        case::find_scopes(case, NO_USER);
    }
    sift(case, own) != 0
}

/// init, the kernel's threads, the daemon, the tracer and keepers are never tainted.
#[inline(always)]
fn admit(case: &Case, own: u64) -> bool {
    let task = Task::current_untyped();
    own | case.from.policies != 0
        && !task.is_unstoppable()
        && u64::from(task.pid()) != word(Word::Daemon)
        && !twins::is_tracer(task)
        && !task.own().is_keepers()
}

global! {
    fn sift(case: &mut Case; own: u64) -> u32 {
        case.bits = 0;
        case.accused = 0;
        case.each_policy(|case, terms| {
            let Some(policy) = case.query.policy(terms.policy).filter(|_| case.is_in_force(terms.policy)) else { return };
            case.bits |= terms.bits;
            if policy.scoped != 0 && !case.query.selects(scope_bit(terms.policy)) {
                case.accused |= terms.bits;
            }
        });
        let (in_force, out_of_scope, program) = (case.bits, case.accused, case.program());
        let asks = own != 0 && case.hit.header.container == 0;
        let trusted = if asks { matching(case, List::TrustedPrograms, program) } else { 0 };
        let (known, by) = own_taint().map_or((0, 0), |taint| (taint.mark.policies, taint.mark.by));
        case.carried = tainting(own, case.from.policies, trusted | out_of_scope) & in_force;
        let new = case.carried & !known;
        if new == 0 {
            return 0;
        }
        if new & !own == 0 {
            case.from = Mark::default();
        }
        let secret = if case.from.secret == 0 { case.thing.key } else { case.from.secret };
        let by = case.process().actor(by as u32);
        case.mark = Mark { policies: new, step: case.from.step, secret, by: by.into() };
        case.from.secret = secret;
        if !case.process().may_take(case.from.by as u32) {
            case.accuse(Rule::Spread, Operation::Read, new);
        } else if known == 0 && !Stock::Taints.has_room(account(by)) {
            case.accuse(Rule::Quota, Operation::Read, new);
        }
        1
    }
}

global! {
    /// Adds `case.mark` to the taint of the process that `task` is in.
    fn taint(; task: u64) -> u32 {
        let Some(case) = case::stored() else { return 0 };
        let (task, mark, draft) = (Task::<false>(task), &case.mark, &mut case.taint);
        (draft.mark, draft.started) = (*mark, task.leader().start_time());
        draft.account = account(mark.by as u32).into();
        if add_taint(task.pid(), draft) {
            return 0;
        }
        if let Some(taint) = TAINTS_V1.get(task.pid()) {
            (taint.mark.step, taint.mark.secret, taint.mark.by) = (mark.step, mark.secret, mark.by);
            fetch_or(&mut taint.mark.policies, mark.policies);
        } else {
            control::count(Counter::Unfollowed);
        }
        0
    }
}

global! {
    /// A debugger can read all that its tracee has.
    fn taint_current(case: &mut Case;) -> u32 {
        case.mark.step = steps::tell(case, Deed::Read as u32);
        let task = Task::current_untyped();
        taint(task.0);
        if task.traced() != 0 && !twins::is_tracer(task.tracer()) {
            taint(task.tracer().0);
        }
        0
    }
}

/// Taints the process as `would_taint` has found, where nothing can be refused.
#[inline(always)]
pub fn take(case: &mut Case) {
    case.rule = 0;
    taint_current(case);
    mappings::label_all(case);
}

/// The process is about to read `case.thing`, which has this label.
#[inline(always)]
pub fn read(case: &mut Case, own: u64, derived: &Mark) -> u32 {
    let is_new = would_taint(case, own, derived);
    twins::note_read(case, own);
    if !is_new {
        return PASS;
    }
    if case.rule == 0 && twins::hold(case, 0) != PASS {
        return RESTART;
    }
    assign(&mut case.source, &case.thing);
    let mut error = if case.rule == 0 { mappings::examine_all(case) } else { PASS };
    if error == PASS {
        error = case.judge();
    }
    if error == PASS {
        assign(&mut case.thing, &case.source);
        case.path = Bytes::NOTHING;
        take(case);
    }
    error
}

/// Brings the process's taint up to date with what has reached it past every hook. That comes before
/// any output.
#[inline(always)]
pub fn catch_up() -> u32 {
    heirs::catch_up();
    waiting::catch_up();
    mappings::catch_up()
}

/// The same as [`read`] when it has the data already.
#[inline(always)]
pub fn has_read(case: &mut Case, own: u64, derived: &Mark) -> u32 {
    let is_new = would_taint(case, own, derived);
    twins::note_read(case, own);
    if is_new {
        twins::hold(case, 1);
        take(case);
    }
    PASS
}
