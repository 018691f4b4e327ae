//! Policies and configurations as people type and save them.

use std::collections::BTreeSet;
use std::fs;

use proptest::prelude::*;
use sxn_api::text::escape;
use sxn_policy::model::Races;
use sxn_policy::suggest::{Group, Subject};
use sxn_policy::{BUILT_IN, config, parse, source};

const CLEAN: &str = r#"version = 1
mode = "audit"

[scope]
units = ["nginx*.service"]
programs = ["/usr/sbin/nginx"]
cgroups = ["/system.slice"]
containers = "any"
exclude = { users = ["backup", 34] }

[races]
squat = "deny"

[[except]]
kind = "races"
rules = ["symlink"]
under = ["/srv/backup"]
expires = 2027-01-31
"#;

fn complaint(text: &str) -> String {
    parse(text).unwrap_err().render("p.toml", text)
}

#[test]
fn every_shipped_policy_is_valid() {
    let examples =
        fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../policies/examples")).unwrap();
    let examples: Vec<_> =
        examples.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()).collect();
    assert!(!examples.is_empty());
    for text in examples.iter().map(String::as_str).chain(BUILT_IN.map(|(_, text)| text)) {
        assert!(parse(text).is_ok(), "{}", complaint(text));
    }
    assert_eq!(parse(BUILT_IN[1].1).unwrap().races, Some(Races::default()));
}

#[test]
fn other_spellings_mean_the_same() {
    for variant in [
        CLEAN.replace('\n', "\r\n"),
        format!("\u{feff}{CLEAN}"),
        CLEAN.replace('\n', "  \t\n  "),
        CLEAN.trim_end().to_owned(),
        CLEAN
            .replace("\"deny\"", "\" Deny \"")
            .replace("audit", "AUDIT")
            .replace("symlink", "Symlink"),
        CLEAN.replace("/srv/backup", " /srv//./backup/ ").replace(".slice", ".slice/"),
        CLEAN.replace("34", "\"34\"").replace("2027-01-31", "\"2027-01-31\""),
        CLEAN.replace("2027-01-31", "2027-02-01T01:00:00+01:00"),
    ] {
        assert_eq!(parse(&variant), parse(CLEAN), "{variant}");
    }
}

#[test]
fn mistakes_are_named_at_their_line() {
    for (from, to, place, help) in [
        ("squat", "sqaut", "12:1", "did you mean `squat`?"),
        ("squat", "Squat", "12:1", "did you mean `squat`?"),
        ("[races]", "[Races]", "11:2", "did you mean `races`?"),
        ("squat = \"deny\"", "mode = \"audit\"", "12:1", "belongs at the top"),
        ("\"deny\"", "\"denny\"", "12:9", "did you mean \"deny\"?"),
        ("\"deny\"", "deny", "12:9", "quot"),
        ("\"deny\"", "\u{201c}deny\u{201d}", "12:9", "quot"),
        ("[[except]]", "[except]", "14:1", "double brackets"),
        ("[\"/srv/backup\"]", "\"/srv/backup\"", "17:9", "a list"),
        ("[\"/srv/backup\"]", "[]", "17:9", "all or none"),
        ("/srv/backup", "srv/backup", "17:10", "not absolute"),
        ("/srv/backup", "/srv/*", "17:10", "no wildcards"),
        ("nginx*.service", "nginx", "5:10", "nginx.service"),
        ("version = 1", "version = 2", "1:11", "a later sxn"),
        ("2027-01-31", "\"31/01/2027\"", "18:11", "year-month-day"),
    ] {
        let complaint = complaint(&CLEAN.replace(from, to).replace('\n', "\r\n"));
        assert!(
            complaint.starts_with(&format!("p.toml:{place}: ")) && complaint.contains(help),
            "{complaint}"
        );
    }
    assert!(complaint("[[except]]\nreason = 'none'").contains("would allow everything"));
}

#[test]
fn limits_and_encodings_are_named() {
    assert!(source::read(std::io::repeat(b'#')).unwrap_err().message.contains("1024 KiB"));
    assert!(
        source::read(&b"\n\xff\xfem\0"[..]).unwrap_err().message.contains("line 2 is not UTF-8")
    );
    assert!(
        complaint(&format!("[scope]\nusers = [{}]", "1,".repeat(1025)))
            .contains("the limit is 1024")
    );
    assert!(parse(&format!("mode = {}", "[".repeat(100_000))).is_err());
    assert!(
        ["../x", ".x", "", "a b", &"n".repeat(64)]
            .iter()
            .all(|name| source::check_name(name).is_err())
    );
}

