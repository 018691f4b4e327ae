//! Keeps a filesystem that is frozen or hung from stopping a keeper.
//!
//! Nothing ends a call that waits for one, so such calls are made by a thread that can be left
//! behind. That thread then holds a lock on a file named after the filesystem, by which all keepers
//! know not to try.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::sched::{CloneFlags, unshare};
use nix::unistd::{Pid, gettid};
use rustix::fs::{Mode, OFlags, openat};
use sxn_host::mounts::{self, Mount};
use sxn_proc::Fields;

/// For how long a call may wait for a filesystem that is frozen, and for any other.
const FROZEN_TIMEOUT: Duration = Duration::from_millis(500);
const HUNG_TIMEOUT: Duration = Duration::from_secs(10);
const LOOK_INTERVAL: Duration = Duration::from_millis(100);
/// Where the kernel has a writer wait for the thaw.
const FROZEN_WAIT: &[u8] = b"percpu_rwsem_wait";

pub struct Watchdog {
    /// The directory of the locks. Recovery can run before there is one.
    locks: Option<File>,
    /// Without the root filesystem nothing runs, so it is always waited for.
    root_device: Option<String>,
}

/// Makes calls for a [`Watchdog`]. Its thread has the mounts that the caller had at the first.
pub struct Worker<'a> {
    watchdog: &'a Watchdog,
    thread: Option<Thread>,
}

type Job = Box<dyn FnOnce() + Send>;

struct Thread {
    jobs: Sender<Job>,
    id: Pid,
    handle: JoinHandle<()>,
}

fn stalled() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, "its filesystem is frozen or does not answer")
}

/// Starts a job whose end nobody waits for.
pub fn in_background(job: impl FnOnce() + Send + 'static) -> io::Result<()> {
    let sent = Thread::start()?.jobs.send(Box::new(job));
    sent.map_err(|_| io::Error::other("its thread has ended"))
}

impl Watchdog {
    pub fn new(run_dir: &Path) -> io::Result<Self> {
        let root = mounts::of("self")?.into_iter().rfind(|mount| mount.path == Path::new("/"));
        Ok(Self {
            locks: File::open(sxn_api::keeper::sockets(run_dir)).ok(),
            root_device: root.map(|mount| mount.device),
        })
    }

    pub fn worker(&self) -> Worker<'_> {
        Worker { watchdog: self, thread: None }
    }

    fn lock_file(&self, mount: &Mount, more: OFlags) -> Option<File> {
        let name = format!("stalled-{}", mount.device);
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | more;
        openat(self.locks.as_ref()?, name, flags, Mode::RUSR).ok().map(File::from)
    }

    fn is_stalled(&self, mount: &Mount) -> bool {
        self.lock_file(mount, OFlags::empty()).is_some_and(|file| file.try_lock_shared().is_err())
    }

    fn declare_stalled(&self, mount: &Mount) -> Option<File> {
        self.lock_file(mount, OFlags::CREATE).filter(|file| file.try_lock().is_ok())
    }
}

impl Thread {
    fn start() -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job>();
        let (ready, readiness) = mpsc::channel();
        let handle = thread::Builder::new().spawn(move || {
            // A thread that shares its root with another cannot change its mount namespace.
            _ = ready.send(unshare(CloneFlags::CLONE_FS).map(|()| gettid()));
            queue.into_iter().for_each(|job| job());
        })?;
        let id = readiness.recv().map_err(io::Error::other)??;
        Ok(Self { jobs, id, handle })
    }

    /// How often it has gone to sleep, if it sleeps now.
    fn sleeps(&self) -> Option<u64> {
        let status = Fields::status(self.id).ok()?;
        match status.word("State")? {
            "R" => None,
            _ => status.number("voluntary_ctxt_switches").ok(),
        }
    }

    fn timeout(&self) -> Duration {
        match fs::read(format!("/proc/{}/wchan", self.id)) {
            Ok(place) if place.starts_with(FROZEN_WAIT) => FROZEN_TIMEOUT,
            _ => HUNG_TIMEOUT,
        }
    }
}

impl Worker<'_> {
    /// Does `work` on the filesystem of `mount`. It may take any time as long as it gets on.
    pub fn run<T: Send + 'static>(
        &mut self,
        mount: &Mount,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        if self.watchdog.root_device.as_ref() == Some(&mount.device) {
            return work();
        }
        if self.watchdog.is_stalled(mount) {
            return Err(stalled());
        }
        let thread = self.thread.take().map_or_else(Thread::start, Ok)?;
        let (sender, outcome) = mpsc::channel();
        let lock = Arc::new(OnceLock::new());
        let held_by_job = lock.clone();
        let job = move || {
            // The caller may have stopped waiting.
            _ = sender.send(work());
            drop(held_by_job);
        };
        thread.jobs.send(Box::new(job)).map_err(|_| stalled())?;

        let mut last_sleep = None;
        let mut since = Instant::now();
        loop {
            match outcome.recv_timeout(LOOK_INTERVAL) {
                Ok(outcome) => {
                    self.thread = Some(thread);
                    return outcome;
                }
                Err(RecvTimeoutError::Disconnected) => return Err(stalled()),
                Err(RecvTimeoutError::Timeout) => {}
            }
            let sleep = thread.sleeps();
            if sleep.is_none() || sleep != last_sleep {
                last_sleep = sleep;
                since = Instant::now();
            } else if since.elapsed() >= thread.timeout() {
                lock.get_or_init(|| self.watchdog.declare_stalled(mount));
                return Err(stalled());
            }
        }
    }
}

impl Drop for Worker<'_> {
    fn drop(&mut self) {
        if let Some(Thread { jobs, handle, .. }) = self.thread.take() {
            drop(jobs);
            // A job that has panicked has been reported as stalled.
            _ = handle.join();
        }
    }
}
