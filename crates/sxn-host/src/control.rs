//! The pinned control map.

use std::cell::RefCell;
use std::io::Read;
use std::path::PathBuf;

use anyhow::{Context, Result};
use aya::maps::{Array, IterableMap, Map, MapData};
use sxn_common::control::{Counter, Mode, ModeOverride, WORDS, Word};

use crate::{clock, pins};

pub struct Control(RefCell<Array<MapData, u64>>);

/// The global mode, and where it comes from.
#[derive(Clone, Copy, Debug)]
pub struct ModeState {
    pub configured: Mode,
    /// An override that has not ended, with its deadline.
    pub overridden: Option<(Mode, Option<u64>)>,
}

impl ModeState {
    pub fn in_force(&self) -> Mode {
        self.overridden.map_or(self.configured, |(mode, _)| mode)
    }
}

/// Eight random bytes.
pub fn random() -> Result<u64> {
    let mut bytes = [0; 8];
    std::fs::File::open("/dev/urandom")?.read_exact(&mut bytes)?;
    Ok(u64::from_ne_bytes(bytes))
}

impl Control {
    pub fn pin_path() -> PathBuf {
        pins::root().join("control")
    }

    /// `None` when sxn is not loaded.
    pub fn open() -> Result<Option<Self>> {
        let path = Self::pin_path();
        if !path.try_exists().with_context(|| format!("cannot look at {}", path.display()))? {
            return Ok(None);
        }
        let words = Map::Array(MapData::from_pin(path)?).try_into()?;
        Ok(Some(Self(RefCell::new(words))))
    }

    pub fn create() -> Result<Self> {
        let words = Array::create(WORDS as u32, 0).context("cannot create a BPF map")?;
        let control = Self(RefCell::new(words));
        control.set(Word::Seed, random()?)?;
        control.pin()?;
        Ok(control)
    }

    pub fn pin(&self) -> Result<()> {
        Ok(self.0.borrow().map().pin(Self::pin_path())?)
    }

    pub fn get(&self, word: Word) -> Result<u64> {
        Ok(self.0.borrow().get(&(word as u32), 0)?)
    }

    pub fn set(&self, word: Word, value: u64) -> Result<()> {
        Ok(self.0.borrow_mut().set(word as u32, value, 0)?)
    }

    pub fn counter(&self, counter: Counter) -> Result<u64> {
        Ok(self.0.borrow().get(&(counter as u32), 0)?)
    }

    pub fn mode(&self) -> Result<ModeState> {
        let configured = Mode::from_number(self.get(Word::Mode)? as u32).unwrap_or(Mode::Off);
        let word = ModeOverride(self.get(Word::Override)?);
        let overridden = Mode::from_number(word.over(0, clock::now()));
        Ok(ModeState { configured, overridden: overridden.map(|mode| (mode, word.until())) })
    }

    /// Asking for the configured mode with no time limit ends the override.
    pub fn override_mode(&self, mode: Mode, seconds: Option<u64>) -> Result<()> {
        let ends = seconds.is_none() && mode == self.mode()?.configured;
        let word = if ends { 0 } else { ModeOverride::new(mode, clock::deadline(seconds)).0 };
        self.set(Word::Override, word)
    }
}
