//! Decides whether a transaction may begin, and has it begun.

use std::cell::RefCell;

use anyhow::{Context, Result, bail};
use jiff::Timestamp;
use sxn_api::methods::BeginTransaction;
use sxn_api::text::printable;
use sxn_api::tx::{LONGEST_WAIT_SECONDS, Transaction};
use sxn_api::varlink::{ErrorKind, Refusal};
use sxn_common::limits::TRANSACTIONS;
use sxn_host::clock;
use sxn_policy::host::Host;
use sxn_tx::journal::Name;
use sxn_tx::protocol::{Begin, Terms};
use sxn_tx::undo::expiry::Limits;

use super::{Transactions, commits, keepers};
use crate::peer::Peer;
use crate::policies::Desired;
use crate::stall::in_background;

/// Of one ordinary user, and of all together.
const PER_USER: usize = 4;
const ALL_USERS: usize = 16;
const NAME_BYTES: usize = 63;
const PASSTHROUGH: usize = 256;
/// So many of the latest transactions can be tried again with their age.
const BIRTHS: usize = 1024;

pub struct Birth {
    id: String,
    uid: u32,
    /// When its first try began.
    time: u64,
}

fn check_rights(request: &BeginTransaction, uid: u32, desired: &Desired) -> Result<()> {
    let denied = |message: &str| {
        ErrorKind::PermissionDenied.because(format!("permission denied: {message}"))
    };
    if uid == 0 {
        return Ok(());
    }
    let mut users = desired.settings.config.tx_users.iter();
    if !users.any(|user| desired.facts.user(user) == Some(uid)) {
        bail!(denied("transactions are for root, and for those in [tx] users in sxnd.toml"));
    }
    if request.priority != 0 || request.wait_seconds.is_some() {
        bail!(denied("only root can give a transaction a priority, or have others wait for it"));
    }
    Ok(())
}

fn is_plain_name(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-+@".contains(&byte);
    name.bytes().all(is_allowed) && (1..=NAME_BYTES).contains(&name.len())
}

fn is_below_root(text: &str) -> bool {
    let path = Name::from(text.to_owned());
    path.is_absolute() && path.parent().is_some() && path.iter().all(|name| name != "..")
}

fn check_terms(request: &BeginTransaction) -> Result<(), Refusal> {
    let invalid = |parameter, message: &str| Err(Refusal::invalid_parameter(parameter, message));
    if let Some(name) = &request.name {
        if !is_plain_name(name) {
            let rule =
                format!("a transaction's name is 1 to {NAME_BYTES} of A-Z a-z 0-9 . _ - + @");
            return invalid("name", &rule);
        }
        if request.library {
            return invalid("name", "a library's transaction has no name");
        }
    }
    if request.passthrough.len() > PASSTHROUGH {
        return invalid(
            "passthrough",
            &format!("at most {PASSTHROUGH} paths can be passed through"),
        );
    }
    if !request.passthrough.iter().all(|path| is_below_root(path)) {
        return invalid(
            "passthrough",
            "what is passed through is an absolute path, and not all of /",
        );
    }
    if request.wait_seconds.is_some_and(|seconds| !(1..=LONGEST_WAIT_SECONDS).contains(&seconds)) {
        let rule = format!("others can be made to wait for 1 to {LONGEST_WAIT_SECONDS} seconds");
        return invalid("wait_seconds", &rule);
    }
    Ok(())
}

impl Transactions {
    fn check_room(&self, name: Option<&String>, uid: u32) -> Result<()> {
        let started = self.open.values().filter(|one| !self.starting.contains_key(&one.id));
        let all: Vec<_> = started.chain(self.starting.values()).collect();
        let own: Vec<_> = all.iter().filter(|one| one.uid == uid).collect();
        // Each user has their own names.
        if let Some(name) = name
            && own.iter().any(|one| one.name.as_ref() == Some(name))
        {
            bail!("there is a transaction {name} already");
        }
        let full = |message: String| ErrorKind::LimitReached.because(message);
        if all.len() >= TRANSACTIONS {
            bail!(full(format!("{TRANSACTIONS} transactions are open already")));
        }
        if uid != 0 && own.len() >= PER_USER {
            bail!(full(format!("a user may have {PER_USER} transactions open")));
        }
        if uid != 0 && all.iter().filter(|one| one.uid != 0).count() >= ALL_USERS {
            bail!(full(format!("ordinary users have {ALL_USERS} transactions open already")));
        }
        Ok(())
    }

    /// Gives the time of its first try, which is `again` if that is the id of one of its owner's.
    fn note_birth(&mut self, transaction: &Transaction, again: Option<&String>) -> u64 {
        let uid = transaction.uid;
        let earlier = self.births.iter().rfind(|one| Some(&one.id) == again && one.uid == uid);
        let time = earlier.map_or_else(clock::now, |earlier| earlier.time);
        if self.births.len() == BIRTHS {
            self.births.pop_front();
        }
        self.births.push_back(Birth { id: transaction.id.clone(), uid, time });
        time
    }

    /// Counts the transaction as starting, and gives the order for its keeper.
    fn admit(&mut self, request: BeginTransaction, peer: Peer, limits: Limits) -> Result<Begin> {
        self.follow()?;
        self.check_room(request.name.as_ref(), peer.uid)?;
        let shorten =
            |program: String| printable(program.chars().take(NAME_BYTES).collect::<String>());
        let transaction = Transaction {
            id: format!("{:012x}", sxn_host::control::random()? >> 16),
            name: request.name,
            program: request.program.map(shorten),
            uid: peer.uid,
            priority: request.priority,
            client_pid: peer.pid,
            began: Timestamp::now(),
            ..Transaction::default()
        };
        let terms = Terms {
            is_strict: request.strict,
            is_library: request.library,
            thread: request.thread,
            wait_seconds: request.wait_seconds.unwrap_or(0),
            born: self.note_birth(&transaction, request.again.as_ref()),
            undo: (!request.no_undo && !request.library).then_some(limits),
        };
        self.starting.insert(transaction.id.clone(), transaction.clone());
        let passthrough = request.passthrough.into_iter().map(Name::from).collect();
        Ok(Begin { transaction, passthrough, no_sync: request.no_sync, terms })
    }
}

pub async fn begin(
    transactions: &RefCell<Transactions>,
    request: BeginTransaction,
    peer: Peer,
    desired: &Desired,
) -> Result<Transaction> {
    check_rights(&request, peer.uid, desired)?;
    check_terms(&request)?;
    let is_library = request.library;
    let order = transactions.borrow_mut().admit(request, peer, commits::limits(desired))?;
    let id = order.transaction.id.clone();
    let options = transactions.borrow().options.clone();
    let idle = if is_library { transactions.borrow_mut().pool.take() } else { None };
    let keeper = in_background(move || keepers::order(&options, Some(order), idle)).await;

    let transactions = &mut *transactions.borrow_mut();
    transactions.starting.remove(&id);
    let followed = transactions.follow();
    let keeper = keeper.context("cannot begin a transaction")?;
    followed
        .with_context(|| format!("transaction {id} has begun, but its record cannot be read"))?;
    let transaction = transactions.open.get(&id).context("it has ended already")?.clone();
    if is_library {
        transactions.pool.add(keeper, id)?;
    }
    Ok(transaction)
}
