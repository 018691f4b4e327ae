//! The kernel's clocks.

use aya_ebpf::helpers::generated as helpers;

/// Nanoseconds of `CLOCK_BOOTTIME`.
#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: takes no arguments.
    unsafe { helpers::bpf_ktime_get_boot_ns() }
}

/// Nanoseconds of `CLOCK_MONOTONIC`, which is cheaper to read.
#[inline(always)]
pub fn monotonic() -> u64 {
    // SAFETY: takes no arguments.
    unsafe { helpers::bpf_ktime_get_ns() }
}

setting! {
    pub static TICKS_PER_SECOND: u64;
}

/// Jiffies, which cost one load.
#[inline(always)]
pub fn ticks() -> u32 {
    // SAFETY: takes no arguments.
    unsafe { helpers::bpf_jiffies64() as u32 }
}
