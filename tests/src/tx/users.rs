//! Ordinary users get transactions, and no more rights by them.

use sxn::{OFlags, Options, Transaction};

use super::*;
use crate::harness::sxnd::{Run, sxnctl_as};
use crate::harness::tree::Tree;

pub fn trials() -> Vec<Trial> {
    trials![
        a_users_command_runs_as_it_would_without,
        they_change_only_what_they_could,
        a_view_is_its_owners,
        no_setuid_and_no_way_out_of_confinement,
        roots_transaction_always_wins,
        quotas,
        others_wait_only_within_the_budget,
    ]
}

fn allow() {
    sxnd::configure(&format!("[tx]\nusers = ['mallory', {PEER}]"));
}

fn tx_as(user: u32, words: &str, script: &str) -> Run {
    tx_command_as(user, words, script).output().unwrap().into()
}

fn a_users_command_runs_as_it_would_without() {
    tx_as(PEER, "run", "true").exits(125).says("[tx] users");
    allow();
    let probe = "id; pwd; umask; env | sort; ulimit -n; nice; grep -E '^(SigBlk|Cap[PE])' /proc/self/status
                 cat /proc/self/cgroup /proc/self/oom_score_adj; ls /proc/self/fd; stat -c %u:%g etc team; cat";
    fs::write("probe", probe).unwrap();
    let run = |prefix| {
        let enter = "mkdir -p /sys/fs/cgroup/session; echo $$ > /sys/fs/cgroup/session/cgroup.procs; ulimit -n 99; umask 027";
        must(&format!(
            "{enter}; echo in | A='b c' nice setpriv --reuid peer --regid peer --init-groups {prefix} sh probe"
        ))
    };
    assert_eq!(run("sxnctl tx run --"), run("env"));
    tx_as(PEER, "run", "touch team/dropped; exit 7").exits(7);
    tx_as(PEER, "run --timeout 1s", "touch team/dropped; sleep 600").exits(124);
    sxnctl_as(PEER, "tx run -- missing").exits(127);
    tx_as(PEER, "run", "sxnctl tx run -- touch team/kept").exits(0);
    assert_eq!(must("stat -c %n:%U:%G team/*"), "team/kept:peer:team\n");
}

