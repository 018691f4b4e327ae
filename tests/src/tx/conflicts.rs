//! A change from outside to what a transaction has read or written.

use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use super::disks::Disk;
use super::obstacles::refused;
use super::*;
use crate::harness::sys::{Mapping, call_32_with, low_copy};

pub fn trials() -> Vec<Trial> {
    trials![
        an_update_is_not_lost,
        what_was_read_or_written_is_held,
        what_was_not_looked_at_is_free,
        an_old_descriptor,
        a_32_bit_chattr,
        a_shared_mapping,
        locks,
        retry_runs_the_loser_again,
        slow_a_users_quota_of_keys_is_not_roots,
        another_subvolume_is_no_rival,
        slow_on_every_filesystem,
    ]
}

const ADD_ONE: &str = "n=$(cat count); echo $((n + 1)) > count";

fn an_update_is_not_lost() {
    let interleaved = format!("n=$(cat count); sh -c '{ADD_ONE}'; echo $((n + 1)) > count");
    assert_eq!(
        must(&format!("echo 0 > count; {interleaved}; cat count")),
        "1\n",
        "without sxn one is lost"
    );

    must("echo 0 > count");
    let events = Events::from_now();
    let running = start("run", ADD_ONE);
    let mut outsider =
        command("tee").arg("count").stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    outsider.stdin.take().unwrap().write_all(b"7\n").unwrap();
    assert!(outsider.wait().unwrap().success());
    assert!(finish(running) == Some(75) && holds("count", "7\n"));
    let event = ending(&events);
    let rival = event.transaction.clone().unwrap().conflict_with.unwrap();
    assert_eq!((&*event.rule, event.path.clone()), ("conflict", Some(full("count"))));
    assert_eq!((rival.pid, rival.exe.as_deref()), (Some(outsider.id()), Some("/usr/bin/tee")));
    assert!(event.message.contains(&format!(
        "{} was changed outside the transaction, by /usr/bin/tee",
        full("count")
    )));
}

/// What is done inside, what outside, and the path that the conflict names.
const CONFLICTS: [(&str, &str, &str); 14] = [
    ("read _ < etc/config", "echo more >> etc/config", "etc/config"),
    ("test -s etc/config", "truncate -s 1 etc/config", "etc/config"),
    ("test -r etc/config", "chmod 640 etc/config", "etc/config"),
    ("test -e etc/config", "setfattr -n trusted.note -v 1 etc", "etc"),
    ("test ! -e etc/missing", "mkdir etc/missing", "etc/missing"),
    (
        "echo etc/* > /dev/null",
        "ln -s config etc/a-link-with-a-long-name",
        "etc/a-link-with-a-long-name",
    ),
    (
        "test -L etc/a-link-with-a-long-name",
        "ln -sfn secret etc/a-link-with-a-long-name",
        "etc/a-link-with",
    ),
    ("echo inside > etc/new", "echo outside > etc/new", "etc/new"),
    ("chmod 600 etc/new", "echo outside >> etc/new", "etc/new"),
    ("echo inside >> etc/new", "ln etc/new other; echo outside >> other", "other"),
    ("rm etc/new", "echo outside >> etc/new", "etc/new"),
    ("echo inside >> etc/new", "rm etc/new", "etc/new"),
    ("rmdir etc/missing", "touch etc/missing/newer", "etc/missing/newer"),
    ("touch etc/missing/more", "mv etc/missing etc/last; mkdir etc/missing", "etc/missing"),
];

fn what_was_read_or_written_is_held() {
    for (inside, outside, path) in CONFLICTS {
        refused(inside, outside, 75, &full(path));
    }
}

fn what_was_not_looked_at_is_free() {
    must("echo before > etc/late");
    begin_with(
        "echo inside > etc/config; touch etc/own; test -r etc/secret; stat etc . > /dev/null",
    );
    must(
        "echo outside | tee etc/secret etc/late > etc/other; cat etc/config; chmod 644 etc/config; touch etc",
    );
    tx("exec t", "echo inside >> etc/late").exits(0);
    sxnctl("tx commit t").exits(0);
    assert!(
        holds("etc/config", "inside\n")
            && holds("etc/late", "outside\ninside\n")
            && exists("etc/other")
    );
    must("sxnctl tx run -- sh -c 'ls -l; cat report > /dev/null; echo more' > report");
}

fn an_old_descriptor() {
    let old = File::options().write(true).open("etc/config").unwrap();
    tx("run", "cp etc/config copy").exits(0);
    begin_with("cp etc/config etc/copy");
    old.write_all_at(b"T", 0).unwrap();
    sxnctl("tx commit t").exits(75).says(&format!("/suite (pid {})", std::process::id()));
    assert!(!exists("etc/copy"));
}

