//! The policies in force, with their overrides.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sxn_api::methods::{Mode, Override, PolicyInfo, Source};
use sxn_api::text::unescape;
use sxn_common::control::{self, ModeOverride, NEVER};
use sxn_common::races::Rule;
use sxn_host::clock;
use sxn_policy::calls::model::Calls;
use sxn_policy::compile::Scheduled;
use sxn_policy::host::Questions;
use sxn_policy::model::Policy;
use sxn_policy::secrets::{Pattern, Standing};
use sxn_policy::{ADDED, BUILT_IN, FOUND, source};

use super::secret_inputs::{Added, SecretInputs};

/// Stands for a policy's name among the problems, if the directory cannot be applied at all.
pub const WHOLE_DIRECTORY: &str = "";

#[derive(Debug)]
pub struct Entry {
    pub text: String,
    pub policy: Policy,
    pub source: Source,
    pub questions: Questions,
}

/// A policy that stands in for the lasting one of its name.
#[derive(Clone)]
pub struct Timed {
    pub entry: Arc<Entry>,
    pub until: u64,
}

/// Times are nanoseconds since boot.
#[derive(Clone, Default)]
pub struct PolicySet {
    pub lasting: BTreeMap<String, Arc<Entry>>,
    pub timed: BTreeMap<String, Timed>,
    pub modes: BTreeMap<String, ModeOverride>,
    /// Why a file in the directory is not in force, by the policy's name.
    pub problems: BTreeMap<String, String>,
    /// `None` while the store of labels cannot be read.
    pub secrets: Option<Arc<SecretInputs>>,
}

impl Entry {
    /// The error is rendered for people, and calls the text `file`.
    pub fn new(name: &str, file: &str, text: String, source: Source) -> Result<Arc<Self>, String> {
        let parsed = source::check_name(name).and_then(|()| sxn_policy::parse(&text));
        let policy = parsed.map_err(|error| error.render(file, &text))?;
        let questions = Questions::of(&policy);
        Ok(Arc::new(Self { text, policy, source, questions }))
    }
}

fn contents(calls: &Calls) -> impl Iterator<Item = (String, u64)> {
    let counts = [
        ("allowed", calls.listed().len()),
        ("denied", calls.deny.len()),
        ("sites", calls.objects.iter().map(|object| object.sites.len()).sum()),
        ("objects", calls.objects.len()),
        ("constrained", calls.watched().len()),
    ];
    counts.into_iter().map(|(name, count)| (name.to_owned(), count as u64))
}

impl PolicySet {
    /// Ends an edit: adds the built-in policies that no file replaces, drops the overrides of what
    /// has gone, and gives out bits. None is taken from the policies of `before`, which are still
    /// in force.
    pub fn complete(&mut self, before: &Self) {
        self.add_built_in();
        self.modes
            .retain(|name, _| self.lasting.contains_key(name) || self.timed.contains_key(name));
        let names = self.names_with_secrets();
        let mut in_use = before.names_with_secrets().iter().map(|name| before.bit_of(name)).sum();
        for name in &names {
            in_use |= self.bit_of(name);
        }
        let Some(inputs) = &mut self.secrets else { return };
        for name in &names {
            if inputs.bit_of(name) == 0 {
                Arc::make_mut(inputs).assign(name, in_use);
                in_use |= inputs.bit_of(name);
            }
        }
    }

    fn add_built_in(&mut self) {
        let has_secrets = |name: &str| {
            let entry = self.lasting.get(name).filter(|entry| entry.source != Source::BuiltIn);
            entry.is_some_and(|entry| entry.policy.secrets.is_some())
        };
        let mut wanted = BUILT_IN.to_vec();
        if self.added().any(|added| !has_secrets(&added.policy)) {
            wanted.push(ADDED);
        } else {
            self.lasting.retain(|name, entry| name != ADDED.0 || entry.source != Source::BuiltIn);
        }
        for (name, text) in wanted {
            if !self.lasting.contains_key(name)
                && let Ok(entry) = Entry::new(name, name, text.into(), Source::BuiltIn)
            {
                self.lasting.insert(name.to_owned(), entry);
            }
        }
    }

