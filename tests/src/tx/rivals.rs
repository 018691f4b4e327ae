//! Transactions against one another.

use super::*;

pub fn trials() -> Vec<Trial> {
    trials![
        slow_ten_counters_end_at_ten,
        concurrent_useradds_all_land,
        unrelated_files_in_one_directory,
        priority_wins_and_then_age,
    ]
}

fn all_at_once(scripts: impl Iterator<Item = String>) {
    for child in scripts.map(|script| in_background(&script)).collect::<Vec<_>>() {
        sxnd::Run::from(child.wait_with_output().unwrap()).exits(0);
    }
}

fn slow_ten_counters_end_at_ten() {
    // In its first try, each has read before any writes.
    let job = "read n < count; : > logs/$1; until set -- logs/*; [ $# = 10 ]; do sleep 1; done; echo $((n + 1)) > count";
    fs::write("job", job).unwrap();
    for (prefix, expected) in
        [("", "1\n"), ("sxnctl tx run --retry 9 --no-sync --passthrough logs --", "10\n")]
    {
        must("echo 0 > count; rm -f logs/*");
        all_at_once((0..10).map(|number| format!("{prefix} sh job {number}")));
        assert_eq!(must("cat count"), expected);
    }
}

fn concurrent_useradds_all_land() {
    // Here /etc is itself an overlay, so the accounts lie under a prefix.
    must(
        "cp /etc/login.defs etc; echo root:x:0:0::/:/bin/sh > etc/passwd; echo root:x:0: > etc/group",
    );
    all_at_once(
        (0..4)
            .map(|number| format!("sxnctl tx run --retry 9 -- useradd --prefix $PWD user{number}")),
    );
    assert_eq!(
        must("cut -d: -f3 etc/passwd | sort -n | xargs; grep -c user etc/group"),
        "0 1000 1001 1002 1003\n4\n"
    );
}

fn unrelated_files_in_one_directory() {
    must("touch etc/one etc/two etc/old-one etc/old-two");
    let job = |name| {
        format!(
            "cat etc/config > etc/{name}; mkdir etc/new-{name}; rm etc/old-{name}; sed -i s/e/a/ etc/{name}"
        )
    };
    let [one, two] = ["one", "two"].map(|name| start("run", &job(name)));
    assert_eq!([finish(two), finish(one)], [Some(0); 2]);
    assert_eq!(must("ls etc | xargs"), "config new-one new-two one secret two\n");
}

pub fn priority_wins_and_then_age() {
    let both = |older: &str, younger: &str| {
        must(&format!("sxnctl tx begin older {older}; sxnctl tx begin younger {younger}"));
        for name in ["younger", "older"] {
            tx(&format!("exec {name}"), &format!("echo {name} > etc/config")).exits(0);
        }
    };
    both("", "");
    sxnctl("tx commit younger")
        .exits(75)
        .says("etc/config is in use by the older transaction older");
    sxnctl("tx commit older").exits(0);
    assert!(holds("etc/config", "older\n"));

    both("", "--priority 1");
    sxnctl("tx commit younger").exits(0);
    sxnctl("tx diff older").exits(0).says("cannot be committed");
    sxnctl("tx commit older").exits(75).says("etc/config was changed by transaction younger");
    sxnctl("tx abort older").exits(0);
    assert!(holds("etc/config", "younger\n"));

    // One that only lists the directory, or found the name missing, is a rival too.
    for (number, look) in ["ls etc", "test ! -e etc/name1"].into_iter().enumerate() {
        begin_with(&format!("{look}; touch seen"));
        tx("run --priority 1", &format!("touch etc/name{number}")).exits(0);
        sxnctl("tx commit t")
            .exits(75)
            .says(&format!("etc/name{number} was changed by transaction"));
    }
}
