use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context as _, Result};
use sxn_api::event::Event;
use sxn_api::methods::{GetEvent, LoadPolicies, PolicyText};
use sxn_api::text::unescape;
use sxn_common::races::Rule;
use sxn_policy::suggest::{Group, is_too_wide};

use crate::context::{Context, Exit};
use crate::time;

#[derive(clap::Args)]
pub struct Arguments {
    /// As `sxnctl tail` shows it
    event_id: String,
    /// End the exception after this long, and keep no file
    #[arg(long = "for", value_name = "DURATION", value_parser = time::seconds)]
    seconds: Option<u64>,
}

/// Why no exception fits an event. One for a directory holds for all that is in it.
pub fn obstacle(event: &Event) -> Option<String> {
    let target = event.target.as_ref().filter(|_| event.rule == Rule::Symlink.word())?;
    let is_directory = Path::new(OsStr::from_bytes(&unescape(target))).is_dir();
    (is_directory && is_too_wide(target))
        .then(|| format!("an exception would let that user's links lead to all of {target}"))
}

/// The `[[except]]` table for one event.
pub fn exception(event: &Event) -> Option<String> {
    if obstacle(event).is_some() {
        return None;
    }
    let [paths, targets] = [&event.path, &event.target].map(|path| path.iter().cloned().collect());
    Some(Group::of(event)?.exception(
        &paths,
        &targets,
        &format!("allowed after event {}", event.id),
    ))
}

pub fn run(Arguments { event_id, seconds }: Arguments, context: &Context) -> Result<Exit> {
    let event = context.call(&GetEvent { id: event_id })?.event;
    anyhow::ensure!(
        event.kind != sxn_api::event::SANDBOX,
        "event {} is a sandbox's: add it under `{}` in that sandbox's own policy",
        event.id,
        event.rule
    );
    if let Some(obstacle) = obstacle(&event) {
        anyhow::bail!("event {} is not allowed: {obstacle}", event.id);
    }
    let exception = exception(&event).with_context(|| {
        format!("event {} is sxnd's own, so there is nothing to allow", event.id)
    })?;
    let name = format!("allow-{}", event.id);
    let text = format!("# {}\nversion = 1\n\n{exception}", event.message);
    let mut changes = context.change(&LoadPolicies {
        policies: vec![PolicyText { name: name.clone(), text, signature: None }],
        seconds,
    })?;
    if event.truncated.iter().any(|field| field != "argv") {
        changes.warnings.push(
            "a path in the event was too long to name, so the exception is wider than the event"
                .into(),
        );
    }
    if !context.json {
        say!("{exception}");
        changes.changes.push(format!("`sxnctl policy remove {name}` takes it back"));
    }
    context.show(&changes)
}
