//! Removes the pins of version 1 that an upgrade finds in the running kernel.
//!
//! That version attached one program, a *hub*, to each LSM hook that several protections use. It
//! ran theirs from the numbered *seats* of a program array. A hub's pins are `hubs-V1/NAME-link`,
//! `NAME-seats` and `NAME-agenda`, where NAME ends with the id of the link. In place of a pinned
//! link, a seated program has a symbolic link to `NAME/SEAT/PROGRAM`.

use std::collections::BTreeSet;
use std::fs;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use anyhow::Result;
use aya::maps::{HashMap, Map, MapData};

use crate::pins::{self, gone};

/// The other seats isolate transactions. A keeper holds its hubs, and needs those until it ends.
const DAEMON_SEATS: RangeInclusive<u32> = 1..=12;

/// Each `NAME/SEAT` that some set of programs still has.
fn seats_in_use() -> Result<BTreeSet<PathBuf>> {
    let mut seats = BTreeSet::new();
    for directory in pins::all_link_directories()? {
        for target in pins::paths_in(&directory)?.iter().flat_map(fs::read_link) {
            seats.extend(target.parent().map(Path::to_owned));
        }
    }
    Ok(seats)
}

fn empty_seats(pin: &Path, is_in_use: impl Fn(u32) -> bool) -> Result<()> {
    // A program array takes the same requests as a hash map.
    let mut seats = HashMap::<_, u32, u32>::try_from(Map::HashMap(MapData::from_pin(pin)?))?;
    for seat in DAEMON_SEATS.filter(|seat| !is_in_use(*seat)) {
        // This fails for a seat that is empty already.
        _ = seats.remove(&seat);
    }
    Ok(())
}

/// Ends the seated programs whose sets have gone, and then the hubs that run none. Gives the ids
/// of those hubs' links.
pub fn remove_unused_hubs() -> Result<Vec<u32>> {
    let directory = pins::root().join("hubs-V1");
    if !directory.exists() {
        return Ok(Vec::new());
    }
    let in_use = seats_in_use()?;
    let mut links = Vec::new();
    for name in pins::names_in(&directory)? {
        let Some((hub, part)) = name.rsplit_once('-') else { continue };
        let pin = directory.join(&name);
        if part == "seats" {
            empty_seats(&pin, |seat| in_use.contains(&Path::new(hub).join(seat.to_string())))?;
        }
        if in_use.iter().any(|seat| seat.starts_with(hub)) {
            continue;
        }
        if part == "link" {
            links.extend(hub.rsplit('-').next().and_then(|id| id.parse::<u32>().ok()));
        }
        gone(fs::remove_file(pin))?;
    }
    if in_use.is_empty() {
        gone(fs::remove_dir_all(directory))?;
    }
    Ok(links)
}
