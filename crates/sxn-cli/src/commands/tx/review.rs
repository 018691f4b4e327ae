//! Shows a run's changes, and asks whether to commit them.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal, Write};

use anyhow::Result;
use sxn_api::tx::Change;

use super::changes;
use crate::context::Context;

/// Details of more lines than this would push the summary off the screen, and are shown on request.
const LINES: usize = 100;

/// Asks on the terminal if there is one, since standard input may be the command's.
fn ask(question: &str) -> Result<Vec<u8>> {
    write!(io::stderr(), "{question} ")?;
    let mut answer = Vec::new();
    match File::open("/dev/tty") {
        Ok(terminal) => BufReader::new(terminal).read_until(b'\n', &mut answer)?,
        Err(_) => io::stdin().lock().read_until(b'\n', &mut answer)?,
    };
    // No terminal has shown the end of the answer there.
    if !io::stderr().is_terminal() {
        writeln!(io::stderr())?;
    }
    Ok(answer.trim_ascii().to_ascii_lowercase())
}

pub fn is_approved(all: &[Change], context: &Context) -> Result<bool> {
    let diffs = all.iter().filter_map(|change| change.diff.as_ref());
    let is_long = all.len() + diffs.map(|diff| diff.lines().count()).sum::<usize>() > LINES;
    if !context.json {
        changes::show_summary(all)?;
    }
    if all.is_empty() {
        return Ok(true);
    }
    let mut question = "Commit these changes? [y/N, l to list them, d for their diff]";
    if context.json || !is_long {
        changes::show(all, false, context)?;
        question = "Commit these changes? [y/N]";
    }
    loop {
        match &*ask(question)? {
            b"l" => changes::show_stat(all, context)?,
            b"d" => changes::show(all, false, context)?,
            answer => return Ok(matches!(answer, b"y" | b"yes")),
        }
    }
}
