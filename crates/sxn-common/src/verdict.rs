//! From what the policies say about a finding to what happens.

use bytemuck::{Pod, Zeroable};

use crate::control::Mode;

crate::words! {
    /// What a policy does when a rule fires, from the mildest to the strictest.
    Action {
        Allow = 0 "allow",
        Audit = 1 "audit",
        Deny = 2 "deny",
        Kill = 3 "kill",
    }
}

const AUDIT: u32 = Action::Audit as u32;

/// The strictest action of some policies, and the first policy that asks for it.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
struct Demand {
    action: u32,
    policy: u32,
}

/// Collects the policies and exceptions that apply to one finding. Policies come first.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct VerdictBuilder {
    enforced: Demand,
    advised: Demand,
}

/// Numbers of [`Action`]s, and the index of the policy behind them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Verdict {
    /// What happens.
    pub action: u32,
    /// What would happen if sxn and the policy were in enforce mode.
    pub would: u32,
    pub policy: u32,
}

impl VerdictBuilder {
    #[inline(always)]
    pub fn policy(&mut self, policy: u32, action: u32, enforcing: bool) {
        let demand = if enforcing { &mut self.enforced } else { &mut self.advised };
        if action > demand.action {
            *demand = Demand { action, policy };
        }
    }

    /// An exception in an audit-mode file silences reports, but lifts no refusal.
    #[inline(always)]
    pub fn exception(&mut self, enforcing: bool) {
        self.advised.action = 0;
        if enforcing || self.enforced.action <= AUDIT {
            self.enforced.action = 0;
        }
    }

    /// `mode` is the number of the global [`Mode`]; `ceiling` is the most that the finding can
    /// bear.
    #[inline(always)]
    pub fn verdict(&self, mode: u32, ceiling: u32) -> Verdict {
        let binding = self.enforced.action > AUDIT || self.enforced.action >= self.advised.action;
        let demand = if binding { self.enforced } else { self.advised };
        let would = if mode == Mode::Off as u32 { 0 } else { demand.action.min(ceiling) };
        let action = if binding && mode == Mode::Enforce as u32 { would } else { would.min(AUDIT) };
        Verdict { action, would, policy: demand.policy }
    }
}

impl Verdict {
    #[inline(always)]
    pub const fn refuses(&self) -> bool {
        self.action > AUDIT
    }

    #[inline(always)]
    pub const fn would_refuse(&self) -> bool {
        self.would > AUDIT
    }

    /// Orders the verdicts on one operation: the greatest is carried out and reported.
    #[inline(always)]
    pub const fn severity(&self) -> u32 {
        self.action * 4 + self.would
    }
}
