//! One recording's programs. They are pinned nowhere, so they end with it.

use anyhow::{Context, Result};
use aya::maps::{Array, Map};
use aya::programs::iter::IterLink;
use aya::programs::links::FdLink;
use sxn_api::methods::Recording;
use sxn_common::calls::trace::{self, target};
use sxn_common::component::Component;
use sxn_common::hooks::Attachment;
use sxn_common::limits::NAME_BYTES;

use super::object::Fit;
use super::programs;

pub enum Target<'a> {
    ChildrenOf(u32),
    Process(u32),
    Unit(&'a str),
}

pub struct Recorder {
    pub maps: Recording,
    _links: Vec<FdLink>,
}

impl Recorder {
    pub fn start(fit: &Fit, target: Target, buffer_bytes: u32) -> Result<Self> {
        let (kind, pid, unit) = match target {
            Target::ChildrenOf(pid) => (target::CHILDREN, u64::from(pid), ""),
            Target::Process(pid) => (target::PROCESS, pid.into(), ""),
            Target::Unit(name) => (target::UNIT, 0, name),
        };
        let hooks: Vec<_> = Component::Recorder.hooks().collect();
        let hooks = fit.support.choose(Component::Recorder, &hooks)?;
        let mut ebpf = fit.load(Component::Recorder, |loader| {
            loader
                .map_max_entries("TRACES", buffer_bytes)
                .override_global("TARGET", &kind, true)
                .override_global("TARGET_PID", &pid, true);
        })?;

        let mut strings = Array::<_, u32>::try_from(ebpf.map_mut("STRINGS").context("no map")?)?;
        for call in sxn_syscalls::all() {
            let positions =
                (1..).zip(&call.arguments).filter(|(_, argument)| argument.kind.is_string());
            let packed =
                positions.zip([0, 4]).map(|((position, _), shift)| position << shift).sum::<u32>();
            if packed != 0 {
                strings.set(call.number, packed, 0)?;
            }
        }
        let mut name = [0; NAME_BYTES];
        name.iter_mut().zip(unit.bytes()).for_each(|(to, byte)| *to = byte);
        Array::<_, [u8; NAME_BYTES]>::try_from(ebpf.map_mut("UNIT").context("no map")?)?
            .set(0, name, 0)?;

        fit.verifier()?.verify(&hooks, &mut ebpf)?;
        let mut ids = Vec::new();
        for target in trace::SKIPPABLE {
            let mut copies = hooks.iter().filter(|hook| hook.target == target);
            let first = copies.next().context("no such hook")?;
            for hook in [first, copies.next().unwrap_or(first)] {
                ids.push(ebpf.program(&programs::name(hook)).context("no program")?.info()?.id());
            }
        }
        let mut counters = Array::<_, u64>::try_from(ebpf.map_mut("COUNTERS").context("no map")?)?;
        for (index, id) in (trace::PROGRAMS..).zip(ids) {
            counters.set(index, u64::from(id), 0)?;
        }
        let mut links = Vec::new();
        for hook in &hooks {
            let link = programs::attach(hook, &mut ebpf)?;
            if hook.attachment == Attachment::Iterator {
                std::io::read_to_string(IterLink::try_from(link)?.into_file()?)?;
            } else {
                links.push(link);
            }
        }
        let id = |name| match ebpf.map(name) {
            Some(Map::RingBuf(map) | Map::Array(map)) => Ok(map.info()?.id()),
            _ => anyhow::bail!("the recorder has no map {name}"),
        };
        let maps =
            Recording { version: trace::VERSION, ring: id("TRACES")?, counters: id("COUNTERS")? };
        Ok(Self { maps, _links: links })
    }
}
