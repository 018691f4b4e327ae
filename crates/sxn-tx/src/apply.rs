//! Takes a journal's steps. A commit and its recovery are the same code.

use std::collections::HashSet;
use std::io;

use anyhow::{Context, Result};
use rustix::fs::{Mode, RenameFlags, chmod, renameat, renameat_with};
use rustix::io::Errno;
use sxn_api::text::shown;

use crate::content;
use crate::journal::{Attach, Detach, Rewrite, Steps};
use crate::node::{Cursor, Node};
use crate::salvage::{Salvage, mark_rewrite, mark_rewritten};

/// `stepped` is called after each step, and stops the work if it fails.
pub fn apply(
    steps: &Steps,
    root: &Node,
    store: &Node,
    salvage: &Salvage,
    mut stepped: impl FnMut() -> Result<()>,
) -> Result<()> {
    let mut real = Cursor::new(root);
    let mut moved = HashSet::new();
    if !steps.detach.is_empty() {
        moved.extend(steps.attach.iter().map(|step| &*step.stored));
    }
    for step in &steps.detach {
        let is_deleted = !moved.contains(&*step.stored);
        detach(step, &mut real, store, is_deleted, salvage)
            .with_context(|| format!("cannot take away {}", shown(&*step.path)))?;
        stepped()?;
    }
    let mut real = Cursor::new(root);
    let mut stored = Cursor::new(store);
    for step in &steps.attach {
        attach(step, &mut stored, &mut real, root, salvage)
            .with_context(|| format!("cannot put {} in place", shown(&*step.path)))?;
        stepped()?;
    }
    for step in &steps.rewrite {
        rewrite(step, store, &mut stored, &mut real, salvage)
            .with_context(|| format!("cannot write back {}", shown(&*step.path)))?;
        stepped()?;
    }
    for step in &steps.directories {
        let given = real.find(&step.path).and_then(|found| {
            found
                .filter(Node::is_directory)
                .map_or(Ok(()), |directory| step.attributes.give(&directory))
        });
        given.with_context(|| format!("cannot set the attributes of {}", shown(&*step.path)))?;
        stepped()?;
    }
    Ok(())
}

/// A directory can be back at its old path already. It is then taken away and put back once more.
fn detach(
    step: &Detach,
    real: &mut Cursor,
    store: &Node,
    is_deleted: bool,
    salvage: &Salvage,
) -> io::Result<()> {
    let Some((directory, name)) = real.locate(&step.path)? else { return Ok(()) };
    let Some(found) = directory.child(name)?.filter(|found| found.inode() == step.inode) else {
        return Ok(());
    };
    if is_deleted && salvage.is_due() && store.child(&*step.stored)?.is_none() {
        salvage.before_removal(&found, &step.path)?;
    }
    match renameat_with(directory, name, store, &*step.stored, RenameFlags::NOREPLACE) {
        Err(Errno::EXIST) => Ok(()),
        moved => Ok(moved?),
    }
}

fn attach(
    step: &Attach,
    stored: &mut Cursor,
    real: &mut Cursor,
    root: &Node,
    salvage: &Salvage,
) -> io::Result<()> {
    let Some((from, old)) = stored.locate(&step.stored)? else { return Ok(()) };
    if real.locate(&step.path)?.is_none() && from.child(old)?.is_some() {
        // Someone has removed a directory amid the commit, which must lose nothing by that.
        root.make_directories(step.path.parent().ok_or(Errno::INVAL)?)?;
    }
    let Some((to, new)) = real.locate(&step.path)? else { return Ok(()) };
    if salvage.is_due()
        && let Some(arrival) = from.child(old)?
    {
        salvage.before_arrival(&arrival, to, &step.path)?;
    }
    match renameat(from, old, to, new) {
        Err(Errno::NOENT) if from.child(old)?.is_none() => Ok(()),
        moved => Ok(moved?),
    }
}

/// The file that a step rewrites, by its real name if it still has that. The kernel tells of a
/// change only those who watch the directory through which it is made.
pub fn rewritten(step: &Rewrite, store: &Node, real: &mut Cursor) -> io::Result<Node> {
    let file = store.child(&*step.stored)?.ok_or(Errno::NOENT)?;
    let named = real.find(&step.path).ok().flatten();
    Ok(named.filter(|named| named.is(&file)).unwrap_or(file))
}

fn rewrite(
    step: &Rewrite,
    store: &Node,
    stored: &mut Cursor,
    real: &mut Cursor,
    salvage: &Salvage,
) -> io::Result<()> {
    if salvage.is_due()
        && let Ok(Some((directory, _))) = real.locate(&step.path)
    {
        let file = store.child(&*step.stored)?.ok_or(Errno::NOENT)?;
        salvage.restore_name(&file, directory, &step.path, store)?;
    }
    let file = rewritten(step, store, real)?;
    let wanted = &step.attributes;
    let Some(data) = &step.data else { return wanted.give(&file) };
    let data = stored.find(data)?.ok_or(Errno::NOENT)?;
    salvage.before_rewrite(&file, &data, &step.path)?;
    // Meanwhile it gives only the rights that it has both before and after.
    let mode = u32::from(file.stat.stx_mode) & 0o7777;
    let owners = (file.stat.stx_uid, file.stat.stx_gid);
    let common = if owners == (wanted.uid, wanted.gid) { mode & wanted.mode } else { 0 };
    if common != mode {
        chmod(file.link(), Mode::from_raw_mode(common))?;
    }
    content::overwrite_in_parts(&file, &data, || mark_rewrite(&data))?;
    wanted.give(&file)?;
    mark_rewritten(&data)
}
