//! What a transaction saw where no hook could vouch for it, to be looked at again before the
//! commit.

use std::fs::{self, File};
use std::hash::{BuildHasher, Hasher, RandomState};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use nix::libc::PROT_WRITE;
use rustix::fs::OFlags;
use sxn_api::text::shown;
use sxn_api::tx::Rival;
use sxn_common::tx::note::{Kind, Note};
use sxn_proc::Area;

use super::notes::process;
use super::{Claim, Writes};
use crate::layout::Layer;
use crate::node::{Node, moment};
use crate::plan::{Obstacle, is_locked};

/// Of the files that others can write unseen, this much is read twice and compared.
const COMPARED_BYTES: u64 = 256 << 20;

/// A path under a layer's root.
#[derive(PartialEq, Eq, Hash)]
pub struct Place(usize, PathBuf);

enum Sighting {
    /// The inode number, mode, owner and group of what a name led to.
    Name(Option<(u64, u32, u32, u32)>),
    /// A name that was missing, unless a later note says what it led to.
    Presumed,
    Content {
        digest: u64,
        with_data: bool,
        was_mapped: bool,
    },
    Lock {
        is_exclusive: bool,
    },
}

#[derive(Default)]
pub struct Sightings {
    all: Vec<(Place, Sighting)>,
    bytes: u64,
    hashers: RandomState,
}

impl Place {
    pub fn find(layers: &[Layer], note: &Note, path: &Path) -> Option<Self> {
        if note.is_cut != 0 {
            return None;
        }
        let mut layers = layers.iter().enumerate().rev();
        layers.find_map(|(index, layer)| Some(Self(index, layer.within(note.device, path)?.into())))
    }

    pub fn show(&self, layers: &[Layer]) -> String {
        layers[self.0].show(&self.1)
    }

    /// Fails where something is mounted, and so hides what the view has.
    pub fn node(&self, layers: &[Layer]) -> io::Result<Option<Node>> {
        layers[self.0].root.descendant(&self.1)
    }
}

/// A process that has a file mapped so that it can write there, and its program.
fn mapper(layer: &Layer, file: &Node) -> Option<(u32, String)> {
    let file = Some((layer.mount.superblock(), file.inode()));
    let maps_it =
        |area: &Area| area.is_shared && area.protection & PROT_WRITE != 0 && area.file == file;
    let pid = sxn_proc::pids()
        .find(|pid| Area::all(pid).is_ok_and(|all| all.iter().any(maps_it)))? as u32;
    Some((pid, shown(fs::read_link(format!("/proc/{pid}/exe")).ok()?)))
}

fn blame((pid, exe): (u32, String), path: String, what: &str) -> Obstacle {
    let cause = format!("{path} {what} {}", process(&exe, pid));
    Obstacle::conflict(cause, Rival { path, pid: Some(pid), exe: Some(exe), ..Rival::default() })
}

/// A lease on it must not hold the keeper up.
fn open(file: &Node) -> io::Result<File> {
    file.open(OFlags::RDONLY | OFlags::NONBLOCK)
}

impl Sightings {
    fn digest(&self, file: &Node, with_data: bool) -> io::Result<u64> {
        let mut hasher = self.hashers.build_hasher();
        let stat = &file.stat;
        // Whoever tries a lock file, as dpkg does, truncates it and so sets its time.
        let modified = (stat.stx_size > 0).then(|| moment(stat.stx_mtime));
        hasher.write_u64(self.hashers.hash_one((stat.stx_ino, stat.stx_size, modified)));
        if with_data && file.is_file() {
            let mut data = open(file)?.take(stat.stx_size);
            let mut block = vec![0; 64 << 10];
            while let length @ 1.. = data.read(&mut block)? {
                hasher.write(&block[..length]);
            }
        }
        Ok(hasher.finish())
    }

