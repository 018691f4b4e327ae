//! The agent's first thread: it starts the reaper, passes signals on, and waits for the end.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::sys::signal::Signal::*;
use nix::sys::signal::{SigSet, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, OFlags};
use rustix::process::{Resource, Rlimit, getpid, getrlimit, set_child_subreaper, setrlimit};
use rustix::thread::CapabilitySet;

use super::channel::{Channel, Message};
use super::reaper::{Orders, end_descendants};
use super::terminal::Terminal;
use super::{Way, confine, identity, view};
use crate::Engine;
use crate::agent::{Agent, Brief, pool};
use crate::sys::process::{fork, prepare_signals, wait};
use crate::sys::seccomp::Listener;

/// From the SIGTERM at a timeout to the end of all that is left.
const GRACE: Duration = Duration::from_secs(3);

/// Starts the threads that must not be confined.
pub type Services = Box<dyn FnOnce(&Arc<Brief>) -> Result<()>>;

pub enum End {
    Ran(io::Result<ExitStatus>),
    TimedOut,
    /// The sandbox could not be built, and nothing has run.
    Unbuilt(String),
}

pub fn take_signals() -> Result<SignalFd> {
    prepare_signals()?;
    let signals =
        SigSet::from_iter([SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGTSTP, SIGWINCH]);
    (signals | SIGTTIN | SIGTTOU).thread_block()?;
    Ok(SignalFd::with_flags(&signals, SfdFlags::SFD_CLOEXEC)?)
}

/// Starts the agent's threads.
type Starter = Box<dyn FnOnce(OwnedFd) -> Result<()>>;

/// Landlock confines single threads. The reaper is the child of a confined one, which then serves
/// the calls.
fn start_delegated(orders: Orders, channel: Channel) -> Result<(i32, Starter)> {
    let (forked, has_forked) = mpsc::channel();
    let (give, given) = mpsc::channel();
    set_child_subreaper(Some(getpid()))?;
    thread::Builder::new().spawn(move || {
        let brief = orders.brief.clone();
        let reaper =
            confine::agent(&brief).and_then(|()| Ok(fork(0, move || orders.carry_out(&channel))?));
        let pid = reaper.as_ref().ok().copied();
        _ = forked.send(reaper);
        if let Some((pid, listener)) = pid.and_then(|pid| Some((pid, given.recv().ok()?))) {
            pool::serve(Agent::new(brief, Listener(listener), pid, None));
        }
    })?;
    Ok((has_forked.recv()??, Box::new(move |listener| Ok(give.send(listener)?))))
}

fn start_in_view(orders: Orders, channel: Channel) -> Result<(i32, Starter), String> {
    let brief = orders.brief.clone();
    let reaper = view::fork(move || orders.carry_out(&channel))?;
    let start = move |listener| {
        let open_root = |_| {
            rustix::fs::open(
                format!("/proc/{reaper}/root"),
                OFlags::PATH | OFlags::CLOEXEC,
                Mode::empty(),
            )
        };
        let root = brief.view_rules.as_ref().map(open_root).transpose()?;
        identity::keep_only(CapabilitySet::NET_BIND_SERVICE)?;
        thread::Builder::new()
            .spawn(move || pool::serve(Agent::new(brief, Listener(listener), reaper, root)))?;
        Ok(())
    };
    Ok((reaper, Box::new(start)))
}

/// Stops as the command has, so that the user's shell takes over, and returns when it is continued.
fn suspend(terminal: Option<&Terminal>) -> nix::Result<()> {
    let _restored = terminal.map(Terminal::pause);
    let stop = SigSet::from(SIGTSTP);
    raise(SIGTSTP)?;
    stop.thread_unblock()?;
    stop.thread_block()
}

