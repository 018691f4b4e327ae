//! The embedded BPF objects, fitted to the running kernel.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use aya::{Ebpf, EbpfLoader};
use nix::time::{ClockId, clock_getres};
use rustix::mount::{FsOpenFlags, fsopen};
use sxn_common::component::Component;
use sxn_common::layout::Field;
use sxn_common::{hash, hooks};
use sxn_host::control::Control;
use sxn_host::support::Support;
use sxn_host::{btf, pins, preemption};
use tracing::level_filters::LevelFilter;

use super::programs::Verifier;
use super::relocation::relocate;
use super::targets::Targets;

const CONTROL: &str = "CONTROL_V1";
/// The maps that all sets of programs share: those for policies and for events.
const SHARED: [&str; 6] =
    ["BARRIER_V1", "BUDGETS_V1", "EVENTS_V1", "MEMBERS_V1", "POLICY_V1", "TALLIES_V1"];

pub fn bytes_of(component: Component) -> &'static [u8] {
    macro_rules! embedded {
        ($name:literal) => {{
            static BYTES: &[u8] =
                aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/", $name, ".bpf.o"));
            BYTES
        }};
    }
    match component {
        Component::Races => embedded!("races"),
        Component::Calls => embedded!("calls"),
        Component::Recorder => embedded!("recorder"),
        Component::Secrets => embedded!("secrets"),
        Component::Tx => embedded!("tx"),
    }
}

/// The name of each of its maps, and that name with the map's layout.
fn maps_of(component: Component) -> impl Iterator<Item = (&'static str, &'static str)> {
    let list = match component {
        Component::Races => env!("SXN_MAPS_races"),
        Component::Calls => env!("SXN_MAPS_calls"),
        Component::Recorder => env!("SXN_MAPS_recorder"),
        Component::Secrets => env!("SXN_MAPS_secrets"),
        Component::Tx => env!("SXN_MAPS_tx"),
    };
    list.split(' ').filter_map(|map| Some((map.split_once('-')?.0, map)))
}

/// What the running kernel is like.
#[derive(Clone)]
pub struct Fit {
    pub support: Support,
    targets: Arc<Targets>,
    ticks_per_second: u64,
    may_miss_signals: u64,
    /// Where the verifier's log of a rejected program goes.
    run_dir: PathBuf,
}

#[derive(Clone)]
pub struct Object {
    /// Equal for two sets of programs only when one can stand in for the other.
    pub identity: u64,
    /// Where each map that outlasts the daemon is pinned, the control map aside.
    pub pins: BTreeMap<String, PathBuf>,
    /// Whether the programs write debug messages.
    pub logs: bool,
    pub seed: u64,
    component: Component,
    pub fit: Fit,
}

/// After a load, which reads the objects and the kernel's BTF.
pub fn release_memory() {
    crate::sys::trim_heap();
    Component::ALL.iter().for_each(|component| crate::sys::page_out(bytes_of(*component)));
}

fn is_carried(map: &str) -> bool {
    map != CONTROL && map.rsplit_once("_V").is_some_and(|(_, number)| number.parse::<u32>().is_ok())
}

fn logs() -> bool {
    LevelFilter::current() >= LevelFilter::DEBUG
}

impl Fit {
    pub fn read(run_dir: &Path) -> Result<Self> {
        // This has the module loaded. The service may not, and its unit has seen to that.
        _ = fsopen("overlay", FsOpenFlags::FSOPEN_CLOEXEC);
        let files = btf::Files::of_running_kernel()?;
        let btf = files.parse()?;
        let tick = Duration::from(clock_getres(ClockId::CLOCK_MONOTONIC_COARSE)?);
        // That tracepoint runs under a spinlock, which only a real-time kernel preempts.
        let may_miss_signals = preemption::is_real_time() || btf.check(&hooks::SIGNAL).is_err();
        Ok(Self {
            support: Support::of(&btf, preemption::is_full() != Some(false)),
            targets: Targets::of(&btf).into(),
            may_miss_signals: may_miss_signals.into(),
            ticks_per_second: tick.as_secs_f64().recip().round() as u64,
            run_dir: run_dir.to_owned(),
        })
    }

