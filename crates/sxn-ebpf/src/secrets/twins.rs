//! Holds a process before its first secret until the tracer has made its twin, and honours the
//! tracer's word.
//!
//! Without that word a process is simply tainted, so no failure of the tracer's can leak anything.

use sxn_common::NO_USER;
use sxn_common::limits::{PAIR_AREAS, PAIRS, POLICIES};
use sxn_common::secrets::pair::{
    CAPTURE_TIMEOUT, Obstacle, Pair, State, cures, passes, ticket, touch,
};
use sxn_common::secrets::{Deed, Object, Operation, Rule, Taint, Word};
use sxn_common::table::scope_bit;

use super::marks::{LABELS_V1, TAINTS_V1, drop_label, drop_taint, own_taint, raise, word};
use super::scratch::{self, Scratch};
use super::{agents, steps};
use crate::kernel::maps::{MappableArray, RingBuffer};
use crate::kernel::memory::{at_most, compare_and_swap, exchange, fetch_or, load};
use crate::kernel::program::{PASS, repeat};
use crate::kernel::signals::{RESTART, prepare_restart};
use crate::kernel::task::Task;

map! {
    static PAIRS_V1: MappableArray<Pair<u64>, PAIRS>;
}

map! {
    /// The places of the pairs that wait for the tracer.
    static CAPTURES_V1: RingBuffer<4096>;
}

const NOWHERE: u32 = PAIRS as u32;

global! {
    fn place_of(; pid: u32) -> u32 {
        let is_its = |place: &u32| {
            PAIRS_V1.get(*place).is_some_and(|pair| load(&pair.pid) == u64::from(pid))
        };
        (0..NOWHERE).find(is_its).unwrap_or(NOWHERE)
    }
}

#[inline(always)]
pub fn is_tracer(task: Task) -> bool {
    u64::from(task.pid()) == word(Word::Tracer)
}

global! {
    fn own_place(;) -> u32 {
        let task = Task::current_untyped();
        if task.traced() != 0 && is_tracer(task.tracer()) { place_of(task.pid()) } else { NOWHERE }
    }
}

/// That of the current process, while the tracer has hold of it.
#[inline(always)]
pub fn own_pair() -> Option<&'static mut Pair<u64>> {
    PAIRS_V1.get(own_place())
}

/// The same for the thread that the ticket is for.
#[inline(always)]
pub fn ticketed() -> Option<&'static mut Pair<u64>> {
    own_pair().filter(|pair| pair.thread == u64::from(Task::current_untyped().tid()))
}

global! {
    fn has_pass(;) -> u32 {
        ticketed().is_some_and(|pair| passes(pair.state, pair.ticket, pair.touched)).into()
    }
}

/// The taint that goes with the current call's output.
#[inline(always)]
pub fn outgoing() -> Option<&'static mut Taint> {
    if let Some(taint) = agents::borrowed() {
        return Some(taint);
    }
    let taint = own_taint()?;
    (has_pass() == 0).then_some(taint)
}

#[inline(always)]
fn give_up(pair: &mut Pair<u64>, obstacle: Obstacle) {
    if compare_and_swap(&mut pair.state, State::Capturing as u64, State::Diverged as u64) {
        pair.obstacle = obstacle as u64;
    }
}

/// Whether the current call can be made again, and a twin be given the shadow in it.
#[inline(always)]
fn can_wait(scratch: &Scratch) -> bool {
    // read, mmap, pread64, readv, sendfile, recvfrom, recvmsg, preadv and copy_file_range.
    let task = Task::current();
    matches!(task.registers().call(), 0 | 9 | 17 | 19 | 40 | 45 | 47 | 295 | 326)
        && !task.in_32_bit_call()
        && !task.in_io_uring()
        && scratch.thing.object != Object::Process as u32
}

global! {
    /// Whether a policy with call rules has the process in its scope. The tracer's calls would
    /// break those.
    fn has_call_rules(scratch: &mut Scratch;) -> u32 {
        let query = &scratch.query;
        let count = query.table.policies.min(POLICIES as u32);
        repeat(count + 1, move |index| {
            !(index < count
                && query.selects(scope_bit(index))
                && query.policy(index).is_some_and(|policy| policy.profile != 0))
        })
        .into()
    }
}

global! {
    /// Sets `scratch.bits` to those of the policies at hand that do not swap at a read, and gives
    /// those that have no twins.
    fn consult(scratch: &mut Scratch;) -> u64 {
        scratch.bits = 0;
        scratch.violated = 0;
        scratch.each_policy(|scratch, terms| {
            let bits =
                if scratch.is_in_force(terms.policy) { terms.bits & scratch.carried } else { 0 };
            scratch.bits |= if terms.swaps_at_read == 0 { bits } else { 0 };
            scratch.violated |= if terms.has_twins == 0 { bits } else { 0 };
        });
        scratch.violated
    }
}

global! {
    /// Takes a free place. Two threads of one process come to the same one.
    fn claim_place(; pid: u64) -> u32 {
        let takes = |place: &u32| {
            PAIRS_V1.get(*place).is_some_and(|pair| {
                compare_and_swap(&mut pair.pid, 0, pid) || load(&pair.pid) == pid
            })
        };
        (0..NOWHERE).find(takes).unwrap_or(NOWHERE)
    }
}

