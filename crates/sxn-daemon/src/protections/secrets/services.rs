//! The services that are tainted, for `status`.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use sxn_api::event::Event;
use sxn_api::methods::{Mode, Status};
use sxn_common::secrets::{Operation, Rule};
use sxn_policy::model::Policy;

use super::labels::Labels;
use super::processes;
use crate::policies::set::PolicySet;

/// So many tainted processes are looked at, the oldest first.
const PROCESSES: usize = 512;

#[derive(Default)]
pub struct Services {
    /// The units that have been refused a send, for as long as they stay tainted.
    refused: RefCell<BTreeSet<String>>,
}

#[derive(Default)]
struct Tainted {
    pids: Vec<u32>,
    policies: u64,
}

fn tainted_services(labels: &Labels) -> BTreeMap<String, Tainted> {
    let mut taints = labels.taints();
    taints.sort_by_key(|(_, taint)| taint.started);
    let mut services = BTreeMap::<_, Tainted>::new();
    for (pid, taint) in taints.into_iter().take(PROCESSES) {
        if let Some(unit) = processes::describe(pid).and_then(|process| process.unit)
            && unit.ends_with(".service")
            && !processes::has_login(pid)
        {
            let service = services.entry(unit).or_default();
            service.pids.push(pid);
            service.policies |= taint.mark.policies;
        }
    }
    services
}

/// Whether one of these policies refuses all that a tainted process sends.
fn cuts_off(names: &[String], set: &PolicySet, status: &Status) -> bool {
    let excepts_leaks = |policy: &Policy| {
        policy.exceptions.iter().any(|exception| exception.rules.contains(&(Rule::Leak as u32)))
    };
    let enforced = status.policies.iter().filter(|policy| policy.mode == Mode::Enforce);
    let named = enforced.filter(|policy| names.contains(&policy.name));
    let mut terms = named.filter_map(|policy| set.get(&policy.name)?.policy.secrets.as_ref());
    terms.any(|secrets| secrets.cuts_off())
        && !set.entries().any(|(_, entry)| excepts_leaks(&entry.policy))
}

impl Services {
    pub fn note(&self, event: &Event) {
        let is_send = event.operation.as_deref() == Some(Operation::Send.word());
        let is_denied = [sxn_api::event::DENIED, sxn_api::event::CLOSED].contains(&&*event.action);
        let mut refused = self.refused.borrow_mut();
        if let Some(unit) = event.process.as_ref().and_then(|process| process.unit.clone())
            && is_send
            && is_denied
            && refused.len() < PROCESSES
        {
            refused.insert(unit);
        }
    }

    /// `status` has its mode, policies and twins.
    pub fn report(&self, labels: &Labels, set: &PolicySet, status: &mut Status) {
        let services = tainted_services(labels);
        let mut refused = self.refused.borrow_mut();
        refused.retain(|unit| services.contains_key(unit));
        for (unit, Tainted { pids, policies }) in services {
            let names = set.names_of(policies);
            if names.is_empty() {
                continue;
            }
            let has_twin = |pid: &u32| status.twins.iter().any(|twin| twin.pid == *pid);
            let needs_network = |pid: &u32| !has_twin(pid) && processes::has_network_socket(*pid);
            let is_cut_off = refused.contains(&unit)
                || cuts_off(&names, set, status) && pids.iter().any(needs_network);
            let facts = format!("{unit} is tainted by a secret of policy {}", names.join(" and "));
            let help = format!("see `sxnctl secret why {}`", pids[0]);
            if is_cut_off && status.mode == Mode::Enforce.word() {
                let problem =
                    format!("{facts}, and cut off from the network: trust it there, or {help}");
                status.problems.push(problem);
            } else {
                status.warnings.push(format!("{facts}: {help}"));
            }
        }
    }
}
