//! Saves the logs that a package's purge removes, so that an abort or an undo can put them back.
//! They are passed through, and a service does not start without its directory there.
//!
//! The log directory has a store of its own for this, which holds links to them under their paths.

use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Mode, RenameFlags, linkat, mkdirat, renameat_with};
use rustix::io::Errno;
use sxn_common::tx::STORES;
use sxn_host::journal::{Priority, log};
use sxn_host::mounts;

use crate::attributes::Attributes;
use crate::node::Node;
use crate::store::{self, KEPT};

/// apt replaces a file here in every run.
const APTS_OWN: &str = "apt/eipp.log.xz";

pub fn directory() -> io::Result<PathBuf> {
    Path::new("/var/log").canonicalize()
}

/// The path within the log directory, from one that goes from the root of a filesystem.
fn within<'a>(logs: &Node, device: u32, path: &'a Path) -> io::Result<Option<&'a Path>> {
    let holder = mounts::of("self")?.into_iter().find(|mount| mount.id == logs.stat.stx_mnt_id);
    let Some(holder) = holder.filter(|mount| mount.superblock() == device) else { return Ok(None) };
    let directory = directory()?;
    let way = directory.strip_prefix(&holder.path).map_err(io::Error::other)?;
    let path = path.strip_prefix(holder.part.join(way)).ok();
    Ok(path.filter(|path| *path != Path::new(APTS_OWN) && !path.starts_with(STORES)))
}

/// Gives the directory with that name, and whether it is new.
fn make_directory(parent: &Node, name: &Path) -> io::Result<(Node, bool)> {
    let is_new = match mkdirat(parent, name, Mode::RWXU) {
        Err(Errno::EXIST) => false,
        made => made.map(|()| true)?,
    };
    Ok((parent.child(name)?.ok_or(Errno::NOENT)?, is_new))
}

/// Comes before a member removes something real. Gives how many bytes it has saved.
pub fn save(id: &str, device: u32, path: &Path) -> io::Result<u64> {
    let logs = Node::at(&directory()?)?;
    let Some(path) = within(&logs, device, path)? else { return Ok(0) };
    let store = store::find(&logs, id)?.map_or_else(|| store::create(&logs, id), Ok)?;
    let (mut saved, _) = make_directory(&store, KEPT.as_ref())?;
    let mut real = logs;
    for name in path {
        let Some(next) = real.child(name)? else { return Ok(0) };
        real = next;
        if !real.is_directory() {
            return match linkat(&real, "", &saved, name, AtFlags::EMPTY_PATH) {
                // The first that had this name is the one from before the transaction.
                Err(Errno::EXIST) => Ok(0),
                linked => Ok(linked.map(|()| real.stat.stx_blocks * 512)?),
            };
        }
        let is_new;
        (saved, is_new) = make_directory(&saved, name.as_ref())?;
        if is_new {
            Attributes::of(&real)?.give(&saved)?;
        }
    }
    Ok(0)
}

/// A log whose name another has taken comes back beside that.
fn merge(saved: &Node, real: &Node, id: &str) -> io::Result<()> {
    for name in saved.names()? {
        let Some(old) = saved.child(&name)? else { continue };
        let mut target = name.clone();
        match real.child(&name)? {
            Some(found) if found.is(&old) => continue,
            Some(found) if found.is_directory() && old.is_directory() => {
                merge(&old, &found, id)?;
                continue;
            }
            Some(_) => target.push(format!(".before-{id}")),
            None => {}
        }
        renameat_with(saved, &name, real, target, RenameFlags::NOREPLACE)?;
    }
    Ok(())
}

fn put_back(id: &str) -> io::Result<()> {
    let logs = Node::at(&directory()?)?;
    let saved = match store::find(&logs, id)? {
        Some(open) => open.child(KEPT)?,
        None => store::find(&logs, &store::kept_name(id))?,
    };
    saved.map_or(Ok(()), |saved| merge(&saved, &logs, id))
}

/// For a transaction that is aborted or undone. This can be done again.
pub fn restore(id: &str) {
    if let Err(error) = put_back(id) {
        log(
            Priority::Warning,
            &format!("sxnd: cannot restore the logs that {id} removed: {error}"),
        );
    }
}
