//! The daemon's tasks, and its dealings with systemd and signals.

use std::fs;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result};
use sd_notify::NotifyState;
use sxn_host::pins::gone;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{JoinSet, LocalSet, spawn_local, yield_now};
use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep, timeout};
use tracing::{debug, info, warn};

use crate::daemon::Daemon;
use crate::sys::readable;
use crate::{Options, bpf, control};

const TICK: Duration = Duration::from_secs(1);
/// A directory service, and a link in a policy's path, change without notice.
const REFRESH_INTERVAL: Duration = Duration::from_secs(60);
/// For the metrics. `status` inspects for itself.
const INSPECTION_INTERVAL: Duration = Duration::from_secs(10);
/// Less than the unit's `TimeoutStopSec`.
const STOP_TIMEOUT: Duration = Duration::from_secs(12);

/// Runs until a signal or `sxnctl unload` stops the daemon.
pub fn serve(options: Options) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = LocalSet::new().block_on(&runtime, run(options));
    // A thread may be stuck in a filesystem for good.
    runtime.shutdown_background();
    result
}

fn notify(state: NotifyState) {
    if let Err(error) = sd_notify::notify(&[state]) {
        debug!("cannot reach systemd: {error}");
    }
}

/// Does `job` at each `period`, but never twice at once.
async fn repeat(period: Duration, daemon: Rc<Daemon>, job: impl AsyncFn(&Daemon)) -> Result<()> {
    let mut ticks = interval_at(Instant::now() + period, period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    loop {
        ticks.tick().await;
        job(&daemon).await;
    }
}

async fn read_ring(daemon: Rc<Daemon>) -> Result<()> {
    let ring = readable(daemon.ring()?)?;
    loop {
        let mut ready = ring.readable().await?;
        match daemon.store_some().await {
            Ok(true) => yield_now().await,
            Ok(false) => ready.clear_ready(),
            Err(error) => {
                warn!("cannot store an event: {error:#}");
                sleep(TICK).await;
            }
        }
    }
}

/// Makes a change of users or groups count at once.
async fn follow_accounts(daemon: Rc<Daemon>) -> Result<()> {
    let news = readable(daemon.account_news()?)?;
    loop {
        news.readable().await?.clear_ready();
        daemon.refresh(false).await;
        daemon.keep_in_force().await;
    }
}

async fn inspect_for_metrics(daemon: &Daemon) {
    if daemon.has_metrics() {
        daemon.inspect().await;
    }
}

/// Tells systemd that the main thread is not stuck.
async fn feed_watchdog(daemon: &Daemon) {
    notify(NotifyState::Watchdog);
    if daemon.was_unloaded_by_another() {
        daemon.ask_to_stop();
    }
}

fn start_tasks(daemon: &Rc<Daemon>) -> JoinSet<Result<()>> {
    let mut tasks = JoinSet::new();
    tasks.spawn_local(read_ring(daemon.clone()));
    tasks.spawn_local(follow_accounts(daemon.clone()));
    tasks.spawn_local(repeat(TICK, daemon.clone(), Daemon::keep_records));
    tasks.spawn_local(repeat(TICK, daemon.clone(), Daemon::expire_commits));
    tasks.spawn_local(repeat(TICK, daemon.clone(), Daemon::rebind_profiles));
    tasks.spawn_local(repeat(TICK, daemon.clone(), Daemon::keep_in_force));
    tasks.spawn_local(repeat(TICK, daemon.clone(), Daemon::tend_protections));
    tasks.spawn_local(repeat(TICK, daemon.clone(), feed_watchdog));
    tasks.spawn_local(repeat(INSPECTION_INTERVAL, daemon.clone(), inspect_for_metrics));
    tasks.spawn_local(repeat(REFRESH_INTERVAL, daemon.clone(), async |daemon| {
        daemon.refresh(true).await
    }));
    tasks
}

async fn say_ready(daemon: &Rc<Daemon>) -> Result<()> {
    let status = daemon.status().await?;
    if status.protections.iter().any(|protection| protection.proven) {
        info!("ready in {} mode: the kernel has refused a test attack", status.mode);
    } else {
        info!("ready in {} mode, with nothing attached", status.mode);
    }
    for problem in status.problems {
        warn!("{problem}");
    }
    bpf::release_memory();
    crate::sys::page_out_code();
    notify(NotifyState::Ready);
    Ok(())
}

async fn run(options: Options) -> Result<()> {
    let mut hangup = signal(SignalKind::hangup())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let socket = options.run_dir.join(sxn_api::SOCKET);
    let daemon = Daemon::start(options).await?;
    let mut tasks = start_tasks(&daemon);
    let listener = control::listen(&socket)?;
    say_ready(&daemon).await?;
    tasks.spawn_local(control::serve(listener, daemon.clone()));

    let outcome = loop {
        tokio::select! {
            _ = hangup.recv() => {
                let daemon = daemon.clone();
                // A failure goes to the log and to `status`.
                spawn_local(async move { _ = daemon.reload().await });
            }
            _ = terminate.recv() => break Ok(()),
            _ = interrupt.recv() => break Ok(()),
            () = daemon.is_asked_to_stop() => break Ok(()),
            // Without any one of them, the daemon would only seem well.
            Some(ended) = tasks.join_next() => break ended?.context("a task has failed"),
        }
    };
    notify(NotifyState::Stopping);
    if let Err(error) = gone(fs::remove_file(&socket)) {
        warn!("cannot remove {}: {error}", socket.display());
    }
    if timeout(STOP_TIMEOUT, daemon.finish()).await.is_err() {
        warn!("stopped in the middle of some work, which the next daemon takes up");
    }
    daemon.make_way()?;
    outcome
}
