use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use serde_json::json;
use sxn_api::client::Client;
use sxn_api::keeper::{Request, Wishes, surrounding};
use sxn_api::text::{printable, shown};
use sxn_api::tx::{State, Transaction};
use sxn_api::varlink::ErrorKind;

use super::inside::{self, Ending, Shield};
use super::session::{End, Session, Silence};
use super::{
    AFTER_FAILED, CHECK_FAILED, CONFLICT, OWN_FAILURE, Options, TIMED_OUT, UNDO_FAILED, changes,
    commit_request, history, review, run_after,
};
use crate::child::NotRun;
use crate::context::{Context, Exit};
use crate::files::Output;
use crate::output::{self, BAD, FAINT};
use crate::time;

/// With `--timeout`, the keeper gets at least this long between two signs of progress.
const LEAST_SILENCE: Duration = Duration::from_secs(12);
/// And the begin this much more than the command, since it may have to attach the programs.
const BEGIN_ALLOWANCE: Duration = Duration::from_secs(60);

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
    /// A shell command to run after those; if it fails, the commit is undone
    #[arg(long, value_name = "CMD", conflicts_with = "no_undo")]
    check: Option<String>,
    /// Write the outcome to this file, as JSON
    #[arg(long, value_name = "FILE")]
    result: Option<PathBuf>,
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

/// What `--result` gets.
#[derive(Default)]
struct Outcome {
    /// `committed`, `undone`, `aborted`, `kept`, `unfinished`, `unknown`, or `joined` for a nested run.
    word: &'static str,
    transaction: Option<Transaction>,
    tries: u32,
    command_code: Option<u8>,
    after_codes: Vec<u8>,
    check_code: Option<u8>,
    code: u8,
}

impl Arguments {
    /// A command that cannot be started has failed like any other.
    fn run_command(&self, session: Option<&mut Session>) -> Result<Ending> {
        inside::run(&self.command, session, self.timeout).or_else(|error| {
            let not_run: NotRun = error.downcast()?;
            Ok(Ending {
                own_code: Some(not_run.code),
                was_stopped: false,
                failure: Some((not_run.to_string(), not_run.code)),
            })
        })
    }

