mod changes;
mod history;
mod inside;
mod review;
mod run;
mod session;

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use serde_json::json;
use sxn_api::client::Client;
use sxn_api::keeper::{Request, Wishes, surrounding};
use sxn_api::methods::{BeginTransaction, ForgetCommit, ListTransactions};
use sxn_api::text::shown;
use sxn_api::tx::{State, Transaction, WAIT_SECONDS};

use self::session::{End, Session};
use crate::child::{OWN_FAILURE, own_failure};
use crate::context::{Context, Exit};
use crate::output::{self, BAD, FAINT};
use crate::time;

const CONFLICT: u8 = 75;
const AFTER_FAILED: u8 = 76;
const CHECK_FAILED: u8 = 77;
const UNDO_FAILED: u8 = 78;
const TIMED_OUT: u8 = 124;
/// Of what cannot be undone, so much is named in a warning each.
const SHOWN_EFFECTS: usize = 3;

#[derive(clap::Subcommand)]
#[command(defer = true)]
pub enum Command {
    /// Run a command, and keep its changes only if it succeeds
    Run(Box<run::Arguments>),
    /// Begin a transaction that lasts until it is committed or aborted
    Begin {
        name: String,
        #[command(flatten)]
        options: Options,
    },
    /// Run a command in a transaction
    Exec {
        name: String,
        #[arg(
            required = true,
            trailing_var_arg = true,
            allow_hyphen_values = true,
            value_name = "CMD"
        )]
        command: Vec<OsString>,
    },
    /// Show what a transaction would change
    Diff {
        name: String,
        /// Only list the paths
        #[arg(long)]
        brief: bool,
        /// List them with the numbers of lines that are added and removed
        #[arg(long, conflicts_with = "brief")]
        stat: bool,
    },
    /// Make sure that a transaction can be committed, and hold off conflicts until it is
    Prepare {
        name: String,
        /// For how long outside writers wait for the commit
        #[arg(long = "for", value_name = "DURATION", value_parser = time::seconds, default_value = "1m")]
        seconds: u64,
    },
    /// Make a transaction's changes real
    Commit {
        name: String,
        /// Commit only the changes at or beneath this path, and drop the rest
        #[arg(long, value_name = "PATH")]
        only: Vec<PathBuf>,
        /// Drop the changes at or beneath this path, and ignore the conflicts there
        #[arg(long, value_name = "PATH")]
        except: Vec<PathBuf>,
    },
    /// Drop a transaction's changes, and stop its processes
    Abort { name: String },
    /// List the open transactions
    List,
    /// List past commits
    Log,
    /// List the paths that a past commit has changed
    Show { id: String },
    /// Take a commit back, unless something that this would restore has changed since
    Undo {
        /// [default: your latest commit]
        id: Option<String>,
        /// Leave what is at or beneath this path as it is
        #[arg(long, value_name = "PATH")]
        except: Vec<PathBuf>,
    },
    /// Remove all that is kept of a past commit
    Forget { id: String },
}

#[derive(clap::Args, Default)]
pub struct Options {
    /// Let changes at or beneath this path happen at once, and for good
    #[arg(long, value_name = "PATH")]
    passthrough: Vec<PathBuf>,
    /// Do not wait for the disk: the commit then survives a kill, but not a power cut
    #[arg(long)]
    no_sync: bool,
    /// Keep nothing for an undo
    #[arg(long)]
    no_undo: bool,
    /// In a conflict between transactions the higher wins, and then the older
    #[arg(long, value_name = "N", default_value_t = 0, allow_negative_numbers = true)]
    priority: i32,
    /// Have an outside writer wait for the transaction, in place of aborting that
    #[arg(long)]
    wait: bool,
    /// For how long it waits at most; implies --wait [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = time::seconds)]
    wait_for: Option<u64>,
    /// Refuse what cannot be undone, and abort
    #[arg(long)]
    strict: bool,
}

impl Options {
    fn request(
        &self,
        name: Option<String>,
        program: Option<String>,
        again: Option<String>,
    ) -> Result<BeginTransaction> {
        let whole = |path: &PathBuf| {
            path.canonicalize()
                .map(shown)
                .with_context(|| format!("cannot pass {} through", shown(path)))
        };
        let passthrough = self.passthrough.iter().map(whole).collect::<Result<_>>()?;
        let Self { no_sync, no_undo, strict, priority, .. } = *self;
        let wait_seconds = self.wait_for.or(self.wait.then_some(WAIT_SECONDS));
        Ok(BeginTransaction {
            name,
            program,
            passthrough,
            no_sync,
            no_undo,
            strict,
            priority,
            wait_seconds,
            again,
            library: false,
            thread: None,
        })
    }
}

