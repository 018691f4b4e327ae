//! The task that brings the files' own labels in line with what is named, and follows renames. It
//! runs while there is such work, beside everything else that the daemon does.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tokio::sync::watch;
use tokio::task::{AbortHandle, spawn_local};

use super::finder::Finder;
use super::labels::Labels;
use super::mending::Change;
use super::naming::Naming;
use super::path_of;
use super::rows::Entry;
use super::state::SharedLabels;
use super::steps::Rename;
use crate::stall::{RemoteMounts, in_background};

/// Between two searches, while some mount does not answer.
const STALL_PAUSE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Search {
    /// What is named now, and what the labels were last brought in line with.
    wanted: Option<Arc<Naming>>,
    followed: Option<Arc<Naming>>,
    must_start_over: bool,
    /// When the latest search began.
    started: Option<Instant>,
    /// Those that have had the time to come to pass.
    renames: Vec<Rename>,
    /// The task has it while it is in the background.
    finder: Finder,
    warnings: Vec<String>,
    problems: Vec<String>,
    failure: Option<String>,
    task: Option<AbortHandle>,
    is_running: watch::Sender<bool>,
}

impl Drop for Search {
    fn drop(&mut self) {
        self.task.iter().for_each(AbortHandle::abort);
    }
}

impl Search {
    pub fn follow(&mut self, naming: Naming) {
        self.wanted = Some(Arc::new(naming));
    }

    pub fn start_over(&mut self) {
        self.must_start_over = true;
    }

    fn has_work(&self) -> bool {
        let has_changed = self.wanted != self.followed;
        has_changed || self.must_start_over || !self.renames.is_empty() || self.finder.has_work()
    }

    pub fn problems(&self) -> Vec<String> {
        let failure = self.failure.iter();
        let failure =
            failure.map(|cause| format!("the labels do not follow the policies: {cause}"));
        failure.chain(self.problems.iter().cloned()).collect()
    }

    pub fn warnings(&self) -> Vec<String> {
        let mut all = self.warnings.clone();
        if *self.is_running.borrow() && self.started.is_some() {
            all.push("the search for the files that policies name is still under way".into());
        }
        all
    }
}

/// Fails once the programs have been detached, which also ends the task.
fn with_search<T>(state: &SharedLabels, work: impl FnOnce(&mut Search) -> T) -> Result<T> {
    let mut state = state.borrow_mut();
    Ok(work(&mut state.attached.as_mut().context("the programs are not attached")?.search))
}

/// Starts the task, if there is work and it is not running. Gives a future that ends when the task
/// does.
pub fn resume(state: &SharedLabels) -> impl Future<Output = ()> + use<> {
    let mut is_running = None;
    if let Some(attached) = &mut state.borrow_mut().attached {
        let search = &mut attached.search;
        search.renames.append(&mut attached.trails.renames);
        let is_retry_due = search.started.is_none_or(|started| started.elapsed() >= STALL_PAUSE);
        search.must_start_over |= search.finder.has_stalled() && is_retry_due;
        search.finder.look_again();
        if !*search.is_running.borrow() && search.wanted.is_some() && search.has_work() {
            search.is_running.send_replace(true);
            search.task =
                Some(spawn_local(run(state.clone(), attached.labels.clone())).abort_handle());
        }
        is_running = Some(search.is_running.subscribe());
    }
    async move {
        if let Some(mut is_running) = is_running {
            // An error says that the programs have been detached, so the task has ended too.
            _ = is_running.wait_for(|is_running| !is_running).await;
        }
    }
}

async fn run(state: SharedLabels, labels: Arc<Labels>) {
    let mut outcome = Ok(());
    while outcome.is_ok() && with_search(&state, |search| search.has_work()).unwrap_or(false) {
        outcome = pass(&state, &labels).await;
    }
    if let Some(attached) = &mut state.borrow_mut().attached {
        let search = &mut attached.search;
        search.failure = outcome.err().map(|error| format!("{error:#}"));
        if !search.finder.has_stalled() {
            search.started = None;
        }
        search.is_running.send_replace(false);
    }
}

async fn pass(state: &SharedLabels, labels: &Arc<Labels>) -> Result<()> {
    let naming = with_search(state, |search| search.wanted.clone())?.unwrap_or_default();
    let followed = with_search(state, |search| search.followed.clone())?;
    if followed.as_ref() != Some(&naming) {
        follow(state, labels, followed, &naming).await?;
    }
    note_renames(state, labels).await?;
    let has_work = with_search(state, |search| {
        if std::mem::take(&mut search.must_start_over) {
            search.finder.start_over(&naming);
            search.started = Some(Instant::now());
        }
        search.finder.has_work()
    })?;
    if has_work {
        with_finder(state, labels, &naming, Finder::round).await?;
    }
    Ok(())
}

/// Does `work` in the background, and stores the labels that come of it.
async fn with_finder(
    state: &SharedLabels,
    labels: &Arc<Labels>,
    naming: &Arc<Naming>,
    work: fn(&mut Finder, &Naming, &Arc<Labels>),
) -> Result<()> {
    let mut finder = with_search(state, |search| std::mem::take(&mut search.finder))?;
    let labels = labels.clone();
    let naming = naming.clone();
    let finder = in_background(move || {
        work(&mut finder, &naming, &labels);
        finder
    });
    let finder = finder.await;
    with_search(state, |search| {
        search.warnings = finder.warnings();
        search.problems = finder.problems();
        search.finder = finder;
    })?;
    state.borrow_mut().take_steps()
}

/// Drops the labels that nothing names any more, and plans the search for what is named now.
async fn follow(
    state: &SharedLabels,
    labels: &Arc<Labels>,
    old: Option<Arc<Naming>>,
    new: &Arc<Naming>,
) -> Result<()> {
    labels.forget_directories()?;
    if old.as_ref().is_none_or(|old| old.trusted != new.trusted) {
        Change { old: old.as_deref(), new }.apply(&mut state.borrow_mut(), labels)?;
    }
    let is_first = old.is_none();
    let old = old.unwrap_or_default();
    // A name that is still watched would bring its label back.
    let dropped: Vec<_> = old.files.keys().filter(|path| !new.files.contains_key(*path)).collect();
    if !dropped.is_empty() {
        with_search(state, |search| dropped.iter().for_each(|path| search.finder.watch(path, 0)))?;
        with_finder(state, labels, new, Finder::watch_now).await?;
    }
    state.borrow_mut().strip(|entry| new.lost_by(entry.names()), 0)?;
    with_search(state, |search| {
        for (path, bit) in new.files.iter().filter(|(path, bit)| old.files.get(*path) != Some(bit))
        {
            search.finder.watch(path, *bit);
        }
        search.must_start_over |= is_first || !old.has_same_patterns(new);
        search.followed = Some(new.clone());
    })
}

/// Stores the new paths of the files whose renames have come to pass.
async fn note_renames(state: &SharedLabels, labels: &Arc<Labels>) -> Result<()> {
    let mut renames = with_search(state, |search| std::mem::take(&mut search.renames))?;
    if renames.is_empty() {
        return Ok(());
    }
    let labels = labels.clone();
    let renames = in_background(move || {
        let mounts = RemoteMounts::read();
        renames.retain(|Rename { identity, path }| {
            labels.probe(&path_of(path), 0, &mounts).is_ok_and(|found| found.identity == *identity)
        });
        renames
    });
    let renames = renames.await;
    let store = &mut state.borrow_mut().store;
    for Rename { identity, path } in renames {
        if let Some(entry) = store.get(&identity)? {
            store.put(Entry { path, ..entry });
        }
    }
    store.flush_if_possible();
    Ok(())
}