    fn nested(&self, id: &str, outcome: &mut Outcome, context: &Context) -> Result<()> {
        if self.dry_run
            || self.review
            || self.check.is_some()
            || self.options.no_undo
            || self.options.strict
            || !self.options.passthrough.is_empty()
        {
            let cause = "inside a transaction a run is part of it, so it takes no --dry-run, \
                         --review, --check, --no-undo, --strict or --passthrough";
            bail!(ErrorKind::InvalidParameter.because(cause));
        }
        let mut session = Session::open(id, context)?;
        session.ask(&Request::Join)?;
        let ending = self.run_command(None)?;
        outcome.command_code = ending.own_code;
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

    fn begin(&self, again: Option<String>, context: &Context) -> Result<Transaction> {
        let program = Path::new(&self.command[0]).file_name().map(shown);
        let request = self.options.request(None, program, again)?;
        // It waits for any commit that is under way.
        let limit = self
            .timeout
            .map(|seconds| BEGIN_ALLOWANCE.saturating_add(Duration::from_secs(seconds)));
        let start = Instant::now();
        match Client::connect(&context.run_dir, limit)?.call(&request) {
            Err(_) if limit.is_some_and(|limit| start.elapsed() >= limit) => {
                bail!(Silence { may_commit: false })
            }
            begun => Ok(begun?.transaction),
        }
    }

    /// One try. Gives its end, and whether its command has failed.
    fn attempt(&self, outcome: &mut Outcome, context: &Context) -> Result<(End, bool)> {
        let again = outcome.transaction.take().map(|lost| lost.id);
        let begun = self.begin(again, context)?;
        let mut session = Session::open(&outcome.transaction.insert(begun).id, context)?;
        outcome.tries += 1;
        let Ending { own_code, mut failure, was_stopped } = self.run_command(Some(&mut session))?;
        outcome.command_code = own_code;
        let has_failed = failure.is_some();
        let silence = self.timeout.map(|seconds| Duration::from_secs(seconds).max(LEAST_SILENCE));
        // A command that could not be killed has used up the time already.
        session.limit_silence(if own_code.is_none() {
            Some(Duration::from_secs(1))
        } else {
            silence
        })?;
        if self.dry_run && own_code.is_some() {
            session.ask(&Request::Seal)?;
            changes::show(&session.diff()?, false, context)?;
            failure.get_or_insert(("it was a dry run".into(), 0));
        } else if self.review && !has_failed {
            session.ask(&Request::Seal)?;
            if !review::is_approved(&session.diff()?, context)? {
                failure = Some(("its changes were not approved".into(), 1));
            }
        }
        let has_tries = outcome.tries <= self.retry;
        let request = match failure.clone() {
            None => commit_request(Wishes {
                is_patient: has_tries,
                keeps: self.review && !has_tries,
                needs_undo: self.check.is_some(),
                is_attended: self.timeout.is_some(),
                ..Wishes::default()
            }),
            Some((cause, _)) if has_failed && !was_stopped && !self.dry_run => {
                Request::Fail { cause }
            }
            Some((cause, _)) => Request::Abort { cause },
        };
        outcome.word = if failure.is_some() { "aborted" } else { "unknown" };
        let end = Shield::raise().and_then(|_shield| session.end(request, context))?;
        let ended = &end.transaction;
        // Where the keeper gives another cause than the command's failure, that explains the
        // failure.
        let failure = failure.filter(|(cause, _)| {
            ended.recovered || ended.cause.as_ref() == Some(&printable(cause))
        });
        (outcome.word, outcome.code) = match (ended.state, failure) {
            _ if end.is_kept => ("kept", CONFLICT),
            (State::Applied, _) => ("committed", 0),
            (State::Aborted, Some((_, code))) => ("aborted", code),
            (State::Aborted, None) => {
                ("aborted", if ended.conflict { CONFLICT } else { OWN_FAILURE })
            }
            _ => ("unfinished", OWN_FAILURE),
        };
        if end.is_kept {
            session.ask(&Request::Leave { after: self.after.clone() })?;
        }
        Ok((end, has_failed))
    }

    /// Runs the check, and undoes the commit if that fails.
    fn check(
        &self,
        id: &str,
        after: &[String],
        outcome: &mut Outcome,
        context: &Context,
    ) -> Result<()> {
        let Some(check) = &self.check else { return Ok(()) };
        let ending =
            inside::run(&["/bin/sh", "-c", check].map(OsString::from), None, self.timeout)?;
        outcome.check_code = ending.own_code;
        let Some((cause, _)) = ending.failure else { return Ok(()) };
        output::complain(BAD, "error", &format!("the check `{check}` has failed: {cause}"));
        outcome.code = UNDO_FAILED;
        let end = match history::undo(Some(id.to_owned()), Vec::new(), context) {
            Ok(end) => end,
            Err(error) => {
                output::complain(BAD, "error", &format!("commit {id} is not undone: {error:#}"));
                return Ok(());
            }
        };
        end.warn();
        if end.transaction.state != State::Applied {
            output::complain(BAD, "error", &end.sentence());
            return Ok(());
        }
        output::complain(FAINT, "note", &end.sentence());
        outcome.word = "undone";
        outcome.code = CHECK_FAILED;
        // What has taken up the new files has to take up the old ones.
        outcome.after_codes.extend(run_after(after));
        Ok(())
    }

    fn whole(&self, outcome: &mut Outcome, context: &Context) -> Result<()> {
        let input = io::stdin().as_fd().try_clone_to_owned().map(File::from).ok();
        let input = input.and_then(|mut input| Some((input.stream_position().ok()?, input)));
        let (end, has_failed) = loop {
            let (end, has_failed) = self.attempt(outcome, context)?;
            if !end.transaction.can_be_retried() || outcome.tries > self.retry {
                break (end, has_failed);
            }
            output::complain(FAINT, "note", &format!("{}; trying again", end.sentence()));
            if let Some((start, input)) = &input {
                (&*input).seek(SeekFrom::Start(*start))?;
            }
            outcome.transaction = Some(end.transaction);
        };
        let ended = &end.transaction;
        outcome.transaction = Some(ended.clone());
        end.warn();
        if outcome.code != 0 {
            output::complain(BAD, "error", &end.sentence());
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
            let mounts = ended.read_only.join(", ");
            output::complain(
                FAINT,
                "note",
                &format!("these were read-only in the transaction: {mounts}"),
            );
        }
        if ended.state != State::Applied {
            return Ok(());
        }
        let after = [&*end.after, &*self.after].concat();
        outcome.after_codes = run_after(&after);
        if !end.failures.is_empty() || outcome.after_codes.iter().any(|code| *code != 0) {
            outcome.code = AFTER_FAILED;
        }
        self.check(&ended.id, &after, outcome, context)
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
    let mut ran = match surrounding(&context.run_dir)? {
        Some(id) => arguments.nested(&id, &mut outcome, context),
        None => arguments.whole(&mut outcome, context),
    };
    let cause = ran
        .as_ref()
        .err()
        .map(|error| format!("{error:#}"))
        .or(outcome.transaction.as_ref().and_then(|one| one.cause.clone()));
    if let Some(silence) = ran.as_ref().err().and_then(anyhow::Error::downcast_ref::<Silence>) {
        output::complain(BAD, "error", &silence.to_string());
        (outcome.word, outcome.code) =
            if silence.may_commit { ("unfinished", OWN_FAILURE) } else { ("aborted", TIMED_OUT) };
        ran = Ok(());
    }
    let Outcome { word, transaction, tries, command_code, after_codes, check_code, code } = outcome;
    let report = json!({
        "version": 1, "outcome": word, "cause": cause, "command_exit": command_code,
        "after_exits": after_codes, "check_exit": check_code, "tries": tries,
        "transaction": transaction,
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
