//! The refusals that users' sandboxes report. Only the sender's uid is the kernel's word.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Result, bail};
use sxn_api::event::{self, Event, Process, SANDBOX_RULES};
use sxn_api::methods::ReportRefusal;
use sxn_api::text::printable;
use sxn_api::varlink::{ErrorKind, Refusal};
use sxn_common::budget::{Budget, Ring};

use super::log::{EventLog, Topic, own_event};
use crate::machine::Facts;

const TEXT_CHARACTERS: usize = 1024;

pub struct Budgets {
    since: Instant,
    by_account: BTreeMap<u32, Budget>,
}

impl Default for Budgets {
    fn default() -> Self {
        Self { since: Instant::now(), by_account: BTreeMap::new() }
    }
}

impl EventLog {
    pub fn refusal(&mut self, report: ReportRefusal, uid: u32, facts: &Facts) -> Result<()> {
        let Some(rule) = SANDBOX_RULES.into_iter().find(|rule| *rule == report.rule) else {
            let rules = SANDBOX_RULES.join(", ");
            bail!(Refusal::invalid_parameter("rule", format!("the rules are {rules}")));
        };
        let account = facts.account(uid);
        let now = self.sandboxes.since.elapsed().as_nanos() as u64;
        let budget = self.sandboxes.by_account.entry(account).or_default();
        if !budget.spend(now, Ring { waiting_bytes: 0, read_position: 0 }) {
            let message = "this user reports refusals faster than their budget allows";
            bail!(ErrorKind::LimitReached.because(message));
        }
        let mut truncated = Vec::new();
        let mut text = |field: &str, text: &str| {
            let kept: String = text.chars().take(TEXT_CHARACTERS).collect();
            if kept.len() < text.len() {
                truncated.push(field.to_owned());
            }
            printable(kept)
        };
        let is_path = report.object.starts_with('/');
        let object = text(if is_path { "path" } else { "target" }, &report.object);
        let exe = text("exe", &report.exe);
        let user = facts.name(uid);
        let process = Process { pid: report.pid, uid, euid: uid, user, exe, ..Process::default() };
        let program =
            Some(process.program()).filter(|name| !name.is_empty()).unwrap_or("a program");
        let owner = process.effective_user().label();
        let message = format!(
            "a sandbox of {owner} says that it refused {program} `{rule}` of {object} (unverified)"
        );
        let mut event = Event {
            kind: event::SANDBOX.into(),
            prevented: true,
            unverified: true,
            policy: report.policy.map(|name| text("policy", &name)),
            operation: Some(text("operation", &report.operation)),
            path: is_path.then(|| object.clone()),
            target: (!is_path).then_some(object),
            process: Some(process),
            truncated,
            ..own_event(Topic { rule, action: event::DENIED }, &message)
        };
        self.add(&mut event, None, account)?;
        Ok(())
    }
}
