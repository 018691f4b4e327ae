//! The pure parts of the call rules, against plain models.

use proptest::collection::vec;
use proptest::prelude::*;
use sxn_common::calls::glob::{Glob, STEPS};
use sxn_common::calls::order::{FIRST_CALL, Order, PLACES, SIGNAL, START};
use sxn_common::calls::{NameHasher, index, trace};

fn by_definition(pattern: &[u8], path: &[u8]) -> bool {
    let after = |rest, most| (0..=most).any(|taken| by_definition(rest, &path[taken..]));
    match (pattern, path) {
        ([b'*', b'*', rest @ ..], _) => after(rest, path.len()),
        ([b'*', rest @ ..], _) => {
            after(rest, path.iter().take_while(|byte| **byte != b'/').count())
        }
        ([wanted, rest @ ..], [found, more @ ..]) => {
            (wanted == found || *wanted == b'?' && *found != b'/') && by_definition(rest, more)
        }
        _ => pattern.is_empty() && path.is_empty(),
    }
}

fn in_steps(pattern: &str, path: &str) -> Option<bool> {
    let mut glob = Glob::default();
    let byte = |text: &str, at| text.as_bytes().get(at as usize).copied();
    let mut step =
        || glob.step(|at| byte(pattern, at).unwrap_or(0), |at| byte(path, at).unwrap_or(0));
    (0..STEPS).find_map(|_| step())
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(20_000))]

    #[test]
    fn a_glob_matches_what_its_definition_does(pattern in "[ab/*?]{0,7}", path in "[ab/]{0,7}") {
        prop_assert_eq!(
            in_steps(&pattern, &path),
            Some(by_definition(pattern.as_bytes(), path.as_bytes()))
        );
    }
}

proptest! {
    #[test]
    fn a_handler_leaves_no_trace_in_the_order(
        steps in vec((0..4, 0..8u32, FIRST_CALL..PLACES), 0..60),
    ) {
        let mut order = Order::at(START);
        let mut model = vec![[START; 8]];
        for (kind, slot, place) in steps {
            match kind {
                0 if model.len() < 6 => (order.enter_handler(), model.push([SIGNAL; 8])).1,
                1 if model.len() > 1 => (order.leave_handler(), model.truncate(model.len() - 1)).1,
                _ => {
                    let before =
                        std::mem::replace(&mut model.last_mut().unwrap()[slot as usize], place);
                    prop_assert_eq!(order.advance(slot, place), before);
                }
            }
        }
    }

    #[test]
    fn no_foreign_entry_passes_for_a_native_call(
        number in prop_oneof![0..600u32, any::<u32>()],
        narrow: bool,
        first: u64,
    ) {
        let found = index::of(number, narrow, || first);
        prop_assert!(found < 1 << index::BITS);
        prop_assert_eq!(found < index::I386, !narrow && number < index::I386);
    }
}

#[test]
fn a_librarys_name_outlasts_its_version() {
    let name = |path: &str| NameHasher::of(7, path.as_bytes());
    assert_eq!(name("/lib/libz.so.1.2.13"), name("/lib/libz.so.1.3"));
    assert_ne!(name("/lib/libz.so.1"), name("/opt/libz.so.1"));
    assert_ne!(name("/a.so.d/one"), name("/a.so.d/two"));
}

proptest! {
    /// Each call is recorded or not, and has its start and its end skipped or not.
    #[test]
    fn no_call_is_missed_uncounted(calls in vec(any::<[bool; 3]>(), 0..20)) {
        let count =
            |test: fn(&[bool; 3]) -> bool| calls.iter().filter(|call| test(call)).count() as u64;
        let unstarted = count(|call| *call == [true, true, false]);
        let skips = [count(|call| call[1]), count(|call| call[2]), 0, 0];
        let missed = trace::missed(unstarted, skips);
        prop_assert!((count(|call| call[0] && call[1])..=skips[0]).contains(&missed));
    }
}
