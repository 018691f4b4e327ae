//! The kernel's steps: how each label and taint came to be.

use std::collections::BTreeMap;
use std::rc::Rc;

use anyhow::Result;
use sxn_api::event::unit_of;
use sxn_api::secrets::{Hop, Reader, Trail};
use sxn_api::text::{escape, printable};
use sxn_common::secrets::{Deed, Identity, Label, Mark, Object, Step, traits};
use sxn_host::clock;

use super::labels::Labels;
use super::relics;
use super::rows::Entry;
use super::store::Store;
use crate::events::object_name;

/// The latest steps whose trails are remembered, and the hops that one trail keeps.
const TRAILS: usize = 2048;
const HOPS: usize = 16;
/// So many renames can wait to be looked at.
const RENAMES: usize = 4096;

/// A file that was about to get a new path.
pub struct Rename {
    pub identity: Identity,
    pub path: String,
}

#[derive(Default)]
pub struct Trails {
    /// By the step's id.
    latest: BTreeMap<u64, Rc<Trail>>,
    pub renames: Vec<Rename>,
    pub relics: relics::Tally,
}

struct Parsed {
    step: Step,
    deed: Deed,
    path: String,
    process: Reader,
}

fn parse(bytes: &[u8]) -> Option<Parsed> {
    let (step, texts) = bytes.split_at_checked(size_of::<Step>())?;
    let step: Step = bytemuck::pod_read_unaligned(step);
    let (path, texts) = texts.split_at_checked(step.path_bytes as usize)?;
    let (program, texts) = texts.split_at_checked(step.program_bytes as usize)?;
    let deed = Deed::from_number(step.deed)?;
    let mut process = Reader { uid: step.uid, exe: escape(program), ..Reader::default() };
    if let Some(end) = texts.iter().position(|byte| *byte == 0) {
        let (found, group) = texts[end + 1..].split_first()?;
        process.script = (end != 0).then(|| escape(&texts[..end]));
        process.runs_script = found & traits::RUNS_SCRIPT != 0;
        process.in_container = found & traits::IN_CONTAINER != 0;
        process.unit = unit_of(&printable(group)).map(str::to_owned);
    }
    Some(Parsed { step, deed, path: escape(path), process })
}

impl Trails {
    /// The way that `mark` has come. Where that is forgotten, it is the way of the file that it
    /// began with.
    pub fn of(&self, mark: &Mark, labels: &Labels, store: &mut Store) -> Option<Trail> {
        if let Some(trail) = self.latest.get(&mark.step) {
            return Some(Trail::clone(trail));
        }
        // The store notes its own failures, and a trail only explains.
        let entry = store.get(&labels.by_key(mark.secret)?.identity).ok()??;
        match entry.trail {
            Some(trail) if entry.label.own == 0 => Some(trail),
            _ => Some(Trail { secret: entry.path, ..Trail::default() }),
        }
    }

    /// Adds a read or a write to the trail that it goes on from.
    fn extend(&mut self, parsed: &Parsed, labels: &Labels, store: &mut Store) -> Trail {
        let Parsed { step, deed, path, process } = parsed;
        let object = object_name(step.object, step.identity.inode, path);
        let mut trail = Trail::default();
        if step.from.policies != 0
            && let Some(before) = self.of(&step.from, labels, store)
        {
            trail = before;
        } else if *deed == Deed::Read {
            // A policy's own secret goes by the name under which it was read.
            trail.secret = object.clone();
        }
        if trail.hops.len() == HOPS {
            trail.hops.remove(1);
            trail.omitted += 1;
        }
        trail.hops.push(Hop {
            time: clock::timestamp(step.time),
            pid: step.pid,
            process: process.clone(),
            deed: deed.word().into(),
            object,
        });
        self.latest.insert(step.id, trail.clone().into());
        if self.latest.len() > TRAILS {
            self.latest.pop_first();
        }
        trail
    }

    /// Remembers a step, and puts the label that it is about into the store. After an error the
    /// step can be taken again.
    pub fn take(&mut self, bytes: &[u8], labels: &Labels, store: &mut Store) -> Result<()> {
        let Some(parsed) = parse(bytes) else { return Ok(()) };
        if parsed.deed == Deed::Traced {
            let snapshot = parsed.step.identity.filesystem;
            if let Some(origin) = labels.origin(snapshot) {
                store.put_origin(snapshot, origin);
            }
            return Ok(());
        }
        if parsed.deed == Deed::Destroyed {
            let Identity { filesystem, generation, .. } = parsed.step.identity;
            self.relics.add(relics::bury(filesystem, generation, labels, store)?);
            return Ok(());
        }
        let mut trail = None;
        if matches!(parsed.deed, Deed::Read | Deed::Wrote) {
            trail = Some(self.extend(&parsed, labels, store));
        }
        let Parsed { step, deed, path, .. } = parsed;
        let is_memory = deed == Deed::Wrote && path.is_empty();
        if deed == Deed::Read
            || step.object != Object::File as u32
            || is_memory
            || store.is_overfull()
        {
            return Ok(());
        }
        let identity = step.identity;
        let Some(label) = labels.get(&identity) else {
            store.remove(&identity);
            return Ok(());
        };
        let label = Label { identity, ..label };
        let mut entry = Entry { label, ..store.get(&identity)?.unwrap_or_default() };
        match deed {
            Deed::Matched => {
                let mut names: Vec<_> = entry.names().filter(|name| *name != path).collect();
                names.push(&path);
                entry.named = Some(names.join("\n"));
                entry.path = path;
            }
            Deed::Wrote => {
                entry.trail = trail;
                entry.path = path;
            }
            Deed::Inherited => {
                if let Some(source) = labels.by_key(step.from.secret)
                    && let Some(Entry { named, trail, .. }) = store.get(&source.identity)?
                {
                    entry.named = named;
                    entry.trail = trail;
                }
                entry.path = path;
            }
            Deed::Preserved => {
                entry = Entry { label, ..store.get(&identity.file())?.unwrap_or(entry) };
                self.relics.add(1);
            }
            Deed::Moved if self.renames.len() < RENAMES => {
                self.renames.push(Rename { identity, path });
            }
            _ => {}
        }
        store.put(entry);
        Ok(())
    }
}
