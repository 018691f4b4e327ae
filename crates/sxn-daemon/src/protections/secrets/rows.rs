//! The tables of the store of labels.

use anyhow::{Context, Result};
use rusqlite::{Connection, OptionalExtension, Row, params};
use sxn_api::secrets::Trail;
use sxn_common::btrfs::Origin;
use sxn_common::limits::SNAPSHOTS;
use sxn_common::secrets::{Identity, Label, Mark};

use crate::policies::secret_inputs::{Added, Bit, SecretInputs};
use crate::store::Schema;

pub const SCHEMA: Schema = Schema {
    name: "the store of labels",
    // A label has to be on the disk no later than the data that it is for.
    is_durable: true,
    migrations: &["
        CREATE TABLE labels (
            filesystem INTEGER NOT NULL,
            inode INTEGER NOT NULL,
            generation INTEGER NOT NULL,
            -- The boot in which its identity holds, or NULL if that lasts.
            boot TEXT,
            own INTEGER NOT NULL,
            derived INTEGER NOT NULL,
            by INTEGER NOT NULL,
            account INTEGER NOT NULL,
            path TEXT NOT NULL,
            named TEXT,
            trail TEXT,
            PRIMARY KEY (filesystem, inode, generation)
        ) STRICT, WITHOUT ROWID;
        CREATE TABLE added (path TEXT PRIMARY KEY, policy TEXT NOT NULL, is_folder INTEGER NOT NULL) STRICT;
        -- A bit that is free has no policy. The one that has been free or unused for longest is taken first.
        CREATE TABLE bits (bit INTEGER PRIMARY KEY, policy TEXT UNIQUE, used INTEGER NOT NULL) STRICT;
        WITH RECURSIVE each(bit) AS (SELECT 0 UNION ALL SELECT bit + 1 FROM each WHERE bit < 63)
        INSERT INTO bits SELECT bit, NULL, 0 FROM each;
    ", "
        -- Whether all that it derives from is of the user in `by`.
        ALTER TABLE labels ADD COLUMN is_own INTEGER NOT NULL DEFAULT 0;
    ", "
        ALTER TABLE labels ADD COLUMN last_snapshot INTEGER NOT NULL DEFAULT 0;
        ALTER TABLE labels ADD COLUMN clean_snapshot INTEGER NOT NULL DEFAULT 0;
        -- Btrfs snapshots, in the order in which they were met.
        CREATE TABLE origins (
            snapshot INTEGER NOT NULL UNIQUE,
            original INTEGER NOT NULL,
            taken INTEGER NOT NULL
        ) STRICT;
    "],
};
const COLUMNS: &str = "filesystem, inode, generation, boot, own, derived, by, account, path, \
    named, trail, is_own, last_snapshot, clean_snapshot";
const KEY: &str = "(filesystem, inode, generation)";

/// A file's identity, as it is stored and sorted.
pub type Key = (i64, i64, i64);

/// A labelled file. Paths are escaped as in events.
#[derive(Clone, Debug, Default)]
pub struct Entry {
    pub label: Label,
    /// Whether its identity is from an earlier boot, and means nothing now.
    pub is_outdated: bool,
    /// Where it was last seen.
    pub path: String,
    /// A line for each place where it became a policy's own secret.
    pub named: Option<String>,
    pub trail: Option<Trail>,
}

impl Entry {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.named.iter().flat_map(|named| named.lines())
    }
}

pub fn key(identity: &Identity) -> Key {
    (identity.filesystem as i64, identity.inode as i64, identity.generation.into())
}

fn entry(row: &Row, this_boot: &str) -> rusqlite::Result<Entry> {
    let word = |column| row.get(column).map(|value: i64| value as u64);
    let boot: Option<String> = row.get(3)?;
    let identity = Identity {
        filesystem: word(0)?,
        inode: word(1)?,
        generation: row.get(2)?,
        is_lasting: boot.is_none().into(),
    };
    let derived =
        Mark { policies: word(5)?, by: row.get(6)?, is_own: row.get(11)?, ..Mark::default() };
    let trail: Option<String> = row.get(10)?;
    let label = Label {
        own: word(4)?,
        derived,
        identity,
        account: row.get(7)?,
        last_snapshot: row.get(12)?,
        clean_snapshot: row.get(13)?,
        ..Label::default()
    };
    Ok(Entry {
        label,
        is_outdated: boot.is_some_and(|boot| boot != this_boot),
        path: row.get(8)?,
        named: row.get(9)?,
        // A label without its history is still a label.
        trail: trail.and_then(|text| serde_json::from_str(&text).ok()),
    })
}

