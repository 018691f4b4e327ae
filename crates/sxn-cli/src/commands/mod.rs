mod allow;
mod config;
mod doctor;
mod explain;
mod manuals;
mod mode;
mod policy;
mod profile;
mod record;
mod report;
mod run;
mod sandbox;
mod secret;
mod status;
mod tail;
mod top;
mod tx;
mod unload;

use anyhow::Result;

use crate::context::{Context, Exit};

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Show what is enforced, after a test attack
    Status,
    /// Check this machine, and give the fix for each lack
    Doctor(doctor::Arguments),
    /// Show or override the global mode; works without sxnd
    Mode(mode::Arguments),
    /// Show events as they happen
    Tail(Box<tail::Arguments>),
    /// Watch hits, transactions, twins and what sxn costs
    Top(top::Arguments),
    /// Group what was hit, with an exception for each group
    Report(report::Arguments),
    /// Show one event in full, and what to do about it
    Explain(explain::Arguments),
    /// Load the narrowest exception that allows an event
    Allow(allow::Arguments),
    /// Check, load and inspect policies
    #[command(subcommand)]
    Policy(policy::Command),
    /// Check sxnd.toml
    #[command(subcommand)]
    Config(config::Command),
    /// Show or save the system calls of a command, a process or a unit
    Record(record::Arguments),
    /// Make call profiles, and keep them up to date
    #[command(subcommand)]
    Profile(profile::Command),
    /// Make file changes happen whole or not at all
    #[command(subcommand)]
    Tx(tx::Command),
    /// Find, label and trace what must stay on this machine
    #[command(subcommand)]
    Secret(secret::Command),
    /// Run a tool that you do not trust on this project; needs no policy, root or sxnd
    Run(Box<run::Arguments>),
    /// Run a command with only the paths and addresses that it is given; needs neither root nor
    /// sxnd
    #[command(subcommand)]
    Sandbox(sandbox::Command),
    /// Detach sxn from the kernel and stop sxnd; works without sxnd
    Unload,
    /// Write manual pages and shell completions
    #[command(hide = true)]
    Manuals(manuals::Arguments),
}

impl Command {
    pub fn run(self, context: &Context) -> Result<Exit> {
        match self {
            Self::Status => status::run(context),
            Self::Doctor(arguments) => doctor::run(context, &arguments),
            Self::Mode(arguments) => mode::run(arguments, context),
            Self::Tail(arguments) => tail::run(*arguments, context),
            Self::Top(arguments) => top::run(arguments, context),
            Self::Report(arguments) => report::run(arguments, context),
            Self::Explain(arguments) => explain::run(arguments, context),
            Self::Allow(arguments) => allow::run(arguments, context),
            Self::Policy(command) => command.run(context),
            Self::Config(command) => command.run(context),
            Self::Record(arguments) => record::run(arguments, context),
            Self::Profile(command) => command.run(context),
            Self::Tx(command) => command.run(context),
            Self::Secret(command) => command.run(context),
            Self::Run(arguments) => run::run(&arguments, context),
            Self::Sandbox(command) => command.run(context),
            Self::Unload => unload::run(context),
            Self::Manuals(arguments) => manuals::run(arguments),
        }
    }
}
