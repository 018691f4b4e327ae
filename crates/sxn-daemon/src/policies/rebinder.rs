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

    fn note_news(&mut self) {
        let now = Instant::now();
        self.news = Some((self.news.map_or(now, |(first, _)| first), now));
    }

    fn is_due(&self) -> bool {
        match (self.news, &self.failure) {
            _ if !self.is_stale() && !self.has_new_hint => false,
            (Some((first, latest)), _) => {
                latest.elapsed() >= QUIET || first.elapsed() >= LONGEST_WAIT
            }
            (None, Some(failure)) => failure.at.elapsed() >= failure.pause,
            (None, None) => true,
        }
    }
}

impl Rebinder {
    pub fn set_changed(&mut self, name: &str, paths: Vec<String>) {
        let profile = self.profiles.entry(name.to_owned()).or_default();
        if profile.changed != paths {
            profile.changed = paths;
            profile.note_news();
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
                profile.note_news();
            }
        }
    }

    pub fn add_hints(&mut self, name: &str, files: BTreeSet<String>) {
        let profile = self.profiles.entry(name.to_owned()).or_default();
        for file in files {
            if profile.hints.len() < FILES && profile.hints.insert(file) {
                profile.has_new_hint = true;
                profile.note_news();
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
        let (name, profile) = all.find(|(name, profile)| profile.is_due() && may(name))?;
        profile.news = None;
        profile.has_new_hint = false;
        Some((name.clone(), profile.unknown.iter().cloned().collect()))
    }

    pub fn finish(&mut self, name: &str, offered: Vec<String>, failure: Option<String>) {
        let profile = self.profiles.entry(name.to_owned()).or_default();
        let Some(cause) = failure else {
            profile.failure = None;
            // `follow` takes out those that the profile has now.
            for file in offered {
                profile.unknown.remove(&file);
                profile.rejected.insert(file);
            }
            return;
        };
        let earlier = profile.failure.as_ref();
        let pause = earlier.map_or(FIRST_PAUSE, |earlier| LONGEST_PAUSE.min(2 * earlier.pause));
        profile.failure = Some(Failure { cause, at: Instant::now(), pause });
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
