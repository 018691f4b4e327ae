//! Lists, arguments, paths, order and state machines.

use super::subject::*;
use crate::harness::prelude::*;

pub fn trials() -> Vec<Trial> {
    trials![super::with_subject:
        a_deny_list_needs_no_profile,
        values_and_masks,
        patterns_hold_for_the_object_not_the_spelling,
        a_flipped_path_never_escapes_its_pattern,
        a_learned_order,
        a_blocked_signal_passes_for_a_handler_only_on_a_real_time_kernel,
        close_before_the_next_open,
        the_strictest_of_several_policies_wins,
        a_template_loads_once_its_holes_are_filled,
    ]
}

fn a_deny_list_needs_no_profile() {
    assert_eq!(run("libc:mkdir:first uring"), "ok ok");
    hold_to("deny = ['mkdir', 'mkdirat']");
    for route in ["libc", "anonymous", "int80"] {
        refused(&format!("{route}:mkdir:harm stray:lseek"), "EPERM ok", "number");
    }
    assert_ne!(run("uring"), "ok", "io_uring can make directories");
    assert!(!exists("harm") && quietly(|| sh(ROOT, "mkdir by-another-program")));
}

fn values_and_masks() {
    assert_eq!(run("socket:2 code create:first"), "ok ok ok");
    hold_to(
        "arguments.socket.domain = ['AF_UNIX', 'AF_INET6']
         arguments.mprotect.prot = { without = 'PROT_EXEC' }
         arguments.openat.flags = { mask = 'O_WRONLY|O_RDWR', is = 0 }",
    );
    let event = refused("socket:1 socket:2", "ok EPERM", "argument");
    assert_eq!(event.call.unwrap().arguments[0], "AF_INET");
    refused("code", "EPERM", "argument");
    refused("open:etc/config create:harm", "ok EPERM", "argument");
    assert!(!exists("harm"));
}

fn hold_to_paths() {
    let stage = full("");
    hold_to(&format!(
        "[calls.arguments]
         openat.path = ['/etc/ld.so.cache', '/usr/lib/**', '/proc/*/maps', '{stage}etc/con?ig', '{stage}drop/*']
         mkdir.path = '{stage}drop/**/*.d'
         rename.to = '{stage}drop/*'
         execve.path = '/usr/bin/true'"
    ));
}

fn patterns_hold_for_the_object_not_the_spelling() {
    must("ln -s ../etc/secret drop/link; ln -s etc/config alias");
    assert_eq!(run("open:drop/link create:tmp/first exec:/usr/bin/echo late"), "ok ok late");
    hold_to_paths();
    let honest = "open:alias create:drop/a rename:drop/a:drop/b libc:mkdir:drop/a.d \
                  libc:mkdir:drop/a.d/b.d spawn:/usr/bin/true";
    assert_eq!(quietly(|| run(honest)), "ok ok ok ok ok ok");
    for (step, object) in [
        ("open:drop/link", full("etc/secret")),
        ("open:drop/../etc/secret", full("etc/secret")),
        ("create:drop/a.d/harm", full("drop/a.d/harm")),
        ("libc:mkdir:drop/harm", full("drop/harm")),
        ("rename:drop/b:tmp/harm", full("tmp/harm")),
        ("exec:/usr/bin/echo", "/usr/bin/echo".into()),
    ] {
        assert_eq!(refused(step, "EPERM", "path").path, Some(object));
    }
    assert_eq!(results(subject("open:/dev/stdin").stdin(std::process::Stdio::piped())), "ok");
    sxnd::load("libraries", "[[except]]\nkind = 'calls'\nunder = ['/usr/lib']");
    refused("open:etc/secret", "EPERM", "path");
    assert!(!["drop/a.d/harm", "drop/harm", "tmp/harm"].into_iter().any(exists));
}