fn follow(
    channel: &Channel,
    terminal: Option<&Terminal>,
    signals: &SignalFd,
    timeout: Option<Duration>,
    start: impl FnOnce(OwnedFd) -> Result<()>,
) -> Result<End> {
    let mut start = Some(start);
    let mut listener = None;
    let mut has_run = false;
    let mut was_told_to_stop = false;
    let mut deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
    let mut has_timed_out = false;
    loop {
        // Many commands in a view never call on the agent, so its threads wait for the first call.
        let mut waits =
            vec![PollFd::new(channel, PollFlags::IN), PollFd::new(signals, PollFlags::IN)];
        waits.extend(listener.as_ref().map(|listener| PollFd::new(listener, PollFlags::IN)));
        let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        if left == Some(Duration::ZERO) {
            if std::mem::replace(&mut has_timed_out, true) {
                return Ok(End::TimedOut);
            }
            channel.send(Message::Signal(libc::SIGTERM));
            deadline = Some(Instant::now() + GRACE);
            continue;
        }
        let left = left.and_then(|left| Timespec::try_from(left).ok());
        rustix::io::retry_on_intr(|| poll(&mut waits, left.as_ref()))?;
        let ready = [0, 1, 2].map(|at| waits.get(at).map_or(PollFlags::empty(), PollFd::revents));
        if !ready[2].is_empty()
            && let Some(listener) = listener.take()
            && ready[2].contains(PollFlags::IN)
        {
            start
                .take()
                .map(|start| start(listener))
                .transpose()
                .context("cannot start the agent")?;
        }
        if !ready[1].is_empty()
            && let Some(signal) = signals.read_signal()?
        {
            match signal.ssi_signo as i32 {
                libc::SIGWINCH => terminal.into_iter().for_each(Terminal::resize),
                number => {
                    was_told_to_stop |= number == libc::SIGTSTP;
                    channel.send(Message::Signal(number));
                }
            }
        }
        if ready[0].is_empty() {
            continue;
        }
        match channel.receive() {
            Some(Message::Listener(file)) => (listener, has_run) = (Some(file), true),
            Some(Message::Reads) => terminal.map_or(Ok(()), Terminal::relay_input)?,
            Some(Message::Stopped)
                if std::mem::take(&mut was_told_to_stop) || terminal.is_some() =>
            {
                suspend(terminal)?;
                channel.send(Message::Signal(libc::SIGCONT));
            }
            Some(Message::Stopped | Message::Signal(_)) => {}
            Some(Message::Ended(_)) if has_timed_out => return Ok(End::TimedOut),
            Some(Message::Ended(status)) => return Ok(End::Ran(Ok(ExitStatus::from_raw(status)))),
            Some(Message::NotRun(errno)) => {
                return Ok(End::Ran(Err(io::Error::from_raw_os_error(errno))));
            }
            Some(Message::Unbuilt(why)) if !has_run => return Ok(End::Unbuilt(why)),
            Some(Message::Unbuilt(why)) => bail!("the sandbox has failed: {why}"),
            None => bail!("the sandbox's first process was killed"),
        }
    }
}

/// `services` is left as it is if nothing has run.
pub fn run(
    orders: Orders,
    terminal: Option<Terminal>,
    signals: &SignalFd,
    timeout: Option<Duration>,
    services: &mut Option<Services>,
) -> Result<End> {
    let (channel, theirs) = Channel::pair()?;
    let brief = orders.brief.clone();
    let (reaper, start) = match orders.way {
        Way::Delegate(_) => start_delegated(orders, theirs)?,
        Way::View(_) => match start_in_view(orders, theirs) {
            Ok(started) => started,
            Err(why) => return Ok(End::Unbuilt(why)),
        },
    };
    let engine = brief.duties.engine;
    let start = move |listener| {
        // Each blocked call holds some descriptors.
        let most = getrlimit(Resource::Nofile).maximum;
        _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
        services.take().map_or(Ok(()), |start| start(&brief))?;
        start(listener)
    };
    let relay = terminal.as_ref().map(Terminal::relay).transpose();
    let end = relay.map_err(anyhow::Error::from).and_then(|output| {
        Ok((follow(&channel, terminal.as_ref(), signals, timeout, start)?, output))
    });
    drop(channel);
    _ = wait(reaper, 0);
    // The reaper has done this, unless it was killed.
    if engine == Engine::Delegate {
        end_descendants();
    }
    let (end, output) = end?;
    _ = output.map(thread::JoinHandle::join);
    Ok(end)
}
