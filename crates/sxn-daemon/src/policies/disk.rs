//! Where policies are kept: the administrator's directory, and the last good copies. None of this
//! is for the main thread.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;
use sxn_api::methods::Source;
use sxn_api::text::{printable, shown};
use sxn_common::limits::POLICIES;
use sxn_host::pins::{gone, names_in};
use sxn_policy::config;
use sxn_policy::signers::{self, Signers, signature_of};
use sxn_policy::source::name_of;
use tracing::warn;

use super::set::{Entry, PolicySet, WHOLE_DIRECTORY};
use super::settings::Settings;
use crate::files::{self, Unreadable};
use crate::store::on_state_disk;
use crate::{Options, stall};

const POLICY_DIRECTORY: &str = "policy.d";
/// What editors, package managers and signing leave beside a policy.
const LEFTOVERS: [&str; 8] =
    ["~", ".sig", ".bak", ".swp", ".dpkg-old", ".dpkg-dist", ".rpmnew", ".rpmsave"];

/// What is wrong with a file or a directory, for people.
#[derive(Clone, Debug)]
pub struct Fault {
    pub message: String,
    /// It could not be read, and another try may work.
    pub may_pass: bool,
}

impl Fault {
    pub fn about(file: &str, error: Unreadable) -> Self {
        Self { message: error.cause.summary(file, ""), may_pass: error.may_pass }
    }
}

impl From<String> for Fault {
    fn from(message: String) -> Self {
        Self { message, may_pass: false }
    }
}

/// Which policies `allowed_signers` lets in.
pub enum Gate {
    Open,
    Signed(Signers),
    /// The file cannot be read.
    Shut(Fault),
}

impl Gate {
    pub fn admit(&self, file: &str, text: &str, signature: Option<&str>) -> Result<(), Fault> {
        let verdict = match self {
            Self::Open => Ok(()),
            Self::Signed(signers) => {
                signers.verify(text, signature, Timestamp::now()).map_err(Fault::from)
            }
            Self::Shut(Fault { message, may_pass }) => Err(Fault {
                message: format!("its signature cannot be checked: {message}"),
                may_pass: *may_pass,
            }),
        };
        verdict.map_err(|fault| Fault {
            message: printable(format!("{file}: {}", fault.message)),
            ..fault
        })
    }

    /// The same for a text whose signature lies beside `path`.
    fn admit_file(&self, file: &str, text: &str, path: &Path) -> Result<(), Fault> {
        if matches!(self, Self::Open) {
            return Ok(());
        }
        let path = signature_of(path);
        let signature = files::read_untrusted(&path);
        let signature = signature.map_err(|error| Fault::about(&shown(&path), error))?;
        self.admit(file, text, signature.as_deref())
    }
}

#[derive(Default)]
pub struct Reading {
    /// Each policy, or what is wrong with it.
    pub policies: BTreeMap<String, Result<Arc<Entry>, Fault>>,
    pub warnings: Vec<String>,
}

#[derive(Clone)]
pub struct Disk {
    config_dir: PathBuf,
    state_dir: PathBuf,
}

/// Sorted, and without leftovers. A directory that others can write has none.
fn files_in(directory: &Path) -> Result<Vec<PathBuf>, Fault> {
    let owned = directory.to_owned();
    let list = move || -> Result<_, Unreadable> {
        files::check_directory(&owned)?;
        if !owned.try_exists()? {
            return Ok(Vec::new());
        }
        Ok(fs::read_dir(&owned)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<_>>()?)
    };
    let name = shown(directory);
    let listed = stall::limit(&name, stall::TIMEOUT, list).map_err(Unreadable::from);
    let mut paths: Vec<PathBuf> = listed.flatten().map_err(|error| Fault::about(&name, error))?;
    paths.retain(|path| {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        !name.starts_with(['.', '#']) && !LEFTOVERS.iter().any(|end| name.ends_with(end))
    });
    paths.sort();
    Ok(paths)
}

fn read_policy(name: &str, path: &Path, source: Source, gate: &Gate) -> Result<Arc<Entry>, Fault> {
    let file = shown(path);
    let text = files::read_trusted(path).map_err(|error| Fault::about(&file, error))?;
    let text = text.unwrap_or_default();
    gate.admit_file(&file, &text, path)?;
    Ok(Entry::new(name, &file, text, source)?)
}

fn read_directory(directory: &Path, source: Source, gate: &Gate) -> Result<Reading, Fault> {
    let paths = files_in(directory)?;
    let count = paths.iter().filter_map(|path| name_of(path)).count();
    if count > POLICIES {
        let directory = shown(directory);
        return Err(format!("{directory} holds {count} policies; the limit is {POLICIES}").into());
    }
    let mut reading = Reading::default();
    for path in paths {
        let file = shown(&path);
        let Some(name) = name_of(&path) else {
            reading
                .warnings
                .push(format!("{file} is ignored, since its name does not end in .toml"));
            continue;
        };
        let entry = if reading.policies.contains_key(&name) {
            Err(format!("{file}: another file holds a policy of this name").into())
        } else {
            read_policy(&name, &path, source, gate)
        };
        reading.policies.insert(name, entry);
    }
    Ok(reading)
}

