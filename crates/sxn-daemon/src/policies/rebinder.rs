//! Keeps track of the profiles that are stale, and says which to rebind next.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use sxn_api::methods::{Source, Status};
use sxn_api::text::escape;

use super::builds::{objects_on_host, some_of};
use super::set::{Entry, PolicySet};

/// An update brings its files one after another. A rebind waits until none has come for so long,
/// but no longer than the second.
const QUIET: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// Between two tries after a failure. It doubles, up to the second.
const FIRST_PAUSE: Duration = Duration::from_secs(15);
const LONGEST_PAUSE: Duration = Duration::from_secs(3600);
/// So many unknown files are remembered for one profile.
const FILES: usize = 512;

/// Paths are escaped as in events.
#[derive(Default)]
struct Staleness {
    /// Its objects that have changed on the disk.
    changed: Vec<String>,
    /// Other files that its processes have run, and those of them that no rebind could add.
    unknown: BTreeSet<String>,
    rejected: BTreeSet<String>,
    /// Files that users' processes have run. Each new one has the profile analysed again, which
    /// adds it only if the machine's configuration names it.
    hints: BTreeSet<String>,
    has_new_hint: bool,
    /// When the first and the latest news came.
    news: Option<(Instant, Instant)>,
    failure: Option<Failure>,
}

struct Failure {
    cause: String,
    at: Instant,
    pause: Duration,
}

#[derive(Default)]
pub struct Rebinder {
    /// By the policy's name.
    profiles: BTreeMap<String, Staleness>,
    /// A hash of the times of the objects' directories, and when that was taken.
    pub directories: Option<(u64, Instant)>,
}

pub fn rebinds(entry: &Entry) -> bool {
    entry.source == Source::File
        && !objects_on_host(&entry.policy).is_empty()
        && entry.policy.calls.as_ref().is_some_and(|calls| calls.rebinds())
}

impl Staleness {
    fn is_stale(&self) -> bool {
        !self.changed.is_empty() || !self.unknown.is_empty()
    }

    fn note_news(&mut self, now: Instant) {
        self.news = Some((self.news.map_or(now, |(first, _)| first), now));
    }

    fn is_due(&self, now: Instant) -> bool {
        match (self.news, &self.failure) {
            _ if !self.is_stale() && !self.has_new_hint => false,
            (Some((first, latest)), _) => now - latest >= QUIET || now - first >= LONGEST_WAIT,
            (None, Some(failure)) => now - failure.at >= failure.pause,
            (None, None) => true,
        }
    }

    /// Gives the files to offer.
    fn start(&mut self) -> Vec<String> {
        self.news = None;
        self.has_new_hint = false;
        self.unknown.iter().cloned().collect()
    }

    fn finish(&mut self, offered: Vec<String>, failure: Option<String>, now: Instant) {
        let Some(cause) = failure else {
            self.failure = None;
            // `Rebinder::follow` takes out those that the profile has now.
            for file in offered {
                self.unknown.remove(&file);
                self.rejected.insert(file);
            }
            return;
        };
        let earlier = self.failure.as_ref();
        let pause = earlier.map_or(FIRST_PAUSE, |earlier| LONGEST_PAUSE.min(2 * earlier.pause));
        self.failure = Some(Failure { cause, at: now, pause });
    }
}

impl Rebinder {
    pub fn set_changed(&mut self, name: &str, paths: Vec<String>) {
        let profile = self.profiles.entry(name.to_owned()).or_default();
        if profile.changed != paths {
            profile.changed = paths;
            profile.note_news(Instant::now());
        }
    }

    /// A process that is bound to a policy runs these files.
    pub fn add_seen(&mut self, name: &str, entry: &Entry, files: BTreeSet<String>) {
        let objects = objects_on_host(&entry.policy).iter();
        let known: BTreeSet<_> = objects.map(|object| escape(&object.path)).collect();
        let profile = self.profiles.entry(name.to_owned()).or_default();
        for file in files.difference(&known) {
            if profile.unknown.len() + profile.rejected.len() < FILES
                && !profile.rejected.contains(file)
                && profile.unknown.insert(file.clone())
            {
                profile.note_news(Instant::now());
            }
        }
    }

