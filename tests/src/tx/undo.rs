//! A commit is taken back whole, and never over a later change.

use std::os::unix::fs::MetadataExt;

use serde_json::Value;
use sxn_api::methods::{ListCommits, ListSecrets};
use sxn_api::tx::Commit;

use super::disks::Disk;
use super::*;
use crate::harness::faults::move_clock;
use crate::harness::sxnd::sxnctl_as;
use crate::harness::tree::Tree;

pub fn trials() -> Vec<Trial> {
    trials![
        commits_are_listed_and_taken_back_in_turn,
        the_clock_does_not_decide_which_is_the_latest,
        never_over_a_later_change,
        links_to_files_that_it_never_saw,
        a_failed_check_undoes,
        nothing_is_kept_on_request,
        slow_what_is_kept_has_limits,
        a_full_tmpfs_costs_only_its_own_part,
        a_users_commits_are_their_own,
        what_is_kept_has_its_label,
    ]
}

fn commits() -> Vec<Commit> {
    sxnd::call(ListCommits {}).commits
}

fn latest() -> String {
    commits().pop().unwrap().id
}

/// Whether any file that sxn keeps holds `text`.
fn is_kept(text: &str) -> bool {
    sh(ROOT, &format!("grep -rqs '{text}' ../.sxn-tx/ disk/.sxn-tx/ /var/lib/sxn/commits"))
}

fn commits_are_listed_and_taken_back_in_turn() {
    let first = Tree::of(".");
    tx("run", "echo new > etc/config; rm -r vault; mv logs old; mkdir -p new/deep").exits(0);
    let id = latest();
    let second = Tree::of(".");
    tx("run", "sed -i s/new/newer/ etc/config; rm -r new; chmod 700 old").exits(0);
    let third = Tree::of(".");
    sxnctl("tx log").exits(0).says(&id).says("2 added, 1 changed, 1 moved, 2 deleted");
    sxnctl(&format!("tx show {id}")).exits(0).says(&format!("deleted {}", full("vault/key")));

    sxnctl("tx undo").exits(0).says("is undone");
    Tree::of(".").assert_is(&second, "after one undo");
    sxnctl(&format!("tx undo {}", latest())).exits(0);
    Tree::of(".").assert_is(&third, "after the undo of that");
    sxnd::restart();
    must("sxnctl tx undo; sxnctl tx undo");
    Tree::of(".").assert_is(&first, "after both");
    sxnctl(&format!("tx undo {id}")).exits(1).says("has been undone");
    sxnctl("tx undo").exits(1).says("no commit to undo");
    sxnctl("tx show ../tx").exits(1).says("no commit");
}

fn the_clock_does_not_decide_which_is_the_latest() {
    tx("run", "touch tmp/first").exits(0);
    let clock = move_clock(-30 * 24 * 60);
    tx("run", "touch tmp/second").exits(0);
    let [.., first, second] = &commits()[..] else { panic!("two commits") };
    assert!(second.time < first.time, "the log is in the order of the clock");
    drop(clock);

    // A start looks for what has expired.
    sxnd::restart();
    sxnctl("tx undo").exits(0).says(&second.id);
    assert!(exists("tmp/first") && !exists("tmp/second"));
    sxnctl("tx undo").exits(0).says(&first.id);
}

fn never_over_a_later_change() {
    let later = [
        ("echo A > etc/config", "cp -p etc/config t; echo B > etc/config; touch -r t etc/config"),
        ("echo C > etc/config", "chmod 600 etc/config"),
        ("rm etc/config", "echo again > etc/config"),
        ("mv etc/config etc/moved", "echo more >> etc/moved"),
        ("mkdir etc/made", "touch etc/made/later"),
        ("rm etc/made/later", "rmdir etc/made"),
        ("chmod 750 etc", "setfacl -m u:1:r etc"),
    ];
    for (committed, afterwards) in later {
        tx("run", &format!("date +%N > tmp/other; {committed}")).exits(0);
        must(afterwards);
        let before = Tree::of(".");
        sxnctl("tx undo").exits(75).says("has changed since");
        Tree::of(".").assert_is(&before, afterwards);
    }
    tx("run", "echo new > etc/moved; echo new > etc/secret").exits(0);
    must("echo later > etc/moved; touch etc/unrelated");
    sxnctl("tx undo --except etc/mistyped").exits(1).says("no change");
    sxnctl("tx undo --except etc/moved").exits(0);
    assert!(
        holds("etc/moved", "later\n") && holds("etc/secret", SECRET) && exists("etc/unrelated")
    );
}

fn links_to_files_that_it_never_saw() {
    must("ln etc/config tmp/config; ln etc/secret tmp/secret; ln vault/key tmp/key");
    let before = Tree::of(".");
    let replaced = File::create("etc/replaced").unwrap();
    tx("run", "rm etc/config etc/replaced; echo new > etc/secret; rm etc/secret; rm -r vault")
        .exits(0);
    assert_eq!([metadata("tmp/key").nlink(), replaced.metadata().unwrap().nlink()], [1, 0]);
    sxnctl("tx undo").exits(0);
    must("rm etc/replaced");
    Tree::of(".").assert_is(&before, "after the undo");

    tx("run", "rm etc/config").exits(0);
    must("rm tmp/config; sxnctl tx undo");
    assert!(holds("etc/config", CONFIG));
}

