//! Starts keepers, and keeps those at hand that libraries have used.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use sxn_api::keeper::Channel;
use sxn_api::tx::Transaction;
use sxn_tx::journal::Name;
use sxn_tx::protocol::{Begin, Order};

use crate::{Options, launcher};

const LAUNCHER: &str = "tx.sock";
/// For how long a keeper waits for another transaction.
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);

/// A keeper that a library has used. It exits when this is dropped.
struct Pooled {
    channel: Channel,
    /// Of its latest transaction.
    id: String,
    /// When that was last seen open.
    last_used: Instant,
}

#[derive(Default)]
pub struct Pool(Vec<Pooled>);

fn answer(keeper: &mut Channel) -> Result<()> {
    let answer: Result<(), String> = keeper.receive().context("the keeper has gone")?;
    answer.map_err(anyhow::Error::msg)
}

/// Has `idle`, or if that has gone a new keeper, begin a transaction or else recover. Gives the
/// keeper once it has. Not for the main thread.
pub fn order(options: &Options, begin: Option<Begin>, idle: Option<Channel>) -> Result<Channel> {
    let whole = |path: &Path| std::path::absolute(path).map(Name);
    let order =
        Order { state_dir: whole(&options.state_dir)?, run_dir: whole(&options.run_dir)?, begin };
    let mut keeper = match idle {
        Some(idle) if idle.send(&order).is_ok() => idle,
        _ => {
            let started = launcher::start(&options.run_dir.join(LAUNCHER), "tx-keep");
            let keeper = started.context("cannot start a keeper")?;
            keeper.send(&order)?;
            keeper
        }
    };
    answer(&mut keeper)?;
    Ok(keeper)
}

impl Pool {
    pub fn add(&mut self, channel: Channel, id: String) -> Result<()> {
        channel.stream().set_nonblocking(true)?;
        self.0.push(Pooled { channel, id, last_used: Instant::now() });
        Ok(())
    }

    /// One that has said that it is ready for more.
    pub fn take(&mut self) -> Option<Channel> {
        let index = self.0.iter_mut().rposition(|keeper| answer(&mut keeper.channel).is_ok())?;
        let channel = self.0.remove(index).channel;
        channel.stream().set_nonblocking(false).ok()?;
        Some(channel)
    }

    pub fn tend(&mut self, open: &BTreeMap<String, Transaction>) {
        for keeper in self.0.iter_mut().filter(|keeper| open.contains_key(&keeper.id)) {
            keeper.last_used = Instant::now();
        }
        self.0.retain(|keeper| keeper.last_used.elapsed() < IDLE_TIMEOUT);
    }
}