    pub fn add_hints(&mut self, name: &str, files: BTreeSet<String>) {
        let profile = self.profiles.entry(name.to_owned()).or_default();
        for file in files {
            if profile.hints.len() < FILES && profile.hints.insert(file) {
                profile.has_new_hint = true;
                profile.note_news(Instant::now());
            }
        }
    }

    /// Forgets what the policies now in force have made up for.
    pub fn follow(&mut self, policies: &PolicySet) {
        self.profiles.retain(|name, profile| {
            let Some(entry) = policies.get(name) else { return false };
            if !profile.unknown.is_empty() || !profile.rejected.is_empty() {
                for object in objects_on_host(&entry.policy) {
                    let path = escape(&object.path);
                    profile.unknown.remove(&path);
                    profile.rejected.remove(&path);
                }
            }
            if !profile.is_stale() && !profile.has_new_hint {
                profile.news = None;
                profile.failure = None;
            }
            true
        });
    }

    /// Gives a policy to rebind, and the files to add to it.
    pub fn start(&mut self, policies: &PolicySet) -> Option<(String, Vec<String>)> {
        let may = |name: &str| policies.get(name).is_some_and(|entry| rebinds(entry));
        let mut all = self.profiles.iter_mut();
        let now = Instant::now();
        let (name, profile) = all.find(|(name, profile)| profile.is_due(now) && may(name))?;
        Some((name.clone(), profile.start()))
    }

    pub fn finish(&mut self, name: &str, offered: Vec<String>, failure: Option<String>) {
        let profile = self.profiles.entry(name.to_owned()).or_default();
        profile.finish(offered, failure, Instant::now());
    }

    pub fn report(&self, policies: &PolicySet, status: &mut Status) {
        for (name, profile) in &self.profiles {
            let Some(entry) = policies.get(name) else { continue };
            if !profile.is_stale() {
                continue;
            }
            let cause = if profile.changed.is_empty() {
                format!("it lacks {}", some_of(profile.unknown.iter()))
            } else {
                format!("{} changed", some_of(profile.changed.iter()))
            };
            let by_hand = "run `sxnctl profile rebind --all`";
            let remedy = match &profile.failure {
                _ if !rebinds(entry) => by_hand.to_owned(),
                Some(failure) => format!("sxnd cannot rebind it: {}; {by_hand}", failure.cause),
                None => "sxnd is about to rebind it".to_owned(),
            };
            status
                .problems
                .push(format!("policy {name}: its profile is stale, since {cause}; {remedy}"));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        /// Each step takes some seconds, may bring a file, and says whether a rebind would fail.
        #[test]
        fn a_stale_profile_is_tried_soon_and_not_in_a_loop(
            steps in prop::collection::vec((0..40_u64, any::<bool>(), any::<bool>()), 1..200),
        ) {
            let mut profile = Staleness::default();
            let mut now = Instant::now();
            let mut untried_since = None;
            let mut tried_at = None;
            for (index, (seconds, brings_file, fails)) in steps.into_iter().enumerate() {
                now += Duration::from_secs(seconds);
                if brings_file {
                    profile.unknown.insert(index.to_string());
                    profile.note_news(now);
                    untried_since.get_or_insert(now);
                }
                if !profile.is_due(now) {
                    prop_assert!(untried_since.is_none_or(|since| now - since < LONGEST_WAIT));
                    prop_assert!(!profile.is_stale() || profile.is_due(now + LONGEST_PAUSE));
                    continue;
                }
                prop_assert!(profile.is_stale());
                let has_paused = tried_at.is_none_or(|at| now - at >= FIRST_PAUSE);
                prop_assert!(untried_since.take().is_some() || has_paused);
                tried_at = Some(now);
                let offered = profile.start();
                profile.finish(offered, fails.then(String::new), now);
                prop_assert_eq!(profile.is_stale(), fails);
            }
        }
    }
}
