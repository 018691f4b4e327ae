//! What a command stores: policy files, the overrides, and the list of added secrets.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;

use crate::files::{Edit, Edits};
use crate::policies::overrides;
use crate::policies::secret_inputs::SecretInputs;
use crate::protections::secrets::SharedLabels;
use crate::reconcile::{Change, Writes};
use crate::stall::in_background;

pub struct Stored<'a> {
    files: Vec<Edit>,
    made: Edits,
    labels: &'a SharedLabels,
    /// The old and the new, if they differ in what is added.
    added: Option<[Arc<SecretInputs>; 2]>,
}

impl<'a> Stored<'a> {
    pub fn new(
        change: &Change,
        mut files: Vec<Edit>,
        run_dir: &Path,
        labels: &'a SharedLabels,
    ) -> Result<Self> {
        let before = &change.before.policies;
        let after = &change.after.policies;
        if overrides::differ(before, after)? {
            files.push(overrides::edit(run_dir, after)?);
        }
        let mut added = None;
        if let Some(new) = &after.secrets {
            let old = labels.borrow_mut().inputs()?;
            if old.added != new.added {
                added = Some([old, new.clone()]);
            }
        }
        Ok(Self { files, made: Edits::default(), labels, added })
    }

    async fn with_edits(
        &mut self,
        work: impl FnOnce(&mut Edits) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let mut edits = std::mem::take(&mut self.made);
        let outcome;
        (outcome, self.made) = in_background(move || (work(&mut edits), edits)).await;
        outcome
    }

    /// Deletes the backups.
    pub async fn keep(self) {
        let made = self.made;
        in_background(move || drop(made)).await;
    }
}

impl Writes for Stored<'_> {
    async fn make(&mut self) -> Result<()> {
        let files = std::mem::take(&mut self.files);
        self.with_edits(move |edits| edits.make(&files)).await?;
        if let Some([_, new]) = &self.added {
            self.labels.borrow_mut().store_added(new)?;
        }
        Ok(())
    }

    async fn take_back(&mut self) -> Result<()> {
        if let Some([old, _]) = &self.added {
            // It counts in memory at once. The store writes it when it can, and says so until then.
            _ = self.labels.borrow_mut().store_added(old);
        }
        self.with_edits(Edits::take_back).await
    }
}