    pub fn verifier(&self) -> Result<Verifier> {
        Verifier::new(&self.targets, &self.run_dir)
    }

    /// Creates an object's maps, with what `adjust` adds. The programs are not verified yet.
    pub fn load<'a>(
        &'a self,
        component: Component,
        adjust: impl FnOnce(&mut EbpfLoader<'a>),
    ) -> Result<Ebpf> {
        let mut loader = EbpfLoader::new();
        loader.btf(None).allow_unsupported_maps();
        loader.override_global(
            "BACKSTOP",
            if self.support.has_backstop { &1u64 } else { &0 },
            true,
        );
        loader.override_global("TICKS_PER_SECOND", &self.ticks_per_second, false);
        loader.override_global("MAY_MISS_SIGNALS", &self.may_miss_signals, false);
        adjust(&mut loader);
        let object = relocate(bytes_of(component), |field| self.support.offset(field))?;
        loader.load(&object).context("cannot create sxn's BPF maps")
    }
}

impl Object {
    pub fn new(component: Component, fit: &Fit, seed: u64) -> Self {
        // aya reuses a pinned map whatever its layout, so the layout is part of the pin's name.
        let carried = maps_of(component).filter(|(name, _)| is_carried(name));
        let pins = carried.map(|(name, pin)| (name.to_owned(), pins::maps().join(pin)));
        let offsets = Field::ALL.iter().map(|field| fit.support.offset(*field).into());
        let settings = offsets.chain([logs().into(), fit.support.has_backstop.into()]);
        let (words, rest) = bytes_of(component).as_chunks();
        let words = words.iter().copied().map(u64::from_ne_bytes);
        let identity = words.chain(settings).fold(hash::text(seed, rest), hash::mix);
        Self { identity, pins: pins.collect(), logs: logs(), seed, component, fit: fit.clone() }
    }

    /// The shared maps alone. Of the objects that describe them, this one is the quickest to load.
    pub fn of_shared_maps(fit: &Fit, seed: u64) -> Self {
        let mut object = Self::new(Component::Calls, fit, seed);
        object.pins.retain(|name, _| SHARED.contains(&name.as_str()));
        object
    }

    pub fn pin(&self, map: &str) -> Result<&Path> {
        Ok(self.pins.get(map).with_context(|| format!("the BPF object lacks the map {map}"))?)
    }

    /// The pins of the maps that it does not share.
    pub fn own_pins(&self) -> impl Iterator<Item = &PathBuf> {
        let own = self.pins.iter().filter(|(name, _)| !SHARED.contains(&name.as_str()));
        own.map(|(_, pin)| pin)
    }

    /// Creates and pins the maps that are missing.
    pub fn load(&self, instance: u64) -> Result<Ebpf> {
        let log_level = if self.logs { log::Level::Debug as u8 } else { 0 };
        self.fit.load(self.component, |loader| {
            for (name, pin) in &self.pins {
                loader.map_pin_path(name, pin);
            }
            loader
                .map_pin_path(CONTROL, Control::pin_path())
                .override_global("INSTANCE", &instance, true)
                .override_global("SEED", &self.seed, true)
                .override_global(aya_log::LEVEL, &log_level, false);
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_shared_maps_are_in_several_objects() {
        let mut objects_by_map = BTreeMap::<_, usize>::new();
        // Each recording and all transactions have maps of their own.
        for component in [Component::Races, Component::Calls, Component::Secrets] {
            for (name, _) in maps_of(component).filter(|(name, _)| is_carried(name)) {
                *objects_by_map.entry(name).or_default() += 1;
            }
        }
        objects_by_map.retain(|_, objects| *objects > 1);
        assert_eq!(objects_by_map.into_keys().collect::<Vec<_>>(), SHARED);
    }
}
