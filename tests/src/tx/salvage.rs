//! Recovery saves what others have written in a commit's way, and nothing of the commit's own.

use std::os::unix::fs::MetadataExt;

use nix::sys::signal::Signal;

use super::cuts::{Scene, stop_daemon};
use super::disks::Disk;
use super::*;
use crate::harness::faults::move_clock;
use crate::harness::tree::Tree;

pub fn trials() -> Vec<Trial> {
    trials![
        slow_it_loses_no_later_write,
        slow_it_loses_no_write_under_a_clock_that_is_behind,
        slow_it_saves_a_moved_file_and_a_linked_one,
        slow_it_saves_a_write_just_after_a_late_rewrite,
        a_long_rewrite_is_the_commits_own,
        the_time_of_a_slow_commit_is_its_own,
    ]
}

fn slow_it_loses_no_later_write() {
    write_before_recovery(0);
}

fn slow_it_loses_no_write_under_a_clock_that_is_behind() {
    write_before_recovery(4);
}

/// The clock loses `days` after the commit point, as it does where no battery keeps it.
fn write_before_recovery(days: i32) {
    let scene = Scene::new(["ext4", "ext4"], "");
    must("mkdir two/older; echo late > two/older/photo");
    scene.stop_at(scene.commit_point()).kill();
    let _clock = move_clock(-days * 24 * 60);
    // The first of these waits until the fence has expired.
    must(
        "cd two/t; echo late >> edited; echo late > draft; mv draft replaced; echo late > gone/deep/new
         echo late > e/d; mkdir ../photos; mv ../older ../photos; mv ../photos gone",
    );
    must("sed -i s/^1$/late/ one/t/edited");
    scene.disks[1].unmount();
    sxnd::signal(Signal::SIGCONT);
    eventually("recovery waits", || sxnctl("status").out.contains("wait for"));
    assert!(!exists("one/t/gone"));
    // Recovery comes here again and again.
    must("echo later >> one/t/edited");
    let events = Events::from_now();
    scene.disks[1].mount();
    eventually("it has ended", || open().is_empty());

    assert_eq!(must("tail -2 one/t/edited"), "9000\nlater\n");
    Tree::of("two/t").assert_is(&scene.new[1], "where others have written");
    let saved = must("cd two/.sxn-tx/saved-*/t; grep -rl late * | sort | xargs");
    assert_eq!(must("cd two/.sxn-tx/saved-*/t; find * -type f | sort | xargs"), saved);
    assert_eq!(saved, "e/d edited gone/deep/new gone/photos/older/photo replaced\n");
    let message = events.of_rule("recovery").remove(0).message;
    assert!(message.contains(&full("two/.sxn-tx/saved-")), "{message}");
    let log = sxnctl("tx log").out;
    for directory in must("ls -d */.sxn-tx/saved-*").lines() {
        assert!(log.contains(&format!("saved in {}\n", full(directory))), "{log}");
    }
    assert_eq!(must("cd one/.sxn-tx/saved-*; ls t; head -1 t/edited"), "edited\nlate\n");
    tx("run", "touch two/next").exits(0);
    must("ls two/.sxn-tx/saved-*/t/edited");
}

fn slow_it_saves_a_moved_file_and_a_linked_one() {
    let _disk = Disk::new("ext4", "disk");
    must("cd disk; echo kept > kept; echo old | tee config > edited; ln edited link");
    begin_with("cd disk; chmod 600 kept; sed -i s/old/new/ config; echo new > edited; rm link");
    let (keeper, mut client) = commit_until(ROOT, has_journal);
    client.kill().and_then(|()| client.wait()).unwrap();
    stop_daemon();
    keeper.kill();
    must("cd disk; mv kept config; echo late >> edited");
    sxnd::signal(Signal::SIGCONT);
    eventually("it has ended", || open().is_empty());
    assert_eq!(must("cd disk; cat config edited"), "new\nnew\n");
    let saved = must("cd disk/.sxn-tx/saved-*; grep . * | xargs");
    assert_eq!(saved, "config:kept edited:old edited:late link:old link:late\n");
}

fn slow_it_saves_a_write_just_after_a_late_rewrite() {
    let _disk = Disk::new("ext4", "disk");
    must("cd disk; echo old | tee first second > waited");
    begin_with("cd disk; echo new | tee first > second; rm waited");
    let (keeper, mut client) = commit_until(ROOT, has_journal);
    client.kill().and_then(|()| client.wait()).unwrap();
    stop_daemon();
    // This returns when the fence has expired.
    must("touch disk/waited");
    let is_new = |name: &&str| holds(&format!("disk/{name}"), "new\n");
    let names = ["first", "second"];
    keeper.run_until(|| names.iter().any(is_new));
    let rewritten = names.into_iter().find(is_new).unwrap();
    keeper.run_until(|| names.iter().all(is_new));
    keeper.kill();
    must(&format!("echo late >> disk/{rewritten}"));
    sxnd::signal(Signal::SIGCONT);
    eventually("it has ended", || open().is_empty());
    assert_eq!(must("cd disk; cat first second"), "new\nnew\n");
    assert_eq!(must("cd disk/.sxn-tx/saved-*; ls | xargs"), format!("{rewritten} waited\n"));
    assert_eq!(must(&format!("cat disk/.sxn-tx/saved-*/{rewritten}")), "new\nlate\n");
}

/// Kills the keeper, and runs `meanwhile` before recovery.
fn recover_with_nothing_to_save(keeper: Tracer, mut client: Child, meanwhile: impl FnOnce()) {
    client.kill().and_then(|()| client.wait()).unwrap();
    let events = Events::from_now();
    stop_daemon();
    keeper.kill();
    meanwhile();
    sxnd::signal(Signal::SIGCONT);
    eventually("it has ended", || open().is_empty());
    assert_eq!(events.of_rule("recovery").len(), 1);
    assert_eq!(must("find ../.sxn-tx/ -name 'saved-*'"), "");
}

fn a_long_rewrite_is_the_commits_own() {
    // The keeper copies so much with one call.
    const PART: u64 = 8 << 20;
    must("yes | head -c 20M > tmp/wanted");
    begin_with("cat tmp/wanted > etc/config");
    let size = || metadata("etc/config").len();
    let (keeper, client) = commit_until(ROOT, |_| size() >= PART);
    let _clock = move_clock(1);
    keeper.run_until(|| size() >= 2 * PART);
    recover_with_nothing_to_save(keeper, client, || assert_eq!(size(), 2 * PART));
    must("cmp tmp/wanted etc/config");
}

fn the_time_of_a_slow_commit_is_its_own() {
    begin_with("echo new > etc/config");
    // This look makes the file get the time of the commit.
    assert!(holds("etc/config", CONFIG));
    let (keeper, client) = commit_until(ROOT, |_| metadata("etc/config").len() == 4);
    let rewritten_at = metadata("etc/config").mtime();
    let _clock = move_clock(1);
    keeper.run_until(|| metadata("etc/config").mtime() >= rewritten_at + 30);
    // As a power cut can, this keeps the time and loses the data.
    let lose_data =
        "touch -r etc/config tmp/time; echo old > etc/config; touch -r tmp/time etc/config";
    recover_with_nothing_to_save(keeper, client, || drop(must(lose_data)));
    assert!(holds("etc/config", "new\n"));
}
