//! Patterns for secrets, and who may taint whom.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use sxn_common::NO_USER;
use sxn_common::secrets::Mark;
use sxn_common::secrets::spread::{Process, may_label, tainting};
use sxn_policy::secrets::{Pattern, matches};

fn path_of(parts: &[&str]) -> Vec<u8> {
    parts.iter().flat_map(|part| ["/", part]).collect::<String>().into_bytes()
}

/// The meaning of a pattern, name by name. It stands for all beneath it too.
fn covers(pattern: &[&str], path: &[&str]) -> bool {
    let fits = |wanted: &str, name: &str| match wanted {
        "*" => true,
        "?" => name.len() == 1,
        "a*" => name.starts_with('a'),
        _ => wanted == name,
    };
    match (pattern, path) {
        ([], _) => true,
        (_, []) => false,
        (["**", rest @ ..], [_, beneath @ ..]) => covers(rest, path) || covers(pattern, beneath),
        ([wanted, rest @ ..], [name, beneath @ ..]) => fits(wanted, name) && covers(rest, beneath),
    }
}

proptest! {
    #[test]
    fn the_kernels_forms_mean_what_the_pattern_does(
        pattern in vec(select(&["a", "b", "*", "?", "a*", "**"][..]), 1..5),
        path in vec(select(&["a", "b", "ab"][..]), 1..6),
    ) {
        let forms = Pattern(path_of(&pattern)).forms();
        let text = path_of(&path);
        let matching: Vec<_> = forms.filter(|form| matches(form, &text)).collect();
        prop_assert_eq!(!matching.is_empty(), covers(&pattern, &path));
        // The kernel skips a directory that matches no form's, so that must never hide a match.
        let directory = [path_of(&path[..path.len() - 1]), b"/".to_vec()].concat();
        prop_assert!(
            matching.iter().all(|form| matches(&Pattern::directory_form(form), &directory))
        );
    }

    #[test]
    fn a_users_taint_reaches_no_service_and_no_strangers_file(
        user in 1..4u32,
        uids in vec(0..4u32, 0..4),
        other in 0..4u32,
    ) {
        prop_assume!(other != user);
        let through_sudo = |by, &uid| Process { uid, euid: uid, loginuid: user }.actor(by);
        let by = [user].iter().chain(&uids).fold(0, through_sudo);
        let service = Process { uid: other, euid: other, loginuid: NO_USER };
        prop_assert!(may_label(by, user) && !may_label(by, other) && !service.may_take(by));
    }

    #[test]
    fn a_mark_is_a_users_own_only_if_all_that_it_has_absorbed_is(
        parts in vec((1..8u64, 1..3u32, 0..2u16, 0..2u16), 1..5),
    ) {
        let mark = |&(policies, by, is_own, is_from_trusted)| {
            Mark { policies, by, is_own, is_from_trusted, ..Mark::default() }
        };
        let parts: Vec<_> = parts.iter().map(mark).collect();
        let mut all = Mark::default();
        parts.iter().for_each(|part| all.absorb(part, u64::MAX));
        prop_assert_eq!(all.belongs_to(1), parts.iter().all(|part| part.belongs_to(1)));
        prop_assert_eq!(all.is_from_trusted, parts.iter().map(|part| part.is_from_trusted).min().unwrap());
    }

    #[test]
    fn trust_spares_only_from_a_policys_own_secrets(own: u64, derived: u64, spared: u64) {
        let passed = (own | derived) & !tainting(own, derived, spared);
        prop_assert_eq!(passed, own & spared);
    }
}

#[test]
fn likely_mistakes_are_named() {
    let stars = format!("[secrets]\npaths = ['{}']", r"/a/\x2a\x2a".repeat(30));
    for (text, cause) in [
        ("[secrets]\npaths = ['/']", "whole machine"),
        ("[secrets]\npaths = ['/home/$USER/.ssh']", "a variable"),
        ("[secrets]\npaths = ['/a, /b']", "a list"),
        ("[secrets]\nnotify = ['/usr/bin/logger -t leak']", "each argument"),
        ("[[except]]\nkind = 'secrets'\nunder = ['/srv']", "neither `under`"),
        ("[secrets]\non_leak = 'scrub'\ntwin = false", "needs a twin"),
        ("[secrets]\nswap_at = 'read'", "never swaps"),
        ("[secrets]\nscrubbers = [{ paths = ['**/*.txt'] }]", "`paths` and `command`"),
        ("[secrets]\nscrubbers = [{ paths = [], command = ['/a'] }]", "`paths` and `command`"),
        ("[secrets]\nscrubbers = [{ paths = ['/a'], command = ['tr a x'] }]", "absolute path"),
        ("[secrets]\non_read = 'deny'\non_leak = 'swap'", "no read gets this far"),
        ("[secrets]\ntrusted_units = ['nginx']", "nginx.service"),
        (&stars, "** 3 times"),
    ] {
        let error = sxn_policy::parse(text).unwrap_err().render("p.toml", text);
        assert!(error.contains(cause), "{error}");
    }
}
