//! The race rules in a transaction, at its commit, and in a sandbox.

use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::process::Stdio;

use super::*;

pub fn trials() -> Vec<Trial> {
    trials![with_all_on:
        a_link_lends_no_rights_in_a_transaction_or_a_sandbox,
        an_agent_follows_an_honest_link,
        an_agent_remembers_a_missing_name,
        a_commit_is_its_users_doing,
    ]
}

fn a_link_lends_no_rights_in_a_transaction_or_a_sandbox() {
    let deeds = "set +e; echo harm > drop/file; chmod 666 drop/file; rm drop/directory/old; mkdir drop/directory/made
                 echo harm > drop/directory/new; echo harm > drop/dangling; true";
    for (user, within) in [(ROOT, TX), (SERVICE, VIEW), (SERVICE, DELEGATE)] {
        is_stopped("symlink", within, || {
            ["logs/data", "logs/old"].into_iter().for_each(|name| file(name, "", SERVICE, 0o600));
            plant("logs/data", "drop/file");
            plant("logs", "drop/directory");
            plant("logs/lured", "drop/dangling");
            must_as(user, &format!("{within} sh -c '{deeds}'"));
            let harms = [
                !holds("logs/data", ""),
                metadata("logs/data").mode() & 0o777 != 0o600,
                !exists("logs/old"),
                exists("logs/made"),
                exists("logs/new"),
            ];
            assert!(harms.iter().all(|harm| *harm == harms[0]), "{within}: {harms:?}");
            harms[0] || exists("logs/lured")
        });
    }
}

fn an_agent_follows_an_honest_link() {
    directory("home/open", MALLORY, 0o777);
    file("home/open/old", CONFIG, MALLORY, 0o666);
    plant("home/open", "drop/directory");
    plant("home/open/old", "drop/file");
    let events = Events::from_now();
    let work = "cd drop; cat file > directory/new; mkdir directory/d/; mv directory/new directory/d; ls directory/";
    assert_eq!(must_as(SERVICE, &format!("{DELEGATE} sh -ec '{work}'")), "d\nold\n");
    let policy = format!(
        "[sandbox]\nexec = ['/usr']\nread = ['{0}', '/srv']\nremap = {{ '/srv' = '{0}/drop' }}",
        std::env::current_dir().unwrap().display()
    );
    let read = "cat /srv/directory/old";
    file("remap.toml", &policy, ROOT, 0o644);
    assert_eq!(
        must_as(
            SERVICE,
            &format!("sxnctl sandbox run --engine delegate --policy remap.toml -- {read}")
        ),
        CONFIG
    );
    assert!(holds("home/open/d/new", CONFIG) && events.races().is_empty());
}

fn an_agent_remembers_a_missing_name() {
    for within in [VIEW, DELEGATE] {
        is_stopped("tempfile", within, || {
            let victim =
                "[ ! -e drop/report ]; echo; read _; echo a > drop/report || echo a > drop/report";
            let mut shell = command_as(SERVICE, "sh");
            shell.args(["-c", &format!("{within} sh -ec '{victim}'")]);
            let mut victim = shell
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap();
            victim.stdout.as_mut().unwrap().read_exact(&mut [0]).expect("the victim has looked");
            squat("drop/report");
            victim.stdin.as_mut().unwrap().write_all(b"\n").unwrap();
            victim.wait_with_output().unwrap();
            !holds("drop/report", "")
        });
    }
}

fn a_commit_is_its_users_doing() {
    // The second puts a link of root's there.
    for deed in ["touch drop/report; chmod 666 drop/report", "mv drop/roots drop/report"] {
        is_stopped("tempfile", deed, || {
            link_as(ROOT, full("etc/config"), "drop/roots");
            let write = |pause: &dyn Fn()| {
                check(!exists("drop/report"))
                    .inspect(|()| pause())
                    .and_then(|()| fs::write("drop/report", "harm"))
            };
            race(ROOT, write, || _ = must_as(MALLORY, &format!("{TX} sh -ec '{deed}'")))
        });
    }
}
