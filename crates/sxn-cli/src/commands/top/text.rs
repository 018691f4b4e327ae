//! A frame as lines of text. What can be long comes last in its line, where the terminal cuts it
//! off.

use anstyle::Style;
use jiff::Timestamp;
use sxn_api::text::printable;
use sxn_api::tx::Transaction;

use super::hits::Ranking;
use super::meter::Cost;
use super::{Frame, Twin};
use crate::output::{BAD, FAINT, GOOD, NOTABLE, counted};
use crate::time;

const HEADING: Style = Style::new().bold();

struct Table {
    heading: String,
    rows: Vec<String>,
}

/// As in "40s" and "3h".
fn age(now: Timestamp, then: Timestamp) -> String {
    match now.duration_since(then).as_secs().max(0) {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
    }
}

fn line([first, second, third, name]: [&str; 4]) -> String {
    format!("{first:>9} {second:>10} {third:>9}  {name}")
}

impl Table {
    fn new(heading: [&str; 4], rows: impl Iterator<Item = [String; 4]>) -> Self {
        let rows = rows.map(|row| line(row.each_ref().map(String::as_str)));
        Self { heading: line(heading), rows: rows.collect() }
    }

    /// At most `most` rows. The heading counts the rest.
    fn lines(&self, most: usize) -> impl Iterator<Item = String> {
        let note = match self.rows.len() {
            0 => " (none)".into(),
            all if all > most => format!(" ({} more)", all - most),
            _ => String::new(),
        };
        let heading = format!("{HEADING}{}{HEADING:#}{FAINT}{note}{FAINT:#}", self.heading);
        [heading].into_iter().chain(self.rows.iter().take(most).cloned())
    }
}

fn tables(frame: &Frame) -> [Table; 6] {
    let ranking = |name, ranking: &Ranking| {
        let rows = ranking.rows().into_iter();
        let rows = rows.map(|row| {
            [
                row.hits.to_string(),
                row.prevented.to_string(),
                age(frame.time, row.last),
                row.name.clone(),
            ]
        });
        Table::new(["HITS", "PREVENTED", "LAST", name], rows)
    };
    let transaction = |one: &Transaction| {
        [one.uid.to_string(), one.state.word(), age(frame.time, one.began), one.label()]
    };
    let twin = |one: &Twin| {
        [
            one.pid.to_string(),
            one.state.clone(),
            String::new(),
            one.program.clone().unwrap_or_default(),
        ]
    };
    let cost = |one: &Cost| {
        [
            one.cpu_percent.map_or("-".into(), |cpu| format!("{cpu:.2}%")),
            one.runs_per_second.map_or("-".into(), |runs| format!("{runs:.0}")),
            format!("{:.1} MiB", one.memory_bytes as f64 / f64::from(1 << 20)),
            one.part.into(),
        ]
    };
    [
        ranking("RULE", &frame.hits.rules),
        ranking("PROGRAM", &frame.hits.programs),
        ranking("CULPRIT", &frame.hits.culprits),
        Table::new(
            ["UID", "STATE", "AGE", "TRANSACTION"],
            frame.transactions.iter().map(transaction),
        ),
        Table::new(["PID", "STATE", "", "TWIN"], frame.twins.iter().map(twin)),
        Table::new(["CPU", "HOOKS/S", "MEMORY", "COST"], frame.cost.iter().map(cost)),
    ]
}

/// The longest tables give way until all fit in `height`.
pub fn lines(frame: &Frame, height: usize) -> Vec<String> {
    let Frame { mode, hits, .. } = frame;
    let style = if mode == "enforce" { GOOD } else { NOTABLE };
    let lost =
        if hits.lost == 0 { String::new() } else { format!(", {} without an event", hits.lost) };
    let total = counted(hits.total, "hit");
    let since = time::local(frame.since);
    let mut lines = vec![format!("sxn: {style}{mode}{style:#} mode, {total} since {since}{lost}")];
    lines.extend(frame.problems.first().map(|problem| {
        let count = counted(frame.problems.len() as u64, "problem");
        let first = problem.lines().next();
        format!("{BAD}{count}{BAD:#}: {}", printable(first.unwrap_or_default()))
    }));
    let tables = tables(frame);
    let needs = |most: usize| {
        lines.len() + tables.iter().map(|table| 1 + table.rows.len().min(most)).sum::<usize>()
    };
    let longest = tables.iter().map(|table| table.rows.len()).max().unwrap_or(0);
    let most = (0..=longest).rfind(|most| needs(*most) <= height).unwrap_or(0);
    let gap = (needs(most) + tables.len() <= height).then(String::new);
    lines.extend(tables.iter().flat_map(|table| gap.clone().into_iter().chain(table.lines(most))));
    lines
}

pub fn trouble(error: &anyhow::Error) -> Vec<String> {
    vec![
        format!("{BAD}{}{BAD:#}", printable(format!("{error:#}"))),
        "Trying again; q quits.".into(),
    ]
}
