//! Takes the kernel from one [`Desired`] to the next. Every change goes this way: the start, a
//! command, a change of accounts, a step of the clock and a repair.
//!
//! 1. Each protection *prepares*. That only adds.
//! 2. The change is stored, in a way that can be taken back.
//! 3. The policy table switches, in one step.
//! 4. Each protection *activates* and takes charge.
//! 5. Each protection *retires* what is no longer needed. Only this step destroys state.
//!
//! After a fatal failure in the first four, the same steps lead back to where the change began.

mod failures;
#[cfg(test)]
mod tests;

use std::cell::RefCell;

use anyhow::Result;
use nix::libc::EMFILE;
use sxn_policy::compile::Table;
use tracing::error;

pub use self::failures::Failures;
use crate::errors::{Unfit, errno};
use crate::policies::Desired;
use crate::protections::{Protection, Protections};

/// What puts a table in force.
pub trait Switch {
    fn seed(&self) -> u64;

    /// After an error the old table stands. Gives whether the table has changed.
    fn switch(&self, desired: &Desired, table: &Table) -> Result<bool>;
}

/// What has to be on the disk before a change counts.
pub trait Writes {
    /// After an error, [`Self::take_back`] follows.
    async fn make(&mut self) -> Result<()>;

    /// Does nothing about what has not been made.
    async fn take_back(&mut self) -> Result<()>;
}

pub struct NoWrites;

impl Writes for NoWrites {
    async fn make(&mut self) -> Result<()> {
        Ok(())
    }

    async fn take_back(&mut self) -> Result<()> {
        Ok(())
    }
}

/// Why a change is made. That decides which failures of a protection are fatal to it. After any
/// other, the change goes ahead without that protection, and [`Failures`] has the cause.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Cause {
    /// Fatal is what this process cannot get past. The last daemon's programs then stay as they
    /// are.
    Start,
    /// Fatal is the failure of a protection that the command asks more of.
    Command,
    /// None is fatal.
    Upkeep,
}

pub struct Change<'a> {
    pub cause: Cause,
    pub before: &'a Desired,
    pub after: &'a Desired,
}

pub struct Reconciler<S> {
    pub protections: Protections,
    pub switch: S,
    pub failures: Failures,
}

/// One pass through the steps.
struct Pass<'a> {
    change: Change<'a>,
    failures: &'a Failures,
    /// The protections that are wanted and have not failed so far.
    working: Vec<&'a RefCell<dyn Protection>>,
}

impl Change<'_> {
    fn is_fatal(&self, protection: &dyn Protection, error: &anyhow::Error) -> bool {
        match self.cause {
            Cause::Start => error.is::<Unfit>() || errno(error) == Some(EMFILE),
            Cause::Command => protection.is_asked_for_more(self.before, self.after),
            Cause::Upkeep => false,
        }
    }
}

async fn activate(
    protection: &RefCell<dyn Protection>,
    desired: &Desired,
    is_new_table: bool,
) -> Result<()> {
    let chore = protection.borrow_mut().activate(desired, is_new_table)?;
    if let Some(chore) = chore {
        chore.await?;
    }
    protection.borrow_mut().take_charge()
}

impl Pass<'_> {
    /// Gives `error` back if it is fatal.
    fn note_failure(&mut self, cell: &RefCell<dyn Protection>, error: anyhow::Error) -> Result<()> {
        let protection = cell.borrow();
        if self.change.is_fatal(&*protection, &error) {
            return Err(error);
        }
        let problem = format!("{}: {error:#}", protection.consequence());
        self.failures.note(protection.component(), problem);
        self.working.retain(|other| !std::ptr::addr_eq(*other, cell));
        Ok(())
    }

    /// The first four steps.
    async fn advance(
        &mut self,
        reconciler: &Reconciler<impl Switch>,
        mut table: Table,
        writes: &mut impl Writes,
    ) -> Result<()> {
        let desired = self.change.after;
        let mut unprepared = Vec::new();
        for protection in self.working.clone() {
            let prepared = protection.borrow_mut().prepare(desired, &table);
            if let Err(error) = prepared {
                self.note_failure(protection, error)?;
                unprepared.push(protection);
            }
        }
        writes.make().await?;
        for protection in unprepared {
            protection.borrow_mut().give_up()?;
        }
        for protection in reconciler.protections.iter() {
            protection.borrow().amend(&mut table);
        }
        let is_new_table = reconciler.switch.switch(desired, &table)?;
        for protection in self.working.clone() {
            if let Err(error) = activate(protection, desired, is_new_table).await {
                self.note_failure(protection, error)?;
            }
        }
        Ok(())
    }

    /// A protection that is wanted and has failed keeps all that it has.
    fn retire(&self, protections: &Protections) {
        let desired = self.change.after;
        let unwanted = protections.iter().filter(|one| !one.borrow().is_wanted(desired));
        for protection in unwanted.chain(self.working.iter().copied()) {
            let mut protection = protection.borrow_mut();
            let component = protection.component();
            match protection.retire(desired) {
                Ok(()) => self.failures.clear(component),
                Err(error) => {
                    let title = component.title();
                    let problem = format!("cannot remove what {title} no longer need: {error:#}");
                    self.failures.note(component, problem);
                }
            }
        }
    }
}

impl<S: Switch> Reconciler<S> {
    pub fn new(protections: Protections, switch: S) -> Self {
        Self { protections, switch, failures: Failures::default() }
    }

    async fn pass(&self, change: Change<'_>, table: Table, writes: &mut impl Writes) -> Result<()> {
        let wanted = self.protections.iter().filter(|one| one.borrow().is_wanted(change.after));
        let mut pass = Pass { working: wanted.collect(), change, failures: &self.failures };
        pass.advance(self, table, writes).await?;
        pass.retire(&self.protections);
        Ok(())
    }

    async fn go_back(&self, desired: &Desired) -> Result<()> {
        let table = desired.compile(self.switch.seed())?;
        let change = Change { cause: Cause::Upkeep, before: desired, after: desired };
        self.pass(change, table, &mut NoWrites).await
    }

    /// Puts `change.after`, of which `table` is compiled, in force. After an error, `change.before`
    /// is. Only one may be under way at a time, and none may be cancelled.
    pub async fn reconcile(
        &self,
        change: Change<'_>,
        table: Table,
        writes: &mut impl Writes,
    ) -> Result<()> {
        let Change { cause, before, .. } = change;
        let outcome = self.pass(change, table, writes).await;
        let Err(mut error) = outcome else {
            self.failures.set_astray(None);
            return Ok(());
        };
        if cause == Cause::Start {
            return Err(error);
        }
        if let Err(other) = writes.take_back().await {
            error = error.context(format!("{other:#}, after this failure"));
        }
        let astray = self.go_back(before).await.err().map(|other| format!("{other:#}"));
        if let Some(cause) = &astray {
            error!("cannot take a failed change back: {cause}");
        }
        self.failures.set_astray(astray);
        Err(error)
    }
}
