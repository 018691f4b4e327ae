use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context as _, Result};
use serde_json::json;
use sxn_api::text::shown;
use sxn_policy::signers::signature_of;
use sxn_profile::elf::root::Root;
use sxn_profile::rebind::{Change, Rebound, rebind};

use crate::context::Context;
use crate::files::Output;
use crate::output::{self, BAD, GOOD, counted};

#[derive(clap::Args)]
pub struct Arguments {
    policy: PathBuf,
    /// Look for all files under this directory, such as an unpacked image
    #[arg(long, value_name = "DIR", default_value = "/")]
    root: PathBuf,
    /// Where to write the profile, or - for standard output [default: in its own place]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

fn describe(Change { path, old_sha256, new_sha256, moved, added, removed }: &Change) -> String {
    let short = |digest: &Option<String>| {
        digest.as_ref().map_or("none".into(), |digest| digest[..12].to_owned())
    };
    let head = format!(
        "{path}: {} -> {}, {} moved",
        short(old_sha256),
        short(new_sha256),
        counted(*moved as u64, "site")
    );
    let removed = removed.iter().map(|site| format!("\n{BAD}- {site}{BAD:#}"));
    let added = added.iter().map(|site| format!("\n{GOOD}+ {site}{GOOD:#}"));
    [head].into_iter().chain(removed).chain(added).collect()
}

pub fn run(arguments: Arguments, context: &Context) -> Result<()> {
    let (old, calls) = super::read_calls(&arguments.policy)?;
    let Rebound { text, changes, gained, lost } =
        rebind(&Root::open(&arguments.root)?, &old, &calls)?;
    let checked = sxn_policy::parse_template(&text)
        .map_err(|error| anyhow::Error::msg(error.render("the profile", &text)));
    checked.context("the result cannot be written as a policy")?;
    let path = arguments.output.as_ref().unwrap_or(&arguments.policy);
    if text != old || arguments.output.is_some() {
        Output::create(path, false)?.fill(&text)?;
    }
    if context.json && path != "-" {
        return output::json(
            &json!({ "file": shown(path), "changes": changes, "gained": gained, "lost": lost }),
        );
    }
    let mut lines: Vec<_> = changes.iter().map(describe).collect();
    for (calls, how) in [(gained, "allowed from now on"), (lost, "no longer allowed")] {
        lines.extend((!calls.is_empty()).then(|| format!("{how}: {}", calls.join(", "))));
    }
    let signing = if signature_of(&arguments.policy).exists() { "sign it again and " } else { "" };
    lines.push(if changes.is_empty() { "nothing has changed: the profile is bound to the builds that are installed".into() } else { format!("{} is rebound; {signing}put it in force with `sxnctl policy load`, or `reload` if it is in policy.d", shown(path)) });
    let mut screen: Box<dyn Write> =
        if path == "-" { Box::new(anstream::stderr()) } else { Box::new(anstream::stdout()) };
    Ok(writeln!(screen, "{}", lines.join("\n"))?)
}
