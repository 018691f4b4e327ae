//! Makes a new transaction the undo of a commit.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use sxn_api::keeper::{Channel, Reply, Wishes};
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
    /// All that a commit has touched, as shown.
    fn paths_of(&self, manifest: &Manifest) -> Vec<String> {
        let mut paths = Vec::new();
        for part in &manifest.parts {
            let layer = self.layers.iter().find(|layer| *layer.path() == *part.root);
            let root = layer.map_or(&*part.root, |layer| &layer.mount.path);
            let now = part.expected.iter().map(|one| &one.path);
            let all = now.chain(part.former.iter().map(|(path, _)| path));
            paths.extend(all.map(|path| shown(root.join(&**path))));
        }
        paths
    }

    /// Each part that is to be restored, with the index of its layer.
    fn match_layers<'a>(
        &self,
        manifest: &'a Manifest,
        commit: &str,
        selection: &Selection,
    ) -> Result<Vec<(usize, &'a Part)>> {
        let is_same_boot = sxn_proc::boot_id()? == manifest.boot;
        let lost = self.home.history.lost_roots(commit);
        let mut parts = Vec::new();
        for part in manifest.parts.iter().filter(|part| is_same_boot || !part.transient) {
            let root = shown(&*part.root);
            let is_lost = lost.contains(&part.root.0);
            if !selection.includes(&root) || is_lost && *part.root == *Path::new(RUNTIME) {
                continue;
            }
            let advice = format!("--except {root} undoes the rest");
            ensure!(!is_lost, "its old files in {root} were removed when that was low; {advice}");
            let Some(index) = self.layers.iter().position(|layer| *layer.path() == *part.root)
            else {
                bail!("{root} is not mounted, or is read-only, full or frozen; {advice}");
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
                let outermost = verifier.outermost_change(part, path.clone());
                if path.starts_with(CACHES) || layer.path().as_os_str() == RUNTIME {
                    selection.except.push(outermost);
                } else if selection.includes(&outermost) {
                    return Err(changed_since(path, &outermost, &commit.id).into());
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
        let mut selection = Selection { only: Vec::new(), except };
        let paths = self.paths_of(&manifest);
        selection.check_paths(paths.iter().map(String::as_str))?;
        let parts = self.match_layers(&manifest, &entry.commit.id, &selection)?;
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
        let mut services = manifest.services;
        if let Err(error) = services.add_dependencies() {
            progress
                .send(&Reply::Warning(format!("a service may not be as before, since {error:#}")));
        }
        self.observer.packages.actions = services.actions;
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