pub fn get(disk: &Connection, key: Key, boot: &str) -> Result<Option<Entry>> {
    let mut query =
        disk.prepare_cached(&format!("SELECT {COLUMNS} FROM labels WHERE {KEY} = (?, ?, ?)"))?;
    Ok(query.query_row(key, |row| entry(row, boot)).optional()?)
}

/// At most `count` entries with keys after `key`.
pub fn after(disk: &Connection, key: Key, count: usize, boot: &str) -> Result<Vec<Entry>> {
    let mut query = disk.prepare_cached(&format!(
        "SELECT {COLUMNS} FROM labels WHERE {KEY} > (?, ?, ?)
         ORDER BY filesystem, inode, generation LIMIT {count}"
    ))?;
    Ok(query.query_map(key, |row| entry(row, boot))?.collect::<Result<_, _>>()?)
}

pub fn put(disk: &Connection, entry: &Entry, boot: &str) -> Result<()> {
    let Label { own, derived, identity, account, last_snapshot, clean_snapshot, .. } = entry.label;
    let (filesystem, inode, generation) = key(&identity);
    let boot = (identity.is_lasting == 0).then_some(boot);
    let trail = entry.trail.as_ref().map(serde_json::to_string).transpose()?;
    let Mark { policies, by, is_own, .. } = derived;
    let Entry { path, named, .. } = entry;
    let row = params![
        filesystem,
        inode,
        generation,
        boot,
        own as i64,
        policies as i64,
        by,
        account,
        path,
        named,
        trail,
        is_own,
        last_snapshot,
        clean_snapshot
    ];
    disk.prepare_cached("REPLACE INTO labels VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)")?
        .execute(row)?;
    Ok(())
}

pub fn remove(disk: &Connection, key: Key) -> Result<()> {
    disk.prepare_cached(&format!("DELETE FROM labels WHERE {KEY} = (?, ?, ?)"))?.execute(key)?;
    Ok(())
}

/// The oldest come first.
pub fn origins(disk: &Connection) -> Result<Vec<(u64, Origin)>> {
    let mut query = disk.prepare("SELECT snapshot, original, taken FROM origins ORDER BY rowid")?;
    let origin = |row: &Row| {
        let word = |column| row.get(column).map(|value: i64| value as u64);
        Ok((word(0)?, Origin { original: word(1)?, taken: word(2)? }))
    };
    Ok(query.query_map([], origin)?.collect::<Result<_, _>>()?)
}

/// Forgets those for which the kernel has no room.
pub fn put_origin(disk: &Connection, snapshot: u64, origin: Origin) -> Result<()> {
    let row = [snapshot, origin.original, origin.taken].map(|word| word as i64);
    disk.execute("REPLACE INTO origins VALUES (?, ?, ?)", row)?;
    let oldest = disk.last_insert_rowid() - SNAPSHOTS as i64;
    disk.execute("DELETE FROM origins WHERE rowid <= ?", [oldest])?;
    Ok(())
}

pub fn inputs(disk: &Connection) -> Result<SecretInputs> {
    let mut inputs = SecretInputs::default();
    let mut query = disk.prepare("SELECT path, policy, is_folder FROM added")?;
    let mut rows = query.query([])?;
    while let Some(row) = rows.next()? {
        let added = Added { path: row.get(0)?, policy: row.get(1)?, is_directory: row.get(2)? };
        inputs.added.insert(added.path.clone(), added);
    }
    let mut query = disk.prepare("SELECT bit, policy, used FROM bits")?;
    let mut rows = query.query([])?;
    while let Some(row) = rows.next()? {
        let bit = inputs.bits.get_mut(row.get::<_, u32>(0)? as usize).context("no such bit")?;
        *bit = Bit { policy: row.get(1)?, used: row.get(2)? };
    }
    Ok(inputs)
}

pub fn set_inputs(disk: &Connection, inputs: &SecretInputs) -> Result<()> {
    disk.execute_batch("DELETE FROM added; DELETE FROM bits")?;
    let mut insert = disk.prepare("INSERT INTO added VALUES (?, ?, ?)")?;
    for Added { path, policy, is_directory } in inputs.added.values() {
        insert.execute(params![path, policy, is_directory])?;
    }
    let mut insert = disk.prepare("INSERT INTO bits VALUES (?, ?, ?)")?;
    for (index, Bit { policy, used }) in (0..).zip(&inputs.bits) {
        insert.execute(params![index, policy, used])?;
    }
    Ok(())
}
