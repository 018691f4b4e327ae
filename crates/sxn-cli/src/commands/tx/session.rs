//! A connection to a transaction's keeper, which goes on without the daemon.

use std::io::{self, IsTerminal, Write};
use std::os::unix::net::UnixStream;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail};
use sxn_api::event::TX;
use sxn_api::filter::Filter;
use sxn_api::methods::{GetEvents, ListTransactions};
use sxn_api::text::printable;
use sxn_api::tx::{Change, Transaction};
use sxn_tx::protocol::{self, Channel, Reply, Request};

use crate::context::{Context, require_root};
use crate::output;

/// Work that takes less shows no progress.
const QUIET: Duration = Duration::from_millis(500);

pub struct Session {
    pub id: String,
    keeper: Channel,
    changes: Vec<Change>,
}

impl Session {
    pub fn open(id: &str, context: &Context) -> Result<Self> {
        require_root()?;
        let stream = UnixStream::connect(protocol::socket(&context.run_dir, id));
        let stream =
            stream.with_context(|| format!("transaction {id} is ending; see `sxnctl tx list`"))?;
        Ok(Self { id: id.to_owned(), keeper: Channel::new(stream), changes: Vec::new() })
    }

    /// By its name or its id.
    pub fn find(name: &str, context: &Context) -> Result<Self> {
        let all = context.call(&ListTransactions {})?.transactions;
        let found = all
            .iter()
            .find(|one| one.name.as_deref() == Some(name))
            .or(all.iter().find(|one| one.id == name));
        let missing =
            || format!("there is no transaction {}; see `sxnctl tx list`", printable(name));
        Self::open(&found.with_context(missing)?.id, context)
    }

    /// `None` if the keeper has gone.
    fn try_ask(&mut self, request: &Request) -> Result<Option<Reply>> {
        let (start, mut is_shown) = (Instant::now(), false);
        _ = self.keeper.send(request);
        loop {
            let reply = self.keeper.receive().ok();
            if std::mem::take(&mut is_shown) {
                _ = write!(io::stderr(), "\r\x1b[K");
            }
            match reply {
                Some(Reply::Progress { work, done, total }) => {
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
        self.try_ask(request)?
            .context("the transaction has ended; `sxnctl tail --kind tx` says how")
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

    /// Gives what became of it, and the commands that nested runs have asked for.
    pub fn end(
        mut self,
        request: Request,
        context: &Context,
    ) -> Result<(Transaction, Vec<String>)> {
        if let Some(Reply::Ended { transaction, after }) = self.try_ask(&request)? {
            return Ok((*transaction, after));
        }
        // Not the daemon's absence, which would say that nothing has happened.
        let found = self.recovered(context).map_err(|error| {
            anyhow::anyhow!(
                "the keeper has gone, and recovery will finish the commit or drop it: {error:#}"
            )
        });
        Ok((found?, Vec::new()))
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
        let (filter, mut found) = (Filter { kind: Some(TX.into()), ..Filter::default() }, None);
        context.events(&GetEvents { filter, last: Some(1000), follow: false }, |event| {
            found = event.transaction.filter(|one| one.id == self.id).or(found.take());
            Ok(())
        })?;
        found.context("it has left no event")
    }
}
