//! Judges a [lookalike] by rules that ignore case, if one of its directories does. Otherwise it
//! is opened in the very directory that was tried.
//!
//! [lookalike]: crate::plan::lookalikes

use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result};
use sxn_proc::link_to;

use super::Brief;
use super::call::Notification;
use crate::locked;
use crate::plan::case::{self, Case};
use crate::plan::names::{self, Name};
use crate::plan::protections::Protections;
use crate::plan::rules::Rules;

/// Those of a [`Brief`], for every spelling.
pub struct Folded {
    pub rules: Rules,
    pub view_rules: Option<Rules>,
    pub protections: Protections,
}

impl Folded {
    fn new(brief: &Brief) -> Self {
        let fold = |rules: &Rules| Rules { case: Case::Ignored, ..rules.clone() };
        let mut protections = Protections::clone(&brief.protections);
        protections.ignore_case(&[Name::new()]);
        let view_rules = brief.view_rules.as_ref().map(fold);
        Self { rules: fold(&brief.rules), view_rules, protections }
    }
}

/// Holds the directory of `host`. Fails with `EACCES` unless each of its last `depth` parts can
/// stand only for itself. Each step starts from the directory that was tried.
fn walk_as_spelled(host: &[u8], depth: usize) -> Result<OwnedFd> {
    let start = names::directories(host).rev().take(depth).last().unwrap_or_default();
    let mut parts = names::parts(&host[start.len()..]).peekable();
    let mut directory = names::open(start, OFlags::DIRECTORY, Mode::empty())?;
    while let Some(part) = parts.next() {
        if case::may_respell(&directory, part) {
            return Err(Errno::ACCESS);
        }
        if parts.peek().is_some() {
            directory = names::open_in(&directory, part, OFlags::DIRECTORY, Mode::empty())?;
        }
    }
    Ok(directory)
}

/// Holds the directory of `host`, unless that may have a short name in it, which no rule can judge.
fn hold_without_short_name(host: &[u8]) -> Result<OwnedFd> {
    let directory = names::pin(names::split(host).0)?;
    let is_alias = case::has_short_name(host)
        && case::may_have_short_names(link_to(&directory).as_os_str().as_bytes());
    if is_alias { Err(Errno::ACCESS) } else { Ok(directory) }
}

impl Notification<'_> {
    /// Set once this call has met a lookalike where case is ignored.
    pub fn folded(&self) -> Option<&Folded> {
        let fold = || Folded::new(&self.agent.brief);
        self.ignores_case.get().then(|| self.agent.folded.get_or_init(fold))
    }

    /// Comes before the verdict on `name`, and before the trail opens it.
    pub fn consider_spelling(&self, name: &[u8]) {
        let depth = self.agent.brief.lookalikes.depth(name);
        self.trail.ends_in(depth.map(|depth| self.hold_directory(name, depth)));
    }

    fn hold_directory(&self, name: &[u8], depth: usize) -> Result<OwnedFd> {
        let host = self.rules().host(name);
        let _moving = locked(&self.agent.moving);
        match walk_as_spelled(&host, depth) {
            Err(Errno::ACCESS) => {
                self.ignores_case.set(true);
                hold_without_short_name(&host)
            }
            held => held,
        }
    }

    /// Whether `name` may answer to a spelling that a rule is about. Its caller holds `moving`.
    pub fn answers_to_a_rule(&self, name: &[u8]) -> bool {
        let depth = self.agent.brief.lookalikes.depth(name);
        depth.is_some_and(|depth| walk_as_spelled(&self.rules().host(name), depth).is_err())
    }
}
