//! What each command would make of the policies. An edit is checked whole, and changes nothing yet.
//! Those that take the disk are not for the main thread.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use jiff::SignedDuration;
use sxn_api::methods::{Mode, PolicyText, Source};
use sxn_api::text::{printable, shown};
use sxn_api::varlink::ErrorKind;
use sxn_common::control::ModeOverride;
use sxn_common::limits::POLICIES;
use sxn_host::clock;
use sxn_policy::compile::kernel_mode;
use sxn_policy::signers::signature_of;

use super::disk::{Disk, Fault, Gate};
use super::set::{Entry, PolicySet, Timed};
use super::settings::Settings;
use crate::files::Edit;

pub struct Proposal {
    pub policies: PolicySet,
    /// `None` leaves them as they are.
    pub settings: Option<Arc<Settings>>,
    /// What has to be stored with it.
    pub files: Vec<Edit>,
    /// The policies that the caller has handed in, and is to hear warnings about.
    pub offered: Vec<(String, Arc<Entry>)>,
    /// In sentences.
    pub changes: Vec<String>,
    pub warnings: Vec<String>,
}

impl Proposal {
    /// One that changes nothing so far.
    pub fn new(current: &PolicySet) -> Self {
        Self {
            policies: current.clone(),
            settings: None,
            files: Vec::new(),
            offered: Vec::new(),
            changes: Vec::new(),
            warnings: Vec::new(),
        }
    }
}

/// As in "1h 30m".
pub fn duration(seconds: u64) -> String {
    let duration = SignedDuration::try_from(Duration::from_secs(seconds));
    format!("{:#}", duration.unwrap_or(SignedDuration::MAX))
}

pub fn unknown(name: &str) -> anyhow::Error {
    let message = format!("there is no policy {}; see `sxnctl policy list`", printable(name));
    ErrorKind::NotFound.because(message).into()
}

fn refusal(faults: &[Fault]) -> anyhow::Error {
    let is_invalid = faults.iter().any(|fault| !fault.may_pass);
    let kind = if is_invalid { ErrorKind::InvalidPolicy } else { ErrorKind::Failed };
    let messages: Vec<_> = faults.iter().map(|fault| fault.message.as_str()).collect();
    kind.because(messages.join("\n")).into()
}

impl From<Fault> for anyhow::Error {
    fn from(fault: Fault) -> Self {
        refusal(&[fault])
    }
}

/// Gives the entry of each text, or what is wrong with all of them.
fn check_all(texts: &[PolicyText], source: Source, gate: &Gate) -> Result<Vec<Arc<Entry>>> {
    if texts.len() > POLICIES {
        let count = texts.len();
        return Err(
            Fault::from(format!("these are {count} policies; the limit is {POLICIES}")).into()
        );
    }
    let mut entries = Vec::new();
    let mut faults = Vec::new();
    let mut names = BTreeSet::new();
    for PolicyText { name, text, signature } in texts {
        let file = format!("{name}.toml");
        let admitted = gate.admit(&file, text, signature.as_deref());
        match admitted.and_then(|()| Ok(Entry::new(name, &file, text.clone(), source)?)) {
            Ok(_) if !names.insert(name) => {
                faults.push(format!("two policies are named {name}").into());
            }
            Ok(entry) => entries.push(entry),
            Err(fault) => faults.push(fault),
        }
    }
    if !faults.is_empty() {
        return Err(refusal(&faults));
    }
    Ok(entries)
}

pub fn load(current: &PolicySet, disk: &Disk, texts: Vec<PolicyText>) -> Result<Proposal> {
    let entries = check_all(&texts, Source::File, &disk.gate())?;
    let mut proposal = Proposal::new(current);
    for (PolicyText { name, text, signature }, entry) in texts.into_iter().zip(entries) {
        let path = disk.place_of(&name)?;
        proposal.changes.push(format!("policy {name} loaded, and kept as {}", shown(&path)));
        proposal.files.push(Edit { path: signature_of(&path), text: signature });
        proposal.files.push(Edit { path, text: Some(text) });
        proposal.policies.timed.remove(&name);
        proposal.policies.problems.remove(&name);
        proposal.policies.lasting.insert(name.clone(), entry.clone());
        proposal.offered.push((name, entry));
    }
    Ok(proposal)
}