    /// The version that is in force now.
    pub fn get(&self, name: &str) -> Option<&Arc<Entry>> {
        self.timed.get(name).map(|timed| &timed.entry).or(self.lasting.get(name))
    }

    /// The lasting and the timed policies, so a name can come twice.
    pub fn entries(&self) -> impl Iterator<Item = (&String, &Arc<Entry>)> {
        self.lasting.iter().chain(self.timed.iter().map(|(name, timed)| (name, &timed.entry)))
    }

    /// The lasting policies that come from files.
    pub fn files(&self) -> impl Iterator<Item = (&String, &Arc<Entry>)> {
        self.lasting.iter().filter(|(_, entry)| entry.source != Source::BuiltIn)
    }

    /// The entries whose text `before` does not have under their name.
    pub fn new_since(&self, before: &Self) -> Vec<(&String, &Arc<Entry>)> {
        let known: BTreeSet<_> =
            before.entries().map(|(name, entry)| (name, &entry.text)).collect();
        self.entries().filter(|(name, entry)| !known.contains(&(*name, &entry.text))).collect()
    }

    pub fn questions(&self) -> Questions {
        let mut all = Questions::default();
        for (_, entry) in self.entries() {
            all.add(&entry.questions);
        }
        let directories = self.added().filter(|added| added.is_directory);
        all.paths.extend(directories.map(|added| unescape(&added.path)));
        all
    }

    pub fn has_secrets(&self, name: &str) -> bool {
        self.get(name).is_some_and(|entry| entry.policy.secrets.is_some())
    }

    fn names_with_secrets(&self) -> BTreeSet<String> {
        let entries = self.entries().filter(|(_, entry)| entry.policy.secrets.is_some());
        entries.map(|(name, _)| name.clone()).collect()
    }

    pub fn bit_of(&self, name: &str) -> u64 {
        self.secrets.as_ref().map_or(0, |inputs| inputs.bit_of(name))
    }

    /// The policies in force that have one of these bits.
    pub fn names_of(&self, bits: u64) -> Vec<String> {
        let mut names = self.names_with_secrets();
        names.retain(|name| self.bit_of(name) & bits != 0 && self.has_secrets(name));
        names.into_iter().collect()
    }

    pub fn added(&self) -> impl Iterator<Item = &Added> {
        // A scan's files go with their policy. Other terms would not trust their readers.
        let counts =
            |added: &&Added| !added.policy.starts_with(FOUND) || self.has_secrets(&added.policy);
        self.secrets.iter().flat_map(|inputs| inputs.added.values()).filter(counts)
    }