    pub fn add(
        &mut self,
        kind: Kind,
        note: &Note,
        place: Place,
        layers: &[Layer],
    ) -> Result<(), Obstacle> {
        let at = |what: &str| Obstacle::conflict_at(place.show(layers), what);
        let sighting = match kind {
            Kind::Presumed => Sighting::Presumed,
            Kind::Unsure => {
                // That note comes just before this one, but for those of other threads.
                let is_presumption =
                    |(at, seen): &(_, _)| matches!(seen, Sighting::Presumed) && *at == place;
                if let Some(index) = self.all.iter().rposition(is_presumption) {
                    self.all.remove(index);
                }
                let facts = (note.inode, note.mode, note.uid, note.gid);
                Sighting::Name((note.inode != 0).then_some(facts))
            }
            Kind::Lock => Sighting::Lock { is_exclusive: note.value != 0 },
            _ => {
                let Ok(file) = place.node(layers) else { return Ok(()) };
                let file = file.filter(|file| file.inode() == note.inode);
                let file =
                    file.ok_or_else(|| at("was removed or replaced outside the transaction"))?;
                let with_data = self.bytes + file.stat.stx_size <= COMPARED_BYTES;
                let was_mapped = note.value != 0;
                if was_mapped && !with_data {
                    return Err(at(
                        "is mapped for writing outside the transaction, and too large to be compared",
                    ));
                }
                self.bytes += if with_data { file.stat.stx_size } else { 0 };
                let digest = self
                    .digest(&file, with_data)
                    .map_err(|error| at(&format!("cannot be compared: {error}")))?;
                Sighting::Content { digest, with_data, was_mapped }
            }
        };
        self.all.push((place, sighting));
        Ok(())
    }

    /// Gives a conflict for each that is different now.
    pub fn check(&self, layers: &[Layer], claim: &Claim, writes: &Writes) -> Vec<Obstacle> {
        let mut conflicts = Vec::new();
        for (place, sighting) in &self.all {
            let Ok(found) = place.node(layers) else { continue };
            let layer = &layers[place.0];
            let key = found.as_ref().and_then(|node| claim.key(layer, node).ok()).unwrap_or(0);
            let is_written = || writes.fenced.contains(&key);
            let conflict = self.compare(sighting, found, layer, place.show(layers), is_written);
            conflicts.extend(conflict.map(|conflict| conflict.about(key, u64::MAX)));
        }
        conflicts
    }

    fn compare(
        &self,
        sighting: &Sighting,
        found: Option<Node>,
        layer: &Layer,
        path: String,
        is_written: impl Fn() -> bool,
    ) -> Option<Obstacle> {
        let is_same = match (sighting, &found) {
            (Sighting::Name(seen), _) => {
                let facts = |Node { stat, .. }: &Node| {
                    (stat.stx_ino, stat.stx_mode.into(), stat.stx_uid, stat.stx_gid)
                };
                *seen == found.as_ref().map(facts)
            }
            (Sighting::Content { digest, with_data, was_mapped }, Some(file)) => {
                let is_same = self.digest(file, *with_data).is_ok_and(|now| now == *digest);
                // No fence stops a store, so one in the middle of the commit would be lost.
                if *was_mapped
                    && (!is_same || is_written())
                    && let Some(mapper) = mapper(layer, file)
                {
                    let what = if is_same {
                        "is mapped for writing by"
                    } else {
                        "was changed outside the transaction, through a mapping of"
                    };
                    return Some(blame(mapper, path, what));
                }
                is_same
            }
            (Sighting::Presumed, _) => found.is_none(),
            (Sighting::Content { .. }, None) => false,
            (Sighting::Lock { is_exclusive }, Some(file))
                if file.is_file() || file.is_directory() =>
            {
                if open(file).and_then(|file| is_locked(&file, *is_exclusive)).unwrap_or(true) {
                    return Some(Obstacle::conflict_at(path, "is locked outside the transaction"));
                }
                true
            }
            (Sighting::Lock { .. }, _) => true,
        };
        (!is_same).then(|| Obstacle::conflict_at(path, "was changed outside the transaction"))
    }
}
