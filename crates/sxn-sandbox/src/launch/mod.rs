//! Starts a sandbox, and stays with it until it ends.
//!
//! ```text
//! agent (this process) ── reaper (leads the session, reaps, kills what is left) ── command
//! ```

mod channel;
mod confine;
mod duties;
mod environment;
mod identity;
mod reaper;
mod scratch;
mod services;
mod supervise;
mod terminal;
mod view;

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use sxn_policy::sandbox::{Endpoint, Pattern, Rights, Sandbox};
use sxn_proxy::Vault;

pub use self::confine::has_signal_scope;
pub use self::environment::build as environment;
use self::scratch::Scratch;
use self::services::Services;
use self::supervise::End;
pub use self::terminal::Keyboard;
use crate::agent::ids::Emulation;
use crate::agent::{Brief, Duties, Watch};
use crate::consent::{Ask, Consent};
use crate::journal::{Journal, Notes, Witness};
use crate::plan::layout::Layout;
use crate::plan::lookalikes::Lookalikes;
use crate::plan::names::Name;
use crate::plan::protections::{PathSet, Protection, Protections};
use crate::plan::{Plan, case, programs};
use crate::{Engine, Unenforceable};

/// Where a run that has a /tmp of its own keeps its directories.
const OTHER_TMP: &str = "/var/tmp";

/// How paths are enforced.
pub enum Way {
    View(Layout),
    /// With the trees and files that may be run.
    Delegate(Vec<Name>),
}

impl Way {
    pub fn engine(&self) -> Engine {
        if matches!(self, Self::View(_)) { Engine::View } else { Engine::Delegate }
    }
}

/// What a run can have that no policy has a key for.
#[derive(Default)]
pub struct Extras {
    pub protections: Protections,
    /// Directories that a search has found to ignore case, by their real names.
    pub ignoring_case: Vec<Name>,
    pub vault: Vault,
    /// It may run servers on the loopback interface, and reach those.
    pub has_loopback: bool,
    pub has_private_tmp: bool,
    /// A view is to note the paths that it refuses, at some cost.
    pub lists_refusals: bool,
    /// The socket of the ssh-agent that it may sign with.
    pub ssh_agent: Option<PathBuf>,
    /// The way to named hosts, if the environment names none.
    pub company_proxy: Option<String>,
    /// It is called only if there is a terminal.
    pub ask: Option<Ask>,
    pub timeout: Option<Duration>,
    /// The `cgroup.procs` of the command's cgroup, open for writing.
    pub cgroup: Option<OwnedFd>,
}

pub struct Request<'a> {
    pub sandbox: Sandbox,
    pub extras: Extras,
    /// Without one: a view if it can be had.
    pub engine: Option<Engine>,
    /// At least the program.
    pub command: &'a [OsString],
    pub is_learning: bool,
    pub witness: Witness,
}

pub struct Outcome {
    pub engine: Engine,
    /// An error if the command could not be started.
    pub status: io::Result<ExitStatus>,
    pub has_timed_out: bool,
    pub notes: Notes,
    /// Otherwise `notes` has no paths that were refused.
    pub lists_paths: bool,
    /// The name that its `$TMPDIR` had.
    pub tmpdir: Option<Name>,
}

/// Tries a view, and then the delegate engine. `attempt` gives `Err` within `Ok` if a view cannot
/// be built. The result comes with the reason why there is no view.
fn choose<T>(
    plan: &Plan,
    wanted: Option<Engine>,
    mut attempt: impl FnMut(Way) -> Result<Result<T, String>>,
) -> Result<(T, Option<String>)> {
    confine::version()?;
    let mut obstacle = None;
    if wanted != Some(Engine::Delegate) {
        match Layout::new(plan)
            .map_or_else(|why| Ok(Err(why)), |layout| attempt(Way::View(layout)))?
        {
            Ok(result) => return Ok((result, None)),
            Err(why) if wanted.is_some() => {
                bail!(Unenforceable(format!("the view engine cannot enforce this policy: {why}")))
            }
            Err(why) => obstacle = Some(why),
        }
    }
    let programs = programs::find(&plan.rules).map_err(|why| {
        let view = obstacle
            .as_ref()
            .map_or("try the view engine".into(), |why| format!("nor can a view: {why}"));
        Unenforceable(format!("the delegate engine cannot enforce this policy: {why}; {view}"))
    })?;
    Ok((attempt(Way::Delegate(programs))?.map_err(anyhow::Error::msg)?, obstacle))
}

/// What `run` would do here, and why that is no view. A view is built and thrown away.
pub fn rehearse(sandbox: &Sandbox, wanted: Option<Engine>) -> Result<(Plan, Way, Option<String>)> {
    let ids = identity::assume(sandbox)?;
    let plan = Plan::new(sandbox)?;
    let (way, obstacle) = choose(&plan, wanted, |way| match &way {
        Way::View(layout) => Ok(view::rehearse(&plan, layout, &ids)?.map(|()| way)),
        Way::Delegate(_) => Ok(Ok(way)),
    })?;
    Ok((plan, way, obstacle))
}