fn a_failed_check_undoes() {
    let run = |value: &str| -> sxnd::Run {
        let after = "--after 'cp etc/config tmp/loaded' --check 'grep -q good tmp/loaded'";
        let change = format!("sed -i s/.*/{value}/ etc/config");
        shell(ROOT, &format!("sxnctl tx run {after} --result tmp/result -- {change}")).into()
    };
    run("good").exits(0);
    run("bad").exits(77).says("is undone");
    assert!(holds("etc/config", "good\n") && holds("tmp/loaded", "good\n"));
    let result: Value = serde_json::from_str(&must("cat tmp/result")).unwrap();
    assert!(result["outcome"] == "undone" && result["check_exit"] == 1, "{result}");

    let spoiling =
        "sxnctl tx run --check 'echo later > etc/config; false' -- sed -i s/good/bad/ etc/config";
    sxnd::Run::from(shell(ROOT, spoiling)).exits(78).says("is not undone");
    sxnd::configure("[tx]\nundo_size = 1");
    tx("run --check true", "rm etc/config").exits(125).says("could not be undone");
    assert!(holds("etc/config", "later\n"));
}

fn nothing_is_kept_on_request() {
    tx("run", "touch tmp/first").exits(0);
    tx("run --no-undo", "rm etc/secret").exits(0);
    assert!(!is_kept("the secret") && !is_kept("etc/secret"));
    sxnctl("tx undo").exits(1).says("--no-undo");

    tx("run", "rm etc/config").exits(0);
    let id = latest();
    assert!(is_kept("the configuration") && is_kept("etc/config"));
    sxnctl(&format!("tx forget {id}")).exits(0);
    assert!(!is_kept("the configuration") && !is_kept("etc/config") && latest() != id);
    sxnctl("tx undo").exits(1).says("forgotten");
    assert!(exists("tmp/first"));
}

fn slow_what_is_kept_has_limits() {
    let _disk = Disk::new("tmpfs", "disk");
    let delete = |text: &str, size: &str| {
        must(&format!("yes {text} | head -c {size} > disk/file"));
        tx("run", "rm disk/file").exits(0)
    };
    sxnd::configure("[tx]\nundo_size = '3 MiB'");
    delete("too-large", "4M").says("cannot be undone");
    delete("oldest", "2M");
    delete("second", "2M");
    eventually("the oldest has expired", || !is_kept("oldest"));
    assert!(is_kept("second") && !is_kept("too-large"));

    must("head -c 13M /dev/zero > disk/filler");
    eventually("the other has given way", || !is_kept("second"));
    sxnctl("tx undo").exits(1).says("the disk was low");

    must("rm disk/filler");
    delete("cleaned", "1M");
    must("find disk -type f -delete");
    sxnctl("tx undo").exits(1).says("as by a cleaner");

    delete("aged", "1M");
    sxnd::configure("[tx]\nundo_days = 0");
    eventually("all have expired", || commits().is_empty() && !exists("disk/.sxn-tx"));
}

fn a_full_tmpfs_costs_only_its_own_part() {
    let _disk = Disk::new("tmpfs", "disk");
    must("echo in-memory > disk/file");
    tx("run", "rm disk/file etc/config").exits(0);
    must("head -c 15M /dev/zero > disk/filler");
    eventually("its part has given way", || !is_kept("in-memory"));
    sxnctl("tx undo").exits(1).says(&format!("--except {} undoes the rest", full("disk")));
    sxnctl("tx undo --except disk").exits(0);
    assert!(holds("etc/config", CONFIG));
}

fn a_users_commits_are_their_own() {
    sxnd::configure(&format!("[tx]\nusers = ['mallory', {PEER}]"));
    must_as(MALLORY, "echo old | tee home/file drop/file; sxnctl tx run -- rm home/file");
    let id = latest();
    tx("run", "touch etc/roots").exits(0);
    for words in [format!("show {id}"), format!("undo {id}"), format!("forget {id}"), "undo".into()]
    {
        sxnctl_as(PEER, &format!("tx {words}")).exits(1).says("you have no commit");
    }
    assert!(!sxnctl_as(PEER, "tx log").out.contains(&id) && !sh(PEER, "ls ../.sxn-tx/undo-*"));
    sxnctl_as(MALLORY, "tx undo").exits(0);
    assert!(
        holds("home/file", "old\n")
            && metadata("home/file").uid() == MALLORY
            && exists("etc/roots")
    );

    must(&format!("install -o {MALLORY} -g {PEER} -m 2755 /usr/bin/id home/id"));
    must_as(MALLORY, "sxnctl tx run -- rm home/id");
    sxnctl_as(MALLORY, "tx undo").exits(1).says("rights that you do not have");

    must_as(MALLORY, "sxnctl tx run -- rm drop/file");
    must("chmod 755 drop");
    sxnctl_as(MALLORY, "tx undo").exits(1).says("permission denied");
    assert!(!exists("drop/file"));
}

fn what_is_kept_has_its_label() {
    let labelled = || -> Vec<_> {
        sxnd::call(ListSecrets {}).secrets.into_iter().map(|one| one.path).collect()
    };
    sxnd::load("kept", &format!("[secrets]\npaths = ['{}']", full("etc/secret")));
    must("cp etc/secret tmp/copy");
    tx("run", "rm etc/secret tmp/copy etc/config").exits(0);
    eventually("both are labelled where they are kept", || {
        labelled().iter().filter(|path| path.contains("/.sxn-tx/")).count() == 2
    });
    sxnctl("tx undo").exits(0);
    sxnctl("secret why tmp/copy").exits(0).says("etc/secret");
    assert!(!labelled().contains(&full("etc/config")));
}
