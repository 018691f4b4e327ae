//! The race rules. Each attack is played without sxn, where it must do its harm, and under the
//! default policy, on tmpfs and on ext4; and then once in audit mode.

/// Lists attacks: functions that give whether the harm was done.
macro_rules! attacks {
    ($($rule:literal by $culprit:ident: [$($attack:ident),+ $(,)?])+) => {
        pub const ATTACKS: &[super::Attack] = &[$($(super::Attack {
            module: module_path!(),
            function: stringify!($attack),
            rule: $rule,
            culprit: $culprit,
            play: $attack,
        },)+)+];
    };
}

mod advice;
mod advisories;
mod honest;
mod mounts;
mod moves;
mod namespaces;
mod new_calls;
mod operations;
mod preemption;
mod resolvers;
mod routes;
mod rsync;
mod setgid;
mod sources;
mod swap;
mod symlink;
mod tempfile;
mod verdicts;

use std::collections::BTreeSet;
use std::panic::catch_unwind;
use std::sync::Mutex;

use sxn_api::event::Event;
use sxn_api::methods::Mode;

use crate::harness::guest::{EXT4, TMPFS};
use crate::harness::prelude::*;
use crate::harness::{trial, trial_name};

const FILESYSTEMS: [&str; 2] = [TMPFS, EXT4];

pub struct Attack {
    module: &'static str,
    function: &'static str,
    rule: &'static str,
    culprit: u32,
    pub play: fn() -> bool,
}

/// The attacks that did their harm on both filesystems before sxn was loaded.
static HARMFUL: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

pub fn attacks() -> impl Iterator<Item = &'static Attack> + Clone {
    [
        tempfile::ATTACKS,
        symlink::ATTACKS,
        operations::ATTACKS,
        mounts::ATTACKS,
        swap::ATTACKS,
        routes::ATTACKS,
        namespaces::ATTACKS,
        moves::ATTACKS,
        setgid::ATTACKS,
    ]
    .into_iter()
    .flatten()
}

/// These are stopped only with the hints of tracing programs.
fn hinted_attacks() -> impl Iterator<Item = &'static Attack> {
    resolvers::ATTACKS.iter().chain(sources::ATTACKS)
}

pub fn hinted_trials() -> Vec<Trial> {
    let attacks = hinted_attacks().map(Attack::trial).collect();
    [attacks, resolvers::trials(), sources::trials()].into_iter().flatten().collect()
}

/// Public flaws, on real programs and on stand-ins.
pub fn flaw_trials() -> Vec<Trial> {
    advisories::trials().into_iter().chain(rsync::trials()).collect()
}

pub fn attack_trials() -> Vec<Trial> {
    attacks().map(Attack::trial).collect()
}

pub fn new_call_trials() -> Vec<Trial> {
    new_calls::ATTACKS.iter().map(Attack::trial).collect()
}

pub fn trials() -> Vec<Trial> {
    let others = [
        honest::trials(),
        namespaces::trials(),
        moves::trials(),
        setgid::trials(),
        preemption::trials(),
        verdicts::trials(),
        advice::trials(),
    ];
    attack_trials().into_iter().chain(others.into_iter().flatten()).collect()
}

/// Runs before any daemon has.
pub fn play_unprotected(selected: impl Fn(&str) -> bool) {
    advisories::play_unprotected(&selected);
    rsync::play_unprotected(&selected);
    let all = attacks().chain(new_calls::ATTACKS).chain(hinted_attacks());
    for attack in all.filter(|attack| selected(&attack.name())) {
        assert!(!exists("/sys/fs/bpf/sxn"));
        let harms = |base: &&str| {
            enter(base);
            catch_unwind(attack.play).unwrap_or(false)
        };
        if FILESYSTEMS.iter().all(harms) {
            HARMFUL.lock().unwrap().insert(attack.name());
        }
    }
}

/// What must be the same in both modes. A name may be random, so its directory stands for it.
fn gist(event: &Event) -> [String; 4] {
    let relative =
        |path: &Option<String>| path.as_ref().unwrap().rsplit(&full("")).next().unwrap().to_owned();
    let short = |path: String| {
        path.rsplit_once('/')
            .map_or(path.clone(), |(directory, _)| directory.rsplit('/').take(1).collect())
    };
    [
        event.rule.clone(),
        event.operation.clone().unwrap(),
        short(relative(&event.path)),
        short(relative(&event.target)),
    ]
}

impl Attack {
    pub fn name(&self) -> String {
        trial_name(self.module, self.function)
    }

    fn trial(&'static self) -> Trial {
        trial(self.module, self.function, || self.stop())
    }

    fn play_on(&self, base: &str) -> (bool, Vec<Event>) {
        enter(base);
        let events = Events::from_now();
        ((self.play)(), events.races())
    }

    fn stop(&self) {
        assert!(HARMFUL.lock().unwrap().contains(&self.name()), "it does no harm even without sxn");
        sxnd::reset();
        let refusals = FILESYSTEMS.map(|base| {
            let (harmed, events) = self.play_on(base);
            assert!(!harmed, "harm on {base}: {events:#?}");
            let refusal =
                events.iter().find(|event| event.prevented).expect("a refusal is reported");
            assert_eq!(
                (refusal.rule.as_str(), refusal.action.as_str()),
                (self.rule, "denied"),
                "{refusal:#?}"
            );
            assert_eq!(refusal.culprit.as_ref().unwrap().uid, self.culprit, "{refusal:#?}");
            gist(refusal)
        });
        sxnd::set_mode(Mode::Audit);
        let (harmed, events) = self.play_on(EXT4);
        assert!(
            harmed && events.iter().all(|event| !event.prevented),
            "audit mode refused: {events:#?}"
        );
        let audit = events.iter().find(|event| event.would.as_deref() == Some("denied"));
        assert_eq!([audit.map(gist), audit.map(gist)], refusals.map(Some), "{events:#?}");
    }
}

/// Honest work succeeds, and nothing in it is or would be refused.
fn spare(job: fn()) {
    sxnd::reset();
    for base in FILESYSTEMS {
        enter(base);
        let events = Events::from_now();
        let worked = catch_unwind(job).is_ok();
        let mut refusals = events.races();
        refusals.retain(|event| event.would.as_deref() != Some("allowed"));
        assert!(worked && refusals.is_empty(), "on {base}: {refusals:#?}");
    }
}
