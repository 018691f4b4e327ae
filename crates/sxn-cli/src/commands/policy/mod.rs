mod check;
mod list;
mod sign;

use std::path::PathBuf;

use anyhow::Result;
use sxn_api::methods::{GetPolicy, LoadPolicies, Mode, Reload, RemovePolicy, SetPolicyMode};

use crate::context::{Context, Exit};
use crate::{output, time};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check policy files; needs neither root nor sxnd
    Check {
        /// A policy, or - for standard input
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        /// The policy's name, if not its file's
        #[arg(long)]
        name: Option<String>,
    },
    /// Check policy files, put them in the policy directory and apply them: all or none
    Load {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
        /// The policy's name, if not its file's
        #[arg(long)]
        name: Option<String>,
        /// End them after this long, and keep no file
        #[arg(long = "for", value_name = "DURATION", value_parser = time::seconds)]
        seconds: Option<u64>,
    },
    /// Apply sxnd.toml and the whole policy directory, or nothing
    Reload {
        /// Only say what would change
        #[arg(long)]
        dry_run: bool,
    },
    /// List the policies in force
    List,
    /// Print a policy that is in force
    Show { name: String },
    /// End a policy, and delete its file
    Remove { name: String },
    /// Override one policy's mode
    Mode {
        name: String,
        #[arg(value_parser = super::mode::parser(), ignore_case = true)]
        mode: Mode,
        /// End the override after this long, and not at reboot
        #[arg(long = "for", value_name = "DURATION", value_parser = time::seconds)]
        seconds: Option<u64>,
    },
    /// Write FILE.sig, as `ssh-keygen -Y sign -n sxn` does; needs neither root nor sxnd
    Sign(sign::Arguments),
    /// Print a JSON Schema of policies, for editors
    Schema,
}

impl Command {
    pub fn run(self, context: &Context) -> Result<Exit> {
        match self {
            Self::Check { files, name } => return check::run(&files, name, context),
            Self::Load { files, name, seconds } => {
                let policies = check::all_valid(&files, name)?;
                return context.show(&context.change(&LoadPolicies { policies, seconds })?);
            }
            Self::Reload { dry_run } => {
                let mut changes = context.change(&Reload { dry_run })?;
                match (context.json, changes.changes.is_empty()) {
                    (false, true) => changes.changes.push("nothing has changed".into()),
                    (false, false) if dry_run => changes.changes.push("this was a dry run".into()),
                    _ => {}
                }
                return context.show(&changes);
            }
            Self::List => list::run(context)?,
            Self::Show { name } => match context.call(&GetPolicy { name })? {
                policy if context.json => output::json(&policy)?,
                policy => say!("{}", output::lines(&policy.text)),
            },
            Self::Remove { name } => return context.show(&context.change(&RemovePolicy { name })?),
            Self::Mode { name, mode, seconds } => {
                return context.show(&context.change(&SetPolicyMode { name, mode, seconds })?);
            }
            Self::Sign(arguments) => sign::run(arguments, context)?,
            Self::Schema => say!("{}", sxn_policy::SCHEMA.trim_end()),
        }
        Ok(Exit::Success)
    }
}
