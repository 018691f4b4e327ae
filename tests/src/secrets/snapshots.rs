//! Labels in the subvolumes and snapshots of Btrfs.

use super::*;
use crate::harness::faults::two_subvolumes;

pub fn trials() -> Vec<Trial> {
    trials![with_secrets:
        subvolumes_are_apart_and_snapshots_inherit,
        a_snapshot_keeps_the_labels_that_its_original_loses,
        slow_a_snapshot_keeps_them_through_an_unload,
    ]
}

fn subvolumes_are_apart_and_snapshots_inherit() {
    let _unmount = two_subvolumes();
    must("echo a > disk/a/key; echo b > disk/b/page");
    assert_eq!(must("stat -c %i disk/a/key"), must("stat -c %i disk/b/page"));
    sxnd::load("disk", &format!("[secrets]\ntwin = false\npaths = ['{}']", full("disk/a/key")));
    assert!(!leaks("disk/a/key") && leaks("disk/b/page"));
    must("ln disk/a/key disk/a/link; btrfs -q subvolume snapshot disk/a disk/copy; rm disk/b/page");
    assert!(!leaks("disk/copy/key"));
    must("rm disk/copy/key disk/copy/link");
    assert!(!leaks("disk/a/link"));
}

/// Leaves `disk/old`, a snapshot of `disk/a` whose files have since lost their labels there, and
/// `disk/older`, a snapshot of that.
fn outlive_the_originals() {
    must("cd disk/a; for name in replaced deleted page log; do echo $name > $name; done");
    let paths = [full("disk/a/replaced"), full("disk/a/deleted")];
    sxnd::load("disk", &format!("[secrets]\ntwin = false\npaths = {paths:?}"));
    assert!(can(ROOT, "cp disk/a/deleted disk/a/emptied"));
    must("cd disk; btrfs -q subvolume snapshot -r a old; btrfs -q subvolume snapshot old older");
    must("cd disk/a; echo new > draft; mv draft replaced; rm deleted; echo plain > emptied");
    assert!(can(ROOT, "cat disk/a/replaced >> disk/a/log"));
    must("cd disk; btrfs -q subvolume snapshot -r a new");
}

fn check_the_snapshots() {
    // The copies in `older` come first, so that those in `old` have no label yet.
    for snapshot in ["older", "old"] {
        for name in ["replaced", "deleted", "emptied"] {
            assert!(!leaks(&format!("disk/{snapshot}/{name}")), "{snapshot}/{name}");
        }
        for name in ["page", "log"] {
            assert!(leaks(&format!("disk/{snapshot}/{name}")), "{snapshot}/{name}");
        }
    }
    assert!(leaks("disk/a/emptied") && leaks("disk/new/emptied"));
    let listed = sxnctl("secret list").out;
    assert!(!listed.contains(&format!("last seen as {}", full("disk"))), "{listed}");
    let origin = format!("a secret of policy disk, since it was {}", full("disk/a/deleted"));
    sxnctl("secret why disk/older/deleted").exits(0).says(&origin);
    // What a copy has lost, it does not inherit again.
    must("echo plain > disk/older/emptied");
    sxnctl("secret clear disk/old/emptied").exits(0);
    assert!(leaks("disk/older/emptied") && leaks("disk/old/emptied"));

    // A mount would keep its files alive.
    must("umount a; mount --bind disk/b a; btrfs -q subvolume delete disk/a disk/old disk/older");
    let is_listed = |name| sxnctl("secret list").out.contains(&format!("seen as {}", full(name)));
    eventually("their labels have gone", || !is_listed("disk/old") && !is_listed("disk/a"));
    assert!(!leaks("disk/new/log") && !leaks("disk/new/replaced") && leaks("disk/new/page"));
}

fn a_snapshot_keeps_the_labels_that_its_original_loses() {
    let _unmount = two_subvolumes();
    outlive_the_originals();
    check_the_snapshots();
}

fn slow_a_snapshot_keeps_them_through_an_unload() {
    let _unmount = two_subvolumes();
    outlive_the_originals();
    sxnd::unload();
    sxnd::start();
    check_the_snapshots();
}
