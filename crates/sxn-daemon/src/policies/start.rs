//! What a daemon starts with. A file that has become invalid keeps its last good version. None of
//! this is for the main thread.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail};
use sxn_api::text::printable;
use sxn_api::varlink::ErrorKind;
use sxn_policy::config;
use tracing::warn;

use super::disk::{Disk, Fault};
use super::set::{Entry, PolicySet, WHOLE_DIRECTORY};
use super::settings::Settings;

#[derive(Default)]
pub struct Found {
    pub settings: Settings,
    pub lasting: BTreeMap<String, Arc<Entry>>,
    pub problems: BTreeMap<String, String>,
    pub warnings: Vec<String>,
    /// Something could not be read, and may be later.
    pub is_incomplete: bool,
}

/// A fault that may pass is an error: to go on would drop a policy that the kernel may be
/// enforcing.
fn last_good(disk: &Disk) -> Result<BTreeMap<String, Arc<Entry>>> {
    let give_up = |fault: Fault| {
        if fault.may_pass {
            bail!(fault.message);
        }
        warn!("{}", fault.message);
        Ok(())
    };
    let mut entries = BTreeMap::new();
    match disk.read_last_good() {
        Ok(reading) => {
            for (name, entry) in reading.policies {
                match entry {
                    Ok(entry) => _ = entries.insert(name, entry),
                    Err(fault) => give_up(fault)?,
                }
            }
        }
        Err(fault) => give_up(fault)?,
    }
    Ok(entries)
}

fn state_of(fault: &Fault) -> &'static str {
    if fault.may_pass { "cannot be read" } else { "is invalid" }
}

impl Found {
    pub fn read(disk: &Disk) -> Result<Self> {
        let mut found = Self::default();
        found.read_settings(disk)?;
        found.read_policies(disk)?;
        Ok(found)
    }

    /// With no good version to go back to, a mistake is an error: the mode must not be guessed.
    fn read_settings(&mut self, disk: &Disk) -> Result<()> {
        let fault = match disk.read_settings() {
            Ok(settings) => {
                self.settings = settings;
                return Ok(());
            }
            Err(fault) => fault,
        };
        self.settings = match disk.read_last_good_settings() {
            Ok(Some(settings)) => settings,
            Err(other) if other.may_pass => bail!(other.message),
            _ if fault.may_pass => bail!(fault.message),
            _ => bail!(ErrorKind::InvalidPolicy.because(fault.message)),
        };
        self.settings.problem = Some(format!(
            "{} {}, so its last good version is in use: {}",
            config::FILE,
            state_of(&fault),
            fault.message
        ));
        self.is_incomplete |= fault.may_pass;
        Ok(())
    }

    fn read_policies(&mut self, disk: &Disk) -> Result<()> {
        let reading = match disk.read() {
            Ok(reading) => reading,
            Err(fault) => {
                self.is_incomplete |= fault.may_pass;
                return self.fall_back(disk, &fault.message);
            }
        };
        self.warnings = reading.warnings;
        let has_faults = reading.policies.values().any(Result::is_err);
        let mut last_good = if has_faults { last_good(disk)? } else { BTreeMap::new() };
        for (name, entry) in reading.policies {
            let fault = match entry {
                Ok(entry) => {
                    self.lasting.insert(name, entry);
                    continue;
                }
                Err(fault) => fault,
            };
            let mut fate = "it is not in force";
            if let Some(entry) = last_good.remove(&name) {
                self.lasting.insert(name.clone(), entry);
                fate = "its last good version is in force";
            }
            let policy = printable(&name);
            let problem =
                format!("policy {policy} {}, so {fate}: {}", state_of(&fault), fault.message);
            self.problems.insert(name, problem);
            self.is_incomplete |= fault.may_pass;
        }
        Ok(())
    }

    /// Takes the last good versions in place of the whole directory.
    pub fn fall_back(&mut self, disk: &Disk, cause: &str) -> Result<()> {
        self.lasting = last_good(disk)?;
        let problem = format!(
            "the policy directory cannot be applied, so earlier policies are in force: {cause}"
        );
        self.problems = [(WHOLE_DIRECTORY.into(), problem)].into();
        Ok(())
    }

    /// `base` with these as its lasting policies.
    pub fn set(&self, base: &PolicySet) -> PolicySet {
        PolicySet { lasting: self.lasting.clone(), problems: self.problems.clone(), ..base.clone() }
    }
}
