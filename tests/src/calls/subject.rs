//! Runs `subject`, and gives it rules.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::LazyLock;

use nix::unistd::Pid;
use sxn_api::event::{CALLS, Event};
use sxn_api::methods::{Mode, Protection, Reload};

use crate::harness::prelude::*;

pub const SUBJECT: &str = "/usr/bin/subject";
/// All that the program does in good faith.
pub const HONEST: &str = "libc:mkdir:made libc:lseek getppid:1 code socket:1 signal sleep:1 vdso \
    spawn:/usr/bin/true dlopen:libz.so.1 churn:1 open:etc/config close wait fork";

/// Attaching takes long in an emulator. This policy needs every program, and so keeps them
/// attached.
const BALLAST: &str = r#"
    scope.programs = ["/nowhere"]
    [calls]
    arguments.openat.path = "/nowhere"
    order.socket = "start"
    machine = [{ states.only.openat = "only" }]
    [[calls.object]]
    path = "/usr/bin/false"
"#;

pub fn ballast() -> &'static str {
    static TEXT: LazyLock<String> = LazyLock::new(|| {
        let size = metadata("/usr/bin/false").len();
        let digest = must("sha256sum /usr/bin/false");
        format!("{BALLAST}size = {size}\nsha256 = '{}'\n", &digest[..64])
    });
    &TEXT
}

pub fn reset() {
    _ = fs::remove_file(sxnd::SIGNERS);
    fs::create_dir_all(sxnd::POLICIES).unwrap();
    for file in fs::read_dir(sxnd::POLICIES).unwrap() {
        fs::remove_file(file.unwrap().path()).unwrap();
    }
    fs::write(format!("{}/ballast.toml", sxnd::POLICIES), ballast()).unwrap();
    if !sxnd::is_running() {
        sxnd::start();
    }
    sxnd::call(Reload { dry_run: false });
    sxnd::set_mode(Mode::Enforce);
}

/// The profile that is learned from [`HONEST`], exactly and without an order.
pub fn profile() -> &'static str {
    static TEXT: LazyLock<String> = LazyLock::new(|| learn("--no-order", HONEST));
    &TEXT
}

pub fn learn(options: &str, steps: &str) -> String {
    must(&format!(
        "sxnctl profile learn -o learned.toml --exact {options} -- subject {steps} < etc/config"
    ));
    fs::read_to_string("learned.toml").unwrap()
}

pub fn hold_to_profile() {
    sxnd::load("subject", profile());
}

/// `rules` is the body of a `[calls]` table.
#[track_caller]
pub fn hold_to(rules: &str) {
    sxnd::load("subject", &format!("scope.programs = ['{SUBJECT}']\n[calls]\n{rules}"));
}

pub fn subject(steps: &str) -> Command {
    let mut command = command(SUBJECT);
    command.args(steps.split_whitespace());
    command
}

/// The results of the steps, on one line.
pub fn results(command: &mut Command) -> String {
    let output = command.stderr(Stdio::inherit()).output().unwrap();
    String::from_utf8(output.stdout).unwrap().lines().collect::<Vec<_>>().join(" ")
}

pub fn run(steps: &str) -> String {
    results(subject(steps).stdin(File::open("etc/config").unwrap()))
}

/// A run that has got as far as its step `wait`.
pub struct Paused(Child, BufReader<ChildStdout>);

impl Paused {
    pub fn before(steps: &str) -> Self {
        Self::of(&mut subject(&format!("getppid:1 wait {steps}")))
    }

    /// The command's first step is followed by `wait`.
    pub fn of(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(child.stdout.take().unwrap());
        let mut line = String::new();
        output.read_line(&mut line).unwrap();
        assert_eq!(line, "ok\n");
        Self(child, output)
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.0.id() as i32)
    }

    /// The results of the steps after the pause.
    pub fn resume(mut self) -> String {
        let mut output = String::new();
        self.0.stdin.take().unwrap().write_all(b".").unwrap();
        self.1.read_to_string(&mut output).unwrap();
        self.0.wait().unwrap();
        output.lines().skip(1).collect::<Vec<_>>().join(" ")
    }
}

pub fn protection() -> Protection {
    sxnd::status().protections.into_iter().find(|one| one.name == CALLS).unwrap()
}

/// From the kernel's symbols, so that it does not rest on what sxn says.
pub fn has_override() -> bool {
    static HAS: LazyLock<bool> =
        LazyLock::new(|| sh(ROOT, "grep -qw bpf_override_return /proc/kallsyms"));
    *HAS
}

/// What `work` gives, and the events of the call rules that it causes.
pub fn watch<T>(work: impl FnOnce() -> T) -> (T, Vec<Event>) {
    let events = Events::from_now();
    let result = work();
    (result, events.all().into_iter().filter(|event| event.kind == CALLS).collect())
}

#[track_caller]
pub fn quietly<T>(work: impl FnOnce() -> T) -> T {
    let (result, events) = watch(work);
    assert!(events.is_empty(), "a false alarm: {events:#?}");
    result
}

/// The steps must give `expected`, and exactly one refusal, which is under `rule`.
#[track_caller]
pub fn refused(steps: &str, expected: &str, rule: &str) -> Event {
    let (results, events) = watch(|| run(steps));
    let found: Vec<_> = events.iter().map(|one| (&*one.rule, one.count, one.prevented)).collect();
    assert_eq!((&*results, &found[..]), (expected, &[(rule, 1, true)][..]), "{steps}: {events:#?}");
    events[0].clone()
}
