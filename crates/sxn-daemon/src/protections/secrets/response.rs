//! What follows an event about a secret: its connection is shut down, and its policy's command is
//! run.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::net::{Shutdown, shutdown};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use sxn_api::event::Event;
use sxn_api::text::printable;

use crate::stall::lock;

/// Notifications that wait for their turn, and how long each may take.
const WAITING: usize = 64;
const NOTIFY_TIMEOUT: Duration = Duration::from_secs(30);

/// A program and its arguments, and what it is to be told.
type Notification = (Vec<String>, Event);

/// Runs one command at a time, on a thread of its own.
#[derive(Default)]
pub struct Notifier {
    queue: Option<SyncSender<Notification>>,
    /// What went wrong with the latest.
    failure: Arc<Mutex<Option<String>>>,
}

/// Shuts down the process's socket with this inode number. It may have closed that already.
pub fn shut_down(pid: u32, inode: u64) -> Result<()> {
    let process = pidfd_open(Pid::from_raw(pid as i32).context("no pid")?, PidfdFlags::empty())?;
    let wanted = format!("socket:[{inode}]");
    let mut all = fs::read_dir(format!("/proc/{pid}/fd"))?.flatten();
    let is_it =
        |entry: &fs::DirEntry| fs::read_link(entry.path()).is_ok_and(|link| link == *wanted);
    let name = all.find(is_it).context("it is closed")?.file_name();
    let socket = pidfd_getfd(process, name.to_string_lossy().parse()?, PidfdGetfdFlags::empty())?;
    // The number may have come to mean a file, whose filesystem must not be asked anything.
    let link = fs::read_link(sxn_proc::link_to(&socket))?;
    ensure!(link == *wanted, "it is closed");
    Ok(shutdown(socket, Shutdown::Both)?)
}

fn run(words: &[String], event: &Event) -> Result<()> {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).current_dir("/");
    command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
    let program = event.process.as_ref().map(|process| &process.exe);
    let facts = [
        ("SXN_ID", Some(&event.id)),
        ("SXN_MESSAGE", Some(&event.message)),
        ("SXN_SECRET", event.path.as_ref()),
        ("SXN_PROGRAM", program),
        ("SXN_DESTINATION", event.target.as_ref()),
    ];
    command.envs(facts.into_iter().filter_map(|(name, value)| Some((name, value?))));
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn()?;
    if let Some(mut input) = child.stdin.take() {
        // An event fits in a pipe, and the command need not read it.
        _ = writeln!(input, "{}", serde_json::json!(event));
    }
    let start = Instant::now();
    while start.elapsed() < NOTIFY_TIMEOUT {
        if let Some(status) = child.try_wait()? {
            ensure!(status.success(), "it ended with {status}");
            return Ok(());
        }
        thread::sleep(Duration::from_millis(50));
    }
    child.kill()?;
    child.wait()?;
    bail!("it took more than {} seconds", NOTIFY_TIMEOUT.as_secs())
}

impl Notifier {
    pub fn warning(&self) -> Option<String> {
        lock(&self.failure).clone()
    }

    fn start(&self) -> Result<SyncSender<Notification>> {
        let (queue, waiting) = sync_channel::<Notification>(WAITING);
        let failure = self.failure.clone();
        thread::Builder::new().spawn(move || {
            for (words, event) in waiting {
                let complain =
                    |error| format!("{} did not notify of event {}: {error:#}", words[0], event.id);
                let outcome = run(&words, &event);
                *lock(&failure) = outcome.err().map(complain).map(printable);
            }
        })?;
        Ok(queue)
    }

    fn try_notify(&mut self, notification: Notification) -> Result<()> {
        let queue = match &self.queue {
            Some(queue) => queue,
            None => self.queue.insert(self.start().context("cannot notify of events")?),
        };
        queue.try_send(notification).ok().context("events come faster than they can be notified of")
    }

    pub fn notify(&mut self, words: Vec<String>, event: Event) {
        if let Err(error) = self.try_notify((words, event)) {
            *lock(&self.failure) = Some(format!("{error:#}"));
        }
    }
}
