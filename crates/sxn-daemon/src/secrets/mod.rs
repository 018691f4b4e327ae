//! The daemon's part in keeping secrets: it stores labels, finds the files that policies name, explains,
//! and closes connections and notifies after a leak. The kernel refuses without it.

mod commands;
mod naming;
mod response;
mod steps;
mod store;
pub mod tracer;
mod twins;
mod walk;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use sxn_api::text::unescape;
use sxn_common::control::Mode;
use sxn_common::secrets::Mark;
use sxn_policy::ADDED;
use sxn_policy::secrets::{Pattern, Standing};

use self::naming::{Naming, Search};
use self::response::Notifier;
pub use self::steps::object_name;
use self::steps::{Trails, copy_from_kernel};
use self::store::{Added, Store};
use self::twins::Twins;
use crate::bpf::labels::Labels;
use crate::daemon::Daemon;
use crate::policies::set::PolicySet;

const FILE: &str = "secrets.db";
/// For how long a change waits for the search for files, and the start; and how much of a second it
/// gets afterwards.
const PATIENCE: Duration = Duration::from_secs(120);
const AT_START: Duration = Duration::from_secs(1);
const SLICE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Ledger {
    file: PathBuf,
    /// Opened once anything has a secret.
    store: Option<Store>,
    /// Why it could not be opened at the start.
    failure: Option<String>,
    /// While the programs are attached.
    labels: Option<Labels>,
    bits: BTreeMap<String, u64>,
    /// By their paths.
    added: BTreeMap<String, Added>,
    trails: Trails,
    /// What the labels were last brought in line with, and what is left of the search for that.
    naming: Option<Naming>,
    search: Search,
    notifier: Notifier,
    pub twins: Twins,
}

fn path_of(text: &str) -> PathBuf {
    OsString::from_vec(unescape(text)).into()
}

fn has_secrets(set: &PolicySet, name: &str) -> bool {
    set.get(name).is_some_and(|entry| entry.policy.secrets.is_some())
}

impl Added {
    /// The policy whose terms it has. Its own may have gone.
    fn policy_in<'a>(&'a self, set: &PolicySet) -> &'a str {
        if has_secrets(set, &self.policy) { &self.policy } else { ADDED.0 }
    }
}

impl Ledger {
    pub fn open(state_dir: &Path) -> Result<Self> {
        let mut ledger = Self { file: state_dir.join(FILE), ..Self::default() };
        if ledger.file.exists()
            && let Err(error) = ledger.store().map(drop)
        {
            // Programs that are attached keep their secrets only while no daemon replaces their table.
            if !sxn_host::pins::secret_sets()?.is_empty() {
                return Err(error);
            }
            ledger.failure = Some(format!("no secret is kept: {error:#}"));
        }
        Ok(ledger)
    }

    fn store(&mut self) -> Result<&Store> {
        if self.store.is_none() {
            let store = Store::open(&self.file, sxn_proc::boot_id()?)?;
            self.added =
                store.added()?.into_iter().map(|added| (added.path.clone(), added)).collect();
            (self.bits, self.store) = (store.bits()?, Some(store));
        }
        self.store.as_ref().context("there is no store")
    }

    /// The policies to which something has been added.
    pub fn added_to(&self) -> BTreeSet<String> {
        self.added.values().map(|added| added.policy.clone()).collect()
    }

    /// Gives a bit to each policy that needs one.
    pub fn admit(&mut self, set: &PolicySet) -> Result<()> {
        let all = set.schedule();
        let names: BTreeSet<_> =
            all.iter().filter(|one| one.policy.secrets.is_some()).map(|one| one.name).collect();
        for name in &names {
            self.store()?;
            if !self.bits.contains_key(*name) {
                let taken = names.iter().filter_map(|name| self.bits.get(*name)).sum();
                let bit = self.store()?.assign(name, taken)?;
                self.bits = self.store()?.bits()?;
                self.strip(|_| bit, bit)?;
            }
        }
        Ok(())
    }

    pub fn standing(&self, name: &str, set: &PolicySet) -> Standing {
        let folders =
            self.added.values().filter(|added| added.is_folder && added.policy_in(set) == name);
        let folders = folders.map(|added| Pattern(unescape(&added.path))).collect();
        Standing { bit: self.bits.get(name).copied().unwrap_or(0), folders }
    }

