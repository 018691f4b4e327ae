//! A commit over two filesystems is cut off, and so is its recovery. It must end wholly old or
//! wholly new.

use fastrand::Rng;
use nix::libc::SYS_fsync;
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitPidFlag, waitpid};

use super::disks::Disk;
use super::*;
use crate::harness::tree::Tree;

pub fn trials() -> Vec<Trial> {
    trials![
        a_sample_of_kills,
        a_sample_of_power_cuts,
        without_sync_a_power_cut_does_harm,
        a_journal_that_was_never_synced_holds_nothing_up,
        the_daemon_and_the_client_see_a_commit_through,
        slow_a_commit_waits_for_a_missing_filesystem,
        no_program_starts_between_its_check_and_its_rewrite,
        slow_a_kill_at_every_step,
        slow_power_cuts_on_ext4,
        slow_power_cuts_on_xfs_and_btrfs,
    ]
}

const OLD: &str = "mkdir -p t/d/sub t/e t/gone/deep; cd t; seq 3000 | tee edited replaced d/sub/moved gone/deep/f > d/x
                   ln edited link";
/// It has every kind of step, and a directory that ends up at its own old path.
const CHANGE: &str =
    "cd t; seq 9000 > edited; chmod 600 edited; seq 5000 > new; mv new replaced; rm -r gone
                      mv d e/d; mkdir d; mv e/d/sub d; mv d/sub/moved d; seq 7000 > d/fresh";

pub struct Scene {
    /// The third holds the journal.
    pub disks: [Disk; 3],
    old: [Tree; 2],
    pub new: [Tree; 2],
    /// The calls with which an undisturbed commit changes files.
    steps: Vec<i64>,
    options: &'static str,
}

fn on_both(script: &str) -> String {
    format!("for disk in one two; do (cd $disk; {script}); done")
}

fn trees() -> [Tree; 2] {
    ["one/t", "two/t"].map(Tree::of)
}

/// Gives the keeper, which has been asked to commit and is yet to start, and the client.
fn commit(options: &str) -> (Tracer, std::process::Child) {
    must(&format!("{}; sync one two -f", on_both(&format!("rm -rf t; {OLD}"))));
    sxnctl(&format!("tx begin t{options}")).exits(0);
    tx("exec t", &on_both(CHANGE)).exits(0);
    start_commit()
}

/// The same for a transaction `t` that is open.
pub fn start_commit() -> (Tracer, std::process::Child) {
    let keeper = Tracer::attach(Pid::from_raw(open()[0].keeper_pid as i32));
    let mut client = command("sxnctl");
    client.args(["tx", "commit", "t"]).stdout(Stdio::piped()).stderr(Stdio::piped());
    (keeper, client.spawn().unwrap())
}

/// Stops it at a moment when it has no record open, which would keep that disk mounted.
pub fn stop_daemon() {
    eventually("the daemon stops with no record open", || {
        sxnd::signal(Signal::SIGSTOP);
        waitpid(sxnd::pid(), Some(WaitPidFlag::WUNTRACED)).unwrap();
        let open = must(&format!("find /proc/{}/fd -lname '/var/lib/sxn/tx*'", sxnd::pid()));
        if !open.is_empty() {
            sxnd::signal(Signal::SIGCONT);
        }
        open.is_empty()
    });
}

fn recover_for(steps: usize) -> Tracer {
    let pid =
        command("sh").args(["-c", "kill -STOP $$; exec sxnd tx-recover"]).spawn().unwrap().id();
    let pid = Pid::from_raw(pid as i32);
    waitpid(pid, Some(WaitPidFlag::WUNTRACED)).unwrap();
    let helper = Tracer::attach(pid);
    nix::sys::signal::kill(pid, Signal::SIGCONT).unwrap();
    helper.allow(steps);
    helper
}