#[test]
fn the_configuration_is_read() {
    let text = "mode = 'Audit'\n[events]\nkeep = '1.5 mib'\nredact = ['a+']\n[metrics]\n[otlp]\n[tx]\nusers = []";
    let config = config::parse(text).unwrap();
    assert_eq!((config.mode.word(), config.keep, config.redact.len()), ("audit", 3 << 19, 1));
    for (text, cause) in [
        ("[events]\nkeep = '64 apples'", "not a size"),
        ("[events]\nredact = ['(']", "not a regular expression"),
        ("[metrics]\nlisten = '9477'", "not an address"),
    ] {
        assert!(config::parse(text).unwrap_err().message.contains(cause), "{text}");
    }
}

proptest! {
    #[test]
    fn a_damaged_policy_parses_or_gets_a_printable_error(
        at in 0..CLEAN.len(),
        cut in 0..6usize,
        noise in r#"[\[\]{}"'=,.\n\\é\x1b\x00 a-z0-9]{0,4}"#,
    ) {
        let text = format!("{}{noise}{}", &CLEAN[..at], &CLEAN[(at + cut).min(CLEAN.len())..]);
        if let Err(error) = parse(&text) {
            let shown = error.render("p.toml", &text);
            prop_assert!(
                shown.starts_with("p.toml:") && !shown.replace('\n', "").contains(char::is_control)
            );
        }
    }

    #[test]
    fn a_suggested_exception_names_exactly_its_path(
        name in proptest::collection::vec(1..=255u8, 1..20),
    ) {
        let path = [b"/x", &name[..]].concat().into_iter().enumerate();
        let path: Vec<_> =
            path.filter(|(at, byte)| *at == 0 || *byte != b'/').map(|(_, byte)| byte).collect();
        let rule = "symlink".into();
        let user = "root".into();
        let subject = Subject::Culprit("1000".into());
        let group = Group {
            rule,
            program: escape(&path),
            user,
            subject,
            service: None,
            in_container: false,
        };
        let paths = BTreeSet::from([escape(&path)]);
        let policy = parse(&group.exception(&paths, &paths, "why")).unwrap();
        let [exception] = &policy.exceptions[..] else { panic!("{policy:?}") };
        let paths = vec![path];
        prop_assert_eq!([&exception.under, &exception.selector.programs], [&paths; 2]);
    }
}

#[test]
fn an_otlp_endpoint_as_people_write_it() {
    let url = |text| {
        sxn_policy::config::parse(&format!("otlp.endpoint = '{text}'")).map(|config| config.otlp)
    };
    for text in
        ["http://c:4318", " HTTP://c:4318/ ", "http://c:4318/v1/logs", "http://c:4318/v1/logs/"]
    {
        assert_eq!(url(text).unwrap().unwrap().url, "http://c:4318/v1/logs");
    }
    assert_eq!(url("https://[::1]/otlp").unwrap().unwrap().url, "https://[::1]/otlp/v1/logs");
    for text in [
        "",
        "c:4318",
        "grpc://c:4317",
        "http://a:b@c",
        "http://c:70000",
        "http://:1",
        "http://c/?a",
    ] {
        assert!(url(text).is_err(), "{text}");
    }
}

#[test]
fn otlp_headers_and_certificates() {
    let parse = |scheme, rest| {
        let text = format!("[otlp]\nendpoint = '{scheme}://c'\n{rest}");
        sxn_policy::config::parse(&text).map(|config| config.otlp.unwrap())
    };
    let otlp = parse("https", "headers = { Authorization = 'Bearer s3cret' }").unwrap();
    assert_eq!(otlp.headers[0].0, "authorization");
    assert_eq!(otlp.headers[0].1, "Bearer s3cret");
    assert!(!format!("{otlp:?}").contains("s3cret"));
    for (scheme, rest, cause) in [
        ("http", "ca_file = '/ca.pem'", "the endpoint has none"),
        ("https", "ca_file = 'ca.pem'", "not absolute"),
        ("https", "cert_file = '/c.pem'", "needs both"),
        ("https", "headers = { 'a b' = 'c' }", "not a header's name"),
        ("https", "headers = { Content-Type = 'c' }", "sets this header itself"),
        ("https", "headers = { a = 'é' }", "one line of ASCII"),
    ] {
        let message = parse(scheme, rest).unwrap_err().message;
        assert!(message.contains(cause), "{rest}: {message}");
    }
}
