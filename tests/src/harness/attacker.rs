//! An attack that runs in a loop while a test disturbs the daemon.

use std::fs::{self, File};
use std::io;
use std::thread::sleep;
use std::time::Duration;

use super::eventually;
use super::guest::ROOT;
use super::stage::{Process, check, exists, plant, spawn};

pub struct Attacker(Option<Process>);

impl Attacker {
    /// Every try has to be refused.
    pub fn start() -> Self {
        Self::expecting(false)
    }

    pub fn expecting(success: bool) -> Self {
        plant("etc/secret", "home/loop");
        Self::repeating(|| Ok(File::open("home/loop").is_ok() == success))
    }

    /// Each `attempt` has to give true.
    pub fn repeating(attempt: impl Fn() -> io::Result<bool>) -> Self {
        let process = spawn(ROOT, || {
            let mut tries = 0u64;
            let mut surprises = 0;
            File::create("running")?;
            while exists("running") {
                surprises += u64::from(!attempt()?);
                tries += 1;
                sleep(Duration::from_millis(1));
            }
            fs::write("tries", tries.to_string())?;
            check(surprises == 0 && tries != 0)
        });
        eventually("the attack runs", || exists("running"));
        Self(Some(process))
    }

    /// Gives the number of tries.
    #[track_caller]
    pub fn finish(mut self) -> u64 {
        fs::remove_file("running").unwrap();
        assert!(self.0.take().unwrap().succeeds(), "a try did not end as expected");
        fs::read_to_string("tries").unwrap().parse().unwrap()
    }
}

impl Drop for Attacker {
    /// A failed test must not leave its attack running into the next.
    fn drop(&mut self) {
        if let Some(process) = self.0.take() {
            _ = fs::remove_file("running");
            process.status();
        }
    }
}
