//! The one way in which what is in force changes.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use sxn_api::methods::Changes;
use sxn_common::control::{Mode, Word};
use sxn_common::limits::MEMBERSHIPS;
use sxn_host::pins;
use sxn_policy::compile::Table;
use sxn_policy::host::{self, Questions};
use sxn_policy::model::Account;
use tokio::sync::MutexGuard;

use super::writes::Stored;
use super::{Daemon, VIEWERS, wait_at_most};
use crate::bpf::Kernel;
use crate::bpf::tables::Tables;
use crate::events::Topic;
use crate::files::{Edit, Edits};
use crate::machine::Facts;
use crate::policies::builds::some_of;
use crate::policies::edits::Proposal;
use crate::policies::set::PolicySet;
use crate::policies::settings::Settings;
use crate::policies::{Desired, overrides};
use crate::reconcile::{Cause, Change, NoWrites, Switch};
use crate::stall::in_background;

/// For how long a command waits for the work that it has set off, such as the search for secrets.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(120);

pub struct KernelSwitch {
    pub kernel: Rc<Kernel>,
    pub tables: RefCell<Tables>,
}

/// What only the task that makes a change may touch.
#[derive(Default)]
pub struct Changing {
    /// The latest facts that a change has looked at, whether or not the policies could follow them.
    pub facts: Arc<Facts>,
    /// The next daemon would not find what is in force among the last good versions.
    pub is_unremembered: bool,
    /// The policies whose last good versions are yet to be removed.
    removed: Vec<String>,
    /// When the daemon's start could not read all files, or another try did.
    pub incomplete_read: Option<Instant>,
    has_retired_old_maps: bool,
}

impl Switch for KernelSwitch {
    fn seed(&self) -> u64 {
        self.kernel.seed
    }

    fn switch(&self, desired: &Desired, table: &Table) -> Result<bool> {
        let is_new = self.tables.borrow_mut().write_policies(table)?;
        self.kernel.control.set(Word::Mode, desired.settings.mode() as u64)?;
        Ok(is_new)
    }
}

/// All that the daemon has to know of the machine.
pub fn questions(policies: &PolicySet, settings: &Settings) -> Questions {
    let mut questions = policies.questions();
    questions.groups.insert(Account::Name(VIEWERS.to_owned()));
    for user in &settings.config.tx_users {
        if let Account::Name(name) = user {
            questions.users.insert(name.clone());
        }
    }
    questions
}

