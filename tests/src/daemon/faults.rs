//! A machine on which something goes wrong costs no protection, and leaves nothing half done.

use nix::sys::signal::Signal;

use crate::harness::faults::*;
use crate::harness::prelude::*;
use crate::harness::sxnd::{POLICIES, Run};

pub fn trials() -> Vec<Trial> {
    trials![
        slow_a_load_that_fails_at_its_second_file_leaves_neither,
        events_and_policies_return_to_a_disk_that_was_full,
        an_override_that_cannot_be_stored_is_refused,
        ids_of_lost_events_are_not_used_again,
        slow_a_frozen_policy_directory_costs_one_command,
        a_hung_mount_stops_nothing,
        slow_a_hung_name_service_stops_nothing,
        a_step_of_the_clock_ends_an_exception,
        what_others_can_write_is_refused,
        a_busy_port_is_tried_again,
        a_shortage_at_the_start_asks_for_another_try,
        slow_a_shortage_at_any_step_asks_for_another_try,
    ]
}

const LENIENT: &str = "[[except]]\nculprits = ['mallory']\n";

fn slow_a_load_that_fails_at_its_second_file_leaves_neither() {
    fs::write("a.toml", LENIENT).unwrap();
    fs::write("b.toml", "# new").unwrap();
    sxnd::load("b", "# old");
    let second = format!("{POLICIES}/b.toml");
    let _stuck = immutable(&second);
    sxnctl("policy load a.toml b.toml").exits(1).says(&format!("cannot replace {second}"));
    assert!(!simple_attack());
    assert_eq!(must(&format!("ls -A {POLICIES}; cat {second}")), "b.toml\n# old");
    sxnctl("status").exits(0);
}

fn events_and_policies_return_to_a_disk_that_was_full() {
    start_on_small_disk();
    let events = Events::from_now();
    let filler = full_disk("state");
    assert!(!simple_attack());
    sxnd::load("lenient", LENIENT);
    sxnctl("policy mode containers enforce").exits(0);
    sxnctl("status").exits(4).says("kept in memory").says("cannot keep a copy");
    drop(filler);
    sxnctl("status").exits(0);

    fs::write(format!("{POLICIES}/lenient.toml"), "[[except").unwrap();
    sxnd::stop(Signal::SIGKILL);
    start_on_small_disk();
    assert!(events.only().prevented);
    sxnctl("status").says("last good version is in force").says("containers in enforce mode");
    assert!(simple_attack());
    sxnd::stop(Signal::SIGTERM);
}

fn ids_of_lost_events_are_not_used_again() {
    start_on_small_disk();
    let events = Events::from_now();
    let filler = full_disk("state");
    // The log of the database has some room left.
    for round in 0..20 {
        sxnd::load("round", &format!("# {round}"));
    }
    assert!(!simple_attack());
    let lost = events.only();
    sxnctl("status").exits(4).says("kept in memory");
    sxnd::stop(Signal::SIGKILL);
    drop(filler);
    start_on_small_disk();
    let loss = events.of_rule("loss").remove(0);
    assert!(sxnd::number(&loss) > sxnd::number(&lost) && loss.count >= 1);
    sxnctl(&format!("explain {}", lost.id)).exits(1);
    sxnd::stop(Signal::SIGTERM);
}

fn slow_a_frozen_policy_directory_costs_one_command() {
    must(&format!(
        "[ -e /dev/loop0 ] || modprobe loop; truncate -s 4M image; mkfs.ext4 -q image
         mount -o loop image {POLICIES}; rmdir {POLICIES}/lost+found; fsfreeze -f {POLICIES}"
    ));
    let _unmount = afterwards(format!("fsfreeze -u {POLICIES} || true; umount -l {POLICIES}"));
    fs::write("a.toml", LENIENT).unwrap();
    sxnctl("policy load a.toml").exits(1).says("does not answer");
    sxnctl("policy mode containers enforce").exits(0);
    must(&format!("fsfreeze -u {POLICIES}"));
    fs::write("b.toml", "# harmless").unwrap();
    eventually("it answers again", || sxnctl("policy load b.toml").code == 0);
    eventually("the late file has gone", || must(&format!("ls -A {POLICIES}")) == "b.toml\n");
    assert!(!simple_attack());
    sxnctl("policy remove b").exits(0);
}

