//! The file that carries timed policies and policies' modes from one daemon to the next, until a
//! reboot.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use sxn_api::methods::Source;
use sxn_api::text::shown;
use sxn_common::control::ModeOverride;
use sxn_host::pins;
use sxn_proc::boot_id;

use super::set::{Entry, PolicySet, Timed};
use crate::files::{self, Edit};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    /// Deadlines count from this boot.
    boot: String,
    /// Each policy's text and deadline.
    timed: BTreeMap<String, (String, u64)>,
    modes: BTreeMap<String, u64>,
}

/// `None` if the set has no overrides.
fn text(set: &PolicySet) -> Result<Option<String>> {
    if set.timed.is_empty() && set.modes.is_empty() {
        return Ok(None);
    }
    let timed = set.timed.iter();
    let timed = timed.map(|(name, timed)| (name.clone(), (timed.entry.text.clone(), timed.until)));
    let modes = set.modes.iter().map(|(name, mode)| (name.clone(), mode.0));
    let stored = Stored {
        version: VERSION,
        boot: boot_id()?,
        timed: timed.collect(),
        modes: modes.collect(),
    };
    Ok(Some(serde_json::to_string(&stored)?))
}

/// What gives the file the overrides of `set`.
pub fn edit(run_dir: &Path, set: &PolicySet) -> Result<Edit> {
    Ok(Edit { path: run_dir.join(pins::OVERRIDES_FILE), text: text(set)? })
}

pub fn differ(one: &PolicySet, other: &PolicySet) -> Result<bool> {
    Ok(text(one)? != text(other)?)
}

/// A set with only the overrides that an earlier daemon of this boot had. Not for the main thread.
pub fn recall(run_dir: &Path) -> Result<PolicySet> {
    let path = run_dir.join(pins::OVERRIDES_FILE);
    let mut set = PolicySet::default();
    if !path.try_exists()? {
        return Ok(set);
    }
    let name = shown(&path);
    let file = files::open(&path).with_context(|| format!("cannot read {name}"))?;
    files::check_file(&path, &file).map_err(|error| anyhow!(error.cause.summary(&name, "")))?;
    let stored: Stored = serde_json::from_reader(std::io::BufReader::new(file))
        .with_context(|| format!("cannot read {name}"))?;
    ensure!(stored.version == VERSION, "a later sxn has written {name}");
    if stored.boot != boot_id()? {
        return Ok(set);
    }
    for (name, (text, until)) in stored.timed {
        let entry = Entry::new(&name, &name, text, Source::Timed).map_err(anyhow::Error::msg)?;
        set.timed.insert(name, Timed { entry, until });
    }
    set.modes.extend(stored.modes.into_iter().map(|(name, mode)| (name, ModeOverride(mode))));
    Ok(set)
}
