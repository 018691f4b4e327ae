//! What the user is told after a run: on the terminal, and as JSON.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;

use serde_json::{Value, json};
use sxn_api::text::shown;
use sxn_sandbox::journal::{Need, Refusal};
use sxn_sandbox::launch::Outcome;

use super::judge::Judge;
use super::leftovers::Leftovers;
use super::limits::Hits;
use super::project::{Project, path_of};
use crate::commands::sandbox::refusals::{self, SHOWN};
use crate::context::Context;
use crate::output::{self, NOTABLE, counted, shell_word};

const REPORT_VERSION: u32 = 1;

pub struct Summary<'a> {
    pub project: &'a Project,
    pub presets: Vec<String>,
    pub judge: &'a Judge,
    pub outcome: &'a Outcome,
    pub code: u8,
    pub leftovers: Leftovers,
    pub hits: Hits,
}

/// A heading and the first of its lines. Nothing if there are none.
fn list(heading: &str, mut lines: Vec<String>, lost: u64) -> Option<String> {
    let more = lines.len().saturating_sub(SHOWN) as u64 + lost;
    lines.truncate(SHOWN);
    lines.extend(
        (more != 0).then(|| format!("  and {}; --report lists them", counted(more, "other"))),
    );
    (!lines.is_empty()).then(|| format!("{heading}\n{}", lines.join("\n")))
}

impl Summary<'_> {
    fn refusals(&self) -> &[Refusal] {
        &self.outcome.notes.refusals
    }

    fn relative(&self, path: &Path) -> String {
        shown(path.strip_prefix(&self.project.root).unwrap_or(path))
    }

    fn kind(&self, refusal: &Refusal) -> &'static str {
        match &refusal.need {
            need if self.judge.is_routine(need) => "routine",
            need if self.judge.looks_like_theft(need) => "theft",
            _ => "other",
        }
    }

    /// Whether it is a name that was refused, with one of the machine's search domains after it.
    fn is_retry(&self, need: &Need) -> bool {
        let Need::Resolve(name) = need else { return false };
        let is_start =
            |other: &str| name.strip_prefix(other).is_some_and(|rest| rest.starts_with('.'));
        self.refusals()
            .iter()
            .any(|other| matches!(&other.need, Need::Resolve(other) if is_start(other)))
    }

    fn has_theft(&self) -> bool {
        self.refusals().iter().any(|refusal| self.kind(refusal) == "theft")
    }

    /// The flag that would allow it. There is none for a run that looks like theft, and none that
    /// would give a way out to a command that has gone for secrets.
    fn advice(&self, Refusal { need, limit, .. }: &Refusal, has_theft: bool) -> Option<String> {
        let may_send_secrets = need.key() == "connect" && !self.outcome.notes.shadows.is_empty();
        let is_write_to_registry = matches!(need, Need::Connect(sxn_policy::sandbox::Endpoint::Inet(rule)) if rule.is_limited());
        if has_theft
            || limit.is_some()
            || may_send_secrets
            || is_write_to_registry
            || !self.judge.may_offer(need)
        {
            return None;
        }
        let entry = match need {
            Need::Resolve(name) => format!("https://{name}"),
            _ => need.entry(),
        };
        Some(format!("--{} {}", need.key(), shell_word(&entry)))
    }

    fn describe_refusals(&self) -> Option<String> {
        let has_theft = self.has_theft();
        let mut notable: Vec<_> = self.refusals().iter().collect();
        notable.retain(|refusal| self.kind(refusal) != "routine");
        notable.retain(|refusal| !self.is_retry(&refusal.need));
        notable.sort_by_key(|refusal| self.kind(refusal) != "theft");
        let line = |refusal: &&Refusal| {
            let mark = if self.kind(refusal) == "theft" { ": this looks like theft" } else { "" };
            format!("{}{mark}", refusals::line(refusal))
        };
        let mut text = list(
            "the sandbox refused:",
            notable.iter().map(line).collect(),
            self.outcome.notes.lost,
        )?;
        let flags: BTreeSet<_> = notable
            .iter()
            .take(SHOWN)
            .filter_map(|refusal| self.advice(refusal, has_theft))
            .collect();
        if has_theft {
            text.push_str("\nFind out what asked for these before you give it anything.");
        } else if !flags.is_empty() {
            text.push_str(&format!(
                "\nIf it should have them, pass: {}",
                Vec::from_iter(flags).join(" ")
            ));
        }
        Some(text)
    }

    fn describe_links(&self) -> Option<String> {
        let links = self.leftovers.links.iter();
        let lines =
            links.map(|(link, target)| format!("  {} -> {}", self.relative(link), shown(target)));
        list(
            "it has left links that lead out of the project, or among its dependencies:",
            lines.collect(),
            0,
        )
    }

    fn describe_limits(&self) -> Vec<String> {
        let Hits { killed_for_memory, refused_processes } = self.hits;
        let notes = [
            self.outcome.has_timed_out.then(|| "it was stopped by --timeout".to_owned()),
            (killed_for_memory != 0).then(|| {
                format!("--memory was reached, with {}", counted(killed_for_memory, "kill"))
            }),
            (refused_processes != 0)
                .then(|| format!("--pids was reached {}", counted(refused_processes, "time"))),
        ];
        notes.into_iter().flatten().collect()
    }

    fn shadows(&self) -> impl Iterator<Item = String> {
        self.outcome.notes.shadows.iter().map(|name| self.relative(path_of(name)))
    }

    pub fn show(&self, context: &Context) {
        if context.json {
            _ = writeln!(std::io::stderr(), "{}", self.as_json());
            return;
        }
        let refused = self.describe_refusals();
        // They may be why it has failed, or what it has tried to send.
        let shadows = self.shadows().filter(|_| self.code != 0 || refused.is_some());
        let shadows = list(
            "it has read shadows in the place of:",
            shadows.map(|name| format!("  {name}")).collect(),
            0,
        );
        let set_id = self.leftovers.set_id.iter().map(|path| format!("  {}", self.relative(path)));
        let set_id = list("it has left setuid or setgid files:", set_id.collect(), 0);
        let lists = [refused, shadows, self.describe_links(), set_id];
        for note in lists.into_iter().flatten().chain(self.describe_limits()) {
            output::complain(NOTABLE, "note", &note);
        }
    }

    pub fn as_json(&self) -> Value {
        let has_theft = self.has_theft();
        let refusals = self.refusals().iter().map(|refusal| {
            let mut object = refusals::as_json(refusal);
            object["kind"] = self.kind(refusal).into();
            object["advice"] = self.advice(refusal, has_theft).into();
            object
        });
        let links =
            self.leftovers.links.iter().map(
                |(link, target)| json!({ "path": self.relative(link), "target": shown(target) }),
            );
        json!({
            "version": REPORT_VERSION,
            "project": shown(&self.project.root),
            "presets": self.presets,
            "engine": self.outcome.engine,
            "exit_code": self.code,
            "timed_out": self.outcome.has_timed_out,
            "limits": self.hits,
            "refusals": Vec::from_iter(refusals),
            "refusals_lost": self.outcome.notes.lost,
            "shadows": Vec::from_iter(self.shadows()),
            "links_out": Vec::from_iter(links),
            "setuid": Vec::from_iter(self.leftovers.set_id.iter().map(|path| self.relative(path))),
        })
    }
}
