//! Runs a process to its next call, then its twin, and compares the two.

mod children;
mod inputs;
mod memory;
mod outputs;
mod signals;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use nix::libc;
use sxn_common::secrets::pair::{Obstacle, State};
use sxn_proc::Fields;
use tokio::time::timeout;

pub use self::memory::check as check_memory;
use crate::end::{Outcome, end};
use crate::hold::Hold;
use crate::replay::Kind;
use crate::request::Request;
use crate::seat::Touch;
use crate::sys::{Order, Registers};
use crate::tracee::{Place, STOP_TIMEOUT, Stop, Tracee, is_restart};

/// How often it is seen whether a thread has come to wait while the others are parked.
const GLANCE: Duration = Duration::from_millis(20);
/// The twin may take so many times as long as its process, and [`STOP_TIMEOUT`] more.
const SLOWNESS: u32 = 10;

/// A device and an inode.
type Object = (u64, u64);

pub struct Lockstep {
    hold: Hold,
    twin: Tracee,
    began: Instant,
    /// It runs in its parent's memory, after a `vfork`.
    is_lodger: bool,
    /// The process's registers when it left its latest call, if the twin stands at the same point.
    meeting: Option<Registers>,
    /// The calls since it last read anything labelled, and the last page that was found to differ.
    quiet: u64,
    witness: Option<u64>,
    /// The descriptors of labelled files that it has read, and the files that it has mapped.
    sources: BTreeMap<u64, (Object, Touch)>,
    mapped: BTreeSet<(u32, u64)>,
    /// Where it has written what its twin has not, with the label's key for a stream.
    targets: BTreeMap<Object, Option<u64>>,
}

impl Lockstep {
    pub fn new(hold: Hold, twin: Tracee) -> Self {
        let began = Instant::now();
        Self {
            hold,
            twin,
            began,
            is_lodger: false,
            meeting: None,
            quiet: 0,
            witness: None,
            sources: Default::default(),
            mapped: Default::default(),
            targets: Default::default(),
        }
    }

    /// For a twin that has just been copied from its process.
    pub async fn begin(mut self) {
        match self.isolate_twin().await {
            Ok(()) => self.run().await,
            Err(end) => self.conclude(Err(end)).await,
        }
    }

    async fn isolate_twin(&mut self) -> Outcome {
        let twin = &mut self.twin;
        twin.make(libc::SYS_close_range, &[0, u32::MAX.into()]).await?;
        twin.make(libc::SYS_setsid, &[]).await?;
        twin.make(libc::SYS_prctl, &[libc::PR_SET_NAME as u64, twin.name_address()]).await?;
        self.unshare_memory().await
    }

    async fn run(mut self) {
        let outcome = self.go_on().await;
        self.conclude(outcome).await;
    }

    async fn conclude(mut self, outcome: Outcome<State>) {
        self.hold.seat.revoke();
        self.twin.kill().await;
        self.hold.release(outcome).await;
    }

    async fn go_on(&mut self) -> Outcome<State> {
        self.hold.seat.enter(State::Paired)?;
        self.hold.original.settle();
        loop {
            let start = Instant::now();
            self.advance_original().await?;
            timeout(STOP_TIMEOUT + SLOWNESS * start.elapsed(), self.advance_twin())
                .await
                .or_else(|_| end(Obstacle::Timeout, "the twin makes no call"))??;
            if let Some(state) = self.take_call().await? {
                return Ok(state);
            }
        }
    }

    /// Its next stop, unless parked threads or a signal have waited too long.
    async fn next(&mut self) -> Outcome<Stop> {
        let start = Instant::now();
        let Hold { original, parked, .. } = &mut self.hold;
        while !parked.is_empty() || original.has_deferred() {
            if !parked.is_empty() && self.began.elapsed() > STOP_TIMEOUT {
                return end(Obstacle::Threads, "its threads have been parked for too long");
            } else if start.elapsed() > STOP_TIMEOUT {
                return end(Obstacle::Timeout, "a signal waits for its next call");
            }
            match timeout(GLANCE, original.next()).await {
                Ok(stop) => return stop,
                Err(_)
                    if !parked.is_empty()
                        && Fields::status(original.tid)?.word("State") == Some("S") =>
                {
                    return end(Obstacle::Threads, "it waits while its threads are parked");
                }
                Err(_) => {}
            }
        }
        original.next().await
    }

