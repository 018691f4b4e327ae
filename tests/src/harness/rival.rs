//! Has the kernel skip a tracing program. A rival runs into it all the time on the first CPU, and a
//! victim of higher priority wakes there, now and then while the rival is inside.

use std::process::Child;

use aya::programs::loaded_programs;

use super::stage::command;

/// Runs a command as the victim.
pub const PREEMPTING: &str = "taskset 1 chrt --fifo 1";

/// How often the kernel has skipped the programs of this name, of which it keeps 15 bytes.
pub fn skips(name: &str) -> u64 {
    let programs = loaded_programs()
        .flatten()
        .filter(|program| program.name() == &name.as_bytes()[..name.len().min(15)]);
    programs.flat_map(|program| program.fd()).flat_map(sxn_host::pins::skipped).sum()
}

pub struct Rival(Child);

impl Rival {
    pub fn start(program: &str, arguments: &[&str]) -> Self {
        Self(command("taskset").args(["1", program]).args(arguments).spawn().unwrap())
    }

    /// Repeats `round` until the program `name` has been skipped this many `times`.
    #[track_caller]
    pub fn until_skipped(&self, name: &str, times: u64, mut round: impl FnMut()) {
        let before = skips(name);
        super::eventually(&format!("{name} is skipped"), || {
            round();
            skips(name) >= before + times
        });
    }
}

impl Drop for Rival {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}
