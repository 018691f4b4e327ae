//! What `secret scan --apply` does with its findings: which policy each gets, and whom that trusts.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use sxn_api::methods::{GetPolicy, ListPolicies, LoadPolicies, PolicyText};
use sxn_api::secrets::Trust;
use sxn_api::text::unescape;
use sxn_policy::secrets::OnRead;

use super::kinds::SETTINGS;
use super::mentions::Texts;
use super::terms::{Terms, UNDER_CRON};
use super::users;
use crate::context::{Context, require_root};
use crate::output::{FAINT, counted};

pub struct Part {
    pub terms: Terms,
    pub on_read: OnRead,
    /// The text that is in force, if any.
    loaded: Option<String>,
    files: usize,
    /// Those on this machine that use the files, each with the reason.
    users: BTreeMap<Trust, String>,
}

/// By the policy's name.
pub struct Plan(pub BTreeMap<String, Part>);

/// The texts of those of `names` that the daemon has.
fn loaded_texts(names: &[&String], context: &Context) -> Result<BTreeMap<String, String>> {
    let mut texts = BTreeMap::new();
    if require_root().is_ok() {
        let policies = context.try_call(&ListPolicies {})?.into_iter().flat_map(|all| all.policies);
        for policy in policies.filter(|policy| names.contains(&&policy.name)) {
            let PolicyText { name, text, .. } = context.call(&GetPolicy { name: policy.name })?;
            texts.insert(name, text);
        }
    }
    Ok(texts)
}

/// Whether a pattern for a program can match anything here.
fn is_installed(pattern: &str) -> bool {
    match pattern.split_once('*') {
        None => Path::new(pattern).exists(),
        Some(("", _)) => true,
        Some((start, _)) => {
            let (directory, name) = start.rsplit_once('/').unwrap_or_default();
            let mut entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
            entries.any(|entry| entry.file_name().to_string_lossy().starts_with(name))
        }
    }
}

impl Plan {
    /// `files` has the paths for each policy.
    pub fn new(
        files: &BTreeMap<String, Vec<String>>,
        labelled: &HashSet<String>,
        context: &Context,
    ) -> Result<Self> {
        let mut parts = BTreeMap::new();
        if files.is_empty() {
            return Ok(Self(parts));
        }
        let all_users = users::all(&Texts { labelled })?;
        let mut texts = loaded_texts(&files.keys().collect::<Vec<_>>(), context)?;
        for (policy, paths) in files {
            let loaded = texts.remove(policy);
            let terms = loaded.as_deref().map_or_else(|| Terms::usual(policy), Terms::of_text);
            let mut terms = terms.with_context(|| format!("cannot add to policy {policy}"))?;
            let on_read =
                terms.parsed().with_context(|| format!("cannot use policy {policy}"))?.on_read;
            let paths: Vec<PathBuf> =
                paths.iter().map(|path| OsString::from_vec(unescape(path)).into()).collect();
            let mut users = BTreeMap::new();
            for user in &all_users {
                let reason = paths.iter().find_map(|path| user.reason(path, policy));
                users.extend(reason.map(|reason| (user.trust(), reason)));
            }
            if policy == SETTINGS {
                users.extend(paths.iter().find_map(|path| users::php_console(path)));
            }
            for (trust, reason) in &users {
                terms.add(trust, Some(reason))?;
            }
            parts
                .insert(policy.clone(), Part { terms, on_read, loaded, files: paths.len(), users });
        }
        Ok(Self(parts))
    }

    pub fn show(&self) -> Result<()> {
        for (policy, part) in &self.0 {
            let stance = match part.on_read {
                OnRead::Deny => "only the trusted may open",
                OnRead::Follow => "a reader that is not trusted can send nothing after reading",
            };
            say!("\npolicy {policy}: {stance} its {}", counted(part.files as u64, "secret"));
            for (trust, reason) in &part.users {
                let limit = if trust.key == UNDER_CRON { " under cron" } else { "" };
                say!("  trusts {}{limit}: {reason}", trust.value);
            }
            let mut usual = part.terms.trusted();
            usual.retain(|trust| !part.users.contains_key(trust));
            usual.retain(|trust| trust.key == "trusted_units" || is_installed(&trust.value));
            let name = |trust: &Trust| match &*trust.key {
                "trusted_root_programs" => format!("{} (as root)", trust.value),
                _ => trust.value.clone(),
            };
            let names: Vec<_> = usual.iter().map(name).collect();
            if !names.is_empty() {
                say!("  {FAINT}trusts {}{FAINT:#}", names.join(", "));
            }
        }
        Ok(())
    }

    /// The trust has to be in force before any file gets its label.
    pub fn load(&self, context: &Context) -> Result<()> {
        let mut policies = Vec::new();
        for (name, part) in &self.0 {
            let text = part.terms.text();
            if part.loaded.as_ref() != Some(&text) {
                policies.push(PolicyText { name: name.clone(), text, signature: None });
            }
        }
        if !policies.is_empty() {
            let loaded = context.change(&LoadPolicies { policies, seconds: None });
            loaded.context("nothing was labelled; `--policy NAME` uses a policy of your own")?;
        }
        Ok(())
    }
}
