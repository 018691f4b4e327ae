//! What becomes of a change that meets a transaction, and which transaction wins.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use sxn_common::tx::keys;
use sxn_common::tx::state::{Phase, Rank, State, Verdict, Writer};

fn writer() -> impl Strategy<Value = Writer> {
    select(&[Writer::Patient, Writer::Interruptible, Writer::Unstoppable][..])
}

fn rank() -> impl Strategy<Value = Rank> {
    (0..3u32, -1..2i64, 0..1000u64).prop_map(|(uid, priority, born)| Rank { uid, priority, born })
}

proptest! {
    #[test]
    fn no_change_passes_unnoticed(
        phase in select(Phase::ALL),
        deadline in 0..400u64,
        writer in writer(),
        now in 8..400u64,
        patience in 0..200u64,
    ) {
        let old = State::new(phase, deadline);
        let (verdict, new) = old.meet(writer, now, patience);
        match verdict {
            Verdict::Pass => prop_assert!(old.has_lost() || phase == Phase::Free),
            Verdict::Doom => prop_assert!(old.can_lose() && new.has_lost()),
            Verdict::Breach => prop_assert!(phase == Phase::Committed && new == old),
            Verdict::Wait | Verdict::Interrupt => {
                prop_assert!(now < new.deadline() && new.is(phase))
            }
        }
        if old.is_guarded(now) && writer != Writer::Unstoppable {
            prop_assert_eq!(
                (verdict == Verdict::Wait || verdict == Verdict::Interrupt, new),
                (true, old)
            );
        }
    }

    #[test]
    fn all_waiting_ends_one_patience_after_the_first(
        patience in 16..200u64,
        pauses in vec(1..50u64, 1..40),
    ) {
        let mut state = State::new(Phase::Open, 0);
        let mut now = 1000;
        for (round, pause) in pauses.into_iter().enumerate() {
            let verdict;
            (verdict, state) = state.meet(Writer::Patient, now, patience);
            let is_due = if verdict == Verdict::Wait {
                now < 1000 + patience
            } else {
                round != 0 && state.has_lost()
            };
            prop_assert!(is_due);
            now += pause;
        }
    }

    #[test]
    fn of_two_rivals_one_can_commit_and_no_user_beats_root(one in rank(), other in rank()) {
        prop_assert!(one.beats(other) || other.beats(one));
        prop_assert!(one.uid == 0 || other.uid != 0 || !one.beats(other));
        if one.uid == other.uid && one != other {
            let wins = one.priority > other.priority
                || one.priority == other.priority && one.born < other.born;
            prop_assert_eq!(one.beats(other), wins);
        }
    }

    /// The kernel reads whole words, and so what lies behind a name too.
    #[test]
    fn both_sides_give_a_name_one_key(
        name in vec(1..=255u8, 1..40),
        behind: [u8; 8],
        directory: u64,
    ) {
        let memory = [&name[..], &behind].concat();
        let step = |key, at: usize| {
            keys::name_step(
                key,
                u64::from_le_bytes(*memory[at..].first_chunk().unwrap()),
                (name.len() - at) as u32,
            )
        };
        prop_assert_eq!(
            (0..name.len()).step_by(8).fold(directory, step),
            keys::name(directory, &name)
        );
        prop_assert_ne!(keys::name(directory, &name), keys::name(directory, &name[1..]));
    }

    #[test]
    fn a_stamp_is_recent_for_its_span(key: u64, ticks: u32, age in 0..20u32) {
        let stamp = keys::stamp(key, ticks);
        prop_assert_eq!(keys::is_recent(stamp, key, ticks.wrapping_add(age), 10), age <= 10);
        prop_assert!(!keys::is_recent(stamp, key ^ 1 << 40, ticks, 10));
    }
}
