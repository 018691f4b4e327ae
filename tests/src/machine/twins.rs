//! The paper's two cases, with the tracer as a unit of the installed package.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;

use super::system::*;
use crate::harness::far::{self, FAR, NEAR, THERE};
use crate::harness::memory::remembers;
use crate::harness::prelude::*;

pub fn trials() -> Vec<Trial> {
    trials![enforcing: slow_nginx_goes_on_as_its_twin, slow_scp_delivers_a_scrubbed_mailbox]
}

const MARKER: &str = "hunter2";

fn keep(terms: &str) {
    sxnd::load("twins", &format!("[secrets]\npaths = ['{}']\n{terms}", full("site/private")));
}

fn workers() -> Vec<u32> {
    let pids = must("pgrep -f '^nginx: worker'");
    pids.lines().map(|pid| pid.parse().unwrap()).collect()
}

fn still_serves(mut connection: &TcpStream) -> bool {
    connection.write_all(b"GET /public HTTP/1.1\r\nHost: near\r\n\r\n").unwrap();
    BufReader::new(connection).lines().any(|line| line.unwrap() == "public")
}

fn slow_nginx_goes_on_as_its_twin() {
    far::connect();
    let site = full("site");
    must(&format!(
        "mkdir -p site/private; yes {MARKER} | head -n 3000 > site/private/dump.html; echo public > site/public
         openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=near -keyout tls.pem -out tls.pem"
    ));
    let start = |count: u32| {
        fs::write("nginx.conf", format!(
            "user www-data; worker_processes {count}; daemon off; events {{}}
             http {{ server {{ listen {NEAR}:8080; listen {NEAR}:8443 ssl; root {site}; sendfile on; gzip on; keepalive_timeout 1h;
                               ssl_certificate {site}/../tls.pem; ssl_certificate_key {site}/../tls.pem; }} }}"
        ))
        .unwrap();
        must(&format!(
            "systemd-run -q -u site -p SystemCallFilter=@system-service nginx -c {site}/../nginx.conf"
        ));
        eventually("it serves", || {
            sh(ROOT, &format!("test $(pgrep -cf '^nginx: worker') = {count}"))
        });
    };
    let ways = [
        format!("http://{NEAR}:8080"),
        format!("--compressed http://{NEAR}:8080"),
        format!("-k https://{NEAR}:8443"),
    ];
    let get = |way: &str, path: &str| must(&format!("{THERE} curl -s {way}/{path} || true"));
    start(1);
    assert!(ways.iter().all(|way| get(way, "private/dump.html").contains(MARKER)));
    assert!(remembers(workers()[0], MARKER));
    must("systemctl stop site");

    for (count, moment) in [(1, "leak"), (2, "leak"), (2, "read")] {
        keep(&format!("on_leak = 'swap'\nswap_at = '{moment}'"));
        start(count);
        let before = workers();
        let other = TcpStream::connect((NEAR, 8080)).unwrap();
        for way in &ways {
            let events = Events::from_now();
            let case = format!("{count}, {moment}, {way}");
            assert!(still_serves(&other), "{case}");
            let got = get(way, "private/dump.html");
            let leaks = events.of_rule("leak");
            assert!(got == "x".repeat(24_000), "{case}: {got:.40} {leaks:#?}");
            assert!(leaks.iter().all(|leak| leak.action == "swapped"), "{case}: {leaks:#?}");
            assert_eq!(get(way, "public"), "public\n", "{case}: {:#?}", events.of_rule("leak"));
            assert!(still_serves(&other), "{case}: {:#?}", events.of_rule("leak"));
            assert_eq!(workers(), before, "{case}");
            for worker in &before {
                sxnctl(&format!("secret why {worker}")).says("not tainted");
                assert!(!remembers(*worker, MARKER), "{case}");
            }
        }
        must("systemctl stop site");
    }
    assert!(must("systemctl list-units --state running 'sxn-twin@*'").contains("tracer"));
    must("sxnctl policy remove twins");
    eventually("the tracer has gone", || !sh(ROOT, "pgrep -f '^/usr/bin/sxnd trace'"));
}

const MAILBOX: &str = "From alice@example.org Mon Jan  5 10:00:00 2026
From: Alice <alice@example.org>
Subject: hunter2
MIME-Version: 1.0
Content-Type: multipart/mixed; boundary=\"part\"

--part
Content-Type: text/plain

My password is hunter2.
--part
Content-Type: application/pdf
Content-Transfer-Encoding: base64

aHVudGVyMg==
--part--

From bob@example.org Mon Jan  5 11:00:00 2026
From: Bob <bob@example.org>
Subject: Re: hunter2

So is mine.
";

fn slow_scp_delivers_a_scrubbed_mailbox() {
    far::connect();
    must("mkdir -p site/private /run/sshd; ssh-keygen -q -t ed25519 -N '' -f id");
    fs::write("site/private/inbox", MAILBOX).unwrap();
    must(&format!(
        "{THERE} /usr/sbin/sshd -p 2222 -o PidFile=$PWD/pid -o AuthorizedKeysFile=$PWD/id.pub -o StrictModes=no"
    ));
    let copy = |options: &str| {
        must(&format!(
            "rm -f copy; scp {options} -P 2222 -i id -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null \
             site/private/inbox {FAR}:$PWD/copy > /dev/null 2>&1 || true"
        ));
        fs::read_to_string("copy").unwrap_or_default()
    };
    assert_eq!(copy(""), MAILBOX);

    keep("on_leak = 'scrub'");
    // SFTP, and the protocol that scp had in the paper's day.
    for options in ["", "-O"] {
        let events = Events::from_now();
        let got = copy(options);
        let leaks = events.of_rule("leak");
        assert_eq!(got.len(), MAILBOX.len(), "{options}: {leaks:#?}");
        assert_eq!(leaks[0].action, "scrubbed");
        for private in [MARKER, "lice", "bob", "example", "password", "aHVu", "mine"] {
            assert!(!got.contains(private), "{got}");
        }
        let read = must(
            "rm -rf split; mkdir split; git mailsplit -osplit copy; git mailinfo /dev/null /dev/null < split/0002",
        );
        assert!(read.starts_with("2\n") && read.contains("Subject: x"), "{read}");
        assert!(
            got.contains("Content-Type: multipart/mixed")
                && got.contains("Content-Type: application/pdf"),
            "{got}"
        );
    }
    must("kill $(cat pid); sxnctl policy remove twins");
}
