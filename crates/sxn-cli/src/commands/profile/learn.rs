use std::ffi::OsString;
use std::fs::File;
use std::io::BufReader;
use std::path::PathBuf;

use anyhow::{Context as _, Result};
use sxn_api::text::shown;
use sxn_profile::elf::root::bytes;
use sxn_profile::learn::{Learner, Options};
use sxn_profile::recording;

use crate::commands::record::Buffer;
use crate::context::Context;
use crate::files::Output;
use crate::output;
use crate::recorder::{self, Request};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("runs").required(true).multiple(true))]
pub struct Arguments {
    /// Where to write the profile, or - for standard output
    #[arg(short, long, value_name = "POLICY")]
    output: PathBuf,
    /// A program to make the profile for [default: each run's first; for a unit, all]
    #[arg(long = "program", value_name = "PATH")]
    programs: Vec<PathBuf>,
    /// A meta-policy: which sites and arguments must be constrained
    #[arg(long, conflicts_with = "template")]
    meta: Option<PathBuf>,
    /// Only fill the holes of this profile
    #[arg(long, value_name = "POLICY")]
    template: Option<PathBuf>,
    /// Leave the order of calls free
    #[arg(long, conflicts_with = "template")]
    no_order: bool,
    /// Allow only the calls that were made, and none that the code can make on other paths
    #[arg(long, conflicts_with = "template")]
    exact: bool,
    #[command(flatten)]
    buffer: Buffer,
    /// Files of `sxnctl record -o`, which are merged
    #[arg(group = "runs", value_name = "RECORDING")]
    recordings: Vec<PathBuf>,
    /// A command to run and record
    #[arg(group = "runs", last = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub fn feed(learner: &mut Learner, recordings: &[PathBuf]) -> Result<()> {
    recordings.iter().try_for_each(|path| {
        let mut read =
            || recording::read(BufReader::new(File::open(path)?), |line| learner.take(line));
        read().with_context(|| format!("cannot learn from {}", shown(path)))
    })
}

pub fn run(arguments: Arguments, context: &Context) -> Result<()> {
    let meta = super::read_meta(arguments.meta.as_deref())?;
    let template = arguments.template.as_deref().map(super::read_calls).transpose()?;
    let mut programs: Vec<_> = arguments
        .programs
        .iter()
        .map(|path| bytes(&path.canonicalize().unwrap_or(path.clone())))
        .collect();
    if let (true, Some((_, calls))) = (programs.is_empty(), &template) {
        programs.extend(calls.objects.first().map(|program| program.path.clone()));
    }
    let file = Output::create(&arguments.output, false)?;
    let mut learner = Learner::new(programs);
    feed(&mut learner, &arguments.recordings)?;
    if !arguments.command.is_empty() {
        let request = Request {
            command: arguments.command,
            buffer_mib: arguments.buffer.mib,
            objects: true,
            needs_stdout: context.json || arguments.output.as_os_str() == "-",
            ..Request::default()
        };
        let outcome = recorder::run(
            &request,
            context,
            || {},
            |line| line.map_or(Ok(()), |line| learner.take(line)),
        )?;
        if outcome.code != 0 {
            output::warn(&format!(
                "the command exited with {}, so the profile is of a run that failed",
                outcome.code
            ));
        }
    }
    let (text, notes) = match template {
        Some((text, calls)) => (learner.fill(&text, &calls)?, Vec::new()),
        None => {
            let options = Options { has_order: !arguments.no_order, is_exact: arguments.exact };
            learner.finish(&meta, options).map(|draft| (draft.text(), draft.notes))?
        }
    };
    super::deliver(&text, &notes, (file, &arguments.output), context)
}
