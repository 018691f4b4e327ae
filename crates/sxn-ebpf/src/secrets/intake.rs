//! Taints a process that reads something labelled.

use sxn_common::NO_USER;
use sxn_common::control::Counter;
use sxn_common::secrets::spread::tainting;
use sxn_common::secrets::{Deed, Label, Mark, Object, Operation, Rule, Taint, Word};
use sxn_common::table::scope_bit;

use super::marks::{LABELS_V1, Stock, TAINTS_V1, account, add_taint, own_taint, word};
use super::scratch::{self, Scratch, Stances};
use super::{heirs, mappings, servers, steps, trust, twins, waiting};
use crate::control;
use crate::kernel::memory::{assign, fetch_or};
use crate::kernel::program::PASS;
use crate::kernel::signals::RESTART;
use crate::kernel::task::Task;
use crate::kernel::text::Bytes;

#[inline(always)]
pub fn is_labelled(key: u64) -> bool {
    LABELS_V1.get(key).is_some()
}

/// Whether a read would add to the process's taint, or make it more than its user's own.
#[inline(always)]
fn is_new(label: &Label) -> bool {
    let policies = label.own | label.derived.policies;
    let Some(Taint { mark, .. }) = own_taint() else { return policies != 0 };
    let is_own = (label.own == 0 || label.account == mark.by) && label.derived.belongs_to(mark.by);
    policies & !mark.policies != 0 || mark.is_own != 0 && !is_own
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

/// Whether `scratch.thing`, with this label, would taint the process. `scratch.mark` is then its
/// new taint. There can be a finding either way.
#[inline(always)]
pub fn would_taint(scratch: &mut Scratch, own: u64, derived: &Mark) -> bool {
    scratch.from = *derived;
    scratch.carried = 0;
    if !admit(scratch, own) {
        return false;
    }
    scratch::describe(scratch);
    if own != 0 {
        scratch::find_scopes(scratch, NO_USER);
    }
    sift(scratch, own);
    weigh(scratch, own) != 0
}

/// init, the kernel's threads, the daemon, the tracer and keepers are never tainted.
#[inline(always)]
fn admit(scratch: &Scratch, own: u64) -> bool {
    let task = Task::current_untyped();
    own | scratch.from.policies != 0
        && !task.is_unstoppable()
        && u64::from(task.pid()) != word(Word::Daemon)
        && !twins::is_tracer(task)
        && !task.own().is_keepers()
}

global! {
    /// Sets `scratch.carried`, and adds a finding if the process may not have `scratch.thing`.
    fn sift(scratch: &mut Scratch; own: u64) -> u32 {
        scratch.stances = Stances::default();
        scratch.each_policy(|scratch, terms| {
            let Some(policy) = scratch.query.policy(terms.policy) else { return };
            if !scratch.is_in_force(terms.policy) {
                return;
            }
            let is_in_scope = policy.scoped == 0 || scratch.query.selects(scope_bit(terms.policy));
            let stances = &mut scratch.stances;
            stances.in_force |= terms.bits;
            stances.out_of_scope |= terms.bits * u64::from(!is_in_scope);
            stances.guarding |= terms.bits * u64::from(terms.guards);
            stances.refusing_servers |= terms.bits * u64::from(terms.refuses_servers);
        });
        let excused = scratch.from.policies * u64::from(scratch.from.is_from_trusted);
        let trusted = trust::trusted_by(scratch, (own | excused) & scratch.stances.in_force);
        let Stances { in_force, out_of_scope, guarding, .. } = scratch.stances;
        let spared = trusted | out_of_scope;
        let derived = scratch.from.policies & !(excused & trusted);
        scratch.carried = tainting(own, derived, spared | guarding) & in_force;
        let guarded = own & guarding & !spared;
        if guarded != 0 {
            scratch.mark = Mark { policies: guarded, secret: scratch.thing.key, ..Mark::default() };
            scratch.add_finding(Rule::Guard, Operation::Open, guarded);
        }
        0
    }
}

global! {
    /// Makes `scratch.mark` of what is new to the process in `scratch.carried`. Gives whether there
    /// is any, and adds a finding if the process must not be tainted.
    fn weigh(scratch: &mut Scratch; own: u64) -> u32 {
        if scratch.carried == 0 {
            return 0;
        }
        let taint = own_taint();
        let known = taint.as_ref().map_or(0, |taint| taint.mark.policies);
        let by = scratch.process().actor(taint.as_ref().map_or(0, |taint| taint.mark.by));
        let is_owner = own == 0 || scratch.thing.owner == by;
        let is_own = u16::from(by != 0 && is_owner && scratch.from.belongs_to(by));
        if let Some(taint) = taint {
            taint.mark.is_own &= is_own;
        }
        let new = scratch.carried & !known;
        if new == 0 {
            return 0;
        }
        if new & !own == 0 {
            scratch.from = Mark::default();
        }
        let secret = if scratch.from.secret == 0 { scratch.thing.key } else { scratch.from.secret };
        let step = scratch.from.step;
        scratch.mark = Mark { policies: new, step, secret, by, is_own, is_from_trusted: 0 };
        scratch.from.secret = secret;
        let refusing = new & scratch.stances.refusing_servers;
        let is_file = scratch.thing.object == Object::File as u32;
        if scratch.rule != 0 {
            return 1;
        } else if !scratch.process().may_take(scratch.from.by) {
            scratch.add_finding(Rule::Spread, Operation::Read, new);
        } else if known == 0 && !Stock::Taints.has_room(account(by)) {
            scratch.add_finding(Rule::Quota, Operation::Read, new);
        } else if is_file && refusing != 0 && servers::is_server() != 0 {
            scratch.add_finding(Rule::Leak, Operation::Open, refusing);
        }
        1
    }
}

global! {
    /// Adds `scratch.mark` to the taint of the process that `task` is in.
    fn taint(; task: u64) -> u32 {
        let Some(scratch) = scratch::stored() else { return 0 };
        let task = Task::<false>(task);
        let mark = &scratch.mark;
        let draft = &mut scratch.taint;
        draft.mark = *mark;
        draft.started = task.leader().start_time();
        draft.account = account(mark.by).into();
        if add_taint(task.pid(), draft) {
            return 0;
        }
        if let Some(taint) = TAINTS_V1.get(task.pid()) {
            taint.mark.step = mark.step;
            taint.mark.secret = mark.secret;
            taint.mark.is_own &= mark.is_own & u16::from(taint.mark.by == mark.by);
            taint.mark.by = mark.by;
            fetch_or(&mut taint.mark.policies, mark.policies);
        } else {
            control::count(Counter::Unfollowed);
        }
        0
    }
}

global! {
    /// A debugger can read all that its tracee has.
    fn taint_current(scratch: &mut Scratch;) -> u32 {
        scratch.mark.step = steps::tell(scratch, Deed::Read as u32);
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
pub fn take(scratch: &mut Scratch) {
    scratch.rule = 0;
    taint_current(scratch);
    mappings::label_all(scratch);
}

/// The process is about to read `scratch.thing`, which has this label.
#[inline(always)]
pub fn read(scratch: &mut Scratch, own: u64, derived: &Mark) -> u32 {
    let is_new = would_taint(scratch, own, derived);
    twins::note_read(scratch, own);
    if !is_new {
        return scratch.judge();
    }
    if scratch.rule == 0 && twins::hold(scratch, 0) != PASS {
        return RESTART;
    }
    assign(&mut scratch.source, &scratch.thing);
    if scratch.rule == 0 {
        mappings::examine_all(scratch);
    }
    let error = scratch.judge();
    if error == PASS {
        assign(&mut scratch.thing, &scratch.source);
        scratch.path = Bytes::NOTHING;
        take(scratch);
        if own_taint().is_none() {
            return scratch::no_memory();
        }
    }
    error
}

/// Brings the process's taint up to date with what has reached it past every hook. That comes
/// before any output.
#[inline(always)]
pub fn catch_up() -> u32 {
    let error = heirs::catch_up_or_refuse();
    if error != PASS {
        return error;
    }
    waiting::catch_up();
    mappings::catch_up()
}

/// The same as [`read`] when it has the data already.
#[inline(always)]
pub fn has_read(scratch: &mut Scratch, own: u64, derived: &Mark) -> u32 {
    let is_new = would_taint(scratch, own, derived);
    twins::note_read(scratch, own);
    if is_new {
        twins::hold(scratch, 1);
        take(scratch);
    }
    PASS
}
