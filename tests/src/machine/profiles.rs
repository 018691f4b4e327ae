//! Services under profiles, from their making to an update of libc.

use sxn_api::event::{CALLS, Event};

use super::system::*;
use crate::harness::prelude::*;

pub fn trials() -> Vec<Trial> {
    trials![enforcing:
        slow_nginx_is_hardened_with_one_command,
        status_tells_of_a_service_that_is_killed_again_and_again,
        slow_hardened_services_follow_updates,
        slow_nginx_under_an_analysed_profile,
        slow_nginx_under_a_learned_profile,
    ]
}

const LIBC: &str = "/usr/lib/x86_64-linux-gnu/libc.so.6";
const DROP_IN: &str = "/run/systemd/system/nginx.service.d";

fn configure() {
    let site = format!("server {{ listen 127.0.0.1:8080; root {}; }}", full("etc"));
    fs::write("/etc/nginx/conf.d/site.conf", site).unwrap();
}

/// Requests from several connections at once, with a reload and new logs in their midst.
fn serve() {
    let load = "curl -sSf --parallel --parallel-max 4 'http://127.0.0.1:8080/config?[1-150]'";
    let pages = must(&format!(
        "{load} & systemctl reload nginx; wait $!
         kill -USR1 $(cat /run/nginx.pid); {load}; curl -s -o /dev/null http://127.0.0.1:8080/secret"
    ));
    assert_eq!(pages, CONFIG.repeat(300));
}

fn alarms(work: impl FnOnce()) -> Vec<Event> {
    let events = Events::from_now();
    undisturbed(work);
    events.all().into_iter().filter(|event| event.kind == CALLS).collect()
}

fn a_whole_life() {
    must("systemctl restart nginx");
    serve();
    must("systemctl stop nginx");
}

/// The master's next `chown`, of a log, must be refused once the profile lacks the call.
fn assert_held(file: &str) {
    must(&format!("systemctl start nginx; grep -v '\"chown\"' {file} > cut/{file}"));
    let events = Events::from_now();
    must(&format!(
        "sxnctl policy load cut/{file}; rm /var/log/nginx/access.log; kill -USR1 $(cat /run/nginx.pid)"
    ));
    eventually("the call is refused", || events.of_rule("number").iter().any(|one| one.prevented));
    must("sxnctl policy remove nginx; systemctl stop nginx");
}

fn await_rebinding() {
    let digest = must(&format!("sha256sum {LIBC}"));
    let lacking = format!("grep -L {} {}/calls-*.toml || true", &digest[..64], sxnd::POLICIES);
    eventually("all are rebound", || must(&lacking).is_empty() && sxnctl("status").code == 0);
}

fn slow_nginx_is_hardened_with_one_command() {
    configure();
    sxnctl("profile harden nginx").exits(1).says("start it first");
    must("systemctl start nginx");
    sxnctl("profile harden nginx").exits(0).says("ptrace").says("policy remove calls-nginx");
    assert_eq!(alarms(|| (serve(), drop(must("systemctl restart nginx"))).1), []);

    update_build("/usr/sbin/nginx");
    let digest = must("sha256sum /usr/sbin/nginx");
    eventually("it is rebound", || sxnctl("policy show calls-nginx").out.contains(&digest[..64]));
    sxnctl("policy remove calls-nginx").exits(0);
    sxnctl("profile harden nginx").exits(0).says("until `systemctl restart nginx.service`");
    must("systemctl stop nginx; sxnctl policy remove calls-nginx");
}

fn status_tells_of_a_service_that_is_killed_again_and_again() {
    sxnd::load(
        "looping",
        "scope.units = ['looping.service']\ncalls.deny = ['uname']\ncalls.on_violation = 'kill'",
    );
    must("systemd-run -q --unit looping -p Restart=always -p StartLimitIntervalSec=0 uname");
    eventually("status says so", || sxnctl("status").code == 4);
    sxnctl("status").says("has killed processes of looping.service");
    must("systemctl stop looping; sxnctl policy remove looping; sxnctl status");
}

fn slow_hardened_services_follow_updates() {
    const SERVICES: &str = "nginx ssh cron postgresql";
    configure();
    must(&format!(
        "ssh-keygen -q -t ed25519 -N '' -f key; install -D -m 600 key.pub /root/.ssh/authorized_keys
         systemctl start {SERVICES}; for unit in {SERVICES}; do sxnctl profile harden $unit; done"
    ));
    let work = || {
        serve();
        must(
            "systemctl reload ssh postgresql; rm -f /run/cron-ran; logrotate --force /etc/logrotate.conf
             echo '* * * * * root touch /run/cron-ran' > /etc/cron.d/held
             runuser -u postgres -- psql -c 'create temp table t as select 42' -c checkpoint
             ssh -i key -o StrictHostKeyChecking=no -o ConnectionAttempts=9 localhost true",
        );
        eventually("cron has run its job", || exists("/run/cron-ran"));
    };
    let restart = || drop(must(&format!("systemctl restart {SERVICES}")));
    undisturbed(work);
    undisturbed(|| {
        update_build(&must("realpath /usr/lib/x86_64-linux-gnu/libcrypto.so.3").replace('\n', ""));
        update_build(LIBC);
        restart();
        work();
        await_rebinding();
    });
    assert_eq!(alarms(|| (restart(), work()).1), []);
    must(&format!(
        "rm /etc/cron.d/held /root/.ssh/authorized_keys; systemctl stop nginx ssh postgresql
         for unit in {SERVICES}; do sxnctl policy remove calls-$unit; done"
    ));
}

fn slow_nginx_under_an_analysed_profile() {
    configure();
    let made = sxnctl("--json profile analyze /usr/sbin/nginx -o nginx.toml").exits(0).json();
    assert!(made[0]["calls"].as_array().unwrap().len() < 362 / 2);
    must("mkdir cut; systemctl start nginx; sxnctl policy load nginx.toml");
    assert_eq!(alarms(|| (serve(), a_whole_life()).1), []);

    assert_held("nginx.toml");

    must(&format!(
        "mkdir -p {DROP_IN}; sxnctl profile export nginx.toml --format systemd > {DROP_IN}/calls.conf
         systemctl daemon-reload; systemctl start nginx
         grep -q 'Seccomp:.2' /proc/$(cat /run/nginx.pid)/status"
    ));
    serve();
    must(&format!("systemctl stop nginx; rm -r {DROP_IN}; systemctl daemon-reload"));
}

fn slow_nginx_under_a_learned_profile() {
    configure();
    must("mkdir cut; systemd-run -q -d -u recorder sxnctl record -o run.jsonl --unit nginx");
    eventually("it records", || sh(ROOT, "journalctl -u recorder | grep -q 'recording'"));
    // nginx gives a log away only when that is new, so the runs must show both.
    must("rm -f /var/log/nginx/access.log");
    a_whole_life();
    a_whole_life();
    must("systemctl start nginx; rm /var/log/nginx/access.log");
    serve();
    must("systemctl stop nginx; systemctl stop recorder");
    must(
        "sxnctl profile learn --exact -o nginx.toml --program /usr/sbin/nginx run.jsonl; sxnctl policy load nginx.toml",
    );
    assert_eq!(alarms(a_whole_life), []);
    assert_held("nginx.toml");
}
