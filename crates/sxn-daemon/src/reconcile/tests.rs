//! Protections, a table and a disk that exist only in memory, and fail where they are told to.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use anyhow::{Result, ensure};
use proptest::prelude::*;
use proptest::sample::{select, subsequence};
use sxn_api::methods::Source;
use sxn_common::component::Component;
use sxn_policy::compile::Table;
use sxn_policy::model::Policy;

use super::*;
use crate::bpf::ProgramSet;
use crate::policies::set::Entry;
use crate::protections::Chore;

/// Each policy has the name of the one protection that it uses.
const POLICIES: [(Component, &str); 3] = [
    (Component::Races, "[races]"),
    (Component::Calls, "[scope]\nprograms = [\"/bin/x\"]\n[calls]\ndeny = [\"ptrace\"]"),
    (Component::Secrets, "[secrets]\npaths = [\"/srv/key\"]"),
];
const STEPS: [&str; 5] = ["prepare", "activate", "chore", "take_charge", "retire"];

type Names = BTreeSet<String>;

#[derive(Clone, Debug, Default, PartialEq)]
struct World {
    /// The policies in the kernel's table, and on the disk.
    table: Names,
    disk: Names,
    attached: Names,
    in_charge: Names,
    /// The protections that have state from before the change, as secrets have taints.
    with_state: Names,
    /// Each fails once.
    failing: Names,
}

#[derive(Clone)]
struct Fake {
    world: Rc<RefCell<World>>,
    component: Component,
}

struct FakeWrites {
    fake: Fake,
    wanted: Names,
    old: Option<Names>,
}

fn names_in(desired: &Desired) -> Names {
    desired.policies.lasting.keys().cloned().collect()
}

impl Fake {
    fn name(&self) -> String {
        self.component.word().to_owned()
    }

    fn run(&self, step: &str) -> Result<()> {
        ensure!(!self.world.borrow_mut().failing.remove(step), "{step} fails");
        Ok(())
    }

    fn run_own(&self, step: &str) -> Result<()> {
        self.run(&format!("{} {step}", self.name()))
    }
}

impl Protection for Fake {
    fn component(&self) -> Component {
        self.component
    }

    fn is_used_by(&self, policy: &Policy) -> bool {
        match self.component {
            Component::Races => policy.races.is_some(),
            Component::Calls => policy.calls.is_some(),
            _ => policy.secrets.is_some(),
        }
    }

    fn prepare(&mut self, _: &Desired, _: &Table) -> Result<()> {
        self.world.borrow_mut().attached.insert(self.name());
        self.run_own("prepare")
    }

    fn activate(&mut self, desired: &Desired, _: bool) -> Result<Option<Chore>> {
        assert_eq!(self.world.borrow().table, names_in(desired));
        self.run_own("activate")?;
        let fake = self.clone();
        Ok(Some(Box::pin(async move { fake.run_own("chore") })))
    }

    fn take_charge(&mut self) -> Result<()> {
        self.run_own("take_charge")?;
        self.world.borrow_mut().in_charge.insert(self.name());
        Ok(())
    }

    fn retire(&mut self, desired: &Desired) -> Result<()> {
        self.run_own("retire")?;
        if !self.is_wanted(desired) {
            let world = &mut *self.world.borrow_mut();
            for names in [&mut world.attached, &mut world.in_charge, &mut world.with_state] {
                names.remove(&self.name());
            }
        }
        Ok(())
    }

    fn prove(&mut self) -> Result<()> {
        unreachable!("a change needs no proof but that of `activate`")
    }

    fn programs(&mut self) -> Option<&mut ProgramSet> {
        None
    }
}

impl Switch for Fake {
    fn seed(&self) -> u64 {
        7
    }

    fn switch(&self, desired: &Desired, _: &Table) -> Result<bool> {
        self.run("switch")?;
        let world = &mut *self.world.borrow_mut();
        world.table = names_in(desired);
        assert!(world.table.is_subset(&world.attached), "a policy has come before its programs");
        assert_eq!(world.table, world.disk, "a policy is in force that is not stored");
        Ok(true)
    }
}

impl Writes for FakeWrites {
    async fn make(&mut self) -> Result<()> {
        let old = std::mem::replace(&mut self.fake.world.borrow_mut().disk, self.wanted.clone());
        self.old = Some(old);
        self.fake.run("write")
    }

    async fn take_back(&mut self) -> Result<()> {
        if let Some(old) = self.old.take() {
            self.fake.world.borrow_mut().disk = old;
        }
        Ok(())
    }
}

fn desired(policies: &[(Component, &str)]) -> Desired {
    let mut desired = Desired::default();
    for (component, text) in policies {
        let name = component.word();
        let entry = Entry::new(name, name, text.to_string(), Source::File).unwrap();
        desired.policies.lasting.insert(name.to_owned(), entry);
    }
    desired
}