fn they_change_only_what_they_could() {
    allow();
    must(
        "touch tmp/roots; mkdir -p home/roots/deep; echo hidden > home/unreadable; chmod 600 home/unreadable",
    );
    let before = Tree::of(".");
    let tries = "echo x >> etc/config; touch etc/new; rm -f etc/config tmp/roots; chmod 777 etc; chown mallory etc/secret
                 cat vault/key etc/secret; mv -T etc home/etc; rm -rf home/roots; mknod home/disk b 8 0; ls ../.sxn-tx/*";
    let run = tx_as(MALLORY, "run", &format!("set +e; {tries}; true")).exits(0);
    assert_eq!(run.out, "");
    Tree::of(".").assert_is(&before, "after a user's tries");
    let diff = tx_as(MALLORY, "run --dry-run", "rm -f home/unreadable").exits(0).says("deleted");
    assert!(
        !diff.out.contains("hidden")
            && tx("run --dry-run", "rm home/unreadable").out.contains("hidden")
    );
    let call = serde_json::json!({ "method": "org.sxn.Control.BeginTransaction", "parameters": { "passthrough": [full("vault/key")] } });
    assert!(act(MALLORY, || {
        let mut daemon = std::os::unix::net::UnixStream::connect(sxnd::SOCKET)?;
        daemon
            .write_all(format!("{call}\0").as_bytes())
            .and(daemon.shutdown(std::net::Shutdown::Write))?;
        check(io::read_to_string(daemon)?.contains("Permission denied"))
    }));

    // A right that is lost meanwhile is not used at the commit.
    must_as(MALLORY, "sxnctl tx begin t; sxnctl tx exec t -- touch drop/new");
    must("chmod 755 drop");
    sxnctl_as(MALLORY, "tx commit t").exits(75);
    assert!(!exists("drop/new"));
}

fn a_view_is_its_owners() {
    allow();
    sxnctl_as(MALLORY, "tx begin t").exits(0);
    tx_as(
        MALLORY,
        "exec t",
        "echo private > home/draft; sxnctl tx run --after 'touch tmp/by-root' -- true",
    )
    .exits(0);
    let sxn_api::tx::Transaction { id, keeper_pid, .. } = open().remove(0);
    for words in [
        format!("diff {id}"),
        format!("commit {id}"),
        format!("exec {id} -- true"),
        "abort t".into(),
    ] {
        assert_ne!(sxnctl_as(PEER, &format!("tx {words}")).code, 0);
    }
    assert!(act(PEER, || check(
        std::os::unix::net::UnixStream::connect(format!("/run/sxn/tx/{id}")).is_err()
    )));
    assert!(!sh(PEER, &format!("ls /proc/{keeper_pid}/fd || ls ../.sxn-tx/{id}")));
    must_as(PEER, "sxnctl tx list | grep 'no transaction'; sxnctl tx begin t; sxnctl tx abort t");
    sxnctl_as(MALLORY, "tx diff t").exits(0).says("+private");
    tx(&format!("exec {id}"), "true").exits(125).says("another user's");
    sxnctl(&format!("tx commit {id}")).exits(0);
    assert!(exists("home/draft") && !exists("tmp/by-root"));
}

fn no_setuid_and_no_way_out_of_confinement() {
    allow();
    must("install -m 4755 /usr/bin/id id");
    assert_eq!(must_as(MALLORY, "./id -u; sxnctl tx run -- ./id -u"), format!("0\n{MALLORY}\n"));
    tx_as(MALLORY, "run", "grep NoNewPrivs /proc/self/status; ! grep -v nosuid /proc/self/mounts")
        .exits(0)
        .says("1");
    for confine in ["setpriv --no-new-privs", "unshare -U --map-current-user"] {
        assert!(
            !sh(MALLORY, &format!("{confine} sxnctl tx run -- touch home/never"))
                && !exists("home/never")
        );
    }
    let unshared = format!(
        "unshare -n setpriv --reuid {MALLORY} --regid {MALLORY} --clear-groups sxnctl tx run -- true"
    );
    Run::from(shell(ROOT, &unshared)).exits(125).says("net namespace");
}

fn roots_transaction_always_wins() {
    allow();
    for option in ["--wait", "--priority 1"] {
        tx_as(MALLORY, &format!("run {option}"), "true").exits(125).says("only root");
    }
    must_as(
        MALLORY,
        "echo old > home/file; sxnctl tx begin t; sxnctl tx exec t -- sh -c 'echo new > home/file'",
    );
    sxnctl_as(MALLORY, "tx prepare t").exits(1).says("only root");
    let roots = start("run --priority -5", "cp home/file etc/copy");
    sxnctl_as(MALLORY, "tx commit t").exits(75).says("in use by root's transaction");
    assert!(finish(roots) == Some(0) && holds("etc/copy", "old\n"));

    // Nor does an older one of theirs stand in anyone's way.
    must_as(MALLORY, "sxnctl tx begin t; sxnctl tx exec t -- ls drop");
    tx_as(PEER, "run", "touch drop/new").exits(0);
    sxnctl_as(MALLORY, "tx commit t").exits(75);
}

fn quotas() {
    allow();
    assert!(act(MALLORY, || {
        let begin = || Transaction::begin(Options::default());
        let mut all = [(); 4].map(|()| begin().unwrap()).into_iter();
        assert!(begin().err().unwrap().to_string().contains("a user may have 4"));

        let tx = all.next().unwrap();
        let _open = tx.open("home/file", OFlags::WRONLY | OFlags::CREATE, 0o644)?;
        assert!(tx.commit().unwrap_err().to_string().contains("still open"));

        let tx = all.next().unwrap();
        let mut path = String::from("home");
        (0..400).for_each(|_| {
            path += "/d";
            _ = tx.create_dir(&path, 0o755);
        });
        check(tx.commit().unwrap_err().to_string().contains("deeper than a user's limit"))
    }));
    let _disk = super::disks::Disk::new("ext4", "disk");
    must("chmod 777 disk");
    tx_as(MALLORY, "run", "cat /dev/zero > disk/filler || true").exits(125).says("no space left");
    eventually("all have ended", || open().is_empty());
    assert!(!exists("home/d") && !has_store("..") && !exists("disk/filler"));
}

fn others_wait_only_within_the_budget() {
    allow();
    must_as(MALLORY, "mkdir home/own");
    let roots = start("run", "touch etc/unrelated");
    let (keeper, client) = super::fence::stop_halfway(MALLORY, "home/own");
    assert_eq!(
        must_as(PEER, "ls home/own"),
        "a\n",
        "the reader goes on although the commit does not"
    );
    assert!(
        !sh(MALLORY, "mv -T home/own home/moved"),
        "no user moves what root is about to write in"
    );
    keeper.allow(usize::MAX);
    assert!(client.wait_with_output().unwrap().status.success() && exists("home/own/b"));
    assert_eq!(finish(roots), Some(0));

    // That has overdrawn their budget, so their next commit waits, and holds nothing meanwhile.
    fs::write(format!("/run/sxn/tx/budget-{MALLORY}"), {
        let spent = fs::read(format!("/run/sxn/tx/budget-{MALLORY}")).unwrap();
        let now: f64 = must("cut -d' ' -f1 /proc/uptime").trim().parse().unwrap();
        let paid_at = u64::from_ne_bytes(spent.try_into().unwrap());
        assert!(paid_at as f64 / 1e9 > now, "nothing was charged");
        (paid_at + 3_600_000_000_000).to_ne_bytes()
    })
    .unwrap();
    let mut next = tx_command_as(MALLORY, "run", "touch home/own/c").spawn().unwrap();
    eventually("it is ready to commit", || {
        open().iter().any(|one| one.state == sxn_api::tx::State::Prepared)
    });
    tx("run", "touch etc/roots").exits(0);
    assert!(must("ls home/own") == "a\nb\n" && next.try_wait().unwrap().is_none());
    must(&format!("kill -9 {}; rm /run/sxn/tx/budget-*", open()[0].keeper_pid));
    next.wait().unwrap();
    eventually("it has ended", || open().is_empty());
}