impl Disk {
    pub fn new(options: &Options) -> Self {
        Self { config_dir: options.config_dir.clone(), state_dir: options.state_dir.clone() }
    }

    fn directory(&self) -> PathBuf {
        self.config_dir.join(POLICY_DIRECTORY)
    }

    fn last_good(&self) -> PathBuf {
        self.state_dir.join("last-good")
    }

    /// A read-only `/etc` must not keep the built-in policies from starting.
    pub fn make_directory(&self) {
        let directory = self.directory();
        let name = shown(&directory);
        let made =
            stall::limit(&name, stall::TIMEOUT, move || files::make_directory(&directory, 0o755));
        if let Err(error) = made.map_err(anyhow::Error::from).flatten() {
            warn!("{error:#}");
        }
    }

    pub fn gate(&self) -> Gate {
        match files::read_trusted(&self.config_dir.join(signers::FILE)) {
            Ok(None) => Gate::Open,
            Ok(Some(text)) => Gate::Signed(Signers::parse(&text)),
            Err(error) => Gate::Shut(Fault::about(signers::FILE, error)),
        }
    }

    /// A sentence for each policy in force that `allowed_signers` would not let in now.
    pub fn unsigned(&self, set: &PolicySet) -> Vec<String> {
        let gate = self.gate();
        if matches!(gate, Gate::Open) {
            return Vec::new();
        }
        let mut faults = Vec::new();
        for (name, entry) in set.files().filter(|(_, entry)| entry.source == Source::File) {
            let Ok(Some(path)) = self.file_of(name) else { continue };
            let verdict =
                gate.admit_file(&format!("policy {name} is in force"), &entry.text, &path);
            faults.extend(verdict.err().map(|fault| fault.message));
        }
        faults
    }

    pub fn read_settings(&self) -> Result<Settings, Fault> {
        let directory = self.config_dir.clone();
        let name = shown(&directory);
        // Whoever can write there can also remove the files.
        let checked =
            stall::limit(&name, stall::TIMEOUT, move || files::check_directory(&directory));
        checked.map_err(Unreadable::from).flatten().map_err(|error| Fault::about(&name, error))?;
        Settings::read(&self.config_dir.join(config::FILE))
    }

    /// `None` if there never was a good one.
    pub fn read_last_good_settings(&self) -> Result<Option<Settings>, Fault> {
        let path = self.last_good().join(config::FILE);
        let text =
            files::read_trusted(&path).map_err(|error| Fault::about(&shown(&path), error))?;
        text.map(|_| Settings::read(&path)).transpose()
    }

    pub fn read(&self) -> Result<Reading, Fault> {
        read_directory(&self.directory(), Source::File, &self.gate())
    }

    pub fn read_last_good(&self) -> Result<Reading, Fault> {
        read_directory(&self.last_good().join(POLICY_DIRECTORY), Source::LastGood, &Gate::Open)
    }

    /// The file in the directory that holds the policy `name`.
    pub fn file_of(&self, name: &str) -> Result<Option<PathBuf>, Fault> {
        let mut paths = files_in(&self.directory())?.into_iter();
        Ok(paths.find(|path| name_of(path).is_some_and(|found| found == name)))
    }

    /// The same, or else where a new one goes.
    pub fn place_of(&self, name: &str) -> Result<PathBuf, Fault> {
        Ok(self.file_of(name)?.unwrap_or_else(|| self.directory().join(format!("{name}.toml"))))
    }

    /// Keeps the last good versions for the next daemon. Those of the `removed` policies go in any
    /// case.
    pub fn remember(&self, set: &PolicySet, settings: &Settings, removed: &[String]) -> Result<()> {
        let top = self.last_good();
        let directory = top.join(POLICY_DIRECTORY);
        let file_name = |name: &str| format!("{name}.toml");
        let mut wanted: BTreeMap<_, _> = set
            .files()
            .map(|(name, entry)| (directory.join(file_name(name)), entry.text.clone()))
            .collect();
        wanted.insert(top.join(config::FILE), settings.text.clone());
        let removed: Vec<_> = removed.iter().map(|name| file_name(name)).collect();
        // While the directory cannot be applied, the set may lack policies that nobody has removed.
        let is_whole = !set.problems.contains_key(WHOLE_DIRECTORY);

        let state_dir = self.state_dir.clone();
        let kept: Vec<_> = wanted.keys().cloned().collect();
        on_state_disk(&self.state_dir, move || {
            files::make_directory(&state_dir, 0o700)?;
            files::make_directory(&directory, 0o700)?;
            for name in names_in(&directory)? {
                let path = directory.join(&name);
                if !kept.contains(&path) && (is_whole || removed.contains(&name)) {
                    gone(fs::remove_file(path))?;
                }
            }
            Ok(())
        })?;
        for (path, text) in wanted {
            on_state_disk(&self.state_dir, move || files::keep(&path, &text))?;
        }
        Ok(())
    }
}
