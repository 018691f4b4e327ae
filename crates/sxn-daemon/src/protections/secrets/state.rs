//! The labels in the kernel and in the store, kept the same.

use std::cell::RefCell;
use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use sxn_api::secrets::Trail;
use sxn_common::secrets::{Label, Mark, Word};
use tokio::io::unix::AsyncFd;
use tokio::task::{AbortHandle, spawn_local, yield_now};
use tokio::time::sleep;

use super::labels::Labels;
use super::rows::Entry;
use super::search::Search;
use super::steps::Trails;
use super::store::Store;
use crate::bpf::Ring;
use crate::bpf::object::Object;
use crate::policies::secret_inputs::SecretInputs;
use crate::stall::{RemoteMounts, in_background, is_stall};
use crate::sys::readable;

const FILE: &str = "secrets.db";
/// So many steps are stored at once. Even a flood leaves no more than four times that in the ring.
const BATCH: usize = 4096;
/// After the store could not be read.
const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// For the protection, its tasks and the commands.
pub type SharedLabels = Rc<RefCell<LabelState>>;

/// What there is while the programs are attached.
pub(super) struct Attached {
    pub labels: Arc<Labels>,
    steps: Ring,
    reader: AbortHandle,
    pub trails: Trails,
    pub search: Search,
    /// Whether the kernel has been told of the layout of Btrfs.
    pub knows_btrfs: bool,
}

pub struct LabelState {
    pub(super) store: Store,
    pub(super) attached: Option<Attached>,
}

impl Drop for Attached {
    fn drop(&mut self) {
        self.reader.abort();
    }
}

/// Stores new labels as they come, since a power cut takes those that wait.
async fn read_steps(state: SharedLabels, ring: AsyncFd<OwnedFd>) {
    while let Ok(mut ready) = ring.readable().await {
        let taken = state.borrow_mut().take_some_steps();
        match taken {
            Ok(true) => yield_now().await,
            Ok(false) => ready.clear_ready(),
            // The store has noted why.
            Err(_) => sleep(RETRY_PAUSE).await,
        }
    }
}

impl LabelState {
    pub fn new(state_dir: &Path) -> Result<SharedLabels> {
        let store = Store::new(&state_dir.join(FILE), &sxn_proc::boot_id()?);
        Ok(Rc::new(RefCell::new(Self { store, attached: None })))
    }

    /// Starts to use the maps of `object`, whose programs have the id `instance`.
    pub(super) fn attach(state: &SharedLabels, object: &Object, instance: u64) -> Result<()> {
        let labels = Arc::new(Labels::open(object, instance)?);
        let steps = Ring::open(object.pin("STEPS_V1")?)?;
        let reader = spawn_local(read_steps(state.clone(), readable(steps.descriptor()?)?));
        state.borrow_mut().attached = Some(Attached {
            labels,
            steps,
            reader: reader.abort_handle(),
            trails: Trails::default(),
            search: Search::default(),
            knows_btrfs: false,
        });
        Ok(())
    }

    pub(super) fn labels(&self) -> Option<Arc<Labels>> {
        Some(self.attached.as_ref()?.labels.clone())
    }

    /// What is stored for compiling. Fails while the store cannot be read.
    pub fn inputs(&mut self) -> Result<Arc<SecretInputs>> {
        self.store.inputs()
    }

    /// Stores what `inputs` has as added. After an error that waits in memory, until it is set
    /// back.
    pub fn store_added(&mut self, inputs: &SecretInputs) -> Result<()> {
        self.store.change_inputs(|stored| stored.added = inputs.added.clone())?;
        self.store.flush()
    }

    /// Gives whether more steps may wait.
    fn take_some_steps(&mut self) -> Result<bool> {
        let Some(Attached { labels, steps, trails, .. }) = &mut self.attached else {
            return Ok(false);
        };
        let has_more = steps.drain(BATCH, |bytes| trails.take(bytes, labels, &mut self.store));
        self.store.flush_if_possible();
        has_more
    }

    pub(super) fn take_steps(&mut self) -> Result<()> {
        for _ in 0..4 {
            if !self.take_some_steps()? {
                break;
            }
        }
        Ok(())
    }

    /// Stores all that waits, and makes up for lost steps.
    pub fn store_all(&mut self) -> Result<()> {
        let had_failed = self.store.is_failing();
        let Some(labels) = self.labels() else { return self.store.flush() };
        if had_failed {
            labels.set_word(Word::LostSteps, 1)?;
        }
        self.take_steps()?;
        self.store.flush()?;
        if labels.word(Word::LostSteps)? != 0 {
            labels.set_word(Word::LostSteps, 0)?;
            self.copy_from_kernel(&labels)?;
        }
        self.store.flush()
    }

