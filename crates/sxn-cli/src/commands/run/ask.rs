//! `--ask`: puts a question on the user's terminal, and keeps the answer `always`.

use std::fs::File;
use std::io::{IsTerminal, Read, Write};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use rustix::termios::{QueueSelector, tcflush};
use sxn_api::text::printable;
use sxn_sandbox::consent::Ask;
use sxn_sandbox::journal::Need;
use sxn_sandbox::plan::names;
use toml_edit::{Array, DocumentMut, value};

use super::judge::Judge;
use super::project::{Project, make_private};
use crate::files::Output;

#[derive(Clone, Copy, PartialEq)]
enum Answer {
    Once,
    Always,
    No,
}

/// What an answer allows: a directory with all in it.
fn entry(need: &Need) -> String {
    match need {
        Need::Path(name, _) => sxn_policy::sandbox::Pattern::tree(name.clone()).to_string(),
        _ => need.entry(),
    }
}

fn question(need: &Need, program: &str) -> String {
    let verb = match need.key() {
        "write" => "change",
        "connect" => "connect to",
        _ => "read",
    };
    let is_directory = matches!(need, Need::Path(name, _) if names::is_directory(name));
    let all = if is_directory { " and all in it" } else { "" };
    format!("sxn: let {program} {verb} {}{all}? [o]nce, [a]lways, [n]o: ", printable(need.object()))
}

/// `None` if a signal has come first.
fn put(mut terminal: &File, question: &str) -> Option<Answer> {
    // What was typed for the command is no answer, and its colours must not hide the question.
    _ = tcflush(terminal, QueueSelector::IFlush);
    _ = write!(terminal, "\x1b[0m\r\n");
    loop {
        _ = write!(terminal, "{question}");
        let mut line = [0; 256];
        let length = match terminal.read(&mut line) {
            Err(error) if error.kind() == std::io::ErrorKind::Interrupted => return None,
            length => length.unwrap_or(0),
        };
        match &line[..length].trim_ascii().to_ascii_lowercase()[..] {
            b"o" | b"once" | b"y" | b"yes" => return Some(Answer::Once),
            b"a" | b"always" => return Some(Answer::Always),
            b"" | b"n" | b"no" => return Some(Answer::No),
            _ => {}
        }
    }
}

/// Adds an entry to the project's policy of answers.
fn remember(file: &Path, heading: &str, need: &Need) -> Result<()> {
    let directory = file.parent().context("it has no directory")?;
    make_private(directory)?;
    let lock = File::open(directory)?;
    lock.lock()?;
    let text = match std::fs::read_to_string(file) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => heading.to_owned(),
        text => text?,
    };
    let mut policy: DocumentMut = text.parse()?;
    let list = policy["sandbox"][need.key()].or_insert(value(Array::new()));
    list.as_array_mut()
        .with_context(|| format!("`{}` is not a list", need.key()))?
        .push(entry(need));
    Output::create(file, true)?.fill(&policy.to_string())
}

/// `None` if there is no terminal to ask on.
pub fn on_terminal(project: &Project, judge: Arc<Judge>) -> Option<Ask> {
    if !std::io::stdin().is_terminal() && !std::io::stderr().is_terminal() {
        return None;
    }
    let terminal = File::options().read(true).write(true).open("/dev/tty").ok()?;
    let file = project.answers();
    let root = sxn_api::text::shown(&project.root);
    let heading =
        format!("# What `sxnctl run` always allows in {root}\nversion = 1\n\n[sandbox]\n");
    Some(Box::new(move |need, program| {
        if !judge.may_offer(need) {
            return Some(false);
        }
        let answer = put(&terminal, &question(need, program))?;
        if answer == Answer::Always
            && let Err(error) = remember(&file, &heading, need)
        {
            let cause = printable(format!("{error:#}"));
            _ = writeln!(&terminal, "sxn: that holds only for this run: {cause}");
        }
        Some(answer != Answer::No)
    }))
}
