//! What is known of each transaction: a directory under `tx/` in the state directory.
//!
//! Its keeper holds a lock on that directory for as long as it lives. The commit point is the
//! rename that puts `journal` there.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use sxn_api::tx::{State, Transaction};
use sxn_host::journal::{Priority, log};

use crate::journal::{self, Name, TooNew, VERSION};
use crate::packages::Actions;
use crate::packages::logs::Mark;
use crate::watchdog::in_background;

pub const JOURNAL: &str = "journal";
/// The journal's name once all its steps are on the disk.
pub const APPLIED: &str = "applied";
const RECORD: &str = "record";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    pub transaction: Transaction,
    pub no_sync: bool,
    /// The roots of its layers.
    pub roots: Vec<Name>,
    /// Nothing is left of it but this record, which waits to become an event.
    pub ended: bool,
    /// Where the package managers' logs ended before it wrote to them.
    #[serde(default)]
    pub marks: Vec<Mark>,
    /// What waits for its commit, unless the machine has booted since `boot`.
    #[serde(default)]
    pub actions: Actions,
    #[serde(default)]
    pub boot: String,
}

#[derive(Clone)]
pub struct Records(PathBuf);

/// The names in a directory that can be transactions' ids.
pub(crate) fn ids_in(directory: &Path) -> io::Result<Vec<String>> {
    let entries = match fs::read_dir(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let mut ids = Vec::new();
    for entry in entries {
        if let Ok(name) = entry?.file_name().into_string()
            && name.bytes().all(|byte| byte.is_ascii_hexdigit())
        {
            ids.push(name);
        }
    }
    Ok(ids)
}

impl Record {
    pub fn advance(&mut self, next: State) -> Result<()> {
        let state = self.transaction.state;
        ensure!(
            state.may_become(next),
            "a transaction that is {} cannot become {}",
            state.word(),
            next.word()
        );
        self.transaction.state = next;
        Ok(())
    }
}

impl Records {
    pub fn new(state_dir: &Path) -> Self {
        Self(state_dir.join("tx"))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn file(&self, id: &str, name: &str) -> PathBuf {
        self.0.join(id).join(name)
    }

    pub fn ids(&self) -> io::Result<Vec<String>> {
        ids_in(&self.0)
    }

    /// One transaction at a time begins, ends or is recovered.
    pub fn lock_all(&self) -> Result<File> {
        let lock = || {
            let make = || DirBuilder::new().recursive(true).mode(0o700).create(&self.0);
            let directory =
                File::open(&self.0).or_else(|_| make().and_then(|()| File::open(&self.0)))?;
            directory.lock().map(|()| directory)
        };
        lock().with_context(|| format!("cannot lock {}", self.0.display()))
    }

    /// The same for one who cannot wait.
    pub fn try_lock_all(&self) -> Option<File> {
        File::open(&self.0).ok().filter(|directory| directory.try_lock().is_ok())
    }

    /// Gives the keeper's lock.
    pub fn create(&self, record: &Record) -> Result<File> {
        let directory = self.0.join(&record.transaction.id);
        fs::create_dir(&directory)
            .with_context(|| format!("cannot make {}", directory.display()))?;
        let lock = File::open(directory)?;
        lock.lock()?;
        self.write(record).map(|()| lock)
    }

    /// Where that cannot be told, the answer is yes: a recovery must never meet a keeper at work.
    pub fn has_keeper(&self, id: &str) -> bool {
        match File::open(self.0.join(id)) {
            Ok(directory) => directory.try_lock_shared().is_err(),
            Err(error) => error.kind() != ErrorKind::NotFound,
        }
    }

    /// It is not synced, so one that is missing or damaged counts as blank. The journal alone
    /// decides the outcome. One that cannot be read may be whole, and is an error.
    pub fn read(&self, id: &str) -> Result<Record> {
        let context = || format!("cannot read the record of transaction {id}");
        let bytes = match fs::read(self.file(id, RECORD)) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            read => read.with_context(context)?,
        };
        match journal::parse(&bytes) {
            Err(error) if !error.is::<TooNew>() => {
                let transaction = Transaction { id: id.to_owned(), ..Transaction::default() };
                Ok(Record { version: VERSION, transaction, ..Record::default() })
            }
            parsed => parsed.with_context(context),
        }
    }

    pub fn write(&self, record: &Record) -> Result<()> {
        let path = self.file(&record.transaction.id, RECORD);
        let text = serde_json::to_vec(record)?;
        let draft = path.with_extension("new");
        let written = fs::write(&draft, text).and_then(|()| fs::rename(draft, &path));
        written.with_context(|| format!("cannot write {}", path.display()))
    }

    /// For where the transaction has to go on all the same. A record that lags costs no data:
    /// `tx list` shows an older state, and once the keeper has gone, a recovery brings it up to
    /// date.
    pub fn write_or_log(&self, record: &Record) {
        if let Err(error) = self.write(record) {
            log(Priority::Warning, &format!("sxnd: {error:#}"));
        }
    }

    /// Does not wait for the disk, since members spin until the keeper answers them.
    pub fn start_sync(&self, id: &str) -> io::Result<()> {
        let record = File::open(self.file(id, RECORD))?;
        let directory = File::open(self.0.join(id))?;
        in_background(move || _ = record.sync_all().and_then(|()| directory.sync_all()))
    }

    /// Renames one of a transaction's files, for good.
    pub fn rename(&self, record: &Record, from: &str, to: &str) -> io::Result<()> {
        let id = &record.transaction.id;
        fs::rename(self.file(id, from), self.file(id, to))?;
        if record.no_sync { Ok(()) } else { File::open(self.0.join(id))?.sync_all() }
    }

    pub fn remove(&self, id: &str) -> io::Result<()> {
        fs::remove_dir_all(self.0.join(id))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_missing_or_damaged_record_counts_as_blank() {
        let state = tempfile::tempdir().unwrap();
        let records = Records::new(state.path());
        let transaction = Transaction { id: "ab".into(), uid: 1000, ..Transaction::default() };
        let record = Record { version: VERSION, transaction, ..Record::default() };
        let _all = records.lock_all().unwrap();
        let keeper = records.create(&record).unwrap();
        assert_eq!(records.read("ab").unwrap(), record);
        assert!(records.has_keeper("ab"));
        drop(keeper);
        assert!(!records.has_keeper("ab") && !records.has_keeper("cd"));

        let file = records.file("ab", RECORD);
        fs::write(&file, "{").unwrap();
        assert_eq!(records.read("ab").unwrap().transaction.uid, 0);
        fs::remove_file(&file).unwrap();
        assert_eq!(records.read("ab").unwrap().transaction.uid, 0);
        fs::create_dir(&file).unwrap();
        assert!(records.read("ab").is_err());
    }
}
