//! Runs a command in a view. Root's is this process's own child, and an ordinary user's the
//! keeper's.

use std::ffi::OsString;
use std::fs::File;
use std::os::fd::AsFd;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, anyhow};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, chroot, geteuid};
use sxn_api::keeper::Launch;
use sxn_api::text::shown;

use super::TIMED_OUT;
use super::session::Session;
use crate::child::{self, NotRun};

/// How long a command has after it was told to stop.
const GRACE: Duration = Duration::from_secs(5);
const ENDINGS: [Signal; 4] = [Signal::SIGINT, Signal::SIGQUIT, Signal::SIGTERM, Signal::SIGHUP];

pub struct Ending {
    pub own_code: u8,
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
    let status = std::fs::read_to_string("/proc/self/status")?;
    let ignored = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    Ok(ENDINGS
        .into_iter()
        .filter(|signal| ignored.unwrap_or(0) >> (*signal as u32 - 1) & 1 == 0)
        .collect())
}

/// While this lives, no signal that would end this process arrives.
pub struct Shield(SigSet);

impl Shield {
    pub fn raise() -> Result<Self> {
        let signals = heeded()?;
        signals.thread_block()?;
        Ok(Self(signals))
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
            return thread::scope(|scope| watch(-(pid as i32), || session.wait(), seconds, scope));
        }
    };
    let pid = child.id() as i32;
    thread::scope(|scope| watch(pid, || Ok(child::code(child.wait()?)), seconds, scope))
}

/// Passes signals on to `target`, which is negative for a group that is not on this terminal.
fn watch<'a>(
    target: i32,
    wait: impl FnOnce() -> Result<u8> + Send + 'a,
    seconds: Option<u64>,
    scope: &'a thread::Scope<'a, '_>,
) -> Result<Ending> {
    let shield = Shield::raise()?;
    let pid = Pid::from_raw(target);
    let signals = SignalFd::with_flags(&shield.0, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;
    // The pipe closes when the command has ended.
    let (ended, ending) = std::io::pipe()?;
    let waiter = scope.spawn(move || (wait(), drop(ending)).0);
    let mut deadline =
        seconds.and_then(|seconds| Instant::now().checked_add(Duration::from_secs(seconds)));
    let mut failure = None;
    let mut was_told = false;
    loop {
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let timeout =
            left.map_or(PollTimeout::NONE, |left| left.try_into().unwrap_or(PollTimeout::MAX));
        let mut sources =
            [ended.as_fd(), signals.as_fd()].map(|source| PollFd::new(source, PollFlags::POLLIN));
        let has_ended = poll(&mut sources, timeout).is_ok() && sources[0].any() == Some(true);
        let mut to_send = None;
        if let Some(received) = signals.read_signal()? {
            let signal = Signal::try_from(received.ssi_signo as i32)?;
            failure.get_or_insert((format!("it was interrupted by {signal}"), 128 + signal as u8));
            // The terminal has sent it to the command too.
            to_send = (target < 0 || received.ssi_code != nix::libc::SI_KERNEL).then_some(signal);
        } else if !has_ended && deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            failure.get_or_insert(("it timed out".into(), TIMED_OUT));
            to_send = Some(if was_told { Signal::SIGKILL } else { Signal::SIGTERM });
        }
        if has_ended {
            break;
        } else if let Some(signal) = to_send {
            _ = kill(pid, signal);
            deadline = Some(Instant::now() + GRACE);
            was_told = true;
        }
    }
    let own_code = waiter.join().map_err(|_| anyhow!("cannot wait for the command"))??;
    let own = (own_code != 0).then(|| (format!("its command exited with {own_code}"), own_code));
    Ok(Ending { own_code, was_stopped: failure.is_some(), failure: failure.or(own) })
}
