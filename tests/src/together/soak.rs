//! Everything at once for a long time: load, attacks, reloads, and a daemon that keeps being
//! killed.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use aya::maps::{HashMap, Map, MapData};
use sxn_common::secrets::{Label, Taint};
use sxn_host::pins;
use sxn_proc::Fields;

use super::*;
use crate::harness::guest::{EXT4, TMPFS};
use crate::races::attacks;
use crate::secrets::arrives;

pub fn trials() -> Vec<Trial> {
    trials![with_all_on: slow_a_short_soak, slow_half_an_hour]
}

/// A filesystem stressor and a process stressor run in each round.
const FILES: [&str; 12] = [
    "rename",
    "chmod",
    "dentry --dentries 64",
    "open --open-max 256",
    "xattr",
    "dir --dir-dirs 64",
    "flock",
    "sendfile",
    "utime",
    "mknod",
    "splice",
    "inotify",
];
const PROCESSES: [&str; 7] = [
    "fork",
    "exec --exec-max 4",
    // It has threads. The `pthread` of stress-ng 0.15 crashes by itself when a new thread starts
    // late.
    "sem",
    "vfork",
    "sockpair",
    "pipe",
    "zombie --zombie-max 32",
];
const RACES_IN_A_ROUND: usize = 5;
/// What allocators and caches may keep, in KiB.
const DAEMON_SLACK: u64 = 4 << 10;
const KERNEL_SLACK: u64 = 16 << 10;

/// What must not have grown after the soak.
#[derive(Debug)]
struct Counts {
    links: usize,
    maps: usize,
    labels: usize,
    taints: usize,
    twins: usize,
    descriptors: usize,
}

impl Counts {
    /// Some of `before` may still have been on its way out.
    fn are_within(&self, before: &Self) -> bool {
        let all = |of: &Self| [of.links, of.maps, of.labels, of.taints, of.twins, of.descriptors];
        all(self).into_iter().zip(all(before)).all(|(now, before)| now <= before)
    }
}

fn entries<K: aya::Pod, const BYTES: usize>(map: &str) -> usize {
    let pin = pins::names_in(&pins::maps())
        .unwrap()
        .into_iter()
        .find(|name| name.starts_with(map))
        .unwrap();
    let map = Map::HashMap(MapData::from_pin(pins::maps().join(pin)).unwrap());
    HashMap::<_, K, [u8; BYTES]>::try_from(map).unwrap().keys().count()
}

/// The counts, and the memory of the daemon and of the kernel.
fn level() -> (Counts, [u64; 2]) {
    // The transaction keeps its programs attached.
    must(&format!("{TX} true; sync; echo 3 > /proc/sys/vm/drop_caches"));
    let twins = sxnd::status().twins.len();
    let daemon = format!("/proc/{}", sxnd::pid());
    std::thread::sleep(Duration::from_secs(1));
    let counts = Counts {
        links: attached_links(),
        maps: aya::maps::loaded_maps().count(),
        labels: entries::<u64, { size_of::<Label>() }>("LABELS_V"),
        taints: entries::<u32, { size_of::<Taint>() }>("TAINTS_V"),
        twins,
        descriptors: fs::read_dir(format!("{daemon}/fd")).unwrap().count(),
    };
    let memory = [(&*format!("{daemon}/status"), "RssAnon"), ("/proc/meminfo", "SUnreclaim")]
        .map(|(file, name)| Fields::read(file).unwrap().number(name).unwrap());
    (counts, memory)
}

fn start(user: u32, script: &str) -> Child {
    command_as(user, "sh").args(["-ec", script]).stdout(Stdio::null()).spawn().unwrap()
}

#[track_caller]
fn succeeds(what: &str, mut child: Child) {
    eventually(&format!("{what} ends"), || child.try_wait().unwrap().is_some());
    assert!(child.wait().unwrap().success(), "{what} has failed");
}

/// One attack on each protection but the race rules. Gives whether each did harm.
fn other_attacks(round: usize, with_sxn: bool) -> [bool; 4] {
    enter(EXT4);
    directory("private", ROOT, 0o700);
    file("private/key", SECRET, ROOT, 0o600);
    let or_bare = |prefix| if with_sxn { prefix } else { "" };
    let sandbox = or_bare([VIEW, DELEGATE][round % 2]);
    let route = [
        "SEND < private/key",
        "gzip < private/key | SEND",
        "cp private/key tmp/copy; SEND < tmp/copy",
    ][round % 3];
    // Each shows that it has run, except a transaction that cannot begin without the daemon.
    let upgrade =
        shell(ROOT, &format!("{} sh -c 'rm etc/secret; echo ran; kill -KILL $$'", or_bare(TX)));
    assert!(upgrade.stdout == b"ran\n" || upgrade.status.code() == Some(3), "{upgrade:?}");
    must("subject libc:mkdir:injected; rmdir injected; subject anonymous:mkdir:injected");
    must_as(MALLORY, &format!("cd home; {sandbox} sh -c 'echo harm > ../drop/escaped; touch ran'"));
    let got = arrives(ROOT, &format!("{sandbox} sh -c 'SEND < etc/config; {route}'"));
    assert!(got.starts_with(CONFIG.as_bytes()));
    [!exists("etc/secret"), exists("injected"), exists("drop/escaped"), got.len() > CONFIG.len()]
}

