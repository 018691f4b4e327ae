//! The kernel's labels and taints. Any of the daemon's threads can use them.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use aya::maps::{Array, HashMap, MapData, MapError};
use bytemuck::{Pod, cast};
use nix::unistd::gettid;
use sxn_common::NO_USER;
use sxn_common::btrfs::Origin;
use sxn_common::secrets::pair::{Pair, State};
use sxn_common::secrets::{
    Identity, Label, Object as Kind, Probe, Taint, Usage, Word, filter_place,
};
use sxn_common::tx::keys;
use sxn_host::{hashes, secrets};

use crate::bpf::mapped::Mapped;
use crate::bpf::object::Object;
use crate::bpf::tables::open;
use crate::stall::{self, RemoteMounts, lock};

/// The key of an entry that says that the stored labels are in the map. The filter's first bit says
/// the same.
const FILLED: u64 = 0;

type Table<K, const BYTES: usize> = Mutex<HashMap<MapData, K, [u8; BYTES]>>;

pub struct Labels {
    labels: Table<u64, { size_of::<Label>() }>,
    taints: Table<u32, { size_of::<Taint>() }>,
    usage: Table<u32, { size_of::<Usage>() }>,
    probes: Table<u32, { size_of::<Probe>() }>,
    origins: Table<u64, { size_of::<Origin>() }>,
    filter: Mapped<AtomicU64>,
    pub pairs: Mapped<Pair<AtomicU64>>,
    words: Mutex<Array<MapData, u64>>,
    seed: u64,
    /// The id of the programs that answer probes.
    instance: u64,
}

fn all<K: aya::Pod, V: Pod, const BYTES: usize>(table: &Table<K, BYTES>) -> Vec<(K, V)> {
    // An entry can go between the listing of its key and its lookup.
    lock(table).iter().flatten().map(|(key, value)| (key, cast(value))).collect()
}

/// Gives whether the entry was there.
fn remove<K: aya::Pod, const BYTES: usize>(table: &Table<K, BYTES>, key: K) -> Result<bool> {
    match lock(table).remove(&key) {
        Ok(()) => Ok(true),
        Err(MapError::SyscallError(error)) if error.io_error.kind() == io::ErrorKind::NotFound => {
            Ok(false)
        }
        Err(error) => Err(error.into()),
    }
}

impl Labels {
    /// Also tells the programs which process the daemon is.
    pub fn open(object: &Object, instance: u64) -> Result<Self> {
        let labels = Self {
            labels: Mutex::new(open(object.pin("LABELS_V1")?)?),
            taints: Mutex::new(open(object.pin("TAINTS_V1")?)?),
            usage: Mutex::new(open(object.pin("USAGE_V1")?)?),
            probes: Mutex::new(open(object.pin("PROBES_V1")?)?),
            origins: Mutex::new(open(object.pin("ORIGINS_V1")?)?),
            filter: Mapped::open(object.pin("LABEL_SIEVE_V1")?)?,
            pairs: Mapped::open(object.pin("PAIRS_V1")?)?,
            words: Mutex::new(open(object.pin("SECRET_WORDS_V1")?)?),
            seed: object.seed,
            instance,
        };
        for (thread, _) in all::<_, Probe, _>(&labels.probes) {
            remove(&labels.probes, thread)?;
        }
        labels.set_word(Word::Daemon, std::process::id().into())?;
        labels.drop_taint(std::process::id())?;
        Ok(labels)
    }

    pub fn word(&self, word: Word) -> Result<u64> {
        Ok(lock(&self.words).get(&(word as u32), 0)?)
    }

    pub fn set_word(&self, word: Word, value: u64) -> Result<()> {
        Ok(lock(&self.words).set(word as u32, value, 0)?)
    }

    /// After a change of patterns. It is far from what any rename meanwhile can make of the old
    /// value.
    pub fn forget_directories(&self) -> Result<()> {
        self.set_word(Word::DirectoryEpoch, self.word(Word::DirectoryEpoch)? + (1 << 16))
    }

    pub fn key(&self, identity: &Identity) -> u64 {
        identity.key(self.seed)
    }

    pub fn get(&self, identity: &Identity) -> Option<Label> {
        self.by_key(self.key(identity))
    }

    pub fn by_key(&self, key: u64) -> Option<Label> {
        lock(&self.labels).get(&key, 0).ok().map(cast)
    }

    /// Those on files, pipes and sockets.
    pub fn all(&self) -> impl Iterator<Item = Label> {
        let is_label =
            |(key, label): &(u64, Label)| *key != FILLED && label.object != Kind::Name as u32;
        all(&self.labels).into_iter().filter(is_label).map(|(_, label)| label)
    }

    pub fn files(&self) -> impl Iterator<Item = Label> {
        self.all().filter(|label| label.object == Kind::File as u32)
    }

    fn put_at(&self, key: u64, label: &Label) -> Result<()> {
        if label.own | label.derived.policies == 0 {
            remove(&self.labels, key)?;
            return Ok(());
        }
        let (place, bit) = filter_place(label.identity.inode, label.identity.generation);
        self.filter[place as usize].fetch_or(bit, Ordering::SeqCst);
        let inserted = hashes::put(&mut lock(&self.labels), key, cast(*label));
        inserted.context("the kernel has no room for another label")
    }

    /// One with no policy is removed. [`Self::recount`] has to follow.
    pub fn put(&self, label: &Label) -> Result<()> {
        self.put_at(self.key(&label.identity), label)
    }

    /// [`Self::recount`] has to follow.
    pub fn remove(&self, identity: &Identity) -> Result<()> {
        remove(&self.labels, self.key(identity))?;
        Ok(())
    }

