//! `sxnctl`: one file per command under `commands/`.

#![forbid(unsafe_code)]

#[macro_use]
mod output;

mod child;
mod commands;
mod context;
mod files;
mod recorder;
mod time;

use std::io::Write;
use std::process::ExitCode;

use clap::Parser;
use nix::libc::SIGPIPE;
use sxn_api::client;
use sxn_api::varlink::{ErrorKind, Refusal};

use crate::commands::Command;
use crate::context::{Context, Exit};

/// See and steer sxn, the security daemon
#[derive(Parser)]
#[command(name = "sxnctl", version, after_long_help = EXIT_CODES)]
struct Cli {
    #[command(flatten)]
    context: Context,
    #[command(subcommand)]
    command: Command,
}

const EXIT_CODES: &str = "Exit codes:
  0  success
  1  failure
  2  wrong usage or an invalid policy
  3  sxnd is not running
  4  something that a policy asks for is not enforced
 75  a transaction met a change from outside; trying again may work
 76  a transaction committed, but an --after command failed
`run`, `record`, `tx run`, `tx exec` and `sandbox run` exit as their command does, or with:
124  it timed out
125  they failed themselves
126  it cannot be run
127  it was not found";

fn exit_for(error: &anyhow::Error) -> Exit {
    if let Some(child::NotRun { code, .. }) = error.downcast_ref() {
        return Exit::Command(*code);
    }
    let refusal = match error.downcast_ref() {
        Some(client::Error::Refused(refusal)) => Some(refusal),
        Some(error) if error.is_absence() => return Exit::NotRunning,
        _ => error.downcast_ref::<Refusal>(),
    };
    match refusal.map(|refusal| refusal.kind) {
        Some(ErrorKind::InvalidPolicy | ErrorKind::InvalidParameter) => Exit::Invalid,
        _ => Exit::Failure,
    }
}

fn main() -> ExitCode {
    let Cli { context, command } = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(help) if !help.use_stderr() => help.exit(),
        // It quotes the arguments as they are.
        Err(error) => {
            _ = writeln!(std::io::stderr(), "{}", output::lines(&error.render().to_string()));
            return ExitCode::from(Exit::Invalid.code());
        }
    };
    let is_stream = matches!(command, Command::Tail(_) | Command::Top(_) | Command::Record(_));
    let exit = command.run(&context).unwrap_or_else(|error| {
        // `sxnctl tail | head` has done its job. Another command may have been stopped halfway.
        if output::is_closed_pipe(&error) {
            return if is_stream { Exit::Success } else { Exit::Command(128 + SIGPIPE as u8) };
        }
        output::complain(output::BAD, "error", &format!("{error:#}"));
        exit_for(&error)
    });
    ExitCode::from(exit.code())
}