fn an_override_that_cannot_be_stored_is_refused() {
    must("mount -t tmpfs -o size=4k,mode=700 none /run/sxn/overrides");
    let _unmount = afterwards("umount /run/sxn/overrides");
    assert!(!sh(ROOT, "cat /dev/zero > /run/sxn/overrides/filler"));
    sxnctl("policy mode default audit").exits(1).says("cannot write /run/sxn/overrides");
    assert!(!simple_attack() && sxnd::status().overrides.is_empty());
}

fn a_hung_mount_stops_nothing() {
    let mount = RemoteMount::new("etc", "far");
    let naming = |name| format!("[[except]]\nunder = ['{}/{name}']\n", full("far"));
    sxnd::load("before", &naming("a"));
    mount.hang();
    sxnd::load("during", &naming("b"));
    sxnctl("status").exits(0).says(&format!("{} does not answer", full("far")));
    sxnd::restart();
    let events = Events::from_now();
    assert!(!simple_attack() && events.only().prevented);
    sxnd::load("lenient", LENIENT);
    assert!(simple_attack());
    drop(mount);
    sxnd::stop(Signal::SIGTERM);
}

fn slow_a_hung_name_service_stops_nothing() {
    let hung = hung_name_service();
    let events = Events::from_now();
    assert!(!simple_attack());
    assert_eq!(events.only().culprit.unwrap().user.as_deref(), Some("mallory"));
    sxnd::sxnctl_as(PEER, "tail --no-follow -n 0").exits(0);
    eventually("status says so", || sxnctl("status").exits(0).out.contains("does not answer"));
    sxnd::load("lenient", LENIENT);
    assert!(simple_attack());
    drop(hung);
    eventually("it answers again", || {
        !must("touch /etc/group; sxnctl status").contains("does not answer")
    });
}

fn a_step_of_the_clock_ends_an_exception() {
    sxnd::load("lenient", &format!("{LENIENT}expires = {}", must("date -d '2 days' +%F")));
    assert!(simple_attack());
    must("date -s '4 days'");
    let back = afterwards("date -s '4 days ago'");
    // An answer to root waits for the daemon to catch up, and for nothing else.
    sxnd::status();
    assert!(!simple_attack());
    drop(back);
    sxnd::status();
    assert!(simple_attack());
}

fn what_others_can_write_is_refused() {
    let policy = format!("{POLICIES}/lenient.toml");
    fs::write(&policy, LENIENT).unwrap();
    fs::write(sxnd::CONFIG, "").unwrap();
    for (loosen, tighten, path, cause) in [
        ("chmod g+w", "chmod g-w", &*policy, "written by its group"),
        ("chown mallory", "chown root", &*policy, "belongs to uid"),
        ("setfacl -m u:mallory:rw", "setfacl -b", &*policy, "written by its group"),
        ("chmod 1777", "chmod 755", POLICIES, "written by anyone"),
        ("chown mallory", "chown root", "/etc/sxn", "belongs to uid"),
        ("chmod o+w", "chmod o-w", sxnd::CONFIG, "written by anyone"),
    ] {
        must(&format!("{loosen} {path}"));
        let _tighten = afterwards(format!("{tighten} {path}"));
        sxnctl("policy reload").exits(2).says(cause);
        assert!(!simple_attack());
    }
    must(&format!("chmod g+w {policy}"));
    sxnd::restart();
    sxnctl("status").exits(4).says("chmod g-w");
    assert!(!simple_attack());
    must(&format!("chmod g-w {policy}; sxnctl policy reload"));
    assert!(simple_attack());
}

fn a_busy_port_is_tried_again() {
    let holder = std::net::TcpListener::bind("127.0.0.1:9477").unwrap();
    fs::write(sxnd::CONFIG, "metrics.listen = '127.0.0.1:9477'").unwrap();
    sxnd::restart();
    sxnctl("status").exits(0).says("cannot serve metrics");
    drop(holder);
    eventually("the endpoint opens", || super::sinks::get("/metrics").is_ok());
}

fn a_shortage_at_the_start_asks_for_another_try() {
    start_with_descriptors([12, 16, 30, 60]);
}

fn slow_a_shortage_at_any_step_asks_for_another_try() {
    start_with_descriptors(12..=60);
}

/// Each limit stops the start at another step. The programs from before stay through all of them.
fn start_with_descriptors(limits: impl IntoIterator<Item = u32>) {
    sxnd::stop(Signal::SIGTERM);
    let attacker = Attacker::start();
    for limit in limits {
        let start = format!("timeout 60 prlimit --nofile={limit} sxnd");
        Run::from(shell(ROOT, &start)).exits(75).says("Too many open files");
    }
    sxnd::start();
    attacker.finish();
    sxnctl("status").exits(0);
}