    /// Whatever gets this name in `directory` becomes a secret of `policies`, which may be none.
    pub fn put_name(&self, directory: &Identity, name: &[u8], policies: u64) -> Result<()> {
        let label = Label { own: policies, object: Kind::Name as u32, ..Label::default() };
        self.put_at(keys::name(self.key(directory), name), &label)?;
        self.set_word(Word::HasNames, 1)
    }

    /// Gives new maps the `stored` labels. Those that have been in use know better than the store.
    pub fn fill(&self, stored: &[Label]) -> Result<()> {
        if self.by_key(FILLED).is_some() && self.filter[0].load(Ordering::SeqCst) & 1 != 0 {
            return Ok(());
        }
        stored.iter().try_for_each(|label| self.put(label))?;
        self.recount()?;
        self.filter[0].fetch_or(1, Ordering::SeqCst);
        Ok(hashes::put(&mut lock(&self.labels), FILLED, [0; _])?)
    }

    pub fn origin(&self, snapshot: u64) -> Option<Origin> {
        lock(&self.origins).get(&snapshot, 0).ok().map(cast)
    }

    pub fn origins(&self) -> Vec<(u64, Origin)> {
        all(&self.origins)
    }

    pub fn put_origins(&self, origins: &[(u64, Origin)]) -> Result<()> {
        for (snapshot, origin) in origins {
            lock(&self.origins).insert(snapshot, cast::<_, [u8; _]>(*origin), 0)?;
        }
        Ok(())
    }

    pub fn taint(&self, pid: u32) -> Option<Taint> {
        lock(&self.taints).get(&pid, 0).ok().map(cast)
    }

    /// By pid.
    pub fn taints(&self) -> Vec<(u32, Taint)> {
        all(&self.taints)
    }

    /// Takes some policies off a process's taint. [`Self::recount`] has to follow.
    pub fn lift_taint(&self, pid: u32, policies: u64) -> Result<()> {
        const ONLY_IF_THERE: u64 = 2;
        let Some(mut taint) = self.taint(pid) else { return Ok(()) };
        taint.mark.policies &= !policies;
        if taint.mark.policies == 0 {
            self.drop_taint(pid)?;
            // A twin would only slow it down.
            for pair in
                self.pairs.iter().filter(|pair| pair.pid.load(Ordering::SeqCst) == u64::from(pid))
            {
                let [paired, diverged] = [State::Paired, State::Diverged].map(|state| state as u64);
                _ = pair.state.compare_exchange(
                    paired,
                    diverged,
                    Ordering::SeqCst,
                    Ordering::SeqCst,
                );
            }
        } else {
            // The process may have ended.
            _ = lock(&self.taints).insert(pid, cast::<_, [u8; _]>(taint), ONLY_IF_THERE);
        }
        Ok(())
    }

    /// Gives whether the process had any.
    pub fn drop_taint(&self, pid: u32) -> Result<bool> {
        remove(&self.taints, pid)
    }

    /// Brings the quotas up to date with what the daemon has changed.
    pub fn recount(&self) -> Result<()> {
        let mut counts = BTreeMap::<u32, Usage>::new();
        for (account, _) in all::<_, Usage, _>(&self.usage) {
            counts.insert(account, Usage::default());
        }
        let mut count = |account: u32, add: fn(&mut Usage)| {
            add(counts.entry(account).or_default());
            if account != 0 {
                add(counts.entry(NO_USER).or_default());
            }
        };
        for (_, Label { account, .. }) in all(&self.labels) {
            count(account, |usage| usage.labels += 1);
        }
        for (_, Taint { account, .. }) in all(&self.taints) {
            count(account as u32, |usage| usage.taints += 1);
        }
        for (account, usage) in counts {
            hashes::put(&mut lock(&self.usage), account, cast(usage))?;
        }
        Ok(())
    }

    fn ask(&self, add: u64, open: impl FnOnce() -> io::Result<()>) -> Result<Probe> {
        let thread = gettid().as_raw() as u32;
        let question = Probe { instance: self.instance, add, ..Probe::default() };
        hashes::put(&mut lock(&self.probes), thread, cast(question))?;
        let opened = open();
        let answer = lock(&self.probes).get(&thread, 0);
        remove(&self.probes, thread)?;
        opened?;
        let answer: Probe = cast(answer?);
        ensure!(answer.identity != Identity::default(), "the kernel has not looked at it");
        Ok(answer)
    }

    /// Succeeds if these very programs answer.
    pub fn prove(&self) -> Result<()> {
        self.ask(0, || secrets::probe("/".as_ref()))
            .context("a test open was not refused by them")?;
        Ok(())
    }

    /// Has the kernel look at a file or directory. It labels a file as the policies say, and with
    /// `add`. Not for the main thread.
    pub fn probe(self: &Arc<Self>, path: &Path, add: u64, mounts: &RemoteMounts) -> Result<Probe> {
        let labels = self.clone();
        let owned = path.to_owned();
        mounts.limit_if_remote(path, move || labels.ask(add, || secrets::probe(&owned)))?
    }

    /// The same for a path that a policy names, and that has links in it.
    pub fn probe_through_links(
        self: &Arc<Self>,
        path: &Path,
        mounts: &RemoteMounts,
    ) -> Result<Probe> {
        let labels = self.clone();
        let owned = path.to_owned();
        let ask = move || labels.ask(0, || secrets::probe_through_links(&owned));
        mounts.limit(path, stall::TIMEOUT, ask)?
    }
}
