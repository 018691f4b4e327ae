//! One set of attached programs. The daemon holds each link as well as pinning it, so neither a
//! removed pin nor a dead daemon detaches anything.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Mutex;
use std::{fs, thread};

use anyhow::{Context, Result, bail};
use aya::programs::links::{FdLink, PinnedLink};
use aya::programs::{Program, ProgramFd, ProgramInfo, loaded_programs};
use aya::{Btf, Ebpf};
use sxn_common::hooks::{Attachment, Hook};
use sxn_host::pins::{self, LinkSet};

use super::object::Object;

const VERIFIERS: usize = 4;

pub struct Links {
    pub set: LinkSet,
    /// By the program's name.
    links: Vec<(String, FdLink)>,
    /// The programs that the kernel may skip.
    skippable: Vec<ProgramFd>,
}

fn program_name(hook: &Hook) -> String {
    format!("{}_{}", hook.attachment.prefix(), hook.target)
}

macro_rules! with_program {
    ($found:expr, $hook:expr, $program:ident => $body:expr) => {
        match $found {
            Some(Program::Lsm($program)) => $body,
            Some(Program::FEntry($program)) => $body,
            Some(Program::FExit($program)) => $body,
            _ => bail!("the BPF object has no program for {}", $hook.target),
        }
    };
}

/// Has the kernel verify the programs, on several CPUs.
fn verify(hooks: &[Hook], ebpf: &mut Ebpf) -> Result<()> {
    let btf = Btf::from_sys_fs()?;
    let mut programs: BTreeMap<_, _> = ebpf.programs_mut().collect();
    let queue =
        Mutex::new(hooks.iter().map(|hook| (hook, programs.remove(program_name(hook).as_str()))));
    let next = || queue.lock().ok()?.next();
    let work = || {
        std::iter::from_fn(next).try_for_each(|(hook, found)| {
            with_program!(found, hook, program => program.load(hook.target, &btf))
                .with_context(|| format!("the kernel rejects the program for {}", hook.target))
        })
    };
    let threads = thread::available_parallelism().map_or(1, usize::from).min(VERIFIERS);
    thread::scope(|scope| {
        let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
        workers
            .into_iter()
            .try_for_each(|worker| worker.join().ok().context("a verifying thread failed")?)
    })
}

impl Links {
    /// Verifies every program, and only then attaches them. After an error none is attached.
    pub fn attach(object: &Object, mut ebpf: Ebpf, id: u64) -> Result<Self> {
        verify(&object.hooks, &mut ebpf)?;
        let mut links = Vec::new();
        for hook in &object.hooks {
            let link = with_program!(ebpf.program_mut(&program_name(hook)), hook, program => {
                program.attach().and_then(|id| program.take_link(id)).map(FdLink::from)
            });
            let link = link.with_context(|| format!("cannot attach to {}", hook.target))?;
            links.push((program_name(hook), link));
        }
        Self::new(LinkSet { object: object.identity, id, links: links.len() as u64 }, links)
    }

    /// Takes over a set that an earlier daemon pinned.
    pub fn adopt(set: LinkSet) -> Result<Self> {
        let open = |name: String| {
            let link = PinnedLink::from_pin(set.path().join(&name))?;
            Ok((name, link.into()))
        };
        Self::new(set, pins::names_in(&set.path())?.into_iter().map(open).collect::<Result<_>>()?)
    }

    fn new(set: LinkSet, links: Vec<(String, FdLink)>) -> Result<Self> {
        let tracing = links.iter().filter(|(name, _)| !name.starts_with(Attachment::Lsm.prefix()));
        let ids = tracing.map(|(_, link)| Ok(link.info()?.program_id()));
        let ids = ids.collect::<Result<Vec<_>>>()?;
        let programs = loaded_programs().flatten().filter(|program| ids.contains(&program.id()));
        let skippable =
            programs.map(|program| ProgramInfo::fd(&program)).collect::<Result<_, _>>()?;
        Ok(Self { set, links, skippable })
    }

    /// Pins the links that lack a pin, and gives how many did.
    pub fn pin(&mut self) -> Result<usize> {
        let folder = self.set.path();
        let pinned = pins::names_in(&folder)?;
        let mut count = 0;
        while let Some(index) = self
            .links
            .iter()
            .position(|(name, _)| !pinned.contains(name) && !folder.join(name).exists())
        {
            fs::create_dir_all(&folder)?;
            let (name, link) = self.links.swap_remove(index);
            let link =
                link.pin(folder.join(&name)).with_context(|| format!("cannot pin {name}"))?;
            self.links.push((name, link.into()));
            count += 1;
        }
        Ok(count)
    }

    /// False once a link has been lost to a failed pinning.
    pub fn is_whole(&self) -> bool {
        self.links.len() as u64 == self.set.links
    }

    /// The id of a program that writes debug messages.
    pub fn logging_program(&self) -> Option<u32> {
        let (_, link) = self.links.iter().find(|(name, _)| name == "lsm_file_open")?;
        Some(link.info().ok()?.program_id())
    }

    /// How often a preemptible kernel skipped a program because another task was inside it.
    pub fn skipped(&self) -> u64 {
        let misses = |program: &ProgramFd| -> Option<u64> {
            let path = format!("/proc/self/fdinfo/{}", program.as_fd().as_raw_fd());
            let info = fs::read_to_string(path).ok()?;
            info.lines()
                .find_map(|line| line.strip_prefix("recursion_misses:"))?
                .trim()
                .parse()
                .ok()
        };
        self.skippable.iter().filter_map(misses).sum()
    }
}
