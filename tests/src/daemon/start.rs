//! A daemon that cannot protect says why, and claims nothing.

use nix::sys::signal::Signal;

use crate::harness::guest::TMPFS;
use crate::harness::prelude::*;
use crate::harness::sxnd::Run;
use crate::harness::trial;

pub fn trials() -> Vec<Trial> {
    trials![
        without_root,
        without_btf,
        beside_another_daemon,
        doctor_checks_everything,
        doctor_warns_of_full_preemption_on_6_1_alone,
        invalid_configuration_is_never_guessed_at,
        a_later_store_of_labels_does_not_keep_it_down,
        slow_kernel_messages_are_forwarded_at_debug_level,
    ]
}

/// For a guest that was booted with an `lsm=` list that lacks bpf.
pub fn without_lsm() -> Vec<Trial> {
    vec![
        trial(module_path!(), "without_bpf_in_the_lsm_list", || {
            enter(TMPFS);
            refuses("sxnd")
                .says("bpf is not among")
                .says("add lsm=")
                .says(",bpf to the kernel's command line");
            sxnctl("doctor").exits(4).says("FAILURE lsm");
            // With the list out of sight the programs attach, and only the proof can tell.
            let hidden = "unshare --mount sh -ec 'mount -t tmpfs none /sys/kernel/security
                      echo capability,bpf > /sys/kernel/security/lsm; exec sxnd'";
            must("mount -t bpf bpf /sys/fs/bpf || mountpoint /sys/fs/bpf");
            refuses(hidden).says("attached but do not run");
            sxnctl("status").exits(3).says("nothing is enforced");
            assert!(simple_attack());
        }),
        trial(module_path!(), "doctor_fixes_the_boot_loader", doctor_fixes_the_boot_loader),
    ]
}

/// The boot loaders' programs are stand-ins. That of GRUB reads its settings as the real one does.
fn doctor_fixes_the_boot_loader() {
    const WANTED: &str = ",bpf";
    enter(TMPFS);
    let fix = |answer: &str| {
        Run::from(shell(ROOT, &format!("echo {answer} | PATH=$PWD/etc:$PATH sxnctl doctor --fix")))
    };
    let update_grub = r#"#!/bin/sh
        GRUB_CMDLINE_LINUX=audit=1 GRUB_CMDLINE_LINUX_DEFAULT='quiet lsm=yama splash'
        for file in /etc/default/grub.d/*.cfg; do . $file; done
        echo $GRUB_CMDLINE_LINUX $GRUB_CMDLINE_LINUX_DEFAULT > booted"#;
    must("mount -t tmpfs none /etc/default");
    file("etc/update-grub", update_grub, ROOT, 0o755);
    fix("n").exits(4).says(WANTED).says("Nothing was changed");
    assert!(!exists("/etc/default/grub.d") && !exists("booted"));
    fix("y").exits(0);
    let active = must("sed s/capability,// /sys/kernel/security/lsm");
    assert_eq!(must("cat booted"), format!("audit=1 lsm={active}{WANTED} quiet splash\n"));

    file("etc/grubby", "#!/bin/sh\necho \"$@\" > booted", ROOT, 0o755);
    fix("yes").exits(0);
    assert_eq!(must("cat booted"), format!("--update-kernel=ALL --args=lsm={active}{WANTED}\n"));
}

#[track_caller]
fn refuses(script: &str) -> Run {
    let run = Run::from(shell(ROOT, script)).exits(1);
    assert!(!run.errors.contains("ready in"), "{run:#?}");
    run
}

fn without_root() {
    refuses("setpriv --reuid peer sxnd").says("only root").says("sudo sxnd");
}

fn without_btf() {
    let hiding = |program| {
        format!("unshare --mount sh -ec 'mount -t tmpfs none /sys/kernel/btf; exec {program}'")
    };
    refuses(&hiding("sxnd")).says("cannot read the kernel's BTF").says("CONFIG_DEBUG_INFO_BTF");
    Run::from(shell(ROOT, &hiding("sxnctl doctor"))).exits(4).says("FAILURE btf");
}

fn beside_another_daemon() {
    refuses("sxnd --run-dir $PWD/run --state-dir $PWD/state").says("another sxnd is running");
    assert!(!simple_attack());
    sxnctl("status").exits(0);
}

fn doctor_checks_everything() {
    let report = sxnctl("doctor --json").exits(0).json().remove(0);
    let find = |name: &str| {
        report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).unwrap()
    };
    for name in ["btf", "lsm", "hook file_open", "hook path_lookupat", "preemption", "sxnd"] {
        assert_eq!(find(name)["level"], "ok");
    }
    let has_helper = must("grep -c ' bpf_override_return$' /proc/kallsyms || true") == "1\n";
    assert_eq!(find("override helper")["level"] == "ok", has_helper);
    assert!(
        find("fs.protected_symlinks")["fix"]
            .as_str()
            .unwrap()
            .contains("sysctl -w fs.protected_symlinks=1")
    );
}

fn doctor_warns_of_full_preemption_on_6_1_alone() {
    let booted_so = "echo quiet preempt=full > cmdline
                     unshare --mount sh -ec 'mount --bind cmdline /proc/cmdline; sxnctl doctor'";
    let report = must(booted_so);
    assert_eq!(report.contains("warning preemption"), must("uname -r").starts_with("6.1."));
}

fn invalid_configuration_is_never_guessed_at() {
    sxnd::configure("mode = 'audit'");
    fs::write(sxnd::CONFIG, "mod = 'enforce'").unwrap();
    sxnctl("policy reload").exits(2).says("sxnd.toml:1:1").says("did you mean `mode`?");
    sxnd::restart();
    sxnctl("status").exits(4).says("last good version");
    assert!(simple_attack());
    sxnd::stop(Signal::SIGTERM);
    Run::from(shell(ROOT, "sxnd --state-dir $PWD/state")).exits(2).says("sxnd.toml:1:1");
}

fn a_later_store_of_labels_does_not_keep_it_down() {
    let store = "/var/lib/sxn/secrets.db";
    let ask = |query| {
        must(&format!(
            "python3 -ISc 'import sqlite3; print(*sqlite3.connect(\"{store}\").execute(\"{query}\"))'"
        ))
    };
    ask("pragma user_version = 99");
    sxnd::restart();
    let status = sxnctl("status");
    let left = ask("pragma user_version");
    fs::remove_file(store).unwrap();
    sxnd::stop(Signal::SIGTERM);
    status.says("a test attack was just refused").says("no secret is kept");
    assert_eq!(left, "(99,)\n");
}

fn slow_kernel_messages_are_forwarded_at_debug_level() {
    let message = format!("against uid {MALLORY}");
    assert!(!simple_attack());
    eventually("the event is logged", || sxnd::log().contains("home/bait"));
    assert!(!sxnd::log().contains(&message));
    sxnd::stop(Signal::SIGTERM);
    sxnd::start_with(command("sxnd").env("RUST_LOG", "debug"));
    assert!(!simple_attack());
    eventually("the kernel's message is logged", || sxnd::log().contains(&message));
    sxnd::stop(Signal::SIGTERM);
}
