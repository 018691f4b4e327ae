//! A SQLite database that is opened anew after each error, and that cannot hang its caller.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::statfs::{BTRFS_SUPER_MAGIC, statfs};
use rusqlite::{Connection, ErrorCode};
use sxn_api::text::shown;
use sxn_host::pins::gone;

use crate::errors::Unfit;
use crate::files;
use crate::stall::{self, lock};

/// After this the disk counts as hung, and until it answers it is treated like a full one.
const DISK_TIMEOUT: Duration = Duration::from_secs(8);

/// A commit survives the daemon's death without waiting for the disk.
const SETTINGS: &str = "
    PRAGMA auto_vacuum = INCREMENTAL;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    PRAGMA wal_autocheckpoint = 256;
    PRAGMA journal_size_limit = 1048576;
    PRAGMA cache_size = -512;
    PRAGMA temp_store = MEMORY;
";

pub struct Schema {
    /// What it holds, for messages.
    pub name: &'static str,
    /// Whether each commit waits for the disk.
    pub is_durable: bool,
    /// The database's `user_version` is the number of these that it has had. Only ever append.
    pub migrations: &'static [&'static str],
}

pub struct Database {
    path: PathBuf,
    file: Arc<Mutex<DatabaseFile>>,
    /// Says that a damaged file was moved aside.
    damage: Arc<Mutex<Option<String>>>,
}

struct DatabaseFile {
    path: PathBuf,
    schema: &'static Schema,
    connection: Option<Connection>,
    /// It has been opened without its shared index, and locks others out.
    is_exclusive: bool,
    damage: Arc<Mutex<Option<String>>>,
}

/// Does `work` in the state directory `directory`.
pub fn on_state_disk<T: Send + 'static>(
    directory: &Path,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    stall::limit(&shown(directory), DISK_TIMEOUT, work)?
}

/// Whether a write to a mapped file can need room on the disk. On a full disk that is a SIGBUS, and
/// SQLite maps its shared index. It writes one byte in every 4 KiB to make that room ahead.
fn has_fragile_mappings(path: &Path) -> Result<bool> {
    let filesystem = statfs(path)?;
    Ok(filesystem.block_size() < 4096 || filesystem.filesystem_type() == BTRFS_SUPER_MAGIC)
}

impl Schema {
    pub fn in_memory(&self) -> Result<Connection> {
        self.migrate(Connection::open_in_memory()?)
    }

    fn migrate(&self, mut connection: Connection) -> Result<Connection> {
        let version: u32 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        let Some(missing) = self.migrations.get(version as usize..) else {
            bail!(Unfit("a later sxn has written it".into()));
        };
        // Setting this writes to the file, for which a full disk has no room.
        let is_new = version == 0;
        let settings = SETTINGS.lines().filter(|line| is_new || !line.contains("auto_vacuum"));
        connection.execute_batch(&settings.collect::<String>())?;
        if self.is_durable {
            connection.pragma_update(None, "synchronous", "FULL")?;
        }
        for (version, migration) in (version + 1..).zip(missing) {
            let transaction = connection.transaction()?;
            transaction.execute_batch(migration)?;
            transaction.pragma_update(None, "user_version", version)?;
            transaction.commit()?;
        }
        Ok(connection)
    }
}

impl DatabaseFile {
    fn connect(&mut self, is_exclusive: bool) -> Result<Connection> {
        files::make_directory(self.path.parent().unwrap_or(&self.path), 0o700)?;
        // Events hold arguments. SQLite gives its other files the mode of this one.
        File::options().create(true).append(true).mode(0o600).open(&self.path)?;
        let connection = Connection::open(&self.path)?;
        if is_exclusive || has_fragile_mappings(&self.path)? {
            connection.pragma_update(None, "locking_mode", "EXCLUSIVE")?;
        }
        self.is_exclusive = is_exclusive;
        self.schema.migrate(connection)
    }

    fn move_aside(&self) -> Result<()> {
        let now = jiff::Timestamp::now().as_second();
        let aside = self.path.with_extension(format!("damaged-{now}"));
        for suffix in ["", "-wal", "-shm"] {
            let [mut from, mut to] = [&self.path, &aside].map(|path| path.as_os_str().to_owned());
            from.push(suffix);
            to.push(suffix);
            gone(fs::rename(from, to))?;
        }
        let name = self.schema.name;
        *lock(&self.damage) = Some(format!("{name} was damaged, and is kept as {}", shown(&aside)));
        Ok(())
    }

    fn open(&mut self) -> Result<Connection> {
        let error = match self.connect(false) {
            Ok(connection) => return Ok(connection),
            Err(error) => error,
        };
        match error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code) {
            Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) => {
                self.move_aside()?;
                self.connect(false)
            }
            // A full disk has no room for the shared index. Without one, the file can still be
            // read.
            Some(ErrorCode::DiskFull | ErrorCode::SystemIoFailure) => self.connect(true),
            _ => Err(error),
        }
    }

    /// An error closes the connection, so that nothing of a failed transaction lingers.
    fn run<T>(&mut self, work: impl FnOnce(&Connection) -> Result<T>) -> Result<T> {
        let connection = match self.connection.take() {
            Some(connection) => connection,
            None => self.open()?,
        };
        let outcome = work(&connection)?;
        self.connection = Some(connection);
        Ok(outcome)
    }
}

impl Database {
    /// Touches no file yet.
    pub fn new(path: &Path, schema: &'static Schema) -> Self {
        let damage = Arc::<Mutex<_>>::default();
        let file = DatabaseFile {
            path: path.to_owned(),
            schema,
            connection: None,
            is_exclusive: false,
            damage: damage.clone(),
        };
        Self { path: path.to_owned(), file: Arc::new(Mutex::new(file)), damage }
    }

    fn with_file<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut DatabaseFile) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let file = self.file.clone();
        let directory = self.path.parent().unwrap_or(&self.path);
        let outcome = on_state_disk(directory, move || work(&mut lock(&file)));
        // SQLite's errors repeat themselves in their causes.
        let outcome = outcome.map_err(|error| match error.downcast::<rusqlite::Error>() {
            Ok(error) => anyhow::Error::msg(error.to_string()),
            Err(error) => error,
        });
        outcome.with_context(|| format!("cannot use {}", shown(&self.path)))
    }

    /// A full disk leaves an empty file, which does not count.
    pub fn exists(&self) -> Result<bool> {
        self.with_file(|file| Ok(file.path.try_exists()? && file.path.metadata()?.len() != 0))
    }

    pub fn read<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.with_file(|file| file.run(work))
    }

    /// Does all of `work` or none. After a timeout it may yet be done, so it has to bear repeating.
    pub fn write<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.with_file(|file| {
            let outcome = file.run(|connection| {
                let transaction = connection.unchecked_transaction()?;
                let outcome = work(connection)?;
                transaction.commit()?;
                Ok(outcome)
            });
            // There is room again.
            if file.is_exclusive {
                file.connection = None;
            }
            outcome
        })
    }

    pub fn damage(&self) -> Option<String> {
        lock(&self.damage).clone()
    }
}
