//! No user can spread taint to a system file, a service or another user.

use std::io::{Read, Write};
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};

use super::*;
use crate::harness::sys::close_listeners;

pub fn trials() -> Vec<Trial> {
    trials![with_secrets:
        not_by_links,
        not_by_writing,
        not_by_being_read,
        a_sink_takes_it_without_a_label,
        slow_a_quota_for_each_user
    ]
}

const OWN: &str = "mkdir home/.ssh; echo own > home/.ssh/id_own";

fn not_by_links() {
    must_as(MALLORY, OWN);
    let tries = "ln -s ../../etc/config home/.ssh/id_soft; ln etc/config home/.ssh/id_hard || true; cat home/.ssh/id_*
                 mv etc/config home/.ssh/id_moved || true; ln -s ../etc home/vault
                 unshare -Urm sh -c 'mount --bind etc vault; cat vault/config'";
    must("chmod 666 etc/config; chmod 755 vault");
    assert!(can(MALLORY, tries) && exists("home/.ssh/id_hard"));
    sxnctl("secret list").exits(0).says("id_own");
    sxnctl(&format!("secret scan {}", full("home"))).exits(0).says("only `secret add` labels it");
    // Nor by a name that it has removed.
    assert!(can(MALLORY, "exec 3< home/.ssh/id_hard; rm home/.ssh/id_hard; cat /proc/self/fd/3"));
    assert!(!is_labelled("etc/config") && leaks("etc/config") && is_labelled("home/.ssh/id_own"));
}

fn not_by_writing() {
    must_as(MALLORY, OWN);
    must("install -m 666 /dev/null etc/open; install -m 4755 /usr/bin/tee setuid-tee");
    must_as(PEER, "install -m 666 /dev/null drop/peers");
    let stream = UnixListener::bind("drop/stream").unwrap();
    let datagram = UnixDatagram::bind("drop/datagram").unwrap();
    must("chmod 777 drop/stream drop/datagram");
    let tries = [
        "cat home/.ssh/id_own >> etc/open",
        "cat home/.ssh/id_own >> drop/peers",
        "./setuid-tee -a etc/config < home/.ssh/id_own",
    ];
    let to_stream = || {
        close_listeners();
        UnixStream::connect("drop/stream")?.write_all(&fs::read("home/.ssh/id_own")?)
    };
    let to_datagram = || {
        close_listeners();
        UnixDatagram::unbound()?.send_to(&fs::read("home/.ssh/id_own")?, "drop/datagram").map(drop)
    };
    let events = Events::from_now();
    assert!(
        tries.iter().all(|script| !can(MALLORY, script))
            && !act(MALLORY, to_stream)
            && !act(MALLORY, to_datagram)
    );
    assert_eq!(
        about_secrets(&events)
            .iter()
            .filter(|event| event.rule == "spread" && event.prevented)
            .count(),
        5
    );
    assert!(["etc/open", "drop/peers", "etc/config"].iter().all(|path| !is_labelled(path)));
    assert!(
        stream.accept().unwrap().0.read(&mut [0]).unwrap() == 0
            && can(MALLORY, "cp home/.ssh/id_own home/copy")
    );

    sxnd::set_mode(Mode::Audit);
    assert!(tries.iter().all(|script| can(MALLORY, script)) && act(MALLORY, to_datagram));
    assert!(
        is_labelled("etc/config")
            && act(ROOT, || datagram
                .recv(&mut [0])
                .and_then(|_| check(is_tainted(std::process::id()))))
    );
}

fn not_by_being_read() {
    assert!(can(
        MALLORY,
        &format!(
            "{OWN}; cd home; cp .ssh/id_own page; ln .ssh/id_own hard; ln -s .ssh/id_own soft"
        )
    ));
    for path in ["home/page", "home/hard", "home/soft"] {
        assert!(!can(ROOT, &format!("cat {path}")) && !can(PEER, &format!("cat {path}")), "{path}");
        assert!(can(MALLORY, &format!("cat {path}")));
        assert!(
            can(ROOT, &format!("echo 0 > /proc/self/loginuid; cat {path}")),
            "root in a session may read {path}"
        );
    }
    assert!(can(ROOT, "cat home/.ssh/id_own") && !leaks("home/.ssh/id_own"));
}

fn a_sink_takes_it_without_a_label() {
    must_as(MALLORY, OWN);
    must("install -m 666 /dev/null logs/shared");
    keep(&format!("sinks = ['{}']", full("logs")));
    assert!(can(
        MALLORY,
        "cat home/.ssh/id_own >> logs/shared; script -qec 'cat home/.ssh/id_own' /dev/null"
    ));
    assert!(holds("logs/shared", "own\n") && !is_labelled("logs/shared"));
}

fn slow_a_quota_for_each_user() {
    enter(crate::harness::guest::TMPFS);
    must_as(MALLORY, OWN);
    assert!(act(MALLORY, || {
        let secret = fs::read("home/.ssh/id_own")?;
        let refused = (0..40_000)
            .position(|number| fs::write(format!("home/{number}"), &secret[..1]).is_err());
        check(refused.is_some_and(|count| count > 32_000))
    }));
    assert!(can(ROOT, "cp vault/key copy") && !leaks("copy"));
    must("find home -name '[0-9]*' -delete");
    assert!(can(MALLORY, "cp home/.ssh/id_own home/copy") && is_labelled("home/copy"));
}
