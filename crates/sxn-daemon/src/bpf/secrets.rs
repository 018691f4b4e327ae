//! The programs for secrets: attaching them, taking them over from an earlier daemon, and repair.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use sxn_common::component::Component;
use sxn_common::hooks::{EACH_AREA, Hook, SECRETS};
use sxn_host::control::random;
use sxn_host::pins::{self, gone};
use sxn_host::secrets::prove;
use sxn_host::support::Unsupported;

use super::held::HeldMaps;
use super::labels::Labels;
use super::links::Links;
use super::object::Object;
use super::programs;

pub struct Secrets {
    object: Object,
    hooks: Result<Vec<Hook>, Unsupported>,
    /// The pins of the maps that the race rules do not share.
    own_pins: Vec<PathBuf>,
    attached: Option<(Links, HeldMaps)>,
    /// Exists while programs are meant to be attached.
    marker: PathBuf,
}

impl Secrets {
    pub fn new(object: Object, races: &Object, run_dir: &Path) -> Self {
        let own_pins = object.pins_besides(races);
        let marker = run_dir.join(pins::EXPECTED_SECRETS_FILE);
        let hooks = object.fit.support.choose(Component::Secrets, SECRETS);
        Self { object, hooks, own_pins, attached: None, marker }
    }

    fn folder(&self) -> PathBuf {
        pins::root().join(format!("secrets-{:016x}", self.object.identity))
    }

    fn is_whole(&self) -> bool {
        let count = pins::names_in(&self.folder()).map_or(0, |names| names.len());
        self.hooks.as_ref().is_ok_and(|hooks| hooks.len() == count)
            && self.object.pins.values().all(|pin| pin.exists())
    }

    /// Whether pins were removed while no daemon ran. Another build's set counts as whole.
    pub fn was_tampered_with(&self) -> bool {
        let has_other =
            pins::secret_sets().is_ok_and(|sets| sets.iter().any(|set| *set != self.folder()));
        self.marker.exists() && !has_other && !self.is_whole()
    }

    /// Ends with one proven set attached. `fill` runs before any new program does, and older programs
    /// go only after the proof.
    pub fn attach(&mut self, fill: impl FnOnce(&mut Labels) -> Result<()>) -> Result<Labels> {
        let hooks = self.hooks.clone()?;
        let is_adopted = self.attached.take().is_none() && self.is_whole() && prove().is_ok();
        if !is_adopted && self.folder().exists() {
            fs::rename(self.folder(), pins::root().join(format!("secrets-old-{:x}", random()?)))?;
        }
        let ebpf = (!is_adopted).then(|| self.object.load(random()?)).transpose()?;
        let (mut labels, mut links) = (Labels::open(&self.object)?, Links::open(self.folder())?);
        fill(&mut labels)?;
        if let Some(mut ebpf) = ebpf {
            links.attach(&hooks, &mut ebpf, &self.object.fit)?;
            prove().context("the programs are attached but do not run")?;
            links.pin()?;
            fs::read(self.folder().join(programs::name(&EACH_AREA)))
                .context("cannot look at the running processes")?;
        }
        crate::bpf::release_memory();
        links.replace(pins::secret_sets()?)?;
        let mut maps = HeldMaps::default();
        maps.hold(&self.own_pins)?;
        self.attached = Some((links, maps));
        Ok(fs::write(&self.marker, "").map(|()| labels)?)
    }

    /// Taints go with the programs. Files' labels come back from the store.
    pub fn detach(&mut self) -> Result<()> {
        gone(fs::remove_file(&self.marker))?;
        Links::detach(self.attached.take().map(|(links, _)| links), &pins::secret_sets()?)?;
        Ok(self.own_pins.iter().try_for_each(|pin| gone(fs::remove_file(pin)))?)
    }

    pub fn prove(&self) -> Result<()> {
        let hooks = self.hooks.as_ref().map_err(Unsupported::clone)?;
        ensure!(self.attached.is_some(), "the programs are not attached");
        ensure!(self.hooks() == hooks.len() as u64, "a program has been detached");
        prove()
    }

    /// Puts back the pins that have been removed, and gives how many.
    pub fn repin(&mut self) -> Result<usize> {
        let Some((links, maps)) = &mut self.attached else { return Ok(0) };
        Ok(maps.repin()? + links.pin()?)
    }

    pub fn pin(&self, map: &str) -> Result<&PathBuf> {
        self.object.pin(map)
    }

    pub fn pins(&self) -> &[PathBuf] {
        &self.own_pins
    }

    pub fn hooks(&self) -> u64 {
        self.attached.as_ref().map_or(0, |(links, _)| links.count())
    }

    pub fn skipped(&self) -> u64 {
        self.attached.as_ref().map_or(0, |(links, _)| links.skipped())
    }
}
