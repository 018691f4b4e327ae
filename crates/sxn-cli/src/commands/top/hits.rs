//! Counts hits as their events come.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::{self, JoinHandle};

use anyhow::Result;
use jiff::Timestamp;
use serde::{Serialize, Serializer};
use sxn_api::event::{DAEMON, Event, TX};
use sxn_api::filter::Filter;
use sxn_api::methods::GetEvents;

use crate::context::Context;

/// Users choose the programs' paths, so those beyond this many share one row.
const NAMES: usize = 4096;
const OTHERS: &str = "(others)";

#[derive(Clone, Default, Serialize)]
pub struct Row {
    pub name: String,
    pub hits: u64,
    pub prevented: u64,
    pub last: Timestamp,
}

#[derive(Clone, Default)]
pub struct Ranking(BTreeMap<String, Row>);

#[derive(Clone, Default, Serialize)]
pub struct Hits {
    pub total: u64,
    /// Those that had no event of their own, and so are in no ranking.
    pub lost: u64,
    pub rules: Ranking,
    pub programs: Ranking,
    pub culprits: Ranking,
}

impl Ranking {
    fn add(&mut self, name: &str, event: &Event) {
        let name = if self.0.len() < NAMES || self.0.contains_key(name) { name } else { OTHERS };
        let row = self
            .0
            .entry(name.into())
            .or_insert_with(|| Row { name: name.into(), ..Row::default() });
        row.hits += event.count;
        row.prevented += if event.prevented { event.count } else { 0 };
        row.last = row.last.max(event.time);
    }

    /// The most hit first.
    pub fn rows(&self) -> Vec<&Row> {
        let mut rows: Vec<_> = self.0.values().collect();
        rows.sort_by_key(|row| std::cmp::Reverse(row.hits));
        rows
    }
}

impl Serialize for Ranking {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.rows())
    }
}

impl Hits {
    fn add(&mut self, event: &Event) {
        match (&*event.kind, &*event.rule) {
            (DAEMON, "loss") => self.lost += event.count,
            (DAEMON, _) | (TX, "transaction") => return,
            (kind, rule) => {
                self.rules.add(&format!("{kind} {rule}"), event);
                event.process.iter().for_each(|process| self.programs.add(&process.exe, event));
                event.culprit.iter().for_each(|culprit| self.culprits.add(&culprit.label(), event));
            }
        }
        self.total += event.count;
    }
}

pub struct Follower {
    pub since: Timestamp,
    hits: Arc<Mutex<Hits>>,
    reader: Option<JoinHandle<()>>,
}

impl Follower {
    pub fn new(since: Timestamp) -> Self {
        Self { since, hits: Arc::default(), reader: None }
    }

    /// Counts anew from the history if the daemon has been restarted.
    pub fn hits(&mut self, context: &Context) -> Result<Hits> {
        if self.reader.as_ref().is_none_or(JoinHandle::is_finished) {
            let filter = Filter { since: Some(self.since), ..Filter::default() };
            let mut pages =
                context.connect(None)?.stream(&GetEvents { filter, last: None, follow: true })?;
            let mut past = Hits::default();
            while let Some(page) = pages.next().transpose()?.filter(|page| !page.events.is_empty())
            {
                page.events.iter().for_each(|event| past.add(event));
            }
            self.hits = Arc::new(Mutex::new(past));
            let hits = self.hits.clone();
            self.reader = Some(thread::spawn(move || {
                for event in pages.flatten().flat_map(|page| page.events) {
                    hits.lock().unwrap_or_else(PoisonError::into_inner).add(&event);
                }
            }));
        }
        Ok(self.hits.lock().unwrap_or_else(PoisonError::into_inner).clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_names_takes_bounded_room_and_loses_no_hit() {
        let mut ranking = Ranking::default();
        let event = Event { count: 2, ..Event::default() };
        (0..2 * NAMES).for_each(|name| ranking.add(&name.to_string(), &event));
        let rows = ranking.rows();
        assert_eq!((rows.len(), &*rows[0].name), (NAMES + 1, OTHERS));
        assert_eq!(rows.iter().map(|row| row.hits).sum::<u64>(), 4 * NAMES as u64);
    }
}
