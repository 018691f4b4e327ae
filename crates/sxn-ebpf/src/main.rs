//! sxn's kernel programs. A hook gathers facts, and `sxn-common` holds the verdicts.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]
#![cfg_attr(
    not(feature = "default"),
    allow(dead_code, unused_macros, reason = "each object uses its part of what they share")
)]

#[macro_use]
#[allow(unsafe_code)]
mod kernel;

#[cfg(any(feature = "calls", feature = "recorder"))]
#[macro_use]
mod named;

#[cfg(feature = "calls")]
mod calls;
#[cfg(any(feature = "races", feature = "calls", feature = "secrets"))]
mod control;
#[cfg(any(feature = "races", feature = "calls", feature = "secrets"))]
mod events;
#[cfg(any(feature = "races", feature = "calls", feature = "secrets"))]
mod policy;
#[cfg(feature = "races")]
mod races;
#[cfg(feature = "recorder")]
mod recorder;
#[cfg(feature = "secrets")]
mod secrets;
#[cfg(feature = "tx")]
mod tx;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects a program that can get here.
    loop {}
}
