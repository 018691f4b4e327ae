//! Recording, profiles and the call rules.

mod builds;
mod lifecycle;
mod programs;
mod quiet;
mod record;
mod rules;
mod signing;
mod sites;
pub mod subject;
mod updates;

use libtest_mimic::Trial;

pub fn trials() -> Vec<Trial> {
    let files = [
        record::trials,
        sites::trials,
        rules::trials,
        quiet::trials,
        builds::trials,
        updates::trials,
        programs::trials,
        signing::trials,
        lifecycle::trials,
    ];
    files.into_iter().flat_map(|trials| trials()).collect()
}

pub fn with_subject(test: fn()) {
    subject::reset();
    crate::harness::stage::enter(crate::harness::guest::EXT4);
    test();
}
