//! The tracer's hold on a process: parking its other threads, and letting all of it go again.

use std::fs;
use std::rc::Rc;
use std::time::Duration;

use nix::libc;
use sxn_common::secrets::pair::{Obstacle, State};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use crate::Tracer;
use crate::end::{Outcome, end};
use crate::seat::{Seat, Touch};
use crate::tracee::{Place, STOP_TIMEOUT, Tracee};

const MOST_THREADS: usize = 256;
/// For how long a place tells a process that has yet to read its secret that it gets no twin.
const LINGER: (u32, Duration) = (50, Duration::from_millis(100));

pub struct Hold {
    pub tracer: Rc<Tracer>,
    pub seat: Seat,
    pub original: Tracee,
    pub parked: Vec<Tracee>,
    pub is_tainted: bool,
    /// Whether the vDSO's clocks have been made into calls in memory that is its alone.
    pub owns_clocks: bool,
}

/// Only a thread that has stopped can be let go.
pub async fn let_go(mut tracee: Tracee) {
    _ = tracee.halt().await;
}

impl Hold {
    pub fn new(tracer: Rc<Tracer>, seat: Seat, original: Tracee) -> Self {
        Self { tracer, seat, original, parked: Vec::new(), is_tainted: false, owns_clocks: false }
    }

    /// What it has read since the last look.
    pub fn take_touch(&mut self) -> Option<Touch> {
        self.seat.take_touch().inspect(|_| self.is_tainted = true)
    }

    pub async fn park(&mut self) -> Outcome {
        let pid = self.original.pid;
        loop {
            let known = self.parked.len();
            for entry in fs::read_dir(format!("/proc/{pid}/task"))? {
                let tid = entry?.file_name().to_string_lossy().parse()?;
                if tid == self.original.tid || self.parked.iter().any(|thread| thread.tid == tid) {
                    continue;
                }
                match Tracee::seize(&self.tracer, pid, tid) {
                    Ok(thread) if self.parked.len() < MOST_THREADS => self.parked.push(thread),
                    Err(error) if error.obstacle != Obstacle::Debugger => {}
                    other => {
                        self.parked.extend(other.ok());
                        return end(Obstacle::Threads, "a thread cannot be parked");
                    }
                }
            }
            if self.parked.len() == known {
                self.parked.retain(|thread| thread.place != Place::Gone);
                return Ok(());
            }
            for thread in &mut self.parked[known..] {
                if timeout(STOP_TIMEOUT, thread.halt()).await.is_err() {
                    return end(Obstacle::Threads, "a thread does not stop");
                }
            }
        }
    }

    /// Its twin has gone. Only a process that is stopped can be cured.
    pub async fn release(mut self, outcome: Outcome<State>) {
        let outcome = outcome
            .and_then(|state| if state == State::Clean { Ok(()) } else { self.seat.enter(state) });
        if let Err(end) = &outcome {
            self.seat.diverge(end.obstacle);
        }
        if self.tracer.is_verbose.get() {
            let cause =
                outcome.as_ref().map_or_else(ToString::to_string, |()| "it is clean".into());
            eprintln!("sxnd: process {} goes on without a twin; {cause}", self.original.pid);
        }
        let is_there = self.original.halt().await.is_ok();
        self.take_touch();
        if is_there {
            self.original.settle();
            if let Some(twin) = self.original.hidden_child {
                let flags = (libc::__WALL | libc::WNOHANG) as u64;
                _ = self.original.inject(libc::SYS_wait4, &[twin as u64, 0, flags]).await;
            }
            if self.owns_clocks {
                _ = self.original.restore_clocks();
            }
        }
        let Self { seat, original, parked, is_tainted, .. } = self;
        let seat = (is_there && outcome.is_err() && !is_tainted).then_some(seat);
        drop(original);
        parked.into_iter().for_each(|thread| _ = spawn_local(let_go(thread)));
        if let Some(seat) = seat {
            linger(seat).await;
        }
    }
}

/// Were its place freed at once, the process would only be captured again.
pub async fn linger(seat: Seat) {
    for _ in 0..LINGER.0 {
        if crate::sys::send_signal(seat.pid(), 0).is_err() {
            return;
        }
        sleep(LINGER.1).await;
    }
}
