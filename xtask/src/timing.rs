//! Says how long each step takes.

use std::time::Instant;

pub fn timed<T>(name: &str, step: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let outcome = step();
    let seconds = start.elapsed().as_secs();
    println!("time: {}:{:02} for {name}", seconds / 60, seconds % 60);
    outcome
}
