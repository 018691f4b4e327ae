//! The daemon and its command line.

mod accounting;
mod commands;
mod faults;
mod fleet;
mod policies;
mod selectors;
mod sinks;
mod socket;
pub mod start;
mod survival;
mod top;

use libtest_mimic::Trial;

pub fn trials() -> Vec<Trial> {
    let files = [
        commands::trials,
        selectors::trials,
        policies::trials,
        socket::trials,
        sinks::trials,
        fleet::trials,
        top::trials,
        survival::trials,
        faults::trials,
        start::trials,
        accounting::trials,
    ];
    files.into_iter().flat_map(|trials| trials()).collect()
}
