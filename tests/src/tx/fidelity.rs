//! A commit leaves the tree that the command would have left, and its undo the one from before.

use std::os::unix::fs::{FileExt, MetadataExt};

use super::disks::Disk;
use super::scramble::scramble;
use super::*;
use crate::harness::tree::Tree;

pub fn trials() -> Vec<Trial> {
    trials![
        on_ext4,
        slow_on_tmpfs,
        slow_on_xfs,
        slow_on_btrfs,
        slow_many_more_sequences,
        slow_a_hundred_thousand_files,
        a_filesystem_that_is_mounted_twice,
        nested_subvolumes,
    ]
}

fn on_ext4() {
    check("ext4", 0..12);
}

fn slow_on_tmpfs() {
    check("tmpfs", 100..112);
}

fn slow_on_xfs() {
    check("xfs", 200..220);
}

fn slow_on_btrfs() {
    check("btrfs", 300..320);
}

fn slow_many_more_sequences() {
    check("tmpfs", 1000..1080);
}

fn check(kind: &'static str, seeds: std::ops::Range<u64>) {
    let _disk = Disk::new(kind, "disk");
    for seed in seeds {
        for root in ["disk/direct", "disk/held"] {
            _ = fs::remove_dir_all(root);
            fs::create_dir(root).unwrap();
            scramble(seed + 5000, 120, root);
        }
        let before = Tree::of("disk/held");
        let expected = scramble(seed, 80, "disk/direct");
        let run = sxnctl(&format!("tx run -- suite scramble {seed} 80 disk/held")).exits(0);
        assert_eq!(run.out, expected, "with seed {seed}, other operations failed");
        Tree::of("disk/held").assert_is(&Tree::of("disk/direct"), &format!("seed {seed}"));
        sxnctl("tx undo").exits(0);
        Tree::of("disk/held").assert_is(&before, &format!("seed {seed}, undone"));
    }
    edited_files_stay_the_same_files();
    holes_and_capabilities_are_kept();
}

fn edited_files_stay_the_same_files() {
    must("cd disk; echo old | tee edited moved hidden; ln edited link; ln hidden other");
    let held =
        ["edited", "moved", "hidden"].map(|name| File::open(format!("disk/{name}")).unwrap());
    tx("run", "cd disk; echo new | tee edited moved hidden; mkdir d; mv moved d; rm hidden")
        .exits(0);
    for file in held {
        let mut text = [0; 4];
        assert!(file.read_exact_at(&mut text, 0).is_ok() && text == *b"new\n");
    }
    assert!(
        ["link", "other", "d/moved"].iter().all(|name| holds(&format!("disk/{name}"), "new\n"))
    );
    assert_eq!(["link", "other"].map(|name| metadata(&format!("disk/{name}")).nlink()), [2, 1]);
}

fn holes_and_capabilities_are_kept() {
    must("cd disk; head -c 1M /dev/urandom > dense; cp /bin/true tool; setcap cap_chown+p tool");
    let script = "cd disk; truncate -s 1G new; echo end >> new; fallocate -p -o 4K -l 1016K dense
                  truncate -s 1G dense; echo >> tool; chown 1 tool; setcap cap_kill+p tool; chmod 4755 tool";
    xattr::set("disk/direct", "trusted.overlay.opaque", b"y").unwrap();
    tx("run", &format!("{script}; touch direct/more")).exits(0);
    assert!(xattr::get("disk/direct", "trusted.overlay.opaque").unwrap().is_some());
    for name in ["disk/new", "disk/dense"] {
        assert!(
            metadata(name).len() >= 1 << 30 && metadata(name).blocks() < 200,
            "{:?}",
            metadata(name)
        );
    }
    assert_eq!(
        must("getcap disk/tool; stat -c '%u %a' disk/tool"),
        "disk/tool cap_kill=p\n1 4755\n"
    );
}

fn a_filesystem_that_is_mounted_twice() {
    must("mkdir alias; touch single; mount --bind etc alias; mount --bind etc/secret single");
    let run = tx(
        "run",
        "echo new > alias/config; echo newer > single; cat etc/config etc/secret; ! test -e ../.sxn-tx",
    );
    must("umount alias single");
    assert_eq!(run.exits(0).out, "new\nnewer\n");
    assert!(holds("etc/config", "new\n") && holds("etc/secret", "newer\n"));
}

fn slow_a_hundred_thousand_files() {
    must("mkdir disk; mount -t tmpfs -o nr_inodes=0 none disk");
    // Progress is for a terminal.
    let script = "sxnctl tx run -- sh -c 'cd disk; seq 100000 | xargs touch'";
    let output = command("script").args(["-qec", script, "/dev/null"]).output().unwrap();
    let count = fs::read_dir("disk").unwrap().count();
    must("umount disk");
    sxnd::Run::from(output).exits(0).says(" of 100001");
    assert_eq!(count, 100_000);
}

fn nested_subvolumes() {
    let _disk = Disk::new("btrfs", "disk");
    must(
        "cd disk; mkdir plain; btrfs -q subvolume create plain/outer; btrfs -q subvolume create plain/outer/inner
         echo old | tee file plain/outer/file plain/outer/inner/file; btrfs -q subvolume snapshot -r plain/outer frozen",
    );
    let listing = "find disk -name .sxn-tx -prune -o -type f -print | sort | xargs grep .";
    let before = must(listing);
    let change = "cd disk; echo new | tee file plain/outer/file plain/outer/inner/made
                  mv plain/outer/inner/file moved; ! touch frozen/file; ! ln file plain/outer/link; cd ..";
    let inside = tx("run", &format!("({change}) > /dev/null; {listing}")).exits(0).out;
    assert!(
        inside == must(listing) && inside.contains("disk/plain/outer/inner/made:new"),
        "{inside}"
    );
    sxnctl("tx undo").exits(0);
    assert_eq!(must(listing), before);
}
