//! Labels do not creep, and a user has a way out.

use super::*;
use crate::harness::sxnd::sxnctl_as;

pub fn trials() -> Vec<Trial> {
    trials![with_secrets:
        a_history_is_refused_and_kept,
        a_user_clears_a_repository,
        a_user_clears_nothing_of_anothers,
        a_refusal_shows_on_the_terminal,
    ]
}

const OWN: &str = "cd home; mkdir -p .ssh; echo KEY=own > .ssh/id_own";

fn a_history_is_refused_and_kept() {
    let shell = |commands: &str| {
        let script =
            format!("{OWN}; printf '{commands}' | HISTFILE=.bash_history bash --norc -i || true");
        assert!(can(MALLORY, &script));
    };
    shell("true first\\n");
    shell(". .ssh/id_own\\nhistory -s $KEY\\nhistory -w\\n: > .bash_history\\n");
    assert!(!is_labelled("home/.bash_history") && holds("home/.bash_history", "true first\n"));
    shell("echo plain > notes\\n");
    assert!(leaks("home/notes"));

    sxnd::set_mode(Mode::Audit);
    shell(". .ssh/id_own\\n");
    shell("echo plain > later\\n");
    assert!(is_labelled("home/later"), "this is the creep");
}

fn a_user_clears_a_repository() {
    let commit = "git add a; git -c user.name=a -c user.email=a@example.org commit -qm a";
    let work = format!(
        "{OWN}; export HOME=$PWD; git init -q old; . .ssh/id_own; cd old; echo a > a; {commit}"
    );
    assert!(can(MALLORY, &work));
    must_as(MALLORY, "cd home; mkdir deep; mv old deep/new; ln deep/new/a link");
    let list =
        sxnctl_as(MALLORY, "secret list").exits(0).says(&full("home/deep/new/.git/objects/"));
    assert!(
        !["tmp_obj", "not found", "vault"].iter().any(|word| list.out.contains(word)),
        "{}",
        list.out
    );
    sxnctl_as(MALLORY, "secret why home/link").exits(0).says(&full("home/.ssh/id_own"));
    sxnctl_as(MALLORY, "secret clear home/deep").exits(1).says("-r clears");
    sxnctl_as(MALLORY, "secret clear -r home").exits(0).says("and stay so: 1");
    assert!(can(MALLORY, "tar cf home/all.tar home/deep") && leaks("home/all.tar"));
    sxnctl_as(MALLORY, "secret clear home/.ssh/id_own").exits(1).says("a secret itself");
    assert!(!leaks("home/.ssh/id_own"));
}

fn a_user_clears_nothing_of_anothers() {
    must("chmod 755 vault");
    let copies = "cp ../vault/key roots; sort .ssh/id_own ../vault/key > mixed
                  cp .ssh/id_own later; cat ../vault/key >> later; cp .ssh/id_own own";
    assert!(can(MALLORY, &format!("{OWN}; {copies}")));
    sxnctl_as(PEER, "secret list").exits(0).says("nothing is labelled");
    sxnctl_as(PEER, "secret clear -r home").exits(0);
    sxnctl_as(PEER, "secret why home/own").exits(1).says("not yours");
    assert!(is_labelled("home/own"));
    sxnctl_as(MALLORY, "secret clear home/roots home/mixed home/later home/own").exits(0);
    sxnctl_as(MALLORY, "secret clear -r home").exits(0);
    assert!(["roots", "mixed", "later"].iter().all(|name| is_labelled(&format!("home/{name}"))));
    assert!(!is_labelled("home/own"));

    assert!(can(
        MALLORY,
        "read key < home/.ssh/id_own; sxnctl secret clear $$; echo $key > home/clean"
    ));
    assert!(
        !is_labelled("home/clean") && !can(MALLORY, "read key < vault/key; sxnctl secret clear $$")
    );
}

fn a_refusal_shows_on_the_terminal() {
    keep("on_read = 'deny'");
    must_as(MALLORY, OWN);
    let session = "(cat home/.ssh/id_own 2> /dev/null; true); until grep -q sxn: home/screen; do sleep 0.2; done";
    must_as(
        MALLORY,
        &format!("SHELL=/bin/sh timeout 60 script -qfec '{session}' home/screen < /dev/null"),
    );
    let screen = fs::read_to_string("home/screen").unwrap();
    let lines: Vec<_> = screen.lines().filter(|line| line.starts_with("sxn:")).collect();
    let [line] = lines[..] else { panic!("{screen}") };
    assert!(line.contains(&full("home/.ssh/id_own")) && line.contains("sxnctl allow"), "{line}");
}
