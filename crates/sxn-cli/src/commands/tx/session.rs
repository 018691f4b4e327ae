//! A connection to a transaction's keeper, which goes on without the daemon.

use std::io::{self, IsTerminal, Write};
use std::net::Shutdown;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use nix::unistd::geteuid;
use sxn_api::event::TX;
use sxn_api::filter::Filter;
use sxn_api::keeper::{self, Channel, Launch, Reply, Request};
use sxn_api::methods::{GetEvents, ListTransactions};
use sxn_api::text::printable;
use sxn_api::tx::{Change, Transaction};

use super::inside::Shield;
use crate::context::Context;
use crate::output;

/// Work that takes less shows no progress.
const QUIET: Duration = Duration::from_millis(500);
const ENDED: &str = "the transaction has ended; `sxnctl tail --kind tx` says how";

pub struct Session {
    pub id: String,
    keeper: Channel,
    changes: Vec<Change>,
    /// The keeper has said that the commit can no longer be called off.
    is_deciding: bool,
}

/// What has become of a transaction.
#[derive(Default)]
pub struct End {
    pub transaction: Transaction,
    /// The commands that nested runs have asked for.
    pub after: Vec<String>,
    /// How its deferred commands have failed.
    pub failures: Vec<String>,
    /// It has lost a conflict, and is still open.
    pub is_kept: bool,
    pub is_undo: bool,
}

/// The keeper has not been heard from in time.
#[derive(Debug)]
pub struct Silence {
    /// Otherwise it is going to abort.
    pub may_commit: bool,
}

impl std::fmt::Display for Silence {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let rest = if self.may_commit {
            "its commit goes on when that answers; see `sxnctl tx list`"
        } else {
            "nothing has changed"
        };
        write!(f, "the transaction timed out while it waited for a filesystem, and {rest}")
    }
}

impl std::error::Error for Silence {}

impl AsFd for Session {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.keeper.stream().as_fd()
    }
}