    /// Drops the labels of a policy that has been removed.
    pub fn forget(&mut self, name: &str) -> Result<()> {
        let Some(bit) = self.bits.remove(name) else { return Ok(()) };
        self.strip(|_| bit, bit)?;
        self.store()?.release(name)
    }

    /// Takes policies off files' own labels, as `own` says for each, and off all derived ones.
    fn strip(&mut self, own: impl Fn(&store::Entry) -> u64, derived: u64) -> Result<()> {
        self.take_steps()?;
        let Self { store: Some(store), labels, .. } = self else { return Ok(()) };
        let mut has_changed = false;
        store.together(|| {
            for mut entry in store.all()? {
                let own = if entry.label.own == 0 { 0 } else { own(&entry) };
                if entry.label.own & own | entry.label.derived.policies & derived == 0 {
                    continue;
                }
                let labels = labels.as_mut().filter(|_| !entry.is_outdated);
                entry.label = labels
                    .as_ref()
                    .and_then(|labels| labels.get(&entry.label.identity))
                    .unwrap_or(entry.label);
                entry.label.own &= !own;
                entry.label.derived.policies &= !derived;
                labels.map_or(Ok(()), |labels| labels.put(&entry.label))?;
                if entry.is_outdated {
                    store.remove(&entry.label.identity)?
                } else {
                    store.put(&entry)?
                }
                has_changed = true;
            }
            Ok(())
        })?;
        labels.as_mut().filter(|_| has_changed).map_or(Ok(()), Labels::recount)
    }

    /// The secret with which `mark` began.
    pub fn secret_of(&mut self, mark: &Mark) -> Option<String> {
        _ = self.take_steps();
        let trail = self.trails.of(mark, self.labels.as_ref()?, self.store.as_ref()?)?;
        Some(trail.secret).filter(|secret| !secret.is_empty())
    }

    /// Readable while steps wait.
    pub fn steps(&self) -> Option<std::os::fd::OwnedFd> {
        self.labels.as_ref()?.steps.descriptor().ok()
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let trouble = self.store.as_ref().map_or(&self.failure, |store| &store.trouble).clone();
        trouble.into_iter().chain(self.search.warnings()).chain(self.notifier.trouble())
    }
}

/// New maps get the stored labels. Those that have been in use know better than the store.
fn fill(labels: &mut Labels, store: &Store) -> Result<()> {
    if labels.is_filled() {
        return Ok(());
    }
    store
        .all()?
        .iter()
        .filter(|entry| !entry.is_outdated)
        .try_for_each(|entry| labels.put(&entry.label))?;
    labels.recount().and_then(|()| labels.set_filled())
}

impl Daemon {
    pub fn wants_secrets(&self) -> Result<bool> {
        Ok(self.policies.uses_secrets() && self.kernel.control.mode()?.in_force() != Mode::Off)
    }

    /// Attaches or detaches the programs, and brings the labels in line with the policy table.
    pub fn install_secrets(&mut self, is_start: bool) -> Result<()> {
        if !self.wants_secrets()? {
            return self.detach_secrets();
        }
        if self.kernel.secrets.prove().is_err() {
            let ledger = &mut self.ledger;
            ledger.take_steps()?;
            (ledger.labels, ledger.naming, ledger.twins) = Default::default();
            let store = ledger.store()?;
            let labels = self.kernel.secrets.attach(|labels| fill(labels, store))?;
            let labels = ledger.labels.insert(labels);
            self.new_steps.notify_one();
            labels.forget_folders()?;
            ledger.take_steps()?;
            ledger.find_outdated()?;
            ledger
                .labels
                .as_ref()
                .zip(ledger.store.as_ref())
                .map_or(Ok(()), |(labels, store)| copy_from_kernel(labels, store))?;
        }
        self.tend_tracer(true);
        let naming = Naming::new(&self.policies, &self.ledger, &self.accounts);
        self.ledger.follow(naming, if is_start { AT_START } else { PATIENCE })
    }

    pub fn detach_secrets(&mut self) -> Result<()> {
        self.ledger.settle()?;
        let ledger = &mut self.ledger;
        if ledger.labels.take().is_some() {
            self.new_steps.notify_one();
        }
        (ledger.naming, ledger.search, ledger.trails, ledger.twins) = Default::default();
        self.kernel.secrets.detach()
    }

    pub fn tend_secrets(&mut self) -> Result<()> {
        self.tend_tracer(false);
        self.ledger.settle()?;
        self.ledger.search_for(SLICE)
    }
}
