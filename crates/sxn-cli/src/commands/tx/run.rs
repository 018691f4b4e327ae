use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde_json::json;
use sxn_api::text::shown;
use sxn_api::tx::{State, Transaction};
use sxn_api::varlink::ErrorKind;
use sxn_tx::mounts;
use sxn_tx::protocol::Request;

use super::inside::{self, Ending, Shield};
use super::session::Session;
use super::{AFTER_FAILED, CONFLICT, OWN_FAILURE, Options, changes, run_after};
use crate::child::NotRun;
use crate::context::{Context, Exit};
use crate::files::Output;
use crate::output::{self, BAD, FAINT};
use crate::time;

#[derive(clap::Args)]
pub struct Arguments {
    /// Show the changes, and drop them
    #[arg(long)]
    dry_run: bool,
    /// Show the changes, and ask whether to keep them
    #[arg(long, conflicts_with = "dry_run")]
    review: bool,
    /// Stop the command and abort after this long
    #[arg(long, value_name = "DURATION", value_parser = time::seconds)]
    timeout: Option<u64>,
    #[command(flatten)]
    options: Options,
    /// A shell command to run after the commit, outside the transaction
    #[arg(long, value_name = "CMD")]
    after: Vec<String>,
    /// Write the outcome to this file, as JSON
    #[arg(long, value_name = "FILE")]
    result: Option<PathBuf>,
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

/// What `--result` gets.
#[derive(Default)]
struct Outcome {
    /// `committed`, `aborted`, `unfinished`, `unknown`, or `joined` for a nested run.
    word: &'static str,
    transaction: Option<Transaction>,
    command_code: Option<u8>,
    after_codes: Vec<u8>,
    code: u8,
}

/// Asks on the terminal if there is one, since standard input may be the command's.
fn is_approved() -> Result<bool> {
    write!(io::stderr(), "Commit these changes? [y/N] ")?;
    let mut answer = Vec::new();
    match File::open("/dev/tty") {
        Ok(terminal) => BufReader::new(terminal).read_until(b'\n', &mut answer)?,
        Err(_) => io::stdin().lock().read_until(b'\n', &mut answer)?,
    };
    Ok([&b"y"[..], b"yes"].contains(&&*answer.trim_ascii().to_ascii_lowercase()))
}

impl Arguments {
    /// A command that cannot be started has failed like any other.
    fn run_command(&self, entrance: Option<&str>) -> Result<Ending> {
        inside::run(&self.command, entrance, self.timeout).or_else(|error| {
            let not_run: NotRun = error.downcast()?;
            Ok(Ending {
                own_code: not_run.code,
                failure: Some((not_run.to_string(), not_run.code)),
            })
        })
    }

    fn nested(&self, id: &str, outcome: &mut Outcome, context: &Context) -> Result<()> {
        if self.dry_run || self.review || !self.options.passthrough.is_empty() {
            let cause = "inside a transaction a run is part of it, so it takes no --dry-run, --review or --passthrough";
            bail!(ErrorKind::InvalidParameter.because(cause));
        }
        let mut session = Session::open(id, context)?;
        session.ask(&Request::Join)?;
        let ending = self.run_command(None)?;
        outcome.command_code = Some(ending.own_code);
        if let Some((cause, code)) = ending.failure {
            output::complain(
                BAD,
                "error",
                &format!("the transaction around this run will abort: {cause}"),
            );
            outcome.code = code;
        } else {
            session.ask(&Request::Leave { after: self.after.clone() })?;
            outcome.word = "joined";
        }
        Ok(())
    }

    fn whole(&self, outcome: &mut Outcome, context: &Context) -> Result<()> {
        let program = Path::new(&self.command[0]).file_name().map(shown);
        let begun = outcome.transaction.insert(self.options.begin(None, program, context)?);
        let mut session = Session::open(&begun.id, context)?;
        let Ending { own_code, mut failure } = self.run_command(Some(&session.enter()?))?;
        outcome.command_code = Some(own_code);
        let has_failed = failure.is_some();
        if self.dry_run || self.review && !has_failed {
            session.ask(&Request::Seal)?;
            let changes = session.diff()?;
            changes::show(&changes, false, context)?;
            if self.dry_run {
                failure.get_or_insert(("it was a dry run".into(), 0));
            } else if !changes.is_empty() && !is_approved()? {
                failure = Some(("its changes were not approved".into(), 1));
            }
        }
        let request =
            failure.clone().map_or(Request::Commit, |(cause, _)| Request::Abort { cause });
        outcome.word = if failure.is_some() { "aborted" } else { "unknown" };
        let (ended, mut after) =
            Shield::raise().and_then(|_shield| session.end(request, context))?;
        (outcome.word, outcome.code) = match (ended.state, failure) {
            (State::Applied, _) => ("committed", 0),
            (State::Aborted, Some((_, code))) => ("aborted", code),
            (State::Aborted, None) => {
                ("aborted", if ended.conflict { CONFLICT } else { OWN_FAILURE })
            }
            _ => ("unfinished", OWN_FAILURE),
        };
        if outcome.code != 0 {
            output::complain(BAD, "error", &ended.sentence());
        }
        if has_failed && !ended.read_only.is_empty() {
            output::complain(
                FAINT,
                "note",
                &format!("these were read-only in the transaction: {}", ended.read_only.join(", ")),
            );
        }
        if ended.state == State::Applied {
            after.extend(self.after.clone());
            outcome.after_codes = run_after(&after);
            outcome.code =
                if outcome.after_codes.iter().all(|code| *code == 0) { 0 } else { AFTER_FAILED };
        }
        outcome.transaction = Some(ended);
        Ok(())
    }
}

pub fn run(arguments: Arguments, context: &Context) -> Result<Exit> {
    // Tried now, and made later: the command must not find its draft.
    let result = || arguments.result.as_deref().map(|path| Output::create(path, false)).transpose();
    if let Some(Output::Staged(_, earlier)) = result()? {
        // If this process is killed, no earlier outcome may pass for this one.
        _ = std::fs::remove_file(earlier);
    }
    let mut outcome = Outcome { word: "aborted", ..Outcome::default() };
    let ran = match mounts::transaction_of("self")? {
        Some(id) => arguments.nested(&id, &mut outcome, context),
        None => arguments.whole(&mut outcome, context),
    };
    let Outcome { word, transaction, command_code, after_codes, code } = outcome;
    let cause = ran
        .as_ref()
        .err()
        .map(|error| format!("{error:#}"))
        .or(transaction.as_ref().and_then(|one| one.cause.clone()));
    let report = json!({
        "version": 1, "outcome": word, "cause": cause, "command_exit": command_code,
        "after_exits": after_codes, "transaction": transaction,
    });
    // The exit code says what became of the transaction, whatever becomes of this file.
    if let Err(error) =
        result().and_then(|file| file.map_or(Ok(()), |file| file.fill(&format!("{report}\n"))))
    {
        output::warn(&format!("{error:#}"));
    }
    ran.map(|()| Exit::Command(code))
}