/// As a transaction's changes name it: absolute, and with no link before its last part. It need not
/// exist.
fn real_path(path: &Path) -> Result<PathBuf> {
    let path = std::path::absolute(path)?;
    let Some((directory, name)) = path.parent().zip(path.file_name()) else {
        return path.canonicalize().with_context(|| format!("cannot find {}", shown(&path)));
    };
    Ok(directory.canonicalize().or_else(|_| real_path(directory))?.join(name))
}

fn real_paths(paths: &[PathBuf]) -> Result<Vec<String>> {
    paths.iter().map(|path| real_path(path).map(shown)).collect()
}

/// Runs each with the shell, outside the transaction, and gives their exit codes.
fn run_after(commands: &[String]) -> Vec<u8> {
    let run = |command: &String| {
        let status = std::process::Command::new("/bin/sh").args(["-c", command]).status();
        let code = status.map_or(127, crate::child::code);
        if code != 0 {
            output::complain(
                BAD,
                "error",
                &format!("the transaction is committed, but `{command}` exited with {code}"),
            );
        }
        code
    };
    commands.iter().map(run).collect()
}

/// A transaction can outlast an upgrade of sxn, and its keeper then knows only the plain request.
fn commit_request(wishes: Wishes) -> Request {
    if wishes == Wishes::default() { Request::Commit } else { Request::CommitWith(wishes) }
}

fn require_outside(context: &Context) -> Result<()> {
    let is_outside = surrounding(&context.run_dir)?.is_none();
    ensure!(is_outside, "this cannot be done from inside a transaction");
    Ok(())
}

fn from_outside(name: &str, context: &Context) -> Result<Session> {
    require_outside(context)?;
    Session::find(name, context)
}

impl End {
    /// Says what has happened besides the commit or the abort.
    fn warn(&self) {
        let Transaction { irreversible, state, deferred, .. } = &self.transaction;
        for effect in irreversible.iter().take(SHOWN_EFFECTS) {
            output::warn(&format!("this cannot be undone: {effect}"));
        }
        if let more @ 1.. = irreversible.len().saturating_sub(SHOWN_EFFECTS) {
            output::warn(&format!("nor can {more} more; see `sxnctl tail --kind tx --json`"));
        }
        if *state == State::Applied && !deferred.is_empty() {
            output::complain(
                FAINT,
                "note",
                &format!("ran after the commit: {}", deferred.join("; ")),
            );
        }
        for failure in &self.failures {
            output::complain(BAD, "error", &format!("the transaction is committed, but {failure}"));
        }
    }

    fn sentence(&self) -> String {
        let transaction = &self.transaction;
        let cause = transaction.cause.as_deref().unwrap_or_default();
        let name = transaction.label();
        match (&transaction.undoes, transaction.state) {
            _ if self.is_kept => format!(
                "transaction {name} is not committed: {cause}\nIts changes are kept. See them with \
                 `sxnctl tx diff {name}`, and then run `sxnctl tx commit {name} --except PATH` or \
                 `sxnctl tx abort {name}`."
            ),
            (Some(undone), State::Applied) => {
                format!("commit {undone} is undone, by {}: {}", transaction.id, transaction.changes)
            }
            (Some(undone), State::Aborted) => format!("commit {undone} is not undone: {cause}"),
            (None, State::Aborted) if self.is_undo => cause.to_owned(),
            _ => transaction.sentence(),
        }
    }

    /// For a request that was to leave the transaction in the state `wanted`.
    fn report(&self, wanted: State, context: &Context) -> Exit {
        let is_as_asked = self.transaction.state == wanted;
        self.warn();
        // The rest must happen even if nobody reads this.
        match (context.json, is_as_asked) {
            (true, _) => _ = output::json(&self.transaction),
            (false, true) => _ = writeln!(anstream::stdout(), "{}", self.sentence()),
            (false, false) => output::complain(BAD, "error", &self.sentence()),
        }
        if !is_as_asked {
            return if self.transaction.conflict { Exit::Command(CONFLICT) } else { Exit::Failure };
        }
        let codes = if wanted == State::Applied { run_after(&self.after) } else { Vec::new() };
        if self.failures.is_empty() && codes.iter().all(|code| *code == 0) {
            Exit::Success
        } else {
            Exit::Command(AFTER_FAILED)
        }
    }
}

