//! Has a tracee make a call: its own, or one of the tracer's.

use nix::libc;
use sxn_common::secrets::pair::Obstacle;

use super::{Place, Stop, Tracee};
use crate::end::{Outcome, end};
use crate::sys::{Order, Registers};
use crate::vdso::{self, STUB_CALL, SYSCALL};

const NO_CALL: u64 = u64::MAX;
const RESTART_BLOCK: i64 = -516;

/// The kernel makes the call again, unless a handler runs.
const RESTART_UNLESS_HANDLED: i64 = -514;

/// The calls that any stop ends with `EINTR`, and that have done nothing by then. Those on sockets
/// do so only if they have a time-out.
const NEVER_RESTARTED: [i64; 22] = [
    libc::SYS_epoll_wait,
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_pwait2,
    libc::SYS_rt_sigtimedwait,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_io_getevents,
    libc::SYS_io_uring_enter,
    libc::SYS_accept,
    libc::SYS_accept4,
    libc::SYS_connect,
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_recvmmsg,
    libc::SYS_write,
    libc::SYS_writev,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
    libc::SYS_sendmmsg,
    libc::SYS_sendfile,
];

/// Whether a result only tells the kernel to make the call again, unless a handler runs.
pub fn is_restart(result: i64) -> bool {
    (RESTART_BLOCK..=-512).contains(&result)
}

pub fn arguments(at: &Registers) -> [u64; 6] {
    [at.rdi, at.rsi, at.rdx, at.r10, at.r8, at.r9]
}

/// Just before the call that `at` is in.
fn before(at: Registers) -> Registers {
    Registers { rip: at.rip - SYSCALL.len() as u64, rax: at.orig_rax, orig_rax: NO_CALL, ..at }
}

impl Tracee {
    pub fn result(&self) -> i64 {
        self.registers.rax as i64
    }

    /// For one that has stopped on its way out of a call. Alone it would get `EINTR` only for a
    /// signal that it handles, and not for the tracer's stop or a signal that it ignores.
    pub(super) fn hide_interruption(&mut self) -> Outcome {
        let is_interrupted = self.result() == -i64::from(libc::EINTR)
            && NEVER_RESTARTED.contains(&(self.registers.orig_rax as i64));
        if !is_interrupted || self.is_twin || !self.is_native() {
            return Ok(());
        }
        self.set_registers(Registers { rax: RESTART_UNLESS_HANDLED as u64, ..self.registers })
    }

    /// Ends its call, whether or not that was made, with this result.
    pub fn answer(&mut self, result: i64) -> Outcome {
        self.place = Place::Between;
        self.set_registers(Registers { rax: result as u64, ..self.registers })
    }

    /// Puts it back before the call that it is in, or has just made.
    pub fn rewind(&mut self) -> Outcome {
        self.place = Place::Between;
        self.set_registers(before(self.registers))
    }

    /// Runs it to its next stop that is not for a signal. Signals wait.
    pub async fn step(&mut self) -> Outcome<Stop> {
        loop {
            self.defer()?;
            self.resume(Order::Step)?;
            match self.next().await? {
                Stop::Signal(signal) if self.is_fault(signal)? => {
                    return end(
                        Obstacle::Unsupported,
                        format_args!("it has raised signal {signal}"),
                    );
                }
                Stop::Signal(_) => {}
                stop => return Ok(stop),
            }
        }
    }

    /// Brings it to where it would really make its current call, or else its next.
    pub async fn enter(&mut self) -> Outcome {
        if self.place == Place::Called {
            self.rewind()?;
        }
        while self.place != Place::Entry {
            self.step().await?;
        }
        Ok(())
    }

    /// Lets it make that call.
    pub async fn perform(&mut self) -> Outcome<i64> {
        self.enter().await?;
        while self.step().await? != Stop::Exit {}
        Ok(self.result())
    }

    /// Has it make a call of the tracer's. One that was at a call is then back before that.
    pub async fn inject(&mut self, call: i64, arguments: &[u64]) -> Outcome<i64> {
        self.inject_watching(call, arguments, &mut None).await
    }

    /// The same for one that must succeed.
    pub async fn make(&mut self, call: i64, arguments: &[u64]) -> Outcome<u64> {
        match self.inject(call, arguments).await? {
            error @ -4095..0 => {
                end(Obstacle::Unsupported, format_args!("call {call} gave {error}"))
            }
            result => Ok(result as u64),
        }
    }

    /// Makes a copy of it that sends no signal when it ends, and that a plain `wait` does not see.
    pub async fn duplicate(&mut self) -> Outcome<Self> {
        let mut child = None;
        let made = self.inject_watching(libc::SYS_clone, &[0; 5], &mut child).await;
        let Some(child) = child else { return end(Obstacle::Limit, "it cannot fork") };
        let mut twin = self.adopt(child, true).await?;
        self.hidden_child = Some(made? as i32);
        twin.set_registers(self.registers).map(|()| twin)
    }

    async fn inject_watching(
        &mut self,
        call: i64,
        arguments: &[u64],
        child: &mut Option<i32>,
    ) -> Outcome<i64> {
        if !self.is_native() {
            return end(Obstacle::Unsupported, "it is not x86-64");
        }
        let now = self.registers;
        let is_entry = self.place == Place::Entry;
        let after = if is_entry || self.place == Place::Called { before(now) } else { now };
        let restarts = after.orig_rax != NO_CALL && is_restart(after.rax as i64);
        let alone = match after.rax as i64 {
            RESTART_BLOCK if restarts => {
                Registers { rax: libc::SYS_restart_syscall as u64, ..before(after) }
            }
            _ if restarts => before(after),
            _ => after,
        };
        let vdso = &self.tracer.vdso;
        let start = self.vdso + vdso.stub_offset() + STUB_CALL;
        self.write(self.name_address(), &vdso::stub(&alone, call == libc::SYS_clone))?;
        let unfiltered = self.has_filter && !self.is_twin;
        if unfiltered {
            self.allow(libc::PTRACE_O_SUSPEND_SECCOMP)?;
        }
        let [rdi, rsi, rdx, r10, r8, r9] =
            std::array::from_fn(|index| arguments.get(index).copied().unwrap_or(0));
        let ready = Registers {
            rip: start,
            rax: call as u64,
            orig_rax: NO_CALL,
            rdi,
            rsi,
            rdx,
            r10,
            r8,
            r9,
            ..now
        };
        // At an entry the call takes the place of its own, which saves two stops.
        let entered =
            Registers { rip: start + SYSCALL.len() as u64, orig_rax: call as u64, ..ready };
        self.set_registers(if is_entry { entered } else { ready })?;
        self.place = if is_entry { Place::Entry } else { Place::Between };
        let result = self.run_stub(child).await;
        self.set_registers(after)?;
        if unfiltered {
            self.allow(0)?;
        }
        // The kernel looks at such a result only on its way to a signal.
        if restarts {
            self.interrupt()?;
        }
        result
    }

    /// A signal only makes a fork start again. Any other call that waits gives way to it.
    async fn run_stub(&mut self, child: &mut Option<i32>) -> Outcome<i64> {
        const RESTART_ALWAYS: i64 = -513;
        loop {
            self.enter().await?;
            loop {
                match self.step().await? {
                    Stop::Forked(pid) => *child = Some(pid),
                    Stop::Exit => break,
                    _ => {}
                }
            }
            if self.result() != RESTART_ALWAYS {
                return Ok(self.result());
            }
        }
    }

    /// Where it has [`vdso::NAME`] during a call of the tracer's.
    pub fn name_address(&self) -> u64 {
        self.vdso + self.tracer.vdso.name_offset()
    }
}
