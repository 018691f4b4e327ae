//! A commit, from the plan to the point after which it can only go forward, and on to its end.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use rustix::fs::{AtFlags, FallocateFlags, fallocate, linkat, renameat, syncfs};
use rustix::io::Errno;
use sxn_api::tx::State;

use crate::apply::apply;
use crate::attributes::unmark;
use crate::journal::{Journal, Name, Part, Steps, VERSION};
use crate::layout::Layer;
use crate::node::{Cursor, Node};
use crate::plan::{Plan, Scope, Staging, plan};
use crate::protocol::Progress;
use crate::record::{APPLIED, JOURNAL, Record, Records};
use crate::store::{APPLYING, RESERVE};
use crate::{mounts, sys};

const DRAFT: &str = "journal.new";
/// For a folder that has to grow, and for each name in it.
const FOLDER_BYTES: u64 = 8192;
const NAME_BYTES: u64 = 128;

pub fn plans(
    layers: &[Layer],
    record: &Record,
    records: &Records,
    with_text: bool,
    progress: &mut Progress,
) -> Result<Vec<Plan>> {
    let mut fixed: Vec<PathBuf> = mounts::of("self")?.into_iter().map(|mount| mount.path).collect();
    fixed.extend(records.path().canonicalize());
    let scope = Scope { began: record.transaction.began, fixed: &fixed, with_text };
    progress.start("reading the changes", 0);
    let read = |layer: &Layer| {
        let plan = plan(layer, &scope, &mut || progress.step());
        plan.with_context(|| format!("cannot read the changes under {}", layer.show("".as_ref())))
    };
    layers.iter().map(read).collect()
}

fn stage(layer: &Layer, plan: &Plan, progress: &mut Progress) -> Result<()> {
    let room = FOLDER_BYTES * plan.steps.folders.len() as u64 + NAME_BYTES * plan.steps.count();
    let room = if layer.mount.kind == "tmpfs" { 0 } else { room };
    let (reserve, mut stored) =
        (File::create(layer.store.link().join(RESERVE))?, Cursor::new(&layer.store));
    for staging in &plan.staging {
        match staging {
            Staging::Extract(from, to) => {
                let (folder, name) = stored.locate(from)?.ok_or(Errno::NOENT)?;
                renameat(folder, name, &layer.store, to)?;
            }
            Staging::Link(origin, name) => {
                linkat(
                    sys::open_origin(&layer.opened, origin)?,
                    "",
                    &layer.store,
                    name,
                    AtFlags::EMPTY_PATH,
                )?;
            }
            Staging::Unmark(path) => unmark(&stored.find(path)?.ok_or(Errno::NOENT)?)?,
        }
        progress.step();
    }
    if plan.bytes + room != 0 {
        let bytes = plan.bytes + room;
        fallocate(reserve, FallocateFlags::empty(), 0, bytes)
            .with_context(|| format!("it needs another {} KiB", bytes.div_ceil(1024)))?;
    }
    Ok(())
}

/// Takes one filesystem's steps, and has them reach the disk.
pub fn roll_forward(
    steps: &Steps,
    root: &Node,
    store: &Node,
    sync: Option<&File>,
    progress: &mut Progress,
) -> Result<()> {
    File::create(store.link().join(RESERVE))?;
    File::create(store.link().join(APPLYING))?;
    apply(steps, root, store, || {
        progress.step();
        Ok(())
    })?;
    fs::remove_file(store.link().join(APPLYING))?;
    sync.map_or(Ok(()), syncfs).context("cannot sync")
}

/// The caller holds the lock on all transactions. After an error, the record's state says on which
/// side of the commit point that was.
pub fn commit(
    layers: &[Layer],
    record: &mut Record,
    records: &Records,
    progress: &mut Progress,
) -> Result<()> {
    let plans = plans(layers, record, records, false, progress)?;
    record.transaction.changes = plans.iter().flat_map(|plan| &plan.changes).collect();
    if let Some(obstacle) =
        plans.iter().flat_map(|plan| &plan.obstacles).min_by_key(|one| one.is_conflict)
    {
        return Err(anyhow!(obstacle.clone()));
    }
    let (layers, plans): (Vec<_>, Vec<_>) =
        layers.iter().zip(plans).filter(|(_, plan)| plan.steps.count() != 0).unzip();
    if !record.no_sync && !plans.is_empty() {
        // Staging links real files, and only a record tells recovery to undo that.
        File::open(records.path())?.sync_all().context("cannot sync its record")?;
    }
    progress.start("preparing", plans.iter().map(|plan| plan.staging.len() as u64).sum());
    let (mut parts, mut held) = (Vec::new(), Vec::new());
    for (layer, plan) in layers.iter().zip(plans) {
        stage(layer, &plan, progress)
            .with_context(|| format!("cannot prepare {}", layer.show("".as_ref())))?;
        held.extend(plan.held);
        let root = Name(layer.host_path.clone().unwrap_or(layer.mount.path.clone()));
        parts.push(Part { root, transient: layer.mount.kind == "tmpfs", steps: plan.steps });
    }
    record.advance(State::Prepared)?;
    records.write(record)?;
    if parts.is_empty() {
        return record.advance(State::Committed).and_then(|()| record.advance(State::Applied));
    }

    let journal = Journal { version: VERSION, layers: parts };
    let (id, syncs) = (record.transaction.id.clone(), !record.no_sync);
    let draft = File::create(records.file(&id, DRAFT)).and_then(|file| {
        let mut writer = BufWriter::new(&file);
        serde_json::to_writer(&mut writer, &journal)?;
        writer.flush().map(|()| drop(writer)).map(|()| file)
    });
    let draft = draft.context("cannot write the journal")?;
    if syncs {
        progress.start("syncing", 0);
        layers
            .iter()
            .try_for_each(|layer| syncfs(&layer.opened))
            .context("cannot sync the changes")?;
        let own = Node::new(draft.try_clone()?.into())?;
        if layers.iter().all(|layer| layer.root.device() != own.device()) {
            syncfs(draft).context("cannot sync the journal")?;
        }
    }
    let placed = records.rename(record, DRAFT, JOURNAL);
    if fs::exists(records.file(&id, JOURNAL)).unwrap_or(true) {
        record.advance(State::Committed)?;
    }
    placed.context("cannot put the journal in place")?;
    _ = records.write(record);

    progress.start("committing", journal.layers.iter().map(|part| part.steps.count()).sum());
    for (layer, part) in layers.iter().zip(&journal.layers) {
        roll_forward(
            &part.steps,
            &layer.root,
            &layer.store,
            syncs.then_some(&layer.opened),
            progress,
        )
        .with_context(|| format!("under {}", layer.show("".as_ref())))?;
    }
    records.rename(record, JOURNAL, APPLIED).context("cannot retire the journal")?;
    record.advance(State::Applied)
}