impl Daemon {
    /// Waits until no other change is under way.
    pub(super) async fn begin_change(&self) -> Result<MutexGuard<'_, Changing>> {
        let changing = self.changing.lock().await;
        ensure!(!self.is_unloaded(), "sxnd is stopping");
        Ok(changing)
    }

    /// Whether the mode would be `off` with these settings.
    pub(super) fn is_off(&self, settings: &Settings) -> Result<bool> {
        let overridden = self.kernel.control.mode()?.overridden.map(|(mode, _)| mode);
        Ok(overridden.unwrap_or(settings.mode()) == Mode::Off)
    }

    /// What would be in force with `policies` and `settings`, on the machine as it is known now.
    pub(super) fn complete(
        &self,
        mut policies: PolicySet,
        settings: Arc<Settings>,
    ) -> Result<Desired> {
        let before = self.desired();
        if policies.secrets.is_none() {
            // The store notes its own failure.
            policies.secrets = self.labels.borrow_mut().inputs().ok();
        }
        policies.complete(&before.policies);
        Ok(Desired {
            is_off: self.is_off(&settings)?,
            boot: before.present_boot(),
            facts: self.facts(),
            policies,
            settings,
        })
    }

    /// Looks up what a proposal needs, and gives what would be in force, with the warnings about
    /// it.
    pub(super) async fn examine(&self, proposal: &Proposal) -> Result<(Desired, Vec<String>)> {
        let before = self.desired();
        let settings = proposal.settings.as_ref().unwrap_or(&before.settings);
        let mut after = self.complete(proposal.policies.clone(), settings.clone())?;
        let offered = proposal.offered.clone();

        let mut asked = questions(&after.policies, &after.settings);
        asked.remove(&questions(&before.policies, &before.settings));
        for (_, entry) in &offered {
            asked.add(&entry.questions);
        }
        self.machine.answer(asked).await;
        after.facts = self.facts();

        let facts = after.facts.clone();
        let builds = self.builds.clone();
        let mut warnings = proposal.warnings.clone();
        let warnings = in_background(move || {
            for (name, entry) in offered {
                let found = host::warnings(&entry.policy, &*facts, Timestamp::now());
                let changed = builds.changed(&entry.policy);
                let stale = (!changed.is_empty()).then(|| {
                    format!("its profile is stale, since {} changed", some_of(changed.iter()))
                });
                let all = found.into_iter().chain(stale);
                warnings.extend(all.map(|warning| format!("{name}: {warning}")));
            }
            warnings
        });
        Ok((after, warnings.await))
    }

    /// The race rules need these whatever becomes of the policies.
    fn write_memberships(&self, changing: &mut Changing) -> Result<()> {
        let facts = self.facts();
        if Arc::ptr_eq(&facts, &changing.facts) {
            return Ok(());
        }
        let pairs = facts.memberships();
        let count = pairs.len();
        let excess = (count > MEMBERSHIPS).then(|| {
            format!(
                "only {MEMBERSHIPS} of {count} users and group memberships fit in the kernel; \
                 the highest uids count as unknown"
            )
        });
        self.warnings.set("memberships", excess);
        let tables = &self.reconciler.switch.tables;
        tables.borrow_mut().write_memberships(&pairs, facts.has_whole_lists())?;
        changing.facts = facts;
        Ok(())
    }

    /// Puts `after`, of which `table` is compiled, in force, and makes the edits in `files`: all or
    /// nothing.
    pub(super) async fn apply(
        &self,
        changing: &mut Changing,
        cause: Cause,
        (after, table): (Desired, Table),
        files: Vec<Edit>,
    ) -> Result<()> {
        let before = self.desired();
        self.write_memberships(changing)?;
        let change = Change { cause, before: &before, after: &after };
        if cause == Cause::Command {
            let mut stored = Stored::new(&change, files, &self.options.run_dir, &self.labels)?;
            self.reconciler.reconcile(change, table, &mut stored).await?;
            stored.keep().await;
        } else {
            self.reconciler.reconcile(change, table, &mut NoWrites).await?;
        }

        let after = Rc::new(after);
        self.desired.replace(after.clone());
        self.machine.keep_only(&questions(&after.policies, &after.settings));
        self.sinks.configure(&after.settings);
        self.log.borrow_mut().history.keep = after.settings.config.keep;
        let mode = after.settings.mode();
        if cause != Cause::Start && mode != before.settings.mode() {
            self.announce(Topic::MODE, &format!("sxnd.toml now sets {} mode", mode.word()));
        }

        let is_kept = |name: &String| after.policies.files().any(|(other, _)| other == name);
        changing.removed.extend(before.policies.files().map(|(name, _)| name.clone()));
        changing.removed.retain(|name| !is_kept(name));
        if changing.is_unremembered {
            self.remember(changing).await;
        }
        // A protection that has failed may leave the last daemon's programs at work, with their
        // maps.
        if !changing.has_retired_old_maps && self.reconciler.failures.problems().is_empty() {
            let outcome = self.retire_old_maps(&after).await;
            changing.has_retired_old_maps = outcome.is_ok();
            self.warnings.set_outcome("remove the last version's maps", outcome);
        }
        Ok(())
    }

    /// Keeps the last good versions and the overrides for the next daemon.
    pub(super) async fn remember(&self, changing: &mut Changing) {
        let desired = Desired::clone(&self.desired());
        let disk = self.disk.clone();
        let run_dir = self.options.run_dir.clone();
        let removed = changing.removed.clone();
        let outcome = in_background(move || {
            let edit = overrides::edit(&run_dir, &desired.policies)?;
            let overrides = Edits::default().make(&[edit]);
            disk.remember(&desired.policies, &desired.settings, &removed).and(overrides)
        });
        let outcome = outcome.await;
        changing.is_unremembered = outcome.is_err();
        if outcome.is_ok() {
            changing.removed.clear();
        }
        self.problems.set_outcome("keep a copy of what is in force for the next start", outcome);
    }

    async fn retire_old_maps(&self, desired: &Desired) -> Result<()> {
        let mut old = pins::paths_in(&pins::maps())?;
        self.protections().map_programs(|programs| {
            old.retain(|pin| !programs.object.pins.values().any(|own| own == pin));
        });
        self.intake.retire_maps(&old, &self.context(desired)).await
    }

    /// Waits for the work that a change has set off in the background.
    pub(super) async fn settle(&self, limit: Duration) {
        let protections = self.protections().iter();
        let chores: Vec<_> = protections.filter_map(|one| one.borrow_mut().settle()).collect();
        let all = async {
            for chore in chores {
                // Each protection reports its own failures.
                _ = chore.await;
            }
        };
        wait_at_most(limit, all).await;
    }

    /// Carries out a command's proposal, and gives what to tell its caller.
    pub(super) async fn carry_out(
        &self,
        mut changing: MutexGuard<'_, Changing>,
        proposal: Proposal,
    ) -> Result<Changes> {
        let (after, warnings) = self.examine(&proposal).await?;
        let table = after.compile(self.kernel.seed)?;
        changing.is_unremembered = true;
        self.apply(&mut changing, Cause::Command, (after, table), proposal.files).await?;
        self.problems.set("accounts", None);
        if proposal.settings.is_some() {
            changing.incomplete_read = None;
            self.ignored_files.replace(proposal.warnings);
            self.publish_status();
        }
        for change in &proposal.changes {
            self.announce(Topic::POLICY, change);
        }
        drop(changing);
        self.settle(SETTLE_TIMEOUT).await;
        Ok(Changes { changes: proposal.changes, warnings })
    }
}
