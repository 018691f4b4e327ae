//! Which files have labels, and for how long.

use nix::sys::signal::Signal;

use super::*;
use crate::harness::guest::EXT4;

pub fn trials() -> Vec<Trial> {
    trials![with_secrets:
        a_label_follows_its_file,
        files_that_come_later,
        a_long_path_is_matched_by_its_ends,
        a_new_file_with_an_old_number_has_none,
        add_and_remove,
        why_and_clear,
        labels_go_with_their_pattern_and_policy,
        status_names_a_filesystem_that_cannot_hold_them,
        slow_labels_outlast_the_kernels_tables,
        slow_one_made_without_the_daemon_lasts,
        an_exchange_labels_both,
        what_a_named_path_leads_to,
    ]
}

fn a_label_follows_its_file() {
    // Nothing has opened these since they were named.
    must("mkdir later; cp etc/secret later/one; cp etc/secret later/two; ln later/one early-link");
    let open = File::open("later/two").unwrap();
    sxnd::load("later", &format!("[secrets]\npaths = ['{}']", full("later")));
    assert!(!leaks("early-link"));
    let receiver = Receiver::new();
    let by_descriptor =
        || io::copy(&mut &open, &mut std::net::TcpStream::connect((FAR, PORT))?).map(drop);
    assert_eq!(receiver.collect(spawn(ROOT, by_descriptor)), b"");
    drop(receiver);

    must(
        "mv vault/key moved; ln moved linked; mv later elsewhere; sync; echo 2 > /proc/sys/vm/drop_caches",
    );
    assert!(!leaks("moved") && !leaks("linked") && !leaks("elsewhere/two") && leaks("etc/secret"));
    sxnctl("secret why linked")
        .exits(0)
        .says(&format!("a secret of policy keep, since it was {}", full("vault/key")));
    eventually("its new path is known", || sxnctl("secret list").out.contains(&full("moved")));
}

fn files_that_come_later() {
    must(
        "echo new > vault/new; echo saved > draft; mv draft vault/key; mkdir more; echo in > more/file; mv more vault",
    );
    must("echo public > vault/key.pub; ln vault/key saved");
    assert!(
        !leaks("vault/new")
            && !leaks("saved")
            && !leaks("vault/more/file")
            && leaks("vault/key.pub")
    );
}

fn a_long_path_is_matched_by_its_ends() {
    let way = vec!["d".repeat(200); 8].join("/");
    must(&format!("mkdir -p vault/{way} app/{way}; echo text > app/{way}/.env"));
    assert!(leaks(&format!("app/{way}/.env")));
    sxnd::load("deep", &format!("[secrets]\ntwin = false\npaths = ['{}/**/*.env']", full("app")));
    for (name, is_secret) in [("key", true), ("key.pub", false)] {
        must(&format!("echo text > vault/{way}/{name}"));
        assert_eq!(leaks(&format!("vault/{way}/{name}")), !is_secret, "{name}");
    }
    for (name, is_secret) in [("new.env", true), ("plain", false)] {
        must(&format!("echo text > app/{way}/{name}"));
        assert_eq!(leaks(&format!("app/{way}/{name}")), !is_secret, "{name}");
    }
}

fn a_new_file_with_an_old_number_has_none() {
    assert!(can(ROOT, "cp vault/key copy; cp vault/key emptied") && is_labelled("copy"));
    let number = must("stat -c %i copy");
    must(
        "rm copy; sync; for next in $(seq 50); do echo plain > file-$next; done; echo plain > emptied",
    );
    let heir = must(&format!("find . -inum {number}"));
    assert!(leaks(heir.lines().next().expect("a new file has the number")));
    assert!(leaks("emptied"));
    assert!(!sxnctl("secret list").out.contains(&full("copy")));
}

fn add_and_remove() {
    must("mkdir mail; echo letter > mail/old");
    sxnctl("secret add etc/secret mail").exits(0).says("policy keep");
    must(
        "echo letter > mail/new; mv etc/secret moved; echo again > etc/secret; mv etc/secret second; echo third > draft; mv draft etc/secret",
    );
    assert!(
        ["mail/old", "mail/new", "moved", "second", "etc/secret"].iter().all(|path| !leaks(path))
    );
    assert!(sxnctl("secret list").out.contains(&format!("added    keep    {}\n", full("mail/"))));
    sxnctl("secret clear etc/secret").exits(1).says("secret remove");

    sxnd::load("other", "[secrets]");
    sxnctl("secret add etc/config").exits(0).says("policy secrets");
    assert!(!leaks("etc/config") && sxnctl("policy list").out.contains("secrets"));
    sxnctl("secret remove moved mail etc/config").exits(0);
    assert!(["mail/old", "moved", "etc/secret", "etc/config"].iter().all(|path| leaks(path)));
    assert!(!sxnctl("policy list").out.contains("secrets "));

    sxnctl("secret remove vault/key").exits(1).says("has not been added");
    sxnctl("secret add missing").exits(1).says("missing");
    sxnctl("secret add /dev/null").exits(1).says("neither a file nor a directory");
    sxnctl("secret add --policy default etc/config").exits(1).says("[secrets]");
    for words in ["add etc/config", "why 1", "clear 1", "why vault"] {
        sxnd::sxnctl_as(MALLORY, &format!("secret {words}")).exits(1).says("permission denied");
    }
}

