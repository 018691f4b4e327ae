//! Hands each tracee's stops to the task that waits for them.
//!
//! A process in lockstep stops every few microseconds. The way through SIGCHLD and the runtime's
//! poll would cost more than all else. So while stops keep coming, the thread sleeps in `waitpid`
//! itself, and an alarm gets it out when they have ceased.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::future::poll_fn;
use std::io;
use std::task::Poll;
use std::time::Duration;

use nix::libc::WIFSTOPPED;
use nix::sys::signal::{SigEvent, SigSet, SigevNotify, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::time::TimeSpec;
use nix::sys::timer::{Expiration, Timer, TimerSetTimeFlags};
use nix::time::ClockId;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::sys;

/// For how long a wait for a stop may hold up all else.
const ALARM_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Stops {
    waiting: RefCell<HashMap<i32, UnboundedSender<i32>>>,
    /// A child can stop before its parent has told of it.
    early: RefCell<HashMap<i32, i32>>,
    /// A task has gone to wait for a stop since the latest one. If none has, it waits for
    /// something that only the runtime's poll brings.
    is_awaited: Cell<bool>,
}

/// Interrupts the calls of the thread that has made it.
struct Alarm(Timer);

impl Alarm {
    fn new() -> io::Result<Self> {
        sys::interrupt_on(Signal::SIGALRM)?;
        let thread_id = nix::unistd::gettid().as_raw();
        let event = SigevNotify::SigevThreadId { signal: Signal::SIGALRM, thread_id, si_value: 0 };
        Ok(Self(Timer::new(ClockId::CLOCK_MONOTONIC, SigEvent::new(event))?))
    }

    /// An interval of zero stops it.
    fn repeat(&mut self, interval: Duration) -> io::Result<()> {
        let interval = Expiration::Interval(TimeSpec::from_duration(interval));
        Ok(self.0.set(interval, TimerSetTimeFlags::empty())?)
    }
}

/// Goes to the end of the queue of tasks. Unlike tokio's `yield_now`, it waits for no poll.
async fn let_others_run() {
    let mut has_yielded = false;
    poll_fn(|context| {
        if has_yielded {
            return Poll::Ready(());
        }
        has_yielded = true;
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

impl Stops {
    pub fn of(&self, tid: i32) -> UnboundedReceiver<i32> {
        let (sender, receiver) = unbounded_channel();
        self.early.borrow_mut().remove(&tid).map(|status| sender.send(status));
        self.waiting.borrow_mut().insert(tid, sender);
        receiver
    }

    /// Its receiver has been closed. The same number may have another by now.
    pub fn forget(&self, tid: i32) {
        let mut waiting = self.waiting.borrow_mut();
        if waiting.get(&tid).is_some_and(UnboundedSender::is_closed) {
            waiting.remove(&tid);
        }
    }

    /// The next status on a channel from [`Self::of`].
    pub async fn next(&self, statuses: &mut UnboundedReceiver<i32>) -> Option<i32> {
        poll_fn(|context| {
            let status = statuses.poll_recv(context);
            self.is_awaited.set(status.is_pending());
            status
        })
        .await
    }

    fn deliver(&self, tid: i32, status: i32) {
        match self.waiting.borrow().get(&tid) {
            Some(sender) => _ = sender.send(status),
            None if WIFSTOPPED(status) => _ = self.early.borrow_mut().insert(tid, status),
            None => _ = self.early.borrow_mut().remove(&tid),
        }
    }

    /// Runs as a local task, beside those of the pairs. Every thread must have SIGCHLD blocked.
    pub async fn collect(&self) -> io::Result<()> {
        let flags = SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC;
        let signals = sys::readable(SignalFd::with_flags(&SigSet::from(Signal::SIGCHLD), flags)?)?;
        let mut alarm = Alarm::new()?;
        loop {
            signals.get_ref().read_signal()?;
            let mut stop = sys::ready_stop();
            if stop.is_none() {
                signals.readable().await?.clear_ready();
                continue;
            }
            alarm.repeat(ALARM_INTERVAL)?;
            while let Some((tid, status)) = stop {
                self.deliver(tid, status);
                self.is_awaited.set(false);
                let_others_run().await;
                stop = if self.is_awaited.get() { sys::await_stop() } else { sys::ready_stop() };
            }
            alarm.repeat(Duration::ZERO)?;
        }
    }
}
