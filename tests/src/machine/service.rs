//! sxnd as systemd runs it: confined, watched, restarted and upgraded.

use std::io::Write;
use std::thread::sleep;
use std::time::Duration;

use sxn_api::methods::Mode;

use super::package::links;
use super::system::*;
use crate::harness::faults::afterwards;
use crate::harness::prelude::*;
use crate::harness::sxnd::Run;

pub fn trials() -> Vec<Trial> {
    trials![enforcing:
        reload_fails_on_invalid_input_and_changes_nothing,
        loads_policies_inside_its_sandbox,
        writes_a_file_that_logrotate_rotates,
        serves_metrics,
        varlinkctl_is_a_client,
        the_journal_has_the_priority_of_each_line,
        slow_a_start_that_was_short_of_descriptors_is_tried_again,
        slow_prometheus_scrapes_it,
        slow_works_while_the_journal_is_stopped,
        attack_never_succeeds_across_stop_restart_and_kill,
        slow_attack_never_succeeds_across_twenty_kills,
        slow_watchdog_replaces_a_hung_daemon,
        attack_never_succeeds_across_an_upgrade,
    ]
}

/// Runs `trouble` while root writes through mallory's link again and again, always in vain.
fn under_attack(trouble: impl FnOnce()) {
    plant("etc/config", "home/bait");
    let mut tries = File::create("tries").unwrap();
    let stop = afterwards("touch stop");
    let victim = spawn(ROOT, move || {
        while !exists("stop") {
            let refusal = fs::write("home/bait", "harm").err().map(|error| error.kind());
            check(refusal == Some(io::ErrorKind::PermissionDenied))?;
            tries.write_all(b".")?;
            sleep(Duration::from_millis(5));
        }
        Ok(())
    });
    let one_more_try = || {
        let before = metadata("tries").len();
        eventually("another try", || config_changed() || metadata("tries").len() > before);
    };
    one_more_try();
    trouble();
    one_more_try();
    drop(stop);
    assert!(victim.succeeds() && !config_changed());
    sxnctl("status").exits(0);
}

/// Signals the daemon, and waits for systemd to start another.
fn replace_by(signal: &str) {
    let old = property("sxn", "MainPID");
    assert_ne!(old, "0");
    must(&format!("kill -{signal} {old}"));
    eventually("a new sxnd is ready", || {
        let state = must("systemctl show --property MainPID,SubState sxn");
        state.contains("SubState=running") && !state.contains(&format!("MainPID={old}\n"))
    });
}

fn reload_fails_on_invalid_input_and_changes_nothing() {
    let _mend = afterwards("rm /etc/sxn/policy.d/typo.toml; systemctl reload sxn");
    fs::write("/etc/sxn/policy.d/typo.toml", "[races]\nsymlnk = 'allow'\n").unwrap();
    assert!(!sh(ROOT, "systemctl reload sxn"));
    eventually("the journal names the mistake", || {
        must("journalctl --boot SYSLOG_IDENTIFIER=sxnctl").contains("typo.toml:2:1")
    });
    assert_eq!(property("sxn", "ActiveState"), "active");
    assert!(!simple_attack());
}

fn loads_policies_inside_its_sandbox() {
    let process = format!("/proc/{}/status", property("sxn", "MainPID"));
    let process = fs::read_to_string(process).unwrap();
    for confinement in ["CapEff:\t000000c000280005\n", "NoNewPrivs:\t1\n", "Seccomp:\t2\n"] {
        assert!(process.contains(confinement), "{process}");
    }
    let exception = "[[except]]\nkind = 'races'\nculprits = ['mallory']\nreason = 'a test'";
    fs::write("lax.toml", format!("{exception}\nunder = ['{}']\n", full("home"))).unwrap();
    sxnctl("policy load lax.toml").exits(0);
    assert!(exists("/etc/sxn/policy.d/lax.toml") && simple_attack());
    sxnctl("policy remove lax").exits(0);
    assert!(!exists("/etc/sxn/policy.d/lax.toml") && !simple_attack());
}

