//! The name memory, driven as the kernel programs drive it.

use bytemuck::Zeroable;
use proptest::collection::vec;
use proptest::prelude::*;
use sxn_common::NO_USER;
use sxn_common::limits::NAME_WAYS;
use sxn_common::races::names::{self, Bucket, Change, Entry, MISSING, Visit, step};

/// One bucket, which every name shares.
struct Memory {
    bucket: Bucket,
    now: u32,
}

#[derive(Clone, Copy, Debug)]
struct Process {
    pid: u32,
    parent: u32,
    user: u32,
}

const VICTIM: Process = Process { pid: 10, parent: 9, user: 0 };
const MALLORY: Process = Process { pid: 20, parent: 0, user: 1000 };

impl Memory {
    fn new() -> Self {
        Self { bucket: Bucket::zeroed(), now: 1 }
    }

    fn visit(&mut self, who: Process, name: u32, step: u32, sight: u32, culprit: u32) -> Visit {
        self.now += 1;
        let mut visit = Visit::new(u64::from(name) << 33, step, sight, culprit);
        visit.own = Entry {
            process: who.pid,
            parent: who.parent,
            user: who.user,
            account: who.user,
            ..visit.own
        };
        visit.now = self.now;
        visit.ticks_per_second = 250;
        visit.ancestors[0] = who.parent;
        for (head, entry) in self.bucket.heads.iter_mut().zip(&mut self.bucket.entries) {
            if (*head >> 32) as u32 == visit.tag() {
                match visit.meet(entry, *head as u32) {
                    Change::Keep => {}
                    Change::Refresh => *head = visit.head(),
                    Change::Forget => *head = 0,
                }
            }
        }
        visit
    }

    fn remember(&mut self, visit: Visit) {
        if visit.remembered == 0 {
            let census =
                |bucket: &mut Bucket, account, process| bucket.census(account, process, visit.now);
            let free = self.bucket.heads.iter().position(|head| *head == 0);
            let way = free.unwrap_or_else(|| self.bucket.loser(&visit.own, census).oldest_way());
            self.bucket.heads[way] = visit.head();
            self.bucket.entries[way] = visit.own;
        }
    }

    fn miss(&mut self, who: Process, name: u32) {
        let visit = self.visit(who, name, step::MISS, MISSING, NO_USER);
        self.remember(visit);
    }

    fn see(&mut self, who: Process, name: u32, object: u64, owner: u32) {
        let visit = self.visit(who, name, step::SEE, sight(object), owner);
        self.remember(visit);
    }

    fn place(&mut self, who: Process, name: u32) {
        self.visit(who, name, step::PLACE, names::PLACING, NO_USER);
    }

    fn open(&mut self, who: Process, name: u32, object: u64) -> Visit {
        self.visit(who, name, step::USE, sight(object), NO_USER)
    }
}

fn sight(object: u64) -> u32 {
    names::CHECKED | names::object(object << 4, false)
}

/// Steps of up to seven other users, at the victim's name and at others.
fn noise() -> impl Strategy<Value = Vec<(Process, u32, u8)>> {
    let process = (100..140u32, 1000..1007u32).prop_map(|(pid, user)| Process {
        pid: pid + 100 * user,
        parent: 0,
        user,
    });
    vec((process, 0..40u32, 0..3u8), 0..200)
}

fn play(memory: &mut Memory, noise: Vec<(Process, u32, u8)>) {
    for (who, name, kind) in noise {
        match kind {
            0 => memory.miss(who, name),
            1 => memory.see(who, name, 5, who.user + 1),
            _ => memory.place(who, name),
        }
    }
}

proptest! {
    #[test]
    fn other_users_cannot_erase_a_probe(before in noise(), after in noise()) {
        let mut memory = Memory::new();
        play(&mut memory, before);
        memory.miss(VICTIM, 0);
        play(&mut memory, after);
        memory.place(MALLORY, 0);
        let visit = memory.open(VICTIM, 0, 1);
        prop_assert_eq!((visit.missed, visit.placer), (1, MALLORY.user));
    }

    /// The end of the lookup is what a skipped hint would have told.
    #[test]
    fn a_lookup_with_no_end_counts_as_a_probe(noise in noise(), has_ended: bool) {
        let mut memory = Memory::new();
        let visit = memory.visit(VICTIM, 0, step::LOOK, names::LOOKING, NO_USER);
        memory.remember(visit);
        prop_assert_eq!(memory.open(VICTIM, 0, 1).missed, 0, "nobody has put anything there");
        if has_ended {
            memory.visit(VICTIM, 0, step::END_LOOK, names::LOOKING, NO_USER);
        }
        play(&mut memory, noise);
        memory.place(MALLORY, 0);
        prop_assert_eq!(memory.open(VICTIM, 0, 1).missed, u32::from(!has_ended));
    }

    #[test]
    fn other_users_cannot_erase_a_check(noise in noise(), object in 1..3u64) {
        let mut memory = Memory::new();
        memory.see(VICTIM, 0, 1, MALLORY.user);
        play(&mut memory, noise);
        prop_assert_eq!(memory.open(VICTIM, 0, object).swapper != NO_USER, object != 1);
    }

    #[test]
    fn other_users_looks_count_against_nobody(noise in noise()) {
        let mut memory = Memory::new();
        play(&mut memory, noise);
        let visit = memory.open(VICTIM, 0, 1);
        prop_assert_eq!((visit.missed, visit.swapper), (0, NO_USER));
    }
}

#[test]
fn a_childs_probe_counts_for_its_parent_until_the_parent_looks() {
    let mut memory = Memory::new();
    let shell = Process { pid: 9, parent: 0, user: 0 };
    memory.miss(VICTIM, 0);
    assert_eq!(memory.open(shell, 0, 1).missed, 1);
    memory.see(shell, 0, 1, MALLORY.user);
    assert_eq!([shell, VICTIM].map(|who| memory.open(who, 0, 1).missed), [0, 1]);
}

#[test]
fn a_busy_process_displaces_its_own_probes_and_not_its_users_others() {
    let mut memory = Memory::new();
    let busy = Process { pid: 11, ..VICTIM };
    memory.miss(VICTIM, 0);
    (1..10 * NAME_WAYS as u32).for_each(|name| memory.miss(busy, name));
    assert_eq!(memory.open(VICTIM, 0, 1).missed, 1);
}