fn a_32_bit_chattr() {
    const IOCTL: u32 = 54;
    const SET_FLAGS: u32 = 0x4004_6602;
    const NO_DUMP: u32 = 0x40;
    let file = File::open("etc/config").unwrap();
    let flags = rustix::fs::ioctl_getflags(&file).unwrap().bits() | NO_DUMP;
    begin_with("test -r etc/config; touch etc/new");
    let arguments = [file.as_raw_fd() as u32, SET_FLAGS, low_copy(&flags.to_ne_bytes()), 0, 0];
    call_32_with(IOCTL, arguments).unwrap();
    sxnctl("tx commit t").exits(75).says(&full("etc/config"));
}

fn a_shared_mapping() {
    let mapping = Mapping::of("etc/config");
    // Later stores to this page fault no more, and change no time.
    mapping.store(b'1');
    tx("run", "cp etc/config copy").exits(0);
    begin_with("cp etc/config etc/copy");
    mapping.store(b'2');
    sxnctl("tx commit t").exits(75).says("etc/config was changed outside").says("/suite (pid");
    tx("run", "echo more >> etc/config").exits(75).says("is mapped for writing");
    drop(mapping);

    begin_with("cp etc/config etc/copy");
    Mapping::of("etc/config").store(b'3');
    sxnctl("tx commit t").exits(75).says("/suite (pid");
    assert!(!exists("etc/copy"));
}

fn locks() {
    let lock = File::open("etc/config").unwrap();
    lock.lock_shared().unwrap();
    tx("run", "flock --shared etc/config touch shared").exits(0);
    refused("flock etc/config true", "true", 75, "locked outside");
    lock.lock().unwrap();
    refused("exec 3>> etc/config", "true", 75, "locked outside");
}

fn retry_runs_the_loser_again() {
    // What is passed through is changed at once, so it can tell the outside when to strike.
    let disturbed = |times: u32, run: &str| {
        must("echo 0 > count; rm -f logs/*; mkfifo logs/go logs/done");
        let strike = format!(
            "for _ in $(seq {times}); do read _ < logs/go; {ADD_ONE}; echo > logs/done; done; rm logs/go"
        );
        let mut outsider = in_background(&strike);
        fs::write("job", "cat > input; n=$(cat count); if [ $n -lt $1 ]; then echo > logs/go; read _ < logs/done; fi; echo $((n + 10)) > count").unwrap();
        let run: sxnd::Run = shell(
            ROOT,
            &run.replace("JOB", &format!("--passthrough logs --result result -- sh job {times}")),
        )
        .into();
        assert!(outsider.wait().unwrap().success());
        run
    };
    disturbed(2, "sxnctl tx run --retry 2 JOB < etc/config").exits(0).says("trying again");
    assert!(
        holds("count", "12\n")
            && holds("input", CONFIG)
            && must("cat result").contains(r#""tries":3"#)
    );
    disturbed(2, "sxnctl tx run --retry 1 JOB").exits(75);
    disturbed(1, "echo once | sxnctl tx run --retry 1 JOB").exits(75).says("has read input");
    assert!(holds("count", "1\n") && holds("input", CONFIG));
}

fn slow_a_users_quota_of_keys_is_not_roots() {
    sxnd::configure("[tx]\nusers = ['mallory']");
    let probe = || {
        sxn::run(Default::default(), 0, |tx| {
            (0..525_000).for_each(|number| _ = tx.symlink_metadata(format!("/run/{number}")));
            io::Result::Ok(())
        })
    };
    assert!(act(MALLORY, || check(probe().unwrap_err().to_string().contains("more than 524288"))));
    assert!(act(ROOT, probe));
}

fn another_subvolume_is_no_rival() {
    let _unmount = crate::harness::faults::two_subvolumes();
    must("echo a > a/file; echo b > b/file");
    for (outside, code) in [("b/file", 0), ("a/file", 75)] {
        must("sxnctl tx begin sub; sxnctl tx exec sub -- sh -c 'echo inside >> a/file'");
        must(&format!("echo outside >> {outside}"));
        sxnctl("tx commit sub").exits(code);
    }
}

fn slow_on_every_filesystem() {
    for kind in ["tmpfs", "xfs", "btrfs"] {
        let disk = Disk::new(kind, "disk");
        enter(&disk.path);
        what_was_read_or_written_is_held();
        enter(&disk.path);
        what_was_not_looked_at_is_free();
        super::rivals::priority_wins_and_then_age();
        a_shared_mapping();
        std::env::set_current_dir(format!("{}/..", disk.path)).unwrap();
    }
}
