//! One recording's programs. They are pinned nowhere, so they end with it.

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{Array, Map};
use aya::programs::iter::IterLink;
use aya::programs::links::FdLink;
use sxn_api::methods::Recording;
use sxn_common::calls::trace::{self, target};
use sxn_common::component::Component;
use sxn_common::hooks::{Attachment, Hook};
use sxn_common::limits::NAME_BYTES;
use sxn_host::pins;

use crate::bpf::object::Fit;
use crate::bpf::programs;

pub enum Target {
    ChildrenOf(u32),
    Process(u32),
    Unit(String),
}

pub struct Recorder {
    pub maps: Recording,
    _links: Vec<FdLink>,
}

/// Names the programs whose skips the client is to count. Those from before the recording cost
/// nothing.
fn start_counting_skips(hooks: &[Hook], ebpf: &mut Ebpf) -> Result<()> {
    for (index, target) in (0..).zip(trace::SKIPPABLE) {
        let is_first = |hook: &&Hook| hook.target == target && !hook.is_backstop;
        let hook = hooks.iter().find(is_first).context("no such hook")?;
        let program = ebpf.program(&programs::name(hook)).context("no program")?;
        let id = program.info()?.id();
        let skips = pins::skipped(program.fd()?)?;
        let mut counters = Array::<_, u64>::try_from(ebpf.map_mut("COUNTERS").context("no map")?)?;
        counters.set(trace::PROGRAMS + index, u64::from(id), 0)?;
        counters.set(trace::MADE_UP + index, skips, 0)?;
    }
    Ok(())
}

impl Recorder {
    pub fn start(fit: &Fit, target: &Target, buffer_bytes: u32) -> Result<Self> {
        let (kind, pid, unit) = match target {
            Target::ChildrenOf(pid) => (target::CHILDREN, u64::from(*pid), ""),
            Target::Process(pid) => (target::PROCESS, u64::from(*pid), ""),
            Target::Unit(name) => (target::UNIT, 0, name.as_str()),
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
        let (iterators, others): (Vec<_>, Vec<_>) =
            hooks.iter().partition(|hook| hook.attachment == Attachment::Iterator);
        let mut links = Vec::new();
        for hook in others {
            links.push(programs::attach(hook, &mut ebpf)?);
        }
        start_counting_skips(&hooks, &mut ebpf)?;
        for hook in iterators {
            let link = programs::attach(hook, &mut ebpf)?;
            std::io::read_to_string(IterLink::try_from(link)?.into_file()?)?;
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
