//! The folder on bpffs that keeps sxn's programs attached when no daemon runs.
//!
//! ```text
//! control                     the control map
//! proof                       a link whose use is always refused
//! maps/NAME-KEY-VALUE-SIZE    a map, named after its layout
//! links-OBJECT-ID-COUNT/      one set of attached programs; two during an upgrade
//! calls-OBJECT-ID/            the same for the call rules, whose programs depend on the policies
//! secrets-OBJECT/             the same for secrets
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
use sxn_common::control::{Mode, Word};
use sxn_proc::Fields;

use crate::control::Control;
use crate::links;

const BPFFS: &str = "/sys/fs/bpf";
/// In the run folder while programs are meant to be attached.
pub const EXPECTED_FILE: &str = "attached";
pub const EXPECTED_CALLS_FILE: &str = "attached-calls";
pub const EXPECTED_SECRETS_FILE: &str = "attached-secrets";
/// In the run folder: the timed policies, and the modes that have been set for single ones.
pub const OVERRIDES_FILE: &str = "overrides/policies.json";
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

/// Mounts bpffs and makes the folders and the proof's link, where they are missing.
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

/// One set of attached programs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkSet {
    /// A hash of the BPF object and its settings.
    pub object: u64,
    pub id: u64,
    /// How many links the set has when it is whole.
    pub links: u64,
}

impl LinkSet {
    pub fn all() -> Result<Vec<Self>> {
        let parse = |name: &str| {
            let mut numbers = name.strip_prefix("links-")?.split('-');
            let mut next = || u64::from_str_radix(numbers.next()?, 16).ok();
            Some(Self { object: next()?, id: next()?, links: next()? })
        };
        Ok(names_in(&root())?.iter().filter_map(|name| parse(name)).collect())
    }

    pub fn path(&self) -> PathBuf {
        root().join(format!("links-{:016x}-{:016x}-{:x}", self.object, self.id, self.links))
    }

    pub fn is_whole(&self) -> Result<bool> {
        Ok(names_in(&self.path())?.len() as u64 == self.links)
    }
}

/// The folders of the race rules' links.
pub fn race_sets() -> Result<Vec<PathBuf>> {
    Ok(LinkSet::all()?.iter().map(LinkSet::path).collect())
}

pub fn call_sets() -> Result<Vec<PathBuf>> {
    starting_with("calls-")
}

pub fn secret_sets() -> Result<Vec<PathBuf>> {
    starting_with("secrets-")
}

/// The folders of what isolates transactions. Each has its links in [`TX_LINKS`].
pub fn tx_sets() -> Result<Vec<PathBuf>> {
    starting_with("tx-")
}

/// For each protection, the folders in which its programs are pinned.
pub fn sets() -> Result<[(&'static str, Vec<PathBuf>); 4]> {
    Ok([
        ("races", race_sets()?),
        ("calls", call_sets()?),
        ("tx", tx_sets()?.iter().map(|set| set.join(TX_LINKS)).collect()),
        ("secrets", secret_sets()?),
    ])
}

fn starting_with(prefix: &str) -> Result<Vec<PathBuf>> {
    let names = names_in(&root())?.into_iter().filter(|name| name.starts_with(prefix));
    Ok(names.map(|name| root().join(name)).collect())
}

/// How often a preemptible kernel has skipped a program because another task was inside it.
pub fn skipped(program: impl AsFd) -> Result<u64> {
    Ok(Fields::of_descriptor(program)?.number("recursion_misses")?)
}

pub fn links_in(folders: &[PathBuf]) -> Result<u64> {
    folders.iter().map(|folder| Ok(names_in(folder)?.len() as u64)).sum()
}

pub fn paths_in(folder: &Path) -> Result<Vec<PathBuf>> {
    Ok(names_in(folder)?.iter().map(|name| folder.join(name)).collect())
}

/// The names in a folder; none if it is missing.
pub fn names_in(folder: &Path) -> Result<Vec<String>> {
    let names = match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => entries.and_then(|entries| {
            entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
        }),
    };
    names.with_context(|| format!("cannot list {}", folder.display()))
}

/// Treats a removal of something that is already gone as a success.
pub fn gone(removal: io::Result<()>) -> io::Result<()> {
    removal.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// Removes every pin. Gives whether there were any.
///
/// A hung daemon keeps the programs attached through its descriptors, so they are switched off too.
pub fn unload(run_dir: &Path) -> Result<bool> {
    if let Some(mut control) = Control::open()? {
        control.set(Word::Override, 0)?;
        control.set(Word::Mode, UNLOADED)?;
    }
    let loaded = root().exists();
    for file in [EXPECTED_FILE, EXPECTED_CALLS_FILE, EXPECTED_SECRETS_FILE, OVERRIDES_FILE] {
        gone(fs::remove_file(run_dir.join(file)))?;
    }
    links::detach(&sets()?.map(|(_, folders)| folders).concat(), Vec::new())?;
    gone(fs::remove_dir_all(root()))
        .with_context(|| format!("cannot remove {}", root().display()))?;
    Ok(loaded)
}
