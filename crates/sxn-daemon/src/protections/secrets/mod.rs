//! The daemon's part in keeping secrets: it stores labels, finds the files that policies name,
//! explains, and closes connections and notifies after a leak. The kernel refuses without it.

pub mod clearing;
pub mod commands;
mod finder;
mod labels;
pub mod leftovers;
mod mending;
mod naming;
mod processes;
mod relics;
mod response;
mod rows;
mod search;
mod services;
mod state;
mod steps;
mod store;
mod subvolumes;
mod terminal;
pub mod tracer;
mod twins;
mod walk;
mod whereabouts;

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result};
use sxn_api::event::Event;
use sxn_api::methods::Status;
use sxn_api::secrets::Trail;
use sxn_api::text::unescape;
use sxn_common::component::Component;
use sxn_common::control::Word;
use sxn_common::hooks::SECRETS;
use sxn_common::secrets::rows::List;
use sxn_policy::compile::Table;
use sxn_policy::model::Policy;
use tracing::debug;
use tracing::level_filters::LevelFilter;

use self::labels::Labels;
use self::naming::Naming;
use self::response::Notifier;
use self::services::Services;
pub use self::state::{LabelState, SharedLabels};
use self::terminal::Terminals;
use self::tracer::Order;
use self::twins::Twins;
use super::{Chore, Protection};
use crate::bpf::{Kernel, ProgramSet};
use crate::events::{Detail, Finding};
use crate::policies::Desired;

pub struct Secrets {
    programs: ProgramSet,
    state: SharedLabels,
    /// The store has yet to catch up with maps that this daemon has just begun to use.
    has_new_maps: bool,
    twins: Rc<Twins>,
    notifier: Notifier,
    terminals: Terminals,
    services: Services,
    /// What is in force, for the responses.
    desired: Desired,
}

fn path_of(text: &str) -> PathBuf {
    OsString::from_vec(unescape(text)).into()
}

async fn catch_up(state: SharedLabels) -> Result<()> {
    let labels = state.borrow().labels().context("the programs are not attached")?;
    subvolumes::follow(state.clone()).await?;
    labels.forget_directories()?;
    state.borrow_mut().take_steps()?;
    state::find_outdated(&state, &labels).await?;
    let mut state = state.borrow_mut();
    state.copy_from_kernel(&labels)?;
    state.store.flush_if_possible();
    Ok(())
}

impl Secrets {
    pub fn open(kernel: &Rc<Kernel>, state: &SharedLabels) -> Result<Self> {
        let programs = ProgramSet::open(kernel, Component::Secrets, Word::SecretReporter)?;
        // Programs that are attached keep their secrets only while no daemon replaces their table.
        if programs.has_any_instance()? {
            state.borrow_mut().inputs()?;
        }
        Ok(Self {
            programs,
            state: state.clone(),
            has_new_maps: false,
            twins: Twins::new(&kernel.run_dir),
            notifier: Notifier::default(),
            terminals: Terminals::default(),
            services: Services::default(),
            desired: Desired::default(),
        })
    }

    /// Starts to use the maps with the newest programs.
    fn use_maps(&mut self) -> Result<()> {
        let id = self.programs.newest()?.id;
        LabelState::attach(&self.state, &self.programs.object, id)?;
        self.twins = Twins::new(&self.programs.kernel.run_dir);
        self.has_new_maps = true;
        Ok(())
    }

    fn attach(&mut self) -> Result<()> {
        let hooks = self.programs.kernel.fit.support.choose(Component::Secrets, SECRETS)?;
        if self.programs.links().is_some_and(|links| links.count() == hooks.len() as u64) {
            if self.programs.has_candidate() || self.state.borrow().attached.is_none() {
                self.programs.discard_candidate()?;
                self.use_maps()?;
            }
            if self.prove().is_ok() {
                return Ok(());
            }
        }
        let mut state = self.state.borrow_mut();
        state.take_steps()?;
        let entries = state.store.all()?.into_iter().filter(|entry| !entry.is_outdated);
        let stored: Vec<_> = entries.map(|entry| entry.label).collect();
        let origins = state.store.origins()?;
        drop(state);
        let object = self.programs.object.clone();
        self.programs.attach_candidate(&hooks, || {
            let labels = Labels::open(&object, 0)?;
            labels.put_origins(&origins)?;
            labels.fill(&stored)
        })?;
        self.use_maps()
    }

    fn prove_newest(&self) -> Result<()> {
        self.state.borrow().labels().context("the programs are not attached")?.prove()
    }

    /// For the tracer. `None` if no policy wants twins.
    fn order(&self, desired: &Desired) -> Result<Option<Order>> {
        let mut tables = desired.policies.entries().flat_map(|(_, entry)| &entry.policy.secrets);
        if !tables.any(|secrets| secrets.twin) {
            return Ok(None);
        }
        let pin = |map| self.programs.pin_of(map).map(Path::to_owned);
        Ok(Some(Order {
            pins: [pin("PAIRS_V1")?, pin("CAPTURES_V1")?, pin("SECRET_WORDS_V1")?],
            scrubbers: naming::scrubbers(desired),
            is_verbose: LevelFilter::current() >= LevelFilter::DEBUG,
        }))
    }

    /// Taints go with the programs. Files' labels come back from the store.
    fn detach(&mut self) -> Result<()> {
        let mut state = self.state.borrow_mut();
        if state.attached.is_some() {
            // What the disk does not take waits in memory, and the store says so.
            _ = state.store_all();
            state.attached = None;
            self.twins = Twins::new(&self.programs.kernel.run_dir);
        }
        self.programs.detach()
    }
}

