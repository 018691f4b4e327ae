mod clear;
pub mod kinds;
mod mentions;
mod plan;
mod scan;
mod shadow;
mod terms;
mod users;

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use sxn_api::methods::{AddSecrets, Changes, ExplainSecret, ListSecrets, RemoveSecrets};
use sxn_api::secrets::{Secret, Why};
use sxn_api::text::shown;

use crate::context::{Context, Exit, require_root};
use crate::{output, time};

/// So many paths always fit in one request.
const PATHS_AT_ONCE: usize = 400;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Look for files that are likely to be secrets
    Scan(scan::Arguments),
    /// Label files, or directories with all that is or comes beneath them
    Add {
        #[arg(required = true)]
        paths: Vec<PathBuf>,
        /// The policy whose terms they get [default: one that names them, your only one, or
        /// `secrets`]
        #[arg(long, value_name = "NAME")]
        policy: Option<String>,
    },
    /// Take back what was added
    Remove {
        #[arg(required = true)]
        paths: Vec<PathBuf>,
    },
    /// List the labelled files
    List,
    /// Print what a twin reads in place of a file
    Shadow { path: PathBuf },
    /// The built-in scrubbers, as `shadow` runs them
    #[command(hide = true)]
    Scrub,
    /// Trace a file's label or a process's taint back to its secret
    Why {
        /// For a file whose name is a number, write ./NAME
        #[arg(value_name = "PATH|PID")]
        subject: PathBuf,
    },
    /// Lift a process's taint, or a label that no policy names
    Clear(clear::Arguments),
}

fn whole(path: &Path) -> Result<String> {
    path.canonicalize().map(shown).with_context(|| format!("cannot find {}", shown(path)))
}

fn add(paths: &[String], policy: &Option<String>, context: &Context) -> Result<Changes> {
    let mut all = Changes::default();
    for paths in paths.chunks(PATHS_AT_ONCE) {
        let done = context.change(&AddSecrets { paths: paths.into(), policy: policy.clone() })?;
        all.changes.extend(done.changes);
        all.warnings = done.warnings;
    }
    Ok(all)
}

fn list(context: &Context) -> Result<()> {
    let all = context.change(&ListSecrets {})?;
    if context.json {
        return output::json(&all);
    }
    let width = all.secrets.iter().map(|one| one.policies.join(",").len()).fold(6, usize::max);
    if all.secrets.is_empty() {
        say!("nothing is labelled")
    } else {
        say!("SOURCE   {:width$}  PATH", "POLICY")
    }
    for Secret { path, is_missing, source, policies, from } in all.secrets {
        let path = match path {
            _ if path.is_empty() => "(a file whose path is not known)".to_owned(),
            _ if is_missing => format!("(not found; last seen as {path})"),
            _ => path,
        };
        let from = from.map(|secret| format!("  (from {secret})")).unwrap_or_default();
        say!("{source:7}  {:width$}  {path}{from}", policies.join(","));
    }
    Ok(())
}

fn tell(name: &str, is_process: bool, why: &Why) -> Result<()> {
    if !why.secret_of.is_empty() {
        let named = why
            .named
            .as_ref()
            .filter(|named| *named != name)
            .map(|named| format!(", since it was {named}"));
        say!(
            "{name} is a secret of policy {}{}",
            why.secret_of.join(" and "),
            named.unwrap_or_default()
        );
    } else if why.derived_from.is_empty() {
        let state = match () {
            () if is_process => "is not tainted",
            () if require_root().is_ok() => "has no label",
            () => "has no label, or one that only root can trace",
        };
        say!("{name} {state}");
    }
    if why.derived_from.is_empty() {
        return Ok(());
    }
    let trail = why.trail.clone().unwrap_or_default();
    let secret =
        if trail.secret.is_empty() { String::new() } else { format!("{}, ", trail.secret) };
    let relation = if is_process { "is tainted by" } else { "derives from" };
    say!("{name} {relation} {secret}a secret of policy {}", why.derived_from.join(" and "));
    for (index, hop) in trail.hops.iter().enumerate() {
        if index == 1 && trail.omitted != 0 {
            say!("  ({} more)", trail.omitted);
        }
        say!(
            "  {}  {} (pid {}, uid {}) {} {}",
            time::local(hop.time),
            hop.process.program(),
            hop.pid,
            hop.process.uid,
            hop.deed,
            hop.object
        );
    }
    Ok(())
}

impl Command {
    pub fn run(self, context: &Context) -> Result<Exit> {
        match self {
            Self::Scan(arguments) => scan::run(&arguments, context),
            Self::Add { paths, policy } => {
                let paths = paths.iter().map(|path| whole(path)).collect::<Result<Vec<_>>>()?;
                context.show(&add(&paths, &policy, context)?)
            }
            Self::Remove { paths } => {
                // It need not be there any more.
                let known =
                    |path: &PathBuf| whole(path).or_else(|_| Ok(shown(std::path::absolute(path)?)));
                context.show(&context.change(&RemoveSecrets {
                    paths: paths.iter().map(known).collect::<Result<_>>()?,
                })?)
            }
            Self::List => list(context).map(|()| Exit::Success),
            Self::Shadow { path } => shadow::run(&path, context),
            Self::Scrub => sxn_twin::scrubber::built_in().map(|()| Exit::Success),
            Self::Why { subject: typed } => {
                let (path, pid) = clear::subject(&typed, context)?;
                let name = path.clone().unwrap_or_else(|| format!("process {}", shown(&typed)));
                let why = context.change(&ExplainSecret { path, pid })?;
                if context.json { output::json(&why) } else { tell(&name, pid.is_some(), &why) }
                    .map(|()| Exit::Success)
            }
            Self::Clear(arguments) => clear::run(&arguments, context),
        }
    }
}
