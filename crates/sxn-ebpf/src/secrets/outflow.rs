//! Labels what a tainted process writes on this machine, or finds that it must not write there.

use sxn_common::control::Counter;
use sxn_common::secrets::rows::List;
use sxn_common::secrets::spread::may_label;
use sxn_common::secrets::{Deed, Label, Mark, Object, Operation, Rule, Word};

use super::case::{self, Case};
use super::marks::{LABELS_V1, Stock, account, add_label, is_holdable, raise};
use super::patterns::matching;
use super::{steps, twins, views, waiting};
use crate::control;
use crate::kernel::fs::{FILE_TYPE, Inode, REGULAR};
use crate::kernel::memory::{copy, fetch_or};
use crate::kernel::program::PASS;

/// Counts a flow that could be neither followed nor refused.
#[inline(always)]
pub fn unfollowed() -> u32 {
    control::count(Counter::Unfollowed);
    PASS
}

/// The label of `case.thing`, made if it has none and `uid` has room.
#[inline(always)]
pub fn label_of(case: &mut Case, uid: u32) -> Option<&'static mut Label> {
    make_label(uid);
    LABELS_V1.get(case.thing.key)
}

global! {
    fn make_label(; uid: u32) -> u32 {
        let Some(case) = case::stored() else { return 0 };
        let (thing, draft, account) = (&case.thing, &mut case.label, account(uid));
        if LABELS_V1.get(thing.key).is_none() && Stock::Labels.has_room(account) {
            copy(bytemuck::bytes_of_mut(draft), 0);
            (draft.identity, draft.object, draft.account) = (thing.identity, thing.object, account);
            add_label(thing.key, draft);
        }
        0
    }
}

/// Those who have a file mapped see what is written there, with no call.
#[inline(always)]
pub fn alert_mappers(case: &Case) {
    if case.thing.object == Object::File as u32
        && Inode::<false>(case.thing.inner).pages().mappings() != 0
    {
        raise(Word::MappingEpoch);
    }
}

global! {
    /// `case.mark` is about to go to `case.thing`. Gives the policies to label that with, and accuses.
    pub fn examine(case: &mut Case;) -> u64 {
        let writer = twins::own_pair().map_or(0, |pair| {
            pair.target = case.thing.key;
            pair.pid
        });
        let mut label = LABELS_V1.get(case.thing.key);
        if let Some(label) = label.as_mut().filter(|label| label.sole != writer) {
            label.sole = 0;
        }
        let mut policies = case.mark.policies & !label.as_ref().map_or(0, |label| label.derived.policies);
        if policies == 0 {
            return 0;
        }
        case::describe(case);
        case::name(case);
        policies &= !matching(case, List::Sinks, case.path);
        if policies == 0 {
            return 0;
        }
        let (inode, actor) = (Inode::<false>(case.thing.inner), case.process().actor(case.mark.by as u32));
        let is_file = case.thing.object == Object::File as u32;
        if is_file && (inode.mode() & FILE_TYPE != REGULAR || !is_holdable(inode)) {
            case.accuse(Rule::Leak, Operation::Write, policies);
            return 0;
        }
        // A server's workers share memory that it has made as root.
        let is_memory = is_file && case.path.length == 0;
        if !is_memory && !may_label(actor, case.thing.owner) {
            // The copy inherits its label when it is opened.
            if is_file && views::is_being_copied(inode) {
                return 0;
            }
            case.accuse(Rule::Spread, Operation::Write, policies);
        } else if label.as_ref().is_some_and(|label| label.is_spliced != 0) {
            case.accuse(Rule::Route, Operation::Write, policies);
        } else if label.is_none() && !Stock::Labels.has_room(account(actor)) {
            case.accuse(Rule::Quota, Operation::Write, policies);
        }
        policies
    }
}

global! {
    /// Gives `case.thing`, which has been examined, a derived label from `case.mark`.
    pub fn derive(case: &mut Case; policies: u64) -> u32 {
        let by = case.process().actor(case.mark.by as u32);
        let Some(label) = label_of(case, by) else { return unfollowed() };
        let derived = &mut label.derived;
        (derived.secret, derived.by) = (case.mark.secret, by.into());
        fetch_or(&mut derived.policies, policies);
        alert_mappers(case);
        if case.thing.object != Object::File as u32 {
            waiting::alert_readers();
        }
        case.from = case.mark;
        derived.step = steps::tell_known(case, Deed::Wrote as u32);
        0
    }
}

/// The process, whose taint is `mark`, is about to write to `case.thing`.
#[inline(always)]
pub fn write(case: &mut Case, mark: &Mark) -> u32 {
    case.mark = *mark;
    let policies = examine(case);
    conclude(case, policies)
}

/// Labels `case.thing` with `policies`, unless the write is refused.
#[inline(always)]
pub fn conclude(case: &mut Case, policies: u64) -> u32 {
    let error = case.judge();
    if error == PASS && policies != 0 {
        derive(case, policies);
    }
    error
}

/// The same where nothing can be refused.
#[inline(always)]
pub fn has_written(case: &mut Case) {
    let policies = examine(case);
    if case.rule == Rule::Leak as u32 || case.rule == Rule::Route as u32 {
        unfollowed();
    }
    case.rule = 0;
    if policies != 0 {
        derive(case, policies);
    }
}
