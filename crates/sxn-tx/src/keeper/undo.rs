//! Makes a new transaction the undo of a commit.

use anyhow::{Context, Result, bail, ensure};
use sxn_api::keeper::{Channel, Wishes};
use sxn_api::text::shown;
use sxn_api::tx::{Commit, State};

use super::Keeper;
use super::ending::Ending;
use crate::protocol::Progress;
use crate::selection::Selection;
use crate::undo::manifest::{Manifest, Part};
use crate::undo::{Verifier, changed_since, rebuild};

/// What has changed beneath this since the commit is left as it is. Programs make it anew.
const CACHES: &str = "/var/cache/";
/// The same for this filesystem, which holds what running services need.
const RUNTIME: &str = "/run";

pub struct Undoing {
    pub is_redo: bool,
    pub has_packages: bool,
}

impl Keeper {
    /// Each part that is to be restored, with the index of its layer.
    fn match_layers<'a>(&self, manifest: &'a Manifest) -> Result<Vec<(usize, &'a Part)>> {
        let is_same_boot = sxn_proc::boot_id()? == manifest.boot;
        let mut parts = Vec::new();
        for part in manifest.parts.iter().filter(|part| is_same_boot || !part.transient) {
            let Some(index) = self.layers.iter().position(|layer| *layer.path() == *part.root)
            else {
                bail!("{} is not mounted, or cannot be written", shown(&*part.root));
            };
            parts.push((index, part));
        }
        Ok(parts)
    }

    /// Adds to `selection` what has changed and does not matter. Fails at any other change.
    fn verify(
        &mut self,
        parts: &[(usize, &Part)],
        commit: &Commit,
        selection: &mut Selection,
        progress: &mut Progress,
    ) -> Result<()> {
        let view = self.view.as_ref().context("it has no view")?;
        let claim = self.observer.claim.clone();
        progress.start("looking for later changes", 0);
        for (index, part) in parts {
            let layer = &self.layers[*index];
            let overlay = &view.overlays[*index];
            let verifier = Verifier { layer, overlay, claim: &claim, user: self.user.as_ref() };
            verifier.check_rights(part)?;
            let changed = verifier.changed(part, &mut || {
                self.observer.read(&self.layers);
                progress.step();
            })?;
            for path in changed {
                if path.starts_with(CACHES) || layer.path().as_os_str() == RUNTIME {
                    selection.except.push(verifier.outermost_change(part, path));
                } else if selection.includes(&path) {
                    return Err(changed_since(path, &commit.id).into());
                }
            }
        }
        Ok(())
    }

    fn reverse(
        &mut self,
        id: Option<&str>,
        except: Vec<String>,
        progress: &mut Progress,
    ) -> Result<()> {
        let (entry, manifest) = self.home.history.to_undo(id, self.record.transaction.uid)?;
        self.record.transaction.undoes = Some(entry.commit.id.clone());
        self.undoing =
            Some(Undoing { is_redo: entry.is_undo(), has_packages: manifest.has_packages });
        let parts = self.match_layers(&manifest)?;
        let mut selection = Selection { only: Vec::new(), except };
        // The keeper cannot wait for its own answers.
        self.observer.claim.expect_no_answers(true);
        self.verify(&parts, &entry.commit, &mut selection, progress)?;
        self.observer.claim.seal();
        self.record.advance(State::Sealed)?;
        self.close_view()?;
        progress.start("restoring", parts.iter().map(|(_, part)| part.former.len() as u64).sum());
        for (index, part) in parts {
            let layer = &self.layers[index];
            rebuild(layer, part, &entry.commit, &self.observer.claim, &mut || progress.step())?;
        }
        if !selection.is_everything() {
            self.select(selection, progress)?;
        }
        self.observer.packages.actions = manifest.actions;
        Ok(())
    }

    pub(super) fn undo(
        &mut self,
        id: Option<&str>,
        except: Vec<String>,
        client: &Channel,
    ) -> Result<()> {
        ensure!(self.is_unused, "only a new transaction can be an undo");
        let ending = match self.reverse(id, except, &mut Progress::to(Some(client))) {
            Ok(()) => Ending::Commit(Wishes::default()),
            Err(error) => Ending::Error(error),
        };
        self.end(ending, Some(client));
        Ok(())
    }
}
