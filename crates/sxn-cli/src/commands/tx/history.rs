//! `tx log`, `tx show` and `tx undo`.

use anyhow::Result;
use serde_json::json;
use sxn_api::client::Client;
use sxn_api::keeper::Request;
use sxn_api::methods::{GetCommit, ListCommits};
use sxn_api::tx::Commit;

use super::inside::Shield;
use super::session::{End, Session};
use super::{Options, changes, require_outside};
use crate::context::Context;
use crate::output::{self, FAINT};
use crate::time;

fn title(commit: &Commit) -> String {
    let title = match (&commit.undoes, &commit.name, &commit.program) {
        (Some(undone), ..) => format!("undo of {undone}"),
        (_, Some(name), _) => name.clone(),
        (.., program) => format!("({})", program.as_deref().unwrap_or_default()),
    };
    if commit.uid == 0 { title } else { format!("{title}, of uid {}", commit.uid) }
}

fn say_saved(commit: &Commit) -> Result<()> {
    for directory in &commit.saved {
        say!("  files that others had changed in its way were saved in {directory}");
    }
    Ok(())
}

pub fn log(context: &Context) -> Result<()> {
    let mut all = context.call(&ListCommits {})?.commits;
    all.reverse();
    if context.json {
        return output::json(&json!({ "commits": all }));
    }
    if all.is_empty() {
        say!("no commit is known");
        return Ok(());
    }
    say!("ID            COMMITTED            UNDO    WHAT");
    for commit in all {
        let undo = match (&commit.undone_by, &commit.no_undo) {
            (Some(_), _) => "undone",
            (None, Some(_)) => "no",
            (None, None) => "yes",
        };
        let time = time::local(commit.time);
        say!("{}  {time}  {undo:6}  {}: {}", commit.id, title(&commit), commit.changes);
        say_saved(&commit)?;
    }
    Ok(())
}

pub fn show(id: String, context: &Context) -> Result<()> {
    let mut page = context.call(&GetCommit { id: id.clone(), from: None })?;
    let mut all = std::mem::take(&mut page.changes);
    while page.next.is_some() {
        page = context.call(&GetCommit { id: id.clone(), from: page.next })?;
        all.append(&mut page.changes);
    }
    all.sort_by(|one, other| (&one.path, one.change).cmp(&(&other.path, other.change)));
    let commit = page.commit;
    if context.json {
        return output::json(&json!({ "commit": commit, "changes": all }));
    }
    say!("commit {}, {}: {}", commit.id, time::local(commit.time), title(&commit));
    match &commit.no_undo {
        Some(cause) => say!("{FAINT}it cannot be undone: {cause}{FAINT:#}"),
        None => {
            say!("{FAINT}{} KiB are kept for its undo{FAINT:#}", commit.kept_bytes.div_ceil(1024))
        }
    }
    say_saved(&commit)?;
    if all.is_empty() {
        say!("{}", commit.changes);
        return Ok(());
    }
    changes::show(&all, true, context)
}

/// Without an id, takes back the caller's latest commit.
pub fn undo(id: Option<String>, except: Vec<String>, context: &Context) -> Result<End> {
    require_outside(context)?;
    let request = Options::default().request(None, Some("undo".into()), None)?;
    let begun = Client::connect(&context.run_dir, None)?.call(&request)?.transaction;
    let mut session = Session::open(&begun.id, context)?;
    let _shield = Shield::raise()?;
    Ok(End { is_undo: true, ..session.end(Request::Undo { id, except }, context)? })
}
