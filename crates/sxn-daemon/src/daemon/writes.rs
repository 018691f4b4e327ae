//! What a command stores: policy files, the overrides, and the list of added secrets.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use sxn_api::text::shown;
use tracing::warn;

use crate::files::{Edit, Edits};
use crate::policies::overrides;
use crate::policies::secret_inputs::SecretInputs;
use crate::protections::secrets::SharedLabels;
use crate::reconcile::{Change, Writes};
use crate::stall::{self, in_background};

/// Other changes wait for so long, once, if a directory hangs.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);

/// Edits on another thread. If they end after their command has failed, they are taken back.
struct Unclaimed(Edits);

impl Drop for Unclaimed {
    fn drop(&mut self) {
        if let Err(error) = self.0.take_back() {
            warn!("{error:#}");
        }
    }
}

pub struct Stored<'a> {
    /// That of the first file, if there is any.
    directory: Option<String>,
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
        let directory = files.first().and_then(|file| file.path.parent()).map(shown);
        Ok(Self { directory, files, made: Edits::default(), labels, added })
    }

    async fn with_edits(
        &mut self,
        work: impl FnOnce(&mut Edits) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let Some(directory) = self.directory.clone() else { return Ok(()) };
        let mut edits = Unclaimed(std::mem::take(&mut self.made));
        let work = move || (work(&mut edits.0), edits);
        let (outcome, mut edits) =
            in_background(move || stall::limit(&directory, WRITE_TIMEOUT, work)).await?;
        self.made = std::mem::take(&mut edits.0);
        outcome
    }

    /// Deletes the backups.
    pub async fn keep(self) {
        let Self { directory: Some(directory), made, .. } = self else { return };
        // A backup that stays does no harm.
        _ = in_background(move || stall::limit(&directory, WRITE_TIMEOUT, move || drop(made)))
            .await;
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
        if self.made.is_empty() {
            return Ok(());
        }
        self.with_edits(Edits::take_back).await
    }
}
