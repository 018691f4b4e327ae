//! What every command has: the global options, and the way to the daemon.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use sxn_api::client::{self, Client};
use sxn_api::event::Event;
use sxn_api::methods::{Changes, GetEvents, Method};

use crate::output;

/// After this a daemon counts as hung.
const DAEMON_TIMEOUT: Duration = Duration::from_secs(15);
/// A change may have to wait for the kernel's verifier.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Clone, Copy, PartialEq)]
pub enum Exit {
    Success,
    Failure,
    Invalid,
    NotRunning,
    NotEnforced,
    /// That of a command that sxnctl has run, or 125 to 127 as `env` uses them.
    Command(u8),
}

impl Exit {
    pub fn code(self) -> u8 {
        match self {
            Self::Success => 0,
            Self::Failure => 1,
            Self::Invalid => 2,
            Self::NotRunning => 3,
            Self::NotEnforced => 4,
            Self::Command(code) => code,
        }
    }
}

#[derive(clap::Args)]
pub struct Context {
    /// Print JSON; for a stream, one object per line
    #[arg(long, global = true)]
    pub json: bool,
    /// Where sxnd keeps its socket
    #[arg(long, global = true, value_name = "DIR", env = "SXN_RUN_DIR", default_value = sxn_api::RUN_DIR)]
    pub run_dir: PathBuf,
}

/// For the commands that go to the kernel themselves when no daemon answers.
pub fn require_root() -> Result<()> {
    ensure!(nix::unistd::geteuid().is_root(), "permission denied: this is for root");
    Ok(())
}

impl Context {
    pub fn connect(&self, timeout: Option<Duration>) -> Result<Client, client::Error> {
        Client::connect(&self.run_dir, timeout)
    }

    pub fn call<M: Method>(&self, method: &M) -> Result<M::Reply, client::Error> {
        self.connect(Some(DAEMON_TIMEOUT))?.call(method)
    }

    /// `None` when no daemon answers.
    pub fn try_call<M: Method>(&self, method: &M) -> Result<Option<M::Reply>> {
        match self.call(method) {
            Err(error) if error.is_absence() => Ok(None),
            reply => Ok(Some(reply?)),
        }
    }

    /// For what can take long.
    pub fn change<M: Method>(&self, method: &M) -> Result<M::Reply> {
        Ok(self.connect(Some(CHANGE_TIMEOUT))?.call(method)?)
    }

    /// Gives each event to `take`.
    pub fn events(
        &self,
        request: &GetEvents,
        mut take: impl FnMut(Event) -> Result<()>,
    ) -> Result<()> {
        let timeout = (!request.follow).then_some(CHANGE_TIMEOUT);
        for page in self.connect(timeout)?.stream(request)? {
            page?.events.into_iter().try_for_each(&mut take)?;
        }
        Ok(())
    }

    pub fn show(&self, changes: &Changes) -> Result<Exit> {
        if self.json {
            output::json(changes)?;
        } else {
            changes.warnings.iter().for_each(|warning| output::warn(warning));
            for change in &changes.changes {
                say!("{}", output::lines(change));
            }
        }
        Ok(Exit::Success)
    }
}
