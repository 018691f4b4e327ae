//! What the latest change could not put in force, and when that is tried again.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use sxn_common::component::Component;
use tracing::warn;

/// The pause before another try. It doubles with each failure.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

struct Failure {
    problem: String,
    time: Instant,
    pause: Duration,
}

#[derive(Default)]
pub struct Failures {
    by_component: RefCell<BTreeMap<u32, Failure>>,
    /// Why a failed change could not be taken back.
    astray: RefCell<Option<String>>,
}

impl Failures {
    pub(super) fn note(&self, component: Component, problem: String) {
        let mut all = self.by_component.borrow_mut();
        let last = all.get(&(component as u32));
        if last.is_none_or(|last| last.problem != problem) {
            warn!("{problem}");
        }
        let pause = last.map_or(FIRST_PAUSE, |last| LONGEST_PAUSE.min(2 * last.pause));
        all.insert(component as u32, Failure { problem, time: Instant::now(), pause });
    }

    pub(super) fn clear(&self, component: Component) {
        self.by_component.borrow_mut().remove(&(component as u32));
    }

    pub(super) fn set_astray(&self, cause: Option<String>) {
        self.astray.replace(cause);
    }

    pub fn has(&self, component: Component) -> bool {
        self.by_component.borrow().contains_key(&(component as u32))
    }

    pub fn is_retry_due(&self) -> bool {
        let all = self.by_component.borrow();
        let is_due = |failure: &Failure| failure.time.elapsed() >= failure.pause;
        all.values().any(is_due) || self.astray.borrow().is_some()
    }

    pub fn problems(&self) -> Vec<String> {
        let all = self.by_component.borrow();
        let mut problems: Vec<_> = all.values().map(|failure| failure.problem.clone()).collect();
        if let Some(cause) = &*self.astray.borrow() {
            problems.push(format!("the kernel may not have the policies that are listed: {cause}"));
        }
        problems
    }
}