/// A world in which `desired` has been in force for a while.
fn settled(desired: &Desired) -> World {
    let names = names_in(desired);
    World {
        table: names.clone(),
        disk: names.clone(),
        attached: names.clone(),
        in_charge: names.clone(),
        with_state: names,
        failing: Names::new(),
    }
}

struct Bench {
    world: Rc<RefCell<World>>,
    reconciler: Reconciler<Fake>,
}

impl Bench {
    fn new(desired: &Desired) -> Self {
        let world = Rc::new(RefCell::new(settled(desired)));
        let fake = |component| Fake { world: world.clone(), component };
        let all = POLICIES.map(|(component, _)| Rc::new(RefCell::new(fake(component))) as _);
        let reconciler = Reconciler::new(Protections(all.into()), fake(Component::Tx));
        Self { world, reconciler }
    }

    fn change(&self, change: Change, failing: &[String]) -> Result<()> {
        self.world.borrow_mut().failing = failing.iter().cloned().collect();
        let fake = self.reconciler.switch.clone();
        let mut writes = FakeWrites { fake, wanted: names_in(change.after), old: None };
        let table = change.after.compile(7).unwrap();
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let outcome = runtime.block_on(self.reconciler.reconcile(change, table, &mut writes));
        self.world.borrow_mut().failing.clear();
        outcome
    }
}

fn all_steps() -> Vec<String> {
    let mut all = vec!["write".to_owned(), "switch".to_owned()];
    for (component, _) in POLICIES {
        all.extend(STEPS.map(|step| format!("{} {step}", component.word())));
    }
    all
}

fn all_desired() -> Vec<Desired> {
    let pick = |bits: u32| (0..3).filter(move |index| bits >> index & 1 != 0);
    let policies = |bits| pick(bits).map(|index| POLICIES[index]).collect::<Vec<_>>();
    (0..8).map(|bits| desired(&policies(bits))).collect()
}

#[test]
fn a_command_that_fails_at_any_step_changes_nothing() {
    let all = all_desired();
    for before in &all {
        for after in &all {
            for step in all_steps() {
                let bench = Bench::new(before);
                let change = Change { cause: Cause::Command, before, after };
                let outcome = bench.change(change, std::slice::from_ref(&step));
                let case = format!("{:?} to {:?}, {step}", names_in(before), names_in(after));

                let new = &names_in(after) - &names_in(before);
                let is_fatal = match step.split_once(' ') {
                    Some((name, step)) => new.contains(name) && step != "retire",
                    None => true,
                };
                assert_eq!(outcome.is_err(), is_fatal, "{case}");
                let world = bench.world.borrow();
                if is_fatal {
                    assert_eq!(*world, settled(before), "{case}");
                    assert_eq!(bench.reconciler.failures.problems(), [""; 0], "{case}");
                } else {
                    assert_eq!(world.table, names_in(after), "{case}");
                    assert!(names_in(after).is_subset(&world.in_charge), "{case}");
                }
            }
        }
    }
}

#[test]
fn a_broken_protection_does_not_hold_up_a_command_about_another() {
    let before = desired(&POLICIES[1..2]);
    let after = desired(&POLICIES[..2]);
    let bench = Bench::new(&before);
    let change = Change { cause: Cause::Command, before: &before, after: &after };
    bench.change(change, &["calls prepare".into()]).unwrap();
    assert!(bench.world.borrow().in_charge.contains("races"));
    let problem = "the call rules are not enforced: calls prepare fails";
    assert_eq!(bench.reconciler.failures.problems(), [problem]);
}

#[test]
fn a_start_that_fails_leaves_the_last_daemons_state() {
    let running = desired(&POLICIES);
    let bench = Bench::new(&running);
    let change = Change { cause: Cause::Start, before: &Desired::default(), after: &running };
    bench.change(change, &["switch".into()]).unwrap_err();
    assert_eq!(*bench.world.borrow(), settled(&running));
}

proptest! {
    /// The way back can fail too.
    #[test]
    fn after_any_failures_no_state_is_lost_and_a_repair_mends_all(
        before in subsequence(&POLICIES, 0..=3),
        after in subsequence(&POLICIES, 0..=3),
        failing in subsequence(all_steps(), 0..8),
        cause in select(&[Cause::Command, Cause::Upkeep]),
    ) {
        let before = desired(&before);
        let after = desired(&after);
        let bench = Bench::new(&before);
        let outcome = bench.change(Change { cause, before: &before, after: &after }, &failing);
        let in_force = if outcome.is_ok() { &after } else { &before };
        let mut expected = settled(in_force);
        expected.with_state = &names_in(in_force) & &names_in(&before);
        prop_assert!(expected.with_state.is_subset(&bench.world.borrow().with_state));
        let failures = &bench.reconciler.failures;
        prop_assert!(*bench.world.borrow() == expected || !failures.problems().is_empty());

        let repair = Change { cause: Cause::Upkeep, before: in_force, after: in_force };
        bench.change(repair, &[]).unwrap();
        prop_assert_eq!(&*bench.world.borrow(), &expected);
        prop_assert!(failures.problems().is_empty());
    }
}