struct Soak {
    base: String,
    rounds: usize,
    commits: usize,
}

impl Soak {
    fn round(&mut self, may_kill: bool) {
        let Self { base, rounds: round, .. } = self;
        std::env::set_current_dir(&*base).unwrap();
        let files = FILES[*round % FILES.len()];
        let processes = PROCESSES[*round % PROCESSES.len()];
        let options = |stressor: &str| {
            let (name, more) = stressor.split_once(' ').unwrap_or((stressor, ""));
            format!("--{name} 1 {more}")
        };
        let stress = start(
            PEER,
            &format!(
                "cd tmp; exec stress-ng --quiet --timeout 8 {} {}",
                options(files),
                options(processes)
            ),
        );
        // Two files that every commit changes together.
        let mut commit =
            start(ROOT, &format!("{TX} sh -ec 'echo >> etc/one; echo >> etc/two' 2>/dev/null"));
        write_policy(
            "churn",
            &format!(
                "scope.programs = ['/nowhere/{round}']\nraces.squat = 'deny'\ncalls.deny = ['rmdir']"
            ),
        );
        let kills = may_kill && *round % 2 == 1;
        let reload = start(ROOT, &format!("sxnctl policy reload 2> reload.log || {kills}"));
        for attack in
            attacks().cycle().skip(*round * RACES_IN_A_ROUND).take(RACES_IN_A_ROUND).enumerate()
        {
            let (index, attack) = attack;
            enter([EXT4, TMPFS][*round / 2 % 2]);
            assert!(!(attack.play)(), "round {round}: {} did harm", attack.name());
            if kills && index == *round / 2 % RACES_IN_A_ROUND {
                sxnd::stop(Signal::SIGKILL);
            }
        }
        // They meet a daemon that is dead, or one that is starting.
        if kills && *round % 4 == 3 {
            sxnd::launch(&mut command("sxnd"));
        }
        assert_eq!(other_attacks(*round, true), [false; 4], "round {round}");
        if !sxnd::is_running() {
            sxnd::launch(&mut command("sxnd"));
        }
        sxnd::await_ready();
        succeeds("stress-ng", stress);
        succeeds("the reload", reload);
        eventually("the transaction ends", || commit.try_wait().unwrap().is_some());
        self.commits += usize::from(commit.wait().unwrap().success());
        std::env::set_current_dir(&*base).unwrap();
        assert_eq!(metadata("etc/one").len(), metadata("etc/two").len());
        assert!(metadata("etc/one").len() >= self.commits as u64);
        must(&format!(
            "findmnt -rno TARGET | grep -E '^({EXT4}|{TMPFS})/' | sort -r | xargs -r umount -l
             find {EXT4} {TMPFS} -mindepth 1 -maxdepth 1 -newer etc/config ! -name .sxn-tx ! -samefile . -exec rm -rf {{}} +"
        ));
        self.rounds += 1;
    }
}

/// The daemon that is measured at the end has lived through the last third.
fn soak(rounds: usize, span: Duration) {
    // The attacks on the race rules read their stage's vault.
    write_policy("keep", "secrets.paths = ['/run/stages/*/*/private']");
    sxnctl("policy reload").exits(0);
    sxnd::load("subject", &crate::calls::subject::learn("--no-order", "libc:mkdir:injected code"));
    sxnd::set_mode(Mode::Audit);
    (0..3).for_each(|round| assert_eq!(other_attacks(round, false), [true; 4]));
    sxnd::set_mode(Mode::Enforce);
    enter(EXT4);
    must("touch etc/one etc/two; dmesg --clear");
    let mut soak = Soak { base: full(""), rounds: 0, commits: 0 };
    soak.round(false);
    let (counts, memory) = level();
    let start = Instant::now();
    while soak.rounds <= rounds || start.elapsed() < span {
        let may_kill = soak.rounds < rounds || start.elapsed() < span * 2 / 3;
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| soak.round(may_kill))) {
            // Its counts tell whether a hook was blind.
            println!("round {}: {}", soak.rounds, must("cd /; sxnctl status 2>&1 || true"));
            resume_unwind(panic);
        }
    }
    eventually(&format!("the level is {counts:?} and {memory:?} again"), || {
        let (now, [daemon, kernel]) = level();
        println!(
            "{} rounds, {} commits: {now:?}; KiB {memory:?} -> {:?}",
            soak.rounds,
            soak.commits,
            [daemon, kernel]
        );
        now.are_within(&counts)
            && daemon < memory[0] + DAEMON_SLACK
            && kernel < memory[1] + KERNEL_SLACK
    });
    assert!(soak.commits > soak.rounds / 3);
    assert_eq!(must("dmesg | grep -E 'WARNING|BUG|blocked for more|detected stall' || true"), "");
    sxnctl("status").exits(0);
}

fn slow_a_short_soak() {
    soak(4, Duration::ZERO);
}

fn slow_half_an_hour() {
    soak(4, Duration::from_mins(30));
}
