//! Keeps a filesystem or a name service that does not answer from stopping a process that serves
//! many.
//!
//! A call into one cannot be cancelled. So [`limit`] makes it on a thread that can be left behind,
//! and until that thread returns, all further work on the same resource fails at once. The caller
//! waits for the timeout at most.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Sender};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use sxn_api::text::shown;

use crate::mounts::{self, Mount};

pub const TIMEOUT: Duration = Duration::from_secs(5);
const IDLE_THREADS: usize = 2;

/// Gets the way to its own thread, so that it can offer that for the next job.
struct Job(Box<dyn FnOnce(Sender<Job>) + Send>, Sender<Job>);

struct Threads {
    idle: Vec<Sender<Job>>,
    /// The resource and the deadline of each job that runs, by its number.
    running: BTreeMap<u64, (String, Instant)>,
    jobs: u64,
}

static THREADS: Mutex<Threads> =
    Mutex::new(Threads { idle: Vec::new(), running: BTreeMap::new(), jobs: 0 });

/// No holder of these locks leaves its data half changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn no_answer(resource: &str) -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, format!("{resource} does not answer"))
}

pub fn is_stall(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::TimedOut)
}

fn new_thread() -> io::Result<Sender<Job>> {
    let (sender, jobs) = mpsc::channel();
    thread::Builder::new().spawn(move || {
        for Job(work, own) in jobs {
            work(own);
        }
    })?;
    Ok(sender)
}

/// Does `work` unless `resource` is stalled. After the timeout, the work goes on unheard.
pub fn limit<T: Send + 'static>(
    resource: &str,
    timeout: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> io::Result<T> {
    let mut threads = lock(&THREADS);
    let now = Instant::now();
    if threads.running.values().any(|(other, deadline)| other == resource && *deadline <= now) {
        return Err(no_answer(resource));
    }
    let thread = threads.idle.pop().map_or_else(new_thread, Ok)?;
    threads.jobs += 1;
    let number = threads.jobs;
    threads.running.insert(number, (resource.to_owned(), now + timeout));
    drop(threads);

    let (sender, outcome) = mpsc::channel();
    let job = move |own| {
        let outcome = work();
        let mut threads = lock(&THREADS);
        threads.running.remove(&number);
        if threads.idle.len() < IDLE_THREADS {
            threads.idle.push(own);
        }
        drop(threads);
        // The caller may have stopped waiting.
        _ = sender.send(outcome);
    };
    thread.send(Job(Box::new(job), thread.clone())).map_err(|_| no_answer(resource))?;
    outcome.recv_timeout(timeout).map_err(|_| no_answer(resource))
}

/// The mounts that can wait for a server or a process, and so for good.
#[derive(Clone, Default)]
pub struct RemoteMounts {
    /// Each with its kind.
    mounts: Vec<(PathBuf, String)>,
}

impl RemoteMounts {
    /// Looks at none of them. Without `/proc`, none is known.
    pub fn read() -> Self {
        let remote = mounts::of("self").unwrap_or_default().into_iter().filter(Mount::may_stall);
        Self { mounts: remote.map(|mount| (mount.path, mount.kind)).collect() }
    }

    pub fn has_one_at(&self, path: &Path) -> bool {
        self.mounts.iter().any(|(mount, _)| mount == path)
    }

    fn on_the_way_to(&self, path: &Path) -> impl Iterator<Item = &(PathBuf, String)> {
        self.mounts.iter().filter(move |(mount, _)| path.starts_with(mount))
    }

    /// Not even SIGKILL ends a thread whose request a FUSE server has taken.
    pub fn leads_into_fuse(&self, path: &Path) -> bool {
        self.on_the_way_to(path).any(|(_, kind)| kind.starts_with("fuse"))
    }

    fn innermost(&self, path: &Path) -> Option<&PathBuf> {
        self.on_the_way_to(path).map(|(mount, _)| mount).max()
    }

    /// Does `work`, which looks at `path`, within `timeout`.
    pub fn limit<T: Send + 'static>(
        &self,
        path: &Path,
        timeout: Duration,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<T> {
        // A link can lead from a local path into any mount.
        let resource = self.innermost(path).map_or(path, PathBuf::as_path);
        limit(&shown(resource), timeout, work)
    }

    /// The same for work that follows no link. That needs no thread if the path is local.
    pub fn limit_if_remote<T: Send + 'static>(
        &self,
        path: &Path,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<T> {
        match self.innermost(path) {
            Some(mount) => limit(&shown(mount), TIMEOUT, work),
            None => Ok(work()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const AMPLE: Duration = Duration::from_secs(600);

    #[test]
    fn a_stalled_resource_fails_alone_and_until_it_answers() {
        let (release, released) = mpsc::channel::<()>();
        let hung = limit("hung", Duration::from_millis(1), move || released.recv());
        assert_eq!(hung.unwrap_err().to_string(), "hung does not answer");
        let refused = limit("hung", AMPLE, || ());
        assert!(is_stall(&refused.unwrap_err().into()));
        assert_eq!(limit("other", AMPLE, || 7).unwrap(), 7);
        drop(release);
        while limit("hung", AMPLE, || ()).is_err() {
            thread::yield_now();
        }
    }
}
