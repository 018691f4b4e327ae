//! The kernel goes on refusing whatever happens to the daemon.

use nix::sys::signal::Signal;

use crate::harness::pins::{self, PINS};
use crate::harness::prelude::*;

pub fn trials() -> Vec<Trial> {
    trials![
        events_wait_for_the_next_daemon,
        attack_never_succeeds_across_twenty_kills,
        slow_upgrade_to_other_map_layouts,
        slow_upgrade_forgets_no_check,
        removed_pins_are_put_back,
        slow_pins_removed_while_stopped_are_reported,
        unload_with_and_without_the_daemon,
        slow_kernel_arguments_rescue_a_machine,
        slow_damaged_history_is_set_aside,
        slow_upgrade_in_audit_mode_doubles_no_event,
        slow_unload_with_a_hung_daemon,
    ]
}

fn events_wait_for_the_next_daemon() {
    for how in [Signal::SIGTERM, Signal::SIGKILL] {
        let events = Events::from_now();
        sxnd::stop(how);
        assert!(!simple_attack());
        sxnctl("status").exits(3).says("the kernel is still enforcing");
        sxnd::start();
        assert!(events.only().prevented);
    }
}

fn attack_never_succeeds_across_twenty_kills() {
    let events = Events::from_now();
    let attacker = Attacker::start();
    for round in 0..20 {
        sxnd::stop(Signal::SIGKILL);
        if round % 2 == 0 {
            sxnd::start();
        } else {
            // This one dies at some point of its start.
            sxnd::launch(&mut command("sxnd"));
            std::thread::sleep(std::time::Duration::from_millis(60 * round));
        }
    }
    sxnd::stop(Signal::SIGKILL);
    sxnd::start();
    let tries = attacker.finish();
    assert_eq!(events.hits(), tries);
}

fn pinned_maps() -> String {
    must(&format!("ls {PINS}/maps"))
}

fn upgrade() {
    let maps = pinned_maps();
    let links = attached_links();
    sxnd::stop(Signal::SIGTERM);
    pins::make_outdated();
    assert_ne!(pinned_maps(), maps);
    sxnd::start();
    assert_eq!((pinned_maps(), attached_links()), (maps, links));
}

fn slow_upgrade_to_other_map_layouts() {
    let events = Events::from_now();
    let attacker = Attacker::start();
    upgrade();
    let tries = attacker.finish();
    assert_eq!(events.hits(), tries);
    assert!(events.of_rule("tamper").is_empty());
}

/// Between these two daemons the name memory is carried over, and both sets of programs use it.
fn slow_upgrade_forgets_no_check() {
    let attacker = Attacker::repeating(|| {
        check(act(MALLORY, || fs::write("home/input", "")))?;
        check(exists("home/input"))?;
        check(act(MALLORY, || {
            fs::remove_file("home/input")?;
            fs::hard_link("etc/secret", "home/input")
        }))?;
        let was_refused = std::os::unix::fs::chown("home/input", Some(MALLORY), None).is_err();
        check(act(MALLORY, || fs::remove_file("home/input")))?;
        Ok(was_refused)
    });
    let before = must(&format!("ls {PINS}"));
    sxnd::stop(Signal::SIGTERM);
    // Its programs differ only in that they write debug messages.
    sxnd::start_with(command("sxnd").env("RUST_LOG", "debug"));
    assert_ne!(must(&format!("ls {PINS}")), before);
    attacker.finish();
    sxnd::stop(Signal::SIGTERM);
    sxnd::start();
}

/// An audit ends no call, so both sets of programs see it.
fn slow_upgrade_in_audit_mode_doubles_no_event() {
    sxnctl("mode audit").exits(0);
    let events = Events::from_now();
    let attacker = Attacker::expecting(true);
    upgrade();
    let tries = attacker.finish();
    assert_eq!(events.hits(), tries);
}

fn removed_pins_are_put_back() {
    let pins = || must(&format!("find {PINS} 2> /dev/null | sort"));
    let before = pins();
    let attacker = Attacker::start();
    for doomed in ["/links-*/lsm_file_open", "/maps/NAMES_V1-*", ""] {
        let events = Events::from_now();
        sxnd::signal(Signal::SIGSTOP);
        must(&format!("rm -r {PINS}{doomed}"));
        sxnd::signal(Signal::SIGCONT);
        eventually("the pins are back", || pins() == before);
        assert_eq!(events.of_rule("tamper").len(), 1);
    }
    sxnd::stop(Signal::SIGKILL);
    assert!(!simple_attack());
    attacker.finish();
}

fn slow_pins_removed_while_stopped_are_reported() {
    let events = Events::from_now();
    sxnd::stop(Signal::SIGTERM);
    must(&format!("rm {PINS}/links-*/lsm_file_open"));
    eventually("the program is detached", simple_attack);
    sxnctl("status").exits(3).says("nothing is enforced");
    sxnd::start();
    assert!(!simple_attack());
    assert_eq!(events.of_rule("tamper").len(), 1);
}

fn assert_unloaded() {
    sxnd::wait_for_exit();
    assert!(attached_links() == 0 && !exists(PINS) && simple_attack());
    sxnctl("status").exits(3).says("nothing is enforced");
}

fn unload_with_and_without_the_daemon() {
    let events = Events::from_now();
    sxnctl("unload").exits(0);
    assert_unloaded();
    sxnctl("unload").exits(0).says("was not loaded");
    sxnd::start();
    assert!(events.of_rule("tamper").is_empty() && !simple_attack());
    sxnd::stop(Signal::SIGKILL);
    sxnctl("unload").exits(0);
    assert_unloaded();
}

fn slow_unload_with_a_hung_daemon() {
    sxnd::signal(Signal::SIGSTOP);
    sxnctl("unload").exits(0);
    assert!(simple_attack());
    sxnd::signal(Signal::SIGCONT);
    assert_unloaded();
}

/// The machine suite boots with a real argument.
fn slow_kernel_arguments_rescue_a_machine() {
    let boot_with = |argument: &str| {
        fs::write("cmdline", format!("quiet {argument}\n")).unwrap();
        let script = format!("mount --bind {} /proc/cmdline; exec sxnd", full("cmdline"));
        sxnd::stop(Signal::SIGTERM);
        sxnd::start_with(command("unshare").args(["--mount", "sh", "-ec", &script]));
    };
    boot_with("sxn.mode=audit");
    sxnctl("status").exits(0).says("sxn.mode=audit");
    let events = Events::from_now();
    assert!(simple_attack() && !events.only().prevented);
    boot_with("sxn.mode=off");
    sxnctl("status").exits(4).says("sxn.mode=off");
    assert!(attached_links() == 0 && simple_attack());
    sxnd::stop(Signal::SIGTERM);
}

fn start_with_own_state() {
    sxnd::stop(Signal::SIGTERM);
    sxnd::start_with(command("sxnd").args(["--state-dir", &full("state")]));
}

fn slow_damaged_history_is_set_aside() {
    must("mkdir state; seq 5000 > state/events.db");
    start_with_own_state();
    sxnctl("status").exits(0).says("the event history was damaged");
    let events = Events::from_now();
    assert!(!simple_attack() && events.only().prevented);
    must("seq 5000 | cmp - state/events.damaged-*[0-9]");
    sxnd::stop(Signal::SIGTERM);
}
