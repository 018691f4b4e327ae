//! A commit, from the plan to the point after which it can only go forward, and on to its end.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, FallocateFlags, fallocate, linkat, renameat, syncfs};
use rustix::io::Errno;
use sxn_api::text::shown;
use sxn_api::tx::{Change, State, Transaction};

use crate::apply::{apply, rewritten};
use crate::attributes::unmark;
use crate::isolation::{Claim, Writes};
use crate::journal::{Journal, Name, Part, Steps, VERSION};
use crate::layout::Layer;
use crate::node::{Cursor, Node};
use crate::plan::trace::Trace;
use crate::plan::{Plan, Scope, Staging, plan};
use crate::protocol::Progress;
use crate::record::{APPLIED, JOURNAL, Record, Records};
use crate::salvage::{self, Salvage, Timing};
use crate::standing::carry_label;
use crate::store::{APPLYING, RESERVE};
use crate::{flags, publish, sys};
use sxn_host::mounts;

const DRAFT: &str = "journal.new";
/// For a directory that has to grow, and for each name in it.
const DIRECTORY_BYTES: u64 = 8192;
const NAME_BYTES: u64 = 128;
pub const SHORTEST_FENCE: Duration = Duration::from_secs(5);
const LONGEST_FENCE: Duration = Duration::from_secs(30);
const COPIED_PER_MILLISECOND: u64 = 20_000;

pub fn plans(
    layers: &[Layer],
    scope: Scope,
    records: &Records,
    progress: &mut Progress,
) -> Result<Vec<Plan>> {
    let mut fixed: Vec<PathBuf> = mounts::of("self")?.into_iter().map(|mount| mount.path).collect();
    fixed.extend(layers.iter().filter_map(|layer| layer.host_path.clone()));
    fixed.extend(records.path().canonicalize());
    let scope = Scope { fixed: &fixed, ..scope };
    progress.start("reading the changes", 0);
    let read = |layer: &Layer| {
        let plan = plan(layer, &scope, &mut || progress.step());
        plan.with_context(|| format!("cannot read the changes under {}", layer.show("".as_ref())))
    };
    layers.iter().map(read).collect()
}

