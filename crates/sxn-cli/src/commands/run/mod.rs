//! `sxnctl run`: a sandbox whose rules come from the project and the command's name.

mod ask;
mod git;
mod judge;
mod leftovers;
mod limits;
mod policy;
mod presets;
mod project;
mod protected;
mod registries;
mod review;
mod scan;
mod secrets;
mod summary;
mod toolchains;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use sxn_api::varlink::{ErrorKind, Refusal};
use sxn_sandbox::Engine;
use sxn_sandbox::launch::Request;

use self::limits::{Cgroup, Limits};
use self::policy::Policy;
use self::project::Project;
use self::secrets::Secret;
use self::summary::Summary;
use super::sandbox::refusals::Reporter;
use super::sandbox::rules::Rules;
use super::sandbox::{exit, launch};
use crate::context::{Context, Exit};
use crate::files::Output;
use crate::{child, time};

const TIMED_OUT: u8 = 124;

#[derive(clap::Args)]
pub struct Arguments {
    /// Add a preset to those for the command's name, such as npm, cargo, pip or ssh
    #[arg(long, value_name = "NAME")]
    preset: Vec<String>,
    /// Show the changes, and ask whether to keep them; needs sxnd
    #[arg(long)]
    review: bool,
    /// Ask on the terminal about each other host or path
    #[arg(long)]
    ask: bool,
    #[command(flatten)]
    limits: Limits,
    /// Stop the command after this long
    #[arg(long, value_name = "DURATION", value_parser = time::seconds)]
    timeout: Option<u64>,
    /// Write what was refused, and what was left behind, to this file as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// PATH=URL or env:NAME=URL: the command gets a stand-in, and only that URL gets the value
    #[arg(long, value_name = "SOURCE=URL", value_parser = Secret::parse)]
    secret: Vec<Secret>,
    #[command(flatten)]
    rules: Rules,
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

/// For what the user can mend by other arguments or files.
fn invalid(cause: impl Into<String>) -> Refusal {
    ErrorKind::InvalidParameter.because(cause.into())
}

/// The file takes the place of whatever has its name, since a link there may be an earlier run's.
fn write_report(path: &std::path::Path, text: &str) -> Result<()> {
    Output::create(path, true)?.fill(text)
}

fn confine(
    arguments: &Arguments,
    project: &Project,
    cgroup: Option<&Cgroup>,
    context: &Context,
) -> Result<Exit> {
    let Policy { sandbox, mut extras, judge, presets } = Policy::new(arguments, project)?;
    extras.timeout = arguments.timeout.map(Duration::from_secs);
    extras.cgroup = cgroup.map(Cgroup::entrance).transpose()?;
    if arguments.ask {
        extras.ask = ask::on_terminal(project, judge.clone());
    }
    // A view cannot show a path that is allowed later.
    let engine = arguments.rules.engine.or(extras.ask.as_ref().map(|_| Engine::Delegate));

    let start = leftovers::now();
    let reporter = Reporter::new(context, Some("run".into()));
    let command = &arguments.command;
    let witness = reporter.witness();
    let witness = {
        let judge = judge.clone();
        Box::new(move |refusal: &sxn_sandbox::journal::Refusal| {
            if !judge.is_routine(&refusal.need) {
                witness(refusal);
            }
        })
    };
    let outcome =
        launch(Request { sandbox, extras, engine, command, is_learning: false, witness })?;
    reporter.finish();

    let exit =
        if outcome.has_timed_out { Ok(Exit::Command(TIMED_OUT)) } else { exit(&outcome, command) };
    let code = match &exit {
        Ok(exit) => exit.code(),
        Err(error) => {
            error.downcast_ref::<child::NotRun>().map_or(child::OWN_FAILURE, |error| error.code)
        }
    };
    let summary = Summary {
        project,
        presets,
        judge: &judge,
        code,
        leftovers: leftovers::find(project, &judge, &outcome.notes, start),
        hits: cgroup.map(Cgroup::hits).unwrap_or_default(),
        outcome: &outcome,
    };
    summary.show(context);
    if let Some(path) = review::report_path(project).or(arguments.report.clone()) {
        write_report(&path, &format!("{:#}\n", summary.as_json()))?;
    }
    exit
}

fn prepare_and_run(arguments: &Arguments, context: &Context) -> Result<Exit> {
    let project = Project::find()?;
    if review::is_inside() {
        return confine(arguments, &project, review::cgroup().as_ref(), context);
    }
    if let Some(path) = &arguments.report {
        Output::create(path, true).map_err(|error| invalid(format!("{error:#}")))?;
    }
    let cgroup = arguments.limits.enforce(&project)?;
    if arguments.review {
        review::run(arguments, &project, cgroup.as_ref(), context)
    } else {
        confine(arguments, &project, cgroup.as_ref(), context)
    }
}

pub fn run(arguments: &Arguments, context: &Context) -> Result<Exit> {
    prepare_and_run(arguments, context).map_err(child::own_failure)
}
