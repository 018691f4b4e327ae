//! A transaction's threads, and what they do besides changing files.

use sxn_common::limits::EFFECTS;
use sxn_common::tx::note::Kind;
use sxn_common::tx::state::Phase;

use super::notes::{self, Subject};
use super::table::{doom, find, slot};
use super::{EBUSY, ENOMEM, EPERM, PASS, fence, or_else};
use crate::kernel::clock::now;
use crate::kernel::fs::{Dentry, Inode, Mount, Place};
use crate::kernel::maps::TaskStorage;
use crate::kernel::memory::{compare_and_swap, fetch_add, load};
use crate::kernel::task::Task;

map! {
    static MEMBERS: TaskStorage<Member>;
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Member {
    id: u64,
    slot: u32,
    /// The kind of the note for whose answer it waits, or zero.
    awaited: u32,
    /// The view's mount namespace.
    namespace: u64,
    /// Those of standard input, output and error, with which the first thread came in.
    streams: [Inode; 3],
    /// The latest thing that it did that cannot be undone.
    effect: u64,
}

#[inline(always)]
fn of(task: Task<true>) -> Option<&'static mut Member> {
    let member = if task.distrusted().storage() == 0 { None } else { MEMBERS.of(task) }?;
    slot(member.slot)
        .is_some_and(|slot| slot.id == member.id && slot.is_sealed == 0)
        .then_some(member)
}

/// The slot of the transaction that this thread is in.
#[inline(always)]
pub fn current() -> Option<u32> {
    Some(of(Task::current())?.slot)
}

/// Comes before a change to a real file. A member's own is an `effect`, whose error this gives.
/// Gives nothing if overlayfs is at work in the store for a member, with credentials of its own.
#[inline(always)]
pub fn screen(effect: impl FnOnce() -> u32) -> Option<u32> {
    let task = Task::current();
    match of(task) {
        None => Some(PASS),
        Some(_) if task.distrusted().acts_for_another() => None,
        Some(_) => Some(effect()),
    }
}

#[inline(always)]
pub fn is_own_stream(inode: Inode) -> bool {
    of(Task::current())
        .is_some_and(|member| member.streams[1] == inode || member.streams[2] == inode)
}

/// Whether this is a member, and `namespace` its view's.
#[inline(always)]
pub fn is_views(namespace: u64) -> bool {
    of(Task::current()).is_some_and(|member| member.namespace == namespace)
}

#[inline(always)]
pub fn reads(inode: Inode) {
    let member = of(Task::current()).filter(|member| member.streams[0] == inode);
    if let Some(slot) = member.and_then(|member| slot(member.slot)) {
        slot.took_input = 1;
    }
}

/// This thread makes `root` its own.
#[inline(always)]
pub fn enter(root: Mount) -> u32 {
    let task = Task::current();
    let entrance = u64::from(root.id());
    let Some(found) = find(|slot| slot.entrance == entrance) else { return PASS };
    let Some(slot) = slot(found) else { return PASS };
    if of(task).is_some() {
        return PASS;
    }
    let Some(member) = MEMBERS.make(task) else { return EPERM };
    let stream = |descriptor| task.file(descriptor).inode();
    let streams = [stream(0), stream(1), stream(2)];
    let namespace = root.namespace();
    *member = Member { id: slot.id, slot: found, awaited: 0, namespace, streams, effect: 0 };
    PASS
}

#[inline(always)]
pub fn inherit(child: Task<true>) -> u32 {
    let Some(parent) = of(Task::current()) else { return PASS };
    MEMBERS.make(child).map_or(ENOMEM, |member| {
        *member = Member { awaited: 0, ..*parent };
        PASS
    })
}

global! {
    fn report(subject: &mut Subject;) -> u32 {
        let Some(member) = of(Task::current()) else { return PASS };
        let Some(slot) = slot(member.slot) else { return PASS };
        let effect = subject.place.dentry.0 + subject.kind as u64;
        if core::mem::replace(&mut member.effect, effect) != effect
            && fetch_add(&mut slot.effects, 1) < EFFECTS
        {
            notes::send(subject, member.slot);
        }
        if slot.is_strict == 0 {
            return PASS;
        }
        doom(slot, Phase::Doomed);
        EPERM
    }
}

/// If this is a member, what it is doing cannot be undone.
#[inline(always)]
pub fn effect(kind: Kind, place: Option<Place>) -> u32 {
    let place = place.unwrap_or(Place { dentry: Dentry(0), mount: Mount(0) });
    report(&mut Subject { place, ..Subject::new(kind, 0, 0) })
}

global! {
    /// Comes before a real name is removed.
    pub fn removes(; dentry: u64) -> u32 {
        let task = Task::current();
        let Some(slot) = of(task).and_then(|member| slot(member.slot)) else { return PASS };
        if slot.watches_removals == 0 || task.distrusted().acts_for_another() {
            return PASS;
        }
        consult(&mut Subject::new(Kind::Removal, dentry, 0), EBUSY)
    }
}

/// Puts off a member's signal to an outsider. A hook can only make a call fail, so the sender waits
/// until the keeper has traced it and made the call succeed.
#[inline(always)]
pub fn signal(target: Task<true>, signal: u32) -> u32 {
    let task = Task::current();
    let Some(member) = of(task) else {
        return PASS;
    };
    if signal == 0 || target.pid() == task.pid() {
        return PASS;
    }
    if of(target).is_some_and(|other| other.id == member.id) {
        return PASS;
    }
    let found = target.pid().into();
    let mut subject = Subject { found, ..Subject::new(Kind::Signal, 0, signal) };
    if !task.signals_many() {
        return or_else(consult(&mut subject, EPERM), || EPERM);
    }
    subject.kind = Kind::GroupSignal;
    notes::send(&mut subject, member.slot);
    EPERM
}

global! {
    /// If this is a member, has its call wait until the keeper has answered a note. Gives `refusal`
    /// if the keeper says no, or nothing in time.
    pub fn consult(subject: &mut Subject; refusal: u32) -> u32 {
        let Some(member) = of(Task::current()) else { return PASS };
        let Some(slot) = slot(member.slot) else { return PASS };
        // A call that the keeper has completed by tracing does not come back here.
        let is_completed = subject.kind == Kind::Signal
            && !notes::is_unanswered(slot)
            && load(&slot.refused) != u64::from(Task::current_untyped().tid());
        if member.awaited != subject.kind as u32 || is_completed {
            member.awaited = subject.kind as u32;
            notes::ask(slot);
            let is_sent = notes::send(subject, member.slot);
            return or_else(if is_sent { fence::wait() } else { PASS }, || refusal);
        }
        let is_waiting = notes::is_unanswered(slot);
        if is_waiting && now() < slot.asked_until {
            return or_else(fence::wait(), || refusal);
        }
        member.awaited = 0;
        let thread = Task::current_untyped().tid().into();
        let is_refused = compare_and_swap(&mut slot.refused, thread, 0);
        if is_waiting || is_refused { refusal } else { PASS }
    }
}
