//! Shows what a transaction changes.

use std::collections::BTreeMap;
use std::io::{BufWriter, Write};
use std::path::Path;

use anstyle::Style;
use anyhow::Result;
use sxn_api::tx::{Change, Counts, How};

use crate::context::Context;
use crate::output::{self, BAD, GOOD, NOTABLE};

/// A summary has at most so many lines of directories.
const DIRECTORIES: usize = 12;

fn line(change: &Change) -> String {
    let (word, style) = match change.change {
        How::Added => ("added  ", GOOD),
        How::Changed => ("changed", NOTABLE),
        How::Moved => ("moved  ", NOTABLE),
        How::Deleted => ("deleted", BAD),
    };
    let end = if change.r#type == "directory" && change.path != "/" { "/" } else { "" };
    let from = change.from.as_ref().map(|from| format!("{from}{end} -> ")).unwrap_or_default();
    let pairs = [("owner", &change.owner), ("mode", &change.mode)].into_iter();
    let pairs =
        pairs.filter_map(|(name, pair)| Some(format!("{name} {}", pair.as_ref()?.join(" -> "))));
    let kind = Some(change.r#type.clone()).filter(|kind| kind != "file" && kind != "directory");
    let details: Vec<_> = kind.into_iter().chain(change.differs.clone()).chain(pairs).collect();
    let details =
        if details.is_empty() { String::new() } else { format!("  ({})", details.join(", ")) };
    format!("{style}{word}{style:#} {from}{}{end}{details}", change.path)
}

pub fn show(changes: &[Change], brief: bool, context: &Context) -> Result<()> {
    if context.json {
        let diff = |change: &Change| if !brief { change.diff.clone() } else { None };
        return changes
            .iter()
            .try_for_each(|change| output::json(&Change { diff: diff(change), ..change.clone() }));
    }
    let mut screen = BufWriter::new(anstream::stdout());
    let detailed = if brief { &[] } else { changes };
    for diff in detailed.iter().filter_map(|change| change.diff.as_ref()) {
        for line in diff.lines() {
            let style = match line.bytes().next() {
                Some(b'+') => GOOD,
                Some(b'-') => BAD,
                _ => Style::new(),
            };
            writeln!(screen, "{style}{line}{style:#}")?;
        }
    }
    changes.iter().try_for_each(|change| writeln!(screen, "{}", line(change)))?;
    writeln!(screen, "{}", changes.iter().collect::<Counts>())?;
    Ok(screen.flush()?)
}

/// The numbers of lines that a change adds and removes, if it has a diff.
fn line_counts(change: &Change) -> Option<(usize, usize)> {
    const HEADER: usize = 2;
    let diff = change.diff.as_ref()?;
    let count = |sign| diff.lines().skip(HEADER).filter(|line| line.starts_with(sign)).count();
    Some((count('+'), count('-')))
}

/// Lists the changes, each with its numbers of lines.
pub fn show_stat(changes: &[Change], context: &Context) -> Result<()> {
    let mut screen = BufWriter::new(anstream::stdout());
    for change in changes {
        let counts = line_counts(change);
        if context.json {
            let mut object = serde_json::to_value(Change { diff: None, ..change.clone() })?;
            object["lines_added"] = counts.map(|(added, _)| added).into();
            object["lines_removed"] = counts.map(|(_, removed)| removed).into();
            output::json(&object)?;
        } else if let Some((added, removed)) = counts {
            writeln!(screen, "{}  {GOOD}+{added}{GOOD:#} {BAD}-{removed}{BAD:#}", line(change))?;
        } else {
            writeln!(screen, "{}", line(change))?;
        }
    }
    if !context.json {
        writeln!(screen, "{}", changes.iter().collect::<Counts>())?;
    }
    Ok(screen.flush()?)
}

/// Groups the changes by their directories, cut to the greatest depth that leaves few enough.
fn by_directory(changes: &[Change]) -> BTreeMap<&Path, Vec<&Change>> {
    let group = |depth: usize| {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for change in changes {
            let path = Path::new(&change.path);
            let mut above = path.ancestors().skip(1);
            let directory = above.find(|above| above.iter().count() <= depth).unwrap_or(path);
            groups.entry(directory).or_default().push(change);
        }
        groups
    };
    const DEEPEST: usize = 12;
    let fitting = (3..=DEEPEST).map(group).take_while(|groups| groups.len() <= DIRECTORIES);
    fitting.last().unwrap_or_else(|| group(2))
}

pub fn show_summary(changes: &[Change]) -> Result<()> {
    let mut screen = BufWriter::new(anstream::stdout());
    writeln!(screen, "{}", changes.iter().collect::<Counts>())?;
    for (directory, group) in by_directory(changes) {
        let Counts { added, changed, moved, deleted } = group.into_iter().collect();
        let counts =
            [(added, "added"), (changed, "changed"), (moved, "moved"), (deleted, "deleted")];
        let counts = counts.iter().filter(|(count, _)| *count != 0);
        let counts: Vec<_> = counts.map(|(count, word)| format!("{count} {word}")).collect();
        writeln!(screen, "  {}: {}", directory.display(), counts.join(", "))?;
    }
    Ok(screen.flush()?)
}
