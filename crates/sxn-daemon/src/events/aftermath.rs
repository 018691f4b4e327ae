//! What the call rules' events say of the state of things: which profiles are stale, and which
//! programs are being killed again and again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use sxn_api::event::{self, Event, Process};
use sxn_common::calls::Rule;
use sxn_proc::Origin;

/// So many kills are a problem, if no pause between them or since is longer than the second.
const KILLS: u64 = 3;
const KILL_PAUSE: Duration = Duration::from_secs(300);
/// So many programs, files and processes are remembered.
const REMEMBERED: usize = 256;

/// What the processes of one stale profile run.
#[derive(Default)]
pub struct Sighting {
    pub files: BTreeSet<String>,
    /// These were running before their policy, so no event names their files.
    pub pids: BTreeSet<u32>,
    /// What users' processes run. Anyone can preload a library, so these prove nothing.
    pub hints: BTreeSet<String>,
}

struct Kills {
    count: u64,
    latest: Instant,
    /// Of the latest.
    event: String,
}

#[derive(Default)]
pub struct Aftermath {
    /// By the policy's name.
    sightings: BTreeMap<String, Sighting>,
    /// By that and by the service.
    kills: BTreeMap<(String, String), Kills>,
}

/// Whether anyone but root or the system has started it.
fn is_users(process: &Process) -> bool {
    Origin::new(process.uid, process.loginuid, &process.cgroup).is_strangers(0)
}

impl Aftermath {
    pub fn add(&mut self, event: &Event) {
        let (Some(policy), Some(process)) = (&event.policy, &event.process) else { return };
        if event.kind != event::CALLS {
            return;
        }
        // A container's paths are not the host's.
        if event.rule == Rule::Stale.word() && process.container.is_none() {
            let sighting = self.sightings.entry(policy.clone()).or_default();
            match &event.path {
                Some(path) if is_users(process) && sighting.hints.len() < REMEMBERED => {
                    sighting.hints.insert(path.clone());
                }
                _ if is_users(process) => {}
                _ if sighting.files.len() + sighting.pids.len() >= REMEMBERED => {}
                Some(path) => _ = sighting.files.insert(path.clone()),
                None => _ = sighting.pids.insert(process.pid),
            }
        }
        let service = process.unit.as_ref().filter(|unit| unit.ends_with(".service"));
        if event.action == event::KILLED
            && let Some(service) = service
        {
            self.kills.retain(|_, kills| kills.latest.elapsed() < KILL_PAUSE);
            let key = (policy.clone(), service.clone());
            let earlier = self.kills.remove(&key).map_or(0, |kills| kills.count);
            let kills = Kills {
                count: earlier + event.count,
                latest: Instant::now(),
                event: event.id.clone(),
            };
            if self.kills.len() < REMEMBERED {
                self.kills.insert(key, kills);
            }
        }
    }

    pub fn take_sightings(&mut self) -> BTreeMap<String, Sighting> {
        std::mem::take(&mut self.sightings)
    }

    /// Whatever has changed may have mended it. If not, the kills go on.
    pub fn forget_kills(&mut self) {
        self.kills.clear();
    }

    /// A sentence for each.
    pub fn repeated_kills(&self, is_in_force: impl Fn(&str) -> bool) -> Vec<String> {
        let mut sentences = Vec::new();
        for ((policy, unit), Kills { count, latest, event }) in &self.kills {
            if *count >= KILLS && latest.elapsed() < KILL_PAUSE && is_in_force(policy) {
                sentences.push(format!(
                    "policy {policy} has killed processes of {unit} {count} times; see `sxnctl explain {event}`"
                ));
            }
        }
        sentences
    }
}