fn end(name: &str, request: Request, wanted: State, context: &Context) -> Result<Exit> {
    Ok(from_outside(name, context)?.end(request, context)?.report(wanted, context))
}

fn begin(name: String, options: &Options, context: &Context) -> Result<()> {
    let request = options.request(Some(name.clone()), None, None)?;
    let uid = nix::unistd::geteuid().as_raw();
    let is_lost =
        |one: &Transaction| one.conflict && one.uid == uid && one.name.as_ref() == Some(&name);
    // A script that tries again after a conflict uses the same name.
    if context.call(&ListTransactions {})?.transactions.iter().any(is_lost) {
        let cause = "it has lost a conflict, and was begun anew".into();
        let ended = from_outside(&name, context)?.end(Request::Abort { cause }, context)?;
        output::complain(FAINT, "note", &ended.sentence());
    }
    // It waits for any commit that is under way.
    let begun = Client::connect(&context.run_dir, None)?.call(&request)?.transaction;
    if context.json {
        return output::json(&begun);
    }
    say!("transaction {} begun", begun.label());
    Ok(())
}

fn list(context: &Context) -> Result<()> {
    let mut all = context.call(&ListTransactions {})?.transactions;
    all.sort_by_key(|one| one.began);
    if context.json {
        return output::json(&json!({ "transactions": all }));
    }
    say!(
        "{}",
        if all.is_empty() {
            "no transaction is open"
        } else {
            "ID            STATE      BEGAN                NAME"
        }
    );
    for one in all {
        let name =
            one.name.or(one.program.map(|program| format!("({program})"))).unwrap_or_default();
        let name = if one.uid == 0 { name } else { format!("{name}, of uid {}", one.uid) };
        let cause = one.cause.map(|cause| format!(": {cause}")).unwrap_or_default();
        say!("{}  {:9}  {}  {name}{cause}", one.id, one.state.word(), time::local(one.began));
    }
    Ok(())
}

impl Command {
    pub fn run(self, context: &Context) -> Result<Exit> {
        match self {
            Self::Run(arguments) => return run::run(*arguments, context).map_err(own_failure),
            Self::Begin { name, options } => begin(name, &options, context)?,
            Self::Exec { name, command } => {
                let exec = || {
                    let mut session = from_outside(&name, context)?;
                    let ending = inside::run(&command, Some(&mut session), None)?;
                    let failure = ending.failure.map(|(_, code)| code);
                    Ok(Exit::Command(ending.own_code.or(failure).unwrap_or(OWN_FAILURE)))
                };
                return exec().map_err(own_failure);
            }
            Self::Diff { name, stat: true, .. } => {
                changes::show_stat(&Session::find(&name, context)?.diff()?, context)?
            }
            Self::Diff { name, brief, .. } => {
                changes::show(&Session::find(&name, context)?.diff()?, brief, context)?
            }
            Self::Prepare { name, seconds } => {
                return end(&name, Request::Prepare { seconds }, State::Prepared, context);
            }
            Self::Commit { name, only, except } => {
                let only = real_paths(&only)?;
                let wishes = Wishes { only, except: real_paths(&except)?, ..Wishes::default() };
                return end(&name, commit_request(wishes), State::Applied, context);
            }
            Self::Abort { name } => {
                return end(
                    &name,
                    Request::Abort { cause: "on request".into() },
                    State::Aborted,
                    context,
                );
            }
            Self::List => list(context)?,
            Self::Log => history::log(context)?,
            Self::Show { id } => history::show(id, context)?,
            Self::Undo { id, except } => {
                let ended = history::undo(id, real_paths(&except)?, context)?;
                return Ok(ended.report(State::Applied, context));
            }
            Self::Forget { id } => {
                let mut daemon = Client::connect(&context.run_dir, None)?;
                return context.show(&daemon.call(&ForgetCommit { id })?);
            }
        }
        Ok(Exit::Success)
    }
}
