//! The history's tables, on the disk and in memory alike.

use std::collections::BTreeMap;

use anyhow::Result;
use rusqlite::{Connection, OptionalExtension, params};

use super::Schema;

pub const SCHEMA: Schema = Schema {
    name: "the event history",
    is_durable: false,
    migrations: &["
        CREATE TABLE events (
            number INTEGER PRIMARY KEY,
            origin TEXT UNIQUE,
            account INTEGER NOT NULL,
            owner INTEGER,
            size INTEGER NOT NULL,
            body TEXT NOT NULL
        ) STRICT;
        CREATE INDEX by_account ON events (account, number, size);
        CREATE TABLE numbers (name TEXT PRIMARY KEY, value INTEGER NOT NULL) STRICT, WITHOUT ROWID;
        INSERT INTO numbers VALUES ('prefix', random() & 65535);
    "],
};

/// How much a reader gets at a time.
const PAGE_ROWS: i64 = 256;
const PAGE_BYTES: usize = 64 << 10;
/// The size is looked at with every so many events.
const TRIM_INTERVAL: i64 = 16;

pub type Numbers = BTreeMap<String, i64>;

#[derive(Clone)]
pub struct Row {
    pub number: i64,
    pub origin: Option<String>,
    /// At whose expense it is kept.
    pub account: u32,
    /// The ordinary user who may see it.
    pub owner: Option<u32>,
    /// The event, as JSON.
    pub body: String,
}

/// The numbers from `first` to `last`, and the end at which a reader starts.
#[derive(Clone, Copy)]
pub struct Span {
    pub first: i64,
    pub last: i64,
    pub is_backwards: bool,
}

pub fn numbers(connection: &Connection) -> Result<Numbers> {
    let mut query = connection.prepare("SELECT name, value FROM numbers")?;
    let rows = query.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?;
    Ok(rows.collect::<Result<_, _>>()?)
}

pub fn set_numbers(connection: &Connection, numbers: &Numbers) -> Result<()> {
    let mut update = connection.prepare_cached("REPLACE INTO numbers VALUES (?, ?)")?;
    for (name, value) in numbers {
        update.execute(params![name, value])?;
    }
    Ok(())
}

/// Gives false when the row's origin or number is there already. Trims the table to `keep` bytes.
pub fn insert(connection: &Connection, row: &Row, keep: u64) -> Result<bool> {
    let Row { number, origin, account, owner, body } = row;
    let mut insert =
        connection.prepare_cached("INSERT OR IGNORE INTO events VALUES (?, ?, ?, ?, ?, ?)")?;
    let count = insert.execute(params![number, origin, account, owner, body.len() as i64, body])?;
    if number % TRIM_INTERVAL == 0 {
        trim(connection, keep)?;
    }
    Ok(count != 0)
}

pub fn remove_up_to(connection: &Connection, number: i64) -> Result<()> {
    connection.execute("DELETE FROM events WHERE number <= ?", [number])?;
    Ok(())
}

fn used_bytes(connection: &Connection) -> Result<u64> {
    let pragma = |name| connection.pragma_query_value(None, name, |row| row.get::<_, i64>(0));
    let pages = pragma("page_count")? - pragma("freelist_count")?;
    Ok((pages * pragma("page_size")?) as u64)
}

/// Makes room at the expense of whoever takes the most, so a flood erases only its own past.
fn trim(connection: &Connection, keep: u64) -> Result<()> {
    const HEAVIEST: &str = "
        SELECT account, count(*) FROM events GROUP BY account ORDER BY sum(size) DESC LIMIT 1";
    const OLDEST: &str = "
        DELETE FROM events WHERE number IN
            (SELECT number FROM events WHERE account = ? ORDER BY number LIMIT ?)";
    while used_bytes(connection)? > keep {
        let heaviest = connection
            .query_row(HEAVIEST, [], |row| Ok((row.get::<_, u32>(0)?, row.get::<_, i64>(1)?)));
        let Some((account, events)) = heaviest.optional()? else { break };
        connection.execute(OLDEST, params![account, events / 32 + 1])?;
        connection.pragma_query(None, "incremental_vacuum", |_| Ok(()))?;
    }
    Ok(())
}

pub fn by_origin(connection: &Connection, origin: &str) -> Result<Option<String>> {
    let mut query = connection.prepare_cached("SELECT body FROM events WHERE origin = ?")?;
    Ok(query.query_row([origin], |row| row.get(0)).optional()?)
}

/// The first rows of a span.
pub fn page(connection: &Connection, span: Span) -> Result<Vec<Row>> {
    let order = if span.is_backwards { "DESC" } else { "ASC" };
    let mut query = connection.prepare_cached(&format!(
        "SELECT number, origin, account, owner, body FROM events
         WHERE number BETWEEN ? AND ? ORDER BY number {order} LIMIT {PAGE_ROWS}"
    ))?;
    let mut found = query.query([span.first, span.last])?;
    let mut rows = Vec::new();
    let mut bytes = 0;
    while bytes < PAGE_BYTES
        && let Some(row) = found.next()?
    {
        let row = Row {
            number: row.get(0)?,
            origin: row.get(1)?,
            account: row.get(2)?,
            owner: row.get(3)?,
            body: row.get(4)?,
        };
        bytes += row.body.len();
        rows.push(row);
    }
    Ok(rows)
}