/// A timed policy is an override, and needs no signature.
pub fn load_for(current: &PolicySet, texts: Vec<PolicyText>, seconds: u64) -> Result<Proposal> {
    let entries = check_all(&texts, Source::Timed, &Gate::Open)?;
    let until = clock::deadline(Some(seconds));
    let mut proposal = Proposal::new(current);
    for (PolicyText { name, .. }, entry) in texts.into_iter().zip(entries) {
        proposal.changes.push(format!("policy {name} loaded for {}", duration(seconds)));
        proposal.policies.timed.insert(name.clone(), Timed { entry: entry.clone(), until });
        proposal.offered.push((name, entry));
    }
    Ok(proposal)
}

/// Takes `sxnd.toml` and the whole policy directory, or nothing.
pub fn reload(current: &PolicySet, old_settings: &Settings, disk: &Disk) -> Result<Proposal> {
    let settings = disk.read_settings()?;
    let reading = disk.read()?;
    let mut proposal = Proposal::new(current);
    proposal.policies.lasting.retain(|_, entry| entry.source == Source::BuiltIn);
    proposal.policies.problems.clear();
    let mut faults = Vec::new();
    for (name, entry) in reading.policies {
        match entry {
            Ok(entry) => proposal.offered.push((name, entry)),
            Err(fault) => faults.push(fault),
        }
    }
    proposal.policies.lasting.extend(proposal.offered.iter().cloned());
    if !faults.is_empty() {
        return Err(refusal(&faults));
    }
    proposal.changes = current.changes_to(&proposal.policies);
    if settings.text != old_settings.text {
        proposal.changes.push("sxnd.toml changed".to_owned());
    }
    proposal.settings = Some(Arc::new(settings));
    proposal.warnings = reading.warnings;
    Ok(proposal)
}

pub fn remove(current: &PolicySet, disk: &Disk, name: &str) -> Result<Proposal> {
    let mut proposal = Proposal::new(current);
    let set = &mut proposal.policies;
    let timed = set.timed.remove(name);
    let lasting = set.lasting.remove(name);
    set.problems.remove(name);
    match disk.file_of(name)? {
        Some(path) => {
            proposal.files.push(Edit { path: signature_of(&path), text: None });
            proposal.files.push(Edit { path, text: None });
        }
        None if timed.is_some() => {}
        None => {
            let entry = lasting.ok_or_else(|| unknown(name))?;
            if entry.source == Source::BuiltIn {
                bail!(
                    "{name} is built in: replace it with a policy of that name, \
                     or run `sxnctl policy mode {name} audit`"
                );
            }
        }
    }
    set.complete(current);
    if !set.has_secrets(name)
        && let Some(inputs) = &mut set.secrets
    {
        Arc::make_mut(inputs).release(name);
    }
    let back = if set.get(name).is_some() { "; the built-in one is back" } else { "" };
    proposal.changes.push(format!("policy {} removed{back}", printable(name)));
    Ok(proposal)
}

pub fn set_mode(
    current: &PolicySet,
    name: &str,
    mode: Mode,
    seconds: Option<u64>,
) -> Result<Proposal> {
    let own = current.get(name).ok_or_else(|| unknown(name))?.policy.mode;
    let word = mode.word();
    let mut proposal = Proposal::new(current);
    if mode == own && seconds.is_none() {
        proposal.policies.modes.remove(name);
        proposal.changes.push(format!("policy {name} is in its own mode, {word}"));
        return Ok(proposal);
    }
    let mode = ModeOverride::new(kernel_mode(mode), clock::deadline(seconds));
    proposal.policies.modes.insert(name.to_owned(), mode);
    let span = match seconds {
        Some(seconds) => format!("for {}", duration(seconds)),
        None => "until reboot".to_owned(),
    };
    proposal.changes.push(format!("policy {name} is in {word} mode {span}"));
    Ok(proposal)
}
