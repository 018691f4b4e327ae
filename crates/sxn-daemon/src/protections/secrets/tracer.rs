//! The tracer's process. It ends with its daemon, and its twins with it.

use std::fs::File;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::mpsc::{RecvTimeoutError::Timeout, Sender, channel};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use aya::maps::{Array, MapData};
use nix::sys::signal::{SigSet, Signal};
use serde::{Deserialize, Serialize};
use sxn_api::keeper::Channel;
use sxn_common::secrets::Word;
use sxn_host::journal::{self, Priority};
use sxn_twin::{Scrubber, Tracer};
use tokio::task::{LocalSet, spawn_local};

use crate::bpf::Ring;
use crate::bpf::mapped::Mapped;
use crate::bpf::tables::open;
use crate::sys::readable;

/// So many scrubbers run at once.
const SCRUBBERS: usize = 4;
const HEARTBEAT: Duration = Duration::from_secs(20);

/// Each is answered with a `Result<(), String>`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Order {
    /// The pins of the pairs, of the kernel's calls for the tracer, and of the words.
    pub pins: [PathBuf; 3],
    pub scrubbers: Vec<Scrubber>,
    pub is_verbose: bool,
}

pub fn serve(mut daemon: Channel) -> Result<()> {
    // Its memory holds secrets.
    nix::sys::prctl::set_dumpable(false)?;
    SigSet::from(Signal::SIGCHLD).thread_block()?;
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(SCRUBBERS)
        .build()?;
    if let Err(error) = LocalSet::new().block_on(&runtime, trace(&mut daemon)) {
        // If the daemon has gone, nobody needs to know.
        _ = daemon.send(&Err::<(), _>(format!("{error:#}")));
    }
    std::process::exit(0)
}

/// A tracee's page can be on a filesystem that does not answer. Every other pair would wait with
/// it, so the tracer ends if it has not reported here for two beats.
fn watchdog() -> Result<Sender<()>> {
    let (alive, beats) = channel();
    thread::Builder::new().spawn(move || {
        while let outcome @ (Ok(()) | Err(Timeout)) = beats.recv_timeout(2 * HEARTBEAT) {
            if outcome.is_err() {
                journal::log(Priority::Error, "sxnd: the tracer is stuck, and gives up its twins");
                std::process::exit(1);
            }
        }
    })?;
    Ok(alive)
}

async fn trace(daemon: &mut Channel) -> Result<()> {
    let mut order: Order = daemon.receive()?;
    let [pairs, captures, words] = order.pins.clone();
    // An earlier tracer may be on its way out.
    let lock = File::open(pairs.parent().context("a pin has no directory")?)?;
    lock.lock()?;
    let pairs: &Mapped<_> = Box::leak(Box::new(Mapped::open(&pairs)?));
    let tracer = Tracer::new(pairs, vec!["/proc/self/exe".into(), "scrub".into()])?;
    let mut captures = Ring::open(&captures)?;
    open::<Array<MapData, u64>>(&words)?.set(
        Word::Tracer as u32,
        u64::from(std::process::id()),
        0,
    )?;
    let called = readable(captures.descriptor()?)?;
    let mut collector = spawn_local(tracer.clone().collect());
    let ordered = readable(daemon.stream().as_fd().try_clone_to_owned()?)?;
    let alive = watchdog()?;
    let mut beats = tokio::time::interval(HEARTBEAT);
    loop {
        tracer.configure(order.scrubbers, order.is_verbose);
        daemon.send(&Ok::<_, String>(()))?;
        order = loop {
            tokio::select! {
                _ = beats.tick() => alive.send(())?,
                ended = &mut collector => return Ok(ended??),
                ready = called.readable() => {
                    ready?.clear_ready();
                    captures.drain(usize::MAX, |place| {
                        tracer.capture(u32::from_ne_bytes(place.try_into()?) as usize);
                        anyhow::Ok(())
                    })?;
                }
                ready = ordered.readable() => {
                    ready?.clear_ready();
                    // A pair that were dropped halfway through a step would be worse off than one
                    // that is left.
                    break daemon.receive().unwrap_or_else(|_| std::process::exit(0));
                }
            }
        };
    }
}
