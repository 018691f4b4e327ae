//! Signal handlers, and the signals with which a call is ended or made again.

use aya_ebpf::helpers::generated as helpers;
use sxn_common::layout::Field;

use super::memory::offset;
use super::task::Task;

const SIGCONT: u32 = 18;

structure! {
    /// A `k_sigaction`.
    Handler {
        /// Zero and one are the default action and none.
        address: HandlerAddress as u64,
    }
}

/// Fails for init, which the kernel protects.
#[inline(always)]
pub fn kill_current() -> bool {
    // SAFETY: takes only a number.
    unsafe { helpers::bpf_send_signal(9) == 0 }
}

/// What a hook returns to have its call made again, after [`prepare_restart`]: `ERESTARTNOINTR`.
pub const RESTART: u32 = 513;

/// The kernel restarts a call only on its way to deliver a signal. SIGSTOP sends it that way, and
/// SIGCONT takes the SIGSTOP back. Fails for init, the kernel's threads and one that is exiting.
#[inline(always)]
pub fn prepare_restart() -> bool {
    const SIGSTOP: u32 = 19;
    // SAFETY: takes only a number.
    let send = |signal| unsafe { helpers::bpf_send_signal_thread(signal) == 0 };
    // Where preemption is off, each CPU has room for one signal until its next interrupt.
    send(SIGSTOP) && super::program::repeat(1 << 20, |_| !send(SIGCONT))
}

impl Task {
    #[inline(always)]
    pub fn handles(self, signal: u32) -> bool {
        const ACTION_BYTES: u64 = 32;
        let actions = self.handlers() + offset(Field::HandlersActions);
        Handler::<false>(actions + ACTION_BYTES * u64::from(signal - 1)).address() > 1
    }

    /// Whether the signal with which [`prepare_restart`] ends would run a handler.
    #[inline(always)]
    pub fn handles_restart(self) -> bool {
        self.handles(SIGCONT)
    }
}
