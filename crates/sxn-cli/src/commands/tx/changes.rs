//! Shows what a transaction changes.

use std::io::{BufWriter, Write};

use anstyle::Style;
use anyhow::Result;
use sxn_api::tx::{Change, Counts, How};

use crate::context::Context;
use crate::output::{self, BAD, GOOD, NOTABLE};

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
