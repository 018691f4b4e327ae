//! The event history. `tail` and the sinks all read from here, each at its own pace.
//!
//! While the disk cannot be written, new events wait in memory. Readers see no difference, and
//! [`History::return_to_disk`] moves the events over once it can.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::Result;
use rusqlite::Connection;
use sxn_api::event::Event;
use tracing::{info, warn};

use super::Database;
use super::rows::{self, Numbers, Row, SCHEMA, Span};

/// So much can wait in memory.
const WAITING_BYTES: u64 = 4 << 20;
/// The names of two stored numbers. The prefix starts every id, so that the ids of another history
/// are not mistaken for these.
const PREFIX: &str = "prefix";
const NEWEST: &str = "newest";

/// Which of the kernel's hits an event accounts for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Share {
    Delivered,
    Folded,
    Lost,
}

impl Share {
    pub const ALL: [Self; 3] = [Self::Delivered, Self::Folded, Self::Lost];

    pub const fn word(self) -> &'static str {
        match self {
            Self::Delivered => "delivered",
            Self::Folded => "folded",
            Self::Lost => "lost",
        }
    }
}

/// Names a kernel record or tally. One that is read again after a crash is stored only once.
#[derive(Clone, Debug)]
pub struct Origin {
    /// Tells one load of sxn into the kernel from another.
    pub stream: u32,
    pub item: String,
    pub share: Share,
}

impl Origin {
    fn key(&self) -> String {
        format!("{:x}/{}", self.stream, self.item)
    }
}

/// Of the stored number. No other has a slash.
fn name_of_total(stream: u32, share: Share) -> String {
    format!("{stream:x}/{}", share.word())
}

/// Some events with their numbers, and the number at which the reading stopped.
#[derive(Default)]
pub struct Page {
    pub events: Vec<(i64, Event)>,
    pub reached: i64,
}

/// The events that wait for the disk.
struct Backlog {
    events: Connection,
    /// They have the numbers after this one.
    last_on_disk: i64,
    /// The disk has never been read, so the numbers and ids are provisional.
    is_provisional: bool,
    cause: String,
}

pub struct History {
    disk: Database,
    backlog: Option<Backlog>,
    numbers: Numbers,
    /// The names of the numbers that the disk does not have yet.
    unsaved: BTreeSet<String>,
    /// In bytes.
    pub keep: u64,
}

impl History {
    /// A history that cannot be opened costs no event: they wait in memory.
    pub fn open(path: &Path, keep: u64) -> Result<Self> {
        let disk = Database::new(path, &SCHEMA);
        let mut history =
            Self { disk, backlog: None, numbers: Numbers::new(), unsaved: BTreeSet::new(), keep };
        match history.disk.read(rows::numbers) {
            Ok(numbers) => history.numbers = numbers,
            Err(error) => {
                let backlog = history.start_backlog(&error)?;
                backlog.is_provisional = true;
                history.numbers = rows::numbers(&backlog.events)?;
            }
        }
        Ok(history)
    }

    fn start_backlog(&mut self, cause: &anyhow::Error) -> Result<&mut Backlog> {
        warn!("{cause:#}; new events are kept in memory");
        let backlog = Backlog {
            events: SCHEMA.in_memory()?,
            last_on_disk: self.newest(),
            is_provisional: false,
            cause: format!("{cause:#}"),
        };
        Ok(self.backlog.insert(backlog))
    }

    /// Why new events would not outlast the daemon.
    pub fn problem(&self) -> Option<String> {
        let cause = &self.backlog.as_ref()?.cause;
        Some(format!("new events are kept in memory until they can be stored: {cause}"))
    }

    pub fn warning(&self) -> Option<String> {
        self.disk.damage()
    }

    /// A stored number, such as a sink's position; zero if there is none.
    pub fn number(&self, name: &str) -> i64 {
        self.numbers.get(name).copied().unwrap_or(0)
    }

    /// It reaches the disk with the next event, or with [`Self::save_numbers`].
    pub fn set_number(&mut self, name: &str, value: i64) {
        self.numbers.insert(name.to_owned(), value);
        self.unsaved.insert(name.to_owned());
    }

