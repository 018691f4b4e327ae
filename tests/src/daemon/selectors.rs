//! Scopes and exceptions, as the kernel applies them.

use crate::harness::prelude::*;

pub fn trials() -> Vec<Trial> {
    trials![
        scopes_pick_processes,
        exceptions_pick_findings,
        strictest_policy_wins,
        exception_stays_in_its_files_scope,
        exception_in_an_audit_file_lifts_no_refusal,
        program_matches_after_its_package_replaces_it,
        host_names_do_not_match_in_a_container,
        trusted_users,
        event_names_the_unit_and_the_container,
    ]
}

const SERVICE_CGROUP: &str = "/system.slice/web@1.service/workers";

/// Whether root's `tee` gets through `home/bait` from a cgroup, started by `wrapper`.
fn passes_in(cgroup: &str, wrapper: &str) -> bool {
    plant_once(MALLORY, "etc/config", "home/bait");
    let cgroup = format!("/sys/fs/cgroup{cgroup}");
    fs::create_dir_all(&cgroup).unwrap();
    sh(ROOT, &format!("echo $$ > {cgroup}/cgroup.procs; exec {wrapper} tee -a home/bait"))
}

fn passes() -> bool {
    passes_in(SERVICE_CGROUP, "")
}

const SELECTORS: [(&str, bool); 18] = [
    ("programs = ['/usr/bin/cat', '/usr/bin/tee']", true),
    ("programs = ['/bin/tee']", true),
    ("programs = ['/usr/bin/']", true),
    ("programs = ['/usr/bin/te']", false),
    ("users = ['root']", true),
    ("users = ['peer', 'nobody-yet']", false),
    ("units = ['web@1.service']", true),
    ("units = ['db*', 'w?b*.service']", true),
    ("units = ['web.service', '*.scope']", false),
    ("cgroups = ['/system.slice']", true),
    ("cgroups = ['/system', '/user.slice']", false),
    ("containers = 'any'", true),
    ("containers = 'only'", false),
    ("users = [0]\nunits = ['web*']\nprograms = ['/usr/bin/tee']", true),
    ("users = [0]\nunits = ['web*']\nprograms = ['/usr/bin/cat']", false),
    ("users = [0]\nexclude = { programs = ['/usr/bin/tee'] }", false),
    ("users = [0]\nexclude = { programs = ['/usr/bin/cat'] }", true),
    ("users = [0]\nexclude = { programs = ['/usr/bin/tee'], units = ['db*'] }", true),
];

fn scopes_pick_processes() {
    for (selector, matches) in SELECTORS {
        sxnd::load("default", &format!("[scope]\n{selector}\n[races]"));
        assert_eq!(passes(), !matches, "{selector}");
    }
}

fn exceptions_pick_findings() {
    let [home, etc, hom] = ["home", "etc", "hom"].map(full);
    let findings = [
        ("rules = ['symlink']".to_owned(), true),
        ("rules = ['swap', 'tempfile']".to_owned(), false),
        ("culprits = ['mallory']".to_owned(), true),
        ("culprits = ['service']".to_owned(), false),
        (format!("under = ['{home}/']"), true),
        (format!("under = ['{etc}']"), true),
        (format!("under = ['{hom}']"), false),
        (format!("targets = ['{etc}/config']"), true),
        (format!("targets = ['{home}']"), false),
        ("users = [0]\nexpires = 2999-01-01".to_owned(), true),
        ("users = [0]\nexpires = 2020-01-01".to_owned(), false),
    ];
    let selectors =
        SELECTORS.into_iter().step_by(3).map(|(selector, matches)| (selector.to_owned(), matches));
    for (exception, matches) in findings.into_iter().chain(selectors) {
        sxnd::load("extra", &format!("[[except]]\n{exception}"));
        assert_eq!(passes(), matches, "{exception}");
    }
}

fn strictest_policy_wins() {
    sxnd::load("lenient", "[races]\nsymlink = 'allow'");
    sxnd::load("trial", "mode = 'audit'\n[races]\nsymlink = 'kill'");
    let events = Events::from_now();
    assert!(!passes());
    assert_eq!(
        (events.only().action, events.only().policy.unwrap()),
        ("denied".into(), "default".into())
    );
    sxnctl("policy mode trial enforce").exits(0);
    let events = Events::from_now();
    assert!(!passes());
    assert_eq!(
        (events.only().action, events.only().policy.unwrap()),
        ("killed".into(), "trial".into())
    );
}

fn exception_stays_in_its_files_scope() {
    sxnd::load("web", "[scope]\nunits = ['web*']\n[[except]]\nrules = ['symlink']");
    assert!(passes());
    assert!(!passes_in("/system.slice/db.service", ""));
    assert!(!passes_in("/user.slice/user@0.service/web.service", ""));
}

fn exception_in_an_audit_file_lifts_no_refusal() {
    sxnd::load("trial", "mode = 'audit'\n[[except]]\nrules = ['symlink']");
    assert!(!passes());
}

fn program_matches_after_its_package_replaces_it() {
    must("mkdir bin; cp /usr/bin/tee bin");
    sxnd::load("extra", &format!("[[except]]\nprograms = ['{}']", full("bin/tee")));
    must("cp /usr/bin/tee bin/new; mv bin/new bin/tee");
    assert!(passes_in("", "env PATH=bin") && !passes());
}

fn host_names_do_not_match_in_a_container() {
    let in_container = || passes_in("", "unshare --pid --fork");
    sxnctl("policy mode containers enforce").exits(0);
    sxnd::load("extra", "[[except]]\nprograms = ['/usr/bin/tee']");
    assert!(passes() && !in_container());
    sxnd::load("extra", "[[except]]\nprograms = ['/usr/bin/tee']\ncontainers = 'only'");
    assert!(!passes() && in_container());
}

fn trusted_users() {
    sxnd::load("default", "[races]\ntrusted_users = ['mallory']\ntrusted_groups = []");
    assert!(passes());
    link_as(ADMIN, full("etc/config"), "drop/out");
    assert!(!sh(ROOT, "tee drop/out"));
}

fn event_names_the_unit_and_the_container() {
    let id = "ab".repeat(32);
    let events = Events::from_now();
    assert!(!passes());
    assert!(passes_in(&format!("/system.slice/docker-{id}.scope"), "unshare --pid --fork"));
    let processes: Vec<_> =
        events.races().into_iter().map(|event| event.process.unwrap()).collect();
    assert_eq!(
        (processes[0].unit.as_deref(), &processes[0].container),
        (Some("web@1.service"), &None)
    );
    let container = processes[1].container.clone().unwrap();
    assert_eq!((container.id, container.runtime), (id, "docker".into()));
}
