mod analyze;
mod harden;
mod learn;
mod rebind;
mod serve;
mod unit;

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use serde_json::json;
use sxn_api::text::shown;
use sxn_api::varlink::ErrorKind;
use sxn_policy::calls::meta::{self, Meta};
use sxn_policy::calls::model::Calls;
use sxn_profile::export;

use crate::context::{Context, Exit};
use crate::files::{self, Output};
use crate::output::{self, counted};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Analyse a running service's programs, and hold it to their calls
    Harden(harden::Arguments),
    /// Write a profile from a command's run, or from recordings
    Learn(learn::Arguments),
    /// Write a profile from a program and its libraries; needs neither root nor sxnd
    Analyze(analyze::Arguments),
    /// Carry a profile over to the builds that are installed now, and show the difference
    Rebind(rebind::Arguments),
    /// The helper in which sxnd has a profile rebound
    #[command(hide = true)]
    ServeRebind,
    /// Print a policy's calls as a seccomp filter
    Export {
        policy: PathBuf,
        /// A drop-in for a service, or a container's seccomp profile
        #[arg(long, value_parser = ["systemd", "oci"])]
        format: String,
    },
}

impl Command {
    pub fn run(self, context: &Context) -> Result<Exit> {
        match self {
            Self::Learn(arguments) => learn::run(arguments, context)?,
            Self::Analyze(arguments) => analyze::run(arguments, context)?,
            Self::Harden(arguments) => harden::run(arguments, context)?,
            Self::Rebind(arguments) => return rebind::run(arguments, context),
            Self::ServeRebind => serve::run()?,
            Self::Export { policy, format } => {
                let calls = read_calls(&policy)?.1;
                export::omissions(&calls).iter().for_each(|omission| output::warn(omission));
                match (calls, format.as_str(), context.json) {
                    (calls, "oci", true) => output::json(&export::oci(&calls))?,
                    (calls, "oci", false) => say!("{:#}", export::oci(&calls)),
                    (calls, _, true) => output::json(&json!({ "unit": export::systemd(&calls) }))?,
                    (calls, _, false) => say!("{}", export::systemd(&calls).trim_end()),
                }
            }
        }
        Ok(Exit::Success)
    }
}

/// A policy's text and its call rules, which may have holes.
fn read_calls(path: &Path) -> Result<(String, Calls)> {
    let (text, policy) = files::parse(path, sxn_policy::parse_template)?;
    let lack = || ErrorKind::InvalidPolicy.because(format!("{} has no [calls] table", shown(path)));
    Ok((text, policy.calls.ok_or_else(lack)?))
}

fn read_meta(path: Option<&Path>) -> Result<Meta> {
    Ok(path
        .map(|path| files::parse(path, meta::parse))
        .transpose()?
        .map(|(_, meta)| meta)
        .unwrap_or_default())
}

/// Writes a profile if it reads back, and says what it holds.
fn deliver(
    text: &str,
    notes: &[String],
    (file, path): (Output, &Path),
    context: &Context,
) -> Result<()> {
    let policy = sxn_policy::parse_template(text)
        .map_err(|error| anyhow::Error::msg(error.render("the profile", text)));
    let calls = policy.context("this cannot be written as a policy")?.calls.unwrap_or_default();
    file.fill(text)?;
    let holes: Vec<_> = calls
        .holes()
        .map(|hole| format!("{}.{}", hole.call.name, hole.call.arguments[hole.position].name))
        .collect();
    let allowed: Vec<_> = calls.listed().iter().map(|call| call.name).collect();
    let sites = calls.objects.iter().map(|object| object.sites.len() as u64).sum();
    let objects = calls.objects.len() as u64;
    if context.json && path != "-" {
        let file = shown(path);
        return output::json(
            &json!({ "file": file, "calls": allowed, "sites": sites, "objects": objects, "holes": holes, "notes": notes }),
        );
    }
    notes.iter().for_each(|note| output::warn(note));
    if !holes.is_empty() {
        output::warn(&format!(
            "it is a template, and loads only once these holes are filled, by hand or by `profile learn --template`: {}",
            holes.join(", ")
        ));
    }
    if path != "-" {
        let [calls, sites, objects] =
            [(allowed.len() as u64, "call"), (sites, "site"), (objects, "object")]
                .map(|(count, noun)| counted(count, noun));
        say!("{}: {calls} at {sites} in {objects}", shown(path));
    }
    Ok(())
}
