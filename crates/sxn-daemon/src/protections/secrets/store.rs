//! The labels that outlast a reboot, what `secret add` has added, and the policies' bits.
//!
//! A change counts at once, and waits in memory until [`Store::flush`] has put it on the disk.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use rusqlite::Connection;
use sxn_common::btrfs::Origin;
use sxn_common::secrets::Identity;
use tracing::{info, warn};

use super::rows::{self, Entry, Key, SCHEMA};
use crate::policies::secret_inputs::SecretInputs;
use crate::store::Database;

/// So many rows are read or written at a time, which no working disk takes long over.
const BATCH: usize = 1024;
/// So many changes can wait for the disk. Beyond that, labels are taken from the kernel later.
const WAITING: usize = 32_768;

pub struct Store {
    disk: Database,
    boot: Arc<str>,
    /// A machine without secrets has no file.
    has_file: bool,
    /// `None` until they have been read.
    inputs: Option<Arc<SecretInputs>>,
    has_unsaved_inputs: bool,
    /// The entries that the disk does not have yet. `None` removes one.
    unsaved: BTreeMap<Key, Option<Entry>>,
    unsaved_origins: BTreeMap<u64, Origin>,
    /// Why the disk was last of no use, until it has been written again.
    failure: Option<String>,
}

impl Store {
    pub fn new(path: &Path, boot: &str) -> Self {
        Self {
            disk: Database::new(path, &SCHEMA),
            boot: boot.into(),
            has_file: false,
            inputs: None,
            has_unsaved_inputs: false,
            unsaved: BTreeMap::new(),
            unsaved_origins: BTreeMap::new(),
            failure: None,
        }
    }

    /// Notes a failure of the disk.
    fn noted<T>(&mut self, outcome: Result<T>) -> Result<T> {
        if let Err(error) = &outcome {
            if self.failure.is_none() {
                warn!("{error:#}");
            }
            self.failure = Some(format!("{error:#}"));
            // Whatever is left of the file then gets them again.
            self.has_unsaved_inputs = self.inputs.is_some();
        }
        outcome
    }

