//! All that decides what the kernel should hold.

use std::sync::Arc;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use sxn_api::varlink::ErrorKind;
use sxn_host::clock;
use sxn_policy::compile::{Table, compile};

use super::set::PolicySet;
use super::settings::Settings;
use crate::machine::Facts;

/// A smaller step of the clock is not followed.
const CLOCK_STEP: SignedDuration = SignedDuration::from_secs(1);

#[derive(Clone, Default)]
pub struct Desired {
    pub policies: PolicySet,
    pub settings: Arc<Settings>,
    pub facts: Arc<Facts>,
    /// When the machine booted, by the clock's present setting. The kernel counts expiries from
    /// then.
    pub boot: Timestamp,
    /// The mode in force is `off`, so nothing is attached.
    pub is_off: bool,
}

impl Desired {
    /// Fails when the policies together pass a limit.
    pub fn compile(&self, seed: u64) -> Result<Table> {
        let table = compile(&self.policies.schedule(), &*self.facts, seed, self.boot);
        Ok(table.map_err(|error| ErrorKind::InvalidPolicy.because(error))?)
    }

    /// What `boot` should be now. It stays the same until the clock steps, and so does the table.
    pub fn present_boot(&self) -> Timestamp {
        let boot = clock::timestamp(0);
        if self.boot.duration_until(boot).abs() < CLOCK_STEP { self.boot } else { boot }
    }
}
