//! The process that holds one transaction's view, and ends it. It needs the daemon only to be
//! started.

mod begin;
mod choice;
mod cleanup;
mod ending;
mod requests;
mod undo;

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::PathBuf;
use std::process::Child;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use sxn_api::keeper::{Channel, Reply};
use sxn_api::tx::State;

use crate::commit::Staged;
use crate::isolation::{Isolation, Observer, Programs};
use crate::layout::Layer;
use crate::protocol::{Order, Terms};
use crate::record::Record;
use crate::selection::Selection;
use crate::sweeper::Home;
use crate::users::{self, Caller};
use crate::view::View;
use crate::{plan, recovery};

const CLIENT_TIMEOUT: Duration = Duration::from_secs(60);
const CLIENTS: usize = 256;
/// Between two looks at what an ordinary user's transaction takes.
const ROUNDS: Duration = Duration::from_millis(500);

#[derive(PartialEq)]
enum Role {
    Watching,
    Entered,
    Joined,
    /// A library's, with which the transaction ends.
    Holding,
}

struct Client {
    channel: Channel,
    pid: u32,
    uid: u32,
    role: Role,
    /// The command that was started for it, and that command's pidfd.
    command: Option<(Child, OwnedFd)>,
}

struct Keeper {
    home: Rc<Home>,
    record: Record,
    terms: Terms,
    /// Its owner, unless that is root.
    user: Option<Caller>,
    isolation: Rc<Isolation>,
    observer: Observer,
    layers: Vec<Layer>,
    view: Option<View>,
    staged: Option<Staged>,
    socket: PathBuf,
    clients: Vec<Client>,
    /// The commands of clients that have gone.
    orphans: Vec<Child>,
    after: Vec<String>,
    /// Why it must not commit, where the keeper has found that itself.
    failure: Option<plan::Obstacle>,
    /// The part of its changes that is to be committed.
    selection: Selection,
    /// Someone has been shown its changes, and would not want to lose them to a conflict.
    was_reviewed: bool,
    /// No client has been let into its view.
    is_unused: bool,
    undoing: Option<undo::Undoing>,
    /// How its deferred commands have failed.
    failures: Vec<String>,
    next_round: Instant,
    next_measure: Instant,
    /// Set when it has ended, with what is left to tell the client that asked for that.
    farewell: Option<Option<(Channel, Reply)>>,
    /// Tells others that the keeper lives.
    _lock: File,
}

/// Gives the index of the first source that is ready, if any is in time.
fn first_ready<'a>(
    sources: impl IntoIterator<Item = BorrowedFd<'a>>,
    timeout: Option<Duration>,
) -> Result<Option<usize>> {
    let mut sources: Vec<_> =
        sources.into_iter().map(|source| PollFd::new(source, PollFlags::POLLIN)).collect();
    match poll(&mut sources, timeout.map_or(Ok(PollTimeout::NONE), PollTimeout::try_from)?) {
        Err(Errno::EINTR) => Ok(None),
        polled => {
            Ok(polled.map(|_| sources.iter().position(|source| source.any() != Some(false)))?)
        }
    }
}

/// Carries out the orders that come over `daemon`.
pub fn serve(mut daemon: Channel, programs: &Programs) -> Result<()> {
    // No signal but SIGKILL stops a commit.
    let endings: SigSet = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP].into_iter().collect();
    endings.thread_block()?;
    let signals = SignalFd::with_flags(&endings, SfdFlags::SFD_CLOEXEC)?;
    // A member spins while it waits for an answer. Without this it only spins for longer.
    _ = crate::sys::shorten_turns();
    let mut isolation = None;
    while first_ready([signals.as_fd(), daemon.stream().as_fd()], None)? != Some(0) {
        let Ok(Order { state_dir, run_dir, begin }) = daemon.receive() else { break };
        // Without the right to this it can neither mount nor commit, and says so then.
        _ = crate::standing::act_for(0);
        let started = match begin {
            Some(begin) => {
                Keeper::begin(begin, &state_dir, &run_dir, programs, &mut isolation).map(Some)
            }
            None => recovery::recover_and_sweep(&state_dir, &run_dir, programs).map(|()| None),
        };
        _ = daemon.send(&started.as_ref().map(drop).map_err(|error| format!("{error:#}")));
        let Some((mut keeper, listener, owner)) = started? else { break };
        while keeper.farewell.is_none() {
            // One that has been given a name outlasts its client.
            let owner =
                if keeper.record.transaction.name.is_none() { owner.as_ref() } else { None };
            keeper.wait(&listener, &signals, owner)?;
        }
        let stays = keeper.terms.is_library && keeper.record.ended;
        let farewell = keeper.farewell.take();
        drop((keeper, listener));
        // Before the client hears of the end, and so can begin the next.
        let stays = stays && daemon.send(&Ok::<(), String>(())).is_ok();
        farewell.flatten().inspect(|(client, reply)| _ = client.send(reply));
        if !stays {
            break;
        }
    }
    Ok(())
}

