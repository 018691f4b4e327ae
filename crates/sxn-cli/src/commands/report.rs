use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;
use sxn_api::event::Event;
use sxn_api::filter::Filter;
use sxn_api::methods::GetEvents;
use sxn_api::secrets::Trust;
use sxn_api::text::unescape;
use sxn_common::races::Rule;
use sxn_policy::suggest::{Group, Subject, is_too_wide, trust_entry};

use crate::context::{Context, Exit};
use crate::output::{self, FAINT, NOTABLE, counted};
use crate::time;

#[derive(clap::Args)]
pub struct Arguments {
    /// From this time: 7d, today, "2026-01-05 10:00" [default: the whole history]
    #[arg(long, value_name = "TIME", value_parser = time::moment, allow_hyphen_values = true)]
    since: Option<Timestamp>,
}

#[derive(Default, Serialize)]
struct Summary {
    rule: String,
    program: String,
    user: String,
    culprit: Option<String>,
    call: Option<String>,
    unit: Option<String>,
    count: u64,
    /// Hits by what happened, and in audit mode by what would have.
    actions: BTreeMap<String, u64>,
    first: Timestamp,
    last: Timestamp,
    /// The id and the message of the latest event.
    event: String,
    message: String,
    paths: BTreeSet<String>,
    targets: BTreeSet<String>,
    /// The paths and the targets that the exception names.
    #[serde(skip)]
    places: [BTreeSet<String>; 2],
    /// Why the exception leaves some of the events out.
    #[serde(skip)]
    obstacle: Option<String>,
    exception: String,
    /// What each policy with secrets would have to add.
    trust: BTreeMap<String, BTreeSet<Trust>>,
}

/// The topmost directory of the culprit's above their link, or else the link's own. Releases and
/// uploads come and go beneath it.
fn tree_of(link: &str, culprit: u32) -> Option<String> {
    let directory = Path::new(link).parent()?;
    let is_theirs = |above: &&Path| {
        let bytes = unescape(&above.to_string_lossy());
        fs::symlink_metadata(OsStr::from_bytes(&bytes)).is_ok_and(|found| found.uid() == culprit)
    };
    let top = directory.ancestors().filter(is_theirs).last().unwrap_or(directory);
    top.to_str().map(str::to_owned)
}

/// The path and the target that an exception for an event should name. For a link they are
/// directories, so that it lasts, but the link still cannot be pointed elsewhere.
fn places(event: &Event) -> [Option<String>; 2] {
    let exact = [event.path.clone(), event.target.clone()];
    let (Some(link), Some(target), Some(culprit)) = (&event.path, &event.target, &event.culprit)
    else {
        return exact;
    };
    if event.rule != Rule::Symlink.word() || link == target || !target.starts_with('/') {
        return exact;
    }
    let directory = event.leads_to.as_ref().filter(|directory| !is_too_wide(directory));
    [tree_of(link, culprit.uid), Some(directory.unwrap_or(target).clone())]
}

impl Summary {
    fn add(&mut self, event: Event) {
        if self.count == 0 {
            self.first = event.time;
        }
        if let Some(obstacle) = super::allow::obstacle(&event) {
            self.obstacle = Some(obstacle);
        } else {
            for (all, place) in self.places.iter_mut().zip(places(&event)) {
                all.extend(place);
            }
        }
        self.count += event.count;
        *self.actions.entry(event.outcome()).or_default() += event.count;
        self.last = event.time;
        self.event = event.id;
        if let Some((policy, trust)) = event.policy.zip(event.trust) {
            self.trust.entry(policy).or_default().insert(trust);
        }
        self.message = event.message;
        self.paths.extend(event.path);
        self.targets.extend(event.target);
    }

    fn finish(self, group: Group) -> Self {
        let reason = format!("from sxnctl report, for event {}", self.event);
        let [paths, targets] = &self.places;
        let exception = match &self.obstacle {
            Some(obstacle) if targets.is_empty() => format!("# None is offered: {obstacle}.\n"),
            _ => group.exception(paths, targets, &reason),
        };
        let Group { rule, program, user, subject, service, .. } = group;
        let (culprit, call) = match subject {
            Subject::Culprit(culprit) => (Some(culprit), None),
            Subject::Call(call) => (None, call),
            Subject::Secret => (None, None),
        };
        Self { rule, program, user, culprit, call, unit: service, exception, ..self }
    }
}

pub fn run(Arguments { since }: Arguments, context: &Context) -> Result<Exit> {
    let mut groups = BTreeMap::<Group, Summary>::new();
    let mut lost = 0;
    let request =
        GetEvents { filter: Filter { since, ..Filter::default() }, last: None, follow: false };
    context.events(&request, |event| {
        match Group::of(&event) {
            Some(group) => groups.entry(group).or_default().add(event),
            None if event.rule == "loss" => lost += event.count,
            None => {}
        }
        Ok(())
    })?;
    let mut groups: Vec<_> =
        groups.into_iter().map(|(group, summary)| summary.finish(group)).collect();
    groups.sort_by_key(|group| std::cmp::Reverse(group.count));
    if context.json {
        output::json(&json!({ "groups": groups, "lost": lost }))?;
        return Ok(Exit::Success);
    }
    // All but the exceptions is a comment, so the output is a policy as it stands.
    let hits = groups.iter().map(|group| group.count).sum();
    say!("# {} in {}.", counted(hits, "hit"), counted(groups.len() as u64, "group"));
    if lost != 0 {
        say!("# {} more had no event of their own.", counted(lost, "hit"));
    }
    if hits != 0 {
        say!(
            "# An attack looks the same as honest work here: keep only the exceptions that you can explain."
        );
    }
    for group in groups {
        let actions: Vec<_> =
            group.actions.iter().map(|(action, count)| format!("{count} {action}")).collect();
        say!(
            "\n{NOTABLE}# {} by {} ({}): {}{NOTABLE:#}",
            group.rule,
            group.program,
            group.user,
            actions.join("; ")
        );
        say!(
            "{FAINT}# From {} to {}. The latest is {}:{FAINT:#}",
            time::local(group.first),
            time::local(group.last),
            group.event
        );
        say!("# {}", group.message);
        for (policy, entries) in &group.trust {
            say!(
                "# If it needs the secret, trust is better than this exception. Add to policy {policy}:"
            );
            for entry in entries {
                say!("#     {}", trust_entry(entry));
            }
        }
        say!("{}", group.exception.trim_end());
    }
    Ok(Exit::Success)
}
