//! The pure verdict functions, against plain statements of what they promise.

use proptest::collection::vec;
use proptest::prelude::*;
use sxn_common::budget::{Budget, Ring};
use sxn_common::control::{Mode, ModeOverride, NEVER};
use sxn_common::limits::{BUDGET_BURST, BUDGET_RATE, BUDGET_WHEN_CROWDED, RING_BYTES};
use sxn_common::pattern::{Matcher, STEPS};
use sxn_common::permission::{AclCheck, OWN, mode_permits, tag};
use sxn_common::races::Rule;
use sxn_common::races::reach::Reach;
use sxn_common::verdict::{Action, Verdict, VerdictBuilder};

const SECOND: u64 = 1_000_000_000;

fn vote(policies: &[(u32, bool)], exceptions: &[bool], mode: Mode, ceiling: u32) -> Verdict {
    let mut builder = VerdictBuilder::default();
    (0..)
        .zip(policies)
        .for_each(|(index, (action, enforcing))| builder.policy(index, *action, *enforcing));
    exceptions.iter().for_each(|enforcing| builder.exception(*enforcing));
    builder.verdict(mode as u32, ceiling)
}

fn policies() -> impl Strategy<Value = Vec<(u32, bool)>> {
    vec((0..4u32, any::<bool>()), 0..6)
}

/// The check of acl(5), for someone other than the owner.
fn acl_permits(user: Option<u32>, groups: &[u32], other: u32, mask: u32, need: u32) -> bool {
    let grants = |granted: &u32| granted & mask & need == need;
    match user {
        Some(granted) => grants(&granted),
        None if !groups.is_empty() => groups.iter().any(grants),
        None => other & need == need,
    }
}

proptest! {
    #[test]
    fn the_strictest_enforcing_policy_refuses(
        policies in policies(),
        exceptions in vec(any::<bool>(), 0..3),
    ) {
        let verdict = vote(&policies, &exceptions, Mode::Enforce, Action::Kill as u32);
        let strictest =
            policies.iter().filter(|(_, enforcing)| *enforcing).map(|(action, _)| *action).max();
        let refusal = strictest
            .filter(|action| *action >= Action::Deny as u32 && !exceptions.contains(&true));
        prop_assert_eq!(verdict.refuses().then_some(verdict.action), refusal);
        if verdict.refuses() {
            prop_assert_eq!(policies[verdict.policy as usize], (verdict.action, true));
        }
    }

    #[test]
    fn audit_mode_reports_the_same_and_refuses_nothing(
        policies in policies(), exceptions in vec(any::<bool>(), 0..2), ceiling in 1..4u32,
    ) {
        let [enforce, audit, off] = [Mode::Enforce, Mode::Audit, Mode::Off]
            .map(|mode| vote(&policies, &exceptions, mode, ceiling));
        prop_assert_eq!(
            audit,
            Verdict { action: enforce.action.min(Action::Audit as u32), ..enforce }
        );
        prop_assert!(enforce.would <= ceiling && off.action == 0);
    }

    #[test]
    fn an_override_lasts_until_its_deadline(until in 4..NEVER - 8, now in 0..NEVER - 8) {
        let audit = Mode::Audit as u32;
        let enforce = Mode::Enforce as u32;
        let word = ModeOverride::new(Mode::Audit, until);
        prop_assert_eq!(word.over(enforce, now) == audit, now < word.until().unwrap());
        prop_assert!(until - word.until().unwrap() < 4);
        prop_assert_eq!(ModeOverride::new(Mode::Audit, NEVER).over(enforce, now), audit);
        prop_assert_eq!(ModeOverride::default().over(enforce, now), enforce);
    }

    #[test]
    fn a_budget_allows_its_burst_and_then_its_rate(gaps in vec(0..SECOND / 1000, 6000..7000)) {
        let mut budget = Budget::default();
        let mut now = SECOND;
        let mut spent = 0;
        for gap in gaps {
            now += gap;
            spent += u64::from(budget.spend(now, Ring { waiting_bytes: 0, read_position: 0 }));
        }
        let earned = (now - SECOND) * BUDGET_RATE / SECOND;
        prop_assert!(spent.abs_diff(BUDGET_BURST + earned) <= 1 && budget.is_tight(now));
    }

    #[test]
    fn unit_patterns_match_as_globs_do(pattern in "[ab*?]{0,7}", name in "[ab]{1,9}") {
        let mut matcher = Matcher::default();
        let byte = |text: &str, at: u32| text.as_bytes().get(at as usize).copied().unwrap_or(0);
        let matched = (0..STEPS).find_map(|_| {
            matcher.step(byte(&pattern, matcher.in_pattern), byte(&name, matcher.in_name))
        });
        let mut single_stars: Vec<_> = pattern.chars().collect();
        single_stars.dedup_by(|a, b| *a == '*' && *b == '*');
        let glob = globset::Glob::new(&String::from_iter(single_stars)).unwrap().compile_matcher();
        prop_assert_eq!(matched, Some(glob.is_match(&name)));
    }

    #[test]
    fn acls_are_read_as_the_manual_says(
        user in (0..8u32, any::<bool>()), groups in vec((0..8u32, any::<bool>()), 1..4),
        other in 0..8u32, mask in 0..8u32, need in 1..16u32,
    ) {
        let entries =
            [(tag::USER, user)].into_iter().chain(groups.iter().map(|group| (tag::GROUP, *group)));
        let mut check = AclCheck::new(mask << 3 | other, need);
        let result = entries
            .chain([(tag::OTHER, (other, false))])
            .find_map(|(tag, (granted, named))| check.step(tag, granted, named));
        let own_groups: Vec<_> =
            groups.iter().filter(|(_, named)| *named).map(|(granted, _)| *granted).collect();
        prop_assert_eq!(
            result,
            Some(acl_permits(user.1.then_some(user.0), &own_groups, other, mask, need))
        );
        prop_assert!(!mode_permits(0o7777, true, need | OWN));
    }

    #[test]
    fn no_rule_fires_against_someone_who_gains_nothing(found in 0..32u32, rules in 0..32u32) {
        let fired = Reach(found).fired(rules);
        prop_assert_eq!(fired & !rules, 0);
        prop_assert!(fired == 0 || found & (Reach::UNABLE | Reach::OUTSIDE) == Reach::UNABLE);
        prop_assert_eq!(Reach(Reach::UNABLE).fired(Rule::Symlink.bit()), Rule::Symlink.bit());
    }
}

#[test]
fn a_crowded_ring_leaves_room_for_other_budgets() {
    let mut budget = Budget::default();
    let mut ring = Ring { waiting_bytes: RING_BYTES as u64 - 1, read_position: 7 };
    for _ in 0..2 {
        assert_eq!(
            (0..100).filter(|_| budget.spend(SECOND, ring)).count() as u64,
            BUDGET_WHEN_CROWDED
        );
        ring.read_position += 1;
    }
}
