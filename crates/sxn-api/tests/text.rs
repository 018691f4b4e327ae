use proptest::prelude::*;
use sxn_api::event::Event;
use sxn_api::text::{escape, printable, unescape};

proptest! {
    #[test]
    fn escaping_is_reversible_and_printable(
        start: Vec<u8>,
        middle in r"(\\x[0-9a-f]{0,2}|\PC|\pC){0,8}",
        end: Vec<u8>,
    ) {
        let bytes = [&start, middle.as_bytes(), &end].concat();
        let text = escape(&bytes);
        prop_assert_eq!(unescape(&text), bytes);
        prop_assert!(!text.contains(char::is_control));
        prop_assert_eq!(&printable(&text), &text);
    }
}

#[test]
fn ordinary_text_stays_as_it_is() {
    assert_eq!(escape("/srv/данные/a b.txt".as_bytes()), "/srv/данные/a b.txt");
    assert_eq!(escape(b"\xff\n\\\xe2\x80\xae"), r"\xff\x0a\x5c\xe2\x80\xae");
}

#[test]
fn times_have_microseconds() {
    let event = Event { time: "2026-01-05T10:00:00Z".parse().unwrap(), ..Event::default() };
    assert_eq!(serde_json::json!(event)["time"], "2026-01-05T10:00:00.000000Z");
}
