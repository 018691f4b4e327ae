//! One transaction's connection to its keeper.

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use sxn_api::client::Client;
use sxn_api::keeper::{self, Channel, Reply, Request};
use sxn_api::methods::BeginTransaction;
use sxn_api::text::shown;
use sxn_api::tx::{State, Transaction, WAIT_SECONDS};

use crate::{Error, Options};

/// Dropping it aborts.
pub struct Session {
    keeper: Channel,
    id: String,
    /// It is a part of the `sxnctl tx` that this process runs in.
    is_nested: bool,
    /// A child of `fork` has a copy, which is not its own.
    pid: u32,
}

/// What one try leaves for the next.
#[derive(Default)]
pub struct Tries {
    pub left: u32,
    last: Option<String>,
    can_go_on: bool,
}

fn run_dir() -> PathBuf {
    crate::c::trusted_variable(c"SXN_RUN_DIR").unwrap_or(sxn_api::RUN_DIR.into()).into()
}

impl Tries {
    pub fn new(left: u32) -> Self {
        Self { left, ..Self::default() }
    }

    /// Whether the last has lost a conflict, and another is to follow.
    pub fn go_on(&mut self) -> bool {
        let goes_on = std::mem::take(&mut self.can_go_on) && self.left != 0;
        self.left -= u32::from(goes_on);
        goes_on
    }
}

pub(crate) fn strict_inside() -> Error {
    Error::new(Errno::EINVAL, "a transaction inside another cannot be strict by itself")
}

impl Session {
    /// Also gives the root of its view, unless the process has that for its own already.
    pub fn begin(options: Options, tries: &mut Tries) -> Result<(Self, Option<OwnedFd>), Error> {
        let run_dir = run_dir();
        if let Some(id) = keeper::surrounding(&run_dir)? {
            if options.strict {
                return Err(strict_inside());
            }
            let mut session = Self::connect(&run_dir, id, true)?;
            return session.ask(&Request::Join).map(|_| (session, None));
        }
        let request = BeginTransaction {
            name: None,
            program: std::env::current_exe()
                .ok()
                .and_then(|program| program.file_name().map(shown)),
            passthrough: Vec::new(),
            no_sync: options.no_sync,
            no_undo: true,
            strict: options.strict,
            priority: 0,
            wait_seconds: options.wait.then_some(WAIT_SECONDS),
            again: tries.last.take(),
            library: true,
            thread: Some(nix::unistd::gettid().as_raw() as u32),
        };
        let id = Client::connect(&run_dir, None)?.call(&request)?.transaction.id;
        let mut session = Self::connect(&run_dir, id, false)?;
        session.ask(&Request::Open)?;
        let root = session
            .keeper
            .descriptors
            .pop()
            .ok_or(Error::new(Errno::EMFILE, "there is no room for a descriptor"))?;
        Ok((session, Some(root)))
    }

    fn connect(run_dir: &Path, id: String, is_nested: bool) -> Result<Self, Error> {
        let keeper = Channel::new(UnixStream::connect(keeper::socket(run_dir, &id))?);
        Ok(Self { keeper, id, is_nested, pid: std::process::id() })
    }

    fn ask(&mut self, request: &Request) -> Result<Reply, Error> {
        let gone = || {
            format!(
                "the keeper of transaction {} has gone; recovery finishes the commit or drops it",
                self.id
            )
        };
        _ = self.keeper.send(request);
        loop {
            match self.keeper.receive().map_err(|_| Error::new(Errno::ECONNRESET, gone()))? {
                Reply::Progress { .. } | Reply::Warning(_) => {}
                Reply::Refused(cause) => return Err(Error::new(Errno::EIO, cause)),
                reply => return Ok(reply),
            }
        }
    }

    fn end(&mut self, request: &Request, tries: &mut Tries) -> Result<Transaction, Error> {
        let Reply::Ended { transaction, .. } = self.ask(request)? else {
            return Err(Error::new(Errno::EIO, "its keeper has not ended it"));
        };
        tries.last = Some(transaction.id.clone());
        tries.can_go_on = transaction.can_be_retried();
        Ok(*transaction)
    }

    pub fn check_owner(&self) -> Result<(), Error> {
        let not_own =
            || Error::new(Errno::EPERM, "only the process that has begun a transaction can end it");
        (self.pid == std::process::id()).then_some(()).ok_or_else(not_own)
    }

    pub fn commit(mut self, tries: &mut Tries) -> Result<(), Error> {
        self.check_owner()?;
        if self.is_nested {
            return self.ask(&Request::Leave { after: Vec::new() }).map(drop);
        }
        let ended = self.end(
            if tries.left == 0 { &Request::Commit } else { &Request::CommitPatiently },
            tries,
        )?;
        match ended.state {
            State::Applied => Ok(()),
            State::Aborted if ended.conflict => Err(Error::new(Errno::ECANCELED, ended.sentence())),
            State::Aborted => Err(Error::new(Errno::EIO, ended.sentence())),
            _ => Err(Error::new(Errno::EINPROGRESS, ended.sentence())),
        }
    }

    /// Gives the conflict that it had lost anyway, which may be why the caller gives up.
    pub fn abort(mut self, tries: &mut Tries) -> Option<Error> {
        if self.is_nested || self.check_owner().is_err() {
            return None;
        }
        let ended =
            self.end(&Request::Fail { cause: "its program gave it up".into() }, tries).ok()?;
        ended.conflict.then(|| Error::new(Errno::ECANCELED, ended.sentence()))
    }
}

impl Drop for Session {
    /// A child's copy of the socket must not keep the transaction open.
    fn drop(&mut self) {
        if self.check_owner().is_ok() {
            _ = self.keeper.stream().shutdown(std::net::Shutdown::Both);
        }
    }
}

/// Runs `attempt` until it has not lost a conflict, or has no tries left.
pub fn repeat<T, E>(
    retries: u32,
    mut attempt: impl FnMut(&mut Tries) -> Result<T, E>,
) -> Result<T, E> {
    let mut tries = Tries::new(retries);
    loop {
        let outcome = attempt(&mut tries);
        if !tries.go_on() {
            return outcome;
        }
    }
}
