//! The embedded BPF object, fitted to the running kernel.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use aya::{Ebpf, EbpfLoader, VerifierLogLevel};
use nix::time::{ClockId, clock_getres};
use sxn_common::hash;
use sxn_common::hooks::{Hook, RACES};
use sxn_common::layout::FIELDS;
use sxn_host::btf::{self, Btf};
use sxn_host::control::Control;
use sxn_host::pins;
use tracing::level_filters::LevelFilter;

const CONTROL: &str = "CONTROL_V1";

static BYTES: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/sxn.bpf.o"));

pub struct Object {
    /// Equal for two sets of programs only when one can stand in for the other.
    pub identity: u64,
    /// The hooks that this kernel has.
    pub hooks: Vec<Hook>,
    /// Where each map that outlasts the daemon is pinned, the control map aside.
    pub pins: BTreeMap<String, PathBuf>,
    /// Whether the programs write debug messages.
    pub logs: bool,
    offsets: [u32; FIELDS],
    seed: u64,
}

fn is_carried(map: &str) -> bool {
    map != CONTROL && map.rsplit_once("_V").is_some_and(|(_, number)| number.parse::<u32>().is_ok())
}

impl Object {
    pub fn new(seed: u64) -> Result<Self> {
        let bytes = std::fs::read(btf::PATH)?;
        let btf = Btf::parse(&bytes)?;
        let mut hooks = Vec::new();
        for hook in RACES {
            hooks.extend(btf.has(hook)?.then_some(*hook));
        }
        // aya reuses a pinned map whatever its layout, so the layout is part of the pin's name.
        let maps = aya_obj::Object::parse(BYTES)?.maps.into_iter();
        let pins = maps.filter(|(name, _)| is_carried(name)).map(|(name, map)| {
            let pin =
                format!("{name}-{}-{}-{}", map.key_size(), map.value_size(), map.max_entries());
            (name, pins::maps().join(pin))
        });
        let logs = LevelFilter::current() >= LevelFilter::DEBUG;
        let identity = hash::mix(hash::text(seed, BYTES), logs.into());
        Ok(Self { identity, hooks, pins: pins.collect(), logs, offsets: btf.offsets()?, seed })
    }

    /// Creates and pins the maps that are missing. The programs are not verified yet.
    pub fn load(&self, instance: u64) -> Result<Ebpf> {
        let tick = Duration::from(clock_getres(ClockId::CLOCK_MONOTONIC_COARSE)?);
        let ticks_per_second = tick.as_secs_f64().recip().round() as u64;
        let log_level = if self.logs { log::Level::Debug as u8 } else { 0 };
        let mut loader = EbpfLoader::new();
        for (name, pin) in &self.pins {
            loader.map_pin_path(name, pin);
        }
        let verifier_log =
            if self.logs { VerifierLogLevel::default() } else { VerifierLogLevel::STATS };
        loader
            .btf(None)
            .allow_unsupported_maps()
            .verifier_log_level(verifier_log)
            .map_pin_path(CONTROL, Control::pin_path())
            .override_global("OFFSETS", &self.offsets, true)
            .override_global("INSTANCE", &instance, true)
            .override_global("SEED", &self.seed, true)
            .override_global("TICKS_PER_SECOND", &ticks_per_second, true)
            .override_global(aya_log::LEVEL, &log_level, true)
            .load(BYTES)
            .context("cannot create sxn's BPF maps")
    }
}
