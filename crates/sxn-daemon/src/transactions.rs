//! The daemon's part in transactions: it starts their keepers, holds their states, raises their events,
//! and has those recovered whose keepers have gone.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use sxn_api::methods::{BeginTransaction, OneTransaction};
use sxn_api::text::printable;
use sxn_api::tx::{State, Transaction};
use sxn_api::varlink::ErrorKind;
use sxn_host::options::Helper;
use sxn_tx::journal::Name;
use sxn_tx::protocol::{self, Begin, Channel, Order};
use sxn_tx::record::Records;
use sxn_tx::{keeper, recovery};

use crate::Options;
use crate::daemon::{Daemon, Shared};

/// In the run folder. systemd starts a helper for each connection to it.
const LAUNCHER: &str = "tx.sock";
const TRANSACTIONS: usize = 32;
const NAME_BYTES: usize = 63;
const PASSTHROUGH: usize = 256;
/// Between two tries to recover one transaction.
const PAUSE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Transactions {
    /// By id.
    pub open: BTreeMap<String, Transaction>,
    /// Those whose keepers are yet to answer, and their names.
    starting: BTreeMap<String, Option<String>>,
    /// Those without a keeper, and when their recovery was last ordered.
    orphans: BTreeMap<String, Instant>,
}

/// Runs as one of the helper processes.
pub fn help(helper: &Helper, options: &Options) -> Result<()> {
    _ = nix::sys::prctl::set_name(c"sxnd");
    match helper {
        Helper::TxKeep => {
            keeper::serve(Channel::new(io::stdin().as_fd().try_clone_to_owned()?.into()))
        }
        Helper::TxRecover => recovery::recover_and_sweep(&Records::new(&options.state_dir)),
    }
}

fn launch(options: &Options, begin: Option<Begin>) -> Result<Channel> {
    let spawn = || {
        let (own, theirs) = UnixStream::pair()?;
        let mut command = Command::new("/proc/self/exe");
        command.arg0("sxnd").arg("tx-keep").current_dir("/").process_group(0);
        let mut child = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).spawn()?;
        thread::Builder::new().spawn(move || child.wait()).map(|_| own)
    };
    let stream = UnixStream::connect(options.run_dir.join(LAUNCHER)).or_else(|_| spawn());
    let helper = Channel::new(stream.context("cannot start a keeper")?);
    let whole = |path: &Path| std::path::absolute(path).map(Name);
    helper.send(&Order {
        state_dir: whole(&options.state_dir)?,
        run_dir: whole(&options.run_dir)?,
        begin,
    })?;
    Ok(helper)
}

fn answer(mut helper: Channel) -> Result<()> {
    let answer: Result<(), String> = helper.receive().context("the keeper has gone")?;
    answer.map_err(anyhow::Error::msg)
}

fn check(request: &BeginTransaction, all: &Transactions) -> Result<()> {
    let invalid = |message: String| ErrorKind::InvalidParameter.because(message);
    if let Some(name) = &request.name {
        let is_plain =
            name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-+@".contains(&byte));
        if !is_plain || !(1..=NAME_BYTES).contains(&name.len()) {
            bail!(invalid(format!(
                "a transaction's name is 1 to {NAME_BYTES} of A-Z a-z 0-9 . _ - + @"
            )));
        }
        let mut names = all.open.values().map(|open| &open.name).chain(all.starting.values());
        if names.any(|other| other.as_ref() == Some(name)) {
            bail!("there is a transaction {name} already");
        }
    }
    if request.passthrough.len() > PASSTHROUGH {
        bail!(invalid(format!("at most {PASSTHROUGH} paths can be passed through")));
    }
    if request.passthrough.iter().any(|path| !path.starts_with('/') || path == "/") {
        bail!(invalid("what is passed through is an absolute path, and not all of /".into()));
    }
    if all.open.keys().filter(|id| !all.starting.contains_key(*id)).count() + all.starting.len()
        >= TRANSACTIONS
    {
        bail!(
            ErrorKind::LimitReached
                .because(format!("{TRANSACTIONS} transactions are open already"))
        );
    }
    Ok(())
}

pub(crate) async fn begin(
    request: BeginTransaction,
    client_pid: u32,
    daemon: &Shared,
) -> Result<OneTransaction> {
    let id = format!("{:012x}", sxn_host::control::random()? >> 16);
    let helper = {
        let daemon = &mut *daemon.borrow_mut();
        daemon.follow_transactions()?;
        check(&request, &daemon.transactions)?;
        let BeginTransaction { name, program, passthrough, no_sync } = request;
        let program =
            program.map(|program| printable(program.chars().take(NAME_BYTES).collect::<String>()));
        let (id, began) = (id.clone(), Timestamp::now());
        let transaction = Transaction {
            id: id.clone(),
            name: name.clone(),
            program,
            client_pid,
            began,
            ..Default::default()
        };
        let passthrough = passthrough.into_iter().map(Name::from).collect();
        let helper = launch(&daemon.options, Some(Begin { transaction, passthrough, no_sync }))?;
        daemon.transactions.starting.insert(id, name);
        helper
    };
    let begun = tokio::task::spawn_blocking(|| answer(helper)).await;
    let daemon = &mut *daemon.borrow_mut();
    daemon.transactions.starting.remove(&id);
    daemon.follow_transactions()?;
    begun?.context("cannot begin a transaction")?;
    Ok(OneTransaction {
        transaction: daemon.transactions.open.get(&id).context("it has ended already")?.clone(),
    })
}

impl Daemon {
    /// Reads what the keepers have noted. Gives the helper that has been ordered to recover, if any.
    pub(crate) fn follow_transactions(&mut self) -> Result<Option<Channel>> {
        let (records, mut must_recover) = (Records::new(&self.options.state_dir), false);
        let Transactions { open, orphans, .. } = &mut self.transactions;
        open.clear();
        for id in records.ids()? {
            let has_keeper = records.has_keeper(&id);
            let record = records.read(&id)?;
            if record.ended {
                self.recorder.transaction(record.transaction)?;
                _ = std::fs::remove_file(protocol::socket(&self.options.run_dir, &id));
                records.remove(&id)?;
                continue;
            }
            if !has_keeper && orphans.get(&id).is_none_or(|ordered| ordered.elapsed() >= PAUSE) {
                orphans.insert(id.clone(), Instant::now());
                must_recover = true;
            }
            open.insert(id, record.transaction);
        }
        orphans.retain(|id, _| open.contains_key(id));
        must_recover.then(|| launch(&self.options, None)).transpose()
    }

    /// Returns once no tree is partly changed, or that cannot be helped. `status` then says why.
    pub(crate) fn recover_transactions(&mut self) -> Result<()> {
        _ = self.follow_transactions()?.map(answer);
        self.follow_transactions().map(drop)
    }

    pub(crate) fn unfinished_commits(&self) -> impl Iterator<Item = String> {
        let open = self.transactions.open.values();
        open.filter(|one| one.state == State::Committed && one.cause.is_some())
            .map(Transaction::sentence)
    }
}