impl Scene {
    pub fn new(kinds: [&'static str; 2], options: &'static str) -> Self {
        let journals = if kinds[0] == "tmpfs" { "tmpfs" } else { "ext4" };
        let disks = [
            Disk::new(kinds[0], "one"),
            Disk::new(kinds[1], "two"),
            Disk::new(journals, "/var/lib/sxn/tx"),
        ];
        must(&on_both(OLD));
        let old = trees();
        must(&on_both(CHANGE));
        let new = trees();
        let (keeper, client) = commit(options);
        let steps = keeper.allow(usize::MAX);
        assert!(
            client.wait_with_output().unwrap().status.success()
                && trees() == new
                && open().is_empty()
        );
        Self { disks, old, new, steps, options }
    }

    /// The number of steps after which the journal is in place for good. The first fsync is the
    /// record's.
    pub fn commit_point(&self) -> usize {
        let syncs = self.steps.iter().enumerate().filter(|(_, call)| **call == SYS_fsync);
        syncs.map(|(step, _)| step + 1).nth(1).unwrap()
    }

    /// Stops a commit after `steps`, and keeps the daemon from recovering it.
    pub fn stop_at(&self, steps: usize) -> Tracer {
        let (keeper, mut client) = commit(self.options);
        keeper.allow(steps);
        client.kill().and_then(|()| client.wait()).unwrap();
        stop_daemon();
        keeper
    }

    /// Gives whether it is new.
    #[track_caller]
    fn assert_whole(&self, steps: usize) -> bool {
        eventually("it has ended", || open().is_empty());
        let found = trees();
        let is_new = found != self.old || steps >= self.commit_point();
        for (found, new) in found.iter().zip(&self.new).filter(|_| is_new) {
            found.assert_is(new, &format!("after {steps} steps"));
        }
        assert!(!has_store("one two"), "after {steps} steps a store is left");
        is_new
    }

    /// Gives whether the trees were torn before recovery.
    fn kill(&self, steps: usize, rng: &mut Rng) -> bool {
        self.stop_at(steps).kill();
        sxnd::stop(Signal::SIGKILL);
        let was_torn = exists("one/t/gone") != exists("two/t/gone");
        recover_for(rng.usize(..30)).kill();
        sxnd::start();
        assert!(trees() == self.old || trees() == self.new, "the daemon is ready too early");
        self.assert_whole(steps);
        was_torn
    }

    fn cut(&self, helper: Tracer, rng: &mut Rng) {
        self.disks.iter().for_each(|disk| disk.cut(rng.bool()));
        helper.kill();
        self.disks.iter().for_each(Disk::restart);
    }

    fn cut_often(&self, count: usize, seed: u64) {
        let mut rng = Rng::with_seed(seed);
        let mut outcomes = [0, 0];
        // Most of them fall between the last sync before the commit and the end of its steps.
        let first = self.commit_point() - 6;
        let span = self.steps.len() * 3 / 4 - self.commit_point();
        for round in 0..count {
            let steps = if round % 8 == 7 {
                rng.usize(..self.steps.len())
            } else {
                first + span * round / count
            };
            self.cut(self.stop_at(steps), &mut rng);
            if round % 3 == 1 {
                self.cut(recover_for(rng.usize(..40)), &mut rng);
            }
            must("sxnd tx-recover");
            sxnd::signal(Signal::SIGCONT);
            outcomes[usize::from(self.assert_whole(steps))] += 1;
        }
        assert!(!outcomes.contains(&0), "old and new: {outcomes:?}");
    }
}

fn a_sample_of_kills() {
    let scene = Scene::new(["ext4", "tmpfs"], "");
    let mut rng = Rng::with_seed(1);
    let torn = [scene.commit_point() - 4, scene.commit_point() + 7, scene.commit_point() + 40]
        .map(|steps| scene.kill(steps, &mut rng));
    assert!(!torn[0] && torn[1], "{torn:?}");
}

fn slow_a_kill_at_every_step() {
    let scene = Scene::new(["tmpfs", "ext4"], "");
    let mut rng = Rng::with_seed(2);
    // Until the journal is retired. What follows only removes the stores.
    let last = scene.steps.iter().rposition(|call| *call == SYS_fsync).unwrap() + 3;
    let torn = (0..last).filter(|steps| scene.kill(*steps, &mut rng)).count();
    assert!(torn > 10, "only {torn} of {last} kills tore the trees");
}

fn a_sample_of_power_cuts() {
    Scene::new(["ext4", "ext4"], "").cut_often(8, 3);
}

/// With their cuts during recovery, these two make more than 200.
fn slow_power_cuts_on_ext4() {
    Scene::new(["ext4", "ext4"], "").cut_often(110, 4);
}

fn slow_power_cuts_on_xfs_and_btrfs() {
    Scene::new(["xfs", "btrfs"], "").cut_often(45, 5);
}

fn without_sync_a_power_cut_does_harm() {
    let scene = Scene::new(["ext4", "ext4"], " --no-sync");
    let keeper = scene.stop_at(scene.steps.len() - 1);
    scene
        .disks
        .iter()
        .zip([true, false, false])
        .for_each(|(disk, log_survives)| disk.cut(log_survives));
    keeper.kill();
    scene.disks.iter().for_each(Disk::restart);
    must("sxnd tx-recover");
    sxnd::signal(Signal::SIGCONT);
    assert!(trees() != scene.old && trees() != scene.new);
}

/// The log has the journal's name, and its data was held back.
fn a_journal_that_was_never_synced_holds_nothing_up() {
    let disk = Disk::new("ext4", "/var/lib/sxn/tx");
    let events = Events::from_now();
    sxnctl("tx begin t --no-sync").exits(0);
    tx("exec t", "touch etc/new").exits(0);
    let id = open().remove(0).id;
    let (keeper, mut client) = commit_until(ROOT, has_journal);
    client.kill().and_then(|()| client.wait()).unwrap();
    stop_daemon();
    disk.cut(true);
    keeper.kill();
    disk.restart();
    assert_eq!(metadata(&format!("/var/lib/sxn/tx/{id}/journal")).len(), 0);
    sxnd::signal(Signal::SIGCONT);
    assert!(ending(&events).message.contains("some of its changes may have been made"));
    tx("run", "touch etc/next").exits(0);
}

fn the_daemon_and_the_client_see_a_commit_through() {
    let scene = Scene::new(["tmpfs", "tmpfs"], "");
    let events = Events::from_now();
    let (keeper, client) = commit("");
    keeper.allow(scene.commit_point() + 7);
    keeper.kill();
    sxnd::Run::from(client.wait_with_output().unwrap()).exits(0).says("committed by recovery");
    assert!(ending(&events).rule == "recovery" && trees() == scene.new);
}

fn slow_a_commit_waits_for_a_missing_filesystem() {
    let scene = Scene::new(["ext4", "ext4"], "");
    scene.stop_at(scene.commit_point() + 7).kill();
    scene.disks[1].unmount();
    sxnd::signal(Signal::SIGCONT);
    eventually("status says so", || sxnctl("status").code == 4);
    sxnctl("status").says(&format!("wait for {}", full("two")));
    tx("run", "true").exits(125).says("partly applied");
    scene.disks[1].mount();
    assert!(scene.assert_whole(usize::MAX));
    sxnctl("status").exits(0);
}

fn no_program_starts_between_its_check_and_its_rewrite() {
    must("cp /bin/true tool");
    begin_with("echo >> tool");
    let (keeper, client) = commit_until(ROOT, has_journal);
    assert_eq!(command("./tool").status().unwrap_err().kind(), io::ErrorKind::ExecutableFileBusy);
    keeper.allow(usize::MAX);
    assert!(client.wait_with_output().unwrap().status.success() && sh(ROOT, "./tool"));
}
