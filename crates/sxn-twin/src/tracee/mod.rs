//! One traced thread: running it from stop to stop.

mod calls;
mod memory;
mod remote;

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use nix::libc::{self, SIGBUS, SIGCHLD, SIGFPE, SIGILL, SIGSEGV, SIGSTOP, SIGSYS, SIGTRAP};
use sxn_common::secrets::pair::Obstacle;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::timeout;

pub use self::calls::{arguments, is_restart};
pub use self::memory::MOST_BYTES;
use self::remote::Devices;
use crate::Tracer;
use crate::end::{Outcome, end};
use crate::sys::{self, Order, Registers};

const OPTIONS: i32 = libc::PTRACE_O_TRACESYSGOOD
    | libc::PTRACE_O_TRACECLONE
    | libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEVFORK
    | libc::PTRACE_O_TRACEEXEC;
/// For what takes a moment unless the thread is stuck in the kernel.
pub const STOP_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stop {
    Entry,
    Exit,
    Signal(i32),
    Forked(i32),
    Executed,
    /// Job control has stopped it.
    Suspended,
    Interrupted,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Place {
    /// Stopped before a call that it would make.
    Entry,
    /// Stopped in a call that the tracer has yet to answer.
    Called,
    /// Stopped anywhere else.
    Between,
    Running,
    Gone,
}

/// When this is dropped, a twin is killed, and any other thread goes on by itself.
pub struct Tracee {
    tracer: Rc<Tracer>,
    pub pid: i32,
    pub tid: i32,
    pub place: Place,
    /// As of its latest stop.
    pub registers: Registers,
    pub is_twin: bool,
    /// Whether it has a seccomp filter, which the tracer's calls must pass by.
    pub has_filter: bool,
    /// Its twin, by the pid that it knows, if that is its child.
    pub hidden_child: Option<i32>,
    stops: UnboundedReceiver<i32>,
    options: i32,
    order: Order,
    /// It has been let into a call, so its next stop at one is that call's end.
    is_in_call: bool,
    /// The signal that it gets when it goes on, and those that the tracer has blocked for now.
    signal: i32,
    deferred: u64,
    is_native: bool,
    memory: Option<Arc<File>>,
    devices: RefCell<Devices>,
    /// A device that may stall, of which it has mapped a file.
    remote_device: Cell<Option<u32>>,
    process: Option<OwnedFd>,
    vdso: u64,
}

pub fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

impl Tracee {
    fn new(tracer: &Rc<Tracer>, pid: i32, tid: i32) -> Self {
        Self {
            tracer: tracer.clone(),
            pid,
            tid,
            place: Place::Running,
            registers: sys::no_registers(),
            is_twin: false,
            has_filter: false,
            hidden_child: None,
            stops: tracer.stops.of(tid),
            options: OPTIONS,
            order: Order::Step,
            is_in_call: false,
            signal: 0,
            deferred: 0,
            is_native: true,
            memory: None,
            devices: RefCell::default(),
            remote_device: Cell::new(None),
            process: None,
            vdso: 0,
        }
    }

    /// It goes on running until [`Self::halt`].
    pub fn seize(tracer: &Rc<Tracer>, pid: i32, tid: i32) -> Outcome<Self> {
        match sys::order(Order::Seize, tid, libc::PTRACE_O_TRACESYSGOOD) {
            Err(Errno::EPERM) => end(Obstacle::Debugger, "it cannot be traced"),
            Err(error) => Err(error.into()),
            Ok(()) => {
                Ok(Self::new(tracer, pid, tid)
                    .with(|new| new.options = libc::PTRACE_O_TRACESYSGOOD))
            }
        }
    }

    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    /// Has it stop at each fork and exec from now on.
    pub fn follow(&mut self) -> Outcome {
        self.options = OPTIONS;
        self.allow(0)
    }

    /// Takes on a child that has just been made, at its first stop.
    pub async fn adopt(&self, pid: i32, is_twin: bool) -> Outcome<Self> {
        let mut child = Self::new(&self.tracer, pid, pid);
        child.is_twin = is_twin;
        child.has_filter = self.has_filter;
        child.stop_within(STOP_TIMEOUT).await?;
        child.allow(0)?;
        child.open().map(|()| child)
    }

    /// Sets the options that it has besides the usual ones.
    pub fn allow(&mut self, more: i32) -> Outcome {
        let unfiltered =
            if self.is_twin && self.has_filter { libc::PTRACE_O_SUSPEND_SECCOMP } else { 0 };
        let twins = if self.is_twin { libc::PTRACE_O_EXITKILL | unfiltered } else { 0 };
        Ok(sys::order(Order::SetOptions, self.tid, self.options | twins | more)?)
    }

    /// From now on it dies with the tracer.
    pub fn bind(&mut self) -> Outcome {
        self.options |= libc::PTRACE_O_EXITKILL;
        self.allow(0)
    }

    pub fn resume(&mut self, order: Order) -> Outcome {
        self.order = order;
        self.is_in_call = self.place == Place::Entry && order == Order::Step;
        self.place = Place::Running;
        Ok(sys::order(order, self.tid, std::mem::take(&mut self.signal))?)
    }

    /// Its next stop of any kind.
    async fn stop(&mut self) -> Outcome<Stop> {
        let status = self.tracer.stops.next(&mut self.stops).await;
        let Some(status) = status.filter(|status| libc::WIFSTOPPED(*status)) else {
            self.place = Place::Gone;
            return end(Obstacle::Diverged, "it has ended");
        };
        self.registers = sys::registers(self.tid)?;
        self.place = Place::Between;
        Ok(match (status >> 16, libc::WSTOPSIG(status)) {
            (0, signal) if signal == SIGTRAP | 0x80 => {
                let mut is_entry = false;
                if !self.is_in_call {
                    (is_entry, self.is_native) = sys::call_stop(self.tid)?;
                }
                if !is_entry {
                    self.hide_interruption()?;
                    return Ok(Stop::Exit);
                }
                self.place =
                    if self.order == Order::Emulate { Place::Called } else { Place::Entry };
                Stop::Entry
            }
            (0, signal) => {
                self.signal = if self.is_twin { 0 } else { signal };
                self.hide_interruption()?;
                Stop::Signal(signal)
            }
            (libc::PTRACE_EVENT_EXEC, _) => Stop::Executed,
            (libc::PTRACE_EVENT_STOP, SIGTRAP) => {
                self.hide_interruption()?;
                Stop::Interrupted
            }
            (libc::PTRACE_EVENT_STOP, _) => Stop::Suspended,
            _ => Stop::Forked(sys::new_child(self.tid)?),
        })
    }

    async fn stop_within(&mut self, limit: Duration) -> Outcome<Stop> {
        timeout(limit, self.stop()).await.or_else(|_| end(Obstacle::Timeout, "it does not stop"))?
    }

    /// Its next stop at a call, a signal, a fork or an exec. The wait may be dropped and taken up
    /// again.
    pub async fn next(&mut self) -> Outcome<Stop> {
        loop {
            match self.stop().await? {
                Stop::Interrupted => self.resume(self.order)?,
                Stop::Suspended => {
                    self.place = Place::Running;
                    sys::order(Order::Listen, self.tid, 0)?;
                }
                stop => return Ok(stop),
            }
        }
    }

    pub fn interrupt(&self) -> Outcome {
        Ok(sys::order(Order::Interrupt, self.tid, 0)?)
    }

    /// Stops it wherever it is. That waits for one that is stuck in the kernel, since only a
    /// stopped thread can be let go.
    pub async fn halt(&mut self) -> Outcome {
        if self.place == Place::Running {
            _ = self.interrupt();
            self.stop().await?;
        }
        if self.place == Place::Gone { end(Obstacle::Diverged, "it has ended") } else { Ok(()) }
    }

    pub fn is_native(&self) -> bool {
        const USER_CODE: u64 = 0x33;
        self.is_native && self.registers.cs == USER_CODE
    }

    pub fn set_registers(&mut self, registers: Registers) -> Outcome {
        self.registers = registers;
        Ok(sys::set_registers(self.tid, &registers)?)
    }

    /// At a signal: whether the thread's own instruction has raised it.
    pub fn is_fault(&self, signal: i32) -> Outcome<bool> {
        let may_be = [SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGSYS].contains(&signal);
        Ok(may_be && sys::signal_details(self.tid)?.si_code > 0)
    }

    /// Has a twin take the signal at which it has stopped. It takes no other.
    pub fn accept(&mut self, signal: i32) {
        self.signal = signal;
    }

    /// Puts off the signal at which it has stopped, if any: the kernel queues a blocked one again.
    pub fn defer(&mut self) -> Outcome {
        let signal = self.signal;
        if signal == SIGCHLD
            && Some(sys::sender(&sys::signal_details(self.tid)?)) == self.hidden_child
        {
            self.signal = 0;
        } else if signal != 0 && signal != SIGSTOP {
            let mask = sys::signal_mask(self.tid)?;
            self.deferred |= bit(signal) & !mask;
            sys::set_signal_mask(self.tid, mask | bit(signal))?;
        }
        Ok(())
    }

    pub fn has_deferred(&self) -> bool {
        self.deferred != 0
    }

    pub fn undefer(&mut self) -> Outcome {
        match std::mem::take(&mut self.deferred) {
            0 => Ok(()),
            signals => Ok(sys::set_signal_mask(self.tid, sys::signal_mask(self.tid)? & !signals)?),
        }
    }

    /// Returns when it has gone.
    pub async fn kill(&mut self) {
        while self.place != Place::Gone {
            _ = sys::send_signal(self.pid, libc::SIGKILL);
            _ = self.stop().await;
        }
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        match self.place {
            Place::Gone => {}
            _ if self.is_twin => _ = sys::send_signal(self.pid, libc::SIGKILL),
            _ => {
                _ = self.undefer();
                _ = sys::order(Order::Detach, self.tid, self.signal);
            }
        }
        self.stops.close();
        self.tracer.stops.forget(self.tid);
    }
}