    fn unsaved_numbers(&self) -> Numbers {
        self.unsaved.iter().map(|name| (name.clone(), self.number(name))).collect()
    }

    pub fn save_numbers(&mut self) -> Result<()> {
        if self.backlog.is_some() || self.unsaved.is_empty() {
            return Ok(());
        }
        let numbers = self.unsaved_numbers();
        match self.disk.write(move |disk| rows::set_numbers(disk, &numbers)) {
            Ok(()) => self.unsaved.clear(),
            Err(error) => _ = self.start_backlog(&error)?,
        }
        Ok(())
    }

    /// The sum of the counts of all events that ever had this `share`.
    pub fn total(&self, stream: u32, share: Share) -> u64 {
        self.number(&name_of_total(stream, share)) as u64
    }

    pub fn newest(&self) -> i64 {
        self.number(NEWEST)
    }

    /// The next event comes after `number`.
    pub fn skip_to(&mut self, number: i64) {
        self.set_number(NEWEST, number);
    }

    fn id(&self, number: i64) -> String {
        format!("{:04x}-{number}", self.number(PREFIX))
    }

    /// The number in an id of this history.
    pub fn number_in(&self, id: &str) -> Option<i64> {
        let (prefix, number) = id.trim().split_once('-')?;
        if !prefix.eq_ignore_ascii_case(&format!("{:04x}", self.number(PREFIX))) {
            return None;
        }
        number.parse().ok()
    }

    /// Gives the event its id and stores it, at the expense of `account`. Gives false when its
    /// origin is stored already.
    pub fn add(
        &mut self,
        event: &mut Event,
        origin: Option<&Origin>,
        account: u32,
    ) -> Result<bool> {
        let number = self.newest() + 1;
        event.id = self.id(number);
        let owner = match &event.process {
            // A setuid program's events are not its invoker's to see.
            Some(process) => (process.uid == process.euid).then_some(process.uid),
            None => event.transaction.as_ref().map(|transaction| transaction.uid),
        };
        let body = serde_json::to_string(event)?;
        let row = Row { number, origin: origin.map(Origin::key), account, owner, body };
        let mut changed = Numbers::from([(NEWEST.to_owned(), number)]);
        if let Some(origin) = origin {
            let name = name_of_total(origin.stream, origin.share);
            let total = self.number(&name).saturating_add_unsigned(event.count);
            changed.insert(name, total);
        }
        let is_new = self.insert(row, &changed)?;
        if is_new {
            self.numbers.extend(changed);
        }
        Ok(is_new)
    }

    fn insert(&mut self, row: Row, changed: &Numbers) -> Result<bool> {
        let keep = self.keep;
        let backlog = match &self.backlog {
            Some(backlog) => backlog,
            None => match self.insert_on_disk(row.clone(), changed) {
                Ok(is_new) => return Ok(is_new),
                Err(error) => self.start_backlog(&error)?,
            },
        };
        rows::insert(&backlog.events, &row, keep.min(WAITING_BYTES))
    }

    fn insert_on_disk(&mut self, row: Row, changed: &Numbers) -> Result<bool> {
        let keep = self.keep;
        let unsaved = self.unsaved_numbers();
        let changed = changed.clone();
        let is_new = self.disk.write(move |disk| {
            rows::set_numbers(disk, &unsaved)?;
            let is_new = rows::insert(disk, &row, keep)?;
            if is_new {
                rows::set_numbers(disk, &changed)?;
            }
            Ok(is_new)
        })?;
        self.unsaved.clear();
        Ok(is_new)
    }

    /// Tries to store the events that wait. [`Self::problem`] tells how that went.
    pub fn return_to_disk(&mut self) {
        let Some(mut backlog) = self.backlog.take() else { return };
        match self.store_backlog(&mut backlog) {
            Ok(()) => info!("the events that waited in memory are stored"),
            Err(error) => {
                backlog.cause = format!("{error:#}");
                self.backlog = Some(backlog);
            }
        }
    }

