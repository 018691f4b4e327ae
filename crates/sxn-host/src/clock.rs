//! `CLOCK_BOOTTIME`, in which the kernel stamps records and judges deadlines.

use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use nix::time::{ClockId, clock_gettime};
use sxn_common::control::NEVER;

/// Nanoseconds since boot, suspensions included.
pub fn now() -> u64 {
    let time = clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has CLOCK_BOOTTIME");
    Duration::from(time).as_nanos() as u64
}

/// The deadline of something that lasts `seconds`, or else until reboot.
pub fn deadline(seconds: Option<u64>) -> u64 {
    seconds.map_or(NEVER, |seconds| now().saturating_add(seconds.saturating_mul(1_000_000_000)))
}

/// The wall-clock time of a moment, by the clock's present setting.
pub fn timestamp(moment: u64) -> Timestamp {
    let time = SystemTime::now() - Duration::from_nanos(now()) + Duration::from_nanos(moment);
    time.try_into().unwrap_or(Timestamp::MAX)
}
