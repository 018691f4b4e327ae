//! The commands about policies.

use anyhow::Result;
use sxn_api::methods::{Changes, Mode, PolicyText};

use super::Daemon;
use crate::events::Topic;
use crate::policies::Desired;
use crate::policies::disk::Disk;
use crate::policies::edits::{self, Proposal};
use crate::stall::in_background;

impl Daemon {
    /// Has `edit` make a proposal, on another thread, since it may read files.
    async fn propose(
        &self,
        edit: impl FnOnce(&Desired, &Disk) -> Result<Proposal> + Send + 'static,
    ) -> Result<Proposal> {
        let desired = Desired::clone(&self.desired());
        let disk = self.disk.clone();
        in_background(move || edit(&desired, &disk)).await
    }

    pub(super) async fn edit(
        &self,
        edit: impl FnOnce(&Desired, &Disk) -> Result<Proposal> + Send + 'static,
    ) -> Result<Changes> {
        let changing = self.begin_change().await?;
        let proposal = self.propose(edit).await?;
        let changes = self.carry_out(changing, proposal).await?;
        self.log.borrow_mut().calls.forget_kills();
        Ok(changes)
    }

    pub fn policy_text(&self, name: String) -> Result<PolicyText> {
        let desired = self.desired();
        let entry = desired.policies.get(&name).ok_or_else(|| edits::unknown(&name))?;
        Ok(PolicyText { name, text: entry.text.clone(), signature: None })
    }

    pub async fn load_policies(
        &self,
        texts: Vec<PolicyText>,
        seconds: Option<u64>,
    ) -> Result<Changes> {
        self.edit(move |desired, disk| match seconds {
            Some(seconds) => edits::load_for(&desired.policies, texts, seconds),
            None => edits::load(&desired.policies, disk, texts),
        })
        .await
    }

    pub async fn remove_policy(&self, name: String) -> Result<Changes> {
        self.edit(move |desired, disk| edits::remove(&desired.policies, disk, &name)).await
    }

    pub async fn set_policy_mode(
        &self,
        name: String,
        mode: Mode,
        seconds: Option<u64>,
    ) -> Result<Changes> {
        self.edit(move |desired, _| edits::set_mode(&desired.policies, &name, mode, seconds)).await
    }

    /// Applies `sxnd.toml` and the whole policy directory, or nothing.
    pub async fn reload(&self) -> Result<Changes> {
        let outcome = self.edit(reload).await;
        let failure =
            outcome.as_ref().err().map(|error| format!("nothing was reloaded: {error:#}"));
        if let Some(line) = failure.as_ref().and_then(|failure| failure.lines().next()) {
            self.announce(Topic::INVALID, line);
        }
        self.warnings.set("reload", failure);
        outcome
    }

    /// Says what a reload would change.
    pub async fn preview_reload(&self) -> Result<Changes> {
        let _changing = self.begin_change().await?;
        let proposal = self.propose(reload).await?;
        let (after, warnings) = self.examine(&proposal).await?;
        after.compile(self.kernel.seed)?;
        Ok(Changes { changes: proposal.changes, warnings })
    }
}

fn reload(desired: &Desired, disk: &Disk) -> Result<Proposal> {
    edits::reload(&desired.policies, &desired.settings, disk)
}
