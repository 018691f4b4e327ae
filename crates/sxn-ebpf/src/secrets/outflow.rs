//! Labels what a tainted process writes on this machine, or finds that it must not write there.

use sxn_common::control::Counter;
use sxn_common::secrets::rows::List;
use sxn_common::secrets::spread::may_label;
use sxn_common::secrets::{Deed, Label, Mark, Object, Operation, Rule, Word};

use super::marks::{LABELS_V1, Stock, account, add_label, is_holdable, raise};
use super::patterns::matching;
use super::scratch::{self, Scratch};
use super::{losses, steps, subvolumes, twins, views, waiting};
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

/// The label of `scratch.thing`, made if it has none and `uid` has room.
#[inline(always)]
pub fn label_of(scratch: &mut Scratch, uid: u32) -> Option<&'static mut Label> {
    make_label(uid);
    LABELS_V1.get(scratch.thing.key)
}

global! {
    fn make_label(; uid: u32) -> u32 {
        let Some(scratch) = scratch::stored() else { return 0 };
        let thing = &scratch.thing;
        let draft = &mut scratch.label;
        let account = account(uid);
        if LABELS_V1.get(thing.key).is_none() && Stock::Labels.has_room(account) {
            copy(bytemuck::bytes_of_mut(draft), 0);
            draft.identity = thing.identity;
            draft.object = thing.object;
            draft.account = account;
            add_label(thing.key, draft);
        }
        0
    }
}

/// Those who have a file mapped see what is written there, with no call.
#[inline(always)]
pub fn alert_mappers(scratch: &Scratch) {
    if scratch.thing.object == Object::File as u32
        && Inode::<false>(scratch.thing.inner).pages().mappings() != 0
    {
        raise(Word::MappingEpoch);
    }
}

global! {
    /// `scratch.mark` is about to go to `scratch.thing`. Gives the policies to label that with, and
    /// adds any finding.
    pub fn examine(scratch: &mut Scratch;) -> u64 {
        let writer = twins::own_pair().map_or(0, |pair| {
            pair.target = scratch.thing.key;
            pair.pid as u32
        });
        let mut label = LABELS_V1.get(scratch.thing.key);
        if let Some(label) = label.as_mut().filter(|label| label.sole != writer) {
            label.sole = 0;
        }
        let mut policies =
            scratch.mark.policies & !label.as_ref().map_or(0, |label| label.derived.policies);
        let is_true = label.as_ref().is_none_or(|label| label.derived.accounts_for(&scratch.mark));
        if policies == 0 && is_true {
            return 0;
        }
        scratch::describe(scratch);
        scratch::name(scratch);
        if policies == 0 {
            return scratch.mark.policies;
        }
        policies &= !matching(scratch, List::Sinks, scratch.path);
        if policies == 0 {
            return 0;
        }
        let inode = Inode::<false>(scratch.thing.inner);
        let actor = scratch.process().actor(scratch.mark.by);
        let is_file = scratch.thing.object == Object::File as u32;
        if is_file && (inode.mode() & FILE_TYPE != REGULAR || !is_holdable(inode)) {
            scratch.add_finding(Rule::Leak, Operation::Write, policies);
            return 0;
        }
        // A server's workers share memory that it has made as root.
        let is_memory = is_file && scratch.path.length == 0;
        if !is_memory && !may_label(actor, scratch.thing.owner) {
            // The copy inherits its label when it is opened.
            if is_file && views::is_being_copied(inode) {
                return 0;
            }
            scratch.add_finding(Rule::Spread, Operation::Write, policies);
        } else if label.as_ref().is_some_and(|label| label.is_spliced != 0) {
            scratch.add_finding(Rule::Route, Operation::Write, policies);
        } else if label.is_none() && !Stock::Labels.has_room(account(actor)) {
            scratch.add_finding(Rule::Quota, Operation::Write, policies);
        } else if is_file && matching(scratch, List::Histories, scratch.path) != 0 {
            scratch.add_finding(Rule::History, Operation::Write, policies);
        }
        policies
    }
}

global! {
    /// Gives `scratch.thing`, which has been examined, a derived label from `scratch.mark`. Gives
    /// an error if there is no memory for it.
    pub fn derive(scratch: &mut Scratch; policies: u64) -> u32 {
        let by = scratch.process().actor(scratch.mark.by);
        let Some(label) = label_of(scratch, by) else {
            // Over its quota, it has got here because the policy only audits.
            return if Stock::Labels.has_room(account(by)) { scratch::no_memory() } else { unfollowed() };
        };
        if label.derived.policies == 0 && scratch.thing.object == Object::File as u32 {
            label.clean_snapshot = subvolumes::last_snapshot(scratch.thing.inner);
            losses::note_label(scratch);
        }
        let derived = &mut label.derived;
        derived.secret = scratch.mark.secret;
        derived.is_own = scratch.mark.is_own & u16::from(derived.belongs_to(by));
        derived.is_from_trusted = 0;
        if policies & !derived.policies != 0 {
            derived.by = by;
        }
        fetch_or(&mut derived.policies, policies);
        alert_mappers(scratch);
        if scratch.thing.object != Object::File as u32 {
            waiting::alert_readers();
        }
        scratch.from = scratch.mark;
        derived.step = steps::tell_known(scratch, Deed::Wrote as u32);
        PASS
    }
}

/// The process, whose taint is `mark`, is about to write to `scratch.thing`.
#[inline(always)]
pub fn write(scratch: &mut Scratch, mark: &Mark) -> u32 {
    scratch.mark = *mark;
    let policies = examine(scratch);
    conclude(scratch, policies)
}

/// Labels `scratch.thing` with `policies`, unless the write is refused.
#[inline(always)]
pub fn conclude(scratch: &mut Scratch, policies: u64) -> u32 {
    let error = scratch.judge();
    if error == PASS && policies != 0 { derive(scratch, policies) } else { error }
}

/// The same where nothing can be refused.
#[inline(always)]
pub fn has_written(scratch: &mut Scratch) {
    let policies = examine(scratch);
    if scratch.rule == Rule::Leak as u32 || scratch.rule == Rule::Route as u32 {
        unfollowed();
    }
    scratch.rule = 0;
    if policies != 0 && derive(scratch, policies) != PASS {
        unfollowed();
    }
}
