//! Tells the user, and sxnd if it runs, what a sandbox has refused.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use serde_json::{Value, json};
use sxn_api::client::{self, Client};
use sxn_api::methods::ReportRefusal;
use sxn_policy::suggest::quote;
use sxn_sandbox::journal::{Refusal, Witness};
use sxn_sandbox::launch::Outcome;

use crate::context::Context;
use crate::output::{self, NOTABLE, counted};

/// For each answer of sxnd, and for the rest of the reports at the end.
const REPORT_TIMEOUT: Duration = Duration::from_secs(5);
/// The latest ones, which are the likeliest cause of a failure.
pub const SHOWN: usize = 20;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum When {
    Failure,
    Always,
    Never,
}

/// The way to the thread that talks to sxnd, and one that closes when it has finished.
type Courier = (mpsc::Sender<ReportRefusal>, mpsc::Receiver<()>);

/// No call waits for the daemon: a thread, started at the first refusal, sends the reports.
#[derive(Clone)]
pub struct Reporter {
    run_dir: PathBuf,
    policy: Option<String>,
    courier: Arc<Mutex<Option<Courier>>>,
}

impl Reporter {
    pub fn new(context: &Context, policy: Option<String>) -> Self {
        Self { run_dir: context.run_dir.clone(), policy, courier: Arc::default() }
    }

    fn start(&self) -> Courier {
        let (send, reports) = mpsc::channel();
        let (busy, finished) = mpsc::channel();
        let run_dir = self.run_dir.clone();
        _ = std::thread::Builder::new().spawn(move || {
            let _busy = busy;
            for report in reports {
                let sent = Client::connect(&run_dir, Some(REPORT_TIMEOUT))
                    .and_then(|mut client| client.call(&report));
                if matches!(sent, Err(client::Error::NoAnswer)) {
                    return;
                }
            }
        });
        (send, finished)
    }

    pub fn witness(&self) -> Witness {
        let reporter = self.clone();
        Box::new(move |Refusal { need, call, pid, program, .. }| {
            let Ok(mut courier) = reporter.courier.lock() else { return };
            _ = courier.get_or_insert_with(|| reporter.start()).0.send(ReportRefusal {
                rule: need.key().into(),
                operation: (*call).into(),
                object: need.object(),
                policy: reporter.policy.clone(),
                pid: *pid,
                exe: program.clone(),
            });
        })
    }

    pub fn finish(self) {
        if let Some((send, finished)) =
            self.courier.lock().ok().and_then(|mut courier| courier.take())
        {
            drop(send);
            _ = finished.recv_timeout(REPORT_TIMEOUT);
        }
    }
}

pub fn line(Refusal { need, call, program, count, limit, .. }: &Refusal) -> String {
    let program = program
        .rsplit('/')
        .next()
        .filter(|name| !name.is_empty())
        .map(|name| format!(" by {name}"));
    let times = if *count == 1 { String::new() } else { format!(", {count} times") };
    let because = limit.as_ref().map(|limit| format!(", because of {limit}")).unwrap_or_default();
    format!(
        "  {:7} {} ({call}{}{times}){because}",
        need.key(),
        need.object(),
        program.unwrap_or_default()
    )
}

pub fn as_json(Refusal { need, call, pid, program, count, limit }: &Refusal) -> Value {
    json!({
        "key": need.key(), "entry": need.entry(), "object": need.object(),
        "call": call, "pid": pid, "program": program, "count": count, "limit": limit,
    })
}

fn describe(outcome: &Outcome) -> String {
    let all = &outcome.notes.refusals;
    let shown = &all[all.len().saturating_sub(SHOWN)..];
    let mut lines = vec!["the sandbox refused:".to_owned()];
    let mut rules = BTreeMap::<_, BTreeSet<_>>::new();
    for refusal in shown {
        lines.push(line(refusal));
        if refusal.limit.is_none() {
            rules.entry(refusal.need.key()).or_default().insert(quote(&refusal.need.entry()));
        }
    }
    let more = (all.len() - shown.len()) as u64 + outcome.notes.lost;
    lines.extend(
        (more != 0).then(|| format!("  and {}; --json lists up to 1000", counted(more, "other"))),
    );
    if !rules.is_empty() {
        lines.push(
            "If it should have them, pass these as flags, or add them to [sandbox] in TOML:".into(),
        );
    }
    lines.extend(
        rules
            .into_iter()
            .map(|(key, entries)| format!("  {key} = [{}]", Vec::from_iter(entries).join(", "))),
    );
    lines.join("\n")
}

pub fn list(outcome: &Outcome, when: When, context: &Context) {
    let has_failed = !outcome.status.as_ref().is_ok_and(|status| status.success());
    if when == When::Never || when == When::Failure && !has_failed {
        return;
    }
    if context.json {
        for refusal in &outcome.notes.refusals {
            _ = writeln!(std::io::stderr(), "{}", as_json(refusal));
        }
        return;
    }
    if !outcome.notes.refusals.is_empty() {
        output::complain(NOTABLE, "note", &describe(outcome));
    }
    if !outcome.lists_paths {
        output::complain(
            NOTABLE,
            "note",
            "a view cannot tell which paths it refused, unless it has `--refusals always`",
        );
    }
}
