//! Starts a sandbox, and stays with it until it ends.
//!
//! ```text
//! agent (this process) ── reaper (leads the session, reaps, kills what is left) ── command
//! ```

mod channel;
mod confine;
mod environment;
mod identity;
mod reaper;
mod scratch;
mod supervise;
mod terminal;
mod view;

use std::ffi::OsString;
use std::io;
use std::path::Path;
use std::process::ExitStatus;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use sxn_policy::sandbox::{Endpoint, Pattern, Rights, Sandbox};

pub use self::confine::has_signal_scope;
use self::scratch::Scratch;
use self::supervise::End;
use crate::agent::ids::Emulation;
use crate::agent::{Brief, Duties};
use crate::journal::{Journal, Notes, Witness};
use crate::plan::layout::Layout;
use crate::plan::names::Name;
use crate::plan::{Plan, SHM, programs};
use crate::{Engine, Unenforceable};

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

pub struct Request<'a> {
    pub sandbox: Sandbox,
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
    pub notes: Notes,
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

/// This process must have one thread. It is good for nothing but reporting afterwards: it has given
/// up root's rights, blocks signals, and keeps the agent's threads.
pub fn run(
    Request { mut sandbox, engine, command, is_learning, witness }: Request,
) -> Result<Outcome> {
    let ids = identity::assume(&sandbox)?;
    let scratch = sandbox.tmpdir.then(|| Scratch::new(&std::env::temp_dir())).transpose();
    let scratch = scratch.context("cannot make a temporary directory")?;
    let tmpdir = scratch.as_ref().map(|scratch| scratch.name.clone());
    if let Some(pattern) = tmpdir.clone().map(Pattern::tree) {
        sandbox.grant(pattern.clone(), Rights::READ | Rights::CHANGE);
        sandbox.connect.insert(Endpoint::Unix(pattern.clone()));
        sandbox.listen.insert(Endpoint::Unix(pattern));
    }
    let plan = Arc::new(Plan::new(&sandbox)?);
    let journal = Arc::new(Journal::new(is_learning, witness));
    let environment = environment::build(&sandbox.env, tmpdir.as_deref(), std::env::vars_os());
    let signals = supervise::take_signals()?;
    let ((engine, status), _) = choose(&plan, engine, |way| {
        let engine = way.engine();
        let mut rules = plan.rules.clone();
        let is_delegate = engine == Engine::Delegate;
        let shm = (is_delegate && plan.has_own_shm())
            .then(|| Scratch::new(Path::new("/dev/shm")).ok())
            .flatten();
        if let Some(shm) = &shm {
            rules.remaps.insert(SHM.to_vec(), shm.name.clone());
            rules.grants.push((Pattern::tree(SHM), Rights::READ | Rights::CHANGE));
        }
        let duties = Duties {
            engine,
            accepts: !plan.network.accept.is_empty(),
            resolves: plan.network.has_names() || is_learning,
            emulates_ids: ids.are_emulated,
            signals: is_delegate && !has_signal_scope(),
            remaps: !plan.given.remap.is_empty(),
            has_abstract: plan.network.has_abstract(),
        };
        let (terminal, inner) =
            terminal::open().context("cannot make a terminal for the sandbox")?.unzip();
        let brief = Arc::new(Brief {
            plan: plan.clone(),
            rules,
            duties,
            journal: journal.clone(),
            ids: ids.are_emulated.then(|| Emulation::new(ids.start, ids.real)),
            resolver: Default::default(),
            terminal: terminal.as_ref().map(|terminal| terminal.name.clone()),
        });
        let command = command.to_vec();
        let environment = environment.clone();
        let orders = reaper::Orders { brief, way, ids, command, environment, terminal: inner };
        Ok(match supervise::run(orders, terminal, &signals)? {
            End::Ran(status) => Ok((engine, status)),
            End::Unbuilt(why) => Err(why),
        })
    })?;
    let mut notes = journal.take();
    notes.refusals.iter_mut().for_each(|refusal| refusal.limit = refusal.need.limit(&plan.given));
    Ok(Outcome { engine, status, notes, tmpdir })
}
