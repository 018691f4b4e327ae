//! One directory of attached programs. The daemon holds each link as well as pinning it, so neither
//! a removed pin nor a dead daemon detaches anything.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use aya::programs::ProgramFd;
use aya::programs::links::FdLink;
use sxn_common::hooks::Attachment;
use sxn_host::links;
use sxn_host::pins::{self, gone};

pub struct Links {
    pub directory: PathBuf,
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
    /// Takes over what an earlier daemon pinned in `directory`, if anything.
    pub fn open(directory: PathBuf) -> Result<Self> {
        let mut links = Self { directory, links: BTreeMap::new(), skippable: BTreeMap::new() };
        for name in pins::names_in(&links.directory)? {
            let link = links::open(&links.directory.join(&name))?;
            links.add(name, link)?;
        }
        Ok(links)
    }

    /// Until it is pinned, it is detached when this is dropped.
    pub fn add(&mut self, name: String, link: FdLink) -> Result<()> {
        if is_skippable(&name) {
            let program = links::program(link.info()?.program_id())?;
            self.skippable.insert(name.clone(), program);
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

    /// Detaches a protection: the programs that this daemon holds, and all that are pinned in
    /// `sets`.
    pub fn detach(held: impl IntoIterator<Item = Self>, sets: &[PathBuf]) -> Result<()> {
        let mut closed = Vec::new();
        for link in held.into_iter().flat_map(|held| held.links.into_values()) {
            closed.push(link.info()?.id());
        }
        links::detach(sets, closed)
    }

    /// Detaches the other `sets` of its protection.
    pub fn replace(&self, mut sets: Vec<PathBuf>) -> Result<()> {
        sets.retain(|set| *set != self.directory);
        links::detach(&sets, Vec::new()).context("cannot detach the old programs")
    }

    /// Detaches the rest. Their pins go last, which leaves the slow part to the kernel's workers.
    pub fn retain(&mut self, is_wanted: impl Fn(&str) -> bool) -> Result<()> {
        self.skippable.retain(|name, _| is_wanted(name));
        self.links.retain(|name, _| is_wanted(name));
        for name in pins::names_in(&self.directory)?.into_iter().filter(|name| !is_wanted(name)) {
            gone(fs::remove_file(self.directory.join(name)))?;
        }
        Ok(())
    }

    /// Makes the pins that are missing, and gives how many were.
    pub fn pin(&mut self) -> Result<usize> {
        let pinned = pins::names_in(&self.directory)?;
        let loose: Vec<_> =
            self.links.keys().filter(|name| !pinned.contains(name)).cloned().collect();
        for name in &loose {
            fs::create_dir_all(&self.directory)?;
            let link = self.links.remove(name).context("a link has gone")?;
            let link = link
                .pin(self.directory.join(name))
                .with_context(|| format!("cannot pin {name}"))?;
            self.links.insert(name.clone(), link.into());
        }
        Ok(loose.len())
    }

    /// The pin of an iterator's link. Reading it runs the iterator.
    pub fn pin_path(&self, name: &str) -> PathBuf {
        self.directory.join(name)
    }

    pub fn program_id(&self, name: &str) -> Option<u32> {
        Some(self.links.get(name)?.info().ok()?.program_id())
    }

    /// How often a preemptible kernel skipped a program because another task was inside it.
    pub fn skipped(&self) -> u64 {
        self.skippable.values().flat_map(pins::skipped).sum()
    }
}
