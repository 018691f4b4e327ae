//! `--review`: runs this same command again, inside `sxnctl tx run --review`.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context as _, Result};
use nix::sys::signal::{SigSet, Signal};

use super::limits::Cgroup;
use super::project::{Project, make_private};
use super::{Arguments, write_report};
use crate::child;
use crate::context::{Context, Exit};

/// Set for the inner command, to the outer one's process id.
const OUTER: &str = "SXN_RUN_OUTER";
const CGROUP: &str = "SXN_RUN_CGROUP";

pub fn is_inside() -> bool {
    env::var_os(OUTER).is_some()
}

pub fn cgroup() -> Option<Cgroup> {
    env::var_os(CGROUP).map(|path| Cgroup { path: path.into(), is_own: false })
}

/// It lies beside the caches, where it outlasts an abort and the command cannot reach it.
fn draft_report(project: &Project, outer: u32) -> PathBuf {
    project.caches().join(format!("report-{outer}.json"))
}

/// Where the inner command writes its report.
pub fn report_path(project: &Project) -> Option<PathBuf> {
    Some(draft_report(project, env::var(OUTER).ok()?.parse().ok()?))
}

pub fn run(
    arguments: &Arguments,
    project: &Project,
    cgroup: Option<&Cgroup>,
    context: &Context,
) -> Result<Exit> {
    let sxnctl = env::current_exe().context("cannot find sxnctl")?;
    let mut command = Command::new(&sxnctl);
    command.arg("--run-dir").arg(&context.run_dir).args(["tx", "run", "--review"]);
    // Downloads and answers are no part of the project's changes.
    for directory in [project.caches(), project.state()] {
        make_private(&directory)?;
        command.arg("--passthrough").arg(directory);
    }
    command.arg("--").arg(&sxnctl).args(env::args_os().skip(1));
    command.env(OUTER, std::process::id().to_string());
    command.envs(cgroup.map(|cgroup| (CGROUP, &cgroup.path)));
    let mut transaction = command.spawn().context("cannot run sxnctl")?;
    // The terminal sends these to the transaction too, which decides what they mean.
    SigSet::from_iter([Signal::SIGINT, Signal::SIGQUIT]).thread_block()?;
    let status = transaction.wait()?;

    let draft = draft_report(project, std::process::id());
    if let Ok(text) = std::fs::read_to_string(&draft) {
        std::fs::remove_file(draft)?;
        arguments.report.iter().try_for_each(|path| write_report(path, &text))?;
    }
    Ok(Exit::Command(child::code(status)))
}
