//! The process that holds one transaction's view, and ends it. It needs the daemon only to be started.

use std::fs::{self, DirBuilder, File};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use sxn_api::text::printable;
use sxn_api::tx::State;

use crate::journal::{Name, VERSION};
use crate::layout::Layer;
use crate::plan::Obstacle;
use crate::protocol::{self, Begin, Channel, Order, Progress, Reply, Request};
use crate::record::{Record, Records};
use crate::view::{self, View};
use crate::{commit, members, recovery, store};

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(PartialEq)]
enum Role {
    Watching,
    Entered,
    Joined,
}

struct Keeper {
    records: Records,
    record: Record,
    layers: Vec<Layer>,
    view: Option<View>,
    socket: PathBuf,
    clients: Vec<(Channel, Role)>,
    after: Vec<String>,
    nested_run_failed: bool,
    /// Tells others that the keeper lives.
    _lock: File,
}

/// Carries out the order that comes over `daemon`.
pub fn serve(mut daemon: Channel) -> Result<()> {
    // No signal but SIGKILL stops a commit.
    let endings: SigSet = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP].into_iter().collect();
    endings.thread_block()?;
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most, most)?;
    let Order { state_dir, run_dir, begin } = daemon.receive()?;
    let records = Records::new(&state_dir);
    let started = recovery::recover_and_sweep(&records)
        .and_then(|()| begin.map(|begin| Keeper::begin(begin, records, &run_dir)).transpose());
    _ = daemon.send(&started.as_ref().map(drop).map_err(|error| format!("{error:#}")));
    let Some((mut keeper, listener, owner)) = started? else { return Ok(()) };
    let signals = SignalFd::with_flags(&endings, SfdFlags::SFD_CLOEXEC)?;
    while keeper.view.is_some() {
        keeper.wait(&listener, &signals, owner.as_ref())?;
    }
    Ok(())
}

impl Keeper {
    /// Also gives its socket, and the process with which an unnamed transaction ends.
    fn begin(
        begin: Begin,
        records: Records,
        run_dir: &Path,
    ) -> Result<(Self, UnixListener, Option<OwnedFd>)> {
        let Begin { mut transaction, passthrough, no_sync } = begin;
        let (id, pid) = (transaction.id.clone(), transaction.client_pid);
        let client = pidfd_open(
            Pid::from_raw(pid as i32).context("the client has no pid")?,
            PidfdFlags::empty(),
        )?;
        let (namespace, run_dir) = (view::namespace_of(pid)?, run_dir.canonicalize()?);
        let (scratch, socket) = (protocol::sockets(&run_dir), protocol::socket(&run_dir, &id));
        DirBuilder::new().recursive(true).mode(0o700).create(&scratch)?;
        let owner = transaction.name.is_none().then_some(client);
        transaction.keeper_pid = std::process::id();
        let record = Record { version: VERSION, transaction, no_sync, ..Record::default() };

        let all = records.lock_all()?;
        let (_lock, (layers, view, clients, after, nested_run_failed)) =
            (records.create(&record)?, Default::default());
        let mut keeper = Self {
            records,
            record,
            layers,
            view,
            socket,
            clients,
            after,
            nested_run_failed,
            _lock,
        };
        let passthrough: Vec<_> =
            passthrough.into_iter().map(|path| path.0).chain([run_dir]).collect();
        let listener = View::build(&id, &namespace, &passthrough, &scratch, &mut keeper.layers)
            .and_then(|view| {
                keeper.record.roots = keeper
                    .layers
                    .iter()
                    .filter_map(|layer| layer.host_path.clone().map(Name))
                    .collect();
                keeper.record.transaction.began = Timestamp::now();
                keeper.record.transaction.read_only = view.read_only.clone();
                keeper.view = Some(view);
                keeper.records.write(&keeper.record)?;
                Ok(UnixListener::bind(&keeper.socket)?)
            });
        drop(all);
        match listener {
            Ok(listener) => Ok((keeper, listener, owner)),
            Err(error) => {
                keeper.end(Some(format!("{error:#}")), None);
                Err(error)
            }
        }
    }

    fn wait(
        &mut self,
        listener: &UnixListener,
        signals: &SignalFd,
        owner: Option<&OwnedFd>,
    ) -> Result<()> {
        let clients = self.clients.iter().map(|(client, _)| client.stream().as_fd());
        let sources =
            clients.chain([listener.as_fd(), signals.as_fd()]).chain(owner.map(AsFd::as_fd));
        let mut sources: Vec<_> =
            sources.map(|source| PollFd::new(source, PollFlags::POLLIN)).collect();
        poll(&mut sources, PollTimeout::NONE)?;
        // Those who came first are heard first, so a run that has ended is not taken to be going on.
        let Some(ready) = sources.iter().position(|source| source.any() != Some(false)) else {
            return Ok(());
        };
        match ready.checked_sub(self.clients.len()) {
            None => self.hear(ready),
            Some(0) => {
                let (stream, _) = listener.accept()?;
                stream
                    .set_read_timeout(Some(PATIENCE))
                    .and(stream.set_write_timeout(Some(PATIENCE)))?;
                self.clients.push((Channel::new(stream), Role::Watching));
            }
            Some(1) => self.end(Some("its keeper was told to stop".into()), None),
            Some(_) => self.end(Some("its client has gone".into()), None),
        }
        Ok(())
    }

