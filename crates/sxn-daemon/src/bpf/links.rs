//! One directory of attached programs. The daemon holds each link as well as pinning it, so neither a
//! removed pin nor a dead daemon detaches anything.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::programs::links::FdLink;
use aya::programs::{ProgramFd, loaded_programs};
use sxn_common::hooks::{Attachment, Hook};
use sxn_host::links;
use sxn_host::pins::{self, gone};

use super::object::Fit;
use super::programs;

pub struct Links {
    pub folder: PathBuf,
    /// By the name of the pin.
    links: BTreeMap<String, FdLink>,
    /// The programs that the kernel may skip, by the same names.
    skippable: BTreeMap<String, ProgramFd>,
}

fn is_skippable(name: &str) -> bool {
    let tracing = [Attachment::Fentry, Attachment::Fexit, Attachment::Tracepoint];
    tracing.iter().any(|kind| name.starts_with(kind.role()))
}

impl Links {
    /// Takes over what an earlier daemon pinned in `folder`, if anything.
    pub fn open(folder: PathBuf) -> Result<Self> {
        let mut links = Self { folder, links: BTreeMap::new(), skippable: BTreeMap::new() };
        for name in pins::names_in(&links.folder)? {
            let link = links::open(&links.folder.join(&name))?;
            links.add(name, link)?;
        }
        Ok(links)
    }

    /// Verifies every program, and only then attaches them.
    pub fn attach(&mut self, hooks: &[Hook], ebpf: &mut Ebpf, fit: &Fit) -> Result<()> {
        fit.verifier()?.verify(hooks, ebpf)?;
        for hook in hooks {
            self.add(programs::name(hook), programs::attach(hook, ebpf)?)?;
        }
        Ok(())
    }

    /// Until it is pinned, it is detached when this is dropped.
    pub fn add(&mut self, name: String, link: FdLink) -> Result<()> {
        if is_skippable(&name) {
            let id = link.info()?.program_id();
            let program = loaded_programs().flatten().find(|program| program.id() == id);
            self.skippable.insert(name.clone(), program.context("a program has gone")?.fd()?);
        }
        self.links.insert(name, link);
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.links.contains_key(name)
    }

    /// Less than were added, once a link has been lost to a failed pinning.
    pub fn count(&self) -> u64 {
        self.links.len() as u64
    }

    /// Detaches a protection: the programs that this daemon holds, and all that are pinned in `sets`.
    pub fn detach(held: Option<Self>, sets: &[PathBuf]) -> Result<()> {
        let mut closed = Vec::new();
        for link in held.into_iter().flat_map(|held| held.links.into_values()) {
            closed.push(link.info()?.id());
        }
        links::detach(sets, closed)
    }

    /// Detaches the other `sets` of its protection.
    pub fn replace(&self, mut sets: Vec<PathBuf>) -> Result<()> {
        sets.retain(|set| *set != self.folder);
        links::detach(&sets, Vec::new()).context("cannot detach the old programs")
    }

    /// Detaches the rest. Their pins go last, which leaves the slow part to the kernel's workers.
    pub fn retain(&mut self, is_wanted: impl Fn(&str) -> bool) -> Result<()> {
        self.skippable.retain(|name, _| is_wanted(name));
        self.links.retain(|name, _| is_wanted(name));
        for name in pins::names_in(&self.folder)?.into_iter().filter(|name| !is_wanted(name)) {
            gone(fs::remove_file(self.folder.join(name)))?;
        }
        Ok(())
    }

    /// Makes the pins that are missing, and gives how many were.
    pub fn pin(&mut self) -> Result<usize> {
        let pinned = pins::names_in(&self.folder)?;
        let loose: Vec<_> =
            self.links.keys().filter(|name| !pinned.contains(name)).cloned().collect();
        for name in &loose {
            fs::create_dir_all(&self.folder)?;
            let link = self.links.remove(name).context("a link has gone")?;
            let link =
                link.pin(self.folder.join(name)).with_context(|| format!("cannot pin {name}"))?;
            self.links.insert(name.clone(), link.into());
        }
        Ok(loose.len())
    }

    pub fn program_id(&self, name: &str) -> Option<u32> {
        Some(self.links.get(name)?.info().ok()?.program_id())
    }

    /// How often a preemptible kernel skipped a program because another task was inside it.
    pub fn skipped(&self) -> u64 {
        self.skippable.values().flat_map(pins::skipped).sum()
    }
}
