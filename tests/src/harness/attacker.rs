//! An attack that runs in a loop while a test disturbs the daemon.

use std::fs::{self, File};
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::sleep;
use std::time::Duration;

use super::eventually;
use super::guest::ROOT;
use super::stage::{Process, check, exists, plant, spawn};

pub struct Attacker {
    process: Option<Process>,
    /// It goes on while this file exists, and then writes its count of tries to the other.
    running: String,
    tries: String,
}

/// How many have been started, so that each has files of its own.
static ATTACKERS: AtomicUsize = AtomicUsize::new(0);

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
        let number = ATTACKERS.fetch_add(1, Ordering::Relaxed);
        let running = format!("running-{number}");
        let tries = format!("tries-{number}");
        let process = spawn(ROOT, || {
            let mut count = 0u64;
            let mut surprises = 0;
            File::create(&running)?;
            while exists(&running) {
                surprises += u64::from(!attempt()?);
                count += 1;
                sleep(Duration::from_millis(1));
            }
            fs::write(&tries, count.to_string())?;
            check(surprises == 0 && count != 0)
        });
        eventually("the attack runs", || exists(&running));
        Self { process: Some(process), running, tries }
    }

    /// Gives the number of tries.
    #[track_caller]
    pub fn finish(mut self) -> u64 {
        fs::remove_file(&self.running).unwrap();
        assert!(self.process.take().unwrap().succeeds(), "a try did not end as expected");
        fs::read_to_string(&self.tries).unwrap().parse().unwrap()
    }
}

impl Drop for Attacker {
    /// A failed test must not leave its attack running into the next.
    fn drop(&mut self) {
        if let Some(process) = self.process.take() {
            _ = fs::remove_file(&self.running);
            process.status();
        }
    }
}
