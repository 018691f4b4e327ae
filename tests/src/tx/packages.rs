//! dpkg in a transaction: its lock, its log, and upgrades and undos that are cut off.

use fastrand::Rng;
use nix::sys::signal::Signal;

use super::cuts::{start_commit, stop_daemon};
use super::disks::Disk;
use super::*;
use crate::harness::tree::Tree;

pub fn trials() -> Vec<Trial> {
    trials![
        a_second_dpkg_finds_the_lock_taken,
        dpkg_gets_its_locks_while_the_keepers_disk_is_slow,
        a_sample_of_upgrades_and_undos,
        slow_upgrades_and_undos
    ]
}

const DPKG: &str = "dpkg --root disk/root --log /dev/null";

/// Makes `1.deb` and `2.deb`, and installs the first on a new disk.
fn install_first() -> Disk {
    let disk = Disk::new("ext4", "disk");
    must(&format!(
        "for version in 1 2; do
             mkdir -p $version/DEBIAN $version/opt/only-$version $version/etc; cd $version
             for file in opt/a opt/b opt/only-$version/c etc/conf; do seq $version 2000 > $file; done
             ln opt/a opt/link; ln -s only-$version opt/current; chmod 6$version$version opt/b
             echo /etc/conf > DEBIAN/conffiles; find opt -type f | xargs md5sum > DEBIAN/md5sums
             printf '%s\\n' 'Package: held' \"Version: $version\" 'Architecture: all' \
                 'Maintainer: sxn <sxn@example.org>' 'Description: a sample' > DEBIAN/control
             cd ..; dpkg-deb -Znone --build $version $version.deb
         done
         mkdir -p disk/root/var/lib/dpkg; {DPKG} -i 1.deb"
    ));
    disk
}

fn a_second_dpkg_finds_the_lock_taken() {
    let _disk = install_first();
    begin_with(&format!("{DPKG} -i 2.deb"));
    let purge = format!("{DPKG} --purge held");
    sxnd::Run::from(shell(ROOT, &purge)).exits(2).says("lock");
    tx("run", &purge).exits(2).says("lock");
    sxnctl("tx commit t").exits(0);
    assert!(exists("disk/root/opt/only-2"));
    must(&purge);
}

/// The keeper syncs its record when dpkg takes its first lock, and is then asked for the second.
fn dpkg_gets_its_locks_while_the_keepers_disk_is_slow() {
    let _disk = Disk::new("tmpfs", "/var/lib/dpkg");
    must("dpkg --configure --pending");
    sxnctl("tx begin t").exits(0);
    let keeper = open()[0].keeper_pid;
    let delay = "-e trace=fsync -e inject=fsync:delay_enter=600s";
    let mut strace = in_background(&format!("exec strace -f -o /run/syncs {delay} -p {keeper}"));
    let is_traced = format!("grep -q 'TracerPid:.[1-9]' /proc/{keeper}/status");
    eventually("the keeper is traced", || sh(ROOT, &is_traced));
    let configured = tx("exec t", "dpkg --configure --pending");
    eventually("it has begun to sync", || sh(ROOT, "grep -q fsync /run/syncs"));
    strace.kill().unwrap();
    strace.wait().unwrap();
    sxnctl("tx abort t").exits(0);
    configured.exits(0);
}

fn a_sample_of_upgrades_and_undos() {
    cut_upgrades_and_undos(3, 1);
}

fn slow_upgrades_and_undos() {
    cut_upgrades_and_undos(200, 2);
}

/// Gives the keeper, which is yet to take a step for the undo, and the client.
fn start_undo() -> (Tracer, Child) {
    // While the daemon's answer waits, the client can ask the keeper for nothing.
    let lock = File::open("/var/lib/sxn/tx").unwrap();
    lock.lock().unwrap();
    let client = command("sxnctl")
        .args(["tx", "undo"])
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    eventually("a keeper waits for the lock", || sh(ROOT, "grep -q -- '->' /proc/locks"));
    let pid = Pid::from_raw(client.id() as i32);
    nix::sys::signal::kill(pid, Signal::SIGSTOP).unwrap();
    drop(lock);
    eventually("it has begun", || open().iter().any(|one| one.root_mount != 0));
    let keeper = Tracer::attach(Pid::from_raw(open()[0].keeper_pid as i32));
    nix::sys::signal::kill(pid, Signal::SIGCONT).unwrap();
    (keeper, client)
}

fn start_upgrade() -> (Tracer, Child) {
    begin_with(&format!("{DPKG} -i 2.deb"));
    start_commit()
}

/// Upgrades and undoes by turns, and each time kills the keeper or cuts the power at a random step.
fn cut_upgrades_and_undos(rounds: usize, seed: u64) {
    let disks = [install_first(), Disk::new("ext4", "/var/lib/sxn/tx")];
    let mut trees = Vec::new();
    let mut steps = Vec::new();
    must("sync -f disk");
    for start in [start_upgrade, start_undo] {
        trees.push(Tree::of("disk/root"));
        let (keeper, mut client) = start();
        steps.push(keeper.allow(usize::MAX).len());
        assert!(client.wait().unwrap().success());
    }
    Tree::of("disk/root").assert_is(&trees[0], "after the undo");

    let mut rng = Rng::with_seed(seed);
    let mut version = 0;
    let mut changes = 0;
    for round in 0..rounds {
        let (keeper, mut client) = [start_upgrade, start_undo][version]();
        let step = rng.usize(1..steps[version] * 9 / 10);
        keeper.allow(step);
        stop_daemon();
        let cuts_power = rng.bool();
        if cuts_power {
            disks.iter().for_each(|disk| disk.cut(rng.bool()));
        }
        keeper.kill();
        client.kill().and_then(|()| client.wait()).unwrap();
        if cuts_power {
            disks.iter().for_each(Disk::restart);
        }
        must("sxnd tx-recover");
        sxnd::signal(Signal::SIGCONT);
        eventually("it has ended", || open().is_empty());
        let found = Tree::of("disk/root");
        if found != trees[version] {
            version = 1 - version;
            changes += 1;
        }
        found.assert_is(&trees[version], &format!("in round {round}, after {step} steps"));
        assert_eq!(must(&format!("{DPKG} --audit; {DPKG} --verify")), "");
    }
    assert!(0 < changes && changes < rounds, "{changes} of {rounds} were committed");
}
