use std::ffi::OsString;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde_json::json;
use sxn_api::varlink::ErrorKind;
use sxn_profile::recording::Line;
use sxn_profile::recording::print::{Printer, Summary};

use crate::child;
use crate::context::{Context, Exit};
use crate::files::Output;
use crate::output::{self, FAINT, counted};
use crate::recorder::{self, Request};
use crate::time;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("whom").required(true))]
pub struct Arguments {
    /// Write a recording for `profile learn`, and print no calls
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Print each call's count and time at the end, and no calls
    #[arg(long)]
    summary: bool,
    /// Stop after this long
    #[arg(long = "for", value_name = "DURATION", value_parser = time::seconds)]
    seconds: Option<u64>,
    #[command(flatten)]
    buffer: Buffer,
    /// A running process, with its threads and the children that it goes on to start
    #[arg(long, group = "whom")]
    pid: Option<u32>,
    /// All processes of a systemd unit, also across its restarts
    #[arg(long, group = "whom")]
    unit: Option<String>,
    /// A command to run, with its children
    #[arg(group = "whom", trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

#[derive(clap::Args)]
pub struct Buffer {
    /// How many calls can wait to be read: about 9,000 for each MiB
    #[arg(long = "buffer", value_name = "MIB", default_value_t = 32, value_parser = clap::value_parser!(u32).range(1..=1024))]
    pub mib: u32,
}

/// As `systemctl` takes it.
fn unit_name(typed: &str) -> Result<String> {
    let is_typed = sxn_api::event::UNIT_TYPES.iter().any(|end| typed.ends_with(end));
    let is_plain = typed.chars().all(|c| c.is_ascii_alphanumeric() || ":-_.@\\".contains(c));
    ensure!(
        is_plain && !typed.is_empty() && !typed.ends_with(".slice"),
        ErrorKind::InvalidParameter.because("--unit takes the name of one service or scope")
    );
    Ok(if is_typed { typed.to_owned() } else { format!("{typed}.service") })
}

pub fn run(arguments: Arguments, context: &Context) -> Result<Exit> {
    let has_command = !arguments.command.is_empty();
    record(arguments, context).map_err(|error| {
        if has_command && !output::is_closed_pipe(&error) {
            child::own_failure(error)
        } else {
            error
        }
    })
}

fn record(arguments: Arguments, context: &Context) -> Result<Exit> {
    let Arguments { output, summary: summarises, seconds, buffer, pid, unit, command } = arguments;
    let pid = pid.map(sxn_proc::process_of).transpose()?;
    let unit = unit.as_deref().map(unit_name).transpose()?;
    let whom = pid.map(|pid| format!("process {pid}")).or(unit.clone());
    let mut file =
        output.as_deref().map(|path| Output::create(path, true).map(BufWriter::new)).transpose()?;
    let needs_stdout = context.json || output.as_deref() == Some(Path::new("-"));
    let request = Request {
        command,
        pid,
        unit,
        seconds,
        buffer_mib: buffer.mib,
        objects: file.is_some(),
        needs_stdout,
    };
    // As with strace, a command keeps its standard output to itself.
    let to_errors = whom.is_none() && !context.json || output.as_deref() == Some(Path::new("-"));
    let screen: Box<dyn Write> =
        if to_errors { Box::new(io::stderr()) } else { Box::new(io::stdout()) };
    let mut screen = BufWriter::new(screen);
    let mut printer = Printer::default();
    let mut summary = Summary::default();
    let started = || {
        _ = whom.inspect(|whom| {
            output::complain(FAINT, "recording", &format!("{whom}; Ctrl-C ends it"))
        })
    };

    let outcome = recorder::run(&request, context, started, |line| {
        let Some(line) = line else { return Ok(screen.flush()?) };
        match (&mut file, &line) {
            (Some(file), _) => writeln!(file, "{}", serde_json::to_string(&line)?)?,
            (None, _) if summarises => {}
            (None, Line::Call(_) | Line::Signal { .. }) if context.json => {
                writeln!(screen, "{}", serde_json::to_string(&line)?)?
            }
            (None, _) if context.json => {}
            (None, _) => printer.line(&line).map_or(Ok(()), |text| writeln!(screen, "{text}"))?,
        }
        if let (true, Line::Call(call)) = (summarises, &line) {
            summary.add(call);
        }
        Ok(())
    })?;
    if let Some(file) = file {
        file.into_inner().map_err(io::IntoInnerError::into_error)?.finish()?;
    }
    match (summarises, context.json) {
        (true, false) => writeln!(screen, "{}", summary.table())?,
        (true, true) => writeln!(
            screen,
            "{}",
            json!({ "calls": summary.totals(), "total": outcome.calls, "lost": outcome.lost })
        )?,
        _ => {}
    }
    screen.flush()?;
    if outcome.lost != 0 {
        let lost = outcome.lost;
        let kept = counted(outcome.calls, "call");
        output::warn(&format!(
            "{kept} recorded and {lost} lost, which came faster than they were read or which the kernel skipped; try a larger --buffer"
        ));
    } else if outcome.calls == 0 {
        output::warn("no calls were made");
    }
    ensure!(outcome.complete, "sxnd stopped, and the recording with it");
    Ok(Exit::Command(outcome.code))
}
