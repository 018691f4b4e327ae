mod changes;
mod inside;
mod run;
mod session;

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context as _, Result, ensure};
use serde_json::json;
use sxn_api::client::Client;
use sxn_api::keeper::{Request, surrounding};
use sxn_api::methods::{BeginTransaction, ListTransactions};
use sxn_api::text::shown;
use sxn_api::tx::{State, Transaction, WAIT_SECONDS};

use self::session::Session;
use crate::child::{OWN_FAILURE, own_failure};
use crate::context::{Context, Exit};
use crate::output::{self, BAD};
use crate::time;

const CONFLICT: u8 = 75;
const AFTER_FAILED: u8 = 76;
const TIMED_OUT: u8 = 124;

#[derive(clap::Subcommand)]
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
    },
    /// Make sure that a transaction can be committed, and hold off conflicts until it is
    Prepare {
        name: String,
        /// For how long outside writers wait for the commit
        #[arg(long = "for", value_name = "DURATION", value_parser = time::seconds, default_value = "1m")]
        seconds: u64,
    },
    /// Make a transaction's changes real
    Commit { name: String },
    /// Drop a transaction's changes, and stop its processes
    Abort { name: String },
    /// List the open transactions
    List,
}

#[derive(clap::Args)]
pub struct Options {
    /// Let changes at or beneath this path happen at once, and for good
    #[arg(long, value_name = "PATH")]
    passthrough: Vec<PathBuf>,
    /// Do not wait for the disk: the commit then survives a kill, but not a power cut
    #[arg(long)]
    no_sync: bool,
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
    fn begin(
        &self,
        name: Option<String>,
        program: Option<String>,
        again: Option<String>,
        context: &Context,
    ) -> Result<Transaction> {
        let whole = |path: &PathBuf| {
            path.canonicalize()
                .map(shown)
                .with_context(|| format!("cannot pass {} through", shown(path)))
        };
        let passthrough = self.passthrough.iter().map(whole).collect::<Result<_>>()?;
        let Self { no_sync, strict, priority, .. } = *self;
        let wait_seconds = self.wait_for.or(self.wait.then_some(WAIT_SECONDS));
        let request = BeginTransaction {
            name,
            program,
            passthrough,
            no_sync,
            strict,
            priority,
            wait_seconds,
            again,
            library: false,
            thread: None,
        };
        // It waits for any commit that is under way.
        Ok(Client::connect(&context.run_dir, None)?.call(&request)?.transaction)
    }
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

fn from_outside(name: &str, context: &Context) -> Result<Session> {
    ensure!(
        surrounding(&context.run_dir)?.is_none(),
        "this cannot be done from inside a transaction"
    );
    Session::find(name, context)
}

fn warn_of_effects(transaction: &Transaction) {
    transaction
        .irreversible
        .iter()
        .for_each(|effect| output::warn(&format!("this cannot be undone: {effect}")));
}

/// Asks for what is to leave the transaction in the state `wanted`.
fn end(name: &str, request: Request, wanted: State, context: &Context) -> Result<Exit> {
    let (transaction, after) = from_outside(name, context)?.end(request, context)?;
    let commits = wanted == State::Applied;
    let is_as_asked = transaction.state == wanted;
    warn_of_effects(&transaction);
    // The rest must happen even if nobody reads this.
    match (context.json, is_as_asked) {
        (true, _) => _ = output::json(&transaction),
        (false, true) => _ = writeln!(anstream::stdout(), "{}", transaction.sentence()),
        (false, false) => output::complain(BAD, "error", &transaction.sentence()),
    }
    Ok(match is_as_asked {
        false if transaction.conflict => Exit::Command(CONFLICT),
        false => Exit::Failure,
        true if commits && run_after(&after).iter().any(|code| *code != 0) => {
            Exit::Command(AFTER_FAILED)
        }
        true => Exit::Success,
    })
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
            Self::Begin { name, options } => {
                match options.begin(Some(name), None, None, context)? {
                    begun if context.json => output::json(&begun)?,
                    begun => say!("transaction {} begun", begun.label()),
                }
            }
            Self::Exec { name, command } => {
                let exec = || {
                    let mut session = from_outside(&name, context)?;
                    let ending = inside::run(&command, Some(&mut session), None)?;
                    Ok(Exit::Command(ending.own_code))
                };
                return exec().map_err(own_failure);
            }
            Self::Diff { name, brief } => {
                changes::show(&Session::find(&name, context)?.diff()?, brief, context)?
            }
            Self::Prepare { name, seconds } => {
                return end(&name, Request::Prepare { seconds }, State::Prepared, context);
            }
            Self::Commit { name } => return end(&name, Request::Commit, State::Applied, context),
            Self::Abort { name } => {
                return end(
                    &name,
                    Request::Abort { cause: "on request".into() },
                    State::Aborted,
                    context,
                );
            }
            Self::List => list(context)?,
        }
        Ok(Exit::Success)
    }
}
