//! `sxnctl sandbox`.

pub mod refusals;
pub mod rules;

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use sxn_api::varlink::ErrorKind;
use sxn_policy::sandbox::{Sandbox, variable};
use sxn_sandbox::launch::{self, Extras, Outcome, Request};
use sxn_sandbox::{Engine, Unenforceable, explain, learn};

use self::refusals::{Reporter, When};
use self::rules::Rules;
use crate::child::{self, NotRun};
use crate::context::{Context, Exit};
use crate::files::Output;
use crate::output::{self, FAINT, NOTABLE};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run a command in a sandbox
    Run {
        #[command(flatten)]
        rules: Box<Rules>,
        /// When to list what was refused, on standard error
        #[arg(long, value_name = "WHEN", default_value = "failure")]
        refusals: When,
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Show how each rule is enforced on this machine, and what is not hidden
    Explain(Box<Rules>),
    /// Run a command that you trust without confining it, and write a policy for what it used
    Learn {
        /// Where to write the policy; - is standard output
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
        /// Pass on a variable, as the policy will
        #[arg(long, value_name = "NAME", value_parser = variable)]
        env: Vec<String>,
        #[arg(required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
}

/// A rule that cannot be enforced makes its policy invalid.
fn classify(error: anyhow::Error) -> anyhow::Error {
    error.downcast().map_or_else(
        |other| other,
        |Unenforceable(why)| ErrorKind::InvalidPolicy.because(why).into(),
    )
}

pub fn launch(request: Request) -> Result<Outcome> {
    launch::run(request).map_err(classify).map_err(child::own_failure)
}

pub fn exit(outcome: &Outcome, command: &[OsString]) -> Result<Exit> {
    let status = outcome.status.as_ref().map_err(|error| NotRun::new(&command[0], error))?;
    Ok(Exit::Command(child::code(*status)))
}

fn run(rules: &Rules, when: When, command: &[OsString], context: &Context) -> Result<Exit> {
    let sandbox = rules.sandbox()?;
    let reporter = Reporter::new(context, rules.name());
    let outcome = launch(Request {
        sandbox,
        extras: Extras { lists_refusals: when == When::Always, ..Extras::default() },
        engine: rules.engine,
        command,
        is_learning: false,
        witness: reporter.witness(),
    })?;
    reporter.finish();
    refusals::list(&outcome, when, context);
    exit(&outcome, command)
}

fn learn(file: Output, env: Vec<String>, command: &[OsString]) -> Result<Exit> {
    output::warn("this run is not confined: the command can reach all that you can");
    let sandbox = Sandbox { env: env.clone(), ..learn::everything() };
    let outcome = launch(Request {
        sandbox,
        extras: Extras::default(),
        engine: Some(Engine::Delegate),
        command,
        is_learning: true,
        witness: Box::new(|_| ()),
    })?;
    let exit = exit(&outcome, command)?;
    let text = learn::policy(&outcome.notes.uses, &learn::Setting::new(outcome.tmpdir), &env);
    if exit.code() != 0 {
        output::warn("the command failed, so the policy may lack what a whole run needs");
    }
    if outcome.notes.lost != 0 {
        output::warn("the command used more paths than can be kept, so the policy lacks some");
    }
    if let Err(error) = Sandbox::parse(&text) {
        output::warn(&format!("the policy needs editing: {}", error.message));
    }
    file.fill(&text).map(|()| exit)
}

fn explain(rules: &Rules, context: &Context) -> Result<Exit> {
    let explanation = explain::explain(&rules.sandbox()?, rules.engine).map_err(classify)?;
    if context.json {
        return output::json(&explanation).map(|()| Exit::Success);
    }
    let reason = explanation.reason.map(|reason| format!(" (no view: {reason})"));
    say!(
        "Engine: {NOTABLE}{}{NOTABLE:#}{}\n",
        explanation.engine,
        output::lines(&reason.unwrap_or_default())
    );
    let width =
        explanation.rules.iter().map(|rule| rule.value.chars().count()).max().unwrap_or(0).min(40);
    for rule in &explanation.rules {
        say!(
            "  {:8} {:width$}  {FAINT}{}{FAINT:#}",
            rule.key,
            sxn_api::text::printable(&rule.value),
            rule.mechanism
        );
    }
    for (title, lines) in [("Always", explanation.always), ("Not hidden", explanation.not_hidden)] {
        say!("\n{title}:\n  {}", lines.join("\n  "));
    }
    Ok(Exit::Success)
}

impl Command {
    pub fn run(self, context: &Context) -> Result<Exit> {
        match self {
            Self::Run { rules, refusals, command } => run(&rules, refusals, &command, context),
            Self::Explain(rules) => explain(&rules, context),
            Self::Learn { output, env, command } => {
                learn(Output::create(&output, false)?, env, &command)
            }
        }
    }
}
