//! Tells a user of a refusal, in one line on their terminal.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use sxn_api::event::{Event, Process};
use sxn_api::text::shown;
use sxn_common::secrets::{Operation, Rule};

use crate::stall;

/// Lines that wait for their turn. Any more are dropped; the history has their events.
const WAITING: usize = 64;
/// A terminal whose output has been stopped holds up the others for so long, once.
const WRITE_TIMEOUT: Duration = Duration::from_secs(1);

struct Line {
    terminal: File,
    name: String,
    text: String,
}

#[derive(Default)]
pub struct Terminals {
    queue: Option<SyncSender<Line>>,
}

fn way_out(event: &Event) -> String {
    let id = &event.id;
    let policy = event.policy.as_deref().unwrap_or_default();
    let is_open = event.operation.as_deref() == Some(Operation::Open.word());
    let is_read = event.operation.as_deref() == Some(Operation::Read.word());
    let trust_it = format!("To work on the real file, trust it in policy {policy}");
    match Rule::from_word(&event.rule) {
        _ if is_open && event.trust.is_some() => {
            format!("Root can trust it in policy {policy}; see `sxnctl explain {id}`")
        }
        _ if is_open => format!("Root can let it for a while with `sxnctl allow {id} --for 10m`"),
        Some(Rule::History) => "A run that reads no secret saves its history as usual".into(),
        Some(Rule::Shadow) => trust_it,
        Some(Rule::Leak) if is_read => trust_it,
        _ => format!(
            "`sxnctl secret clear PATH|PID` lifts a label or a taint; see `sxnctl explain {id}`"
        ),
    }
}

/// The daemon may not open a user's terminal, so it takes a descriptor that `pid` has.
fn terminal_of(pid: u32, process: &Process) -> Option<(File, String)> {
    let holder = pidfd_open(Pid::from_raw(pid as i32)?, PidfdFlags::empty()).ok()?;
    let is_terminal = |name: &str| name.starts_with("/dev/pts/") || name.starts_with("/dev/tty");
    [2, 1, 0].into_iter().find_map(|number| {
        let name = shown(fs::read_link(format!("/proc/{pid}/fd/{number}")).ok()?);
        if !is_terminal(&name) {
            return None;
        }
        let terminal = File::from(pidfd_getfd(&holder, number, PidfdGetfdFlags::empty()).ok()?);
        if shown(fs::read_link(sxn_proc::link_to(&terminal)).ok()?) != name {
            return None;
        }
        // The pid may have gone to another user's process.
        let owner = terminal.metadata().ok()?.uid();
        let is_theirs = [0, process.uid].contains(&owner) || process.loginuid == Some(owner);
        is_theirs.then_some((terminal, name))
    })
}

fn start() -> Option<SyncSender<Line>> {
    let (queue, waiting) = sync_channel(WAITING);
    let write_all = move || {
        for Line { mut terminal, name, text } in waiting {
            // A terminal that has hung up has nobody to tell.
            _ = stall::limit(&name, WRITE_TIMEOUT, move || terminal.write_all(text.as_bytes()));
        }
    };
    thread::Builder::new().spawn(write_all).ok()?;
    Some(queue)
}

impl Terminals {
    /// `session` is the leader of the process's, which outlives a short command.
    pub fn tell(&mut self, event: &Event, session: u32) {
        let Some(process) = &event.process else { return };
        let mut holders = [process.pid, process.ppid, session].into_iter().filter(|pid| *pid > 1);
        let Some((terminal, name)) = holders.find_map(|pid| terminal_of(pid, process)) else {
            return;
        };
        if self.queue.is_none() {
            self.queue = start();
        }
        let text = format!("sxn: {}: {}. {}.\r\n", event.action, event.message, way_out(event));
        if let Some(queue) = &self.queue {
            _ = queue.try_send(Line { terminal, name, text });
        }
    }
}
