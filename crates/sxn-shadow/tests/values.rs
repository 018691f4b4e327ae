//! The values that get stand-ins.

use proptest::prelude::*;
use sxn_shadow::{Form, credentials, values};

/// Each value, and after an `@` its place.
fn listed(form: &Form, content: &str) -> Vec<String> {
    let list = form.values.iter().map(|value| match &value.place {
        Some(place) => format!("{}@{place}", &content[value.range.clone()]),
        None => content[value.range.clone()].to_owned(),
    });
    list.collect()
}

#[test]
fn finds_the_values_of_each_format() {
    let cases: [(&str, &str, &[&str]); 12] = [
        ("/.npmrc", "registry=https://r/\n//r/a/:_authToken = A1 ; mine\n", &["A1@//r/a/"]),
        ("/.npmrc", "//r/:_authToken=${TOKEN}\nalways-auth=true\n_auth=\"A1=\"\n", &["A1="]),
        (
            "/pip.conf",
            "[global]\nindex-url = https://me:A%401@r/simple\n",
            &["A%401@https://r/simple"],
        ),
        (
            "/.netrc",
            "machine r\n login password\n password A1\ndefault password \"A 2\"",
            &["A1@//r", "A 2"],
        ),
        ("/.cargo/credentials.toml", "[registries.own]\ntoken = \"A1\"\n", &["A1@registries.own"]),
        ("/.cargo/config.toml", "own = { index = \"i\", token = 'A1' }\n", &["A1"]),
        (
            "/.git/config",
            "[http \"https://r/\"]\n\textraheader = AUTHORIZATION: basic A1\n",
            &["A1@https://r/"],
        ),
        ("/.git/config", "[remote \"a\"]\n\turl = ssh://git@r/a\n", &[]),
        ("/.env", "ONE=A1 # first\nexport TWO='A 2'\n", &["A1", "A 2"]),
        ("/key.json", "{\"key\": \"A1\"}\n", &["A1"]),
        ("/hosts.yml", "host:\n  token: \"A1\"\n", &["A1"]),
        ("/token", "A1:b=c\n", &["A1:b=c"]),
    ];
    for (name, content, expected) in cases {
        let windows = format!("\u{feff}{}", content.replace('\n', "\r\n"));
        for content in [content, &windows] {
            let form = values(name.as_bytes(), content.as_bytes());
            assert_eq!(listed(&form, content), expected, "{content}");
            assert!(!String::from_utf8_lossy(&form.text).contains("A1"), "{content}");
        }
    }
}

#[test]
fn comments_and_utf16_are_filled() {
    assert_eq!(credentials(b"/.npmrc", b"# was A1\nfund=false\n").text, b"#xxxxxxx\nfund=false\n");
    assert_eq!(credentials(b"/.npmrc", b"A\x001\x00").text, b"xxxx");
}

proptest! {
    #[test]
    fn values_lie_apart_and_are_gone(
        name in "/(.npmrc|.netrc|.env|a.json|a.yml|token)",
        content in r#"(token|password|machine|extraheader|https://|[@:="'#{}/ \n\[\]]|[a-c]{1,21}){0,16}"#,
    ) {
        let form = values(name.as_bytes(), content.as_bytes());
        prop_assert_eq!(form.text.len(), content.len());
        let mut end = 0;
        for value in form.values {
            prop_assert!(end <= value.range.start && !value.range.is_empty());
            prop_assert!(form.text[value.range.clone()].iter().all(|byte| *byte == b'x'));
            end = value.range.end;
        }
    }
}
