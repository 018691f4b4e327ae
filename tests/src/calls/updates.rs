//! Profiles that follow updates by themselves.

use super::subject::*;
use crate::harness::prelude::*;
use crate::harness::sxnd::SIGNERS;

pub fn trials() -> Vec<Trial> {
    trials![super::with_subject:
        a_new_build_is_spared_and_then_rebound,
        a_module_of_roots_is_added_and_no_other,
        slow_a_signed_profile_waits_for_its_signature,
        a_learned_profile_has_the_rare_paths,
    ]
}

/// It calls `times`, which `subject` cannot.
const MODULE: &str = "__attribute__((constructor)) static void start(void) {
    long result; __asm__ volatile(\"syscall\" : \"=a\"(result) : \"a\"(100), \"D\"(0) : \"rcx\", \"r11\"); }";

/// Analyses a copy of the program. `rules` go into its `[calls]` table.
fn analyse(rules: &str) {
    must("cp /usr/bin/subject .; sxnctl profile analyze ./subject -o copy.toml");
    let text = fs::read_to_string("copy.toml").unwrap();
    assert!(text.contains("on_stale = \"rebind\""));
    fs::write("copy.toml", text.replace("[calls]\n", &format!("[calls]\n{rules}\n"))).unwrap();
}

fn copy(steps: &str) -> String {
    results(command("./subject").args(steps.split(' ')))
}

fn await_rebind(file: &str) {
    let digest = must(&format!("sha256sum {file}"));
    eventually("it is rebound", || sxnctl("policy show copy").out.contains(&digest[..64]));
    eventually("status is clean", || sxnctl("status").code == 0);
}

fn assert_sites_hold() {
    let steps = "anonymous:mkdir:harm called:mkdir:harm borrowed:mkdir:harm";
    assert_eq!(copy(steps), "EPERM EPERM EPERM");
    assert!(!exists("harm"));
}

fn a_new_build_is_spared_and_then_rebound() {
    analyse("deny = ['unlink']\narguments.socket.domain = 'AF_UNIX'");
    sxnctl("policy load copy.toml").exits(0);
    assert_sites_hold();
    let old = Paused::of(command("./subject").args(["getppid:1", "wait", "libc:mkdir:old"]));

    // The window before the rebind stays open while the daemon is stopped.
    sxnd::signal(nix::sys::signal::Signal::SIGSTOP);
    update_build("subject");
    let steps = "libc:mkdir:new unlink:etc/secret socket:2 anonymous:mkdir:harm called:mkdir:harm";
    assert_eq!(copy(steps), "ok EPERM EPERM EPERM EPERM");
    sxnd::signal(nix::sys::signal::Signal::SIGCONT);

    await_rebind("subject");
    assert_eq!(quietly(|| copy("libc:mkdir:newer")), "ok");
    assert_sites_hold();
    assert_eq!(old.resume(), "ok");
    assert!(exists("etc/secret") && sxnctl("policy show copy").out.contains("['unlink']"));
}

fn a_module_of_roots_is_added_and_no_other() {
    fs::write("module.c", MODULE).unwrap();
    must(&format!(
        "cc -shared -fPIC -o roots.so module.c; install -o {MALLORY} -m 755 roots.so home/own.so
         echo >> home/own.so"
    ));
    let load = |file: &str| copy(&format!("dlopen:{} getppid:1", full(file)));
    analyse("on_violation = 'kill'");
    must("sed -i '/on_violation = \"deny\"/d' copy.toml; sxnctl policy load copy.toml");
    let (results, events) = watch(|| load("home/own.so"));
    assert_eq!((&*results, &*events[0].action), ("", "killed"));
    sxnctl(&format!("explain {}", events[0].id))
        .says(&format!("--library {}", full("home/own.so")));

    must("cp roots.so preloaded.so; echo >> preloaded.so; echo >> preloaded.so");
    must_as(MALLORY, &format!("LD_PRELOAD={} ./subject getppid:1", full("preloaded.so")));
    let (results, events) = watch(|| load("roots.so"));
    assert_eq!(results, "ok ok");
    assert!(events.iter().any(|event| event.rule == "number" && !event.prevented), "{events:#?}");
    await_rebind("roots.so");
    assert_eq!(quietly(|| load("roots.so")), "ok ok");
    let profile = sxnctl("policy show copy").out;
    assert!(!profile.contains("own.so") && !profile.contains("preloaded.so"));

    must("mkdir -m 700 private; mv preloaded.so private");
    assert_eq!(load("private/preloaded.so"), "ok ok");
    eventually("status says so", || sxnctl("status").out.contains("may not read"));
}

fn slow_a_signed_profile_waits_for_its_signature() {
    analyse("");
    must(&format!(
        "ssh-keygen -q -t ed25519 -N '' -f key; sxnctl policy remove ballast
         echo \"admin $(cat key.pub)\" > {SIGNERS}
         sxnctl policy sign copy.toml --key key; sxnctl policy load copy.toml"
    ));
    update_build("subject");
    assert_eq!(copy("libc:mkdir:new anonymous:mkdir:harm"), "ok EPERM");
    eventually("status says so", || sxnctl("status").out.contains("waits for a signature"));
    sxnctl("status").exits(4);
    must("rm copy.toml copy.toml.sig");
    sxnctl("profile rebind --all").exits(1).says("sign");
    must("sxnctl policy sign copy.toml --key key; sxnctl policy load copy.toml; sxnctl status");
    assert_sites_hold();
}

fn a_learned_profile_has_the_rare_paths() {
    let steps = "rename:vault/key:vault/moved";
    sxnd::load("subject", &learn("", "getppid:1"));
    refused(steps, "EPERM", "number");
    must(
        "sxnctl profile learn -o subject.toml -- subject getppid:1; sxnctl policy load subject.toml",
    );
    assert_eq!(quietly(|| run(steps)), "ok");
    assert_eq!(run("exec:/usr/bin/true anonymous:mkdir:harm"), "EPERM EPERM");
}