    fn hear(&mut self, index: usize) {
        let (mut client, mut role) = self.clients.remove(index);
        let Ok(request) = client.receive() else {
            self.nested_run_failed |= role == Role::Joined;
            return;
        };
        let reply = self.answer(request, &client, &mut role);
        _ = client
            .send(&reply.unwrap_or_else(|error| Reply::Refused(printable(format!("{error:#}")))));
        self.clients.insert(index, (client, role));
    }

    fn answer(&mut self, request: Request, client: &Channel, role: &mut Role) -> Result<Reply> {
        match request {
            Request::Enter => {
                ensure!(
                    self.record.transaction.state == State::Active,
                    "it is about to be committed"
                );
                *role = Role::Entered;
                return Ok(Reply::Entrance(self.entrance()));
            }
            Request::Join => *role = Role::Joined,
            Request::Leave { after } => {
                *role = Role::Watching;
                self.after.extend(after);
            }
            Request::Seal => self.seal(client)?,
            Request::Diff => self.diff(client)?,
            Request::Commit => self.seal(client).map(|()| self.end(None, Some(client)))?,
            Request::Abort { cause } => self.end(Some(cause), Some(client)),
        }
        Ok(match self.view {
            Some(_) => Reply::Done,
            None => Reply::Ended {
                transaction: self.record.transaction.clone().into(),
                after: self.after.clone(),
            },
        })
    }

    fn entrance(&self) -> String {
        self.view.as_ref().map(View::entrance).unwrap_or_default()
    }

    fn seal(&mut self, client: &Channel) -> Result<()> {
        if self.clients.iter().any(|(_, role)| *role == Role::Entered) {
            bail!("a command is still running in it");
        }
        if self.record.transaction.state != State::Active {
            return Ok(());
        }
        let left = members::end(&self.record.transaction.id, &self.entrance(), members::GRACE);
        if !left.is_empty() {
            let names = left.into_iter().collect::<Vec<_>>().join(", ");
            _ = client.send(&Reply::Warning(format!(
                "these were still running in the transaction, and were stopped: {names}"
            )));
        }
        self.record.advance(State::Sealed)?;
        _ = self.records.write(&self.record);
        Ok(())
    }

    fn diff(&self, client: &Channel) -> Result<()> {
        let plans = commit::plans(
            &self.layers,
            &self.record,
            &self.records,
            true,
            &mut Progress::to(Some(client)),
        )?;
        if self.nested_run_failed {
            client.send(&Reply::Warning(
                "it cannot be committed, since a nested `tx run` failed".into(),
            ))?;
        }
        for plan in plans {
            plan.changes
                .into_iter()
                .try_for_each(|change| client.send(&Reply::Change(change.into())))?;
            for obstacle in plan.obstacles {
                client
                    .send(&Reply::Warning(format!("it cannot be committed, since {obstacle}")))?;
            }
        }
        Ok(())
    }

    /// Commits, unless there is a cause not to.
    fn end(&mut self, cause: Option<String>, client: Option<&Channel>) {
        let (id, mut progress) = (self.record.transaction.id.clone(), Progress::to(client));
        if self.record.transaction.state == State::Active {
            members::end(&id, &self.entrance(), Duration::ZERO);
        }
        let nested_run_failed =
            self.nested_run_failed || self.clients.iter().any(|(_, role)| *role == Role::Joined);
        let cause = cause.or(nested_run_failed.then(|| "a nested `tx run` failed".into()));
        let closed = self.view.take().filter(|_| cause.is_none()).map_or(Ok(()), View::close);
        _ = fs::remove_file(&self.socket);
        let lock = self.records.lock_all();
        let outcome = match (cause, &lock) {
            (Some(cause), _) => Err(anyhow::Error::msg(cause)),
            (None, Err(error)) => Err(anyhow::anyhow!("{error:#}")),
            (None, Ok(_)) => {
                closed.and_then(|()| recovery::recover(&self.records)).and_then(|()| {
                    commit::commit(&self.layers, &mut self.record, &self.records, &mut progress)
                })
            }
        };
        if let Err(error) = outcome {
            self.record.transaction.conflict =
                error.downcast_ref().is_some_and(|found: &Obstacle| found.is_conflict);
            self.record.transaction.cause = Some(printable(format!("{error:#}")));
            _ = self.record.advance(State::Aborted);
        }
        // What is committed and not applied is left to recovery.
        if self.record.transaction.state != State::Committed {
            progress.start("cleaning up", 0);
            self.layers
                .iter()
                .for_each(|layer| _ = store::remove(&layer.root, &id, !self.record.no_sync));
            self.record.ended = true;
        }
        self.layers.clear();
        _ = self.records.write(&self.record);
    }
}
