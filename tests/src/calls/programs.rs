//! Real programs under the profiles that analysis gives them.

use std::collections::BTreeSet;

use super::subject::*;
use crate::harness::prelude::*;

pub fn trials() -> Vec<Trial> {
    trials![super::with_subject: a_few_of_each_kind, slow_many_more]
}

/// Of the calls that Linux 6.1 has for x86-64.
const HALF: usize = 362 / 2;

/// Each is a program and a job for it. All jobs run twice.
fn hold(jobs: &[(&str, &str)]) {
    let script: Vec<_> = jobs.iter().map(|(_, job)| *job).collect();
    fs::write("jobs", format!("mkdir $1; cp -r etc $1; cd $1; exec 2>&1\n{}", script.join("\n")))
        .unwrap();
    let output = must("sxnctl record -o run.jsonl -- sh -e jobs first");
    for (program, _) in jobs {
        let name = program.rsplit('/').next().unwrap();
        let made =
            sxnctl(&format!("--json profile analyze {program} -o {name}.toml")).exits(0).json();
        let allowed: BTreeSet<_> = made[0]["calls"]
            .as_array()
            .unwrap()
            .iter()
            .map(|name| name.as_str().unwrap())
            .collect();
        let missing =
            &recorded_by(program) - &allowed.iter().map(|name| name.to_string()).collect();
        assert!(missing.is_empty(), "{program} also makes {missing:?}");
        println!(
            "{name}: {} calls recorded, {} allowed",
            recorded_by(program).len(),
            allowed.len()
        );
        assert!(allowed.len() < HALF);
    }
    // The kernel then checks each site and argument too.
    must("sxnctl policy load *.toml");
    assert_eq!(quietly(|| must("sh -e jobs again")), output);
}

/// The names of the calls that `program` made from its files.
fn recorded_by(program: &str) -> BTreeSet<String> {
    let program = fs::canonicalize(program).unwrap();
    let mut running = BTreeSet::new();
    let mut names = BTreeSet::new();
    for line in fs::read_to_string("run.jsonl").unwrap().lines() {
        let line: serde_json::Value = serde_json::from_str(line).unwrap();
        let is_own = running.contains(&line["pid"].as_u64());
        let pid = line["pid"].as_u64();
        match line["type"].as_str().unwrap() {
            "program" if line["path"].as_str() == program.to_str() => _ = running.insert(pid),
            "program" => _ = running.remove(&pid),
            "fork" if is_own => _ = running.insert(line["child_pid"].as_u64()),
            "call" if is_own && line["site"]["object"] != "[vdso]" => {
                names.insert(line["name"].as_str().unwrap().to_owned());
            }
            _ => {}
        }
    }
    assert!(names.contains("exit_group"), "{program:?} has not run");
    names
}

fn a_few_of_each_kind() {
    hold(&[
        ("/bin/gzip", "gzip -k etc/config; gzip -dc etc/config.gz"),
        ("/bin/tar", "tar -czf etc.tgz etc; mkdir out; tar -C out -xf etc.tgz"),
        // Static, and Go.
        ("/sbin/ldconfig", "ldconfig -p > /dev/null"),
        ("/usr/bin/age-keygen", "age-keygen -o key 2> /dev/null"),
    ]);
}

fn slow_many_more() {
    hold(&[
        ("/bin/cat", "cat etc/config"),
        ("/bin/cp", "cp -a etc copy"),
        ("/bin/mv", "mv copy moved"),
        ("/bin/ln", "ln -s moved link"),
        ("/bin/ls", "ls -lR > /dev/null"),
        ("/bin/chown", "chown -R peer:team moved"),
        ("/bin/rm", "rm -r moved link"),
        ("/bin/dd", "dd if=etc/config of=copy conv=fsync status=none"),
        ("/bin/date", "date -ud @0"),
        ("/bin/grep", "grep -r secret etc"),
        ("/bin/sed", "sed -i s/the/a/ copy"),
        ("/usr/bin/sort", "seq 50000 | sort -rn -S 100k -T . | tail -n 1"),
        ("/usr/bin/timeout", "timeout 0.1 sleep 600 || true"),
        ("/usr/bin/find", "find etc -name secret -exec wc {} +"),
        ("/usr/bin/xz", "xz -T2 -c etc/config | xz -d"),
        ("/usr/bin/make", "echo 'all:; @echo made' | make -j2 -f -"),
        ("/usr/bin/rsync", "rsync -a etc/ synced"),
        (
            "/usr/bin/git",
            "git init -q .; git add etc; git -c user.name=a -c user.email=a@b commit -qm c; git gc -q",
        ),
        ("/usr/bin/curl", "curl -s file://$PWD/etc/config; curl -s http://localhost:1/ || true"),
        ("/usr/bin/age", "age -r $(age-keygen 2> /dev/null | age-keygen -y) -o sealed etc/secret"),
        ("/usr/bin/rg", "rg -j2 secret etc"),
    ]);
}
