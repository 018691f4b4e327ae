//! A pair's place in the table that the tracer shares with the kernel.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use sxn_common::limits::USER_PAIRS;
use sxn_common::secrets::pair::{Obstacle, Pair, State, touch};

use crate::Tracer;
use crate::end::{End, Outcome, end};

pub struct Seats {
    pairs: &'static [Pair<AtomicU64>],
    /// The user of each place that a [`Seat`] stands for.
    users: RefCell<BTreeMap<usize, u32>>,
}

/// Frees its place when it is dropped.
pub struct Seat {
    tracer: Rc<Tracer>,
    place: usize,
    pair: &'static Pair<AtomicU64>,
}

/// What a call has read that is labelled.
#[derive(Clone, Copy, Debug)]
pub struct Touch {
    pub is_derived: bool,
    pub policies: u64,
    pub key: u64,
}

/// The kernel takes a place by its pid, so that goes last.
fn empty(pair: &Pair<AtomicU64>) {
    let Pair { state, thread, ticket, remedy, touched, obstacle, areas_agree, pid, .. } = pair;
    let words = [state, thread, ticket, remedy, touched, obstacle, areas_agree, pid];
    pair.areas.iter().chain(words).for_each(|word| word.store(0, SeqCst));
}

impl Seats {
    pub fn emptied(pairs: &'static [Pair<AtomicU64>]) -> Self {
        pairs.iter().for_each(empty);
        Self { pairs, users: RefCell::default() }
    }

    pub fn has(&self, pid: i32) -> bool {
        self.pairs.iter().any(|pair| pair.pid.load(SeqCst) == pid as u64)
    }
}

impl Seat {
    fn at(tracer: &Rc<Tracer>, place: usize) -> Self {
        tracer.seats.users.borrow_mut().insert(place, 0);
        Self { tracer: tracer.clone(), place, pair: &tracer.seats.pairs[place] }
    }

    /// One that the kernel has taken. A call that was meant for an earlier tracer gives none.
    pub fn called(tracer: &Rc<Tracer>, place: usize) -> Option<Self> {
        let Seats { pairs, users } = &tracer.seats;
        let pair =
            pairs.get(place).filter(|pair| pair.state.load(SeqCst) != State::Clean as u64)?;
        let pid = pair.pid.load(SeqCst);
        let other =
            users.borrow().keys().copied().find(|other| pairs[*other].pid.load(SeqCst) == pid);
        // Two of its threads have come to different places. The second is freed, and waits for the
        // first.
        match other {
            None => Some(Self::at(tracer, place)),
            Some(other) if other == place => None,
            Some(_) => {
                drop(Self::at(tracer, place));
                None
            }
        }
    }

    pub fn for_child(tracer: &Rc<Tracer>, pid: i32) -> Option<Self> {
        let takes = |pair: &Pair<AtomicU64>| {
            pair.pid.compare_exchange(0, pid as u64, SeqCst, SeqCst).is_ok()
        };
        let seat = Self::at(tracer, tracer.seats.pairs.iter().position(takes)?);
        seat.pair.thread.store(pid as u64, SeqCst);
        seat.pair.state.store(State::Capturing as u64, SeqCst);
        Some(seat)
    }

    /// Counts it against a user's share.
    pub fn charge(&self, uid: u32) -> Outcome {
        let mut users = self.tracer.seats.users.borrow_mut();
        if uid != 0 && users.values().filter(|user| **user == uid).count() >= USER_PAIRS {
            return end(Obstacle::Limit, "its user has too many pairs");
        }
        users.insert(self.place, uid);
        Ok(())
    }

    pub fn pid(&self) -> i32 {
        self.pair.pid.load(SeqCst) as i32
    }

    pub fn thread(&self) -> i32 {
        self.pair.thread.load(SeqCst) as i32
    }

    pub fn call(&self) -> u64 {
        self.pair.call.load(SeqCst)
    }

    pub fn swaps_at_read(&self) -> bool {
        self.pair.swaps_at_read.load(SeqCst) != 0
    }

    /// Has its other threads wait longer.
    pub fn prolong(&self, by: std::time::Duration) {
        self.pair.deadline.fetch_add(by.as_nanos() as u64, SeqCst);
    }

    /// Fails if the kernel has given the pair up.
    pub fn check(&self) -> Outcome {
        if self.pair.state.load(SeqCst) == State::Diverged as u64 {
            Err(self.kernels_end())
        } else {
            Ok(())
        }
    }

    fn kernels_end(&self) -> End {
        let obstacle = Obstacle::from_number(self.pair.obstacle.load(SeqCst) as u32);
        End::new(obstacle.unwrap_or(Obstacle::Late), "the kernel has given up")
    }

    pub fn enter(&self, next: State) -> Outcome {
        let step = |now| State::from_number(now as u32)?.may_become(next).then_some(next as u64);
        self.pair.state.fetch_update(SeqCst, SeqCst, step).map(drop).map_err(|_| self.kernels_end())
    }

    pub fn diverge(&self, obstacle: Obstacle) {
        if self.check().is_ok() {
            self.pair.obstacle.store(obstacle as u64, SeqCst);
            _ = self.enter(State::Diverged);
        }
    }

    pub fn grant(&self, ticket: u64) {
        self.pair.ticket.store(ticket, SeqCst);
    }

    /// Takes the ticket back, and gives the remedy that the kernel has asked for.
    pub fn revoke(&self) -> u64 {
        self.grant(0);
        self.pair.remedy.swap(0, SeqCst)
    }

    pub fn take_touch(&self) -> Option<Touch> {
        let touched = self.pair.touched.swap(0, SeqCst);
        (touched != 0).then(|| Touch {
            is_derived: touched & touch::DERIVED != 0,
            policies: self.pair.policies.load(SeqCst),
            key: self.pair.source.load(SeqCst),
        })
    }

    pub fn take_target(&self) -> u64 {
        self.pair.target.swap(0, SeqCst)
    }

    pub fn set_areas_agree(&self, agree: bool) {
        self.pair.areas_agree.store(agree.into(), SeqCst);
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.tracer.seats.users.borrow_mut().remove(&self.place);
        empty(self.pair);
    }
}
