//! Removes stores and old data. One that stays takes only space, and a later sweep removes it. So
//! errors are ignored here, and a filesystem that is frozen or hung is left out.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use sxn_host::mounts::{self, Mount};

use crate::layout::Layer;
use crate::node::Node;
use crate::packages::rescue;
use crate::record::Records;
use crate::undo::history::History;
use crate::watchdog::Watchdog;
use crate::{store, subvolumes};

/// All that a keeper or a recovery has on this machine.
pub struct Home {
    pub records: Records,
    pub history: History,
    pub watchdog: Watchdog,
}

/// A place where stores can be.
pub struct Root {
    mount: Mount,
    /// Without this, it is at the mount's path.
    node: Option<Arc<Node>>,
}

impl Root {
    pub fn of(layer: &Layer) -> io::Result<Self> {
        Ok(Self { mount: layer.mount.clone(), node: Some(layer.root.again()?.into()) })
    }
}

/// The mount that holds `path`, as if it began there.
fn part_of_mount(mounts: &[Mount], path: PathBuf) -> Option<Mount> {
    let holders = mounts.iter().filter(|mount| path.starts_with(&mount.path));
    let holder = holders.max_by_key(|mount| &mount.path)?;
    Some(Mount { path, ..holder.clone() })
}

impl Home {
    pub fn new(state_dir: &Path, run_dir: &Path) -> Result<Self> {
        Ok(Self {
            records: Records::new(state_dir),
            history: History::new(state_dir),
            watchdog: Watchdog::new(run_dir)?,
        })
    }

    /// Those of this machine, and `more`.
    pub fn roots<'a>(&self, more: impl Iterator<Item = &'a Path>) -> Result<Vec<Root>> {
        let mut all = mounts::of("self")?;
        all.retain(Mount::can_be_layer);
        let nested = subvolumes::nested(all.iter(), &mut self.watchdog.worker());
        all.extend(nested.into_iter().map(|nested| nested.mount).filter(Mount::can_be_layer));
        for path in more.map(Path::to_owned).chain(rescue::directory()) {
            if all.iter().all(|mount| mount.path != path) {
                all.extend(part_of_mount(&all, path));
            }
        }
        Ok(all.into_iter().map(|mount| Root { mount, node: None }).collect())
    }

    /// The one that has the logs which packages have removed.
    pub fn root_of_logs(&self) -> Result<Option<Root>> {
        let Ok(directory) = rescue::directory() else { return Ok(None) };
        let mount = part_of_mount(&mounts::of("self")?, directory);
        Ok(mount.map(|mount| Root { mount, node: None }))
    }

    pub fn on_each(
        &self,
        roots: &[Root],
        work: impl Fn(&Node) -> io::Result<()> + Clone + Send + 'static,
    ) {
        let mut worker = self.watchdog.worker();
        for Root { mount, node } in roots {
            let node = node.clone();
            let path = mount.path.clone();
            let work = work.clone();
            _ = worker.run(mount, move || match node {
                Some(node) => work(&node),
                None => work(&Node::at(&path)?),
            });
        }
    }

    /// Removes the stores that no open transaction has: a power cut can take a record, and can bring
    /// back the store of one that has ended. The caller holds the lock on all transactions.
    pub fn sweep_stores(&self) -> Result<()> {
        let mut open = self.records.ids()?;
        open.retain(|id| !self.records.read(id).is_ok_and(|record| record.ended));
        let sweep = move |root: &Node| store::sweep(root, |id| open.iter().any(|one| one == id));
        self.on_each(&self.roots(std::iter::empty())?, sweep);
        Ok(())
    }

    /// Removes the old data of the commits that can no longer be undone.
    pub fn sweep_old_data(&self, roots: &[Root]) -> Result<()> {
        let history = self.history.clone();
        let unwanted = move |root: &Node| -> io::Result<Vec<String>> {
            let ids = store::preserved(root)?.into_iter().filter(|id| {
                let is_root = |path: &PathBuf| Node::at(path).is_ok_and(|one| one.is(root));
                !history.has_manifest(id) || history.lost_roots(id).iter().any(is_root)
            });
            Ok(ids.map(|id| store::kept_name(&id)).collect())
        };
        let to_clear = unwanted.clone();
        self.on_each(roots, move |root| {
            to_clear(root)?.iter().try_for_each(|name| store::clear(root, name, false))
        });
        let _all = self.records.lock_all()?;
        self.on_each(roots, move |root| {
            unwanted(root)?.iter().try_for_each(|name| store::remove(root, name, false))
        });
        Ok(())
    }

    /// Removes the entries of transactions whose records a power cut has taken before their commit.
    /// The caller holds the lock on all transactions.
    pub fn sweep_history(&self) -> Result<()> {
        let open = self.records.ids()?;
        for id in self.history.ids()? {
            if !open.contains(&id) && !self.history.is_confirmed(&id) {
                self.history.remove(&id)?;
            }
        }
        Ok(())
    }
}