    fn store_backlog(&mut self, backlog: &mut Backlog) -> Result<()> {
        if backlog.is_provisional {
            self.renumber(backlog)?;
        }
        loop {
            let span = Span { first: 0, last: i64::MAX, is_backwards: false };
            let page = rows::page(&backlog.events, span)?;
            let last = page.last().map(|row| row.number);
            let numbers = self.numbers.clone();
            let keep = self.keep;
            self.disk.write(move |disk| {
                for row in &page {
                    rows::insert(disk, row, keep)?;
                }
                rows::set_numbers(disk, &numbers)
            })?;
            self.unsaved.clear();
            let Some(last) = last else { return Ok(()) };
            backlog.last_on_disk = last;
            rows::remove_up_to(&backlog.events, last)?;
        }
    }

    /// Puts the waiting events after those that the disk turns out to have.
    fn renumber(&mut self, backlog: &mut Backlog) -> Result<()> {
        let mut stored = self.disk.read(rows::numbers)?;
        let offset = stored.get(NEWEST).copied().unwrap_or(0);
        if offset != 0 {
            let renumbered = SCHEMA.in_memory()?;
            let mut span = Span { first: 0, last: i64::MAX, is_backwards: false };
            let prefix = stored.get(PREFIX).copied().unwrap_or(0);
            while let page @ [.., last] = &rows::page(&backlog.events, span)?[..] {
                for row in page {
                    let number = row.number + offset;
                    let mut event: Event = serde_json::from_str(&row.body)?;
                    event.id = format!("{prefix:04x}-{number}");
                    let row = Row { number, body: serde_json::to_string(&event)?, ..row.clone() };
                    rows::insert(&renumbered, &row, u64::MAX)?;
                }
                span.first = last.number + 1;
            }
            for (name, value) in self.numbers.iter().filter(|(name, _)| *name != PREFIX) {
                let is_total = name.contains('/');
                let number = stored.entry(name.clone()).or_default();
                *number = value + if is_total { *number } else { offset };
            }
            self.numbers = stored;
            backlog.events = renumbered;
            backlog.last_on_disk = offset;
        }
        backlog.is_provisional = false;
        Ok(())
    }

    pub fn by_origin(&self, origin: &Origin) -> Result<Option<Event>> {
        let key = origin.key();
        let on_disk = |key: String| self.disk.read(move |disk| rows::by_origin(disk, &key));
        let body = match &self.backlog {
            None => on_disk(key)?,
            // A disk that cannot be read either must not hold the tallies up.
            Some(backlog) => {
                rows::by_origin(&backlog.events, &key)?.or_else(|| on_disk(key).ok()?)
            }
        };
        Ok(body.map(|body| serde_json::from_str(&body)).transpose()?)
    }

    /// The next events after the number `position`. With an `owner`, only those of that user's
    /// processes, so a page may be empty before the end.
    pub fn after(&self, position: i64, owner: Option<u32>) -> Result<Page> {
        let first = position.saturating_add(1);
        self.page(Span { first, last: self.newest(), is_backwards: false }, owner)
    }

    /// Like [`Self::after`], but backwards from before `position`.
    pub fn before(&self, position: i64, owner: Option<u32>) -> Result<Page> {
        self.page(Span { first: 0, last: position - 1, is_backwards: true }, owner)
    }

    fn page(&self, mut span: Span, owner: Option<u32>) -> Result<Page> {
        let start = if span.is_backwards { span.last } else { span.first };
        let rows = match &self.backlog {
            Some(backlog) if start > backlog.last_on_disk => {
                span.first = span.first.max(backlog.last_on_disk + 1);
                rows::page(&backlog.events, span)?
            }
            _ if start == 0 => Vec::new(),
            backlog => {
                if let Some(backlog) = backlog {
                    span.last = span.last.min(backlog.last_on_disk);
                }
                self.disk.read(move |disk| rows::page(disk, span))?
            }
        };
        let end = if span.is_backwards { span.first } else { span.last };
        let mut page = Page { events: Vec::new(), reached: end };
        for row in rows {
            page.reached = row.number;
            if owner.is_none() || owner == row.owner {
                page.events.push((row.number, serde_json::from_str(&row.body)?));
            }
        }
        Ok(page)
    }
}