    async fn advance_original(&mut self) -> Outcome {
        loop {
            self.hold.original.resume(Order::Step)?;
            match self.next().await? {
                Stop::Entry if Request::kind(&self.hold.original) != Some(Kind::Own) => {
                    return Ok(());
                }
                Stop::Signal(signal) => self.take_signal(signal).await?,
                _ => self.meeting = None,
            }
        }
    }

    async fn advance_twin(&mut self) -> Outcome {
        let twin = &mut self.twin;
        while twin.place != Place::Called {
            twin.resume(Order::Emulate)?;
            match twin.next().await? {
                Stop::Entry if Request::kind(twin) == Some(Kind::Own) => _ = twin.perform().await?,
                Stop::Signal(signal) if twin.is_fault(signal)? => {
                    return end(Obstacle::Diverged, "the twin has faulted");
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Both are at a call. Gives the state in which the pair has ended, if it has.
    async fn take_call(&mut self) -> Outcome<Option<State>> {
        let original = &self.hold.original;
        let twin = &self.twin;
        // The twin has not left the call that the kernel now takes up again.
        let call = match original.registers.orig_rax as i64 {
            libc::SYS_restart_syscall => twin.registers.orig_rax as i64,
            call => call,
        };
        let ours = Request::of(original, call)?;
        let theirs = Request::of(twin, twin.registers.orig_rax as i64)
            .ok()
            .filter(|theirs| ours.is_like(theirs));
        self.hold.original.undefer()?;
        if theirs.is_some() && self.is_time_to_compare(&ours) && self.agree()? {
            return Ok(Some(State::Retired));
        }
        match (ours.kind, theirs) {
            (Kind::Writes | Kind::Transfers { .. }, theirs) => {
                return self.output(&ours, theirs.as_ref()).await;
            }
            (_, None) => {
                let theirs = self.twin.registers.orig_rax;
                return end(
                    Obstacle::Diverged,
                    format_args!("it makes call {call}, and the twin {theirs}"),
                );
            }
            (Kind::Exits, _) => {
                return end(Obstacle::Threads, "it exits, or one of its threads does");
            }
            (Kind::Executes, Some(theirs)) => return self.execute(&ours, &theirs).await,
            (Kind::Forks, _) => self.fork(&ours).await?,
            (Kind::Reads(offset), Some(theirs)) => self.read(&ours, &theirs, offset).await?,
            (Kind::Maps, Some(theirs)) => self.map(&ours, &theirs).await?,
            (Kind::Both, _) => {
                self.make_plain_call().await?;
                self.twin.perform().await?;
            }
            (Kind::Plain | Kind::Own, Some(theirs)) => {
                let result = self.make_plain_call().await?;
                self.answer(&ours, &theirs, result)?;
            }
        }
        Ok(None)
    }

    /// Lets the process make its call. Gives the result, and what it has read that is labelled.
    async fn make_call(&mut self) -> Outcome<(i64, Option<Touch>)> {
        self.hold.original.resume(Order::Step)?;
        self.next().await?;
        self.meeting = Some(self.hold.original.registers);
        let touch = self.hold.take_touch();
        self.quiet = if touch.is_some() { 0 } else { self.quiet + 1 };
        self.hold.seat.check().map(|()| (self.hold.original.result(), touch))
    }

    async fn make_plain_call(&mut self) -> Outcome<i64> {
        match self.make_call().await? {
            (result, None) => Ok(result),
            _ => end(Obstacle::Unsupported, "it has met a label in a call that does not read"),
        }
    }

    /// An interrupted twin stays in its call until it is known whether a handler runs.
    fn answer(&mut self, ours: &Request, theirs: &Request, result: i64) -> Outcome {
        ours.share_results(&self.hold.original, theirs, &self.twin, result)?;
        if is_restart(result) { Ok(()) } else { self.twin.answer(result) }
    }

    /// Comparing is dear, so it gets rarer for as long as nothing new is read.
    fn is_time_to_compare(&self, call: &Request) -> bool {
        let is_last_of_thread = call.kind == Kind::Exits && !self.hold.parked.is_empty();
        let is_due =
            self.quiet >= 2 && (self.quiet.is_power_of_two() || self.quiet.is_multiple_of(128));
        self.hold.is_tainted && !self.is_lodger && (is_due || is_last_of_thread)
    }
}
