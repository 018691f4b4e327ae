//! The daemon under test. One serves all tests, since attaching takes seconds in an emulator.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Child, Command};
use std::sync::Mutex;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use sxn_api::client::Client;
use sxn_api::event::{Event, RACES};
use sxn_api::methods::*;

use super::eventually;
use super::guest::ROOT;
use super::stage::{command, command_as};

pub const LOG: &str = "/run/sxnd.log";
pub const CONFIG: &str = "/etc/sxn/sxnd.toml";
pub const POLICIES: &str = "/etc/sxn/policy.d";
pub const SIGNERS: &str = "/etc/sxn/allowed_signers";
pub const SOCKET: &str = "/run/sxn/control.sock";

static DAEMON: Mutex<Option<Child>> = Mutex::new(None);

fn connect() -> Result<Client, sxn_api::client::Error> {
    Client::connect(Path::new(sxn_api::RUN_DIR), None)
}

#[track_caller]
pub fn call<M: Method>(method: M) -> M::Reply {
    connect()
        .and_then(|mut client| client.call(&method))
        .unwrap_or_else(|error| panic!("{}: {error}", M::NAME))
}

pub fn status() -> Status {
    call(GetStatus {})
}

pub fn log() -> String {
    fs::read_to_string(LOG).unwrap()
}

/// The BPF links in the whole kernel.
pub fn attached_links() -> usize {
    aya::programs::loaded_links().count()
}

pub fn is_running() -> bool {
    DAEMON.lock().unwrap().as_mut().is_some_and(|child| child.try_wait().unwrap().is_none())
}

/// Starts a daemon without waiting for it.
pub fn launch(command: &mut Command) {
    assert!(!is_running());
    let child = command.current_dir("/").stderr(File::create(LOG).unwrap()).spawn().unwrap();
    *DAEMON.lock().unwrap() = Some(child);
}

pub fn start_with(command: &mut Command) {
    launch(command);
    await_ready();
}

pub fn await_ready() {
    eventually("sxnd is ready", || {
        assert!(is_running(), "sxnd has exited: {}", log());
        connect().and_then(|mut client| client.call(&GetStatus {})).is_ok()
    });
}

pub fn start() {
    start_with(command("sxnd").envs(std::env::var("RUST_LOG").map(|level| ("RUST_LOG", level))));
}

pub fn pid() -> Pid {
    Pid::from_raw(DAEMON.lock().unwrap().as_ref().unwrap().id() as i32)
}

pub fn signal(signal: Signal) {
    kill(pid(), signal).unwrap();
}

pub fn wait_for_exit() {
    eventually("sxnd exits", || !is_running());
}

pub fn stop(how: Signal) {
    if is_running() {
        signal(how);
        wait_for_exit();
    }
}

/// Detaches everything, which ends the daemon too.
#[track_caller]
pub fn unload() {
    sxnctl("unload").exits(0);
    wait_for_exit();
}

pub fn restart() {
    stop(Signal::SIGTERM);
    start();
}

pub fn set_mode(mode: Mode) {
    call(SetMode { mode, seconds: None });
}

/// Leaves a daemon running with nothing configured, whatever the last test did.
pub fn reset() {
    let mut changed = fs::remove_file(CONFIG).is_ok() | fs::remove_file(SIGNERS).is_ok();
    for file in fs::read_dir(POLICIES).into_iter().flatten() {
        fs::remove_file(file.unwrap().path()).unwrap();
        changed = true;
    }
    if is_running() {
        signal(Signal::SIGCONT)
    } else {
        start()
    }
    for open in call(ListTransactions {}).transactions.iter().filter(|open| open.name.is_some()) {
        sxnctl(&format!("tx abort {}", open.id));
    }
    let commits = "/var/lib/sxn/commits";
    if fs::remove_dir_all(commits).is_ok() {
        super::stage::must(
            "rm -rf /.sxn-tx/undo-* /run/.sxn-tx/undo-* /run/stages/*/.sxn-tx/undo-*",
        );
    }
    let status = status();
    if changed || !status.problems.is_empty() {
        call(Reload { dry_run: false });
    }
    if !status.overrides.is_empty() {
        set_mode(Mode::Enforce);
        for PolicyInfo { name, source, .. } in call(ListPolicies {}).policies {
            let mode = if name == "containers" { Mode::Audit } else { Mode::Enforce };
            match source {
                Source::Timed => call(RemovePolicy { name }),
                _ => call(SetPolicyMode { name, mode, seconds: None }),
            };
        }
    }
}

#[track_caller]
pub fn load(name: &str, text: &str) {
    call(LoadPolicies {
        policies: vec![PolicyText { name: name.into(), text: text.into(), signature: None }],
        seconds: None,
    });
}

pub fn configure(text: &str) {
    fs::write(CONFIG, text).unwrap();
    call(Reload { dry_run: false });
}

/// The events from one moment on.
pub struct Events {
    after: u64,
}

pub fn number(event: &Event) -> u64 {
    event.id.split_once('-').unwrap().1.parse().unwrap()
}

fn last(count: u64) -> Vec<Event> {
    let request = GetEvents { filter: Default::default(), last: Some(count), follow: false };
    connect().unwrap().stream(&request).unwrap().flat_map(|page| page.unwrap().events).collect()
}

impl Events {
    pub fn from_now() -> Self {
        Self { after: last(1).first().map_or(0, number) }
    }

    pub fn all(&self) -> Vec<Event> {
        let mut events = last(Self::from_now().after - self.after + 4);
        events.retain(|event| number(event) > self.after);
        events
    }

    pub fn races(&self) -> Vec<Event> {
        self.all().into_iter().filter(|event| event.kind == RACES).collect()
    }

    pub fn of_rule(&self, rule: &str) -> Vec<Event> {
        self.all().into_iter().filter(|event| event.rule == rule).collect()
    }

    /// How many hits the events account for, lost ones included.
    pub fn hits(&self) -> u64 {
        let events =
            self.all().into_iter().filter(|event| event.kind == RACES || event.rule == "loss");
        events.map(|event| event.count).sum()
    }

    /// The race event, when there has been exactly one hit.
    #[track_caller]
    pub fn only(&self) -> Event {
        let events = self.races();
        assert_eq!(events.iter().map(|event| event.count).sum::<u64>(), 1, "{events:#?}");
        events[0].clone()
    }
}

/// What one run of `sxnctl` did.
#[derive(Debug)]
pub struct Run {
    pub code: i32,
    pub out: String,
    pub errors: String,
}

impl From<std::process::Output> for Run {
    fn from(output: std::process::Output) -> Self {
        let [out, errors] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { code: output.status.code().unwrap(), out, errors }
    }
}

pub fn sxnctl_as(user: u32, arguments: &str) -> Run {
    command_as(user, "sxnctl").args(arguments.split(' ')).output().unwrap().into()
}

pub fn sxnctl(arguments: &str) -> Run {
    sxnctl_as(ROOT, arguments)
}

impl Run {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, code, "{self:#?}");
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.out.contains(text) || self.errors.contains(text), "no {text:?} in {self:#?}");
        self
    }

    /// The lines of the output.
    pub fn json(self) -> Vec<Value> {
        self.out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}
