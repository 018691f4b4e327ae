//! The race rules hold for a victim that preempts another process inside one of sxn's programs.

use std::env::set_current_dir;
use std::os::fd::AsFd;
use std::thread::sleep;
use std::time::Duration;

use nix::fcntl::{AT_FDCWD, AtFlags, OFlag, open};
use nix::sys::stat::Mode;
use nix::unistd::fchownat;

use crate::harness::btf;
use crate::harness::prelude::*;

pub fn trials() -> Vec<Trial> {
    trials![slow_no_probe_is_lost, slow_no_check_is_lost, slow_no_held_mark_is_lost]
}

const TRIES: usize = 600;
/// Attacked like the others, but never looked at, so it shows the harm of a lost look.
const UNSEEN: &str = "drop/unseen";
const RIVALS_NAME: &str = "drop/other";

/// Runs `work` while a rival does nothing but `look` on the first CPU.
fn beside_a_rival(look: impl Fn(&str), work: impl FnOnce() -> bool) {
    let skipped = || sxnd::status().blind_spots["skipped"];
    let before = skipped();
    let rival = spawn(ROOT, || {
        must("taskset --pid 1 $PPID");
        while !exists("done") {
            look(RIVALS_NAME);
        }
        Ok(())
    });
    let worked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
    fs::write("done", "").unwrap();
    assert!(rival.succeeds() && worked.unwrap());
    // The suite `backstop` loads no hints, and so has none to skip.
    if sxn_host::preemption::is_full() == Some(true) && btf::has("path_lookupat") {
        assert!(skipped() > before, "no program was skipped");
    }
}

/// Wakes on the rival's CPU for each step.
fn preempting(step: impl Fn(usize) -> bool) -> io::Result<()> {
    must("taskset --pid 1 $PPID; chrt --fifo --pid 1 $PPID");
    (0..TRIES).try_for_each(|number| {
        sleep(Duration::from_millis(3));
        check(step(number))
    })
}

fn names() -> Vec<String> {
    (0..TRIES).map(|number| format!("drop/{number}")).chain([UNSEEN.to_owned()]).collect()
}

/// Root looks at each name, mallory attacks them all, and root uses them.
fn look_then_use(
    looks: &[fn(&str) -> bool],
    attack: impl Fn(&str) -> io::Result<()>,
    use_all: impl FnOnce(&[String]) -> io::Result<()>,
) {
    let names = names();
    let victim = |pause: &dyn Fn()| {
        preempting(|number| looks[number % looks.len()](&names[number]))?;
        pause();
        use_all(&names)
    };
    let attack_all = || assert!(act(MALLORY, || names.iter().try_for_each(|name| attack(name))));
    let rival = |name: &str| looks.iter().for_each(|look| assert!(look(name)));
    beside_a_rival(rival, || race(ROOT, victim, attack_all));
}

fn slow_no_probe_is_lost() {
    let probes: [fn(&str) -> bool; 3] = [
        |name| !exists(name),
        |name| File::open(name).is_err(),
        |name| fs::remove_file(name).is_err(),
    ];
    let write_all = |names: &[String]| {
        names.iter().for_each(|name| _ = fs::write(name, SECRET));
        Ok(())
    };
    look_then_use(&probes, |name| fs::write(name, ""), write_all);
    let harmed: Vec<_> = names().into_iter().filter(|name| holds(name, SECRET)).collect();
    assert_eq!(harmed, [UNSEEN]);
}

fn slow_no_check_is_lost() {
    must_as(MALLORY, &format!("touch {RIVALS_NAME} {}", names().join(" ")));
    let swap = |name: &str| fs::remove_file(name).and_then(|()| fs::hard_link("etc/secret", name));
    let read_all = |names: &[String]| {
        let read: Vec<_> = names.iter().filter(|name| holds(name, SECRET)).cloned().collect();
        fs::write("read", read.join(" "))
    };
    look_then_use(&[exists], swap, read_all);
    assert_eq!(fs::read_to_string("read").unwrap(), UNSEEN);
}

/// Whether root gives away a file in `directory`, through its working directory or through a
/// descriptor.
fn gives_away(directory: &str, number: usize) -> bool {
    let name = number.to_string();
    let descriptor = open(directory, OFlag::O_PATH, Mode::empty()).unwrap();
    set_current_dir(directory).unwrap();
    [AT_FDCWD, descriptor.as_fd()].iter().any(|start| {
        fchownat(start, name.as_str(), Some(MALLORY.into()), None, AtFlags::empty()).is_ok()
    })
}

fn slow_no_held_mark_is_lost() {
    plant("etc", "home/link");
    (0..TRIES).for_each(|number| file(format!("etc/{number}"), SECRET, ROOT, 0o600));
    let link = full("home/link");
    let home = full("");
    let real = full("etc");
    let victim =
        || preempting(|number| set_current_dir(&home).is_ok() && !gives_away(&link, number));
    let rival = |name: &str| {
        assert!(!exists(name) && File::open(name).is_err());
        set_current_dir(".").unwrap();
    };
    beside_a_rival(rival, || act(ROOT, victim));
    assert!(act(ROOT, || check(gives_away(&real, 0))));
}
