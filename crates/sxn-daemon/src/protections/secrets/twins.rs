//! Keeps a tracer running while a policy wants twins.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use sxn_api::keeper::Channel;
use sxn_api::secrets::Twin;
use sxn_common::secrets::Word;
use sxn_common::secrets::pair::State;
use tokio::sync::Mutex;

use super::labels::Labels;
use super::tracer::Order;
use crate::launcher;
use crate::stall::{self, in_background};

const LAUNCHER: &str = "twin.sock";
const TRACER_START_TIMEOUT: Duration = Duration::from_secs(20);
/// After a tracer has failed to start.
const RETRY_PAUSE: Duration = Duration::from_secs(60);

/// The tracer exits when this is dropped.
pub struct Twins {
    launcher: PathBuf,
    /// The tracer and its latest order. The lock is held while it is given another.
    tracer: Mutex<Option<(Channel, Order)>>,
    wanted: RefCell<Option<Order>>,
    failure: RefCell<Option<(Instant, String)>>,
}

fn is_alive(tracer: &Channel) -> bool {
    recv(tracer.stream(), &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT).err()
        == Some(Errno::AGAIN)
}

/// Gives the order to `tracer`, or to a new one.
fn give(order: &Order, tracer: Option<Channel>, launcher: &Path) -> Result<Channel> {
    let mut tracer = match tracer {
        Some(tracer) => tracer,
        None => launcher::start(launcher, "trace").context("cannot start the tracer")?,
    };
    tracer.stream().set_read_timeout(Some(TRACER_START_TIMEOUT))?;
    tracer.stream().set_write_timeout(Some(TRACER_START_TIMEOUT))?;
    let answer = tracer.send(order).and_then(|()| tracer.receive::<Result<(), String>>());
    answer.context("the tracer does not answer")?.map_err(anyhow::Error::msg)?;
    Ok(tracer)
}

/// The processes that the tracer has taken on.
pub fn pairs(labels: &Labels) -> Vec<Twin> {
    if !labels.word(Word::Tracer).is_ok_and(|pid| pid != 0) {
        return Vec::new();
    }
    let mut twins = Vec::new();
    for pair in labels.pairs.iter() {
        match State::from_number(pair.state.load(SeqCst) as u32) {
            None | Some(State::Clean) => {}
            Some(state) => {
                twins.push(Twin { pid: pair.pid.load(SeqCst) as u32, state: state.word().into() });
            }
        }
    }
    twins
}

impl Twins {
    pub fn new(run_dir: &Path) -> Rc<Self> {
        Rc::new(Self {
            launcher: run_dir.join(LAUNCHER),
            tracer: Mutex::new(None),
            wanted: RefCell::new(None),
            failure: RefCell::new(None),
        })
    }

    /// `None` if no policy wants twins. A new order is tried at once, whatever became of the last.
    pub fn want(&self, order: Option<Order>) {
        if self.wanted.replace(order.clone()) != order {
            self.failure.take();
        }
    }

    /// Whether [`Self::follow`] has nothing to do or to wait for.
    pub fn is_settled(&self) -> bool {
        self.tracer.try_lock().is_ok_and(|tracer| !self.has_work(&tracer))
    }

    fn has_work(&self, tracer: &Option<(Channel, Order)>) -> bool {
        let running =
            tracer.as_ref().filter(|(tracer, _)| is_alive(tracer)).map(|(_, order)| order);
        let failure = self.failure.borrow();
        let is_paused = failure.as_ref().is_some_and(|(time, _)| time.elapsed() < RETRY_PAUSE);
        running != self.wanted.borrow().as_ref() && !is_paused
    }

    /// Starts, instructs or ends the tracer. [`Self::problem`] tells how that went.
    pub async fn follow(self: Rc<Self>) {
        let mut tracer = self.tracer.lock().await;
        if !self.has_work(&tracer) {
            return;
        }
        let running = tracer.take().map(|(tracer, _)| tracer).filter(is_alive);
        let Some(order) = self.wanted.borrow().clone() else { return };
        let launcher = self.launcher.clone();
        let given = in_background(move || {
            let work = move || give(&order, running, &launcher).map(|channel| (channel, order));
            stall::limit("the tracer", 2 * TRACER_START_TIMEOUT, work)?
        });
        match given.await {
            Ok(given) => {
                *tracer = Some(given);
                self.failure.take();
            }
            Err(error) => _ = self.failure.replace(Some((Instant::now(), format!("{error:#}")))),
        }
    }

    pub fn problem(&self) -> Option<String> {
        let failure = self.failure.borrow();
        let (_, cause) = failure.as_ref()?;
        Some(format!("there are no twins, so taint alone decides: {cause}"))
    }
}
