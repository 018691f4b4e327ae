//! A transaction's room on one filesystem: `.sxn-tx/ID` under the layer's root, for root alone.

use std::io;
use std::path::Path;

use rustix::fs::{AtFlags, FileType, Mode, OFlags, mkdirat, mknodat, renameat, syncfs, unlinkat};
use rustix::io::Errno;
use sxn_common::tx::STORES;

use crate::attributes::{Attributes, set_times};
use crate::node::{Node, moment};
use crate::salvage::SAVED_PREFIX;

pub const UPPER: &str = "upper";
pub const WORK: &str = "work";
/// Holds space for the commit.
pub const RESERVE: &str = "reserve";
/// Exists while the steps are being taken. Such a store may belong to another machine's journal.
pub const APPLYING: &str = "applying";
/// Recovery has taken all steps here and synced them, while it waits for another filesystem.
pub const FINISHED: &str = "finished";

/// Holds the old data that an undo needs. After the commit it lies beside the stores, under
/// [`kept_name`].
pub const KEPT: &str = "kept";
const KEPT_PREFIX: &str = "undo-";

pub fn kept_name(id: &str) -> String {
    format!("{KEPT_PREFIX}{id}")
}

/// Keeps the stores' coming and going out of the root's times.
fn unnoticed(root: &Node, change: impl FnOnce() -> rustix::io::Result<()>) -> io::Result<()> {
    let before = root.again()?.stat;
    change()?;
    set_times(root, [before.stx_atime, before.stx_mtime].map(moment))
}

fn stores(root: &Node) -> io::Result<Option<Node>> {
    let is_own = |node: &Node| {
        node.is_directory() && node.stat.stx_uid == 0 && node.stat.stx_mode & 0o022 == 0
    };
    Ok(root.child(STORES)?.filter(is_own))
}

pub fn find(root: &Node, id: &str) -> io::Result<Option<Node>> {
    stores(root)?.map_or(Ok(None), |stores| stores.child(id))
}

/// The caller holds the lock on all transactions.
pub fn create(root: &Node, id: &str) -> io::Result<Node> {
    let stores = match stores(root)? {
        Some(stores) => stores,
        None => {
            unnoticed(root, || {
                // In a directory such as /tmp, anyone can take the name.
                _ = renameat(root, STORES, root, format!("{STORES}.foreign-{id}"));
                mkdirat(root, STORES, Mode::RWXU)
            })?;
            stores(root)?.ok_or(Errno::EXIST)?
        }
    };
    if stores.stat.stx_mode & 0o7777 != 0o700 {
        rustix::fs::chmod(stores.link(), Mode::RWXU)?;
    }
    mkdirat(&stores, id, Mode::RWXU)?;
    let store = stores.child(id)?.ok_or(Errno::NOENT)?;
    [UPPER, WORK].into_iter().try_for_each(|name| mkdirat(&store, name, Mode::RWXU))?;
    // It is the view's root, and must look like the real one without the stores.
    let upper = store.child(UPPER)?.ok_or(Errno::NOENT)?;
    mknodat(&upper, STORES, FileType::CharacterDevice, Mode::empty(), 0)?;
    Attributes::of(&root.again()?)?.give(&upper)?;
    Ok(store)
}

/// Takes what an undo needs out of a store that is about to be removed.
pub fn preserve(root: &Node, id: &str) -> io::Result<()> {
    let Some(stores) = stores(root)? else { return Ok(()) };
    let kept = Path::new(id).join(KEPT);
    // Even a rename that finds nothing waits for a filesystem that is frozen.
    if stores.descendant(&kept)?.is_some() {
        renameat(&stores, kept, &stores, kept_name(id))?;
    }
    Ok(())
}

/// The commits whose old data is on this filesystem.
pub fn preserved(root: &Node) -> io::Result<Vec<String>> {
    let Some(stores) = stores(root)? else { return Ok(Vec::new()) };
    let names = stores.names()?;
    let ids = names.iter().filter_map(|name| name.to_str()?.strip_prefix(KEPT_PREFIX));
    Ok(ids.map(str::to_owned).collect())
}

/// Empties `directory`, and moves what lies too deep for that up into `store`. Gives whether it
/// did.
fn empty(directory: &Node, store: &Node, depth: usize) -> io::Result<bool> {
    const DEEPEST: usize = 200;
    let mut has_moved = false;
    for name in directory.names()? {
        match unlinkat(directory, &name, AtFlags::empty()) {
            Err(Errno::ISDIR) => {}
            removed => {
                removed?;
                continue;
            }
        }
        let child =
            directory.child(&name)?.filter(|child| child.stat.stx_mnt_id == store.stat.stx_mnt_id);
        let child = child.ok_or(Errno::BUSY)?;
        if depth == DEEPEST {
            renameat(directory, &name, store, format!("deep-{}", child.inode()))?;
            has_moved = true;
        } else {
            has_moved |= empty(&child, store, depth + 1)?;
            unlinkat(directory, &name, AtFlags::REMOVEDIR)?;
        }
    }
    Ok(has_moved)
}

/// For a commit that turns out to have no undo.
pub fn discard_kept(store: &Node) -> io::Result<()> {
    if let Some(kept) = store.child(KEPT)? {
        empty(&kept, store, 0)?;
        unlinkat(store, KEPT, AtFlags::REMOVEDIR)?;
    }
    Ok(())
}

/// The slow part of [`remove`], which needs no lock.
pub fn clear(root: &Node, id: &str, syncs: bool) -> io::Result<()> {
    let Some(store) = find(root, id)? else { return Ok(()) };
    let was_staged = store.child(RESERVE)?.is_some();
    while empty(&store, &store, 0)? {}
    // It had links to real files, which must not come back once its record has gone.
    if was_staged && syncs {
        syncfs(root.open(OFlags::RDONLY)?)?;
    }
    Ok(())
}

/// The caller holds the lock on all transactions.
pub fn remove(root: &Node, id: &str, syncs: bool) -> io::Result<()> {
    let Some(stores) = stores(root)? else { return Ok(()) };
    if stores.child(id)?.is_some() && unlinkat(&stores, id, AtFlags::REMOVEDIR).is_err() {
        clear(root, id, syncs)?;
        unlinkat(&stores, id, AtFlags::REMOVEDIR)?;
    }
    _ = unnoticed(root, || unlinkat(root, STORES, AtFlags::REMOVEDIR));
    Ok(())
}

/// Removes the stores of transactions that are not open.
pub fn sweep(root: &Node, is_open: impl Fn(&str) -> bool) -> io::Result<()> {
    let Some(stores) = stores(root)? else { return Ok(()) };
    for id in stores.names()?.iter().filter_map(|name| name.to_str()).filter(|id| !is_open(id)) {
        if !id.starts_with(KEPT_PREFIX)
            && !id.starts_with(SAVED_PREFIX)
            && stores.descendant(&Path::new(id).join(APPLYING))?.is_none()
        {
            preserve(root, id)?;
            remove(root, id, true)?;
        }
    }
    Ok(())
}