fn stage(layer: &Layer, plan: &Plan, progress: &mut Progress) -> Result<()> {
    let room =
        DIRECTORY_BYTES * plan.steps.directories.len() as u64 + NAME_BYTES * plan.steps.count();
    let room = if layer.is_transient() { 0 } else { room };
    let reserve = File::create(layer.store.link().join(RESERVE))?;
    let mut stored = Cursor::new(&layer.store);
    for staging in &plan.staging {
        match staging {
            Staging::Extract(from, to) => {
                let (directory, name) = stored.locate(from)?.ok_or(Errno::NOENT)?;
                renameat(directory, name, &layer.store, to)?;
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
            Staging::AddFlags(path, more) => {
                flags::add(&stored.find(path)?.ok_or(Errno::NOENT)?, *more, &layer.store)?;
            }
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

/// Tells the transaction where others' files were saved on one filesystem, if any were.
pub fn find_saved(part: &Part, root: &Node, transaction: &mut Transaction) -> Result<()> {
    let saved = salvage::directory(&transaction.id);
    if root.descendant(&saved)?.is_some() {
        transaction.saved.insert(shown(part.root.join(saved)));
    }
    Ok(())
}

/// Takes one filesystem's steps.
pub fn roll_forward(
    part: &Part,
    root: &Node,
    store: &Node,
    timing: Timing,
    transaction: &mut Transaction,
    progress: &mut Progress,
) -> Result<()> {
    File::create(store.link().join(RESERVE))?;
    File::create(store.link().join(APPLYING))?;
    let salvage = Salvage::new(root, &transaction.id, &part.steps, timing);
    let applied = apply(&part.steps, root, store, &salvage, || {
        progress.step();
        Ok(())
    });
    if salvage.is_due() {
        find_saved(part, root, transaction)?;
    }
    applied?;
    Ok(fs::remove_file(store.link().join(APPLYING))?)
}

/// A commit that is staged, with its journal on the disk but not in place.
pub struct Staged {
    journal: Journal,
    /// The index of each of the journal's layers, and its trace.
    layers: Vec<usize>,
    traces: Vec<Trace>,
    pub writes: Writes,
    pub changes: Vec<Change>,
    copied: u64,
    _held: Vec<File>,
}

impl Staged {
    /// The plans have steps, and no obstacles.
    pub fn new(
        layers: &[Layer],
        plans: Vec<(&Layer, Plan)>,
        record: &mut Record,
        records: &Records,
        progress: &mut Progress,
    ) -> Result<Self> {
        let journal = Journal { version: VERSION, layers: Vec::new() };
        let mut staged = Self {
            journal,
            layers: Default::default(),
            traces: Default::default(),
            writes: Default::default(),
            changes: Default::default(),
            copied: Default::default(),
            _held: Default::default(),
        };
        if plans.is_empty() {
            return record.advance(State::Prepared).map(|()| staged);
        }
        if !record.no_sync {
            // Staging links real files, and only a record tells recovery to undo that.
            File::open(records.path())?.sync_all().context("cannot sync its record")?;
        }
        progress.start("preparing", plans.iter().map(|(_, plan)| plan.staging.len() as u64).sum());
        for (layer, plan) in plans {
            stage(layer, &plan, progress)
                .with_context(|| format!("cannot prepare {}", layer.show("".as_ref())))?;
            staged.journal.layers.push(Part {
                root: Name(layer.path().to_owned()),
                transient: layer.is_transient(),
                steps: plan.steps,
            });
            staged.layers.extend(layers.iter().position(|other| std::ptr::eq(other, layer)));
            staged.traces.push(plan.trace);
            staged.writes.changed.extend(plan.writes.changed);
            staged.writes.fenced.extend(plan.writes.fenced);
            staged.writes.touched.extend(plan.writes.touched);
            staged.changes.extend(plan.changes);
            staged.copied += plan.copied;
            staged._held.extend(plan.held);
        }
        record.advance(State::Prepared)?;
        records.write(record)?;
        staged.write_journal(layers, record, records, progress).map(|()| staged)
    }

    fn parts<'a>(&'a self, layers: &'a [Layer]) -> impl Iterator<Item = (&'a Layer, &'a Steps)> {
        self.layers
            .iter()
            .zip(&self.journal.layers)
            .map(|(index, part)| (&layers[*index], &part.steps))
    }

    fn sync(&self, layers: &[Layer]) -> rustix::io::Result<()> {
        self.parts(layers).try_for_each(|(layer, _)| syncfs(&layer.opened))
    }

    fn write_journal(
        &self,
        layers: &[Layer],
        record: &Record,
        records: &Records,
        progress: &mut Progress,
    ) -> Result<()> {
        let draft = File::create(records.file(&record.transaction.id, DRAFT)).and_then(|file| {
            let mut writer = BufWriter::new(&file);
            serde_json::to_writer(&mut writer, &self.journal)?;
            writer.flush().map(|()| drop(writer)).map(|()| file)
        });
        let draft = draft.context("cannot write the journal")?;
        if !record.no_sync {
            progress.start("syncing", 0);
            self.sync(layers).context("cannot sync the changes")?;
            let own = Node::new(draft.try_clone()?.into())?;
            if self.parts(layers).all(|(layer, _)| layer.root.device() != own.device()) {
                syncfs(draft).context("cannot sync the journal")?;
            }
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        self.layers.is_empty()
    }

    fn steps(&self) -> u64 {
        self.journal.layers.iter().map(|part| part.steps.count()).sum()
    }

    /// For how long readers wait for its steps at most.
    pub fn fence_time(&self) -> Duration {
        (SHORTEST_FENCE + self.work()).min(LONGEST_FENCE)
    }

    /// How long its steps take on a slow machine.
    fn work(&self) -> Duration {
        Duration::from_millis(self.steps() + self.copied / COPIED_PER_MILLISECOND)
    }

    /// Whether a name is missing between two of its steps, or a file half written.
    pub fn has_gaps(&self) -> bool {
        self.journal
            .layers
            .iter()
            .any(|part| !part.steps.detach.is_empty() || !part.steps.rewrite.is_empty())
    }

    /// This comes before the commit point, since recovery may run while no label is in the kernel.
    pub fn carry_labels(&self, layers: &[Layer]) -> Result<()> {
        for (layer, steps) in self.parts(layers) {
            let mut real = Cursor::new(&layer.root);
            let mut stored = Cursor::new(&layer.store);
            for step in &steps.rewrite {
                let Some(data) = &step.data else { continue };
                // The label is listed under the name by which it was given.
                let file = rewritten(step, &layer.store, &mut real)?;
                carry_label(&stored.find(data)?.ok_or(Errno::NOENT)?, &file)?;
            }
        }
        Ok(())
    }

    /// The commit point. After an error, the record's state says on which side of it that was.
    pub fn decide(&self, record: &mut Record, records: &Records) -> Result<()> {
        let placed = records.rename(record, DRAFT, JOURNAL);
        if fs::exists(records.file(&record.transaction.id, JOURNAL)).unwrap_or(true) {
            record.advance(State::Committed)?;
        }
        placed.context("cannot put the journal in place")?;
        records.write_or_log(record);
        Ok(())
    }

    pub fn apply(
        &self,
        layers: &[Layer],
        timing: Timing,
        transaction: &mut Transaction,
        progress: &mut Progress,
    ) -> Result<()> {
        progress.start("committing", self.steps());
        for (index, part) in self.layers.iter().zip(&self.journal.layers) {
            let layer = &layers[*index];
            roll_forward(part, &layer.root, &layer.store, timing, transaction, progress)
                .with_context(|| format!("under {}", layer.show("".as_ref())))?;
        }
        Ok(())
    }

    /// Comes after the steps, behind the fence. An undo gives files their old times.
    pub fn publish(&self, layers: &[Layer], claim: &Claim, is_undo: bool) {
        let parts = self.parts(layers).zip(&self.traces);
        let parts: Vec<_> = parts.map(|((layer, steps), trace)| (layer, steps, trace)).collect();
        if !is_undo {
            publish::advance_times(&parts, claim);
        }
        parts.into_iter().for_each(|(layer, _, trace)| publish::close_arrivals(layer, trace));
    }

    /// Waits for any of its filesystems that has been frozen since it was staged. The steps would
    /// wait too, but hold up other transactions.
    pub fn await_thaw(&self, layers: &[Layer]) -> Result<()> {
        for (layer, _) in self.parts(layers) {
            rustix::fs::chmod(layer.store.link(), rustix::fs::Mode::RWXU)?;
        }
        Ok(())
    }

    /// Until this has been done, recovery would take the steps again.
    pub fn retire(&self, layers: &[Layer], record: &mut Record, records: &Records) -> Result<()> {
        if !record.no_sync {
            self.sync(layers).context("cannot sync")?;
        }
        records.rename(record, JOURNAL, APPLIED).context("cannot retire the journal")?;
        record.advance(State::Applied)
    }
}
