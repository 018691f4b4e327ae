//! What a policy's names mean on a machine.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, PathBuf};

use jiff::Timestamp;
use sxn_api::text::escape;

use crate::compile::{Scheduled, compile};
use crate::model::{Account, Path, Policy};

/// As in the kernel.
const LINKS_IN_A_PATH: u32 = 40;

pub trait Host {
    fn uid(&self, name: &str) -> Option<u32>;

    /// The uids of a group's members.
    fn members(&self, group: &Account) -> Vec<u32>;

    /// The path by which the kernel knows `path`.
    fn resolve(&self, path: &Path) -> Path {
        resolve(path)
    }

    fn exists(&self, path: &[u8]) -> bool {
        exists(path)
    }

    fn user(&self, user: &Account) -> Option<u32> {
        match user {
            Account::Name(name) => self.uid(name),
            Account::Id(uid) => Some(*uid),
        }
    }
}

/// All that some policies ask of a [`Host`], so that it can be looked up ahead.
#[derive(Clone, Debug, Default)]
pub struct Questions {
    pub users: BTreeSet<String>,
    pub groups: BTreeSet<Account>,
    /// To resolve.
    pub paths: BTreeSet<Path>,
    /// Whether they exist.
    pub programs: BTreeSet<Path>,
}

/// Notes each question, and answers none.
#[derive(Default)]
struct Listener(RefCell<Questions>);

impl Host for Listener {
    fn uid(&self, name: &str) -> Option<u32> {
        self.0.borrow_mut().users.insert(name.to_owned());
        None
    }

    fn members(&self, group: &Account) -> Vec<u32> {
        self.0.borrow_mut().groups.insert(group.clone());
        Vec::new()
    }

    fn resolve(&self, path: &Path) -> Path {
        self.0.borrow_mut().paths.insert(path.clone());
        path.clone()
    }

    fn exists(&self, path: &[u8]) -> bool {
        self.0.borrow_mut().programs.insert(path.to_vec());
        false
    }
}

impl Questions {
    pub fn of(policy: &Policy) -> Self {
        let listener = Listener::default();
        // A policy that is past a limit has asked all of its questions by then, or is never used.
        _ = compile(&[Scheduled::always("", policy)], &listener, 0, Timestamp::UNIX_EPOCH);
        warnings(policy, &listener, Timestamp::UNIX_EPOCH);
        for (pattern, _) in policy.secrets.iter().flat_map(|secrets| &secrets.scrubbers) {
            pattern.spellings(&listener);
        }
        listener.0.into_inner()
    }

    pub fn add(&mut self, more: &Self) {
        self.users.extend(more.users.iter().cloned());
        self.groups.extend(more.groups.iter().cloned());
        self.paths.extend(more.paths.iter().cloned());
        self.programs.extend(more.programs.iter().cloned());
    }

    pub fn remove(&mut self, answered: &Self) {
        self.users = &self.users - &answered.users;
        self.groups = &self.groups - &answered.groups;
        self.paths = &self.paths - &answered.paths;
        self.programs = &self.programs - &answered.programs;
    }
}

pub fn exists(path: &[u8]) -> bool {
    fs::symlink_metadata(OsStr::from_bytes(path)).is_ok()
}

/// Follows only the links that root made and nobody else can move, such as `/bin`. Any other would
/// let its owner point an exception wherever they like.
pub fn resolve(path: &[u8]) -> Path {
    let mut resolved = PathBuf::from("/");
    let mut links_left = LINKS_IN_A_PATH;
    follow_roots_links(&mut resolved, OsStr::from_bytes(path).as_ref(), &mut links_left);
    let resolved = resolved.into_os_string().into_vec();
    if resolved == b"/" { Vec::new() } else { resolved }
}

/// The target of a link that only root can have put where it is. It looks from the top down, so it
/// never goes where a user can lead it.
fn target_of_roots_link(path: &std::path::Path) -> Option<PathBuf> {
    // Where a link of procfs leads depends on who asks.
    if path.starts_with("/proc") {
        return None;
    }
    let mut walked = PathBuf::new();
    for component in path.components() {
        walked.push(component);
        let found = fs::symlink_metadata(&walked).ok()?;
        if found.uid() != 0 || !found.is_symlink() && found.mode() & 0o022 != 0 {
            return None;
        }
    }
    fs::read_link(path).ok()
}

fn follow_roots_links(resolved: &mut PathBuf, path: &std::path::Path, links_left: &mut u32) {
    for component in path.components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir => _ = resolved.pop(),
            _ => resolved.push(component),
        }
        if *links_left > 0
            && let Some(target) = target_of_roots_link(resolved)
        {
            *links_left -= 1;
            resolved.pop();
            follow_roots_links(resolved, &target, links_left);
        }
    }
}

/// The programs that a policy expects on this machine, and that are not there.
fn missing_programs<'a>(policy: &'a Policy, host: &impl Host) -> Vec<&'a [u8]> {
    let is_missing = |program: &&[u8]| program.starts_with(b"/") && !host.exists(program);
    let selectors = policy.selectors().filter(|selector| selector.containers.is_none());
    let mut expected: Vec<_> =
        selectors.flat_map(|selector| &selector.programs).map(Vec::as_slice).collect();
    if let Some(secrets) = &policy.secrets {
        let scrubbers = secrets.scrubbers.iter().map(|(_, command)| command);
        let commands = scrubbers.chain([&secrets.notify]);
        expected.extend(commands.filter_map(|command| command.first()).map(String::as_bytes));

        // A list for many machines names more than any one has.
        let trusted = secrets.trusted_programs.iter().map(|pattern| &pattern.0[..]);
        let has_wildcard = |path: &[u8]| path.iter().any(|byte| b"*?".contains(byte));
        if trusted.clone().all(|path| !has_wildcard(path) && is_missing(&path)) {
            expected.extend(trusted);
        }
    }
    expected.retain(is_missing);
    expected
}

/// What is valid in a policy, but probably not what was meant.
pub fn warnings(policy: &Policy, host: &impl Host, now: Timestamp) -> BTreeSet<String> {
    let mut warnings = BTreeSet::new();
    for user in policy.users() {
        if let Account::Name(name) = user
            && host.uid(name).is_none()
        {
            warnings.insert(format!(
                "there is no user \"{}\" yet, so that entry matches nobody",
                escape(name.as_bytes())
            ));
        }
    }
    for program in missing_programs(policy, host) {
        warnings.insert(format!("there is no program {} yet", escape(program)));
    }
    for (number, exception) in (1..).zip(&policy.exceptions) {
        if exception.expires.is_some_and(|expires| expires <= now) {
            warnings.insert(format!("exception {number} has expired"));
        }
    }
    warnings.extend(policy.calls.iter().flat_map(|calls| calls.loopholes()));
    if let Some(calls) = &policy.calls {
        let both = calls.allow.intersection(&calls.deny);
        warnings.extend(
            both.map(|call| format!("{} is in `allow` and in `deny`, so it is denied", call.name)),
        );
        if !calls.is_closed() && calls.deny.is_empty() && calls.watched().is_empty() {
            warnings.insert("its [calls] table has no rules".to_owned());
        }
    }
    if policy.sandbox.is_some() {
        warnings.insert("its [sandbox] table holds only under `sxnctl sandbox run`".to_owned());
    } else if policy.races.is_none()
        && policy.calls.is_none()
        && policy.secrets.is_none()
        && policy.exceptions.is_empty()
    {
        warnings.insert(
            "it has no [races], [calls], [secrets] or [[except]], so it does nothing".to_owned(),
        );
    }
    warnings
}
