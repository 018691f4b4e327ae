//! Twins. A process that reads a secret gets a copy that reads the secret's shadow, and the two run
//! in lockstep. Output that is the same in both does not depend on the secret.
//!
//! The twin makes no call but those for its own memory and signal handlers, and is never given a
//! byte of the secret. The kernel has tainted the process all the same, so whatever fails here only
//! blocks more.

mod areas;
mod capture;
mod end;
mod hold;
mod lockstep;
mod padding;
mod readers;
mod replay;
mod request;
pub mod scrubber;
mod seat;
mod shadows;
mod stops;
mod streams;
mod substitute;
#[allow(unsafe_code)]
mod sys;
mod tracee;
mod vdso;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::atomic::AtomicU64;

use sxn_common::secrets::pair::Pair;

use crate::seat::{Seat, Seats};
pub use crate::shadows::Scrubber;
use crate::shadows::Shadows;
use crate::stops::Stops;
use crate::streams::Streams;
use crate::vdso::Vdso;

/// All pairs run as tasks of one thread, since ptrace binds a tracee to a thread.
pub struct Tracer {
    seats: Seats,
    stops: Stops,
    shadows: Shadows,
    streams: RefCell<Streams>,
    /// The processes that [`readers`] has hold of for a moment.
    roused: RefCell<BTreeSet<i32>>,
    vdso: Vdso,
    /// Whether it says why each pair has ended.
    is_verbose: Cell<bool>,
}

impl Tracer {
    /// `scrub` is the command that runs [`scrubber::built_in`]. No other tracer may be using
    /// `pairs`.
    pub fn new(pairs: &'static [Pair<AtomicU64>], scrub: Vec<String>) -> anyhow::Result<Rc<Self>> {
        Ok(Rc::new(Self {
            seats: Seats::emptied(pairs),
            stops: Stops::default(),
            shadows: Shadows::new(scrub),
            streams: RefCell::default(),
            roused: RefCell::default(),
            vdso: Vdso::own()?,
            is_verbose: Cell::new(false),
        }))
    }

    pub fn configure(&self, scrubbers: Vec<Scrubber>, is_verbose: bool) {
        self.shadows.configure(scrubbers);
        self.is_verbose.set(is_verbose);
    }

    /// Takes on the process for which the kernel has called.
    pub fn capture(self: &Rc<Self>, place: usize) {
        if let Some(seat) = Seat::called(self, place) {
            tokio::task::spawn_local(capture::run(self.clone(), seat));
        }
    }

    /// Hands the tracees' stops to their pairs, until it fails. It has to be a local task, and every
    /// thread must have SIGCHLD blocked.
    pub async fn collect(self: Rc<Self>) -> std::io::Result<()> {
        self.stops.collect().await
    }
}