    fn read<T: Default + Send + 'static>(
        &mut self,
        work: impl FnOnce(&Connection, &str) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if !self.has_file {
            return Ok(T::default());
        }
        let boot = self.boot.clone();
        let outcome = self.disk.read(move |disk| work(disk, &boot));
        self.noted(outcome)
    }

    /// Reads them if that has not been done.
    pub fn inputs(&mut self) -> Result<Arc<SecretInputs>> {
        if let Some(inputs) = &self.inputs {
            return Ok(inputs.clone());
        }
        let exists = self.disk.exists();
        self.has_file = self.noted(exists)?;
        let inputs = self.read(|disk, _| rows::inputs(disk))?;
        self.failure = None;
        Ok(self.inputs.insert(Arc::new(inputs)).clone())
    }

    pub fn change_inputs(&mut self, change: impl FnOnce(&mut SecretInputs)) -> Result<()> {
        let old = self.inputs()?;
        let mut new = SecretInputs::clone(&old);
        change(&mut new);
        if new != *old {
            self.inputs = Some(Arc::new(new));
            self.has_unsaved_inputs = true;
        }
        Ok(())
    }

    /// The entry of a file of this boot.
    pub fn get(&mut self, identity: &Identity) -> Result<Option<Entry>> {
        let key = rows::key(identity);
        if let Some(entry) = self.unsaved.get(&key) {
            return Ok(entry.clone());
        }
        let entry = self.read(move |disk, boot| rows::get(disk, key, boot))?;
        Ok(entry.filter(|entry| !entry.is_outdated))
    }

    pub fn all(&mut self) -> Result<Vec<Entry>> {
        let mut all = Vec::new();
        let mut last = (i64::MIN, i64::MIN, -1);
        loop {
            let page = self.read(move |disk, boot| rows::after(disk, last, BATCH, boot))?;
            let is_full = page.len() == BATCH;
            for entry in page {
                last = rows::key(&entry.label.identity);
                if !self.unsaved.contains_key(&last) {
                    all.push(entry);
                }
            }
            if !is_full {
                all.extend(self.unsaved.values().flatten().cloned());
                return Ok(all);
            }
        }
    }

    /// One with no policy is removed.
    pub fn put(&mut self, mut entry: Entry) {
        let label = entry.label;
        if label.own | label.derived.policies == 0 {
            return self.remove(&label.identity);
        }
        if label.own == 0 {
            entry.named = None;
        }
        if label.derived.policies == 0 {
            entry.trail = None;
        }
        entry.is_outdated = false;
        self.unsaved.insert(rows::key(&label.identity), Some(entry));
    }

    pub fn remove(&mut self, identity: &Identity) {
        self.unsaved.insert(rows::key(identity), None);
    }

    /// By the snapshot's folded UUID.
    pub fn origins(&mut self) -> Result<Vec<(u64, Origin)>> {
        let mut all = self.read(|disk, _| rows::origins(disk))?;
        all.extend(self.unsaved_origins.clone());
        Ok(all)
    }

    pub fn put_origin(&mut self, snapshot: u64, origin: Origin) {
        self.unsaved_origins.insert(snapshot, origin);
    }

    pub fn is_failing(&self) -> bool {
        self.failure.is_some()
    }

    pub fn is_overfull(&self) -> bool {
        self.is_failing() && self.unsaved.len() >= WAITING
    }

    pub fn flush(&mut self) -> Result<()> {
        while self.has_unsaved_inputs
            || !self.unsaved.is_empty()
            || !self.unsaved_origins.is_empty()
        {
            let origins = self.unsaved_origins.clone();
            let inputs = if self.has_unsaved_inputs { self.inputs.clone() } else { None };
            let batch = self.unsaved.iter().take(BATCH);
            let batch: Vec<_> = batch.map(|(key, entry)| (*key, entry.clone())).collect();
            let count = batch.len();
            let boot = self.boot.clone();
            let written = self.disk.write(move |disk| {
                if let Some(inputs) = inputs {
                    rows::set_inputs(disk, &inputs)?;
                }
                for (snapshot, origin) in origins {
                    rows::put_origin(disk, snapshot, origin)?;
                }
                batch.iter().try_for_each(|(key, entry)| match entry {
                    Some(entry) => rows::put(disk, entry, &boot),
                    None => rows::remove(disk, *key),
                })
            });
            self.noted(written)?;
            self.has_file = true;
            self.has_unsaved_inputs = false;
            self.unsaved_origins.clear();
            for _ in 0..count {
                self.unsaved.pop_first();
            }
        }
        if self.inputs.is_some() && self.failure.take().is_some() {
            info!("the labels that waited in memory are stored");
        }
        Ok(())
    }

    /// Flushes, unless the disk has just failed. [`Self::problem`] tells how that went.
    pub fn flush_if_possible(&mut self) {
        if !self.is_failing() {
            _ = self.flush();
        }
    }

    pub fn problem(&self) -> Option<String> {
        let cause = self.failure.as_ref()?;
        Some(match self.inputs {
            Some(_) => {
                format!("new labels would not outlast a reboot until they can be stored: {cause}")
            }
            None => format!("no secret is kept: {cause}"),
        })
    }

    pub fn warning(&self) -> Option<String> {
        self.disk.damage()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use proptest::prelude::*;
    use sxn_common::limits::SNAPSHOTS;
    use sxn_common::secrets::Label;

    use super::*;

    fn open(path: &Path) -> Store {
        let mut store = Store::new(path, "this boot");
        store.inputs().unwrap();
        store
    }

    #[test]
    fn opens_what_a_released_version_wrote() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("secrets.db");
        let released = include_str!("../../../tests/released/secrets-1.sql");
        Connection::open(&path).unwrap().execute_batch(released).unwrap();
        let mut store = open(&path);
        let [key, copy, volatile] = &store.all().unwrap()[..] else { panic!() };
        assert_eq!(key.label.own, 1 << 63);
        assert_eq!(key.named.as_deref(), Some("/srv/key"));
        assert_eq!(key.label.identity.filesystem, u64::MAX);
        assert_eq!(copy.label.derived.by, 1000);
        assert_eq!(copy.trail.as_ref().unwrap().hops[0].process.exe, "/usr/bin/cp");
        assert!(!copy.label.derived.belongs_to(1000), "whose secret it was is not known");
        assert!(!key.is_outdated && volatile.is_outdated);
        assert!(store.get(&volatile.label.identity).unwrap().is_none());
        let inputs = store.inputs().unwrap();
        assert!(inputs.added.values().next().unwrap().is_directory);
        assert_eq!(inputs.bit_of("keys"), 1 << 63);
    }

    fn entry(inode: u64, own: u64) -> Entry {
        let identity = Identity { inode, is_lasting: 1, ..Identity::default() };
        Entry { label: Label { own, identity, ..Label::default() }, ..Entry::default() }
    }

    fn labels_in(store: &mut Store) -> BTreeMap<u64, u64> {
        let all = store.all().unwrap().into_iter();
        all.map(|entry| (entry.label.identity.inode, entry.label.own)).collect()
    }

    #[test]
    fn more_than_a_batch_is_stored_and_read() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("secrets.db");
        let mut store = open(&path);
        let count = 2 * BATCH as u64 + 1;
        (0..count).for_each(|inode| store.put(entry(inode << 52, 1)));
        store.flush().unwrap();
        assert_eq!(labels_in(&mut open(&path)).len() as u64, count);
    }

    #[test]
    fn the_latest_origins_are_stored() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("secrets.db");
        let mut store = open(&path);
        let origin = |number: u64| (number, Origin { original: !number, taken: number });
        let all: Vec<_> = (0..=SNAPSHOTS as u64).map(origin).collect();
        all.iter().for_each(|(snapshot, origin)| store.put_origin(*snapshot, *origin));
        store.flush().unwrap();
        assert_eq!(open(&path).origins().unwrap(), all[1..]);
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(16))]

        /// Another connection's trigger makes writes fail, as a full disk would.
        #[test]
        fn what_could_not_be_written_is_later(
            steps in prop::collection::vec((0..6u64, 0..3u64, any::<bool>()), 1..12),
        ) {
            let directory = tempfile::tempdir().unwrap();
            let path = directory.path().join("secrets.db");
            let mut store = open(&path);
            store.change_inputs(|inputs| inputs.assign("first", 0)).unwrap();
            store.flush().unwrap();
            let set_full = |is_full| {
                let mut script = "DROP TRIGGER IF EXISTS full;".to_owned();
                if is_full {
                    script += "CREATE TRIGGER full BEFORE INSERT ON bits
                               BEGIN SELECT RAISE(FAIL, 'full'); END";
                }
                Connection::open(&path).unwrap().execute_batch(&script).unwrap();
            };
            let mut expected = BTreeMap::new();
            for (number, (inode, own, is_full)) in steps.into_iter().enumerate() {
                set_full(is_full);
                store.change_inputs(|inputs| inputs.assign(&number.to_string(), 0)).unwrap();
                store.put(entry(inode, own));
                expected.insert(inode, own);
                expected.retain(|_, own| *own != 0);
                prop_assert_eq!(store.flush().is_err(), is_full);
                prop_assert_eq!(store.problem().is_some(), is_full);
                prop_assert_eq!(&labels_in(&mut store), &expected);
            }
            set_full(false);
            store.flush().unwrap();
            prop_assert!(fs::exists(&path).unwrap() && store.problem().is_none());
            let mut next = open(&path);
            prop_assert_eq!(labels_in(&mut next), expected);
            prop_assert_eq!(next.inputs().unwrap(), store.inputs().unwrap());
        }
    }
}
