//! What holds for every file.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::Value;
use sxn_shadow::{FILLER, shadow};

const MAIL: &str = "From §\nFrom: §\n §\nDate: §\nMessage-ID: <§>\nX-¤: §\n\
    Content-Type: multipart/mixed;\n boundary=\"=_¤\"\n\n§\n--=_¤\n\
    Content-Type: text/plain; charset=utf-8\nContent-Transfer-Encoding: quoted-printable\n\n§\nTo: §\n--=_¤\n\
    Content-Type: message/rfc822\n\nSubject: §\n\n§\n--=_¤\n\
    Content-Disposition: attachment; filename=\"¤\"\nContent-Transfer-Encoding: base64\n\n¤\n¤\n--=_¤--\n§\n\n\
    From §\nContent-Transfer-Encoding: base64\n\n¤\n";

/// Files with holes: `§` for any text, `¤` for base64.
const TEMPLATES: &[(&str, &str)] = &[
    ("mbox", MAIL),
    ("a.eml", "To: §\nSubject: §\n\n§\n\n§"),
    ("key", "§\n-----BEGIN PRIVATE KEY-----\nComment: §\n\n¤\n¤\n-----END PRIVATE KEY-----\n§\n"),
    (".env", "#§\nexport A=¤§\nB=\"¤\n¤=\n¤\" #§\nC=¤\n¤aB3=\nD=\n"),
    ("credentials", ";§\n[default]\na = ¤§\n  ¤=§\n¤aB3=\nb: ¤\n"),
    ("a.json", "{\"a\": [\"¤\", -1.5, false, null], \"b\": {\"c\": \"¤\"}}\n[]\n"),
    ("a.csv", "¤,\"¤,\n¤\"\n¤,¤\n"),
];

#[rustfmt::skip]
const PIECES: &[&str] = &[
    "\n", "\r\n", "\r", " ", "\t", "\"", "'", "\\", "=", ":", ";", ",", "#", "-", "/", "[", "]", "{", "}", "a", "Z9",
    "From ", "export ", "\u{feff}", "",
];

/// Two texts of one length. No shadow has a `Z`, a `~` or a byte beyond ASCII.
fn secrets() -> impl Strategy<Value = [(String, String); 2]> {
    (1..40usize, 0..100usize).prop_flat_map(|(quads, length)| {
        let text = |pattern: String| proptest::string::string_regex(&pattern).unwrap();
        let secret = || {
            (
                text(format!("~[ -~]{{{length}}}é")),
                text(format!("Z[A-Za-z0-9+/]{{{}}}", quads * 4 - 1)),
            )
        };
        [secret(), secret()]
    })
}

fn json() -> impl Strategy<Value = Value> {
    let scalar = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<f64>().prop_map(Value::from),
        any::<String>().prop_map(Value::from),
    ];
    scalar.prop_recursive(4, 32, 4, |value| {
        prop_oneof![
            vec(value.clone(), 0..4).prop_map(Value::from),
            vec((any::<String>(), value), 0..4).prop_map(Value::from_iter),
        ]
    })
}

fn shape(value: &Value) -> Value {
    match value {
        Value::Null => Value::Null,
        Value::Bool(_) => true.into(),
        Value::Number(_) => 0.into(),
        Value::String(_) => "".into(),
        Value::Array(items) => items.iter().map(shape).collect(),
        Value::Object(members) => {
            members.iter().map(|(key, value)| (key.clone(), shape(value))).collect()
        }
    }
}

/// The shadow, once it has proved to be of the right size and its own shadow.
fn checked_shadow(name: &str, content: &[u8]) -> Vec<u8> {
    let once = shadow(name.as_bytes(), content);
    assert_eq!(once.len(), content.len());
    assert_eq!(
        shadow(name.as_bytes(), &once).escape_ascii().to_string(),
        once.escape_ascii().to_string()
    );
    once
}

proptest! {
    #[test]
    fn private_text_leaves_no_trace(
        (name, template) in select(TEMPLATES),
        secrets in secrets(),
        eol in select(&["\n", "\r\n"][..]),
    ) {
        let [first, second] = secrets.map(|(text, base64)| {
            checked_shadow(
                name,
                template.replace('\n', eol).replace('§', &text).replace('¤', &base64).as_bytes(),
            )
        });
        prop_assert!(first.iter().any(|&byte| byte != FILLER));
        prop_assert!(first.iter().all(|byte| byte.is_ascii() && !b"Z~".contains(byte)));
        prop_assert_eq!(first, second);
    }

    #[test]
    fn json_stays_valid_and_keeps_its_shape(value in json(), pretty in any::<bool>()) {
        let text = if pretty { format!("{value:#}") } else { value.to_string() };
        let parsed = serde_json::from_slice(&checked_shadow("a.json", text.as_bytes())).unwrap();
        prop_assert_eq!(shape(&parsed), shape(&value));
    }

    #[test]
    fn damaged_files_have_a_stable_shadow(
        (name, template) in select(TEMPLATES),
        edits in vec((any::<Index>(), 0..6usize, select(PIECES)), 1..5),
    ) {
        let mut content = template.replace('§', "a b").replace('¤', "QUJD").into_bytes();
        for (at, removed, piece) in edits {
            let at = at.index(content.len());
            content.splice(at..content.len().min(at + removed), piece.bytes());
        }
        checked_shadow(name, &content);
    }

    #[test]
    fn any_bytes_have_a_stable_shadow(
        bytes in vec(any::<u8>(), 0..200),
        pieces in vec(select(PIECES), 0..12),
    ) {
        for (name, _) in TEMPLATES {
            checked_shadow(name, &bytes);
            checked_shadow(name, pieces.concat().as_bytes());
        }
    }
}
