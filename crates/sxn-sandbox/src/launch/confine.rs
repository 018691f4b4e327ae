//! The Landlock rules of the command and of the agent.

use std::os::fd::AsFd;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail};
use rustix::fs::{FileType, fstat};
use rustix::io::Errno;
use sxn_policy::sandbox::Rights;

use super::Way;
use crate::Unenforceable;
use crate::agent::Brief;
use crate::agent::resolve::rights_of;
use crate::plan::{PTS, SHM, names};
use crate::sys::landlock::{self, *};

/// Before it, Landlock refused every move between directories.
const OLDEST: u32 = 2;

static VERSION: LazyLock<u32> = LazyLock::new(|| landlock::version().unwrap_or(0));

pub fn version() -> Result<u32> {
    if *VERSION < OLDEST {
        bail!(Unenforceable(
            "a sandbox needs Linux 6.1 or later with `landlock` in /sys/kernel/security/lsm".into()
        ));
    }
    Ok(*VERSION)
}

pub fn has_signal_scope() -> bool {
    *VERSION >= 6
}

fn access(rights: Rights) -> u64 {
    let truncate = if *VERSION >= 3 { TRUNCATE } else { 0 };
    let table = [
        (Rights::READ, READ_FILE | READ_DIR),
        (
            Rights::WRITE,
            WRITE_FILE | truncate | MAKE_DIR | MAKE_REG | MAKE_SOCK | MAKE_FIFO | MAKE_SYM | REFER,
        ),
        (Rights::UNLINK, REMOVE_DIR | REMOVE_FILE | REFER),
        (Rights::EXEC, EXECUTE),
    ];
    table.iter().filter(|(right, _)| rights.has(*right)).fold(0, |all, (_, bits)| all | bits)
}

fn allow(ruleset: &Ruleset, file: impl AsFd, rights: Rights) -> Result<(), Errno> {
    let is_directory = FileType::from_raw_mode(fstat(&file)?.st_mode).is_dir();
    match access(rights)
        & if is_directory { u64::MAX } else { EXECUTE | READ_FILE | WRITE_FILE | TRUNCATE }
    {
        0 => Ok(()),
        access => ruleset.allow(file, access),
    }
}

/// What has gone, or is out of this user's reach, gets no rule.
fn allow_name(ruleset: &Ruleset, name: &[u8], rights: Rights) -> Result<()> {
    let Ok(file) = names::pin(name) else { return Ok(()) };
    allow(ruleset, file, rights)
        .with_context(|| format!("Landlock refuses a rule for {}", names::shown(name)))
}

fn enforce(ruleset: Ruleset) -> Result<()> {
    ruleset.enforce().context("cannot turn Landlock on")
}

pub fn command(way: &Way) -> Result<()> {
    let scopes = if has_signal_scope() { SCOPE_SIGNAL } else { 0 };
    let ruleset = Ruleset::new(access(Rights::ALL) | MAKE_CHAR | MAKE_BLOCK, scopes)?;
    match way {
        Way::Delegate(programs) => {
            programs
                .iter()
                .try_for_each(|name| allow_name(&ruleset, name, Rights::READ | Rights::EXEC))?;
        }
        Way::View(layout) => {
            layout
                .access
                .iter()
                .try_for_each(|(name, rights)| allow_name(&ruleset, name, *rights))?;
            // For /dev/stdout and its like. Pipes and sockets need no rule, and take none.
            for stream in [rustix::stdio::stdin(), rustix::stdio::stdout(), rustix::stdio::stderr()]
            {
                _ = allow(&ruleset, stream, rights_of(stream)?);
            }
        }
    }
    enforce(ruleset)
}

/// A second fence, of whole directories, around the thread that calls this and all that it starts.
/// It also tells the agent which processes are inside.
pub fn agent(brief: &Brief) -> Result<()> {
    super::identity::keep_only(rustix::thread::CapabilitySet::NET_BIND_SERVICE)?;
    let rules = &brief.rules;
    let all = Rights::READ | Rights::CHANGE;
    let ruleset = Ruleset::new(access(all), 0)?;
    let around = |name: &[u8], rights: Rights| {
        // A rule's own name may be replaced, or be yet to come.
        let is_lasting = rights == Rights::READ && names::is_directory(name);
        let directory =
            names::directories(name).rev().find(|directory| names::is_directory(directory));
        let is_device = || names::kind(name) == Some(FileType::CharacterDevice);
        allow_name(
            &ruleset,
            match directory {
                Some(directory) if !is_lasting && !is_device() => directory,
                _ => name,
            },
            rights,
        )
    };
    for (grant, rights) in &rules.grants {
        around(
            &rules.host(&grant.root),
            if (*rights & Rights::CHANGE).is_empty() { Rights::READ } else { all },
        )?;
    }
    let sockets = brief
        .plan
        .network
        .listen
        .iter()
        .filter_map(|rule| rule.path())
        .map(|pattern| rules.host(&pattern.root));
    for name in sockets.chain(rules.remaps.values().cloned()).chain(brief.terminal.clone()) {
        around(&name, all)?;
    }
    allow_name(&ruleset, SHM, all)?;
    allow_name(&ruleset, PTS, all)?;
    // The user may allow any path.
    if brief.consent.is_some() {
        allow_name(&ruleset, b"", all)?;
    }
    enforce(ruleset)
}