impl Protection for Secrets {
    fn component(&self) -> Component {
        Component::Secrets
    }

    fn is_used_by(&self, policy: &Policy) -> bool {
        policy.secrets.is_some()
    }

    fn is_asked_for_more(&self, before: &Desired, after: &Desired) -> bool {
        let new = after.policies.new_since(&before.policies);
        new.iter().any(|(_, entry)| self.is_used_by(&entry.policy))
            || after.policies.added().count() > before.policies.added().count()
    }

    fn prepare(&mut self, desired: &Desired, _: &Table) -> Result<()> {
        let Some(inputs) = &desired.policies.secrets else {
            self.state.borrow_mut().inputs()?;
            anyhow::bail!("the store of labels has only just been read");
        };
        self.attach()?;
        self.state.borrow_mut().reassign_bits(inputs, Option::is_some)
    }

    /// See [`sxn_common::table::Header::secret_policies`].
    fn amend(&self, table: &mut Table) {
        if self.programs.has_candidate() || self.programs.links().is_some() {
            let header = &mut table.header;
            header.secret_policies = std::mem::take(&mut header.secrets[List::Policies as usize]);
        }
    }

    fn activate(&mut self, _: &Desired, _: bool) -> Result<Option<Chore>> {
        if self.programs.has_candidate() {
            self.prove_newest().context("the programs are attached but do not run")?;
            self.programs.newest()?.links.pin()?;
        }
        if !self.has_new_maps {
            return Ok(None);
        }
        Ok(Some(Box::pin(catch_up(self.state.clone()))))
    }

    fn take_charge(&mut self) -> Result<()> {
        self.programs.promote()?;
        self.has_new_maps = false;
        self.programs.remove_others(|_| true)
    }

    fn retire(&mut self, desired: &Desired) -> Result<()> {
        self.desired = desired.clone();
        if !self.is_wanted(desired) {
            self.detach()?;
        }
        let Some(inputs) = &desired.policies.secrets else { return Ok(()) };
        let state = &mut *self.state.borrow_mut();
        if let Some(attached) = &mut state.attached {
            attached.search.follow(Naming::new(desired));
            self.twins.want(self.order(desired)?);
        }
        state.reassign_bits(inputs, Option::is_none)
    }

    fn prove(&mut self) -> Result<()> {
        self.programs.current()?;
        self.prove_newest()
    }

    fn consequence(&self) -> String {
        "secrets are not kept".into()
    }

    fn programs(&mut self) -> Option<&mut ProgramSet> {
        Some(&mut self.programs)
    }

    fn tend(&mut self) -> Result<Option<Chore>> {
        if subvolumes::are_new(&self.state) {
            return Ok(Some(Box::pin(subvolumes::follow(self.state.clone()))));
        }
        // The task runs whether or not anyone waits for its end.
        drop(search::resume(&self.state));
        let mut state = self.state.borrow_mut();
        if let Err(error) = state.store_all()
            && !state.store.is_failing()
        {
            return Err(error);
        }
        relics::prune(&mut state)?;
        if self.twins.is_settled() {
            return Ok(None);
        }
        let twins = self.twins.clone();
        Ok(Some(Box::pin(async {
            twins.follow().await;
            Ok(())
        })))
    }

    fn settle(&mut self) -> Option<Chore> {
        let searched = search::resume(&self.state);
        let ordered = tokio::task::spawn_local(self.twins.clone().follow());
        Some(Box::pin(async {
            searched.await;
            Ok(ordered.await?)
        }))
    }

    fn report(&self, status: &mut Status) {
        let state = self.state.borrow();
        status.problems.extend(state.store.problem());
        status.problems.extend(self.twins.problem());
        status.warnings.extend(state.store.warning());
        status.warnings.extend(self.notifier.warning());
        if let Some(attached) = &state.attached {
            status.twins = twins::pairs(&attached.labels);
            status.problems.extend(attached.search.problems());
            status.warnings.extend(attached.search.warnings());
            self.services.report(&attached.labels, &self.desired.policies, status);
        }
    }

    fn explain(&mut self, finding: &mut Finding) {
        let Detail::Leak(leak) = &mut finding.detail else { return };
        let mut state = self.state.borrow_mut();
        // The store notes its own failures. Without the steps, the event only lacks the secret's
        // path.
        _ = state.take_steps();
        let Some(Trail { secret, hops, .. }) = state.trail_of(leak.taint()) else { return };
        leak.secret = (!secret.is_empty()).then_some(secret);
        leak.first_reader = hops.into_iter().next().map(|hop| hop.process);
    }

    fn respond(&mut self, finding: &Finding, event: &Event) {
        let Detail::Leak(leak) = &finding.detail else { return };
        if let (Some(inode), Some(process)) = (leak.socket_to_close(), &event.process)
            && let Err(error) = response::shut_down(process.pid, inode)
        {
            debug!("no socket was shut down: {error:#}");
        }
        self.services.note(event);
        if event.prevented {
            self.terminals.tell(event, leak.session);
        }
        let entry = event.policy.as_ref().and_then(|name| self.desired.policies.get(name));
        let Some(secrets) = entry.and_then(|entry| entry.policy.secrets.as_ref()) else { return };
        if secrets.notify.is_empty() {
            return;
        }
        let mut event = event.clone();
        if !self.desired.settings.config.argv {
            event.hide_arguments();
        }
        self.notifier.notify(secrets.notify.clone(), event);
    }
}
