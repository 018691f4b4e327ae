//! The daemon and its command line.

pub mod start;

use libtest_mimic::Trial;

pub fn trials() -> Vec<Trial> {
    [start::trials()].into_iter().flatten().collect()
}
