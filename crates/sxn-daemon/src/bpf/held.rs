//! Pinned maps that the daemon also holds, so that it can put a removed pin back.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::Result;
use aya::maps::MapData;

#[derive(Default)]
pub struct HeldMaps(BTreeMap<PathBuf, MapData>);

impl HeldMaps {
    /// Takes hold of what is pinned there now. Where a pin is missing, the map from before stays.
    pub fn hold<'a>(&mut self, pins: impl IntoIterator<Item = &'a PathBuf>) -> Result<()> {
        for pin in pins.into_iter().filter(|pin| pin.exists()) {
            self.0.insert(pin.clone(), MapData::from_pin(pin)?);
        }
        Ok(())
    }

    /// Puts back the pins that have been removed, and gives how many.
    pub fn repin(&self) -> Result<usize> {
        let loose: Vec<_> = self.0.iter().filter(|(pin, _)| !pin.exists()).collect();
        loose.iter().try_for_each(|(pin, map)| map.pin(pin))?;
        Ok(loose.len())
    }
}
