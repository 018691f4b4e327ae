//! The history needs no kernel.

use std::path::Path;

use proptest::prelude::*;
use sxn_api::event::Event;
use sxn_daemon::store::{History, Origin, Share};

const KEEP: u64 = 256 << 10;

fn add(history: &mut History, item: u32, account: u32) -> bool {
    let mut event =
        Event { count: 2, message: format!("{account}: {}", "x".repeat(500)), ..Event::default() };
    let origin = Origin { stream: 1, item: item.to_string(), share: Share::Folded };
    history.add(&mut event, Some(&origin), account).unwrap()
}

fn all(history: &History) -> Vec<Event> {
    let mut events = Vec::new();
    let mut position = 0;
    while position < history.newest() {
        let page = history.after(position, None).unwrap();
        events.extend(page.events.into_iter().map(|(_, event)| event));
        position = page.reached;
    }
    events
}

#[test]
fn what_is_read_again_after_a_crash_is_stored_once() {
    let directory = tempfile::tempdir().unwrap();
    let open = || History::open(&directory.path().join("events.db"), KEEP).unwrap();
    assert!(add(&mut open(), 1, 0));
    let mut history = open();
    assert!(!add(&mut history, 1, 0) && add(&mut history, 2, 0));
    assert_eq!((all(&history).len(), history.total(1, Share::Folded)), (2, 4));
}

#[test]
fn the_heaviest_account_gives_way() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("events.db");
    let mut history = History::open(&path, KEEP).unwrap();
    (0..2000).for_each(|item| assert!(add(&mut history, item, if item < 20 { 7 } else { 8 })));
    let events = all(&history);
    assert_eq!(events.iter().filter(|event| event.message.starts_with("7:")).count(), 20);
    assert!(events.len() > 100 && events.last().unwrap().id.ends_with("-2000"));
    drop(history);
    assert!(path.metadata().unwrap().len() < KEEP + (32 << 10));
}

#[test]
fn a_later_versions_history_is_left_alone() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("events.db");
    rusqlite::Connection::open(&path).unwrap().pragma_update(None, "user_version", 99).unwrap();
    let before = std::fs::read(&path).unwrap();
    let mut history = History::open(&path, KEEP).unwrap();
    assert!(history.problem().unwrap().contains("a later sxn") && add(&mut history, 1, 0));
    assert_eq!(std::fs::read(&path).unwrap(), before);
}

/// Each released version of the format has a file here, which must go on opening whole.
#[test]
fn every_released_history_opens() {
    let directory = tempfile::tempdir().unwrap();
    let released =
        std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released")).unwrap();
    let is_history =
        |file: &std::fs::DirEntry| !file.file_name().as_encoded_bytes().starts_with(b"secrets");
    for file in released.map(Result::unwrap).filter(is_history) {
        let path = directory.path().join(file.file_name());
        let statements = std::fs::read_to_string(file.path()).unwrap();
        rusqlite::Connection::open(&path).unwrap().execute_batch(&statements).unwrap();
        let mut history = History::open(&path, KEEP).unwrap();
        let events = all(&history);
        assert!(
            history.problem().is_none()
                && events.len() == statements.matches("INSERT INTO events").count()
        );
        for event in events {
            assert!(statements.contains(&serde_json::to_string(&event).unwrap()), "{event:?}");
        }
        assert!(add(&mut history, u32::MAX, 0));
    }
}

/// Makes each new event fail to be stored, as a full disk would.
fn set_full(path: &Path, is_full: bool) {
    let mut script = "DROP TRIGGER IF EXISTS full;".to_owned();
    if is_full {
        script +=
            "CREATE TRIGGER full BEFORE INSERT ON events BEGIN SELECT RAISE(FAIL, 'full'); END";
    }
    rusqlite::Connection::open(path).unwrap().execute_batch(&script).unwrap();
}

fn ids(history: &History) -> Vec<String> {
    all(history).into_iter().map(|event| event.id).collect()
}

#[test]
fn events_from_before_the_disk_could_be_read_follow_those_on_it() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("events.db");
    let aside = directory.path().join("aside");
    let mut history = History::open(&path, KEEP).unwrap();
    assert!(add(&mut history, 1, 0));
    let first = ids(&history).remove(0);
    drop(history);
    std::fs::rename(&path, &aside).unwrap();
    std::fs::create_dir(&path).unwrap();

    let mut history = History::open(&path, KEEP).unwrap();
    assert!(add(&mut history, 2, 0));
    history.return_to_disk();
    assert!(history.problem().is_some());
    std::fs::remove_dir(&path).unwrap();
    std::fs::rename(&aside, &path).unwrap();
    history.return_to_disk();
    drop(history);

    let history = History::open(&path, KEEP).unwrap();
    assert_eq!(ids(&history), [first.clone(), first.replace("-1", "-2")]);
    assert_eq!(history.total(1, Share::Folded), 4);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(16))]

    #[test]
    fn readers_see_each_event_once_however_often_the_disk_is_full(
        steps in prop::collection::vec(any::<(bool, bool)>(), 1..12),
    ) {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("events.db");
        let mut history = History::open(&path, KEEP).unwrap();
        let mut count = 0;
        for (is_full, tries_to_return) in steps {
            set_full(&path, is_full);
            count += 1;
            prop_assert!(add(&mut history, count, 0));
            if tries_to_return {
                history.return_to_disk();
                prop_assert_eq!(history.problem().is_some(), is_full);
            }
            prop_assert_eq!(all(&history).len() as u32, count);
        }
        set_full(&path, false);
        history.return_to_disk();
        let seen = ids(&history);
        drop(history);
        let history = History::open(&path, KEEP).unwrap();
        prop_assert_eq!(ids(&history), seen);
        prop_assert_eq!(history.total(1, Share::Folded), 2 * u64::from(count));
    }
}
