//! The embedded BPF objects, fitted to the running kernel.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use aya::{Ebpf, EbpfLoader, VerifierLogLevel};
use nix::time::{ClockId, clock_getres};
use object::{Object as _, ObjectSection, SectionKind};
use rustix::mount::{FsOpenFlags, fsopen};
use sxn_common::hash;
use sxn_common::hooks::{self, Hook, RACES, SECRETS};
use sxn_common::layout::{ABSENT, FIELDS, Field, PLACEHOLDER};
use sxn_host::btf::{self, Btf};
use sxn_host::control::Control;
use sxn_host::{pins, preemption};
use tracing::level_filters::LevelFilter;

const CONTROL: &str = "CONTROL_V1";
/// Missing where overlayfs is built into the kernel.
const OVERLAYFS: &str = "/sys/kernel/btf/overlay";
/// The opcode `BPF_LDX | BPF_MEM`, and the bits beside it that give the size.
const LOAD: u8 = 0x61;
const OPERAND_SIZE: u8 = 0x18;

pub static RACES_BYTES: &[u8] =
    aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/races.bpf.o"));
pub static CALLS_BYTES: &[u8] =
    aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/calls.bpf.o"));
pub static RECORDER_BYTES: &[u8] =
    aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/recorder.bpf.o"));
pub static SECRETS_BYTES: &[u8] =
    aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/secrets.bpf.o"));
pub static TX_BYTES: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/tx.bpf.o"));
pub static HUB_BYTES: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/hub.bpf.o"));

/// What the running kernel is like.
#[derive(Clone)]
pub struct Fit {
    /// The race rules' hooks that it has.
    pub race_hooks: Vec<Hook>,
    /// The same for secrets, or what it lacks for those.
    pub secret_hooks: Result<Vec<Hook>, String>,
    pub can_override: bool,
    offsets: [u32; FIELDS],
    ticks_per_second: u64,
}

pub struct Object {
    /// Equal for two sets of programs only when one can stand in for the other.
    pub identity: u64,
    /// Where each map that outlasts the daemon is pinned, the control map aside.
    pub pins: BTreeMap<String, PathBuf>,
    /// Whether the programs write debug messages.
    pub logs: bool,
    pub seed: u64,
    bytes: &'static [u8],
    fit: Fit,
}

/// After a load, which reads the objects and the kernel's BTF.
pub fn release_memory() {
    crate::sys::trim_heap();
    [RACES_BYTES, CALLS_BYTES, RECORDER_BYTES, SECRETS_BYTES, TX_BYTES, HUB_BYTES]
        .into_iter()
        .for_each(crate::sys::page_out);
}

fn is_carried(map: &str) -> bool {
    map != CONTROL && map.rsplit_once("_V").is_some_and(|(_, number)| number.parse::<u32>().is_ok())
}

fn logs() -> bool {
    LevelFilter::current() >= LevelFilter::DEBUG
}

/// The kernel's BTF, with that of overlayfs if it is a module that is or can be loaded.
pub fn with_btf<T>(work: impl FnOnce(&Btf) -> Result<T>) -> Result<T> {
    // This has the module loaded. The service may not, and its unit has seen to that.
    _ = fsopen("overlay", FsOpenFlags::FSOPEN_CLOEXEC);
    let (kernel, module) = (fs::read(btf::PATH)?, fs::read(OVERLAYFS).ok());
    work(&module.iter().try_fold(Btf::parse(&kernel)?, |btf, module| btf.with_module(module))?)
}

impl Fit {
    pub fn read() -> Result<Self> {
        with_btf(Self::of)
    }

    pub fn of(btf: &Btf) -> Result<Self> {
        let tick = Duration::from(clock_getres(ClockId::CLOCK_MONOTONIC_COARSE)?);
        let mut race_hooks = RACES.to_vec();
        if preemption::is_full() != Some(false) {
            race_hooks.extend(hooks::spares());
        }
        Ok(Self {
            race_hooks: btf.present(&race_hooks)?,
            secret_hooks: btf.present(SECRETS).map_err(|error| error.to_string()),
            can_override: btf.can_override(),
            offsets: btf.offsets()?,
            ticks_per_second: tick.as_secs_f64().recip().round() as u64,
        })
    }

    pub fn has(&self, field: Field) -> bool {
        self.offsets[field as usize] != ABSENT
    }

    /// An object with this kernel's offsets in its direct loads. The verifier rejects one that is left as it
    /// was, unless it is never reached.
    fn relocate(&self, object: &[u8]) -> Result<Vec<u8>> {
        let mut bytes = object.to_vec();
        let sections = object::File::parse(object)?;
        let code = sections.sections().filter(|section| section.kind() == SectionKind::Text);
        for (start, length) in code.filter_map(|section| section.file_range()) {
            for instruction in bytes[start as usize..][..length as usize].as_chunks_mut::<8>().0 {
                let [opcode, _, low, high, ..] = instruction;
                let back = i16::from_le_bytes([*low, *high]).min(0).unsigned_abs();
                if *opcode & !OPERAND_SIZE == LOAD
                    && let Some(field) = usize::from(back).checked_sub(PLACEHOLDER)
                    && let Ok(offset) = i16::try_from(self.offsets[field])
                {
                    [*low, *high] = offset.to_le_bytes();
                }
            }
        }
        Ok(bytes)
    }

    /// Creates an object's maps, with what `adjust` adds. The programs are not verified yet.
    pub fn load<'a>(
        &'a self,
        object: &[u8],
        adjust: impl FnOnce(&mut EbpfLoader<'a>),
    ) -> Result<Ebpf> {
        let mut loader = EbpfLoader::new();
        let log = if logs() { VerifierLogLevel::default() } else { VerifierLogLevel::STATS };
        loader.btf(None).allow_unsupported_maps().verifier_log_level(log);
        loader.override_global("OFFSETS", &self.offsets, true);
        loader.override_global("TICKS_PER_SECOND", &self.ticks_per_second, false);
        adjust(&mut loader);
        loader.load(&self.relocate(object)?).context("cannot create sxn's BPF maps")
    }
}

impl Object {
    pub fn new(bytes: &'static [u8], fit: &Fit, seed: u64) -> Result<Self> {
        // aya reuses a pinned map whatever its layout, so the layout is part of the pin's name.
        let maps = aya_obj::Object::parse(bytes)?.maps.into_iter();
        let pins = maps.filter(|(name, _)| is_carried(name)).map(|(name, map)| {
            let pin =
                format!("{name}-{}-{}-{}", map.key_size(), map.value_size(), map.max_entries());
            (name, pins::maps().join(pin))
        });
        let identity = hash::text(hash::text(seed, bytes), bytemuck::cast_slice(&fit.offsets));
        let identity = hash::mix(identity, logs().into());
        Ok(Self { identity, pins: pins.collect(), logs: logs(), seed, bytes, fit: fit.clone() })
    }

    pub fn pin(&self, map: &str) -> Result<&PathBuf> {
        self.pins.get(map).context("the BPF object lacks a map")
    }

    /// The pins of the maps that it does not share with `other`.
    pub fn pins_besides(&self, other: &Self) -> Vec<PathBuf> {
        let own = self.pins.iter().filter(|(name, _)| !other.pins.contains_key(*name));
        own.map(|(_, pin)| pin.clone()).collect()
    }

    /// Creates and pins the maps that are missing.
    pub fn load(&self, instance: u64) -> Result<Ebpf> {
        let log_level = if self.logs { log::Level::Debug as u8 } else { 0 };
        self.fit.load(self.bytes, |loader| {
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