fn writes_a_file_that_logrotate_rotates() {
    let has = |file: &str, name: &str| {
        fs::read_to_string(format!("/var/log/sxn/{file}"))
            .is_ok_and(|log| log.contains(&full(name)))
    };
    let attack = |name: &str| {
        link_as(SERVICE, full("etc/config"), name);
        assert!(!act(ROOT, || fs::write(name, "harm")));
        eventually("the event is in the file", || has("events.jsonl", name));
    };
    edit_configuration("s/^#file/file/");
    attack("logs/first");
    must("logrotate --force /etc/logrotate.d/sxn");
    attack("logs/second");
    assert!(has("events.jsonl.1", "logs/first") && !has("events.jsonl", "logs/first"));
}

fn serves_metrics() {
    edit_configuration("s/^#listen/listen/");
    eventually("the metrics are served", || {
        must("curl -s http://127.0.0.1:9477/metrics || true").contains("{mode=\"enforce\"} 1\n")
    });
}

fn varlinkctl_is_a_client() {
    let run = |verb: &str, rest: &str| {
        Run::from(shell(ROOT, &format!("varlinkctl {verb} {} {rest}", sxnd::SOCKET)))
    };
    let call =
        |method: &str, json: &str| run("call", &format!("org.sxn.Control.{method} '{json}'"));
    run("info", "").exits(0).says("org.sxn.Control");
    run("list-methods", "").exits(0).says("org.varlink.service.GetInfo").says("Control.GetStatus");
    // It parses each description, and says so if it cannot.
    assert_eq!(run("introspect", "").exits(0).errors, "");
    assert_eq!(call("GetStatus", "{}").exits(0).json()[0]["mode"], "enforce");
    call("Reload", r#"{"dry_run": null}"#).exits(0);
    call("SetMode", r#"{"mode": "loud"}"#).exits(1).says(r#""parameter":"mode""#);
    call("Nothing", "{}").exits(1).says(r#""method":"org.sxn.Control.Nothing""#);
    assert!(!simple_attack());
    let events = r#"org.sxn.Control.GetEvents '{"last": 1}'"#;
    run("call --more", events).exits(0).says(&full("home/bait"));
}

fn the_journal_has_the_priority_of_each_line() {
    let at = |priority| must(&format!("journalctl --boot -u sxn -o cat -p {priority}..{priority}"));
    let _mend = afterwards("rm /etc/sxn/policy.d/typo.toml; systemctl reload sxn");
    fs::write("/etc/sxn/policy.d/typo.toml", "[races]\nswop = 'allow'\n").unwrap();
    sxnctl("policy reload").exits(2);
    eventually("each line of the warning is one", || at("warning").contains("did you mean `swap`"));
    assert!(at("info").contains("ready in") && !at("info").contains("swop"));
}

fn slow_a_start_that_was_short_of_descriptors_is_tried_again() {
    let lift = afterwards("rm -r /run/systemd/system/sxn.service.d; systemctl daemon-reload");
    must(
        r"mkdir /run/systemd/system/sxn.service.d
          printf '[Service]\nLimitNOFILE=40\n' > /run/systemd/system/sxn.service.d/few.conf
          systemctl daemon-reload",
    );
    under_attack(|| {
        assert!(!sh(ROOT, "systemctl restart sxn"));
        drop(lift);
        eventually("sxnd runs again", || property("sxn", "SubState") == "running");
    });
    assert!(must("journalctl --boot -u sxn -o cat -p err").contains("Too many open files"));
}

fn slow_prometheus_scrapes_it() {
    serves_metrics();
    must("curl -s http://127.0.0.1:9477/metrics | promtool check metrics");
    let job = "{job_name: sxn, scrape_interval: 5s, static_configs: [targets: ['127.0.0.1:9477']]}";
    fs::write("prometheus.yml", format!("scrape_configs: [{job}]")).unwrap();
    let _stop = afterwards("systemctl stop scraper");
    must(
        "systemd-run --unit scraper --uid prometheus prometheus --config.file $PWD/prometheus.yml \
         --web.listen-address 127.0.0.1:9090",
    );
    let value = |query: &str| {
        let url = "http://127.0.0.1:9090/api/v1/query";
        let reply = must(&format!("curl -s {url} --data-urlencode 'query={query}' || true"));
        let reply: serde_json::Value = serde_json::from_str(&reply).ok()?;
        reply["data"]["result"][0]["value"][1].as_str()?.parse::<u64>().ok()
    };
    assert!(!simple_attack());
    let hits = sxnd::status().events["hits"];
    eventually("Prometheus has the count", || value("sxn_hits_total") >= Some(hits));
    assert!(value(r#"sxn_events_total{rule="symlink",action="denied"}"#) >= Some(1));
    assert_eq!(value(r#"sxn_protection_proven{protection="races"}"#), Some(1));
}

fn slow_works_while_the_journal_is_stopped() {
    let queue: u32 = must("cat /proc/sys/net/unix/max_dgram_qlen").trim().parse().unwrap();
    let events = Events::from_now();
    let daemon = property("sxn", "MainPID");
    let resume = afterwards("systemctl kill --signal CONT systemd-journald");
    must("systemctl kill --signal STOP systemd-journald");
    // More events than the journal's socket holds. Repeated attacks would be folded.
    for _ in 0..queue / 2 + 10 {
        sxnd::set_mode(Mode::Audit);
        sxnd::set_mode(Mode::Enforce);
    }
    assert!(!simple_attack());
    assert!(events.only().prevented);
    let events = events.all();
    assert!(events.len() > queue as usize);
    drop(resume);

    let ids = || must("journalctl --boot --output=cat --output-fields=SXN_ID -t sxnd");
    let last = &events.last().unwrap().id;
    eventually("the journal catches up", || ids().lines().any(|id| id == last));
    let ids = ids();
    for event in &events {
        assert_eq!(ids.lines().filter(|id| *id == event.id).count(), 1, "{event:#?}");
    }
    assert_eq!(property("sxn", "MainPID"), daemon);
}

fn attack_never_succeeds_across_stop_restart_and_kill() {
    assert_eq!(property("sxn", "StartLimitIntervalUSec"), "0");
    under_attack(|| {
        must("systemctl stop sxn");
        sxnctl("status").exits(3).says("still enforcing");
        must("systemctl start sxn; systemctl restart sxn");
        replace_by("KILL");
    });
}

fn slow_attack_never_succeeds_across_twenty_kills() {
    under_attack(|| (0..20).for_each(|_| replace_by("KILL")));
}

fn slow_watchdog_replaces_a_hung_daemon() {
    assert_eq!(property("sxn", "WatchdogUSec"), "1min");
    let _restore = afterwards(
        "rm -r /run/systemd/system/sxn.service.d; systemctl daemon-reload; systemctl restart sxn",
    );
    must(
        r"mkdir /run/systemd/system/sxn.service.d
          printf '[Service]\nWatchdogSec=10s\n' > /run/systemd/system/sxn.service.d/sooner.conf
          systemctl daemon-reload; systemctl restart sxn",
    );
    under_attack(|| replace_by("STOP"));
    eventually("systemd blames the watchdog", || {
        must("journalctl --boot UNIT=sxn.service").contains("Watchdog timeout")
    });
}

fn attack_never_succeeds_across_an_upgrade() {
    let maps = || must("ls /sys/fs/bpf/sxn/maps");
    let old_maps = maps();
    let old_links = links();
    under_attack(|| {
        // A stopped daemon cannot put its pins back, and systemd wakes it only to end it.
        must("systemctl kill --signal=STOP sxn");
        crate::harness::pins::make_outdated();
        assert_ne!(maps(), old_maps);
        let said = must(&format!("dpkg --install {PACKAGE}"));
        assert!(!said.contains("could not start") && !said.contains("audit mode"), "{said}");
    });
    assert_eq!(maps(), old_maps);
    assert_eq!(links(), old_links);
    assert_eq!(sxnd::status().mode, "enforce");
}
