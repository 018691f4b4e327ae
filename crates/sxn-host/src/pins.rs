//! The directory on bpffs that keeps sxn's programs attached when no daemon runs.
//!
//! ```text
//! control                     the control map
//! proof                       a link whose use is always refused
//! maps/NAME-KEY-VALUE-SIZE    a map, named after its layout
//! links-OBJECT-ID/            one set of the race rules' programs; two during an upgrade
//! calls-OBJECT-ID/            the same for the call rules
//! secrets-OBJECT-ID/          the same for secrets
//! tx-OBJECT/                  the programs and maps that isolate transactions, while any are open
//! ```

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, lchown, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use nix::mount::{MsFlags, mount};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};
use sxn_common::PROOF_USER;
use sxn_common::component::Component;
use sxn_common::control::{Mode, Word};
use sxn_proc::Fields;

use crate::control::Control;
use crate::links;

const BPFFS: &str = "/sys/fs/bpf";
/// In the run directory: the timed policies, and the modes that have been set for single ones.
pub const OVERRIDES_FILE: &str = "overrides/policies.json";
/// In the run directory: a link to the state directory, for what stores while no daemon runs.
pub const STATE_LINK: &str = "state";
pub const TX_LINKS: &str = "links";

/// In [`Word::Mode`]: the programs read it as off, and a daemon as the order to stop.
pub const UNLOADED: u64 = 1 << 32 | Mode::Off as u64;

pub fn root() -> PathBuf {
    Path::new(BPFFS).join("sxn")
}

pub fn maps() -> PathBuf {
    root().join("maps")
}

fn proof() -> PathBuf {
    root().join("proof")
}

/// Mounts bpffs and makes the directories and the proof's link, where they are missing.
pub fn prepare() -> Result<()> {
    if statfs(BPFFS).with_context(|| format!("cannot look at {BPFFS}"))?.filesystem_type()
        != BPF_FS_MAGIC
    {
        let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
        mount(Some("bpf"), BPFFS, Some("bpf"), flags, Some("mode=700"))
            .with_context(|| format!("cannot mount bpffs at {BPFFS}"))?;
    }
    let made = DirBuilder::new().recursive(true).mode(0o700).create(maps());
    made.with_context(|| format!("cannot make {}", maps().display()))?;
    if !proof().is_symlink() {
        symlink("maps", proof())?;
    }
    lchown(proof(), Some(PROOF_USER), None).context("cannot give the proof's link away")
}

/// Attacks the caller, which must be root, with a foreign link, and expects the kernel to refuse.
pub fn prove() -> Result<()> {
    File::open(maps()).with_context(|| format!("cannot open {}", maps().display()))?;
    match File::open(proof()) {
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Ok(()),
        Err(error) => Err(error).context("cannot try the proof's link"),
        Ok(_) => bail!("the kernel let a test attack through"),
    }
}

/// What starts the names of a component's directories.
pub fn prefix(component: Component) -> &'static str {
    match component {
        Component::Races => "links",
        other => other.word(),
    }
}

/// The file that holds the number of a component's links, while any are meant to be attached.
pub fn marker(run_dir: &Path, component: Component) -> PathBuf {
    match component {
        Component::Races => run_dir.join("attached"),
        other => run_dir.join(format!("attached-{}", other.word())),
    }
}

/// The directory of each set of a component's programs.
pub fn sets(component: Component) -> Result<Vec<PathBuf>> {
    let start = format!("{}-", prefix(component));
    let names = names_in(&root())?.into_iter().filter(|name| name.starts_with(&start));
    Ok(names.map(|name| root().join(name)).collect())
}

/// The directories that hold a component's links.
pub fn link_directories(component: Component) -> Result<Vec<PathBuf>> {
    let mut directories = sets(component)?;
    if component == Component::Tx {
        directories.iter_mut().for_each(|set| set.push(TX_LINKS));
    }
    Ok(directories)
}

/// The same, for all components.
pub fn all_link_directories() -> Result<Vec<PathBuf>> {
    let mut all = Vec::new();
    for component in Component::ALL {
        all.extend(link_directories(*component)?);
    }
    Ok(all)
}

/// The links in the largest set of a component's programs.
pub fn count_links(component: Component) -> Result<u64> {
    let mut most = 0;
    for directory in link_directories(component)? {
        most = most.max(names_in(&directory)?.len() as u64);
    }
    Ok(most)
}

/// How often a preemptible kernel has skipped a program because another task was inside it.
pub fn skipped(program: impl AsFd) -> Result<u64> {
    Ok(Fields::of_descriptor(program)?.number("recursion_misses")?)
}

pub fn paths_in(directory: &Path) -> Result<Vec<PathBuf>> {
    Ok(names_in(directory)?.iter().map(|name| directory.join(name)).collect())
}

/// The names in a directory; none if it is missing.
pub fn names_in(directory: &Path) -> Result<Vec<String>> {
    let names = match fs::read_dir(directory) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries.and_then(|entries| {
            entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
        }),
    };
    names.with_context(|| format!("cannot list {}", directory.display()))
}

/// Treats a removal of something that is already gone as a success.
pub fn gone(removal: io::Result<()>) -> io::Result<()> {
    removal.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// The first step of an unload, since it can fail.
pub fn forget_overrides(run_dir: &Path) -> Result<()> {
    let path = run_dir.join(OVERRIDES_FILE);
    gone(fs::remove_file(&path)).with_context(|| format!("cannot remove {}", path.display()))
}

/// Removes every pin. Gives whether there were any.
///
/// A hung daemon keeps the programs attached through its descriptors, so they are switched off too.
pub fn unload(run_dir: &Path) -> Result<bool> {
    forget_overrides(run_dir)?;
    if let Some(control) = Control::open()? {
        control.set(Word::Override, 0)?;
        control.set(Word::Mode, UNLOADED)?;
    }
    let loaded = root().exists();
    for component in Component::ALL {
        gone(fs::remove_file(marker(run_dir, *component)))?;
    }
    links::detach(&all_link_directories()?, Vec::new())?;
    gone(fs::remove_dir_all(root()))
        .with_context(|| format!("cannot remove {}", root().display()))?;
    Ok(loaded)
}
