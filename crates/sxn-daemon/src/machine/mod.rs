//! The machine's users, groups and paths, as the main thread sees them: a snapshot that never
//! waits, and lookups that it can await.

mod facts;
mod lookups;
mod subordinates;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, Result};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use sxn_policy::host::Questions;
use tokio::sync::Mutex;

pub use self::facts::Facts;
use self::lookups::Lookups;
use crate::stall::in_background;

/// So many uids without a user are remembered, so that they are not looked up for each event.
const STRANGERS: usize = 4096;

pub struct Machine {
    lookups: Lookups,
    /// Watches `/etc`.
    inotify: Inotify,
    accounts_have_changed: Cell<bool>,
    /// A refresh is under way that such a change has asked for.
    is_reading_news: Cell<bool>,
    /// Held during a refresh.
    refreshing: Mutex<()>,
    /// The uids that have been looked up since the last refresh.
    asked: RefCell<BTreeSet<u32>>,
    /// What has not answered since the last refresh began.
    stalls: RefCell<BTreeSet<String>>,
}

impl Machine {
    pub fn new() -> Result<Self> {
        let watch = || {
            let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
            inotify
                .add_watch("/etc", AddWatchFlags::IN_CLOSE_WRITE | AddWatchFlags::IN_MOVED_TO)?;
            nix::Result::Ok(inotify)
        };
        Ok(Self {
            lookups: Lookups::default(),
            inotify: watch().map_err(io::Error::from).context("cannot watch /etc")?,
            accounts_have_changed: Cell::new(false),
            is_reading_news: Cell::new(false),
            refreshing: Mutex::new(()),
            asked: RefCell::default(),
            stalls: RefCell::default(),
        })
    }

    pub fn facts(&self) -> Arc<Facts> {
        self.lookups.facts()
    }

    /// Readable when the accounts may have changed.
    pub fn news(&self) -> io::Result<OwnedFd> {
        self.inotify.as_fd().try_clone_to_owned()
    }

    /// Whether `/etc/passwd`, `/etc/group` or `/etc/subuid` has changed since the last refresh began.
    pub fn has_news(&self) -> bool {
        while let Ok(events) = self.inotify.read_events() {
            // An event without a name says that some were lost.
            let mut names = events.into_iter().map(|event| event.name);
            if names.any(|name| {
                name.is_none_or(|name| ["passwd", "group", "subuid"].iter().any(|one| name == *one))
            }) {
                self.accounts_have_changed.set(true);
            }
        }
        self.accounts_have_changed.get()
    }

    async fn look_up(&self, work: impl FnOnce(Lookups) -> Vec<io::Error> + Send + 'static) {
        let lookups = self.lookups.clone();
        let failures = in_background(move || work(lookups)).await;
        self.stalls.borrow_mut().extend(failures.iter().map(io::Error::to_string));
    }

    /// Answers the questions of policies that are about to be loaded.
    pub async fn answer(&self, questions: Questions) {
        self.look_up(move |lookups| {
            let mut failures = lookups.names(&questions);
            failures.extend(lookups.paths(&questions, false));
            lookups.programs(&questions);
            failures
        })
        .await;
    }

    /// Whether the facts lack a change in `/etc`, so that a refresh is worth waiting for.
    pub fn is_behind(&self) -> bool {
        self.has_news() || self.is_reading_news.get()
    }

    /// Reads the accounts again, and answers the questions of the policies in force again. Unless
    /// it `is_due`, it only sees to it that the latest change in `/etc` has been read.
    pub async fn refresh(&self, is_due: bool, questions: impl FnOnce() -> Questions) {
        let _refreshing = self.refreshing.lock().await;
        if !self.has_news() && !is_due {
            return;
        }
        self.is_reading_news.set(self.accounts_have_changed.take());
        self.asked.borrow_mut().clear();
        let questions = questions();
        let lookups = self.lookups.clone();
        let failures = in_background(move || {
            let mut failures = lookups.accounts();
            failures.extend(lookups.names(&questions));
            failures.extend(lookups.paths(&questions, true));
            failures
        })
        .await;
        self.is_reading_news.set(false);
        self.stalls.replace(failures.iter().map(io::Error::to_string).collect());
    }

    /// Whether [`Self::meet`] would have to look `uid` up.
    pub fn is_new(&self, uid: u32) -> bool {
        !self.facts().is_known(uid) && !self.asked.borrow().contains(&uid)
    }

    /// Looks a user up who is not listed.
    pub async fn meet(&self, uid: u32) {
        if !self.is_new(uid) {
            return;
        }
        self.look_up(move |lookups| lookups.user_by_id(uid).err().into_iter().collect()).await;
        let mut asked = self.asked.borrow_mut();
        if asked.len() == STRANGERS {
            asked.clear();
        }
        asked.insert(uid);
    }

    pub fn keep_only(&self, questions: &Questions) {
        self.lookups.keep_only(questions);
    }

    pub fn warnings(&self) -> Vec<String> {
        let stalls = self.stalls.borrow();
        stalls.iter().map(|stall| format!("{stall}, so sxnd goes by what it last knew")).collect()
    }
}
