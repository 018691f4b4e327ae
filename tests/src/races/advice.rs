//! What an event says of a link, and the exception that is made from it.

use sxn_api::event::Event;

use crate::harness::prelude::*;

pub fn trials() -> Vec<Trial> {
    trials![
        an_exception_lasts_through_uploads_and_releases,
        an_exception_for_a_file_covers_no_other,
        a_subordinate_id_is_shown_as_its_owners,
    ]
}

fn release(number: u32, link: &str, target: &str) {
    let script = format!(
        "cd home; mkdir -p releases/{number}; ln -s {} releases/{number}/{link}
         ln -sfn releases/{number} current",
        full(target)
    );
    must_as(MALLORY, &script);
}

fn refusal_of(actor: u32, script: &str) -> Event {
    let events = Events::from_now();
    assert!(!sh(actor, script));
    events.races().into_iter().find(|event| event.prevented).unwrap()
}

fn load_report_since(event: &Event) {
    must(&format!("sxnctl report --since {} > site.toml", event.time));
    sxnctl("policy load site.toml").exits(0);
}

fn an_exception_lasts_through_uploads_and_releases() {
    must_as(SERVICE, "mkdir -p logs/uploads/2026 logs/uploads/2027 logs/private");
    release(1, "uploads", "logs/uploads");
    let event = refusal_of(SERVICE, "touch home/current/uploads/2026/a");
    assert_eq!(event.path, Some(full("home/releases/1/uploads")));
    assert_eq!(event.leads_to, Some(full("logs/uploads")));
    let held = refusal_of(SERVICE, "cd home/current/uploads; touch 2026/a");
    assert_eq!(held.leads_to, event.leads_to);

    load_report_since(&event);
    release(2, "uploads", "logs/uploads");
    must_as(SERVICE, "touch home/current/uploads/b home/current/uploads/2027/c");
    release(3, "uploads", "logs/private");
    refusal_of(SERVICE, "touch home/current/uploads/d");
}

fn an_exception_for_a_file_covers_no_other() {
    release(1, "settings", "etc/config");
    let event = refusal_of(ROOT, "tee -a home/current/settings");
    assert_eq!(event.leads_to, None);
    load_report_since(&event);
    release(2, "settings", "etc/config");
    must("tee -a home/current/settings");
    release(3, "settings", "etc/secret");
    refusal_of(ROOT, "tee -a home/current/settings");
}

fn a_subordinate_id_is_shown_as_its_owners() {
    fs::write("/etc/subuid", "peer:700000:65536\n").unwrap();
    must("ln -s $PWD/etc/config drop/link; chown -h 700999 drop/link");
    eventually("the daemon has read the file", || {
        let event = refusal_of(ROOT, "tee -a drop/link");
        let owner = event.culprit.unwrap().subordinate_of;
        owner.as_deref() == Some("peer") && event.message.contains("peer's subordinate uid 700999")
    });
}