/// Makes the sandbox's `$TMPDIR`, and gives it that.
fn give_tmpdir(sandbox: &mut Sandbox, within: &std::path::Path, rights: Rights) -> Result<Scratch> {
    let scratch = Scratch::new(within)
        .with_context(|| format!("cannot make a directory in {}", sxn_api::text::shown(within)))?;
    let pattern = Pattern::tree(scratch.name.clone());
    sandbox.grant(pattern.clone(), rights);
    sandbox.connect.insert(Endpoint::Unix(pattern.clone()));
    sandbox.listen.insert(Endpoint::Unix(pattern));
    Ok(scratch)
}

/// This process must have one thread. It is good for nothing but reporting afterwards: it has given
/// up root's rights, blocks signals, and keeps the agent's threads.
pub fn run(request: Request) -> Result<Outcome> {
    let Request { mut sandbox, extras, engine, command, is_learning, witness } = request;
    let Extras { mut protections, vault, has_private_tmp, .. } = extras;
    let ids = identity::assume(&sandbox)?;
    let within = if has_private_tmp { OTHER_TMP.into() } else { std::env::temp_dir() };
    let scratch = if has_private_tmp {
        Some(give_tmpdir(&mut sandbox, &within, Rights::ALL)?)
    } else if sandbox.tmpdir {
        Some(give_tmpdir(&mut sandbox, &within, Rights::READ | Rights::CHANGE)?)
    } else {
        None
    };
    let tmpdir = scratch.as_ref().map(|scratch| scratch.name.clone());
    let (mut services, lent) = Services::prepare(&mut sandbox, &vault, extras.ssh_agent, &within)?;
    services.company_proxy = extras.company_proxy;
    let mut services: Option<supervise::Services> = Some(Box::new(|brief| services.start(brief)));

    let mut plan = Plan::new(&sandbox)?;
    if has_private_tmp && let Some(scratch) = &tmpdir {
        plan.replace_tmp(scratch)?;
    }
    for real in extras.ignoring_case {
        let directory = plan.rules.inside(real);
        case::ignore(&mut plan.rules, &directory);
    }
    // The policy's own shadows go before those with stand-ins.
    let mut shadows = Protections::default();
    shadows.add(Protection::Shadow, PathSet::new(plan.given.shadow.clone(), []));
    protections.sets.splice(..0, shadows.sets);
    protections.ignore_case(&plan.rules.without_case);
    let plan = Arc::new(plan);
    let protections = Arc::new(protections);
    let vault = Arc::new(vault);
    let journal = Arc::new(Journal::new(is_learning, witness));
    let consent = extras.ask.map(|ask| Arc::new(Consent::new(ask)));
    let cgroup = extras.cgroup.map(Arc::new);

    let signals = supervise::take_signals()?;
    let ((duties, end), _) = choose(&plan, engine, |way| {
        let engine = way.engine();
        let is_delegate = engine == Engine::Delegate;
        let watch = duties::watch(&plan, &way, &protections, extras.lists_refusals);
        let (rules, _shm) =
            if is_delegate { duties::delegated_rules(&plan) } else { (plan.rules.clone(), None) };
        let duties = Duties {
            engine,
            watch,
            disguises: protections.sets.iter().any(|(protection, _)| protection.disguises()),
            has_loopback: extras.has_loopback,
            accepts: !plan.network.accept.is_empty(),
            resolves: plan.network.has_names() || is_learning || extras.has_loopback,
            emulates_ids: ids.are_emulated,
            signals: is_delegate && !has_signal_scope(),
            remaps: !plan.given.remap.is_empty(),
            has_abstract: plan.network.has_abstract(),
        };
        let (terminal, inner) =
            terminal::open().context("cannot make a terminal for the sandbox")?.unzip();
        let is_watched_view = !is_delegate && watch != Watch::Nothing;
        let brief = Arc::new(Brief {
            plan: plan.clone(),
            rules,
            view_rules: is_watched_view.then(|| duties::view_rules(&plan, &way)),
            protections: protections.clone(),
            lookalikes: Lookalikes::new(&plan.rules, &protections),
            vault: vault.clone(),
            proxy: Default::default(),
            consent: consent.clone().zip(terminal.as_ref().map(|terminal| terminal.keyboard())),
            duties,
            journal: journal.clone(),
            ids: ids.are_emulated.then(|| Emulation::new(ids.start, ids.real)),
            resolver: Default::default(),
            terminal: terminal.as_ref().map(|terminal| terminal.name.clone()),
        });
        // Only under its real name is a socket bound as the command has named it.
        let mut environment =
            environment::build(&sandbox.env, tmpdir.as_deref(), std::env::vars_os());
        environment.extend(lent.variables.clone());
        let orders = reaper::Orders {
            brief,
            way,
            ids,
            command: command.to_vec(),
            environment,
            terminal: inner,
            cgroup: cgroup.clone(),
        };
        Ok(match supervise::run(orders, terminal, &signals, extras.timeout, &mut services)? {
            End::Unbuilt(why) => Err(why),
            end => Ok((duties, end)),
        })
    })?;

    let mut notes = journal.take();
    for refusal in notes.refusals.iter_mut().filter(|refusal| refusal.limit.is_none()) {
        refusal.limit = refusal.need.limit(&plan.given, &plan.rules, &protections);
    }
    Ok(Outcome {
        engine: duties.engine,
        has_timed_out: matches!(end, End::TimedOut),
        status: match end {
            End::Ran(status) => status,
            _ => Ok(ExitStatus::from_raw(libc::SIGTERM)),
        },
        notes,
        lists_paths: duties.watch >= Watch::Opens,
        tmpdir,
    })
}