    /// The policy whose terms an added secret has. Its own may have gone.
    pub fn policy_of<'a>(&self, added: &'a Added) -> &'a str {
        if self.has_secrets(&added.policy) { &added.policy } else { ADDED.0 }
    }

    fn scheduled<'a>(
        &self,
        name: &'a str,
        entry: &'a Entry,
        from: u64,
        until: u64,
    ) -> Scheduled<'a> {
        let mut standing = Standing::default();
        if entry.policy.secrets.is_some() {
            let own =
                self.added().filter(|added| added.is_directory && self.policy_of(added) == name);
            standing.directories = own.map(|added| Pattern(unescape(&added.path))).collect();
            standing.bit = self.bit_of(name);
        }
        let mode_override = self.modes.get(name).copied().unwrap_or_default();
        Scheduled { name, policy: &entry.policy, from, until, mode_override, standing }
    }

    /// Both versions of a policy go to the kernel, which switches at the deadline by itself.
    pub fn schedule(&self) -> Vec<Scheduled<'_>> {
        let mut all = Vec::new();
        for (name, entry) in &self.lasting {
            let from = self.timed.get(name).map_or(0, |timed| timed.until);
            all.push(self.scheduled(name, entry, from, NEVER));
        }
        for (name, timed) in &self.timed {
            all.push(self.scheduled(name, &timed.entry, 0, timed.until));
        }
        all
    }

    /// Drops the overrides that have ended, and says which.
    pub fn expire(&mut self, now: u64) -> Vec<String> {
        let mut ended = Vec::new();
        for (name, _) in self.timed.extract_if(.., |_, timed| timed.until <= now) {
            ended.push(format!("the timed policy {name} has ended"));
        }
        let has_ended = |mode: &ModeOverride| mode.until().is_some_and(|until| until <= now);
        for (name, _) in self.modes.extract_if(.., |_, mode| has_ended(mode)) {
            ended.push(format!("policy {name} is back in its own mode"));
        }
        ended
    }

    /// When the first override ends.
    pub fn next_expiry(&self) -> Option<u64> {
        let modes = self.modes.values().filter_map(|mode| mode.until());
        self.timed.values().map(|timed| timed.until).chain(modes).min()
    }

    fn overridden_mode(&self, name: &str) -> Option<Mode> {
        let is_audit = self.modes.get(name)?.over(0, 0) == control::Mode::Audit as u32;
        Some(if is_audit { Mode::Audit } else { Mode::Enforce })
    }

    fn info(&self, name: &str, entry: &Entry) -> PolicyInfo {
        let policy = &entry.policy;
        let actions = policy.races.iter().flat_map(|races| races.actions);
        let races = Rule::ALL.iter().zip(actions);
        PolicyInfo {
            name: name.to_owned(),
            source: entry.source,
            mode: self.overridden_mode(name).unwrap_or(policy.mode),
            races: races.map(|(rule, action)| (rule.word().into(), action.word().into())).collect(),
            calls: policy.calls.iter().flat_map(contents).collect(),
            on_leak: policy.secrets.as_ref().map(|secrets| secrets.on_leak.word().into()),
            on_read: policy.secrets.as_ref().map(|secrets| secrets.on_read.word().into()),
            scoped: policy.scope.is_some(),
            exceptions: policy.exceptions.len() as u64,
            until: self.timed.get(name).map(|timed| clock::timestamp(timed.until)),
        }
    }

    /// The version of each policy that is in force now.
    pub fn in_force(&self) -> BTreeMap<&String, &Arc<Entry>> {
        self.entries().collect()
    }

    pub fn list(&self) -> Vec<PolicyInfo> {
        self.in_force().into_iter().map(|(name, entry)| self.info(name, entry)).collect()
    }

    pub fn overrides(&self) -> Vec<Override> {
        let mut all = Vec::new();
        for (name, timed) in &self.timed {
            let description = format!("timed policy {name}");
            all.push(Override { description, until: Some(clock::timestamp(timed.until)) });
        }
        for (name, mode) in &self.modes {
            let word = self.overridden_mode(name).unwrap_or_default().word();
            let description = format!("policy {name} in {word} mode");
            all.push(Override { description, until: mode.until().map(clock::timestamp) });
        }
        all
    }

    /// What becomes of the lasting policies on the way to `next`, in sentences.
    pub fn changes_to(&self, next: &Self) -> Vec<String> {
        let old: BTreeMap<_, _> = self.files().collect();
        let new: BTreeMap<_, _> = next.files().collect();
        let removed = old.keys().filter(|name| !new.contains_key(*name));
        let mut changes: Vec<_> = removed.map(|name| format!("policy {name} removed")).collect();
        for (name, entry) in new {
            match old.get(name) {
                None => changes.push(format!("policy {name} added")),
                Some(old) if old.text != entry.text => {
                    changes.push(format!("policy {name} changed"))
                }
                Some(_) => {}
            }
        }
        changes
    }
}