impl Keeper {
    fn wait(
        &mut self,
        listener: &UnixListener,
        signals: &SignalFd,
        owner: Option<&OwnedFd>,
    ) -> Result<()> {
        // Those who came first are heard first, so a run that has ended is not taken to be going
        // on.
        let clients = self.clients.iter().flat_map(|client| {
            let stream = client.channel.stream().as_fd();
            [client.command.as_ref().map_or(stream, |(_, pidfd)| pidfd.as_fd()), stream]
        });
        let sources = [self.observer.as_fd(), signals.as_fd()].into_iter().chain(clients);
        let sources = sources.chain([listener.as_fd()]).chain(owner.map(AsFd::as_fd));
        let makes_rounds = self.user.is_some()
            && self.record.transaction.state == State::Active
            && self.failure.is_none();
        let timeout =
            makes_rounds.then(|| self.next_round.saturating_duration_since(Instant::now()));
        let ready = first_ready(sources, timeout)?;
        let count = 2 + 2 * self.clients.len();
        if timeout.is_some_and(|_| self.next_round <= Instant::now()) {
            self.make_round();
        }
        match ready {
            None => {}
            Some(0) => self.take_notes(),
            Some(1) => self.abort("its keeper was told to stop"),
            Some(ready) if ready < count => self.hear((ready - 2) / 2, ready.is_multiple_of(2)),
            Some(ready) if ready == count => _ = self.accept(listener),
            Some(_) => self.abort("its client has gone"),
        }
        Ok(())
    }

    /// Once it has lost, `tx list` says why.
    fn take_notes(&mut self) {
        let loss = self.observer.loss(&self.layers, &self.home.records);
        if let Some(loss) = self.failure.clone().or(loss)
            && self.record.transaction.cause.is_none()
        {
            self.record.transaction.cause = Some(loss.cause);
            self.home.records.write_or_log(&self.record);
        }
        self.observer.read(&self.layers);
        if self.record.marks != self.observer.packages.marks {
            self.record.marks = self.observer.packages.marks.clone();
            self.home.records.write_or_log(&self.record);
            if !self.record.no_sync {
                // Without it, a power cut leaves the logs as dpkg wrote them.
                _ = self.home.records.start_sync(&self.record.transaction.id);
            }
        }
    }

    fn accept(&mut self, listener: &UnixListener) -> Result<()> {
        let (stream, _) = listener.accept()?;
        let peer = rustix::net::sockopt::socket_peercred(&stream)?;
        let pid = peer.pid.as_raw_pid() as u32;
        let uid = peer.uid.as_raw();
        stream
            .set_read_timeout(Some(CLIENT_TIMEOUT))
            .and(stream.set_write_timeout(Some(CLIENT_TIMEOUT)))?;
        if uid == 0 || uid == self.record.transaction.uid && self.clients.len() < CLIENTS {
            self.clients.push(Client {
                channel: Channel::new(stream),
                pid,
                uid,
                role: Role::Watching,
                command: None,
            });
        }
        Ok(())
    }

    fn exceed_limit(&mut self, cause: String) {
        self.failure.get_or_insert(plan::Obstacle::lasting(cause));
        self.observer.claim.break_off();
    }

    fn make_round(&mut self) {
        if self.observer.claim.crowds_others_out() {
            let limit = users::KEYS_OF_ALL;
            self.exceed_limit(format!(
                "ordinary users' transactions have looked at more than {limit} names and files, \
                 and this one at the most"
            ));
        }
        if self.next_measure <= Instant::now() {
            self.check_space();
        }
        self.next_round = Instant::now() + ROUNDS;
    }

    fn check_space(&mut self) {
        let start = Instant::now();
        // Members may be waiting for an answer.
        let checked = users::check_space(&self.layers, &mut || self.observer.read(&self.layers));
        if let Err(error) = checked {
            self.exceed_limit(format!("{error:#}"));
        }
        self.next_measure = Instant::now() + start.elapsed() * 5;
    }
}
