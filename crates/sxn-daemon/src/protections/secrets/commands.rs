//! What `sxnctl secret` asks of the labels.
//!
//! No path of an ordinary user's is looked up: it is compared with those of their labelled files.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use sxn_api::secrets::{Scrubbing, Secret, Why};
use sxn_api::text::{printable, shown, unescape};
use sxn_api::varlink::{ErrorKind, Refusal};
use sxn_common::secrets::{Label, Mark, Probe};
use sxn_policy::secrets::Pattern;
use sxn_policy::{ADDED, FOUND};
use sxn_proc::Fields;
use sxn_twin::Scrubber;
use tokio::time::timeout;

use super::naming::{self, Naming};
use super::rows::Entry;
use super::state::SharedLabels;
use super::whereabouts::{self, Located};
use super::{path_of, search};
use crate::policies::Desired;
use crate::policies::secret_inputs::Added;
use crate::policies::set::PolicySet;
use crate::stall::{self, RemoteMounts, in_background};

/// After this the list is given as far as it is known.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(120);

pub enum Subject {
    File(String),
    Process(u32),
}

/// The labels, and what is in force.
pub struct Commands<'a> {
    pub state: &'a SharedLabels,
    pub desired: &'a Desired,
    /// The uid of the caller.
    pub user: u32,
}

/// In the one spelling that the store has.
pub(super) fn normal(parameter: &str, path: &str) -> Result<String> {
    let path = path_of(path);
    if !path.is_absolute() {
        let message = format!("{} is not an absolute path", shown(&path));
        bail!(Refusal::invalid_parameter(parameter, message));
    }
    Ok(shown(path.components().collect::<PathBuf>()))
}

impl Subject {
    /// A thread's id stands for its process.
    pub fn new(path: Option<String>, pid: Option<u32>) -> Result<Self> {
        match (path, pid) {
            (Some(path), None) => Ok(Self::File(normal("path", &path)?)),
            (None, Some(thread)) => match sxn_proc::process_of(thread) {
                Ok(pid) => Ok(Self::Process(pid)),
                Err(error) => bail!(ErrorKind::NotFound.because(error)),
            },
            _ => bail!(Refusal::invalid_parameter("path", "give a path or a pid")),
        }
    }
}

/// Whether what is to be added is a directory. Not for the main thread.
fn is_directory(text: &str, mounts: &RemoteMounts) -> Result<bool> {
    let path = path_of(text);
    let owned = path.clone();
    let found = mounts.limit(&path, stall::TIMEOUT, move || fs::symlink_metadata(owned)).flatten();
    let kind = found.with_context(|| format!("cannot look at {text}"))?.file_type();
    if kind.is_file() {
        return Ok(false);
    }
    ensure!(kind.is_dir(), "{text} is neither a file nor a directory");
    ensure!(
        !text.contains(['*', '?']) && path.as_os_str().len() <= Pattern::BYTES && path != *"/",
        "a directory to add is not /, and has at most {} bytes and no * or ?",
        Pattern::BYTES
    );
    Ok(true)
}