fn a_flipped_path_never_escapes_its_pattern() {
    let flip = || run("flip:300:etc/config:etc/secret");
    eventually("the flip works without rules", || flip().contains(SECRET.trim()));
    hold_to_paths();
    eventually("a flipped path is refused", || {
        let (texts, events) = watch(flip);
        assert_eq!(texts, format!("{} ok", CONFIG.trim()));
        events.iter().any(|event| event.prevented && event.path == Some(full("etc/secret")))
    });
}

fn a_learned_order() {
    let steps = |name| format!("socket:1 libc:mkdir:{name} signal rename:{name}:{name}.done");
    assert_eq!(run("libc:mkdir:first socket:1"), "ok ok");
    sxnd::load("subject", &learn("", &steps("a")));
    assert_eq!(quietly(|| run(&steps("b"))), "ok ok ok ok");
    refused("libc:mkdir:harm socket:1 libc:mkdir:c", "EPERM ok ok", "order");
    refused("socket:1 libc:mkdir:d socket:1", "ok ok EPERM", "order");
    let event = refused("libc:mkdir:harm", "EPERM", "order");
    sxnctl(&format!("allow {}", event.id)).exits(0);
    assert_eq!(quietly(|| run("libc:mkdir:e rename:e:f")), "ok ok");
    sxnctl(&format!("policy remove allow-{}", event.id)).exits(0);
    // A handler's calls do not count for the code that it interrupts.
    refused("signal libc:mkdir:harm", "ok EPERM", "order");
    assert!(!exists("harm"));
}

/// The backstop goes by the blocked signals where the kernel may hide that a handler starts.
fn a_blocked_signal_passes_for_a_handler_only_on_a_real_time_kernel() {
    hold_to("order = { mkdir = 'start', socket = 'signal' }");
    let last = if must("uname -v").contains("PREEMPT_RT") { "ok" } else { "EPERM" };
    assert_eq!(run("signal block socket:1"), format!("ok ok {last}"));
}

fn close_before_the_next_open() {
    assert_eq!(run("open:etc/config create:first"), "ok ok");
    hold_to(
        "[[calls.machine]]
         states.closed = { openat = 'open', close = 'closed' }
         states.open = { close = 'closed' }",
    );
    assert_eq!(
        quietly(|| run("open:missing open:etc/config close create:next")),
        "ENOENT ok ok ok"
    );
    refused("open:etc/config create:harm close create:last", "ok EPERM ok ok", "state");
    assert!(!exists("harm"));
}

fn the_strictest_of_several_policies_wins() {
    hold_to_profile();
    let policy = |mode, calls| {
        format!("mode = '{mode}'\nscope.programs = ['{SUBJECT}']\ncalls.deny = [{calls}]")
    };
    sxnd::load("trial", &policy("audit", "'mkdir', 'getppid'"));
    sxnd::load("strict", &policy("enforce", "'mkdir'"));
    assert_eq!(refused("libc:mkdir:harm", "EPERM", "number").policy.unwrap(), "strict");
    assert_eq!(refused("socket:2", "EPERM", "argument").policy.unwrap(), "subject");
    let (results, events) = watch(|| run("getppid:1"));
    assert!(results == "ok" && !events[0].prevented && !exists("harm"));
}

fn a_template_loads_once_its_holes_are_filled() {
    fs::write("meta.toml", "[require]\nmkdir.arguments = ['path']").unwrap();
    sxnctl("profile analyze /usr/bin/mkdir --meta meta.toml -o mkdir.toml")
        .exits(0)
        .says("mkdir.path");
    sxnctl("policy load mkdir.toml").exits(2).says("hole");
    sxnctl("profile learn --template mkdir.toml -o mkdir.toml -- mkdir drop/new").exits(0);
    must("rmdir drop/new; sxnctl policy load mkdir.toml");
    assert!(quietly(|| sh(ROOT, "mkdir drop/new")));
    assert!(!sh(ROOT, "mkdir harm") && !exists("harm"));
}