/// Calls for the tracer.
#[inline(always)]
fn capture(scratch: &mut Scratch, swaps_at_read: bool) -> Result<(), Obstacle> {
    let task = Task::current_untyped();
    let unless = |is_so: bool, obstacle| if is_so { Err(obstacle) } else { Ok(()) };
    unless(word(Word::Tracer) == 0, Obstacle::Tracer)?;
    unless(task.traced() != 0, Obstacle::Debugger)?;
    unless(!can_wait(scratch), Obstacle::Unsupported)?;
    unless(task.handles_restart(), Obstacle::Signals)?;
    scratch::find_scopes(scratch, NO_USER);
    unless(has_call_rules(scratch) != 0, Obstacle::CallRules)?;
    let place = claim_place(task.pid().into());
    let pair = PAIRS_V1.get(place).ok_or(Obstacle::Limit)?;
    if compare_and_swap(&mut pair.thread, 0, task.tid().into()) {
        pair.call = Task::current().registers().call();
        pair.swaps_at_read = swaps_at_read.into();
        pair.deadline = scratch.hit.header.time + CAPTURE_TIMEOUT;
        exchange(&mut pair.state, State::Capturing as u64);
        CAPTURES_V1.send(&place, size_of::<u32>() as u32);
    }
    Ok(())
}

global! {
    /// Tells the tracer that the process reads what carries `scratch.carried`.
    pub fn note_read(scratch: &mut Scratch; own: u64) -> u32 {
        let Some(pair) = own_pair() else { return 0 };
        if scratch.carried == 0 {
            return 0;
        }
        pair.policies = scratch.carried;
        pair.source = scratch.thing.key;
        fetch_or(
            &mut pair.touched,
            if scratch.carried & !own == 0 { touch::SECRET } else { touch::DERIVED },
        );
        1
    }
}

global! {
    /// The process is about to get a new taint. Gives what makes it wait, or sets the taint's
    /// obstacle. A read that is to be swapped becomes a finding, whether or not it can be.
    pub fn hold(scratch: &mut Scratch; has_data: u32) -> u32 {
        let is_off = consult(scratch) != 0;
        let swaps_at_read = scratch.bits == 0 && scratch.thing.object == Object::File as u32;
        let pair = if word(Word::Tracer) != 0 {
            PAIRS_V1.get(place_of(Task::current_untyped().pid()))
        } else {
            None
        };
        let is_paired = pair.as_ref().is_some_and(|pair| pair.state == State::Paired as u64);
        let obstacle = match pair {
            // That is what its events will say, unless the tracer lives to tell otherwise.
            Some(_) if is_paired && !is_off => Obstacle::Tracer as u64,
            Some(pair) if is_paired => {
                pair.obstacle = Obstacle::Off as u64;
                pair.state = State::Diverged as u64;
                Obstacle::Off as u64
            }
            _ if is_off && pair.is_none() => Obstacle::Off as u64,
            Some(pair) => {
                let is_due = pair.state == State::Capturing as u64
                    && scratch.hit.header.time > pair.deadline;
                let is_shown =
                    has_data == 0 && ticketed().is_some_and(|pair| pair.ticket == ticket::SWAP);
                if is_shown {
                    scratch.add_finding(Rule::Leak, Operation::Read, scratch.carried);
                    scratch.taint.obstacle = Obstacle::Off as u64;
                    return PASS;
                }
                let is_waiting = pair.state <= State::Capturing as u64 && !is_due;
                if is_waiting && has_data == 0 && can_wait(scratch) && prepare_restart() {
                    return RESTART;
                }
                give_up(pair, if is_due { Obstacle::Timeout } else { Obstacle::Late });
                pair.obstacle
            }
            None if has_data != 0 || own_taint().is_some() => Obstacle::Late as u64,
            None => match capture(scratch, swaps_at_read) {
                Ok(()) if prepare_restart() => return RESTART,
                Ok(()) => Obstacle::Late as u64,
                Err(obstacle) => obstacle as u64,
            },
        };
        // The real secret would cut a server off for life.
        if swaps_at_read && !is_off && !is_paired && has_data == 0 && own_taint().is_none() {
            scratch.add_finding(Rule::Leak, Operation::Read, scratch.carried);
        }
        scratch.taint.obstacle = obstacle;
        PASS
    }
}

global! {
    /// The current process has just labelled nameless shared memory, which was bare.
    pub fn note_area(; key: u64) -> u32 {
        let Some((pair, label)) = own_pair().zip(LABELS_V1.get(key)) else { return 0 };
        label.sole = pair.pid as u32;
        (0..PAIR_AREAS).any(|index| compare_and_swap(&mut pair.areas[index], 0, key)).into()
    }
}

global! {
    /// The tracer looks at a process to have its pair's end put into effect.
    pub fn settle(; pid: u32) -> u32 {
        let Some(pair) = PAIRS_V1.get(place_of(pid)) else { return 0 };
        if !cures(pair.state) {
            let obstacle = if pair.state == State::Diverged as u64 {
                pair.obstacle
            } else {
                Obstacle::Tracer as u64
            };
            if let Some(taint) = TAINTS_V1.get(pid) {
                taint.obstacle = obstacle;
            }
        } else {
            drop_taint(pid);
            // It may have overlooked a label in its shared memory, being tainted anyway.
            raise(Word::MappingEpoch);
            for index in 0..PAIR_AREAS as u32 {
                let key = core::mem::take(&mut pair.areas[at_most(index, PAIR_AREAS - 1)]);
                if let Some(label) = LABELS_V1.get(key).filter(|label| {
                    label.sole == pair.pid as u32 && label.own == 0 && pair.areas_agree != 0
                }) {
                    drop_label(key);
                    steps::tell_briefly(label.identity, Deed::Dropped);
                }
            }
        }
        0
    }
}