impl Commands<'_> {
    pub(super) fn set(&self) -> &PolicySet {
        &self.desired.policies
    }

    /// `None` while the programs are not attached.
    pub(super) async fn probe(&self, path: &str, add: u64) -> Result<Option<Probe>> {
        let Some(labels) = self.state.borrow().labels() else { return Ok(None) };
        let owned = path_of(path);
        let found = in_background(move || labels.probe(&owned, add, &RemoteMounts::read())).await;
        let found = found.with_context(|| format!("cannot look at {path}"))?;
        self.state.borrow_mut().take_steps()?;
        Ok(Some(found))
    }

    pub(super) fn label(&self, found: Option<Probe>) -> Option<Label> {
        self.state.borrow().labels()?.get(&found?.identity)
    }

    /// Unless the caller says, it is one that names the path already, or else the only one.
    fn policy_for(&self, path: &str, naming: &Naming) -> String {
        let mut names = self.set().names_of(naming.of(path));
        if names.is_empty() {
            names = self.set().names_of(u64::MAX);
            // A scan's policy is for one kind of file.
            names.retain(|name| !name.starts_with(FOUND));
            if names.len() != 1 {
                return ADDED.0.into();
            }
        }
        names.swap_remove(0)
    }

    /// Checks what `secret add` is to add.
    pub async fn plan_additions(
        &self,
        paths: &[String],
        policy: Option<&str>,
    ) -> Result<Vec<Added>> {
        let naming = Naming::new(self.desired);
        let mut all = Vec::new();
        for path in paths {
            let path = normal("paths", path)?;
            let policy = policy.map_or_else(|| self.policy_for(&path, &naming), str::to_owned);
            let is_built_in = policy == ADDED.0 && self.set().get(&policy).is_none();
            if !self.set().has_secrets(&policy) && !is_built_in {
                let message =
                    format!("there is no policy {} with a [secrets] table", printable(policy));
                bail!(ErrorKind::NotFound.because(message));
            }
            all.push(Added { path, policy, is_directory: false });
        }
        in_background(move || {
            let mounts = RemoteMounts::read();
            for added in &mut all {
                added.is_directory = is_directory(&added.path, &mounts)?;
            }
            Ok(all)
        })
        .await
    }

    /// Labels the files that have been added. Root may add a stranger's file in a user's directory,
    /// which its name alone would not label. One failure does not keep the others from their
    /// labels.
    pub async fn label_additions(&self, all: &[Added]) -> Result<()> {
        let Some(labels) = self.state.borrow().labels() else { return Ok(()) };
        let files = all.iter().filter(|added| !added.is_directory);
        let files: Vec<_> =
            files.map(|file| (file.path.clone(), self.set().bit_of(&file.policy))).collect();
        let outcome = in_background(move || {
            let mounts = RemoteMounts::read();
            let label = |path: &str, bit| {
                let found = labels.probe(&path_of(path), bit, &mounts);
                let found = found.with_context(|| format!("cannot look at {path}"))?;
                ensure!(
                    labels.get(&found.identity).is_some(),
                    "there is no room for the label of {path}"
                );
                Ok(())
            };
            let mut outcome = Ok(());
            for (path, bit) in files {
                outcome = outcome.and(label(&path, bit));
            }
            outcome
        });
        let outcome = outcome.await;
        self.state.borrow_mut().store_all().context("their labels cannot be stored yet")?;
        outcome
    }

    /// The path under which a file has been added. It may have been moved since.
    pub async fn find_added(&self, path: &str) -> Result<String> {
        let path = normal("paths", path)?;
        let is_added = |path: &str| self.set().added().any(|added| added.path == path);
        if is_added(&path) {
            return Ok(path);
        }
        if let Ok(Some(found)) = self.probe(&path, 0).await
            && let Some(entry) = self.state.borrow_mut().store.get(&found.identity)?
            && let Some(name) = entry.names().find(|name| is_added(name))
        {
            return Ok(name.to_owned());
        }
        let hint = "`sxnctl secret why` says whether a pattern names it, or it is derived";
        bail!(ErrorKind::NotFound.because(format!("{path} has not been added; {hint}")))
    }

    /// A sentence for each of `paths` that a policy names.
    pub fn still_named(&self, paths: &[String]) -> Vec<String> {
        let naming = Naming::new(self.desired);
        let sentence = |path: &String| {
            let name = self.set().names_of(naming.of(path)).pop()?;
            Some(format!("policy {name} still names {path}"))
        };
        paths.iter().filter_map(sentence).collect()
    }

    /// What the search for secrets has met.
    pub fn warnings(&self) -> Vec<String> {
        let state = self.state.borrow();
        let searches = state.attached.iter().map(|attached| &attached.search);
        searches.flat_map(|search| [search.problems(), search.warnings()].concat()).collect()
    }

    /// Whether it is on one of the caller's secrets, or derives from those alone.
    pub(super) fn is_callers(&self, label: &Label) -> bool {
        match label.own {
            _ if self.user == 0 => true,
            0 => label.derived.belongs_to(self.user),
            _ => label.account == self.user,
        }
    }

    /// The caller's labelled files, by their present names.
    pub(super) async fn files(&self) -> Result<Vec<Located>> {
        self.state.borrow_mut().take_steps()?;
        let mut entries = self.state.borrow_mut().store.all()?;
        entries.retain(|entry| self.is_callers(&entry.label) && !entry.label.identity.is_relic());
        let Some(labels) = self.state.borrow().labels() else {
            let unchecked = |entry| Located { entry, has_moved: false, is_missing: false };
            return Ok(entries.into_iter().map(unchecked).collect());
        };
        let files = in_background(move || whereabouts::locate(entries, &labels)).await;
        let store = &mut self.state.borrow_mut().store;
        for Located { entry, .. } in files.iter().filter(|file| file.has_moved) {
            if let Some(stored) = store.get(&entry.label.identity)? {
                store.put(Entry { path: entry.path.clone(), ..stored });
            }
        }
        Ok(files)
    }

    /// The label of the caller's file at `path`.
    pub(super) async fn label_at(&self, path: &str) -> Result<Option<Label>> {
        if self.user == 0 {
            return Ok(self.label(self.probe(path, 0).await?));
        }
        let files = self.files().await?;
        let file = files.iter().find(|file| file.entry.path == path && !file.is_missing);
        let labels = self.state.borrow().labels();
        let label =
            file.zip(labels).and_then(|(file, labels)| labels.get(&file.entry.label.identity));
        Ok(label.filter(|label| self.is_callers(label)))
    }

    /// Fails unless the process, and all that it is tainted by, is the caller's.
    pub(super) fn taint_of(&self, pid: u32) -> Result<Mark> {
        let taint = self.state.borrow().labels().and_then(|labels| labels.taint(pid));
        let mark = taint.unwrap_or_default().mark;
        let refusal =
            |cause| ErrorKind::PermissionDenied.because(format!("permission denied: {cause}"));
        if self.user == 0 {
            return Ok(mark);
        }
        if Fields::status(pid)?.number::<u32>("Uid")? != self.user {
            bail!(refusal(format!("process {pid} is not yours")));
        }
        if !mark.belongs_to(self.user) {
            bail!(refusal(format!("process {pid} is tainted by another's secret, so ask root")));
        }
        Ok(mark)
    }

    /// `None` if none of its policies is in force.
    fn listed(&self, file: Located, is_added: impl Fn(&str) -> bool) -> Option<Secret> {
        let Located { entry, is_missing, .. } = file;
        let policies = self.set().names_of(entry.label.own | entry.label.derived.policies);
        if policies.is_empty() {
            return None;
        }
        let mut from = None;
        let source = if self.set().names_of(entry.label.own).is_empty() {
            from = entry.trail.map(|trail| trail.secret).filter(|secret| !secret.is_empty());
            "derived"
        } else if entry.names().any(is_added) {
            "added"
        } else {
            "pattern"
        };
        Some(Secret { path: entry.path, is_missing, source: source.into(), policies, from })
    }

    pub async fn list(&self) -> Result<Vec<Secret>> {
        if self.user == 0 {
            if let Some(attached) = &mut self.state.borrow_mut().attached {
                attached.search.start_over();
            }
            // `status` says that the search is still under way.
            _ = timeout(SEARCH_TIMEOUT, search::resume(self.state)).await;
        }

        let inputs = self.set().secrets.clone().unwrap_or_default();
        let directories: Vec<_> = self.set().added().filter(|added| added.is_directory).collect();
        let is_added = |name: &str| {
            inputs.added.contains_key(name)
                || directories.iter().any(|added| Path::new(name).starts_with(&added.path))
        };
        let files = self.files().await?.into_iter();
        let mut secrets: Vec<_> = files.filter_map(|file| self.listed(file, is_added)).collect();
        let shown_directories = if self.user == 0 { &directories[..] } else { &[] };
        for added in shown_directories {
            secrets.push(Secret {
                path: format!("{}/", added.path),
                is_missing: false,
                source: "added".into(),
                policies: vec![self.set().policy_of(added).into()],
                from: None,
            });
        }
        secrets.sort_by(|one, other| one.path.cmp(&other.path));
        Ok(secrets)
    }

    pub async fn explain(&self, subject: Subject) -> Result<Why> {
        let mut label = Label::default();
        let mut entry = Entry::default();
        match subject {
            Subject::Process(pid) => label.derived = self.taint_of(pid)?,
            Subject::File(path) => {
                if let Some(found) = self.label_at(&path).await? {
                    label = found;
                    entry = self.state.borrow_mut().store.get(&label.identity)?.unwrap_or_default();
                }
            }
        }
        if self.user != 0 && !label.derived.belongs_to(self.user) {
            label.derived = Mark::default();
        }
        let mut why = Why {
            secret_of: self.set().names_of(label.own),
            derived_from: self.set().names_of(label.derived.policies & !label.own),
            ..Why::default()
        };
        if !why.secret_of.is_empty() {
            why.named = entry.names().last().map(str::to_owned);
        }
        if !why.derived_from.is_empty() {
            why.trail = entry.trail.or_else(|| self.state.borrow_mut().trail_of(&label.derived));
        }
        Ok(why)
    }

    pub async fn scrubbing(&self, path: &str) -> Result<Scrubbing> {
        let path = normal("path", path)?;
        let Label { own, derived, .. } =
            self.label(self.probe(&path, 0).await?).unwrap_or_default();
        let policies = if own == 0 { u64::MAX } else { own };
        let scrubbers = naming::scrubbers(self.desired);
        Ok(Scrubbing {
            command: Scrubber::choose(&scrubbers, policies, &unescape(&path)).cloned(),
            is_derived: !self.set().names_of(derived.policies & !own).is_empty(),
        })
    }
}
