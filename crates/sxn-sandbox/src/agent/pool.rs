//! The threads that serve calls. One is enough until it blocks, or falls behind while a CPU is
//! free.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::{self, Thread};
use std::time::Duration;

use nix::sched::{CloneFlags, unshare};
use rustix::io::Errno;

use super::Agent;
use super::call::{Notification, Reply};
use crate::locked;
use crate::sys::process::{INTERRUPT, signal_thread};

const TICK: Duration = Duration::from_millis(10);
const WORKERS: usize = 4096;
/// The kernel turns it into EINTR or a new try, as the signal's handler asks.
const ERESTARTSYS: i32 = 512;

#[derive(Default)]
struct Worker {
    worker: i32,
    /// The id of the call in hand, and its thread.
    call: Option<(u64, i32)>,
    /// The call that was in hand at the last tick.
    seen: Option<u64>,
    is_interrupted: bool,
}

struct Pool {
    agent: Agent,
    workers: Mutex<Vec<Arc<Mutex<Worker>>>>,
    idle: AtomicUsize,
    received: AtomicU64,
    cpus: usize,
    watcher: Thread,
    is_watcher_asleep: AtomicBool,
}

/// A caller sleeps interruptibly until a signal comes for it, and from then on only killably.
fn has_signal(thread: i32) -> bool {
    let status = std::fs::read(format!("/proc/{thread}/stat")).unwrap_or_default();
    status.rsplit(|byte| *byte == b')').next().is_some_and(|rest| rest.starts_with(b" D"))
}

impl Pool {
    fn serve(&self, call: &Notification, seat: &Mutex<Worker>) {
        locked(seat).call = Some((call.id, call.thread));
        if self.is_watcher_asleep.load(SeqCst) {
            self.watcher.unpark();
        }
        let result = self.agent.perform(call);
        let was_interrupted = {
            let mut seat = locked(seat);
            seat.call = None;
            std::mem::take(&mut seat.is_interrupted)
        };
        if was_interrupted {
            // This takes a signal that is still on its way, which must not cut the answer short.
            thread::yield_now();
        }
        let listener = &self.agent.listener;
        let fail = |errno| listener.answer(call.id, 0, errno, 0);
        // An answer fails only if its caller has gone.
        _ = match result {
            Ok(Reply::Value(value)) => listener.answer(call.id, value, 0, 0),
            Ok(Reply::Run) => {
                listener.answer(call.id, 0, 0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32)
            }
            Ok(Reply::File(file, closes)) => listener
                .give(call.id, file.as_fd(), closes, None)
                .or_else(|errno| fail(errno.raw_os_error())),
            Ok(Reply::FileAt(file, closes, number)) => listener
                .give(call.id, file.as_fd(), closes, Some(number))
                .or_else(|_| listener.give(call.id, file.as_fd(), closes, None))
                .or_else(|errno| fail(errno.raw_os_error())),
            Err(Errno::INTR) if was_interrupted => fail(ERESTARTSYS),
            Err(errno) => fail(errno.raw_os_error()),
        };
    }

    /// Starts as one of the idle.
    fn work(&self, seat: &Mutex<Worker>) {
        locked(seat).worker = nix::unistd::gettid().as_raw();
        loop {
            let request = match self.agent.listener.receive() {
                Ok(request) => request,
                Err(Errno::INTR | Errno::NOENT) if !self.agent.listener.is_deserted() => continue,
                // It stays counted as idle, since no call is left to come.
                Err(_) => return,
            };
            self.idle.fetch_sub(1, SeqCst);
            self.received.fetch_add(1, SeqCst);
            let thread = request.pid as i32;
            let number = request.data.nr.into();
            let call = Notification {
                agent: &self.agent,
                id: request.id,
                thread,
                number,
                arguments: request.data.args,
                trail: Default::default(),
                ignores_case: false.into(),
            };
            self.serve(&call, seat);
            // Each call wakes every idle thread.
            if self
                .idle
                .fetch_update(SeqCst, SeqCst, |idle| (idle < self.cpus).then_some(idle + 1))
                .is_err()
            {
                return;
            }
        }
    }

    fn grow(self: &Arc<Self>) {
        let pool = self.clone();
        let seat = Arc::<Mutex<Worker>>::default();
        locked(&self.workers).push(seat.clone());
        self.idle.fetch_add(1, SeqCst);
        let work = move || {
            if unshare(CloneFlags::CLONE_FS).is_ok() && pool.agent.enter_view().is_ok() {
                pool.work(&seat);
            } else {
                pool.idle.fetch_sub(1, SeqCst);
            }
        };
        // The next tick tries again.
        if thread::Builder::new().stack_size(256 << 10).spawn(work).is_err() {
            self.idle.fetch_sub(1, SeqCst);
        }
    }

    /// Ends the waits whose callers have died or have a signal to handle. Gives the number of
    /// threads.
    fn look(&self) -> usize {
        let mut workers = locked(&self.workers);
        workers.retain(|seat| Arc::strong_count(seat) > 1);
        for seat in workers.iter() {
            let mut seat = locked(seat);
            let Some((id, thread)) = seat.call else { continue };
            if seat.seen.replace(id) == Some(id)
                && (has_signal(thread) || self.agent.listener.is_waiting(id).is_err())
            {
                seat.is_interrupted = true;
                _ = signal_thread(std::process::id() as i32, seat.worker, INTERRUPT as i32);
            }
        }
        workers.len()
    }
}

/// Serves until the process ends. The threads inherit this one's Landlock rules.
pub fn serve(agent: Agent) {
    let pool = Arc::new(Pool {
        agent,
        workers: Mutex::default(),
        idle: AtomicUsize::new(0),
        received: AtomicU64::new(0),
        cpus: rustix::thread::sched_getaffinity(None).map_or(1, |cpus| cpus.count() as usize),
        watcher: thread::current(),
        is_watcher_asleep: AtomicBool::new(false),
    });
    let mut before = 0;
    loop {
        pool.is_watcher_asleep.store(true, SeqCst);
        let threads = pool.look();
        let idle = pool.idle.load(SeqCst);
        let received = pool.received.load(SeqCst);
        let is_still = std::mem::replace(&mut before, received) == received;
        if is_still && idle >= threads.max(1) {
            thread::park();
        } else if idle == 0 && threads < if is_still { WORKERS } else { pool.cpus } {
            pool.grow();
        }
        pool.is_watcher_asleep.store(false, SeqCst);
        thread::sleep(TICK);
    }
}