fn why_and_clear() {
    assert!(can(ROOT, "cat vault/key | gzip > packed"));
    let holder = start_as(ROOT, "read _ < packed || true; : > ready; exec sleep 600");
    eventually("it has read", || exists("ready"));
    let trail = sxnctl(&format!("secret why {}", holder.0))
        .exits(0)
        .says(&format!("is tainted by {}", full("vault/key")))
        .out;
    let deeds: Vec<_> = trail
        .lines()
        .skip(1)
        .map(|line| {
            line.split(' ')
                .filter(|word| word.starts_with("/usr/") || ["read", "wrote"].contains(word))
                .collect::<String>()
        })
        .collect();
    assert_eq!(
        deeds,
        [
            "/usr/bin/catread",
            "/usr/bin/catwrote",
            "/usr/bin/gzipread",
            "/usr/bin/gzipwrote",
            "/usr/bin/dashread"
        ],
        "{trail}"
    );
    sxnctl("secret list").says(&format!("{}  (from {})", full("packed"), full("vault/key")));

    sxnctl(&format!("secret clear {}", holder.0)).exits(0);
    sxnctl(&format!("secret why {}", holder.0)).exits(0).says("is not tainted");
    nix::sys::signal::kill(holder.0, Signal::SIGKILL).unwrap();
    holder.status();
    assert!(!leaks("packed"));
    sxnctl("secret clear packed").exits(0);
    assert!(leaks("packed"));
    sxnctl("secret clear vault/key").exits(1).says("policy keep names");
}

fn labels_go_with_their_pattern_and_policy() {
    let name =
        |path: &str| sxnd::load("passing", &format!("[secrets]\npaths = ['{}']", full(path)));
    name("etc/*");
    assert!(can(ROOT, "cp etc/secret copy; mv etc/config moved") && !leaks("moved"));
    name("etc/secret");
    assert!(leaks("moved") && !leaks("etc/secret") && !leaks("copy"));
    sxnctl("policy remove passing").exits(0);
    assert!(leaks("etc/secret") && leaks("copy"));
    name("missing");
    assert!(leaks("copy") && !leaks("vault/key"));

    // A second policy's match takes nothing from the first.
    name("etc/key");
    must("mv vault/key etc/key");
    name("missing");
    assert!(!leaks("etc/key"));

    must("ln etc/secret home/roots");
    name("home/roots");
    sxnctl("status").exits(4).says(&format!("{} has no label", full("home/roots")));
    must("rm home/roots");
    eventually("the problem has gone", || sxnctl("status").code == 0);
}

/// In this guest the root is the host's, over 9p or virtiofs.
fn status_names_a_filesystem_that_cannot_hold_them() {
    sxnd::load("remote", "[secrets]\npaths = ['/boot/*/none']");
    sxnctl("status").exits(0).says("cannot hold labels");
    let events = Events::from_now();
    assert!(!can(ROOT, "cat vault/key > /dev/vda") && can(ROOT, "cat vault/key > /dev/null"));
    assert!(about_secrets(&events)[0].message.ends_with("/dev/vda, where no label can follow it"));
}

/// As after a reboot, with the filesystem mounted only after the start.
fn slow_labels_outlast_the_kernels_tables() {
    let stage = full("");
    assert!(can(ROOT, "cp vault/key copy; mv vault/key moved"));
    sxnd::unload();
    assert!(leaks("copy"));
    std::env::set_current_dir("/").unwrap();
    must(&format!("umount -l {EXT4}"));
    sxnd::start();
    must(&format!("mount /dev/vda {EXT4}"));
    std::env::set_current_dir(stage).unwrap();
    assert!(!leaks("copy") && !leaks("moved") && leaks("etc/secret"));
    sxnctl("secret why copy").says("/usr/bin/cp").says(&full("vault/key"));
}

fn slow_one_made_without_the_daemon_lasts() {
    sxnd::stop(Signal::SIGTERM);
    assert!(can(ROOT, "cp vault/key copy"));
    sxnctl("unload").exits(0);
    assert!(leaks("copy"));
    sxnd::start();
    assert!(!leaks("copy"));
    sxnctl("secret why copy").says("/usr/bin/cp");
}

fn an_exchange_labels_both() {
    use rustix::fs::{CWD, RenameFlags, renameat_with};
    must(
        "echo a > first; echo b > second; ln first first-link; ln second second-link; : > vault/other",
    );
    renameat_with(CWD, "first", CWD, "vault/key", RenameFlags::EXCHANGE).unwrap();
    renameat_with(CWD, "vault/other", CWD, "second", RenameFlags::EXCHANGE).unwrap();
    assert!(!leaks("first-link") && !leaks("second-link") && !leaks("first"));
}

fn what_a_named_path_leads_to() {
    must("mkdir -p apps/old apps/new store/5; for name in old new 5/.env; do echo a > store/$name; done
          ln -s ../../store/old apps/old/.env; ln -s ../etc apps/up");
    let paths =
        format!("['{0}/*/.env', '{0}/up/*/*/secret', '{1}']", full("apps"), full("home/.env"));
    sxnd::load("apps", &format!("[secrets]\ntwin = false\npaths = {paths}"));
    assert!(!leaks("store/old"), "the search follows root's link");
    must(
        "ln -s ../../store/new apps/new/.env; ln -s ../store/5 apps/current; install -m 644 etc/config home/.env",
    );
    assert!(["apps/new/.env", "apps/current/.env", "home/.env"].iter().all(|path| !leaks(path)));
    sxnd::load("apps", &format!("[secrets]\ntwin = false\npaths = {paths}\nexclude = ['/none']"));
    assert!(!leaks("store/new") && !leaks("store/5/.env"));

    // A user's link leads only to their own.
    must_as(MALLORY, "cd home; rm .env; ln -s ../etc/config .env; cat .env; echo a > own");
    assert!(leaks("etc/config") && leaks("apps/up/../etc/secret"));
    assert!(can(MALLORY, "cd home; rm .env; ln -s own .env; cat .env") && is_labelled("home/own"));
}
