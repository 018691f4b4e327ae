use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use serde_json::json;
use sxn_api::keeper::{Request, surrounding};
use sxn_api::text::{printable, shown};
use sxn_api::tx::{State, Transaction};
use sxn_api::varlink::ErrorKind;

use super::inside::{self, Ending, Shield};
use super::session::Session;
use super::{AFTER_FAILED, CONFLICT, OWN_FAILURE, Options, changes, run_after, warn_of_effects};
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
    /// After a conflict, run the command again, at most this often
    #[arg(long, value_name = "N", default_value_t = 0)]
    retry: u32,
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
    tries: u32,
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
    // No terminal has shown the end of the answer there.
    if !io::stderr().is_terminal() {
        writeln!(io::stderr())?;
    }
    Ok([&b"y"[..], b"yes"].contains(&&*answer.trim_ascii().to_ascii_lowercase()))
}

impl Arguments {
    /// A command that cannot be started has failed like any other.
    fn run_command(&self, session: Option<&mut Session>) -> Result<Ending> {
        inside::run(&self.command, session, self.timeout).or_else(|error| {
            let not_run: NotRun = error.downcast()?;
            Ok(Ending {
                own_code: not_run.code,
                was_stopped: false,
                failure: Some((not_run.to_string(), not_run.code)),
            })
        })
    }

    fn nested(&self, id: &str, outcome: &mut Outcome, context: &Context) -> Result<()> {
        if self.dry_run
            || self.review
            || self.options.strict
            || !self.options.passthrough.is_empty()
        {
            let cause = "inside a transaction a run is part of it, so it takes no --dry-run, --review, --strict or --passthrough";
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

    /// One try. Gives its end, the commands that nested runs have asked for, and whether its own
    /// failed.
    fn attempt(
        &self,
        outcome: &mut Outcome,
        context: &Context,
    ) -> Result<(Transaction, Vec<String>, bool)> {
        let program = Path::new(&self.command[0]).file_name().map(shown);
        let again = outcome.transaction.take();
        let begun = self.options.begin(None, program, again.map(|lost| lost.id), context)?;
        let mut session = Session::open(&outcome.transaction.insert(begun).id, context)?;
        outcome.tries += 1;
        let Ending { own_code, mut failure, was_stopped } = self.run_command(Some(&mut session))?;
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
        let request = match failure.clone() {
            None if outcome.tries <= self.retry => Request::CommitPatiently,
            None => Request::Commit,
            Some((cause, _)) if has_failed && !was_stopped && !self.dry_run => {
                Request::Fail { cause }
            }
            Some((cause, _)) => Request::Abort { cause },
        };
        outcome.word = if failure.is_some() { "aborted" } else { "unknown" };
        let (ended, after) = Shield::raise().and_then(|_shield| session.end(request, context))?;
        // Where the keeper gives another cause than the command's failure, that explains the
        // failure.
        let failure = failure.filter(|(cause, _)| {
            ended.recovered || ended.cause.as_ref() == Some(&printable(cause))
        });
        (outcome.word, outcome.code) = match (ended.state, failure) {
            (State::Applied, _) => ("committed", 0),
            (State::Aborted, Some((_, code))) => ("aborted", code),
            (State::Aborted, None) => {
                ("aborted", if ended.conflict { CONFLICT } else { OWN_FAILURE })
            }
            _ => ("unfinished", OWN_FAILURE),
        };
        Ok((ended, after, has_failed))
    }

    fn whole(&self, outcome: &mut Outcome, context: &Context) -> Result<()> {
        let input = io::stdin().as_fd().try_clone_to_owned().map(File::from).ok();
        let input = input.and_then(|mut input| Some((input.stream_position().ok()?, input)));
        let (ended, mut after, has_failed) = loop {
            let (ended, after, has_failed) = self.attempt(outcome, context)?;
            if !ended.can_be_retried() || outcome.tries > self.retry {
                break (ended, after, has_failed);
            }
            output::complain(FAINT, "note", &format!("{}; trying again", ended.sentence()));
            input
                .as_ref()
                .map_or(Ok(0), |(start, input)| (&*input).seek(SeekFrom::Start(*start)))?;
            outcome.transaction = Some(ended);
        };
        warn_of_effects(&ended);
        if outcome.code != 0 {
            output::complain(BAD, "error", &ended.sentence());
        }
        if ended.conflict && outcome.tries <= self.retry {
            let why = if ended.took_input {
                "has read input that is gone now"
            } else {
                "has done what cannot be undone"
            };
            output::complain(FAINT, "note", &format!("it is not tried again, since it {why}"));
        }
        if has_failed && !ended.conflict && !ended.read_only.is_empty() {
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
    let mut place = arguments.result.clone();
    let mut mode = None;
    if let Some(Output::Staged(draft, earlier)) =
        place.as_deref().map(|path| Output::create(path, false)).transpose()?
    {
        // If this process is killed, no earlier outcome may pass for this one.
        _ = std::fs::remove_file(&earlier);
        place = Some(earlier);
        mode = Some(draft.as_file().metadata()?.permissions());
    }
    let mut outcome = Outcome { word: "aborted", ..Outcome::default() };
    let ran = match surrounding(&context.run_dir)? {
        Some(id) => arguments.nested(&id, &mut outcome, context),
        None => arguments.whole(&mut outcome, context),
    };
    let Outcome { word, transaction, tries, command_code, after_codes, code } = outcome;
    let cause = ran
        .as_ref()
        .err()
        .map(|error| format!("{error:#}"))
        .or(transaction.as_ref().and_then(|one| one.cause.clone()));
    let report = json!({
        "version": 1, "outcome": word, "cause": cause, "command_exit": command_code,
        "after_exits": after_codes, "tries": tries, "transaction": transaction,
    });
    // The exit code says what became of the transaction, whatever becomes of this file.
    let write = |path| {
        let file = Output::create(path, false)?;
        if let (Output::Staged(draft, _), Some(mode)) = (&file, mode) {
            draft.as_file().set_permissions(mode)?;
        }
        file.fill(&format!("{report}\n"))
    };
    if let Some(Err(error)) = place.as_deref().map(write) {
        output::warn(&format!("{error:#}"));
    }
    ran.map(|()| Exit::Command(code))
}
