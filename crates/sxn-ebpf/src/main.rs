//! sxn's kernel programs. A hook gathers facts, and `sxn-common` holds the verdicts.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

#[macro_use]
#[allow(unsafe_code)]
mod kernel;

mod control;
mod events;
mod policy;
mod races;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects a program that can get here.
    loop {}
}