impl Session {
    pub fn open(id: &str, context: &Context) -> Result<Self> {
        let stream = UnixStream::connect(keeper::socket(&context.run_dir, id));
        let is_denied =
            stream.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied);
        ensure!(!is_denied, "permission denied: transaction {id} is another user's");
        let stream =
            stream.with_context(|| format!("transaction {id} is ending; see `sxnctl tx list`"))?;
        Ok(Self {
            id: id.to_owned(),
            keeper: Channel::new(stream),
            changes: Vec::new(),
            is_deciding: false,
        })
    }

    /// By its id, or by its name if it is the caller's.
    pub fn find(name: &str, context: &Context) -> Result<Self> {
        let all = context.call(&ListTransactions {})?.transactions;
        let uid = geteuid().as_raw();
        let own = all.iter().find(|one| one.name.as_deref() == Some(name) && one.uid == uid);
        let found = own.or(all.iter().find(|one| one.id == name));
        let missing = || match uid {
            0 if all.iter().any(|one| one.name.as_deref() == Some(name)) => {
                format!(
                    "{} is another user's name for a transaction; give its id from `sxnctl tx list`",
                    printable(name)
                )
            }
            0 => format!("there is no transaction {}; see `sxnctl tx list`", printable(name)),
            _ => format!(
                "you have no transaction {}; for another user's, permission denied",
                printable(name)
            ),
        };
        Self::open(&found.with_context(missing)?.id, context)
    }

    pub fn has_unread(&self) -> bool {
        self.keeper.has_unread()
    }

    /// From now on, a request fails with [`Silence`] if the keeper shows no progress for so long.
    pub fn limit_silence(&self, span: Option<Duration>) -> Result<()> {
        Ok(self.keeper.stream().set_read_timeout(span)?)
    }

    /// After this the keeper cannot announce a commit, and so makes none that it has not announced.
    fn stop_listening(&mut self) -> Result<Option<Reply>> {
        self.keeper.stream().shutdown(Shutdown::Read)?;
        match self.reply()? {
            None => bail!(Silence { may_commit: self.is_deciding }),
            last => Ok(last),
        }
    }

    /// `None` if the keeper has gone.
    fn try_ask(&mut self, request: &Request) -> Result<Option<Reply>> {
        _ = self.keeper.send(request);
        self.reply()
    }

    /// Whether a signal has come, or the time is up.
    fn stops_waiting(&self, start: Instant) -> bool {
        let limit = self.keeper.stream().read_timeout().ok().flatten();
        Shield::has_been_hit() || limit.is_some_and(|limit| start.elapsed() >= limit)
    }

    fn reply(&mut self) -> Result<Option<Reply>> {
        let start = Instant::now();
        let mut is_shown = false;
        loop {
            let reply = self.keeper.receive();
            if std::mem::take(&mut is_shown) {
                _ = write!(io::stderr(), "\r\x1b[K");
            }
            if reply.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
                return self.stop_listening();
            }
            match reply.ok() {
                Some(Reply::Deciding) => self.is_deciding = true,
                Some(Reply::Progress { work, done, total }) => {
                    if work == keeper::SERVICES && self.stops_waiting(start) {
                        self.keeper.stream().shutdown(Shutdown::Write)?;
                    }
                    is_shown = io::stderr().is_terminal() && start.elapsed() >= QUIET;
                    let count = match (done, total) {
                        (0, 0) => String::new(),
                        (_, 0) => format!(": {done}"),
                        _ => format!(": {done} of {total}"),
                    };
                    _ = is_shown.then(|| write!(io::stderr(), "{work}{count}"));
                }
                Some(Reply::Warning(warning)) => output::warn(&warning),
                Some(Reply::Change(change)) => self.changes.push(*change),
                Some(Reply::Refused(cause)) => bail!("{cause}"),
                last => return Ok(last),
            }
        }
    }

    pub fn ask(&mut self, request: &Request) -> Result<Reply> {
        self.try_ask(request)?.context(ENDED)
    }

    /// Has the keeper start a command on this process's standard streams, and gives its pid.
    pub fn spawn(&mut self, launch: Launch) -> Result<io::Result<u32>> {
        let streams = (io::stdin(), io::stdout(), io::stderr());
        _ = self.keeper.send_with(
            &Request::Spawn(launch),
            &[streams.0.as_fd(), streams.1.as_fd(), streams.2.as_fd()],
        );
        match self.reply()? {
            Some(Reply::Started(pid)) => Ok(Ok(pid)),
            Some(Reply::NotStarted(error)) => Ok(Err(io::Error::from_raw_os_error(error))),
            _ => bail!(ENDED),
        }
    }

    /// Waits for that command, and gives its exit code.
    pub fn wait(&mut self) -> Result<u8> {
        let Some(Reply::Exited(code)) = self.reply()? else { bail!(ENDED) };
        Ok(code)
    }

    /// Gives the file of its mount namespace.
    pub fn enter(&mut self) -> Result<String> {
        let Reply::Entrance(entrance) = self.ask(&Request::Enter)? else {
            bail!("its keeper has no view")
        };
        Ok(entrance)
    }

    pub fn diff(&mut self) -> Result<Vec<Change>> {
        self.ask(&Request::Diff)?;
        self.changes
            .sort_by(|one, other| (&one.path, one.change).cmp(&(&other.path, other.change)));
        Ok(std::mem::take(&mut self.changes))
    }

    pub fn end(&mut self, request: Request, context: &Context) -> Result<End> {
        let mut reply = self.try_ask(&request)?;
        // A command that was given up on can end after all.
        if matches!(reply, Some(Reply::Exited(_))) {
            reply = self.reply()?;
        }
        match reply {
            Some(Reply::Ended { transaction, after, failures }) => {
                return Ok(End { transaction: *transaction, after, failures, ..End::default() });
            }
            Some(Reply::Prepared(transaction)) => {
                return Ok(End { transaction: *transaction, ..End::default() });
            }
            Some(Reply::Kept(transaction)) => {
                return Ok(End { transaction: *transaction, is_kept: true, ..End::default() });
            }
            _ => {}
        }
        // Not the daemon's absence, which would say that nothing has happened.
        let found = self.recovered(context).map_err(|error| {
            anyhow::anyhow!(
                "the keeper has gone, and recovery will finish the commit or drop it: {error:#}"
            )
        });
        Ok(End { transaction: found?, ..End::default() })
    }

    fn recovered(&self, context: &Context) -> Result<Transaction> {
        let open = || {
            anyhow::Ok(
                context
                    .call(&ListTransactions {})?
                    .transactions
                    .into_iter()
                    .find(|one| one.id == self.id),
            )
        };
        while let Some(open) = open()? {
            if open.recovered {
                return Ok(open);
            }
            sleep(Duration::from_millis(100));
        }
        let filter = Filter { kind: Some(TX.into()), ..Filter::default() };
        let mut found = None;
        context.events(&GetEvents { filter, last: Some(1000), follow: false }, |event| {
            found = event.transaction.filter(|one| one.id == self.id).or(found.take());
            Ok(())
        })?;
        found.context("it has left no event")
    }
}
