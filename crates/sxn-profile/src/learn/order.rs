//! Learns which sensitive call may follow which, keeping each thread's place as the kernel does.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use sxn_common::calls::order::{FIRST_CALL, Order, SIGNAL, START, UNKNOWN};
use sxn_policy::calls::model::Before;
use sxn_syscalls::groups::SENSITIVE;
use sxn_syscalls::{Call, by_name};

#[derive(Default)]
pub struct Sequence {
    threads: HashMap<u32, Order>,
    /// What each call has followed.
    seen: BTreeMap<&'static Call, BTreeSet<Before>>,
}

impl Sequence {
    pub fn forget_threads(&mut self) {
        self.threads.clear();
    }

    pub fn start(&mut self, tid: u32, running: bool) {
        self.threads.insert(tid, Order::at(if running { UNKNOWN } else { START }));
    }

    pub fn end(&mut self, tid: u32) {
        self.threads.remove(&tid);
    }

    pub fn signal(&mut self, tid: u32) {
        self.threads.entry(tid).and_modify(Order::enter_handler);
    }

    pub fn call(&mut self, tid: u32, call: &'static Call) {
        let order = self.threads.entry(tid).or_insert(Order::at(UNKNOWN));
        if call.name == "rt_sigreturn" {
            order.leave_handler();
        }
        let Some(index) = SENSITIVE.iter().position(|name| *name == call.name) else { return };
        let before = match order.advance(0, FIRST_CALL + index as u32) {
            START => Some(Before::Start),
            SIGNAL => Some(Before::Signal),
            place => SENSITIVE
                .get((place - FIRST_CALL) as usize)
                .and_then(|name| by_name(name))
                .map(Before::Call),
        };
        self.seen.entry(call).or_default().extend(before);
    }

    /// The calls from which a chain of steps that were seen leads to `call`.
    fn ancestors(&self, call: &'static Call) -> BTreeSet<&'static Call> {
        let mut found = BTreeSet::new();
        let mut queue = vec![call];
        while let Some(next) = queue.pop() {
            for before in self.seen.get(next).into_iter().flatten() {
                if let Before::Call(before) = before
                    && found.insert(*before)
                {
                    queue.push(before);
                }
            }
        }
        found
    }

    /// Calls that were seen to come round again form one phase, such as a server's main loop. No
    /// recording shows all the turns of that, so whatever followed one of them may follow any.
    pub fn order(&self) -> BTreeMap<&'static Call, BTreeSet<Before>> {
        let ancestors: BTreeMap<_, _> =
            self.seen.keys().map(|call| (*call, self.ancestors(call))).collect();
        let phase = |before: &Before| {
            let Before::Call(call) = before else { return vec![*before] };
            let mates = ancestors[call].iter().filter(|other| ancestors[*other].contains(call));
            mates.map(|mate| Before::Call(mate)).chain([*before]).collect()
        };
        let widened = self.seen.iter().map(|(call, before)| {
            (
                *call,
                before
                    .iter()
                    .flat_map(phase)
                    .filter(|before| *before != Before::Call(call))
                    .collect(),
            )
        });
        widened.collect()
    }
}
