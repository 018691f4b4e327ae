//! The protections that policies switch on, and the one list of them. `reconcile` takes each
//! through the steps of a change, in the order in which [`Protection`] has them.

pub mod calls;
mod races;
pub mod secrets;
pub mod transactions;

use std::cell::RefCell;
use std::pin::Pin;
use std::rc::Rc;

use anyhow::Result;
use sxn_api::event::Event;
use sxn_api::methods::Status;
use sxn_common::component::Component;
use sxn_policy::compile::Table;
use sxn_policy::model::Policy;

use self::calls::Calls;
use self::races::Races;
use self::secrets::{Secrets, SharedLabels};
use crate::bpf::{Kernel, ProgramSet};
use crate::events::Finding;
use crate::events::intake::Responder;
use crate::policies::Desired;

/// The part of a step that waits for something. It runs while the protection is not borrowed.
pub type Chore = Pin<Box<dyn Future<Output = Result<()>>>>;

pub trait Protection {
    fn component(&self) -> Component;

    fn is_used_by(&self, policy: &Policy) -> bool;

    /// Its programs cost nothing while it is not.
    fn is_wanted(&self, desired: &Desired) -> bool {
        let mut entries = desired.policies.entries();
        !desired.is_off && entries.any(|(_, entry)| self.is_used_by(&entry.policy))
    }

    /// Whether a command has to fail if this protection does. Any other change goes ahead without
    /// it.
    fn is_asked_for_more(&self, before: &Desired, after: &Desired) -> bool {
        let new = after.policies.new_since(&before.policies);
        new.iter().any(|(_, entry)| self.is_used_by(&entry.policy))
    }

    /// Puts what `table` needs beside what is in force. This only adds.
    fn prepare(&mut self, desired: &Desired, table: &Table) -> Result<()>;

    /// [`Self::prepare`] has failed, and the table is going to switch all the same.
    fn give_up(&mut self) -> Result<()> {
        Ok(())
    }

    /// The last word on the table, before it switches.
    fn amend(&self, _table: &mut Table) {}

    /// The table has switched, unless it is the same as before.
    fn activate(&mut self, desired: &Desired, is_new_table: bool) -> Result<Option<Chore>>;

    /// Relieves the programs from before, once the chore of [`Self::activate`] is done.
    fn take_charge(&mut self) -> Result<()>;

    /// Removes what `desired` does not need, which is everything if it is not wanted. This destroys
    /// state, so it runs only when nothing is left that could fail.
    fn retire(&mut self, desired: &Desired) -> Result<()>;

    /// Has the kernel refuse a test attack.
    fn prove(&mut self) -> Result<()>;

    /// How it refuses, for `status`.
    fn lever(&self) -> &'static str {
        "lsm"
    }

    /// What it means that it has failed.
    fn consequence(&self) -> String {
        format!("{} are not enforced", self.component().title())
    }

    /// For pins and counts. Only the protections of the tests have none.
    fn programs(&mut self) -> Option<&mut ProgramSet>;

    /// Runs every second.
    fn tend(&mut self) -> Result<Option<Chore>> {
        Ok(None)
    }

    /// A chore that ends when the work that a change has set off in the background does.
    fn settle(&mut self) -> Option<Chore> {
        None
    }

    /// Adds what only it knows.
    fn report(&self, _status: &mut Status) {}

    /// Adds to a finding what the kernel does not know.
    fn explain(&mut self, _finding: &mut Finding) {}

    /// A finding has been stored.
    fn respond(&mut self, _finding: &Finding, _event: &Event) {}
}

#[derive(Clone)]
pub struct Protections(pub Vec<Rc<RefCell<dyn Protection>>>);

impl Protections {
    /// Adopts the programs of an earlier daemon, and attaches nothing.
    pub fn open(kernel: &Rc<Kernel>, labels: &SharedLabels) -> Result<Self> {
        Ok(Self(vec![
            Rc::new(RefCell::new(Races::open(kernel)?)),
            Rc::new(RefCell::new(Calls::open(kernel)?)),
            Rc::new(RefCell::new(Secrets::open(kernel, labels)?)),
        ]))
    }

    pub fn iter(&self) -> impl Iterator<Item = &RefCell<dyn Protection>> {
        self.0.iter().map(|protection| &**protection)
    }

    /// What `visit` gives for each set of programs.
    pub fn map_programs<T>(&self, mut visit: impl FnMut(&mut ProgramSet) -> T) -> Vec<T> {
        self.iter().filter_map(|one| one.borrow_mut().programs().map(&mut visit)).collect()
    }
}

impl Responder for Protections {
    fn explain(&self, finding: &mut Finding) {
        self.iter().for_each(|protection| protection.borrow_mut().explain(finding));
    }

    fn respond(&self, finding: &Finding, event: &Event) {
        self.iter().for_each(|protection| protection.borrow_mut().respond(finding, event));
    }
}
