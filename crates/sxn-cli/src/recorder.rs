//! Runs a recording: sxnd attaches the programs, and this process reads what they write.

use std::ffi::OsString;
use std::process::{Child, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;
use sxn_api::client::{self, Client};
use sxn_api::methods::Record;
use sxn_common::calls::trace;
use sxn_host::traces::Traces;
use sxn_profile::recording::tracker::Tracker;
use sxn_profile::recording::{Line, VERSION};

use crate::child;
use crate::context::Context;

const PAUSE: Duration = Duration::from_millis(10);
/// Traces read between two looks at the command and at signals.
const BATCH: usize = 4096;

#[derive(Default)]
pub struct Request {
    pub command: Vec<OsString>,
    pub pid: Option<u32>,
    pub unit: Option<String>,
    pub seconds: Option<u64>,
    pub buffer_mib: u32,
    /// Whether to end with the objects and their digests.
    pub objects: bool,
    /// Sends the command's standard output to standard error.
    pub needs_stdout: bool,
}

pub struct Outcome {
    /// The command's, as a shell gives it.
    pub code: u8,
    pub calls: u64,
    pub lost: u64,
    /// False if sxnd went away first.
    pub complete: bool,
}

/// Gives each line to `take`, and `None` whenever there is a lull. `started` is called once calls
/// are being recorded.
///
/// It ends when every recorded process has, or on SIGINT, SIGTERM or SIGHUP. The first of those
/// goes to a command that is still running, unless the terminal has sent it there already.
pub fn run(
    request: &Request,
    context: &Context,
    started: impl FnOnce(),
    mut take: impl FnMut(Option<Line>) -> Result<()>,
) -> Result<Outcome> {
    let buffer_bytes = request.buffer_mib.next_power_of_two() << 20;
    let record = Record { pid: request.pid, unit: request.unit.clone(), buffer_bytes };
    let mut replies = Client::connect(&context.run_dir, None)?.stream(&record)?;
    let maps = replies.next().ok_or(client::Error::Stopped)??;
    ensure!(maps.version == trace::VERSION, "sxnd is of another version than sxnctl; restart it");
    let mut traces = Traces::open(maps.ring, maps.counters)?;
    let mut tracker = Tracker::default();
    take(Some(Line::Recording { version: VERSION, unit: request.unit.clone() }))?;

    let output = if request.needs_stdout { std::io::stderr().into() } else { Stdio::inherit() };
    let mut child = (!request.command.is_empty())
        .then(|| child::spawn(&request.command, output))
        .transpose()?;
    let endings: SigSet = [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP].into_iter().collect();
    endings.thread_block()?;
    let signals = SignalFd::with_flags(&endings, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
    let daemon = thread::spawn(move || replies.next().is_some());
    let deadline = request
        .seconds
        .and_then(|seconds| Instant::now().checked_add(Duration::from_secs(seconds)));
    let mut code = 0;
    let mut signalled = false;
    started();
    let mut drain = |traces: &mut Traces, limit| {
        let more = traces.drain(limit, |trace, texts| {
            tracker.take(trace, texts).map_or(Ok(()), |line| take(Some(line)))
        })?;
        if more { Ok(true) } else { take(None).map(|()| false) }
    };
    loop {
        if let Some(status) = child.as_mut().map(Child::try_wait).transpose()?.flatten() {
            code = child::code(status);
            child = None;
        }
        let mut ends =
            deadline.is_some_and(|deadline| Instant::now() >= deadline) || daemon.is_finished();
        ends |= child.is_none() && request.unit.is_none() && !traces.has_live_threads()?;
        if let Some(signal) = signals.read_signal()? {
            let from_terminal = signal.ssi_code == nix::libc::SI_KERNEL;
            let listener = if signalled { None } else { child.as_ref() };
            signalled = true;
            match listener {
                Some(_) if from_terminal => {}
                Some(child) => kill(
                    Pid::from_raw(child.id() as i32),
                    Signal::try_from(signal.ssi_signo as i32)?,
                )?,
                None => ends = true,
            }
        }
        if ends {
            break;
        }
        if !drain(&mut traces, BATCH)? {
            thread::sleep(PAUSE);
        }
    }
    if let Some(child) = child {
        crate::output::warn(&format!(
            "the recording has ended, and the command goes on as process {}",
            child.id()
        ));
    }
    // What is lost from here on comes after the end.
    let lost = traces.lost()?;
    let complete = !daemon.is_finished();
    drain(&mut traces, buffer_bytes as usize / size_of::<trace::Trace>())?;
    if request.objects {
        tracker.objects().try_for_each(|line| take(Some(line)))?;
    }
    let calls = tracker.calls;
    take(Some(Line::End { calls, lost, complete })).context("this recording cannot be used")?;
    Ok(Outcome { code, calls, lost, complete })
}
