//! A fork makes a new pair. An exec that both ask for alike leaves nothing of a secret.

use nix::libc;
use sxn_common::secrets::pair::{Obstacle, State};
use sxn_proc::Fields;
use tokio::task::spawn_local;

use super::Lockstep;
use crate::end::{Outcome, end};
use crate::hold::Hold;
use crate::request::Request;
use crate::seat::Seat;
use crate::sys::Order;
use crate::tracee::{Stop, Tracee, arguments, is_restart};

const CLEAR_HANDLERS: u64 = 1 << 32;
const LODGES: u64 = (libc::CLONE_VM | libc::CLONE_VFORK) as u64;
const TELLS_CHILD: u64 = libc::CLONE_CHILD_SETTID as u64;
const HARMLESS: u64 =
    (libc::CSIGNAL | libc::CLONE_CHILD_CLEARTID) as u64 | TELLS_CHILD | CLEAR_HANDLERS;

/// The flags of the fork at which it stands, and where its child is to find its own tid.
fn terms(tracee: &Tracee) -> Outcome<(u64, u64)> {
    let [first, _, _, fourth, ..] = arguments(&tracee.registers);
    Ok(match tracee.registers.orig_rax as i64 {
        libc::SYS_fork => (0, 0),
        libc::SYS_vfork => (LODGES, 0),
        libc::SYS_clone => (first, fourth),
        _ => (tracee.word(first)?, tracee.word(first + 16)?),
    })
}

/// Lets it go on to the end of its call. No signal comes within one.
async fn finish(tracee: &mut Tracee) -> Outcome<i64> {
    while tracee.step().await? != Stop::Exit {}
    Ok(tracee.result())
}

impl Lockstep {
    pub(super) async fn fork(&mut self, ours: &Request) -> Outcome {
        let (flags, own_place) = terms(&self.hold.original)?;
        if flags & libc::CLONE_THREAD as u64 != 0 {
            return end(Obstacle::Threads, "it starts a thread");
        } else if ![0, LODGES].contains(&(flags & !HARMLESS)) {
            return end(
                Obstacle::Unsupported,
                format_args!("call {} with flags {flags:#x}", ours.call),
            );
        }
        let Stop::Forked(pid) = self.hold.original.step().await? else {
            let result = self.hold.original.result();
            self.meeting = Some(self.hold.original.registers);
            return if is_restart(result) { Ok(()) } else { self.twin.answer(result) };
        };
        // Whatever becomes of the twin, the process has to be seen out of its call.
        let paired = self.pair_child(pid, flags, own_place).await;
        let result = finish(&mut self.hold.original).await?;
        self.meeting = Some(self.hold.original.registers);
        paired?;
        finish(&mut self.twin).await?;
        self.twin.answer(result)
    }

    async fn pair_child(&mut self, pid: i32, flags: u64, own_place: u64) -> Outcome {
        let tracer = self.hold.tracer.clone();
        let is_lodger = flags & LODGES != 0;
        let child = self.hold.original.adopt(pid, false).await?;
        let twin = self.fork_twin(&child, flags, own_place).await;
        let Some(seat) = Seat::for_child(&tracer, pid) else {
            return twin.and_then(|_| end(Obstacle::Limit, "there is no place for its child"));
        };
        let twin =
            twin.and_then(|twin| seat.charge(Fields::status(pid)?.number("Uid")?).map(|()| twin));
        let hold = Hold {
            is_tainted: self.hold.is_tainted,
            owns_clocks: !is_lodger,
            ..Hold::new(tracer, seat, child)
        };
        match twin {
            Ok(twin) => {
                let sources = self.sources.clone();
                let mapped = self.mapped.clone();
                let targets = self.targets.clone();
                let pair = Self { is_lodger, sources, mapped, targets, ..Self::new(hold, twin) };
                spawn_local(Box::pin(pair.run()));
                Ok(())
            }
            Err(end) => {
                spawn_local(hold.release(Err(end.clone())));
                Err(end)
            }
        }
    }

    /// The twin has never waited for the twins of earlier children, so it does that first.
    async fn fork_twin(&mut self, child: &Tracee, flags: u64, own_place: u64) -> Outcome<Tracee> {
        let twin = &mut self.twin;
        let any = [u64::MAX, 0, (libc::__WALL | libc::WNOHANG) as u64];
        let (_, its_place) = terms(twin)?;
        while twin.inject(libc::SYS_wait4, &any).await? > 0 {}
        let pid = loop {
            twin.enter().await?;
            match twin.step().await? {
                Stop::Forked(pid) => break pid,
                _ if is_restart(twin.result()) => {}
                _ => return end(Obstacle::Limit, "the twin cannot fork"),
            }
        };
        let made = twin.adopt(pid, true).await?;
        if flags & TELLS_CHILD != 0 {
            made.write(its_place, &child.read(own_place, 4)?)?;
        }
        Ok(made)
    }

    pub(super) async fn execute(
        &mut self,
        ours: &Request,
        theirs: &Request,
    ) -> Outcome<Option<State>> {
        if !self.hold.parked.is_empty() {
            return end(Obstacle::Threads, "it executes while it has threads");
        }
        let original = &mut self.hold.original;
        original.resume(Order::Step)?;
        let has_run = original.next().await? == Stop::Executed;
        if has_run {
            self.hold.owns_clocks = false;
            finish(original).await?;
            // Without that it only keeps its dead twin.
            _ = original.open();
        }
        let result = original.result();
        self.meeting = Some(original.registers);
        match self.hold.take_touch() {
            Some(_) => end(Obstacle::Unsupported, "it runs a labelled program"),
            None if has_run => Ok(Some(State::Retired)),
            None => self.answer(ours, theirs, result).map(|()| None),
        }
    }
}
