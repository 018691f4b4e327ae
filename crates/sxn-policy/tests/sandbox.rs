//! The `[sandbox]` table and Ostia's language.

use proptest::prelude::*;
use sxn_policy::sandbox::{Endpoint, Pattern, Sandbox};

fn table(keys: &str) -> Sandbox {
    Sandbox::parse(&format!("[sandbox]\n{keys}")).unwrap()
}

#[test]
fn the_papers_examples_equal_their_tables() {
    for (ostia, keys) in [
        (
            "starting_uid 33\nstarting_gid 34\nstarting_dir /var/www",
            "user = 33\ngroup = 34\ndir = '/var/www'",
        ),
        ("starting uid 33 starting gid 34", "user = 33\ngroup = 34"),
        // In a table, a path stands for all beneath it too, unless it ends in `/.`.
        ("path-allow read /var/foo", "read = ['/var/foo/.']"),
        ("path-allow read /var/*", "read = ['/var']"),
        ("path-allow read write unlink /a/*\n  /b/*", "write = ['/a', '/b']"),
        ("path-allow write /a/* path-allow exec /b/*", "modify = ['/a']\nexec = ['/b']"),
        ("net-allow incoming unix-domain /var/*", "listen = ['unix:///var']"),
        ("net-allow outgoing tcp 128.36.31.50 80", "connect = ['tcp://128.36.31.50:80']"),
        ("net-allow outgoing tcp MYHOST_ADDR 0/0", "connect = ['tcp://self:*']"),
        ("net allow outgoing tcp MYHOSTADDR 0/0", "connect = ['tcp://self:*']"),
        (
            "net-allow incoming udp 10.1.2.3/255.255.0.0 8192/8",
            "listen = ['udp://10.1.0.0/16:8192-8447']",
        ),
    ] {
        assert_eq!(Sandbox::parse(ostia), Ok(table(keys)), "{ostia}");
    }
}

#[test]
fn mistakes_are_named() {
    for (text, cause) in [
        ("path-allow raed /etc", "not a right"),
        ("net-allow outgoing tcp 10.0.0.1", "a port must follow"),
        ("allow everything", "unknown directive"),
        ("[sandbox]\nread = ['etc']", "a path starts with"),
        ("[sandbox]\nconnect = ['tcp://10.0.0.1/8:80']", "could mean the network"),
        ("[sandbox]\nconnect = ['tcp://::1:80']", "in brackets"),
        ("[sandbox]\nlisten = ['tcp://a.example:80']", "not at a name"),
        ("mode = 'audit'\n[sandbox]", "no audit mode"),
        ("[races]", "no [sandbox] table"),
    ] {
        let message = Sandbox::parse(text).unwrap_err().message;
        assert!(message.contains(cause), "{text}: {message}");
    }
}

/// Matches the slow way.
fn matches(pattern: &[&str], name: &[&str]) -> bool {
    fn part(pattern: &[u8], name: &[u8]) -> bool {
        match (pattern, name) {
            ([b'*', rest @ ..], _) => (0..=name.len()).any(|skipped| part(rest, &name[skipped..])),
            ([wanted, rest @ ..], [byte, more @ ..]) => {
                (wanted == byte || *wanted == b'?') && part(rest, more)
            }
            _ => pattern.is_empty() && name.is_empty(),
        }
    }
    match (pattern, name) {
        ([], _) => true,
        (["**", rest @ ..], _) => (0..=name.len()).any(|skipped| matches(rest, &name[skipped..])),
        ([first, rest @ ..], [own, more @ ..]) => {
            part(first.as_bytes(), own.as_bytes()) && matches(rest, more)
        }
        _ => false,
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn a_pattern_matches_as_a_glob_does(
        text in r"(/(\*\*|[ab?]{1,2}|[ab]?\*[ab]?)){1,3}",
        name in "(/[ab]{1,2}){0,4}",
    ) {
        let [wanted, parts] =
            [&text, &name].map(|path| path.split('/').skip(1).collect::<Vec<_>>());
        prop_assert_eq!(
            Pattern::parse(&text).unwrap().matches(name.as_bytes()),
            matches(&wanted, &parts)
        );
    }

    #[test]
    fn any_name_can_be_written_in_a_policy(last in prop::collection::vec(1..=255_u8, 1..12)) {
        prop_assume!(!last.contains(&b'/') && last != b".");
        let pattern = Pattern::tree([b"/", &last[..]].concat());
        prop_assert_eq!(Pattern::parse(pattern.to_string().trim()), Ok(pattern));
    }

    #[test]
    fn an_address_reads_back(
        url in r"(tcp|udp)://(\*|self|[a-c.]{1,5}|10\.0\.0\.0(/[0-9]{1,2})?|\[::(ffff:0:0)?\](/9[0-9])?):(\*|[0-9]{1,5}([-/][0-9]{1,2})?)",
    ) {
        if let Ok(endpoint) = Endpoint::parse(&url) {
            prop_assert_eq!(Endpoint::parse(&endpoint.to_string()), Ok(endpoint));
        }
    }

    #[test]
    fn a_rule_for_requests_reads_back(
        url in r"(GET |post,Read )?https?://(a\.test|10\.0\.0\.0(/8)?|\[::1\])(:8{1,4})?(/(8|a|\*|\*\*|)){0,3}",
    ) {
        if let Ok(endpoint) = Endpoint::parse(&url) {
            prop_assert_eq!(Endpoint::parse(&endpoint.to_string()), Ok(endpoint));
        }
    }

    #[test]
    fn an_error_points_into_the_text(
        text in r"((path-allow|net-allow|starting|uid|dir|read|outgoing|tcp|0/0|/a\*|#|é|\PC{1,4})[ \n]){0,8}",
    ) {
        if let Err(error) = Sandbox::parse(&text) {
            prop_assert!(error.span.clone().is_none_or(|span| text.get(span).is_some()));
            prop_assert!(error.render("file", &text).starts_with("file"));
        }
    }
}
