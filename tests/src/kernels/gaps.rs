//! A kernel that lacks something costs what needs it, and no more.

use nix::sys::signal::Signal;

use crate::calls::subject::*;
use crate::calls::with_subject;
use crate::harness::btf;
use crate::harness::prelude::*;
use crate::harness::sxnd::Run;

pub fn trials() -> Vec<Trial> {
    trials![
        doctor_checks_another_kernel,
        doctor_is_short_and_knows_the_tested_range,
        slow_a_missing_hook_costs_one_operation,
        slow_the_others_run_without_the_race_rules,
        slow_a_rejected_program_costs_one_protection,
    ]
}

/// For the suite that runs with no hints.
pub fn without_hints() -> Vec<Trial> {
    trials![no_hint_is_attached]
}

fn no_hint_is_attached() {
    sxnctl("status").exits(0).says("no path_lookupat, so the race rules rely on their backstop");
    // The backstop does not stand in for this one.
    assert_eq!(must(r"find /sys/fs/bpf/sxn -name 'fe*' -printf '%f\n'"), "fexit_vfs_readlink\n");
}

/// No recording can be made there, so these learn no profile.
pub fn calls_without_hints() -> Vec<Trial> {
    trials![with_subject: written_code_is_noticed, a_handler_has_its_own_order]
}

fn written_code_is_noticed() {
    assert!(run("patched:mkdir:first") == "ok" && exists("first"));
    must(
        "sxnctl profile analyze /usr/bin/subject -o subject.toml; sxnctl policy load subject.toml",
    );
    let (_, events) = watch(|| run("libc:mkdir:own patched:mkdir:harm"));
    assert!(exists("own") && !exists("harm") && events[0].rule == "site", "{events:#?}");
}

fn a_handler_has_its_own_order() {
    hold_to("order = { mkdir = 'start', socket = 'signal' }");
    assert_eq!(quietly(|| run("signal libc:mkdir:own signal")), "ok ok ok");
    refused("socket:1", "EPERM", "order");
}

/// For a guest whose IMA gives no SHA-256 digests.
pub fn without_ima() -> Vec<Trial> {
    trials![with_subject: sites_are_checked_also_after_a_reinstall]
}

fn sites_are_checked_also_after_a_reinstall() {
    let vouchers = || {
        let pin = must("echo /sys/fs/bpf/sxn/maps/VOUCHED_*");
        let map = aya::maps::Map::LruHashMap(aya::maps::MapData::from_pin(pin.trim()).unwrap());
        aya::maps::HashMap::<_, u64, u64>::try_from(map).unwrap().keys().count()
    };
    hold_to_profile();
    refused("libc:mkdir:own stray:mkdir:harm", "ok EPERM", "site");
    let before = vouchers();
    must(&format!("cp -p {SUBJECT} {SUBJECT}.new; mv {SUBJECT}.new {SUBJECT}"));
    eventually("the daemon vouches for the new file", || vouchers() > before);
    refused("libc:mkdir:again stray:mkdir:harm", "ok EPERM", "site");
    assert!(before != 0 && !exists("harm"));
}

fn doctor_checks_another_kernel() {
    let doctor = |missing: &[&str]| {
        fs::write("other.btf", btf::without(missing)).unwrap();
        sxnctl("doctor --btf other.btf")
    };
    doctor(&[]).exits(0);
    doctor(&["path_openat"]).exits(0).says("warning hook path_openat");
    doctor(&["bpf_lsm_sb_umount"]).exits(4).says("the race rules do not cover umount");
    doctor(&["vdso_image"]).exits(0).says("the call rules cannot run");
    sxnctl("doctor --btf etc/config").exits(1).says("etc/config: this is not BTF");
}

fn doctor_is_short_and_knows_the_tested_range() {
    let report = sxnctl("doctor").exits(0).says("checks passed").out;
    assert_eq!(report.lines().filter(|line| line.starts_with("ok")).count(), 1, "{report}");
    assert!(!report.contains("newer than"), "{report}");
    let on_a_later_one = "echo 9.0.1-amd64 > release
        unshare --mount sh -ec 'mount --bind release /proc/sys/kernel/osrelease; sxnctl doctor'";
    Run::from(shell(ROOT, on_a_later_one)).exits(0).says("Linux 9.0.1-amd64 is newer than");
}

/// Runs `test` with a daemon that has started from nothing, and has taken `bytes` for the kernel's
/// BTF.
fn on_kernel(bytes: &[u8], test: fn()) {
    sxnd::unload();
    btf::replace(bytes);
    let outcome = std::panic::catch_unwind(|| {
        sxnd::start();
        test();
    });
    sxnd::stop(Signal::SIGTERM);
    btf::restore();
    outcome.unwrap();
}

fn slow_a_missing_hook_costs_one_operation() {
    on_kernel(&btf::without(&["bpf_lsm_path_notify", "vdso_image"]), || {
        let status = sxnctl("status").exits(4).says("the race rules do not cover inotify");
        status.says("so the call rules cannot run");
        assert!(!simple_attack());
        sxnctl("tx run -- touch etc/new").exits(0);
    });
}

fn slow_the_others_run_without_the_race_rules() {
    on_kernel(&btf::without(&["dir_mode"]), || {
        sxnctl("status")
            .exits(4)
            .says("the race rules are not enforced: this kernel has no nameidata.dir_mode");
        hold_to("deny = ['mkdir']");
        refused("libc:mkdir:harm", "EPERM", "number");
        sxnctl("policy remove subject").exits(0);
    });
}

fn slow_a_rejected_program_costs_one_protection() {
    // The programs then load a pointer from where the kernel has a number.
    on_kernel(&btf::with_names_traded("real_cred", "exit_code"), || {
        let problems = sxnd::status().problems;
        let start = "the race rules are not enforced: the kernel rejects the program for";
        let line = problems.iter().find(|line| line.starts_with(start)).expect("status says why");
        let (_, log) = line.split_once("the verifier's log is ").unwrap();
        assert!(
            !line.contains('\n') && fs::read_to_string(log).unwrap().contains("processed"),
            "{line}"
        );
        sxnctl("status").exits(4);
        for change in ["mode audit", "mode enforce", "policy reload"] {
            sxnctl(change).exits(0);
        }
    });
}