    /// Makes the store hold the labels that the kernel has.
    pub(super) fn copy_from_kernel(&mut self, labels: &Labels) -> Result<()> {
        let stored = self.store.all()?.into_iter().filter(|entry| !entry.is_outdated);
        let mut stored: HashMap<_, _> =
            stored.map(|entry| (labels.key(&entry.label.identity), entry)).collect();
        for label in labels.files() {
            let entry = stored.remove(&labels.key(&label.identity)).unwrap_or_default();
            if entry.label.own != label.own
                || entry.label.derived.policies != label.derived.policies
                || entry.label.derived.is_own != label.derived.is_own
                || entry.label.last_snapshot != label.last_snapshot
            {
                self.store.put(Entry { label, ..entry });
            }
        }
        let origins: HashMap<_, _> = self.store.origins()?.into_iter().collect();
        for (snapshot, origin) in labels.origins() {
            if !origins.contains_key(&snapshot) {
                self.store.put_origin(snapshot, origin);
            }
        }
        // A walk over a table that changes can miss some.
        for entry in stored.values().filter(|entry| labels.get(&entry.label.identity).is_none()) {
            self.store.remove(&entry.label.identity);
        }
        Ok(())
    }

    /// Takes policies off files' own labels, as `own` says for each, and off all derived ones.
    pub(super) fn strip(&mut self, own: impl Fn(&Entry) -> u64, derived: u64) -> Result<()> {
        self.take_steps()?;
        let labels = self.labels();
        let mut has_changed = false;
        for mut entry in self.store.all()? {
            let own = if entry.label.own == 0 { 0 } else { own(&entry) };
            if entry.label.own & own == 0 && entry.label.derived.policies & derived == 0 {
                continue;
            }
            if entry.is_outdated {
                self.store.remove(&entry.label.identity);
                continue;
            }
            let in_kernel = labels.as_ref().and_then(|labels| labels.get(&entry.label.identity));
            entry.label = in_kernel.unwrap_or(entry.label);
            entry.label.own &= !own;
            entry.label.derived.policies &= !derived;
            if let Some(labels) = &labels {
                labels.put(&entry.label)?;
                has_changed = true;
            }
            self.store.put(entry);
        }
        self.store.flush_if_possible();
        match labels {
            Some(labels) if has_changed => labels.recount(),
            _ => Ok(()),
        }
    }

    /// Gives the bits that `picks` to the policies that `inputs` has for them. Labels lose what
    /// they had of those bits, which was another policy's.
    pub(super) fn reassign_bits(
        &mut self,
        inputs: &SecretInputs,
        picks: impl Fn(&Option<String>) -> bool,
    ) -> Result<()> {
        let stored = self.store.inputs()?;
        let mut indexes: Vec<_> = (0..inputs.bits.len()).collect();
        indexes.retain(|index| {
            let policy = &inputs.bits[*index].policy;
            *policy != stored.bits[*index].policy && picks(policy)
        });
        if indexes.is_empty() {
            return Ok(());
        }
        let mask = indexes.iter().map(|index| 1 << index).sum();
        self.strip(|_| mask, mask)?;
        self.store.change_inputs(|stored| {
            for index in indexes {
                stored.bits[index] = inputs.bits[index].clone();
            }
        })?;
        self.store.flush_if_possible();
        Ok(())
    }

    /// The way that `mark` has come from its secret.
    pub(super) fn trail_of(&mut self, mark: &Mark) -> Option<Trail> {
        let attached = self.attached.as_ref()?;
        attached.trails.of(mark, &attached.labels, &mut self.store)
    }
}

/// After a reboot, a label on a filesystem with no lasting identity goes to the same inode at the
/// same path.
pub(super) async fn find_outdated(state: &SharedLabels, labels: &Arc<Labels>) -> Result<()> {
    let mut outdated = state.borrow_mut().store.all()?;
    outdated.retain(|entry| entry.is_outdated);
    if outdated.is_empty() {
        return Ok(());
    }
    let prober = labels.clone();
    let mut probed = in_background(move || {
        let mounts = RemoteMounts::read();
        let probe = |entry: Entry| (prober.probe(&super::path_of(&entry.path), 0, &mounts), entry);
        outdated.into_iter().map(probe).collect::<Vec<_>>()
    })
    .await;
    // One on a mount that does not answer is left for the next start.
    probed.retain(|(found, _)| !found.as_ref().is_err_and(is_stall));

    let store = &mut state.borrow_mut().store;
    for (_, entry) in &probed {
        // A file of this boot may have come to have the same identity.
        if store.get(&entry.label.identity)?.is_none() {
            store.remove(&entry.label.identity);
        }
    }
    for (found, entry) in probed {
        let old = entry.label.identity;
        if let Ok(found) = found
            && (found.identity.inode, found.identity.generation) == (old.inode, old.generation)
        {
            let own = entry.label.own | found.matched;
            let label = Label { identity: found.identity, own, ..entry.label };
            labels.put(&label)?;
            store.put(Entry { label, ..entry });
        }
    }
    labels.recount()
}
