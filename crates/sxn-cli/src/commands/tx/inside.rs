//! Runs a command in a view. Root's is this process's own child, and an ordinary user's the
//! keeper's.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, anyhow};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, chroot, geteuid};
use rustix::process::{PidfdFlags, pidfd_open};
use sxn_api::keeper::Launch;
use sxn_api::text::shown;
use sxn_proc::Fields;

use super::TIMED_OUT;
use super::session::Session;
use crate::child::{self, NotRun};

/// How long a command has after it was told to stop.
const GRACE: Duration = Duration::from_secs(5);
const ENDINGS: [Signal; 4] = [Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM, Signal::SIGHUP];

pub struct Ending {
    /// `None` if not even SIGKILL has ended it, as when it waits for a frozen filesystem.
    pub own_code: Option<u8>,
    /// Why the run counts as failed, and the code to exit with.
    pub failure: Option<(String, u8)>,
    /// Whether it was told to stop.
    pub was_stopped: bool,
}

/// A thread of its own joins the view, so that this process stays outside.
fn spawn(command: &[OsString], entrance: &str) -> Result<Child> {
    let directory = env::current_dir().context("the working directory has gone")?;
    let enter = || {
        unshare(CloneFlags::CLONE_FS)?;
        setns(File::open(entrance)?, CloneFlags::CLONE_NEWNS)
            // This makes the thread a member.
            .and_then(|()| chroot("/"))
            .context("cannot enter the transaction")?;
        env::set_current_dir(&directory)
            .with_context(|| format!("the transaction has no {}", shown(&directory)))?;
        Ok(child::spawn(command, Stdio::inherit())?)
    };
    thread::scope(|scope| {
        scope.spawn(enter).join().map_err(|_| anyhow!("cannot enter the transaction"))?
    })
}

/// The signals that this process was not started to ignore, as it is under `nohup`.
fn heeded() -> Result<SigSet> {
    let ignored = Fields::status("self")?.mask("SigIgn", 16)?;
    Ok(ENDINGS.into_iter().filter(|signal| ignored >> (*signal as u32 - 1) & 1 == 0).collect())
}

/// While this lives, no signal that would end this process arrives.
pub struct Shield(SigSet);

impl Shield {
    pub fn raise() -> Result<Self> {
        let signals = heeded()?;
        signals.thread_block()?;
        Ok(Self(signals))
    }

    /// Whether such a signal is being held back.
    pub fn has_been_hit() -> bool {
        let pending = Fields::status("self").and_then(|status| status.mask("ShdPnd", 16));
        let pending = pending.unwrap_or(0);
        ENDINGS.into_iter().any(|signal| pending >> (signal as u32 - 1) & 1 != 0)
    }
}

impl Drop for Shield {
    fn drop(&mut self) {
        if let Ok(pending) = SignalFd::with_flags(&self.0, SfdFlags::SFD_NONBLOCK) {
            while pending.read_signal().is_ok_and(|signal| signal.is_some()) {}
        }
        _ = self.0.thread_unblock();
    }
}

fn launch(command: &[OsString]) -> Result<Launch> {
    Ok(Launch {
        command: command.iter().map(shown).collect(),
        environment: env::vars_os().map(|(name, value)| (shown(name), shown(value))).collect(),
        directory: shown(env::current_dir().context("the working directory has gone")?),
    })
}

/// Without `session`, it runs where this process is.
pub fn run(
    command: &[OsString],
    session: Option<&mut Session>,
    seconds: Option<u64>,
) -> Result<Ending> {
    let mut child = match session {
        None => child::spawn(command, Stdio::inherit())?,
        Some(session) if geteuid().is_root() => spawn(command, &session.enter()?)?,
        Some(session) => {
            let pid = session
                .spawn(launch(command)?)?
                .map_err(|error| NotRun::new(&command[0], &error))?;
            let watched = if session.has_unread() {
                Watched::default()
            } else {
                watch(-(pid as i32), session.as_fd(), seconds)?
            };
            return watched.ending(|| session.wait());
        }
    };
    let process = pidfd_open(rustix::process::Pid::from_child(&child), PidfdFlags::empty())?;
    watch(child.id() as i32, process.as_fd(), seconds)?.ending(|| Ok(child::code(child.wait()?)))
}

/// What has happened while a command ran.
#[derive(Default)]
struct Watched {
    /// Why it has to fail, and the code to exit with.
    failure: Option<(String, u8)>,
    /// The latest of the keyboard's signals, which the command is free to handle.
    keystroke: Option<Signal>,
    is_stuck: bool,
}

fn interrupted(signal: Signal) -> (String, u8) {
    (format!("it was interrupted by {signal}"), 128 + signal as u8)
}

impl Watched {
    fn ending(self, wait: impl FnOnce() -> Result<u8>) -> Result<Ending> {
        let own_code = if self.is_stuck { None } else { Some(wait()?) };
        let own_failure = match (own_code, self.keystroke) {
            (None | Some(0), _) => None,
            (Some(code), Some(signal)) if code == 128 + signal as u8 => Some(interrupted(signal)),
            (Some(code), _) => Some((format!("its command exited with {code}"), code)),
        };
        let was_stopped = self.failure.is_some() || self.keystroke.is_some();
        Ok(Ending { own_code, was_stopped, failure: self.failure.or(own_failure) })
    }
}

/// Passes signals on to `target`, which is negative for a group that is not on this terminal, until
/// `ended` can be read.
fn watch(target: i32, ended: BorrowedFd, seconds: Option<u64>) -> Result<Watched> {
    let shield = Shield::raise()?;
    let signals = SignalFd::with_flags(&shield.0, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
    // It may have ended already.
    let send = |signal: Signal| _ = kill(Pid::from_raw(target), signal);
    let mut watched = Watched::default();
    let mut deadline =
        seconds.and_then(|seconds| Instant::now().checked_add(Duration::from_secs(seconds)));
    let mut at_deadline = Some(Signal::SIGTERM);
    loop {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout =
            left.map_or(PollTimeout::NONE, |left| left.try_into().unwrap_or(PollTimeout::MAX));
        let mut sources = [ended, signals.as_fd()].map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        let has_ended = poll(&mut sources, timeout).is_ok() && sources[0].any() == Some(true);
        if let Some(received) = signals.read_signal()? {
            let signal = Signal::try_from(received.ssi_signo as i32)?;
            // Otherwise the terminal has sent it to the command too.
            if !has_ended && (target < 0 || received.ssi_code != nix::libc::SI_KERNEL) {
                send(signal);
            }
            if matches!(signal, Signal::SIGINT | Signal::SIGQUIT) {
                watched.keystroke = Some(signal);
            } else if watched.failure.is_none() {
                watched.failure = Some(interrupted(signal));
                deadline = Some(Instant::now() + GRACE);
                at_deadline = Some(Signal::SIGKILL);
            }
        } else if !has_ended && deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            watched.failure.get_or_insert(("it timed out".into(), TIMED_OUT));
            let Some(signal) = at_deadline else {
                return Ok(Watched { is_stuck: true, ..watched });
            };
            send(signal);
            deadline = Some(Instant::now() + GRACE);
            at_deadline = (signal == Signal::SIGTERM).then_some(Signal::SIGKILL);
        }
        if has_ended {
            return Ok(watched);
        }
    }
}
