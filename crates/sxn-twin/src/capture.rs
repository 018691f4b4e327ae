//! Takes hold of a process whose first read of a secret is waiting, and makes its twin.

use std::fs;
use std::rc::Rc;
use std::time::Duration;

use nix::libc;
use sxn_common::secrets::pair::{Obstacle, State, ticket};
use sxn_proc::Fields;
use tokio::time::{sleep, timeout};

use crate::end::{Outcome, end};
use crate::hold::{Hold, linger};
use crate::lockstep::{self, Lockstep};
use crate::seat::Seat;
use crate::tracee::{STOP_TIMEOUT, Stop, Tracee, arguments};
use crate::{Tracer, scrubber, substitute};

pub async fn run(tracer: Rc<Tracer>, seat: Seat) {
    while tracer.roused.borrow().contains(&seat.thread()) {
        sleep(Duration::from_millis(1)).await;
    }
    let original = match Tracee::seize(&tracer, seat.pid(), seat.thread()) {
        Ok(original) => original,
        Err(end) => {
            seat.diverge(end.obstacle);
            return linger(seat).await;
        }
    };
    let mut hold = Hold::new(tracer, seat, original);
    if let Err(end) = examine(&mut hold).await {
        return hold.release(Err(end)).await;
    }
    if hold.seat.swaps_at_read() {
        let outcome = swap_at_read(&mut hold).await;
        return hold.release(outcome).await;
    }
    match duplicate(&mut hold).await {
        Ok(twin) => Lockstep::new(hold, twin).begin().await,
        Err(end) => hold.release(Err(end)).await,
    }
}

async fn examine(hold: &mut Hold) -> Outcome {
    hold.original.halt().await?;
    hold.seat.check()?;
    let status = Fields::status(hold.original.tid)?;
    hold.seat.charge(status.number("Uid")?)?;
    hold.original.has_filter = status.word("Seccomp").is_some_and(|mode| mode != "0");
    hold.original.open()
}

async fn duplicate(hold: &mut Hold) -> Outcome<Tracee> {
    hold.park().await?;
    let original = &mut hold.original;
    let namespace = |name| fs::read_link(format!("/proc/{}/ns/{name}", original.tid)).ok();
    if namespace("pid") != namespace("pid_for_children") {
        return end(Obstacle::Unsupported, "its children go to another namespace");
    }
    lockstep::check_memory(original)?;
    original.follow()?;
    timeout(STOP_TIMEOUT, original.enter())
        .await
        .or_else(|_| end(Obstacle::Timeout, "it makes no call"))??;
    if hold.parked.iter().any(|thread| thread.is_entering_clock(original)) {
        return end(Obstacle::Threads, "a thread is asking the time");
    }
    hold.owns_clocks = true;
    original.route_clocks()?;
    // Up to here it could have been tainted, and a twin must come from a clean process.
    hold.seat.check()?;
    original.duplicate().await
}

/// The kernel refuses the read and reports it. The process then makes it again, from the shadow.
async fn swap_at_read(hold: &mut Hold) -> Outcome<State> {
    hold.seat.prolong(STOP_TIMEOUT + scrubber::TIMEOUT);
    let reach = async {
        loop {
            let original = &mut hold.original;
            while original.step().await? != Stop::Entry {}
            if original.registers.orig_rax != hold.seat.call() {
                continue;
            }
            hold.seat.grant(ticket::SWAP);
            original.perform().await?;
            match (hold.seat.revoke(), hold.take_touch()) {
                (ticket::SWAP, Some(touch)) => return Ok(touch),
                (_, Some(_)) => return end(Obstacle::Late, "the kernel has let it read"),
                (_, None) => {}
            }
        }
    };
    let touch = timeout(STOP_TIMEOUT, reach)
        .await
        .or_else(|_| end(Obstacle::Timeout, "it does not read"))??;
    let original = &mut hold.original;
    let source = match original.registers.orig_rax as i64 {
        libc::SYS_mmap => 4,
        libc::SYS_sendfile => 1,
        _ => 0,
    };
    let number = arguments(&original.registers)[source];
    // If there can be no shadow, the read stays refused.
    if let Ok(shadow) = hold.tracer.shadows.whole(&original.descriptor(number)?, touch).await
        && substitute::descriptor(original, number, &shadow).await.is_ok()
    {
        original.rewind()?;
    }
    Ok(State::Clean)
}
