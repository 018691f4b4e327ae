//! Delivered plus folded plus lost is what happened, and no flood hides another user's event.

use std::collections::BTreeMap;

use nix::sys::signal::Signal;

use crate::harness::prelude::*;

pub fn trials() -> Vec<Trial> {
    trials![
        repeats_fold,
        flood_without_a_daemon_hides_nobody,
        flood_erases_only_its_own_history,
        slow_a_million_denials_add_up,
    ]
}

/// Each test has a culprit of its own, whose spent budget troubles no other.
fn flood(culprit: u32, count: u64, distinct: u64) {
    let link = format!("drop/{culprit}");
    plant_once(culprit, "etc", &link);
    let refused = |number| File::create(format!("{link}/{}", number % distinct)).is_err();
    assert!(act(ROOT, || check((0..count).all(refused))));
}

fn single_event() {
    link_as(SERVICE, full("etc/secret"), "logs/single");
    assert!(!sh(ROOT, "cat logs/single"));
}

/// The growth of the kernel's hits and of the daemon's three totals, which must agree.
fn totals_during(work: impl FnOnce()) -> BTreeMap<String, u64> {
    let before = sxnd::status().events;
    work();
    let mut totals = sxnd::status().events;
    totals.iter_mut().for_each(|(name, count)| *count -= before[name]);
    assert_eq!(
        totals["hits"],
        totals["delivered"] + totals["folded"] + totals["lost"],
        "{totals:?}"
    );
    totals
}

fn has_single_event(events: &Events) -> bool {
    events.races().iter().any(|event| event.path == Some(full("logs/single")))
}

fn repeats_fold() {
    let events = Events::from_now();
    sxnd::signal(Signal::SIGSTOP);
    flood(60100, 3000, 1);
    sxnd::signal(Signal::SIGCONT);
    let [first, repeats] = &events.races()[..] else { panic!("{:#?}", events.races()) };
    assert_eq!((first.count, repeats.count, repeats.repeats.as_ref()), (1, 2999, Some(&first.id)));
}

fn flood_without_a_daemon_hides_nobody() {
    let events = Events::from_now();
    let totals = totals_during(|| {
        sxnd::stop(Signal::SIGKILL);
        flood(60101, 6000, 6000);
        single_event();
        sxnd::start();
    });
    assert_eq!((totals["hits"], events.hits()), (6001, 6001));
    let losses = events.of_rule("loss");
    assert!(
        !losses.is_empty() && losses.iter().all(|loss| loss.culprit.as_ref().unwrap().uid == 60101)
    );
    assert!(has_single_event(&events));
}

fn flood_erases_only_its_own_history() {
    fs::write(sxnd::CONFIG, "[events]\nkeep = '256 KiB'").unwrap();
    sxnd::stop(Signal::SIGTERM);
    sxnd::start_with(command("sxnd").args(["--state-dir", &full("state")]));
    let events = Events::from_now();
    single_event();
    flood(60102, 1000, 1000);
    assert!(has_single_event(&events) && events.races().len() < 500);
    sxnd::stop(Signal::SIGTERM);
    must("[ $(du -sk state | cut -f 1) -lt 1600 ]");
}

fn slow_a_million_denials_add_up() {
    let events = Events::from_now();
    let resident = || {
        must(&format!("awk '/RssAnon/ {{ print $2 }}' /proc/{}/status", sxnd::pid()))
            .trim()
            .parse::<u64>()
            .unwrap()
    };
    let before = resident();
    let totals = totals_during(|| {
        flood(60103, 490_000, 3);
        flood(60103, 10_000, 10_000);
        single_event();
        flood(60103, 500_000, 50);
    });
    assert_eq!((totals["hits"], events.hits()), (1_000_001, 1_000_001));
    assert!(totals["folded"] != 0 && has_single_event(&events));
    assert!(resident() < before + 8192, "{before} KiB grew to {}", resident());
}
